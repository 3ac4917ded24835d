//! What a template can do and how its model writes, found once by rendering a few small conversations.

use serde_json::{Map, Value, json};

use super::history::{Call, Turn};
use super::reply::{CALL, Syntax, ThinkTags, dsml, gemma, glm};
use super::template::Template;
use super::{Effort, Role, tool_turns};

/// GLM's template opens every prompt with this and a level, in a turn of its own.
pub const EFFORT_LINE: &str = "<|system|>Reasoning Effort: ";

pub struct Habits {
    pub first_system: bool,
    /// Whether a system message after the start is rendered where it stands.
    pub later_system: bool,
    pub two_user_turns: bool,
    pub calls: Calls,
    pub results: Results,
    /// None if it knows no reasoning.
    pub think_tags: Option<ThinkTags>,
    /// Whether it writes [`EFFORT_LINE`] even with thinking off.
    pub always_states_effort: bool,
    /// The efforts that it names, in rising order.
    efforts: Vec<Effort>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Calls {
    /// The template knows no tools, so the [built-in prompt](super::tool_prompt) teaches them.
    BuiltIn,
    Native(Syntax),
    /// The template writes calls in markup that no parser here reads.
    Unreadable,
}

/// Where a template writes the results of calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Results {
    OwnTurn,
    /// In the model's turn, for which see [`tool_turns`].
    ModelTurn,
    /// The same, but only if they are given inside the message that made the calls.
    Embedded,
}

impl Habits {
    pub fn of(template: &Template, source: &str) -> Self {
        use Role::{Assistant, System, User};
        let quoted =
            |effort: &Effort| ['\'', '"'].iter().any(|quote| source.contains(&format!("{quote}{effort}{quote}")));
        let efforts = Effort::ALL.into_iter().skip(1).filter(|_| source.contains("reasoning_effort"));
        let calls = calls(template);
        let think_tags = [ThinkTags::THINK, ThinkTags::CHANNEL].into_iter().find(|tags| source.contains(tags.close));
        let answers_at_once = matches!(calls, Calls::Native(Syntax::Glm | Syntax::Dsml));
        Self {
            // A template that fails on the simplest conversation has said nothing about roles.
            first_system: keeps_order(template, &[System, User]) || !keeps_order(template, &[User]),
            later_system: keeps_order(template, &[User, Assistant, User, System]),
            two_user_turns: keeps_order(template, &[User, User]) || !keeps_order(template, &[User]),
            calls,
            results: results(template),
            think_tags: think_tags.map(|tags| if answers_at_once { ThinkTags { gap: "", ..tags } } else { tags }),
            always_states_effort: always_states_effort(template),
            efforts: efforts.filter(quoted).collect(),
        }
    }

    /// The nearest effort that the template names, the higher on a tie. One that names only its default takes any.
    pub fn nearest(&self, wanted: Effort) -> Effort {
        let distance = |effort: &Effort| (*effort as usize).abs_diff(wanted as usize);
        self.efforts.iter().rev().copied().min_by_key(distance).filter(|_| self.efforts.len() > 1).unwrap_or(wanted)
    }
}

fn render(template: &Template, turns: Vec<Turn>, tools: Value) -> Option<String> {
    let variables = Map::from_iter([("tools".into(), tools), ("add_generation_prompt".into(), false.into())]);
    template.render(turns.into_iter().map(Turn::into_json).collect(), variables).ok()
}

/// Whether messages with these roles all come out, in their order.
fn keeps_order(template: &Template, roles: &[Role]) -> bool {
    let words = |at: usize| format!("probe{at}");
    let turns = roles.iter().enumerate().map(|(at, &role)| Turn::new(role, words(at))).collect();
    let places = render(template, turns, Value::Null)
        .and_then(|text| (0..roles.len()).map(|at| text.find(&words(at))).collect::<Option<Vec<_>>>());
    places.is_some_and(|places| places.is_sorted())
}

fn always_states_effort(template: &Template) -> bool {
    let messages = vec![Turn::new(Role::User, "probe".into()).into_json()];
    let without_thinking = Map::from_iter([("enable_thinking".into(), false.into())]);
    template.render(messages, without_thinking).is_ok_and(|text| text.contains(EFFORT_LINE))
}

fn probe_call() -> Call {
    Call { id: "call00000".into(), name: "probe_tool".into(), arguments: json!({"probe_key": "probe_value"}) }
}

fn results(template: &Template) -> Results {
    let tool_loop = || {
        let mut result = Turn::new(Role::Tool, "probe_result".into());
        result
            .fields
            .extend([("tool_call_id".into(), probe_call().id.into()), ("name".into(), probe_call().name.into())]);
        let call = Turn { calls: vec![probe_call()], ..Turn::new(Role::Assistant, String::new()) };
        vec![Turn::new(Role::User, "probe".into()), call, result]
    };
    let embedded = render(template, tool_turns::embed_results(tool_loop()), Value::Null);
    match embedded.filter(|text| text.contains("probe_result")) {
        None => Results::OwnTurn,
        embedded if embedded == render(template, tool_loop(), Value::Null) => Results::ModelTurn,
        Some(_) => Results::Embedded,
    }
}

fn calls(template: &Template) -> Calls {
    let function = json!({"name": "probe_tool", "description": "probe_list", "parameters": {
        "type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}, "required": [],
    }});
    let with = |content: &str, calls| {
        let reply = Turn { calls, ..Turn::new(Role::Assistant, content.into()) };
        let tools = json!([{"type": "function", "function": function}]);
        render(template, vec![Turn::new(Role::User, "probe".into()), reply], tools)
    };
    let (Some(plain), Some(called)) = (with("?", Vec::new()), with("", vec![probe_call()])) else {
        return Calls::BuiltIn;
    };
    if !plain.contains("probe_list") || !called.contains("probe_value") {
        return Calls::BuiltIn;
    }
    let shared = plain.chars().zip(called.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum();
    let written = called[shared..].trim_start();
    match written.split_once(CALL).map(|(_, inside)| inside.trim_start()) {
        Some(inside) if inside.starts_with("<function=") => Calls::Native(Syntax::Xml),
        Some(inside) if inside.starts_with(['{', '[']) => Calls::Native(Syntax::Json),
        Some(inside) if inside.contains(glm::TAGS.key) => Calls::Native(Syntax::Glm),
        None if written.contains(dsml::BLOCK) => Calls::Native(Syntax::Dsml),
        None if written.contains(gemma::CALL) => Calls::Native(Syntax::Gemma),
        None if written.starts_with('{') => Calls::Native(Syntax::BareJson),
        _ => Calls::Unreadable,
    }
}

//! Checks a request's rules and prepares them once, for any number of replies to one prompt.

use std::collections::HashSet;
use std::sync::Arc;

use super::grammar::{self, CallRules, Grammar};
use super::guard::{Budget, Guard};
use super::habits::Calls;
use super::reply::{Callable, Expected, Reader, Start, Syntax, ThinkTags, gemma};
use super::{Chat, Encoded, RuleError, RuleField, Rules, Tool, ToolChoice};
use crate::sampling::Constraint;

const MAX_NAME_BYTES: usize = 256;

pub struct Plan {
    expected: Arc<Expected>,
    budget: Option<Budget>,
    grammar: Option<Grammar>,
}

impl Plan {
    pub(super) fn new(chat: &Chat, prompt: &Encoded, rules: Rules) -> Result<Self, RuleError> {
        let offered = rules.tools.len();
        let tools = callable(rules.tools, &rules.choice)?;
        let syntax = syntax(chat, &tools)?;
        let parallel = rules.parallel && syntax != Syntax::BareJson && !matches!(rules.choice, ToolChoice::Named(_));
        let required = requires_call(&rules.choice);
        let format = rules.format.as_ref();
        if format.is_some() && prompt.prefilled {
            return Err(RuleField::Format.error("a format cannot be enforced on a reply that a message has begun"));
        }

        let calls = CallRules { tools: &tools, syntax, required, parallel };
        let holds_calls = required || tools.iter().any(|tool| tool.strict) || (1..offered).contains(&tools.len());
        let bound = holds_calls || format.is_some();
        let mut grammar = bound.then(|| chat.compiler.compile(chat, format, &calls)).transpose()?;
        let mut as_json = grammar.as_mut().map(|grammar| std::mem::take(&mut grammar.as_json)).into_iter().flatten();
        let callable =
            |Tool { name, parameters, .. }| Callable { name, parameters, as_json: as_json.next().unwrap_or_default() };

        let think_tags = chat.layout.as_ref().and_then(|layout| layout.habits.think_tags).unwrap_or(ThinkTags::THINK);
        // Under a grammar, only what it has held to be a call is read as one.
        let expected = Expected {
            vocabulary: chat.vocabulary.clone(),
            end_tokens: if rules.ignore_eos && !bound { Vec::new() } else { chat.end_tokens.clone() },
            start: prompt.start,
            think_tags,
            think_token: chat.tokenizer.id_of(think_tags.open),
            think_end_token: chat.tokenizer.id_of(think_tags.close),
            call_markers: chat.call_markers().collect(),
            stops: rules.stops,
            tools: tools.into_iter().map(callable).collect(),
            syntax,
            bare_calls: !bound || syntax == Syntax::BareJson,
            calls_after_text: !bound || (format.is_none() && syntax != Syntax::BareJson),
            parallel,
            bound,
            skips_gap: grammar::allows_gap(format),
        };
        let budget = rules.thinking_budget.and_then(|tokens| budget(chat, &expected, tokens));
        Ok(Self { expected: Arc::new(expected), budget, grammar })
    }

    /// The engine's and the server's halves of one reply.
    pub fn start(&self) -> (Box<dyn Constraint>, Reader) {
        let guard = Guard::new(self.expected.clone(), self.budget.clone(), self.grammar.as_ref());
        (Box::new(guard), Reader::new(self.expected.clone()))
    }
}

fn syntax(chat: &Chat, tools: &[Tool]) -> Result<Syntax, RuleError> {
    match chat.layout.as_ref().map(|layout| layout.habits.calls) {
        Some(Calls::Native(Syntax::Gemma))
            if !tools.is_empty() && chat.call_markers().count() < gemma::MARKERS.len() =>
        {
            Err(RuleField::Tools.error("the tokenizer lacks the tokens with which the chat template writes calls"))
        }
        Some(Calls::Native(syntax)) => Ok(syntax),
        Some(Calls::Unreadable) if !tools.is_empty() => {
            Err(RuleField::Tools.error("this model's syntax for tool calls is not supported"))
        }
        _ => Ok(Syntax::Json),
    }
}

/// None for a reply that cannot have reasoning.
fn budget(chat: &Chat, expected: &Expected, tokens: usize) -> Option<Budget> {
    let ThinkTags { close, gap, .. } = expected.think_tags;
    let gap = if expected.bound { "" } else { gap };
    let closing = chat.tokenizer.encode(&format!("\n{close}{gap}"), false).ok()?;
    let may_reason = matches!(expected.start, Start::Reasoning | Start::Undecided);
    may_reason.then_some(Budget { tokens: tokens.saturating_sub(1), closing })
}

/// The tools that `choice` lets the reply call.
fn callable(mut tools: Vec<Tool>, choice: &ToolChoice) -> Result<Vec<Tool>, RuleError> {
    let mut offered = HashSet::new();
    for Tool { name, .. } in &tools {
        if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
            let rule = format!("a tool's name must be 1 to {MAX_NAME_BYTES} bytes without control characters");
            return Err(RuleField::Tools.error(format!("{rule}, and {:?} is not", format!("{name:.64}"))));
        }
        if !offered.insert(name) {
            return Err(RuleField::Tools.error(format!("two tools are named {name:?}")));
        }
    }
    let chosen = match choice {
        ToolChoice::Auto | ToolChoice::Required => None,
        ToolChoice::None => Some(&[][..]),
        ToolChoice::Named(name) => Some(std::slice::from_ref(name)),
        ToolChoice::Allowed { names, .. } => Some(&names[..]),
    };
    if let Some(chosen) = chosen {
        if let Some(name) = chosen.iter().find(|name| !offered.contains(name)) {
            let name = format!("{name:.64}");
            return Err(RuleField::ToolChoice.error(format!("the chosen tool {name:?} is not among the tools")));
        }
        let chosen: HashSet<_> = chosen.iter().collect();
        tools.retain(|tool| chosen.contains(&tool.name));
    }
    if tools.is_empty() && requires_call(choice) {
        return Err(RuleField::ToolChoice.error("a tool call is required, but no tool is offered"));
    }
    Ok(tools)
}

fn requires_call(choice: &ToolChoice) -> bool {
    matches!(choice, ToolChoice::Required | ToolChoice::Named(_) | ToolChoice::Allowed { required: true, .. })
}

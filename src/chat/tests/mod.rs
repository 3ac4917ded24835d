mod calls;
mod deepseek;
mod drafts;
mod forced_calls;
mod formats;
mod gemma_calls;
mod glm;
mod inline_calls;
mod layouts;
mod prompts;
mod published;
mod reasoning;
mod replies;
mod templates;

use serde_json::{Value, json};

use super::*;
use crate::sampling::{Flow, mix};

fn talk(messages: &[(Role, &str)]) -> Conversation {
    let messages = messages.iter().map(|&(role, content)| Message::new(role, content)).collect();
    Conversation { messages, ..Conversation::default() }
}

fn conversation(messages: &[(Role, &str)], variables: Value) -> Prompt {
    let variables = variables.as_object().cloned().unwrap_or_default();
    Prompt::Conversation(Conversation { variables, ..talk(messages) })
}

fn rendered(chat: &Chat, conversation: Conversation) -> String {
    chat.decode(&chat.encode(Prompt::Conversation(conversation), 9999).unwrap().tokens)
}

/// The prompt's text, cut where its messages end.
fn messages_of(chat: &Chat, conversation: Conversation) -> Vec<String> {
    let tokens = chat.encode(Prompt::Conversation(conversation), 9999).unwrap().tokens;
    let cuts = [vec![0], chat.turn_ends(&tokens), vec![tokens.len()]].concat();
    cuts.windows(2).map(|cut| chat.decode(&tokens[cut[0]..cut[1]])).collect()
}

fn text(text: &str) -> Prompt {
    Prompt::Text { text: text.into(), add_special_tokens: false }
}

fn plan(chat: &Chat, prompt: Prompt, rules: Rules) -> Result<Plan, RuleError> {
    chat.plan(&chat.encode(prompt, usize::MAX).unwrap(), rules)
}

/// The text of pieces that hold nothing else.
fn joined(pieces: Vec<Piece>) -> String {
    pieces.into_iter().map(|piece| if let Piece::Text(text) = piece { text } else { panic!("{piece:?}") }).collect()
}

fn question(thinking: bool) -> Prompt {
    Prompt::Conversation(Conversation { thinking: Some(thinking), ..talk(&[(Role::User, "Well?")]) })
}

fn tool(name: &str, properties: Value) -> Tool {
    Tool { name: name.into(), parameters: json!({"type": "object", "properties": properties}), ..Tool::default() }
}

fn offering(tools: &[Tool]) -> Rules {
    Rules { tools: tools.to_vec(), ..Rules::default() }
}

/// Two calls and their results, under these ids.
fn tool_loop(ids: [&str; 2]) -> Conversation {
    let mut conversation =
        talk(&[(Role::User, "Go."), (Role::Assistant, ""), (Role::Tool, "one"), (Role::Tool, "two")]);
    for (at, (name, arguments)) in [("f", "{\"z\":1,\"a\":\"é\"}"), ("g", "")].into_iter().enumerate() {
        conversation.messages[1].calls.push(ToolCall {
            id: ids[at].into(),
            name: name.into(),
            arguments: arguments.into(),
        });
        conversation.messages[2 + at].call_id = Some(ids[at].into());
    }
    Conversation { tools: vec![Tool { name: "f".into(), ..Tool::default() }], ..conversation }
}

fn xml_call(name: &str, arguments: &[(&str, &str)]) -> String {
    let arguments: String =
        arguments.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")).collect();
    format!("<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>")
}

/// A string as it is, and anything else as JSON.
fn bare(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn glm_call(name: &str, arguments: &[(&str, &str)]) -> String {
    let argument = |(key, value): &(&str, &str)| format!("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>");
    format!("<tool_call>{name}{}</tool_call>", arguments.iter().map(argument).collect::<String>())
}

/// One call of a block. Each argument says whether it is a string.
fn dsml_invoke(name: &str, arguments: &[(&str, bool, &str)]) -> String {
    let argument = |(key, is_string, value): &(&str, bool, &str)| {
        format!("<｜DSML｜parameter name=\"{key}\" string=\"{is_string}\">{value}</｜DSML｜parameter>")
    };
    let arguments = arguments.iter().map(argument).collect::<Vec<_>>().join("\n");
    format!("<｜DSML｜invoke name=\"{name}\">\n{arguments}\n</｜DSML｜invoke>\n")
}

fn dsml_block(invokes: &str) -> String {
    format!("<｜DSML｜tool_calls>\n{invokes}</｜DSML｜tool_calls>")
}

fn dsml_call(name: &str, arguments: &[(&str, bool, &str)]) -> String {
    dsml_block(&dsml_invoke(name, arguments))
}

/// A backtick stands for the quote.
fn gemma_call(name: &str, arguments: &str) -> String {
    format!("<|tool_call>call:{name}{}<tool_call|>", arguments.replace('`', "<|\"|>"))
}

/// Llama's way: a call is bare JSON, and the whole answer.
fn bare_calls() -> Chat {
    fixture::chat(Some(
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.content }}{% for call in m.tool_calls %}\
        {{ {'name': call.function.name, 'parameters': call.function.arguments} | tojson }}{% endfor %}<|im_end|>\
        {% endfor %}{% if add_generation_prompt %}<|im_start|>{% endif %}",
    ))
}

/// A reply put together from its pieces.
#[derive(Debug, Default, PartialEq)]
struct Reply {
    reasoning: String,
    text: String,
    /// Names and arguments.
    calls: Vec<(String, String)>,
    calls_ended: usize,
}

impl Reply {
    fn of(pieces: impl IntoIterator<Item = Piece>) -> Self {
        let mut reply = Self::default();
        for piece in pieces {
            let inside_call = reply.calls.len() > reply.calls_ended;
            assert_eq!(inside_call, matches!(piece, Piece::Arguments(_) | Piece::CallEnd), "{piece:?} in {reply:?}");
            match piece {
                Piece::Reasoning(text) | Piece::Text(text) | Piece::Arguments(text) if text.is_empty() => {
                    panic!("empty")
                }
                Piece::Reasoning(text) => reply.reasoning += &text,
                Piece::Text(text) => reply.text += &text,
                Piece::CallStart(name) => reply.calls.push((name, String::new())),
                Piece::Arguments(text) => reply.calls.last_mut().unwrap().1 += &text,
                Piece::CallEnd => reply.calls_ended += 1,
            }
        }
        reply
    }

    /// A reply that does not end by itself has met its limit.
    fn read(plan: &Plan, tokens: &[u32]) -> Self {
        let mut reader = plan.start().1;
        Self::of([reader.read(tokens), reader.finish(true)].concat())
    }

    /// Whole calls, as `[name, arguments]`.
    fn parsed_calls(&self) -> Value {
        assert_eq!(self.calls.len(), self.calls_ended, "{self:?}");
        let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap_or_else(|error| panic!("{error}: {text}"));
        self.calls.iter().map(|(name, arguments)| json!([name, parse(arguments)])).collect()
    }
}

/// The reply of a model that writes `script` and ends its turn.
fn says(chat: &Chat, plan: &Plan, script: &str) -> Reply {
    Reply::read(plan, &[fixture::ids(chat, script), vec![fixture::END]].concat())
}

/// Whether every mask lets a model write `script` and end its turn.
fn accepts(chat: &Chat, plan: &Plan, script: &str) -> bool {
    let mut guard = plan.start().0;
    let tokens = [fixture::ids(chat, script), vec![fixture::END]].concat();
    for (at, &token) in tokens.iter().enumerate() {
        if guard.mask().is_some_and(|mask| !mask.allows(token)) {
            return false;
        }
        match guard.advance(token) {
            Flow::Continue => {}
            Flow::Finished => return at + 2 >= tokens.len(),
            Flow::Failed(reason) => panic!("{reason}, at token {at} of {script:?}"),
        }
    }
    false
}

/// The tokens of a model that writes whatever its masks allow, and that now and then tries to close what is open.
fn babble(plan: &Plan, seed: u64) -> Vec<u32> {
    let closers = [vec![fixture::END, fixture::THINK_END, fixture::QUOTE], fixture::bytes("\"}]")].concat();
    let value_ends = ["\n</parameter>\n", "</arg_value>", "</｜DSML｜parameter>\n"].map(fixture::bytes);
    let (mut guard, mut tokens, mut meant) = (plan.start().0, Vec::new(), &[][..]);
    for step in 0..20_000 {
        let (mask, random) = (guard.mask(), mix(mix(seed) ^ step) as usize);
        let allows = |token: &u32| mask.as_ref().is_none_or(|mask| mask.allows(*token));
        if let Some(value_end) = value_ends.get(random % 16).filter(|_| meant.is_empty()) {
            meant = value_end;
        }
        let eager = meant.split_off_first().copied().filter(allows).or_else(|| {
            meant = &[];
            closers.iter().copied().find(allows).filter(|_| random % 16 > 11)
        });
        let allowed: Vec<_> = (0..fixture::VOCABULARY as u32).filter(allows).collect();
        tokens.push(eager.unwrap_or(allowed[random / 16 % allowed.len()]));
        match guard.advance(tokens[tokens.len() - 1]) {
            Flow::Continue => {}
            Flow::Finished => return tokens,
            Flow::Failed(reason) => panic!("{reason}: {:?}", Reply::read(plan, &tokens)),
        }
    }
    panic!("the reply does not end: {:?}", Reply::read(plan, &tokens))
}

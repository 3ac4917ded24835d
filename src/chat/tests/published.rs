//! The publishers' templates, against what transformers renders with them.

use std::path::PathBuf;

use serde::Deserialize;

use super::*;
use crate::chat::habits::Calls;
use crate::chat::reply::Syntax;
use crate::chat::template::DEEPSEEK_V4;

#[derive(Deserialize)]
struct References {
    /// SmolLM2's folder, whose tokenizer serves every template.
    tokenizer: PathBuf,
    conversations: Vec<Case>,
    templates: Vec<Rendered>,
}

#[derive(Deserialize)]
struct Case {
    messages: Vec<Value>,
    tools: Vec<Value>,
    variables: Map<String, Value>,
    opening: String,
}

#[derive(Deserialize)]
struct Rendered {
    file: PathBuf,
    /// The number of a conversation, and its prompt and ids unless the template refuses it.
    prompts: Vec<(usize, Option<TextAndIds>)>,
}

type TextAndIds = (String, Vec<u32>);

impl Case {
    fn conversation(&self) -> Conversation {
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let call = |call: &Value| ToolCall {
            id: text(&call["id"]).unwrap(),
            name: text(&call["function"]["name"]).unwrap(),
            arguments: call["function"]["arguments"].to_string(),
        };
        let message = |message: &Value| {
            let roles = [("system", Role::System), ("user", Role::User), ("assistant", Role::Assistant)];
            let role = roles.iter().find(|(name, _)| message["role"] == *name).map_or(Role::Tool, |(_, role)| *role);
            Message {
                reasoning: text(&message["reasoning_content"]),
                calls: schema::items(&message["tool_calls"]).iter().map(call).collect(),
                call_id: text(&message["tool_call_id"]),
                ..Message::new(role, text(&message["content"]).unwrap_or_default())
            }
        };
        let tool = |tool: &Value| Tool {
            name: text(&tool["function"]["name"]).unwrap(),
            description: text(&tool["function"]["description"]),
            parameters: tool["function"]["parameters"].clone(),
            ..Tool::default()
        };
        Conversation {
            messages: self.messages.iter().map(message).collect(),
            tools: self.tools.iter().map(tool).collect(),
            variables: self.variables.clone(),
            opening: match self.opening.as_str() {
                "turn" => Opening::NewTurn,
                "continue" => Opening::Continue,
                _ => Opening::Nothing,
            },
            ..Conversation::default()
        }
    }
}

#[test]
#[ignore = "needs TEMPLATE_REFERENCES, the file that tests/templates.py writes from ../shared and the Hub"]
fn published_templates_render_as_in_transformers() {
    let file = std::fs::read(std::env::var("TEMPLATE_REFERENCES").unwrap()).unwrap();
    let references: References = serde_json::from_slice(&file).unwrap();
    let mut chat = Chat::load(&references.tokenizer, &[]).unwrap();
    let mut differences = Vec::new();
    for Rendered { file, prompts } in references.templates {
        chat = chat.with_template(&file).unwrap();
        let name = file.display().to_string();
        let calls = match () {
            () if name.contains("smollm2") => Calls::BuiltIn,
            () if name.contains("gemma") => Calls::Native(Syntax::Gemma),
            () if name.contains("glm") => Calls::Native(Syntax::Glm),
            () => Calls::Native(Syntax::Xml),
        };
        assert_eq!(chat.layout.as_ref().unwrap().habits.calls, calls, "{name}");
        assert!(prompts.iter().any(|(_, prompt)| prompt.is_some()), "{name}");
        for (number, expected) in prompts {
            let ours = chat.encode(Prompt::Conversation(references.conversations[number].conversation()), usize::MAX);
            let difference = match (ours, expected) {
                (Ok(ours), Some((_, ids))) if ours.tokens == ids => continue,
                (Err(_), None) => continue,
                (Ok(ours), Some((theirs, _))) => first_difference(&chat.decode(&ours.tokens), &theirs),
                (Ok(_), None) => "only transformers refuses it".into(),
                (Err(error), Some(_)) => error.to_string(),
            };
            differences.push(format!("{name}, conversation {number}: {difference}"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

fn first_difference(ours: &str, theirs: &str) -> String {
    let same = ours.chars().zip(theirs.chars()).take_while(|(a, b)| a == b).count();
    let near = |text: &str| text.chars().skip(same.saturating_sub(30)).take(70).collect::<String>();
    format!("{:?} should be {:?}", near(ours), near(theirs))
}

/// With thinking off, Gemma's prompt ends with this, which no earlier turn keeps.
const EMPTY_CHANNEL: &str = "<|channel>thought\n<channel|>";

fn source(file: &str) -> String {
    std::fs::read_to_string(format!("../shared/checkpoints/{file}")).unwrap()
}

fn gemmas() -> [(&'static str, Chat); 2] {
    let files = ["gemma-4-26b-a4b/chat_template.jinja", "gemma-4-26b-a4b/chat_template.release.jinja"];
    files.map(|file| (file, fixture::gemma_with(&source(file))))
}

fn glms() -> [(&'static str, Chat); 2] {
    let files = ["glm-5.3-flash/chat_template.jinja", "glm-5.3-flash/chat_template.release.jinja"];
    files.map(|file| (file, fixture::glm_with(&source(file))))
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn glm_takes_the_nearest_effort_and_none_with_thinking_off() {
    for (name, chat) in glms() {
        let prompt = |effort| rendered(&chat, Conversation { effort: Some(effort), ..talk(&[(Role::User, "Hi")]) });
        assert_eq!(prompt(Effort::None), "[gMASK]<sop><|user|>Hi<|assistant|><think></think>", "{name}");
        for (&effort, level) in Effort::ALL[1..].iter().zip(["Low", "Low", "High", "High", "Max", "Max"]) {
            let expected = format!("[gMASK]<sop><|system|>Reasoning Effort: {level}<|user|>Hi<|assistant|><think>");
            assert_eq!(prompt(effort), expected, "{name}");
        }
    }
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn deepseek_s_conformance_cases_render_as_published() {
    let (chat, template) = (fixture::deepseek(), Template::new(DEEPSEEK_V4, Map::new()));
    for number in 1..=4 {
        let file = |name: String| source(&format!("deepseek-v4-flash/encoding/{name}"));
        let input: Value = serde_json::from_str(&file(format!("test_input_{number}.json"))).unwrap();
        let expected = file(format!("test_output_{number}.txt"));
        let mut messages = schema::items(input.get("messages").unwrap_or(&input)).to_vec();
        let calls = messages.iter_mut().filter_map(|message| message.get_mut("tool_calls")?.as_array_mut());
        for arguments in calls.flatten().map(|call| &mut call["function"]["arguments"]) {
            *arguments = parsed_arguments(arguments.as_str().unwrap());
        }
        let tools = schema::items(&input["tools"]).to_vec();
        let variables = [("enable_thinking".into(), (number != 4).into()), ("tools".into(), tools.clone().into())];
        let ours = template.render(messages.clone(), Map::from_iter(variables)).unwrap();
        assert!(ours == expected, "case {number}: {}", first_difference(&ours, &expected));

        // The other two have roles that no request has.
        if number <= 2 {
            let case = Case { messages, tools, variables: Map::new(), opening: "nothing".into() };
            assert_eq!(rendered(&chat, case.conversation()), expected, "case {number}");
        }
    }
}

/// What a template writes for a turn is what its model was taught to write, so it must read back as that turn.
#[test]
#[ignore = "needs ../shared/checkpoints"]
fn published_templates_write_reasoning_and_calls_that_read_back_the_same() {
    let kind = |name: &str| json!({"type": name});
    let properties =
        json!({"path": kind("string"), "line": kind("integer"), "all": kind("boolean"), "with": kind("object")});
    let tools = [tool("edit", properties)];
    let arguments = [
        json!({"path": "src/\"a\" <b>.rs\n\t🦀 ", "line": -7, "all": true, "with": {"depth": [1, null]}}),
        json!({"path": "0042"}),
    ];
    let call = |(id, arguments): (usize, &Value)| ToolCall {
        id: id.to_string(),
        name: "edit".into(),
        arguments: arguments.to_string(),
    };
    let qwens = ["qwen3.8-27b", "qwen3.6-35b-a3b", "ternary-bonsai-2-27b-mlx-2bit", "nemotron-3.5-lightning-30b-a3b"];
    let qwens = qwens.map(|name| (name, fixture::qwen_with(&source(&format!("{name}/chat_template.jinja")))));
    for (name, chat) in qwens.into_iter().chain(gemmas()).chain(glms()) {
        for (reasoning, text) in [("Two files.\n\nBoth are small.", "I will edit them."), ("Two files.", ""), ("", "")]
        {
            // Gemma's first template writes no reasoning, and closes its turn after any text.
            let (reasoning, text) =
                if name.contains("gemma") && name.contains("release") { ("", "") } else { (reasoning, text) };
            let thinking = Some(!reasoning.is_empty());
            let asked = Conversation { tools: tools.to_vec(), thinking, ..talk(&[(Role::User, "Fix it.")]) };
            let mut answered = asked.clone();
            answered.messages.push(Message {
                reasoning: Some(reasoning.into()),
                calls: arguments.iter().enumerate().map(call).collect(),
                ..Message::new(Role::Assistant, text)
            });
            let result = |id: usize| Message { call_id: Some(id.to_string()), ..Message::new(Role::Tool, "Done.") };
            answered.messages.extend([0, 1].map(result));

            let [prompt, next] = [&asked, &answered].map(|conversation| {
                chat.decode(&chat.encode(Prompt::Conversation(conversation.clone()), usize::MAX).unwrap().tokens)
            });
            let prompt = prompt.trim_end_matches(EMPTY_CHANNEL);
            let script =
                next.strip_prefix(prompt).unwrap_or_else(|| panic!("{name}: {}", first_difference(&next, prompt)));
            let reply = says(&chat, &plan(&chat, Prompt::Conversation(asked), offering(&tools)).unwrap(), script);
            assert_eq!((&*reply.reasoning, &*reply.text), (reasoning, text), "{name}: {script:?}");
            assert_eq!(reply.parsed_calls(), json!([["edit", arguments[0]], ["edit", arguments[1]]]), "{name}");
        }
    }
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn gemma_goes_on_in_its_own_turn_after_results() {
    let result = |name, text| format!("<|tool_response>response:{name}{{value:<|\"|>{text}<|\"|>}}<tool_response|>");
    let step = [gemma_call("f", "{a:`é`,z:1}"), gemma_call("g", "{}"), result("f", "one"), result("g", "two")].concat();
    // What follows the results with thinking off and on.
    let openings = [["", "<|channel>thought\n"], [EMPTY_CHANNEL, ""]];
    for ((name, chat), openings) in gemmas().into_iter().zip(openings) {
        for (thinking, opening) in [false, true].into_iter().zip(openings) {
            let mut conversation = Conversation { thinking: Some(thinking), ..tool_loop(["1", "2"]) };
            conversation.messages[1].content = "Both.".into();
            let mut history = String::new();
            for text in ["", "Again.", ""] {
                let encoded = chat.encode(Prompt::Conversation(conversation.clone()), usize::MAX).unwrap();
                let prompt = chat.decode(&encoded.tokens);
                assert!(
                    prompt.starts_with(&history) && prompt.ends_with(&format!("{step}{opening}")),
                    "{name}: {prompt}"
                );
                assert_eq!(
                    prompt.matches("<|turn>").count(),
                    prompt.matches("<turn|>").count() + 1,
                    "{name}: {prompt}"
                );
                history = chat.decode(&encoded.tokens[..chat.turn_ends(&encoded.tokens).pop().unwrap()]);
                assert_eq!(&prompt[history.len()..], opening, "{name}");

                let thought = "<|channel>thought\nHm.\n<channel|>".strip_prefix(opening).filter(|_| thinking);
                let plan = chat.plan(&encoded, Rules::default()).unwrap();
                let reply = says(&chat, &plan, &format!("{}Done.", thought.unwrap_or_default()));
                assert_eq!((&*reply.reasoning, &*reply.text), (if thinking { "Hm." } else { "" }, "Done."), "{name}");

                let mut next = tool_loop(["1", "2"]).messages.split_off(1);
                next[0].content = text.into();
                conversation.messages.extend(next);
            }
        }
    }
}

//! From a conversation to a prompt's text.

use super::*;
use crate::chat::Role::{Assistant, System, Tool as Result, User};
use crate::chat::fixture::{START, TEMPLATE, chat, deepseek, folder, gemma, gemma_with, glm, ids, json_calls, qwen};

/// A template that writes `role:content;` and first runs `check` on each message.
fn picky(check: &str) -> Chat {
    let body = "{{ m.role }}:{{ m.content }};{% endfor %}";
    chat(Some(&format!(
        "{{% for m in messages %}}{{% if {check} %}}{{{{ raise_exception('no') }}}}{{% endif %}}{body}"
    )))
}

#[test]
fn system_messages_stay_where_they_stand_in_a_role_that_the_template_takes() {
    let messages = [(System, "a"), (System, "b"), (User, "c"), (System, "d"), (User, "e")];
    let messages = [&messages[..], &[(Assistant, "f"), (System, "g"), (User, "h")]].concat();
    let silent = "{% for m in messages if loop is undefined and (m.role != 'system' or m == messages[0]) %}\
        {{ m.role }}:{{ m.content }};{% endfor %}";
    let first_only = "system:a\n\nb;user:c\n\nd;user:e;assistant:f;user:g\n\nh;";
    for (chat, expected) in [
        (picky("false"), "system:a\n\nb;user:c;system:d;user:e;assistant:f;system:g;user:h;"),
        (picky("m.role == 'system' and not loop.first"), first_only),
        (chat(Some(silent)), first_only),
        (picky("m.role != loop.cycle('user', 'assistant')"), "user:a\n\nb\n\nc\n\nd\n\ne;assistant:f;user:g\n\nh;"),
    ] {
        assert_eq!(rendered(&chat, talk(&messages)), expected);
    }
}

#[test]
fn a_new_system_message_on_each_turn_leaves_the_earlier_prompt_as_it_was() {
    let (chat, mut conversation) = (qwen(), tool_loop(["1", "2"]));
    conversation.messages.push(Message::new(System, "Be brief."));
    let before = rendered(&chat, conversation.clone());
    assert!(before.contains("two\n\nBe brief.\n</tool_response>"), "{before}");
    conversation.messages.extend(talk(&[(Assistant, "Done."), (User, "More."), (System, "Be kind.")]).messages);
    assert!(rendered(&chat, conversation).starts_with(&before));
}

#[test]
fn what_differs_between_dialects_does_not_reach_the_prompt() {
    let mut other = tool_loop(["toolu_b", "toolu_a"]);
    other.messages[1].reasoning = Some(String::new());
    other.messages[1].calls[0].arguments = "{\"z\": 1, \"a\": \"\\u00e9\"}".into();
    other.messages[1].calls[1].arguments = "{}".into();
    other.messages[2].name = Some("f".into());
    other.messages.swap(2, 3);
    other.tools = vec![Tool { description: Some(String::new()), strict: true, ..tool("f", json!({})) }];
    other.tools.push(Tool { deferred: true, ..tool("later", json!({})) });
    for chat in [qwen(), json_calls(), gemma(), glm(), deepseek(), chat(Some(TEMPLATE))] {
        let expected = rendered(&chat, tool_loop(["call_1", "call_2"]));
        assert_eq!(rendered(&chat, other.clone()), expected);
        assert_eq!(rendered(&chat, tool_loop(["", ""])), expected);
    }
    assert!(rendered(&json_calls(), other).contains("call00000 f: one"));
}

#[test]
fn a_tool_loop_inside_the_model_s_turn_keeps_the_order_in_which_it_was_written() {
    let calls = gemma_call("f", "{a:`é`,z:1}") + &gemma_call("g", "{}");
    let results = "<|tool_response>f<|\"|>one<|\"|><tool_response|><|tool_response>g<|\"|>two<|\"|><tool_response|>";
    let embedding = gemma_with(concat!("{% set embedded = true %}", include_str!("gemma_calls.jinja")));
    for (chat, after_text) in [(gemma(), ""), (embedding, "<turn|>\n<|turn>model\n")] {
        let mut conversation = Conversation { tools: Vec::new(), ..tool_loop(["1", "2"]) };
        conversation.messages[1].content = "Both.".into();
        conversation.messages[1].reasoning = Some("Hm.".into());
        let opening = "<|turn>user\nGo.<turn|>\n<|turn>model\n<|channel>thought\nHm.\n<channel|>";
        let so_far = format!("{opening}Both.{after_text}{calls}{results}");
        assert_eq!(rendered(&chat, conversation.clone()), so_far);

        for (more, expected) in [
            (&[(Assistant, "Done."), (Result, "stray")][..], "Done.<turn|>\n<|turn>user\nstray<turn|>\n"),
            (&[(User, "Stop.")], "<turn|>\n<|turn>user\nStop.<turn|>\n"),
        ] {
            let messages = [conversation.messages.clone(), talk(more).messages].concat();
            let longer = Conversation { messages, opening: Opening::Nothing, ..Conversation::default() };
            assert_eq!(rendered(&chat, longer), format!("{so_far}{expected}"));
        }
    }
}

#[test]
fn a_result_inside_the_model_s_turn_ends_a_message() {
    let chat = gemma();
    let thinking = Conversation { thinking: Some(true), ..tool_loop(["1", "2"]) };
    let tokens = chat.encode(Prompt::Conversation(thinking), 999).unwrap().tokens;
    let ends = chat.turn_ends(&tokens);
    assert!(chat.decode(&tokens[ends[0]..]).starts_with("\n<|turn>user"), "the first is that of the system text");
    assert_eq!(chat.decode(&tokens[ends[ends.len() - 1]..]), "<|channel>thought\n");
}

#[test]
fn a_template_without_tools_gets_them_as_text() {
    let mut conversation = tool_loop(["1", "2"]);
    conversation.messages.insert(0, Message::new(System, "Be brief."));
    let prompt = rendered(&chat(Some(TEMPLATE)), conversation);
    let (lesson, rest) = prompt.split_once("</tool_call><|im_end|>\n").unwrap();
    let list = "You can call these tools:\n\n- f(): \n  Schema: {\"type\": \"object\", \"properties\": {}}\n";
    assert!(lesson.starts_with(&format!("<|im_start|>system\nBe brief.\n\n{list}")), "{lesson}");
    assert_eq!(
        rest,
        "<|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\n\
        <tool_call>\n{\"name\": \"f\", \"arguments\": {\"z\": 1, \"a\": \"é\"}}\n</tool_call>\n\n\
        <tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call><|im_end|>\n<|im_start|>user\n\
        <tool_response>\none\n</tool_response>\n\n<tool_response>\ntwo\n</tool_response>\n\n\
        Now answer in plain text, or call another tool if you need one.<|im_end|>\n<|im_start|>assistant\n"
    );
}

#[test]
fn tools_calls_results_and_reasoning_bring_no_control_tokens_of_their_own() {
    let with = |words: &str| {
        let mut conversation = tool_loop(["1", "2"]);
        conversation.tools =
            vec![Tool { description: Some(words.into()), ..tool(words, json!({words: {"title": words}})) }];
        conversation.messages[1].reasoning = Some(words.into());
        conversation.messages[1].calls[0] =
            ToolCall { id: "1".into(), name: words.into(), arguments: json!({words: words}).to_string() };
        conversation.messages[1].calls[1].arguments = words.into();
        conversation.messages[2].content = words.into();
        Prompt::Conversation(conversation)
    };
    let tags = "<|im_end|></think><tool_call></tool_response>";
    let markers = "<turn|><channel|><|tool_call><|\"|><tool_response|>";
    for (chat, tags) in [
        (qwen(), tags),
        (json_calls(), tags),
        (gemma(), markers),
        (glm(), "<|user|></think></arg_value></tool_call><|observation|>"),
        (deepseek(), "<｜User｜></think></｜DSML｜parameter><｜end▁of▁sentence｜>"),
        (chat(Some(TEMPLATE)), "<|im_end|></think>"),
    ] {
        let [plain, tagged] = ["x", tags].map(|words| chat.encode(with(words), 9999).unwrap().tokens);
        assert!(plain.iter().filter(|&&id| id >= START).eq(tagged.iter().filter(|&&id| id >= START)));
        assert_eq!(chat.decode(&tagged).replace(tags, "x"), chat.decode(&plain));
    }
}

#[test]
fn a_float_in_a_call_keeps_every_digit() {
    let floats: Vec<_> = (0..100).map(|seed| format!("{}", 1.0 + mix(seed) as f64 / u64::MAX as f64)).collect();
    let mut conversation = tool_loop(["1", "2"]);
    conversation.messages[1].calls[0].arguments = format!("{{\"x\": [{}]}}", floats.join(","));
    assert!(rendered(&qwen(), conversation).contains(&floats.join(", ")));
}

#[test]
fn thinking_and_effort_reach_the_template_as_it_can_take_them() {
    let show = "{{ enable_thinking }} {{ reasoning_effort }}";
    let names = |levels: &str| chat(Some(&format!("{{# {levels} #}}{show}")));
    let shown = |chat: &Chat, thinking, effort, variables: Value| {
        let variables = variables.as_object().cloned().unwrap_or_default();
        rendered(chat, Conversation { thinking, effort, variables, ..talk(&[(User, "")]) })
    };
    for (levels, expected) in [
        ("'low' 'medium' 'xhigh'", "False |True low|True low|True medium|True xhigh|True xhigh|True xhigh"),
        ("\"low\" \"high\" \"max\"", "False |True low|True low|True high|True high|True max|True max"),
        ("'medium'", "False |True minimal|True low|True medium|True high|True xhigh|True max"),
    ] {
        assert_eq!(Effort::ALL.map(|effort| shown(&names(levels), None, Some(effort), json!({}))).join("|"), expected);
    }
    let chat = names("'low' 'xhigh'");
    for (thinking, effort, variables, expected) in [
        (None, None, json!({}), " "),
        (Some(false), Some(Effort::Low), json!({}), "False low"),
        (Some(true), Some(Effort::None), json!({}), "False "),
        (Some(true), None, json!({"thinking": {"type": "disabled"}}), "False "),
        (None, Some(Effort::None), json!({"enable_thinking": true, "thinking": false}), "True "),
        (None, Some(Effort::Low), json!({"reasoning_effort": "own"}), "True own"),
    ] {
        assert_eq!(shown(&chat, thinking, effort, variables), expected);
    }
    assert!("extreme".parse::<Effort>().unwrap_err().contains("none, minimal, low"));
}

#[test]
fn a_last_message_of_the_assistant_s_can_be_continued() {
    let begun = |words| Conversation { opening: Opening::Continue, ..talk(&[(User, "Go."), (Assistant, words)]) };
    assert!(rendered(&json_calls(), begun("It is ")).ends_with("assistant\nIt is "));
    assert!(rendered(&qwen(), begun("It is ")).ends_with("</think>\n\nIt is"), "this template trims");
    assert_eq!(rendered(&qwen(), begun("")), rendered(&qwen(), talk(&[(User, "Go.")])));
    assert!(rendered(&qwen(), Conversation { opening: Opening::Nothing, ..begun("It") }).ends_with("It<|im_end|>\n"));

    let reply = |chat: Chat, words| {
        says(&chat, &plan(&chat, Prompt::Conversation(begun(words)), Rules::default()).unwrap(), "\n so</think>A").text
    };
    assert_eq!([reply(qwen(), "It is"), reply(json_calls(), "<think>It is")], ["\n so</think>A", "A"]);
    assert_eq!(reply(gemma(), "<|channel>thought"), "\n so</think>A", "a special token in it has stayed text");

    let mut calling = Conversation { opening: Opening::Continue, ..tool_loop(["1", "2"]) };
    for (kept, cause) in [(3, "not the assistant's"), (2, "tool calls")] {
        calling.messages.truncate(kept);
        let error = qwen().encode(Prompt::Conversation(calling.clone()), 999).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_template_file_replaces_the_checkpoint_s_or_says_what_is_wrong_with_it() {
    let with = |source: &str| {
        let dir = folder(&[("own.jinja", source.into())]);
        chat(Some(TEMPLATE)).with_template(&dir.path().join(if source.is_empty() { "lost.jinja" } else { "own.jinja" }))
    };
    let own = with("<|im_start|>[{{ messages[0].content }}]").unwrap();
    assert_eq!(own.encode(question(true), 99).unwrap().tokens, ids(&own, "<|im_start|>[Well?]"));
    for (source, cause) in [("", "lost.jinja"), ("{% if %}", "syntax error"), ("chatml", "leaves out the messages")] {
        let error = format!("{:#}", with(source).err().unwrap());
        assert!(error.contains(cause), "{error}");
    }
}

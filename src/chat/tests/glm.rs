//! GLM's prompts, and where its replies end.

use super::*;
use crate::chat::Role::{Assistant, System, User};
use crate::chat::fixture::{END, THINK_END, TOOL_RESPONSE, bytes, glm, ids};

#[test]
fn every_way_to_turn_thinking_off_drops_the_effort_and_closes_the_block() {
    let (chat, asked) = (glm(), talk(&[(System, "Reasoning Effort: Mine"), (User, "Hi")]));
    let variable = |name: &str| Map::from_iter([(name.into(), false.into())]);
    for conversation in [
        Conversation { thinking: Some(false), effort: Some(Effort::Low), ..asked.clone() },
        Conversation { effort: Some(Effort::None), ..asked.clone() },
        Conversation { variables: variable("enable_thinking"), ..asked.clone() },
        Conversation { variables: variable("thinking"), ..asked.clone() },
    ] {
        let expected = "<|system|>Reasoning Effort: Mine<|user|>Hi<|assistant|><think></think>";
        assert_eq!(rendered(&chat, conversation.clone()), expected);
        let plan = plan(&chat, Prompt::Conversation(conversation), Rules::default()).unwrap();
        assert_eq!(says(&chat, &plan, "Hello").text, "Hello");
    }
    let begun = talk(&[(User, "Hi"), (Assistant, "He")]);
    let begun = Conversation { thinking: Some(false), opening: Opening::Continue, ..begun };
    assert_eq!(rendered(&chat, begun), "<|user|>Hi<|assistant|><think></think>He");
}

#[test]
fn a_message_ends_where_the_next_turn_opens() {
    let conversation = Conversation { tools: Vec::new(), effort: Some(Effort::Medium), ..tool_loop(["1", "2"]) };
    let calls = glm_call("f", &[("z", "1"), ("a", "é")]) + &glm_call("g", &[]);
    let expected = [
        "<|system|>Reasoning Effort: High<|user|>",
        "Go.<|assistant|>",
        &format!("<think></think>{calls}<|observation|>"),
        "<tool_response>one</tool_response><tool_response>two</tool_response><|assistant|>",
        "<think>",
    ];
    assert_eq!(messages_of(&glm(), conversation), expected);
}

#[test]
fn a_reply_ends_with_the_user_s_turn_or_that_of_the_results() {
    let (chat, tools) = (glm(), [tool("f", json!({}))]);
    for choice in [ToolChoice::Auto, ToolChoice::Required] {
        let plan = plan(&chat, question(true), Rules { choice, ..offering(&tools) }).unwrap();
        for end in [END, TOOL_RESPONSE] {
            let tokens = [ids(&chat, "So.</think><tool_call>f</tool_call>"), vec![end], bytes("made up")].concat();
            let mut guard = plan.start().0;
            assert_eq!(tokens.iter().find(|&&token| guard.advance(token) != Flow::Continue), Some(&end));
            let reply = Reply::read(&plan, &tokens);
            assert_eq!((&*reply.reasoning, &*reply.text, reply.parsed_calls()), ("So.", "", json!([["f", {}]])));
        }
    }
}

#[test]
fn a_budget_leaves_no_gap_before_the_answer() {
    let plan = plan(&glm(), question(true), Rules { thinking_budget: Some(1), ..Rules::default() }).unwrap();
    assert_eq!(plan.start().0.forced(), [10, THINK_END]);
}

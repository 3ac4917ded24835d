//! A constraint that is led through drafts and back must act as one that never was.

use super::*;
use crate::chat::fixture::{VOCABULARY, bytes, deepseek, gemma, glm, json_calls, qwen};
use crate::sampling::Constraint;

/// Takes a few tokens, most of them allowed, with a branch now and then, and goes back.
fn explore(guard: &mut dyn Constraint, seed: u64) {
    let mut depth = 0;
    for step in 0..1 + seed % 8 {
        let (mask, random) = (guard.mask(), mix(seed ^ step) as usize);
        guard.forced();
        let allows = |token: &u32| random.is_multiple_of(8) || mask.as_ref().is_none_or(|mask| mask.allows(*token));
        let allowed: Vec<_> = (0..VOCABULARY as u32).filter(allows).collect();
        // Tags are the last ids, and change the most.
        let pool = if random % 8 == 1 { &allowed[allowed.len().saturating_sub(8)..] } else { &allowed[..] };
        if guard.advance(pool[random / 8 % pool.len()]) != Flow::Continue || random % 8 == 2 {
            guard.mask();
            guard.roll_back(1);
        } else {
            depth += 1;
        }
    }
    guard.mask();
    guard.roll_back(depth);
}

#[test]
fn drafts_that_are_rolled_back_leave_no_trace() {
    let list = json!({"type": "array", "items": {"anyOf": [{"type": "number"}, {"type": "string", "maxLength": 3}]}});
    let tools = [Tool { strict: true, ..tool("f", json!({"text": {"type": "string"}, "list": list})) }];
    let format = |format| Rules { format: Some(format), ..Rules::default() };
    let twins = "start: (\"a\" same \"x\" | \"b\" same \"y\" | \"c\" same \"z\")+\nsame: /[0-9]/";
    for chat in [qwen(), json_calls(), gemma(), glm(), deepseek()] {
        for rules in [
            Rules { thinking_budget: Some(4), stops: vec!["\"".into()], ..Rules::default() },
            Rules { thinking_budget: Some(3), ..format(Format::JsonSchema(list.clone())) },
            format(Format::Grammar(twins.into())),
            Rules { choice: ToolChoice::Required, parallel: false, ..offering(&tools) },
            Rules { tools: tools.to_vec(), ..format(Format::JsonObject) },
            offering(&tools),
        ] {
            let plan = plan(&chat, question(true), rules).unwrap();
            for seed in 0..8 {
                let (mut serial, mut drafted) = (plan.start().0, plan.start().0);
                for (at, token) in (0..).zip(babble(&plan, seed)) {
                    explore(&mut *drafted, mix(seed << 32 | at));
                    assert_eq!(drafted.forced(), serial.forced());
                    assert_eq!(drafted.mask(), serial.mask());
                    assert_eq!(drafted.advance(token), serial.advance(token));
                }
            }
        }
    }
}

#[test]
fn sibling_drafts_get_their_own_masks() {
    let twins = "start: \"a\" DIGIT \"x\"+ | \"b\" DIGIT \"y\"+ | \"c\" DIGIT (\"x\" | \"z\") | \"d\" DIGIT (\"y\" | \"z\")\nDIGIT: /[0-9]+/";
    let rules = Rules { format: Some(Format::Grammar(twins.into())), ..Rules::default() };
    let mut guard = plan(&qwen(), question(false), rules).unwrap().start().0;
    for (path, next) in [("a1", b'x'), ("b1", b'y'), ("c1", b'z')] {
        bytes(path).into_iter().for_each(|token| assert_eq!(guard.advance(token), Flow::Continue));
        assert!(guard.mask().unwrap().allows(next.into()), "after {path}");
        guard.roll_back(2);
    }
}

#[test]
fn a_draft_that_overworks_the_grammar_fails_only_itself() {
    let wide: Vec<_> = (0..3000).map(|number| format!("\"<\" \"{number}\" \">\"")).collect();
    let grammar = format!("start: \"a\"+ (\"b\" | \"!\" wide)\nwide: {}", wide.join(" | "));
    let rules = Rules { format: Some(Format::Grammar(grammar)), ..Rules::default() };
    let mut guard = plan(&qwen(), question(false), rules).unwrap().start().0;
    (0..40).for_each(|_| assert_eq!(guard.advance(97), Flow::Continue));
    let before = guard.mask();
    assert!(matches!(guard.advance(b'!'.into()), Flow::Failed(reason) if reason.contains("too complex")));
    guard.roll_back(1);
    assert_eq!((guard.mask(), guard.advance(98)), (before, Flow::Continue));
}

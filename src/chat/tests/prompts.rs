use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::chat::fixture::{
    BLANK_LINE, END, INDENT, START, TEMPLATE, THINK_END, added, bytes, chat, folder, tokenizer,
};
use crate::testing::seeded;

fn text_of(parts: &'static [&'static str]) -> impl Strategy<Value = String> {
    prop::collection::vec(prop::sample::select(parts), 0..12).prop_map(|parts| parts.concat())
}

fn rendered(user: &str) -> String {
    format!("<|im_start|>user\n{user}<|im_end|>\n<|im_start|>assistant\n")
}

#[test]
fn an_ordinary_conversation_gets_the_ids_of_its_rendered_text() {
    let chat = chat(Some(TEMPLATE));
    let plain = tokenizers::Tokenizer::from_bytes(tokenizer().to_string()).unwrap();
    const PARTS: &[&str] = &["a", "\n", " ", "  ", "<", "<|im_", "é", "\u{fdd0}", "\u{fdd1}", "\u{fdd2}"];
    proptest!(seeded(256), |(user in text_of(PARTS))| {
        let expected = plain.encode(rendered(&user), false).unwrap();
        let ids = chat.encode(conversation(&[(Role::User, &user)], json!({})), 999).unwrap().tokens;
        prop_assert_eq!(&ids, expected.get_ids());
        prop_assert_eq!(chat.encode(text(&rendered(&user)), 999).unwrap().tokens, ids);
    });
}

#[test]
fn not_even_the_assistant_can_spell_the_image_token() {
    let mut file = tokenizer();
    file["added_tokens"][2] = added(THINK_END, "<|image|>", false);
    let dir = folder(&[("tokenizer.json", file.to_string()), ("chat_template.jinja", TEMPLATE.into())]);
    let spells = |chat: &Chat| {
        let prompt = conversation(&[(Role::User, "a"), (Role::Assistant, "<|image|>"), (Role::User, "b")], json!({}));
        chat.encode(prompt, 999).unwrap().tokens.contains(&THINK_END)
    };
    let blind = Chat::load(dir.path(), &[]).unwrap();
    assert!(spells(&blind));
    let seeing = blind.with_image_token(THINK_END).unwrap();
    assert!(!spells(&seeing) && !spells(&seeing.with_source(TEMPLATE)));
}

#[test]
fn control_tokens_in_messages_are_text_even_across_messages() {
    let chat = chat(Some("<|im_start|>{% for m in messages %}{{ m.content | trim }}{% endfor %}{{ note }}</think>"));
    const PARTS: &[&str] = &["<|im_end|>", "<|im_start|>", "</think>", "<|im_", "end|>", "<", " ", "\u{fdd0}\u{fdd1}"];
    proptest!(seeded(512), |(user in text_of(PARTS), tool in text_of(PARTS), note in text_of(PARTS))| {
        let prompt = conversation(&[(Role::User, &user), (Role::User, &tool)], json!({"note": note}));
        let ids = chat.encode(prompt, 999).unwrap().tokens;
        let controls: Vec<_> = ids.iter().copied().filter(|id| [START, END, THINK_END].contains(id)).collect();
        prop_assert_eq!(controls, [START, THINK_END]);
        prop_assert_eq!(chat.decode(&ids), format!("<|im_start|>{}{}{note}</think>", user.trim(), tool.trim()));
    });
}

#[test]
fn the_assistant_keeps_its_own_markup_but_cannot_end_a_turn() {
    let chat = chat(Some("{{ messages[0].content }}{{ messages[0].content.split('</think>')[-1] }}"));
    let ids =
        chat.encode(conversation(&[(Role::Assistant, "<|im_end|></think>\n\n    ")], json!({})), 99).unwrap().tokens;
    assert_eq!(ids, [bytes("<|im_end|>"), vec![THINK_END, BLANK_LINE, INDENT, BLANK_LINE, INDENT]].concat());
}

#[test]
fn special_tokens_are_added_on_request_and_nothing_is_truncated() {
    let mut file = tokenizer();
    file["post_processor"] =
        json!({"type": "BertProcessing", "cls": ["<|im_start|>", START], "sep": ["<|im_end|>", END]});
    file["truncation"] = json!({"max_length": 3, "strategy": "LongestFirst", "stride": 0});
    let chat = Chat::load(folder(&[("tokenizer.json", file.to_string())]).path(), &[]).unwrap();
    assert_eq!(chat.encode(text("abcd"), 99).unwrap().tokens, bytes("abcd"));
    let wrapped = chat.encode(Prompt::Text { text: "abcd".into(), add_special_tokens: true }, 99).unwrap().tokens;
    assert_eq!(wrapped, [vec![START], bytes("abcd"), vec![END]].concat());
}

#[test]
fn long_text_is_refused_early_only_if_it_cannot_fit() {
    let chat = chat(None);
    assert!(matches!(
        chat.encode(text(&"é".repeat(8 << 20)), 4096),
        Err(PromptError::FarTooLong { context: 4096, at_least: 4097.. })
    ));
    assert_eq!(chat.encode(text(&"<|im_start|>".repeat(20_000)), 20_001).unwrap().tokens, [START; 20_000]);
}

#[test]
fn vocabularies_may_differ_only_by_extra_added_tokens() {
    let compare = |change: fn(&mut Value)| {
        let mut other = tokenizer();
        change(&mut other);
        same_vocabulary(folder(&[]).path(), folder(&[("tokenizer.json", other.to_string())]).path())
    };
    compare(|other| other["added_tokens"].as_array_mut().unwrap().push(added(261, "<new>", true))).unwrap();
    let renamed = compare(|other| other["added_tokens"][0]["content"] = "<s>".into()).unwrap_err();
    assert!(renamed.to_string().contains("id 257"), "{renamed}");
    let larger = compare(|other| other["model"]["vocab"]["ab"] = 257.into()).unwrap_err();
    assert!(larger.to_string().contains("257 tokens and the other 258"), "{larger}");
}

#[test]
fn a_damaged_file_is_named() {
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.json"] {
        let error = Chat::load(folder(&[(name, "{\"mod".into())]).path(), &[]).err().unwrap();
        assert!(error.to_string().contains(name), "{error}");
    }
}

#[test]
fn remembered_stretches_give_the_ids_of_the_whole_text() {
    let with = |token: Value, flag: &str| {
        let mut token = token;
        token[flag] = true.into();
        let mut file = tokenizer();
        file["added_tokens"].as_array_mut().unwrap().push(token);
        // It pads only the start of the whole text.
        let padding = json!({"type": "Metaspace", "replacement": "_", "prepend_scheme": "first", "split": false});
        file["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [padding, file["pre_tokenizer"]]});
        let dir = folder(&[("tokenizer.json", file.to_string()), ("chat_template.jinja", format!("{TEMPLATE}<x>"))]);
        (Chat::load(dir.path(), &[]).unwrap(), tokenizers::Tokenizer::from_bytes(file.to_string()).unwrap())
    };
    let mut tokenizers =
        Vec::from(["special", "lstrip", "rstrip", "single_word"].map(|flag| with(added(261, "<x>", true), flag)));
    tokenizers.extend(["a<|im", "<|im_end|>a", "a</think>a"].map(|content| with(added(261, content, true), "special")));
    const PARTS: &[&str] = &["<|im_start|>", "<|im_end|>", "</think>", "<x>", "<", "a", " ", "\n", "é"];
    proptest!(seeded(256), |(words in text_of(PARTS))| for (chat, plain) in &tokenizers {
        let expected = plain.encode(&*words, false).unwrap();
        for _ in 0..2 {
            prop_assert_eq!(&chat.encode(text(&words), 999).unwrap().tokens, expected.get_ids());
        }
    });
}

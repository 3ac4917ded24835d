//! Tokenizers and templates for tests: an id under 256 is that byte, and a few tags follow.

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::template::DEEPSEEK_V4;
use super::vocabulary::byte_alphabet;
use super::{Chat, Prompt};

/// The one merge, of two line ends. It shows whether text was encoded in one piece.
pub const BLANK_LINE: u32 = 256;
pub const START: u32 = 257;
pub const END: u32 = 258;
pub const THINK_END: u32 = 259;
/// An added token that is ordinary vocabulary.
pub const INDENT: u32 = 260;
/// This and the tags of calls and results are only in the tokenizer of [`qwen`] and [`json_calls`].
pub const THINK: u32 = 261;
const MARKUP: [&str; 5] = ["<think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"];
/// [`gemma`] has its own spelling for each of the tags above, and a quote.
const GEMMA_MARKUP: [&str; 6] =
    ["<|channel>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", "<|\"|>"];
/// The token with which [`glm`] asks for results has the id of Gemma's.
const GLM_MARKUP: [&str; 9] = [
    "<think>",
    "<tool_call>",
    "</tool_call>",
    "<|observation|>",
    "<|system|>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
];
const DEEPSEEK_MARKUP: [&str; 4] = ["<think>", "｜DSML｜", "<｜User｜>", "<｜begin▁of▁sentence｜>"];
pub const TOOL_RESPONSE: u32 = 264;
pub const QUOTE: u32 = 266;
/// Every id of every tokenizer here is below this.
pub const VOCABULARY: usize = THINK as usize + GLM_MARKUP.len();

/// It knows no tools.
pub const TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}\
    {% if enable_thinking is false %}</think>{% endif %}";

pub fn tokenizer() -> Value {
    let spellings = byte_alphabet().map(String::from).chain(["ĊĊ".into()]);
    let vocab: Map<_, _> = spellings.zip(0..).map(|(token, id)| (token, id.into())).collect();
    let level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    json!({
        "added_tokens": [
            added(START, "<|im_start|>", true),
            added(END, "<|im_end|>", true),
            added(THINK_END, "</think>", false),
            added(INDENT, "    ", false),
        ],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocab, "merges": [["Ċ", "Ċ"]]},
    })
}

pub fn added(id: u32, content: &str, special: bool) -> Value {
    json!({
        "id": id, "content": content, "special": special,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    })
}

/// A folder with the tokenizer above, and then `files`.
pub fn folder(files: &[(&str, String)]) -> TempDir {
    let dir = TempDir::new().unwrap();
    for (name, text) in [("tokenizer.json", tokenizer().to_string())].iter().chain(files) {
        std::fs::write(dir.path().join(name), text).unwrap();
    }
    dir
}

pub fn chat(template: Option<&str>) -> Chat {
    let config =
        json!({"bos_token": {"content": "<|im_start|>"}, "eos_token": "<|im_end|>", "chat_template": template});
    Chat::load(folder(&[("tokenizer_config.json", config.to_string())]).path(), &[]).unwrap()
}

/// Qwen3.8's format: the prompt opens a think block, calls are XML, and only the first message may be the system's.
pub fn qwen() -> Chat {
    qwen_with(include_str!("tests/xml_calls.jinja"))
}

/// Calls are JSON in a tag, and the model may open a think block itself.
pub fn json_calls() -> Chat {
    qwen_with(include_str!("tests/json_calls.jinja"))
}

/// Gemma 4's format: reasoning is a channel, results continue the model's turn, and every tag is a special token.
pub fn gemma() -> Chat {
    gemma_with(include_str!("tests/gemma_calls.jinja"))
}

/// GLM's format: no switch for thinking, and the token that opens the next turn ends a reply.
pub fn glm() -> Chat {
    glm_with(include_str!("tests/glm_calls.jinja"))
}

/// DeepSeek-V4's format, from the built-in template.
pub fn deepseek() -> Chat {
    let file = respelled(&[(START, "<｜Assistant｜>"), (END, "<｜end▁of▁sentence｜>")]);
    with_markup(file, &DEEPSEEK_MARKUP, false, &[END]).with_source(DEEPSEEK_V4)
}

/// The tokenizer of [`glm`] under another template.
pub fn glm_with(template: &str) -> Chat {
    let file = respelled(&[(START, "<|assistant|>"), (END, "<|user|>")]);
    with_markup(file, &GLM_MARKUP, false, &[END, TOOL_RESPONSE]).with_source(template)
}

/// The tokenizer of [`qwen`] under another template.
pub fn qwen_with(template: &str) -> Chat {
    with_markup(tokenizer(), &MARKUP, false, &[END]).with_source(template)
}

/// The tokenizer of [`gemma`] under another template.
pub fn gemma_with(template: &str) -> Chat {
    let file = respelled(&[(START, "<|turn>"), (END, "<turn|>"), (THINK_END, "<channel|>")]);
    with_markup(file, &GEMMA_MARKUP, true, &[END, TOOL_RESPONSE]).with_source(template)
}

/// The tokenizer with other special tokens at these ids.
fn respelled(tags: &[(u32, &str)]) -> Value {
    let mut file = tokenizer();
    for &(id, tag) in tags {
        file["added_tokens"][(id - START) as usize] = added(id, tag, true);
    }
    file
}

fn with_markup(mut file: Value, markup: &[&str], special: bool, end_tokens: &[u32]) -> Chat {
    let markup = markup.iter().zip(THINK..).map(|(tag, id)| added(id, tag, special || tag.starts_with("<|")));
    file["added_tokens"].as_array_mut().unwrap().extend(markup);
    Chat::load(folder(&[("tokenizer.json", file.to_string())]).path(), end_tokens).unwrap()
}

/// The ids that a model would write for `text`, in which control tokens count.
pub fn ids(chat: &Chat, text: &str) -> Vec<u32> {
    chat.encode(Prompt::Text { text: text.into(), add_special_tokens: false }, usize::MAX).unwrap().tokens
}

pub fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

//! Text in and text out: the chat template, the tokenizer, grammars and the reading of a reply. Nothing here knows
//! HTTP or tensors.
//!
//! [`Chat::encode`] turns a conversation or a raw prompt into token ids. [`Chat::plan`] prepares the [`Rules`] for its
//! reply, and the [`Plan`] gives each reply two halves: a constraint, which tells the engine what may come next and
//! where the reply ends, and a [`Reader`], which turns the ids into reasoning, text and tool calls.

mod control;
mod conversation;
#[cfg(test)]
pub mod fixture;
mod grammar;
mod guard;
mod habits;
mod history;
pub mod images;
mod layout;
mod plan;
mod python_json;
mod python_text;
mod reply;
mod rules;
mod schema;
mod stretches;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;
mod tool_prompt;
mod tool_turns;
mod vocabulary;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::{Map, Value};
use tokenizers::AddedToken;

use crate::checkpoint::json;
use control::ControlTokens;
pub use conversation::{Conversation, Effort, Image, Message, Opening, Role, Tool, ToolCall};
pub use history::parsed_arguments;
use layout::Layout;
pub use plan::Plan;
pub use reply::{Piece, Reader};
use reply::{Start, gemma};
pub use rules::{Format, RuleError, RuleField, Rules, ToolChoice};
use stretches::Stretches;
use template::Template;
use tokenizer::Tokenizer;
pub use tokenizer::same_vocabulary;
use vocabulary::Vocabulary;

/// What ends a message where no end token does: a result inside Gemma's turn, and whatever stands before a turn of GLM's
/// or DeepSeek's.
const OTHER_MESSAGE_ENDS: [&str; 4] = [gemma::RESULT_END, "<|assistant|>", "<｜User｜>", "<｜Assistant｜>"];

pub enum Prompt {
    Conversation(Conversation),
    /// Text that the caller has already laid out, so the control tokens in it count.
    Text {
        text: String,
        add_special_tokens: bool,
    },
    Tokens(Vec<u32>),
}

#[derive(Clone, Debug)]
pub struct Encoded {
    pub tokens: Vec<u32>,
    /// Each image is one image token so far. These are their numbers, counted over the conversation's messages.
    pub images: Vec<usize>,
    start: Start,
    /// Whether the reply continues a message of the assistant's.
    prefilled: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum PromptError {
    #[error("this model has no chat template, so it serves /v1/completions only")]
    NoTemplate,
    #[error("the chat template failed: {0}")]
    Template(String),
    #[error("the last message cannot be continued: {0}")]
    Prefill(&'static str),
    #[error("the tokenizer failed: {0}")]
    Tokenizer(String),
    #[error("This server's maximum context length is {context} tokens. The prompt has at least {at_least}.")]
    FarTooLong { context: usize, at_least: usize },
}

pub struct Chat {
    tokenizer: Arc<Tokenizer>,
    vocabulary: Arc<Vocabulary>,
    /// The tokenizer's own comes first.
    end_tokens: Vec<u32>,
    named_tokens: Map<String, Value>,
    layout: Option<Layout>,
    stretches: Stretches,
    compiler: grammar::Compiler,
    /// Its text, for a model that is shown images.
    image_token: String,
}

impl Chat {
    /// Reads a checkpoint's tokenizer and template. The tokenizer's own end token joins `end_tokens`.
    pub fn load(dir: &Path, end_tokens: &[u32]) -> Result<Self> {
        let tokenizer = Tokenizer::load(dir)?;
        let read = |name| json::read_if_present::<Value>(&dir.join(name)).map(Option::unwrap_or_default);
        let config = read("tokenizer_config.json")?;
        let named_tokens = named_tokens([&read("special_tokens_map.json")?, &config]);
        let own_end = named_tokens.get("eos_token").and_then(Value::as_str).and_then(|text| tokenizer.id_of(text));
        let chat = Self {
            vocabulary: Arc::new(tokenizer.vocabulary()?),
            tokenizer: Arc::new(tokenizer),
            end_tokens: own_end.into_iter().chain(end_tokens.iter().copied()).collect(),
            named_tokens,
            layout: None,
            stretches: Stretches::new(&[], ""),
            compiler: grammar::Compiler::default(),
            image_token: String::new(),
        };
        let Some(source) = template::find_source(dir, &config)? else { return Ok(chat) };
        let chat = chat.with_source(&source);
        if let Err(error) = chat.check_template() {
            tracing::warn!("chat requests may be refused, because {error}");
        }
        Ok(chat)
    }

    /// Replaces the checkpoint's template with the one in `file`, which must be able to render a user's message.
    pub fn with_template(self, file: &Path) -> Result<Self> {
        let unusable = || format!("cannot use the chat template {}", file.display());
        let chat = self.with_source(&template::read(file).with_context(unusable)?);
        chat.check_template().with_context(unusable)?;
        Ok(chat)
    }

    /// Has images stand as this token, which no message's text may be able to spell.
    pub fn with_image_token(mut self, id: u32) -> Result<Self> {
        let is_its = |token: &&AddedToken| {
            (token.special || token.content.starts_with("<|")) && self.tokenizer.id_of(&token.content) == Some(id)
        };
        let token = self.tokenizer.added_tokens().find(is_its).map(|token| token.content.clone());
        self.image_token = token.with_context(|| format!("its image token, {id}, is not a special token"))?;
        self.layout.iter_mut().for_each(|layout| layout.reserve(&self.image_token));
        Ok(self)
    }

    /// The prompt's token ids. One that is far longer than `context` is refused without tokenising all of it; one that
    /// is quick to count is returned whatever its length.
    ///
    /// This can take a while: call it from a thread that may block.
    pub fn encode(&self, prompt: Prompt, context: usize) -> Result<Encoded, PromptError> {
        let continues = matches!(&prompt, Prompt::Conversation(Conversation { opening: Opening::Continue, .. }));
        let (mut text, start, add_special_tokens) = match prompt {
            Prompt::Tokens(tokens) => {
                return Ok(Encoded { tokens, images: Vec::new(), start: Start::Continuation, prefilled: false });
            }
            Prompt::Text { text, add_special_tokens } => {
                (control::verbatim(&text), Start::Continuation, add_special_tokens)
            }
            Prompt::Conversation(conversation) => {
                let (text, start) = self.layout.as_ref().ok_or(PromptError::NoTemplate)?.render(conversation)?;
                (text, start, false)
            }
        };
        let images = control::place_images(&mut text, &self.image_token);
        self.tokenizer.refuse_if_far_too_long(&text, context)?;
        let tokens = if add_special_tokens {
            self.tokenizer.encode(&text, true)?
        } else {
            self.stretches.encode(&text, |stretch| self.tokenizer.encode(stretch, false))?
        };
        Ok(Encoded { tokens, images, start, prefilled: continues && start == Start::Continuation })
    }

    /// Checks `rules` and compiles their grammar, which can take a while too.
    pub fn plan(&self, prompt: &Encoded, rules: Rules) -> Result<Plan, RuleError> {
        Plan::new(self, prompt, rules)
    }

    /// The text of `tokens`, control tokens included.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| self.token_bytes(token)).copied().collect();
        let padded = self.vocabulary.pads_first_word && bytes.starts_with(b" ");
        String::from_utf8_lossy(&bytes[usize::from(padded)..]).into_owned()
    }

    /// Empty for an id that has no text.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        self.vocabulary.get(token)
    }

    /// The lengths of a prompt's prefixes that end a message, which most templates do with an end token.
    pub fn turn_ends(&self, prompt: &[u32]) -> Vec<usize> {
        let others = OTHER_MESSAGE_ENDS.iter().filter_map(|marker| self.tokenizer.id_of(marker));
        let ends: Vec<_> = self.end_tokens.iter().copied().chain(others).collect();
        (1..=prompt.len()).filter(|&len| ends.contains(&prompt[len - 1])).collect()
    }

    /// Those of [`gemma::MARKERS`] that the tokenizer has.
    fn call_markers(&self) -> impl Iterator<Item = u32> {
        gemma::MARKERS.iter().filter_map(|marker| self.tokenizer.id_of(marker))
    }

    fn with_source(mut self, source: &str) -> Self {
        let added: Vec<_> = self.tokenizer.added_tokens().collect();
        let controls = ControlTokens::new(added.iter().copied(), source);
        self.stretches = Stretches::new(&added, source);
        self.layout = Some(Layout::new(Template::new(source, self.named_tokens.clone()), source, controls));
        self.layout.iter_mut().for_each(|layout| layout.reserve(&self.image_token));
        self
    }

    fn check_template(&self) -> Result<(), PromptError> {
        const WORDS: &str = "A first message.";
        let conversation = Conversation { messages: vec![Message::new(Role::User, WORDS)], ..Conversation::default() };
        let (text, _) = self.layout.as_ref().ok_or(PromptError::NoTemplate)?.render(conversation)?;
        if text.contains(WORDS) { Ok(()) } else { Err(PromptError::Template("it leaves out the messages".into())) }
    }
}

/// `bos_token`, `eos_token` and their kin, each as text. A later file overrides an earlier one.
fn named_tokens(files: [&Value; 2]) -> Map<String, Value> {
    let entries = files.into_iter().filter_map(Value::as_object).flatten();
    entries
        .filter(|(name, _)| name.ends_with("_token"))
        .filter_map(|(name, token)| Some((name.clone(), token.as_str().or(token["content"].as_str())?.into())))
        .collect()
}

//! The one request type that every dialect translates to, with the fields that they all share, and how the server's
//! defaults and limits turn it into an order for the engine.

mod foreign;
mod options;

use serde_json::{Map, Value};

use super::error::ApiError;
use super::fields::Fields;
use super::{Served, tools, unsupported, vision};
use crate::chat::{Conversation, Effort, Encoded, Format, Plan, Prompt, Role, RuleField, Rules, ToolChoice};
use crate::engine::{Priority, Refusal, Shown, Turns};
use crate::sampling::{Penalties, Sampling, Scoring, seed_from_prompt};
pub use foreign::OTHER_DIALECTS;
use options::Options;

pub const MAX_MESSAGES: usize = 16_384;
/// Replies that one request may ask for, as choices, prompts or questions.
pub const MAX_REPLIES: usize = 128;
/// Stop strings are matched at every token, so their cost is bounded.
const MAX_STOPS: usize = 32;
const MAX_STOP_BYTES: usize = 256;
/// Counting goes past the window, so that a client can learn how much to cut, but not without end.
const MAX_COUNTED: usize = 1 << 20;
/// A conversation that asks for a title has fewer characters.
const TITLE_REQUEST_CHARACTERS: usize = 4096;

pub struct Job {
    pub prompt: Prompt,
    pub rules: Rules,
    /// The dialect's name for the field that gave `rules.format`.
    pub format_field: &'static str,
    pub max_tokens: Option<usize>,
    pub scoring: Option<Scoring>,
    pub model: Option<String>,
    options: Options,
}

/// A job with its prompt encoded, its grammar compiled and nothing left to a default.
pub struct Order {
    pub model: String,
    pub prompt: Vec<u32>,
    pub images: Vec<Shown>,
    pub turns: Turns,
    pub plan: Plan,
    pub max_tokens: usize,
    pub sampling: Sampling,
    pub penalties: Penalties,
    pub scoring: Option<Scoring>,
    pub draft: bool,
    pub cache: bool,
    pub priority: Priority,
    pub return_token_ids: bool,
    pub return_drafted: bool,
}

impl Job {
    pub fn new(prompt: Prompt) -> Self {
        let mut rules = Rules::default();
        if let Prompt::Conversation(conversation) = &prompt {
            rules.tools = conversation.tools.clone();
        }
        let (format_field, options) = ("response_format", Options::default());
        Self { prompt, rules, format_field, max_tokens: None, scoring: None, model: None, options }
    }

    /// Takes the fields that mean the same in every dialect.
    pub fn parse(prompt: Prompt, fields: &mut Fields) -> Result<Self, ApiError> {
        unsupported::refuse(fields, foreign::OTHER_SERVERS)?;
        let mut job = Self { options: Options::parse(fields)?, ..Self::new(prompt) };
        job.model = fields.take("model").and_then(|model| serde_json::from_value(model).ok());
        job.rules.ignore_eos = fields.boolean("ignore_eos")?.unwrap_or(false);
        job.rules.thinking_budget = fields.integer_in("thinking_budget", 0..=u32::MAX as usize)?.filter(|&n| n > 0);
        if let Prompt::Conversation(conversation) = &mut job.prompt {
            let object = |value| serde_json::from_value::<Map<_, _>>(value).ok();
            let mut variables =
                fields.take_as("chat_template_kwargs", "must be an object", object)?.unwrap_or_default();
            // An effort there counts as the request's, unless the request has its own.
            if let Some(effort) = variables.get("reasoning_effort").and_then(|effort| effort.as_str()?.parse().ok()) {
                variables.remove("reasoning_effort");
                conversation.effort.get_or_insert(effort);
            }
            conversation.variables.extend(variables);
        }
        Ok(job)
    }

    /// The same job with another prompt.
    pub fn for_prompt(&self, prompt: Prompt) -> Self {
        let Self { rules, scoring, model, options, .. } = self;
        Self {
            prompt,
            rules: rules.clone(),
            scoring: scoring.clone(),
            model: model.clone(),
            options: options.clone(),
            ..*self
        }
    }

    pub(super) fn prompt_tokens(mut self, served: &Served) -> Result<Vec<u32>, ApiError> {
        self.settle(served)?;
        Ok(encode(served, self.prompt, served.engine.context().max(MAX_COUNTED))?.0.tokens)
    }

    pub(super) fn order(mut self, served: &Served) -> Result<Order, ApiError> {
        self.settle(served)?;
        let (context, vocabulary) = (served.engine.context(), served.engine.vocabulary());
        let Options { preferences, seed, penalties, draft, cache, priority, return_token_ids, return_drafted } =
            self.options;
        if let Some((token, _)) = penalties.bias.iter().find(|(token, _)| *token as usize >= vocabulary) {
            return Err(ApiError::field("logit_bias", &format!("has the id {token}; the vocabulary has {vocabulary}")));
        }
        let model = served.id(self.model.as_deref()).to_owned();
        let yields = served.background.contains(&model) || asks_for_a_title(&self.prompt);
        let user_spoke_last = user_spoke_last(&self.prompt);

        let (encoded, images) = encode(served, self.prompt, context)?;
        if encoded.tokens.len() >= context {
            return Err(Refusal::TooLong { prompt: encoded.tokens.len(), context }.into());
        }
        let plan = served.chat.plan(&encoded, self.rules).map_err(|error| {
            let field = match error.field {
                RuleField::Tools => "tools",
                RuleField::ToolChoice => "tool_choice",
                RuleField::Format => self.format_field,
            };
            ApiError::field(field, &format!("cannot be used: {error}"))
        })?;
        let seed = seed.unwrap_or_else(|| seed_from_prompt(&encoded.tokens, served.seed_salt));
        Ok(Order {
            model,
            turns: Turns { ends: served.chat.turn_ends(&encoded.tokens), user_spoke_last },
            prompt: encoded.tokens,
            images,
            plan,
            max_tokens: self.max_tokens.or(served.max_tokens).unwrap_or(context).min(context),
            sampling: preferences.or(served.preferences).with_seed(seed),
            penalties,
            scoring: self.scoring,
            draft: draft.unwrap_or(true) && served.drafts,
            cache: cache.unwrap_or(true),
            priority: priority.unwrap_or(if yields { Priority::Background } else { Priority::Foreground }),
            return_token_ids,
            return_drafted,
        })
    }

    /// Checks the limits, and applies what shapes the prompt.
    fn settle(&mut self, served: &Served) -> Result<(), ApiError> {
        tools::check_limits(&self.rules.tools)?;
        let Prompt::Conversation(conversation) = &mut self.prompt else { return Ok(()) };
        if conversation.messages.len() > MAX_MESSAGES {
            return Err(ApiError::invalid(format!("the conversation is over the limit of {MAX_MESSAGES} messages")));
        }
        if matches!(self.rules.choice, ToolChoice::None) {
            conversation.tools.clear();
        }
        let defaults = &served.reasoning;
        if conversation.effort.is_none() {
            conversation.thinking = conversation.thinking.or(defaults.thinking);
            conversation.effort = defaults.effort;
        }
        self.rules.thinking_budget = self.rules.thinking_budget.or(defaults.budget);
        Ok(())
    }
}

/// A prompt's tokens, with those of its images.
fn encode(served: &Served, mut prompt: Prompt, context: usize) -> Result<(Encoded, Vec<Shown>), ApiError> {
    let messages = if let Prompt::Conversation(it) = &mut prompt { &mut it.messages[..] } else { &mut [] };
    let Some(vision) = &served.vision else {
        vision::leave_out(messages)?;
        return Ok((served.chat.encode(prompt, context)?, Vec::new()));
    };
    let (pixels, mut encoded) = (vision.read(messages)?, served.chat.encode(prompt, context)?);
    let images = vision.place(&mut encoded, &pixels)?;
    Ok((encoded, images))
}

pub fn stops(fields: &mut Fields, field: &str) -> Result<Vec<String>, ApiError> {
    let strings = |value| match value {
        Value::String(one) => Some(vec![one]),
        list => serde_json::from_value::<Vec<String>>(list).ok(),
    };
    let mut stops = fields.take_as(field, "must be a string or a list of strings", strings)?.unwrap_or_default();
    if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        return Err(fields.error(field, &format!("takes at most {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes each")));
    }
    stops.retain(|stop| !stop.is_empty());
    Ok(stops)
}

pub fn effort(fields: &mut Fields, field: &str) -> Result<Option<Effort>, ApiError> {
    let rule = "must be none, minimal, low, medium, high, xhigh or max";
    fields.take_as(field, rule, |effort| effort.as_str()?.parse().ok())
}

/// The `schema` of a `json_schema` format.
pub fn schema(format: &mut Fields) -> Result<Format, ApiError> {
    let schema = format.take("schema").filter(Value::is_object);
    schema.map(Format::JsonSchema).ok_or_else(|| format.error("schema", "must be an object"))
}

/// Agents add a system message after a tool's result, which does not end the loop.
fn user_spoke_last(prompt: &Prompt) -> bool {
    let Prompt::Conversation(Conversation { messages, .. }) = prompt else { return false };
    messages.iter().rfind(|message| message.role != Role::System).is_some_and(|last| last.role != Role::Tool)
}

/// Agents ask for a title beside the turn that their user waits for.
fn asks_for_a_title(prompt: &Prompt) -> bool {
    let Prompt::Conversation(Conversation { messages, tools, .. }) = prompt else { return false };
    let mut system = messages.iter().take_while(|message| message.role == Role::System);
    tools.is_empty()
        && messages.iter().flat_map(|message| message.content.chars()).nth(TITLE_REQUEST_CHARACTERS - 1).is_none()
        && system.any(|message| message.content.to_lowercase().contains("title"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chat::Message;

    #[test]
    fn a_system_message_after_a_result_is_not_the_user_speaking() {
        let spoke = [Role::User, Role::Tool].map(|role| {
            let messages = vec![Message::new(role, ""), Message::new(Role::System, "")];
            user_spoke_last(&Prompt::Conversation(Conversation { messages, ..Conversation::default() }))
        });
        assert_eq!(spoke, [true, false]);
    }
}

//! A Responses request as a job.

use serde_json::{Value, json};

use super::input::{Input, Reading};
use super::store::{Store, StoredInput};
use super::toolbox::Toolbox;
use crate::chat::{Conversation, Format, Message, Prompt, Role};
use crate::sampling::Scoring;
use crate::server::error::ApiError;
use crate::server::fields::Fields;
use crate::server::job::{self, Job};
use crate::server::unsupported;

const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("background", &["false"]),
    ("conversation", &[]),
    ("prompt", &[]),
    ("context_management", &["[]"]),
    ("truncation", &["\"disabled\""]),
    ("moderation", &[]),
];
const LOGPROBS: &str = "message.output_text.logprobs";
const METADATA_RULE: &str = "takes at most 16 keys of 64 characters, each with a string of at most 512";

pub struct Request {
    pub job: Job,
    pub streamed: bool,
    /// The fields that a response repeats.
    pub settings: Value,
    pub toolbox: Toolbox,
    /// None if the response is not to be stored.
    pub input: Option<StoredInput>,
}

impl Request {
    pub fn parse(mut fields: Fields, store: &Store) -> Result<Self, ApiError> {
        let settings = settings(&fields);
        unsupported::refuse(&mut fields, UNSUPPORTED)?;
        fields.take_as("metadata", METADATA_RULE, |metadata| is_metadata(&metadata).then_some(()))?;
        let input = Input::gather(&mut fields, store)?;
        let stored = fields.boolean("store")?.unwrap_or(true).then(|| input.to_stored()).transpose()?;

        let mut reading = Reading::new(fields.string("instructions")?);
        let mut toolbox = Toolbox::new(fields.objects("tools")?.unwrap_or_default())?;
        let mut reasoning = fields.object_or_empty("reasoning")?;
        unsupported::refuse(&mut reasoning, &[("mode", &["\"standard\""])])?;
        reading.effort = job::effort(&mut reasoning, "effort")?;
        input.read(&mut reading, &mut toolbox)?;
        let (effort, mut messages) = (reading.effort, reading.history.finish()?);
        if reasoning.string("context")?.is_some_and(|context| context == "current_turn") {
            forget_earlier_reasoning(&mut messages);
        }
        let conversation = Conversation { messages, tools: toolbox.offered(), effort, ..Conversation::default() };

        let mut job = Job::parse(Prompt::Conversation(conversation), &mut fields)?;
        job.max_tokens = fields.count("max_output_tokens")?;
        job.scoring = scoring(&mut fields)?;
        job.rules.stops = job::stops(&mut fields, "stop")?;
        job.rules.choice = toolbox.choice(&mut fields)?;
        job.rules.parallel = fields.boolean("parallel_tool_calls")?.unwrap_or(true);
        (job.format_field, job.rules.format) = ("text.format", format(&mut fields)?);
        unsupported::refuse(&mut fields, job::OTHER_DIALECTS)?;
        Ok(Self { job, streamed: fields.boolean("stream")? == Some(true), settings, toolbox, input: stored })
    }
}

fn settings(fields: &Fields) -> Value {
    let mut settings = json!({
        "background": false,
        "instructions": null,
        "max_output_tokens": null,
        "metadata": {},
        "parallel_tool_calls": true,
        "previous_response_id": null,
        "reasoning": {"effort": null, "summary": null},
        "store": true,
        "temperature": null,
        "text": {"format": {"type": "text"}},
        "tool_choice": "auto",
        "tools": [],
        "top_logprobs": 0,
        "top_p": null,
        "truncation": "disabled",
    });
    for (name, value) in settings.as_object_mut().into_iter().flatten() {
        if let Some(sent) = fields.peek(name) {
            value.clone_from(sent);
        }
    }
    settings
}

fn is_metadata(metadata: &Value) -> bool {
    let within = |text: &str, most| text.chars().nth(most).is_none();
    metadata.as_object().is_some_and(|pairs| {
        let fits = |(key, value): (&String, &Value)| within(key, 64) && value.as_str().is_some_and(|v| within(v, 512));
        pairs.len() <= 16 && pairs.iter().all(fits)
    })
}

fn forget_earlier_reasoning(messages: &mut [Message]) {
    let turn = messages.iter().rposition(|message| message.role == Role::User).unwrap_or(0);
    messages[..turn].iter_mut().for_each(|message| message.reasoning = None);
}

/// Everything else that `include` can name belongs to hosted tools or to encrypted reasoning.
fn scoring(fields: &mut Fields) -> Result<Option<Scoring>, ApiError> {
    let strings = |list| serde_json::from_value::<Vec<String>>(list).ok();
    let include = fields.take_as("include", "must be a list of strings", strings)?.unwrap_or_default();
    let top = fields.integer_in("top_logprobs", 0..=Scoring::MOST_TOP)?.unwrap_or(0);
    Ok((top > 0 || include.iter().any(|name| name == LOGPROBS)).then(|| Scoring { top, ..Scoring::default() }))
}

fn format(fields: &mut Fields) -> Result<Option<Format>, ApiError> {
    let Some(mut format) = fields.object_or_empty("text")?.object("format")? else { return Ok(None) };
    match format.required_string("type")?.as_str() {
        "text" => Ok(None),
        "json_object" => Ok(Some(Format::JsonObject)),
        "json_schema" => job::schema(&mut format).map(Some),
        _ => Err(format.error("type", "must be text, json_object or json_schema")),
    }
}

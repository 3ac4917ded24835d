//! Lays a conversation out as a prompt's text, and notes where that leaves the model.

use serde_json::{Map, Value};

use super::control::{CUT, ControlTokens};
use super::habits::{Calls, EFFORT_LINE, Habits, Results};
use super::history::{self, Turn};
use super::python_text::stripped;
use super::reply::{Start, ThinkTags};
use super::template::Template;
use super::{Conversation, Effort, Message, Opening, PromptError, Role, tool_prompt, tool_turns};

pub struct Layout {
    pub template: Template,
    pub habits: Habits,
    controls: ControlTokens,
}

impl Layout {
    pub fn new(template: Template, source: &str, controls: ControlTokens) -> Self {
        Self { habits: Habits::of(&template, source), template, controls }
    }

    /// Keeps even the model's own messages from spelling this token.
    pub fn reserve(&mut self, token: &str) {
        self.controls.special.add(token);
    }

    /// The prompt's shielded text.
    pub fn render(&self, mut conversation: Conversation) -> Result<(String, Start), PromptError> {
        let opening = settle_opening(&mut conversation)?;
        let listed = conversation.tools.iter().filter(|tool| !tool.deferred);
        let mut tools: Vec<_> = listed.map(|tool| history::tool(tool, &self.controls)).collect();
        let mut turns = history::turns(&conversation.messages, &self.controls);
        if self.habits.calls == Calls::BuiltIn {
            turns = tool_prompt::spell_out(turns, &std::mem::take(&mut tools));
        }
        let mut turns = history::fit(turns, &self.habits);
        if let Some(last) = turns.last_mut().filter(|_| opening == Opening::Continue) {
            // The space shows whether the template trims the message.
            last.content.extend([CUT, " "]);
        }
        let turns = match self.habits.results {
            Results::OwnTurn => turns,
            Results::ModelTurn => tool_turns::in_written_order(turns),
            Results::Embedded => tool_turns::embed_results(tool_turns::in_written_order(turns)),
        };

        let mut variables = self.variables(&conversation);
        let thinking = variables.get("enable_thinking").and_then(Value::as_bool);
        variables.entry("add_generation_prompt").or_insert((opening == Opening::NewTurn).into());
        if !tools.is_empty() {
            variables.entry("tools").or_insert(tools.into());
        }
        let mut text = self.template.render(turns.into_iter().map(Turn::into_json).collect(), variables)?;
        if thinking == Some(false) && self.habits.always_states_effort {
            remove_effort_line(&mut text);
        }
        match opening {
            Opening::NewTurn => Ok(self.new_turn(text, thinking)),
            Opening::Nothing => Ok((text, Start::Answer)),
            Opening::Continue => self.continued(text, conversation.messages.last()),
        }
    }

    fn variables(&self, conversation: &Conversation) -> Map<String, Value> {
        let (given, effort) = (&conversation.variables, conversation.effort);
        let given_thinking = given.get("thinking").and_then(|thinking| match thinking["type"].as_str() {
            Some(kind) => Some(kind != "disabled"),
            None => thinking.as_bool(),
        });
        let thinking = given_thinking.or(match effort {
            Some(Effort::None) => Some(false),
            _ => conversation.thinking.or(effort.map(|_| true)),
        });

        let mut variables = Map::new();
        variables.extend(thinking.map(|thinking| ("enable_thinking".into(), thinking.into())));
        let level = effort.filter(|&effort| effort != Effort::None).map(|effort| self.habits.nearest(effort));
        variables.extend(level.map(|level| ("reasoning_effort".into(), level.name().into())));
        variables.extend(given.iter().map(|(name, value)| (name.clone(), self.controls.all.json(value))));
        variables
    }

    fn new_turn(&self, text: String, thinking: Option<bool>) -> (String, Start) {
        let Some(ThinkTags { open, label, close, .. }) = self.habits.think_tags else { return (text, Start::Answer) };
        let end = text.trim_end();
        let opened = end.strip_suffix(label).is_some_and(|rest| rest.ends_with(open));
        let start = match thinking {
            _ if end.ends_with(close) => Start::Answer,
            // This template has no switch and always opens the block.
            Some(false) if opened => return (text + close, Start::Answer),
            _ if opened => Start::Reasoning,
            _ => Start::Undecided,
        };
        (text, start)
    }

    fn continued(&self, mut text: String, last: Option<&Message>) -> Result<(String, Start), PromptError> {
        let cut = text.rfind(CUT).ok_or(PromptError::Prefill("the chat template does not render it"))?;
        let trimmed = !text[cut + CUT.len()..].starts_with(' ');
        text.truncate(if trimmed { text[..cut].trim_end_matches(stripped(None)).len() } else { cut });
        // A tag that is a special token has stayed text, and opens nothing.
        let content = self.controls.special.text(last.map_or("", |message| &message.content));
        let unclosed = self.habits.think_tags.is_some_and(|tags| content.rfind(tags.open) > content.rfind(tags.close));
        Ok((text, if unclosed { Start::Reasoning } else { Start::Continuation }))
    }
}

fn remove_effort_line(text: &mut String) {
    if let Some((before, level)) = text.split_once(EFFORT_LINE) {
        *text = [before, level.trim_start_matches(|character: char| character.is_ascii_alphabetic())].concat();
    }
}

/// Checks the message to continue. An empty one asks for no more than a new turn.
fn settle_opening(conversation: &mut Conversation) -> Result<Opening, PromptError> {
    if conversation.opening != Opening::Continue {
        return Ok(conversation.opening);
    }
    let last = conversation.messages.last().filter(|last| last.role == Role::Assistant);
    let last = last.ok_or(PromptError::Prefill("it is not the assistant's"))?;
    if !last.calls.is_empty() {
        return Err(PromptError::Prefill("it has tool calls, whose results must come next"));
    }
    if last.content.is_empty() && last.reasoning.as_ref().is_none_or(String::is_empty) {
        conversation.messages.pop();
        return Ok(Opening::NewTurn);
    }
    Ok(Opening::Continue)
}

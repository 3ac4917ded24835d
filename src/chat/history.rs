//! Brings messages and tools into the one form that a template is given, whichever dialect they came from.
//!
//! The first step shields every string (see [`control`](super::control)), so markup that later steps add is meant.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::control::{ControlTokens, image_mark};
use super::habits::Habits;
use super::{Message, Role, Tool};

/// A message whose text is shielded.
pub struct Turn {
    pub role: Role,
    pub content: String,
    pub calls: Vec<Call>,
    /// What else templates read, under their names for it.
    pub fields: Map<String, Value>,
}

pub struct Call {
    pub id: String,
    pub name: String,
    pub arguments: Value,
}

impl Turn {
    pub fn new(role: Role, content: String) -> Self {
        Self { role, content, calls: Vec::new(), fields: Map::new() }
    }

    pub fn append(&mut self, paragraph: &str) {
        if !self.content.is_empty() && !paragraph.is_empty() {
            self.content += "\n\n";
        }
        self.content += paragraph;
    }

    pub fn into_json(self) -> Value {
        let role = ["system", "user", "assistant", "tool"][self.role as usize];
        let mut message = Map::from_iter([("role".into(), role.into()), ("content".into(), self.content.into())]);
        message.extend(self.fields);
        // Templates test for the key, so an empty list must not reach them.
        if !self.calls.is_empty() {
            let call = |Call { id, name, arguments }| {
                let function: Value = [("name", name.into()), ("arguments", arguments)].into_iter().collect();
                Value::from_iter([("id", id.into()), ("type", "function".into()), ("function", function)])
            };
            message.insert("tool_calls".into(), self.calls.into_iter().map(call).collect());
        }
        message.into()
    }
}

pub fn tool(tool: &Tool, controls: &ControlTokens) -> Value {
    let mut function = json!({"name": controls.all.text(&tool.name)});
    if let Some(description) = tool.description.as_ref().filter(|description| !description.is_empty()) {
        function["description"] = controls.all.text(description).into();
    }
    function["parameters"] = match &tool.parameters {
        Value::Null => json!({"type": "object", "properties": {}}),
        schema => controls.all.json(schema),
    };
    Value::from_iter([("type", "function".into()), ("function", function)])
}

/// Call ids differ between dialects and some templates print them, so calls are numbered afresh. Other
/// templates show no ids, so results are put in the order of their calls, whatever order they finished in.
pub fn turns(messages: &[Message], controls: &ControlTokens) -> Vec<Turn> {
    let (mut calls, mut marks) = (Calls::default(), (0..).map(image_mark));
    let turn = |message: &Message| {
        let shield = if message.role == Role::Assistant { &controls.special } else { &controls.all };
        let (mut turn, mut taken) = (Turn::new(message.role, String::new()), 0);
        for (image, mark) in message.images.iter().zip(&mut marks) {
            turn.content.extend([shield.text(&message.content[taken..image.note.start]), mark]);
            taken = image.note.end;
        }
        turn.content += &shield.text(&message.content[taken..]);
        let (mut name, mut answered) = (message.name.clone(), None);
        match message.role {
            Role::Assistant => {
                let reasoning = message.reasoning.as_ref().filter(|reasoning| !reasoning.is_empty());
                turn.fields.extend(reasoning.map(|text| ("reasoning_content".into(), controls.all.text(text).into())));
                calls.next_answered = calls.names.len();
                turn.calls.extend(message.calls.iter().map(|call| Call {
                    id: call_id(calls.add(&call.id, &call.name)),
                    name: controls.all.text(&call.name),
                    arguments: controls.all.json(&parsed_arguments(&call.arguments)),
                }));
            }
            Role::Tool => {
                let number = calls.answered_by(message.call_id.as_deref());
                turn.fields.insert("tool_call_id".into(), call_id(number).into());
                (name, answered) = (calls.names.get(number).cloned().or(name), Some(number));
            }
            Role::System | Role::User => {}
        }
        turn.fields.extend(name.map(|name| ("name".into(), controls.all.text(&name).into())));
        (turn, answered)
    };
    let mut turns: Vec<_> = messages.iter().map(turn).collect();
    turns.split_mut(|(_, answered)| answered.is_none()).for_each(|results| results.sort_by_key(|(_, call)| *call));
    turns.into_iter().map(|(turn, _)| turn).collect()
}

#[derive(Default)]
struct Calls {
    names: Vec<String>,
    numbers: HashMap<String, usize>,
    next_answered: usize,
}

impl Calls {
    fn add(&mut self, id: &str, name: &str) -> usize {
        let number = self.names.len();
        self.names.push(name.into());
        if !id.is_empty() {
            self.numbers.insert(id.into(), number);
        }
        number
    }

    /// A result that names no known call answers the next one in order.
    fn answered_by(&mut self, id: Option<&str>) -> usize {
        self.next_answered += 1;
        id.and_then(|id| self.numbers.get(id).copied()).unwrap_or(self.next_answered - 1)
    }
}

/// Nine letters and digits, which the strictest templates ask for.
fn call_id(number: usize) -> String {
    format!("call{number:05}")
}

/// A call's arguments as an object. Text that is none, such as a call that was cut short, becomes the one value in it.
pub fn parsed_arguments(text: &str) -> Value {
    match serde_json::from_str(text) {
        Ok(Value::Object(arguments)) => arguments.into(),
        Ok(Value::Null) => json!({}),
        _ if text.trim().is_empty() => json!({}),
        _ => json!({"malformed_arguments": text}),
    }
}

/// Joins the system messages at the start, and gives the template only the roles that it takes where they stand.
///
/// A later system message never moves to the top, which would change the prompt's beginning on every turn. It joins
/// the turn before it if it can: as a user's turn of its own, it would make templates drop the reasoning before it.
pub fn fit(turns: Vec<Turn>, habits: &Habits) -> Vec<Turn> {
    let mut fitted: Vec<Turn> = Vec::with_capacity(turns.len());
    let (mut leading, mut stands_in) = (true, false);
    for mut turn in turns {
        leading &= turn.role == Role::System;
        let misplaced = turn.role == Role::System && !if leading { habits.first_system } else { habits.later_system };
        let joins = |last: Role| match (last, turn.role) {
            (Role::User | Role::Tool, Role::System) if misplaced => true,
            (Role::User, Role::User) => stands_in || !habits.two_user_turns,
            _ => leading,
        };
        if let Some(last) = fitted.last_mut().filter(|last| joins(last.role)) {
            last.append(&turn.content);
            stands_in &= misplaced;
        } else {
            stands_in = misplaced;
            turn.role = if misplaced { Role::User } else { turn.role };
            fitted.push(turn);
        }
    }
    fitted
}

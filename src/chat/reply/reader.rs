//! Makes the pieces that a client sees from a parser's events.

use std::ops::Range;
use std::sync::Arc;

use super::answer::Answer;
use super::arguments::Arguments;
use super::cursor::Cursor;
use super::{Event, Expected, Parser};

/// No piece is empty, and pieces of one kind join to the whole.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Reasoning(String),
    Text(String),
    /// The name of the tool.
    CallStart(String),
    /// A fragment of JSON text.
    Arguments(String),
    CallEnd,
}

pub struct Reader {
    parser: Parser,
    writer: Writer,
}

impl Reader {
    pub(in crate::chat) fn new(expected: Arc<Expected>) -> Self {
        let parser = Parser::new(expected.clone());
        let writer =
            Writer { expected, pieces: Vec::new(), thought: None, held: String::new(), call: None, stop: None };
        Self { parser, writer }
    }

    /// Reads more of the reply, and returns what no later token can take back.
    pub fn read(&mut self, tokens: &[u32]) -> Vec<Piece> {
        let mut events = Vec::new();
        tokens.iter().for_each(|&token| self.parser.push(token, &mut |event| events.push(event)));
        self.write(events, false)
    }

    /// Ends the reply, and returns what was held back. `cut_short` says that the token limit ended it.
    pub fn finish(&mut self, cut_short: bool) -> Vec<Piece> {
        let mut events = Vec::new();
        self.parser.end(cut_short, &mut |event| events.push(event));
        self.write(events, cut_short)
    }

    /// Whether the reply is over, by an end token, a stop string or its one allowed call.
    pub fn ended(&self) -> bool {
        self.parser.ended()
    }

    pub fn matched_stop(&self) -> Option<&str> {
        self.writer.stop.map(|index| self.writer.expected.stops[index].as_str())
    }

    /// The think block's tokens, with its markers.
    pub fn reasoning_tokens(&self) -> usize {
        self.parser.reasoning_tokens()
    }

    fn write(&mut self, events: Vec<Event>, cut_short: bool) -> Vec<Piece> {
        let (reply, writer) = (self.parser.reply(), &mut self.writer);
        events.into_iter().for_each(|event| writer.event(event, reply));
        if self.parser.ended() {
            writer.end_reasoning(reply, !cut_short);
            writer.release(writer.held.len());
        } else {
            writer.release(writer.possible_stop());
        }
        std::mem::take(&mut writer.pieces)
    }
}

struct Writer {
    expected: Arc<Expected>,
    pieces: Vec<Piece>,
    thought: Option<Thought>,
    /// Text that may be the start of a stop string.
    held: String,
    /// The open call's tool, and its arguments unless they come as JSON.
    call: Option<(usize, Option<Arguments>)>,
    stop: Option<usize>,
}

/// An open think block. Calls at its end count if the reply ends without closing it, so they are held.
struct Thought {
    /// The reasoning that has not gone out.
    unsent: Range<usize>,
    watcher: Answer,
    calls: Vec<Event>,
}

impl Writer {
    fn event(&mut self, event: Event, reply: Cursor) {
        let text = reply.text;
        match event {
            Event::Reasoning(range) => self.reasoning(range, reply),
            Event::ReasoningEnd => self.end_reasoning(reply, false),
            Event::Text(range) => self.held += &text[range],
            Event::Stop(index) => {
                self.held.truncate(self.held.len() - self.expected.stops[index].len());
                self.stop = Some(index);
            }
            Event::Call(tool) => {
                self.release(self.held.len());
                self.push(Piece::CallStart(self.expected.tools[tool].name.clone()));
                self.call = Some((tool, Some(Arguments::default())));
            }
            Event::Json(range) => self.json(text[range].into()),
            Event::Respelled(json) => self.json(json),
            Event::Key(..) | Event::Value(_) | Event::ValueEnd => self.bare_argument(event, text),
            Event::CallEnd => {
                if let Some((_, Some(arguments))) = self.call.take() {
                    self.push(Piece::Arguments(arguments.end()));
                }
                self.push(Piece::CallEnd);
            }
        }
    }

    fn json(&mut self, json: String) {
        self.call = None;
        self.push(Piece::Arguments(json));
    }

    fn bare_argument(&mut self, event: Event, text: &str) {
        let Some((tool, Some(arguments))) = &mut self.call else { return };
        let json = match event {
            Event::Key(range, declared) => arguments.key(&self.expected.tools[*tool], &text[range], declared),
            Event::Value(range) => arguments.value(&text[range]),
            _ => arguments.value_end(),
        };
        self.push(Piece::Arguments(json));
    }

    /// Line ends before the reasoning and white space after it are framing.
    fn reasoning(&mut self, range: Range<usize>, reply: Cursor) {
        let text = &reply.text[..range.end];
        let start = range.end - text[range.clone()].trim_start_matches('\n').len();
        if self.thought.is_none() && start == range.end {
            return;
        }
        let new = || Thought { unsent: start..start, watcher: Answer::watching(start), calls: Vec::new() };
        let Thought { unsent, watcher, calls } = self.thought.get_or_insert_with(new);
        let from = unsent.start;
        unsent.end = range.end;
        watcher.read(&self.expected, Cursor { text, ..reply }, &mut |event| match event {
            Event::Text(character) if text[character.clone()].trim().is_empty() => {}
            Event::Text(character) => {
                unsent.start = character.end;
                calls.clear();
            }
            call => calls.push(call),
        });
        let settled = from..unsent.start;
        self.push(Piece::Reasoning(text[settled].into()));
    }

    fn end_reasoning(&mut self, reply: Cursor, calls_count: bool) {
        let Some(Thought { unsent, calls, .. }) = self.thought.take() else { return };
        if !(calls_count && !self.expected.bound && matches!(calls.last(), Some(Event::CallEnd))) {
            return self.push(Piece::Reasoning(reply.text[unsent].trim_end().into()));
        }
        let wanted = if self.expected.parallel { usize::MAX } else { 1 };
        for event in calls.split_inclusive(|event| matches!(event, Event::CallEnd)).take(wanted).flatten() {
            self.event(event.clone(), reply);
        }
    }

    /// Where the held text begins to look like a stop string.
    fn possible_stop(&self) -> usize {
        let opens_a_stop = |at: &usize| self.expected.stops.iter().any(|stop| stop.starts_with(&self.held[*at..]));
        self.held.char_indices().map(|(at, _)| at).find(opens_a_stop).unwrap_or(self.held.len())
    }

    fn release(&mut self, bytes: usize) {
        let text = self.held.drain(..bytes).collect();
        self.push(Piece::Text(text));
    }

    fn push(&mut self, piece: Piece) {
        use Piece::{Arguments, Reasoning, Text};
        match (self.pieces.last_mut(), piece) {
            (_, Reasoning(text) | Text(text) | Arguments(text)) if text.is_empty() => {}
            (Some(Reasoning(last)), Reasoning(more))
            | (Some(Text(last)), Text(more))
            | (Some(Arguments(last)), Arguments(more)) => *last += &more,
            (_, piece) => self.pieces.push(piece),
        }
    }
}

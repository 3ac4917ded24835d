//! The part of a reply after its reasoning: text, stop strings, and where calls begin.

use std::ops::Range;

use super::cursor::{Alternative, Cursor, Look, Miss};
use super::{CALL, Callable, Event, Expected, Sink, Syntax, dsml, gemma, glm, inline, json, xml};

#[derive(Clone, Copy)]
pub struct Answer {
    /// Everything before this has been reported.
    at: usize,
    state: State,
    /// Set when this only watches reasoning for calls: it then has no stop strings, no bare calls and no end.
    watching: bool,
}

#[derive(Clone, Copy)]
enum State {
    /// The line ends after a think block.
    Gap,
    Start,
    /// A run of text that began at `from`. No call opens before `plain_until`.
    Text {
        from: usize,
        plain_until: usize,
    },
    /// With the start of the run of text that goes on if this is no call.
    Call(Body, usize),
    AfterCall,
    Ended,
}

#[derive(Clone, Copy)]
pub enum Body {
    Json(json::Body),
    Xml(xml::Body),
    Gemma(gemma::Body),
    /// With the tool that it calls.
    Inline(usize, inline::Body),
}

/// What one step through a call has found.
pub enum Progress {
    Inside,
    Closed,
    /// Nothing was reported, and the markup at `from` turns out to be text, at least up to `plain_until`.
    NotACall {
        from: usize,
        plain_until: usize,
    },
}

impl Answer {
    pub fn at(at: usize) -> Self {
        Self { at, state: State::Start, watching: false }
    }

    pub fn after_gap(at: usize) -> Self {
        Self { state: State::Gap, ..Self::at(at) }
    }

    pub fn watching(at: usize) -> Self {
        Self { watching: true, ..Self::at(at) }
    }

    pub fn ended(&self) -> bool {
        matches!(self.state, State::Ended)
    }

    /// Whether a call has been reported and has not ended.
    pub fn inside_call(&self) -> bool {
        matches!(self.state, State::Call(body, _) if !matches!(body, Body::Json(json::Body::Unannounced { .. })))
    }

    /// Reports the key or number that a call was cut in, which was held to see how it ends.
    pub fn break_off(&self, length: usize, out: Sink) {
        if matches!(self.state, State::Call(Body::Gemma(_), _)) {
            out(Event::Json(self.at..length));
        }
    }

    /// Reports all of `reply` that can be settled.
    pub fn read(&mut self, expected: &Expected, reply: Cursor, out: Sink) {
        let mut cursor = Cursor { at: self.at, ..reply };
        while let Ok(state) = self.step(expected, &mut cursor, out) {
            (self.at, self.state) = (cursor.at, state);
        }
    }

    /// Fails when there is too little text to go on, and has then reported nothing.
    fn step(&self, expected: &Expected, cursor: &mut Cursor, out: Sink) -> Look<State> {
        let text_from = |from| State::Text { from, plain_until: from };
        let here = *cursor;
        match self.state {
            State::Gap => match here.literal("\n") {
                Err(Miss::No) => Ok(State::Start),
                after => {
                    *cursor = after?;
                    Ok(State::Gap)
                }
            },
            State::Start => {
                let bare = expected.bare_calls && !self.watching;
                open_call(expected, cursor, here.at, bare, out).otherwise(|| Ok(text_from(here.at)))
            }
            State::Text { from, plain_until } => {
                let may_open = expected.calls_after_text && here.at >= plain_until;
                let opened = if may_open { open_call(expected, cursor, from, false, out) } else { Err(Miss::No) };
                opened.otherwise(|| self.read_character(expected, cursor, from, out))
            }
            State::Call(body, run) => self.read_call(body, run, expected, cursor, out),
            State::AfterCall => {
                *cursor = here.word(",").otherwise(|| here.optional_word(";"))?;
                open_call(expected, cursor, cursor.at, true, out).otherwise(|| {
                    *cursor = here.end().otherwise(|| Ok(here))?;
                    Ok(text_from(cursor.at))
                })
            }
            State::Ended => Err(Miss::No),
        }
    }

    /// A character at a time, so that the stop string that ends first wins wherever the tokens are cut.
    fn read_character(&self, expected: &Expected, cursor: &mut Cursor, from: usize, out: Sink) -> Look<State> {
        out(Event::Text(cursor.next()?.1));
        let run = &cursor.text[from..cursor.at];
        let matches = expected.stops.iter().enumerate().filter(|(_, stop)| !self.watching && run.ends_with(*stop));
        Ok(matches.max_by_key(|(_, stop)| stop.len()).map_or(self.state, |(index, _)| {
            out(Event::Stop(index));
            State::Ended
        }))
    }

    fn read_call(
        &self,
        mut body: Body,
        run: usize,
        expected: &Expected,
        cursor: &mut Cursor,
        out: Sink,
    ) -> Look<State> {
        let progress = match &mut body {
            Body::Json(body) => body.step(&expected.tools, cursor, out)?,
            Body::Xml(body) => body.step(cursor, out)?,
            Body::Gemma(body) => body.step(cursor, out)?,
            Body::Inline(tool, body) => body.step(&expected.tools[*tool], cursor, out)?,
        };
        Ok(match progress {
            Progress::Inside => State::Call(body, run),
            Progress::Closed => {
                out(Event::CallEnd);
                if expected.parallel || self.watching { State::AfterCall } else { State::Ended }
            }
            Progress::NotACall { from, plain_until } => {
                cursor.at = from;
                State::Text { from: run, plain_until }
            }
        })
    }
}

/// Moves over the head of a call to an offered tool. Models mix up their syntaxes, so each is tried.
fn open_call(expected: &Expected, cursor: &mut Cursor, run: usize, bare: bool, out: Sink) -> Look<State> {
    let (here, tools) = (*cursor, &expected.tools);
    if tools.is_empty() {
        return Err(Miss::No);
    }
    let in_call_tag = || {
        let inside = here.word(CALL)?;
        let named = xml::opening(tools, inside).otherwise(|| glm::opening(tools, inside));
        named.otherwise(|| json::opening(tools, here, inside))
    };
    let tagged = match (expected.bound, expected.syntax) {
        // A grammar keeps only one of the two kinds of tag out of text, and the other would open a call unchecked.
        (true, Syntax::Dsml) => dsml::opening(tools, here),
        (true, _) => in_call_tag(),
        (false, _) => in_call_tag().otherwise(|| dsml::opening(tools, here)),
    };
    let tagged = tagged.otherwise(|| gemma::opening(tools, here));
    let opening = tagged.otherwise(|| if bare { json::bare_opening(tools, here) } else { Err(Miss::No) })?;
    if let Some(tool) = opening.tool {
        out(Event::Call(tool));
    }
    cursor.at = opening.at;
    Ok(State::Call(opening.body, run))
}

/// The first tool whose name stands at `name`, and after which `rest` finds a body and where that begins.
pub fn first_named(
    tools: &[Callable],
    name: Cursor,
    rest: impl Fn(usize, Cursor) -> Look<(Body, usize)>,
) -> Look<Opening> {
    let heads = tools.iter().enumerate().map(|(index, tool)| {
        let (body, at) = rest(index, name.literal(&tool.name)?)?;
        Ok(Opening { tool: Some(index), body, at })
    });
    heads.reduce(|found, next| found.otherwise(|| next)).unwrap_or(Err(Miss::No))
}

/// Gives `take` the next character of a call. The end of the reply closes the call instead.
pub fn next_in_call(cursor: &mut Cursor, take: impl FnOnce(char, Range<usize>)) -> Look<Progress> {
    let taken = cursor.next().map(|(character, range)| take(character, range));
    taken.map(|()| Progress::Inside).otherwise(|| Ok(Progress::Closed))
}

pub struct Opening {
    /// None if the name comes later.
    pub tool: Option<usize>,
    pub body: Body,
    pub at: usize,
}

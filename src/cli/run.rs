//! `tensorfold run`: a chat in the terminal, through the HTTP API.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, bail, ensure};
use clap::ArgMatches;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use serde_json::{Value, json};
use signal_hook::consts::SIGINT;

use super::device::up_to;
use super::target::Target;

const HELP: &str = "/clear starts afresh. Ctrl-C stops a reply. Ctrl-D or /exit leaves.";

#[derive(clap::Args)]
pub struct Run {
    /// The system prompt [default: the template's]
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// 0 is greedy [default: the checkpoint's]
    #[arg(long, value_name = "T", value_parser = up_to(100.0))]
    temperature: Option<f32>,
    /// [default: a hash of the conversation]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The most tokens in a reply [default: the room left in the context]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_tokens: Option<u32>,
    /// Answer at once
    #[arg(long)]
    no_thinking: bool,
    #[command(flatten)]
    target: Target,
}

/// What has arrived of a reply.
#[derive(Default)]
struct Reply {
    reasoning: String,
    text: String,
    last_chunk: Value,
}

impl Run {
    pub fn run(&self, flags: &ArgMatches) -> Result<()> {
        let (client, _server) = self.target.connect(flags)?;
        let (name, is_interactive) = (client.model()?.id, io::stdin().is_terminal());
        let (config, interrupted) =
            (Config::builder().behavior(Behavior::PreferTerm), Arc::new(AtomicBool::new(false)));
        let mut editor =
            is_interactive.then(|| DefaultEditor::with_config(config.auto_add_history(true).build())).transpose()?;
        if is_interactive {
            // A reply stops at its next chunk. A second Ctrl-C does not wait for that.
            signal_hook::flag::register_conditional_default(SIGINT, interrupted.clone())?;
            signal_hook::flag::register(SIGINT, interrupted.clone())?;
            eprintln!("{HELP}");
        }
        let opening = Vec::from_iter(self.system.iter().map(|text| json!({"role": "system", "content": text})));
        let mut messages = opening.clone();
        while let Some(line) = next_line(editor.as_mut())? {
            match line.trim() {
                "" => continue,
                "/exit" => break,
                "/clear" => {
                    messages.clone_from(&opening);
                    continue;
                }
                _ => {}
            }
            messages.push(json!({"role": "user", "content": line}));
            let mut reply = Reply::default();
            let outcome = client.stream("chat/completions", &self.request(&name, &messages), |chunk| {
                ensure!(!interrupted.load(Ordering::Relaxed), "stopped");
                Ok(reply.print(chunk)?)
            });
            writeln!(io::stdout())?;
            match outcome {
                Err(error) if !is_interactive => bail!(plain(&format!("{error:#}"))),
                Err(error) => eprintln!("{}\n", plain(&format!("{error:#}. {HELP}"))),
                Ok(()) => eprintln!("{}\n", faint(&plain(&reply.figures()), io::stderr().is_terminal())),
            }
            interrupted.store(false, Ordering::Relaxed);
            match reply.message() {
                Some(answer) => messages.push(answer),
                None => drop(messages.pop()),
            }
        }
        Ok(())
    }

    fn request(&self, model: &str, messages: &[Value]) -> Value {
        json!({
            "model": model,
            "messages": messages,
            "stream": true,
            "temperature": self.temperature,
            "seed": self.seed,
            "max_tokens": self.max_tokens,
            "reasoning_effort": self.no_thinking.then_some("none"),
        })
    }
}

impl Reply {
    /// Only the answer goes to standard output, so that a pipe gets nothing else.
    fn print(&mut self, chunk: Value) -> io::Result<()> {
        let delta = &chunk["choices"][0]["delta"];
        let [reasoning, text] = ["reasoning_content", "content"].map(|part| delta[part].as_str().unwrap_or_default());
        if !reasoning.is_empty() {
            write!(io::stderr(), "{}", faint(&plain(reasoning), io::stderr().is_terminal()))?;
        }
        if !text.is_empty() && self.text.is_empty() && !self.reasoning.is_empty() {
            write!(io::stderr(), "\n\n")?;
        }
        write!(io::stdout(), "{}", plain(text))?;
        self.reasoning += reasoning;
        self.text += text;
        self.last_chunk = chunk;
        io::stdout().flush()
    }

    /// Another kind of server gives none.
    fn figures(&self) -> String {
        let (report, tokens) = (&self.last_chunk["tensorfold"], &self.last_chunk["usage"]["completion_tokens"]);
        let [Some(tokens), Some(rate), Some(rounds), Some(wait)] =
            [tokens, &report["tokens_per_second"], &report["rounds"], &report["time_to_first_token"]]
                .map(Value::as_f64)
        else {
            return String::new();
        };
        let cut = if self.last_chunk["choices"][0]["finish_reason"] == "length" { "; reached its limit" } else { "" };
        let each = tokens / rounds.max(1.0);
        format!("{tokens} tokens, {rate:.1} tok/s, {each:.2} tokens a round, first token in {wait:.2} s{cut}")
    }

    /// None if no answer began, and the turn is then forgotten.
    fn message(self) -> Option<Value> {
        let Self { reasoning, text, .. } = self;
        (!text.is_empty()).then(|| json!({"role": "assistant", "content": text, "reasoning_content": reasoning}))
    }
}

/// Without an editor, no prompt is written.
fn next_line(editor: Option<&mut DefaultEditor>) -> Result<Option<String>> {
    let Some(editor) = editor else { return Ok(io::stdin().lines().next().transpose()?) };
    match editor.readline("> ") {
        Err(ReadlineError::Interrupted) => Ok(Some(String::new())),
        Err(ReadlineError::Eof) => Ok(None),
        line => Ok(Some(line?)),
    }
}

/// A model's text must not steer the terminal.
fn plain(text: &str) -> String {
    let is_harmless = |character: char| !character.is_control() || matches!(character, '\n' | '\t');
    text.replace('\r', "").replace(|character| !is_harmless(character), "\u{fffd}")
}

fn faint(text: &str, is_terminal: bool) -> String {
    let wants_colour = is_terminal && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    if wants_colour { format!("\x1b[2m{text}\x1b[0m") } else { text.into() }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_escape_sequence_survives() {
        assert_eq!(super::plain("a\x1b]0;b\x07\u{9b}2J\r\n\té"), "a\u{fffd}]0;b\u{fffd}\u{fffd}2J\n\té");
    }
}

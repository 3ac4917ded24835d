//! Sends a cell's requests and turns their arrival times into rates.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::{Value, json};

use super::prompts::{self, Filler};
use super::{Cell, UrlArgs, median};
use crate::cli::client::{Client, at_once};

const FIRST_SEED: usize = 1234;
/// How many words of filler show the number of tokens in a word.
const SAMPLE_WORDS: usize = 16;

pub struct Bench<'a> {
    pub client: &'a Client,
    pub args: &'a UrlArgs,
    pub model: &'a str,
    pub context: Option<usize>,
}

/// One timed run. Counts are sums over its streams.
#[derive(Serialize)]
pub struct Run {
    pub tokens_per_second: f64,
    pub first_text_s: f64,
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub drafted: usize,
    pub accepted: usize,
}

/// One streamed reply, as it arrived.
pub struct Arrival {
    pub sent: Instant,
    /// The chunks that had text, or else the end of the stream.
    pub times: Vec<Instant>,
    pub first_text: String,
    pub usage: Value,
    /// The `tensorfold` block, if the server sends one.
    pub report: Value,
}

impl Bench<'_> {
    pub fn decode(&self, cell: Cell, temperature: f64, streams: usize) -> Result<Vec<Run>> {
        let (route, mut request) = match cell {
            Cell::Code => ("completions", json!({"prompt": prompts::CODE})),
            _ => {
                let content = if cell == Cell::Chat { prompts::CHAT } else { prompts::REWRITE };
                let messages = json!([{"role": "user", "content": content}]);
                ("chat/completions", json!({"messages": messages, "chat_template_kwargs": {"enable_thinking": false}}))
            }
        };
        request["temperature"] = temperature.into();
        if temperature > 0.0 {
            // Min-p too, since some servers turn it on by default.
            (request["top_k"], request["top_p"], request["min_p"]) = (20.into(), 0.95.into(), 0.into());
        }
        let runs = self.repeat(streams, |run, stream| {
            let mut request = request.clone();
            request["seed"] = (FIRST_SEED - 1 + run + stream * (self.args.reps + 1)).into();
            self.send(route, request, self.args.tokens)
        })?;
        let mut counted = HashMap::new();
        let rate = |run: &Vec<Arrival>| {
            let first: Result<Vec<_>> = run.iter().map(|reply| self.first_chunk_tokens(reply, &mut counted)).collect();
            Ok(Run::new(run, decode_rate(run, first?.iter().sum())?))
        };
        runs.iter().map(rate).collect()
    }

    pub fn prefill(&self, streams: usize) -> Result<Vec<Run>> {
        let filler = Filler::new();
        // The margin allows for words that take more tokens than the sample's did.
        let tokens = self.args.prompt_tokens.min(self.context.map_or(usize::MAX, |context| context / 4 * 3));
        let sample = self.count_tokens(&filler.text(0, SAMPLE_WORDS))?;
        let words = (tokens * SAMPLE_WORDS / sample).max(1);
        let runs = self.repeat(streams, |run, stream| {
            let prompt = filler.text(1 + run * streams + stream, words);
            self.send("completions", json!({"prompt": prompt, "temperature": 0}), 1)
        })?;
        Ok(runs.iter().map(|run| Run::new(run, prefill_rate(run))).collect())
    }

    /// Run 0 is the warm-up, which is left out.
    fn repeat(
        &self,
        streams: usize,
        send: impl Fn(usize, usize) -> Result<Arrival> + Sync,
    ) -> Result<Vec<Vec<Arrival>>> {
        let run = |run| at_once(streams, |stream| send(run, stream));
        run(0)?;
        (1..=self.args.reps).map(run).collect()
    }

    fn send(&self, route: &str, mut request: Value, tokens: usize) -> Result<Arrival> {
        request["model"] = self.model.into();
        request["max_tokens"] = tokens.into();
        request["ignore_eos"] = true.into();
        request["stream"] = true.into();
        request["stream_options"] = json!({"include_usage": true});
        if self.args.no_drafts {
            request["draft"] = false.into();
        }
        let sent = Instant::now();
        let (mut times, mut first_text, mut usage, mut report) = (Vec::new(), String::new(), Value::Null, Value::Null);
        self.client.stream(route, &request, |mut chunk| {
            let (choice, delta) = (&chunk["choices"][0], &chunk["choices"][0]["delta"]);
            let texts = [&choice["text"], &delta["content"], &delta["reasoning_content"], &delta["reasoning"]];
            if let Some(text) = texts.into_iter().filter_map(Value::as_str).find(|text| !text.is_empty()) {
                times.push(Instant::now());
                if times.len() == 1 {
                    first_text = text.into();
                }
            }
            for (kept, key) in [(&mut usage, "usage"), (&mut report, "tensorfold")] {
                if let Some(block) = chunk.get_mut(key).filter(|block| block.is_object()) {
                    *kept = block.take();
                }
            }
            Ok(())
        })?;
        ensure!(usage["completion_tokens"].is_u64(), "the server's stream has no usage, so tokens cannot be counted");
        if times.is_empty() {
            times.push(Instant::now());
        }
        Ok(Arrival { sent, times, first_text, usage, report })
    }

    /// The clock starts at the first chunk, so its tokens must not count, and a server that drafts may put several in
    /// it. Usage has only the total. Where that leaves doubt, the server is asked to count the chunk's text.
    pub fn first_chunk_tokens(&self, reply: &Arrival, counted: &mut HashMap<String, usize>) -> Result<usize> {
        let at_most = (count(&reply.usage["completion_tokens"]) + 1).saturating_sub(reply.times.len());
        if at_most <= 1 || reply.first_text.is_empty() {
            return Ok(1);
        }
        let mut count_once = |text: &str| match counted.get(text) {
            Some(&tokens) => Ok(tokens),
            None => self.count_tokens(text).inspect(|&tokens| _ = counted.insert(text.into(), tokens)),
        };
        // One letter is one token, plus whatever the server puts before every prompt.
        Ok((count_once(&reply.first_text)? + 1).saturating_sub(count_once("a")?).clamp(1, at_most))
    }

    fn count_tokens(&self, text: &str) -> Result<usize> {
        let reply = self.client.post("completions", &json!({"model": self.model, "prompt": text, "max_tokens": 1}))?;
        Some(count(&reply["usage"]["prompt_tokens"])).filter(|&tokens| tokens > 0).context("the reply has no usage")
    }
}

impl Run {
    fn new(replies: &[Arrival], tokens_per_second: f64) -> Self {
        Self {
            tokens_per_second,
            first_text_s: median(replies.iter().map(|reply| (reply.times[0] - reply.sent).as_secs_f64())),
            prompt_tokens: sum(replies, |reply| &reply.usage["prompt_tokens"]),
            completion_tokens: sum(replies, |reply| &reply.usage["completion_tokens"]),
            drafted: sum(replies, |reply| &reply.report["drafted"]),
            accepted: sum(replies, |reply| &reply.report["accepted"]),
        }
    }
}

/// The tokens after each stream's first chunk, over the time from the first text of any stream to the last.
pub fn decode_rate(replies: &[Arrival], in_first_chunks: usize) -> Result<f64> {
    ensure!(replies.iter().all(|reply| reply.times.len() > 1), "a reply came in one piece; raise --tokens");
    let tokens = sum(replies, |reply| &reply.usage["completion_tokens"]).saturating_sub(in_first_chunks);
    Ok(tokens as f64 / span(replies.iter().flat_map(|reply| reply.times.iter().copied())))
}

/// The prompt tokens that were computed, over the time from sending to the last stream's first token.
pub fn prefill_rate(replies: &[Arrival]) -> f64 {
    let cached = sum(replies, |reply| &reply.usage["prompt_tokens_details"]["cached_tokens"]);
    let tokens = sum(replies, |reply| &reply.usage["prompt_tokens"]).saturating_sub(cached);
    tokens as f64 / span(replies.iter().flat_map(|reply| [reply.sent, reply.times[0]]))
}

fn span(times: impl Iterator<Item = Instant> + Clone) -> f64 {
    times.clone().max().zip(times.min()).map_or(0.0, |(last, first)| (last - first).as_secs_f64())
}

fn sum(replies: &[Arrival], field: fn(&Arrival) -> &Value) -> usize {
    replies.iter().map(|reply| count(field(reply))).sum()
}

/// Zero if the server left it out.
fn count(value: &Value) -> usize {
    value.as_u64().map_or(0, |count| count.min(u32::MAX.into()) as usize)
}

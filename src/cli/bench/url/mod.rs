//! `tensorfold bench URL`: times any OpenAI-compatible server, as its clients see it.

mod measure;
mod prompts;
#[cfg(test)]
mod tests;

use std::io::Write;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::Serialize;
use serde_json::json;

use super::median;
use crate::cli::client::Client;
use crate::cli::device::within;
use measure::{Bench, Run};

#[derive(clap::Args)]
#[command(next_help_heading = "Options for a URL")]
pub struct UrlArgs {
    /// What to time
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "code,chat,rewrite,prompt")]
    cells: Vec<Cell>,
    /// Tokens in each reply
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = within(2..=1 << 20))]
    tokens: usize,
    /// Length of the prompt cell's prompt, as far as the context allows
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = within(1..=1 << 21))]
    prompt_tokens: usize,
    /// Timed runs of each cell, after one warm-up
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = within(1..=1000))]
    reps: usize,
    /// Zero is greedy; the others sample with top-k 20 and top-p 0.95
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "1.0,0")]
    temperatures: Vec<f64>,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long = "model", value_name = "ID")]
    model_id: Option<String>,
    /// Send "draft": false
    #[arg(long)]
    no_drafts: bool,
    /// Bearer token
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Cell {
    /// Decoding a short function, with no chat template
    Code,
    /// Decoding an explanation
    Chat,
    /// Decoding a file that the prompt holds, with one change
    Rewrite,
    /// Reading a long prompt that no cache has seen
    Prompt,
}

#[derive(Serialize)]
struct Row {
    cell: Cell,
    temperature: Option<f64>,
    streams: usize,
    /// The median over the runs, of all streams together.
    tokens_per_second: f64,
    first_text_s: f64,
    runs: Vec<Run>,
}

pub fn run(url: &str, args: &UrlArgs, streams: &[usize], json: bool) -> Result<()> {
    report(url, args, streams, json, &mut std::io::stdout())
}

fn report(url: &str, args: &UrlArgs, streams: &[usize], json: bool, out: &mut impl Write) -> Result<()> {
    ensure!(args.temperatures.iter().all(|t| t.is_finite() && *t >= 0.0), "--temperatures takes numbers from 0 up");
    let client = Client::new(url, args.api_key.as_deref())?;
    // With --model, the server need not list any.
    let (model, context) = match (args.model_id.clone(), client.model()) {
        (Some(id), listed) => (id.clone(), listed.ok().filter(|listed| listed.id == id).and_then(|it| it.context)),
        (None, listed) => listed.map(|listed| (listed.id, listed.context))?,
    };
    if !json {
        writeln!(out, "{} at {url}: medians of {} runs\n", model.escape_debug(), args.reps)?;
        writeln!(out, "cell     temp  streams  prompt  reply     tok/s   slowest   fastest  first text  accepted")?;
    }
    let bench = Bench { client: &client, args, model: &model, context };
    let mut rows = Vec::new();
    for &streams in streams {
        for &cell in &args.cells {
            let decoding = args.temperatures.iter().copied().map(Some);
            for temperature in if cell == Cell::Prompt { vec![None] } else { decoding.collect() } {
                let runs = match temperature {
                    Some(temperature) => bench.decode(cell, temperature, streams),
                    None => bench.prefill(streams),
                };
                let runs = runs.with_context(|| format!("the {} cell failed", cell.name()))?;
                let row = Row::new(cell, temperature, streams, runs);
                if !json {
                    writeln!(out, "{}", row.line())?;
                }
                rows.push(row);
            }
        }
    }
    if json {
        writeln!(out, "{:#}", json!({"url": url, "model": model, "drafts": !args.no_drafts, "results": rows}))?;
    }
    Ok(())
}

impl Cell {
    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}

impl Row {
    fn new(cell: Cell, temperature: Option<f64>, streams: usize, runs: Vec<Run>) -> Self {
        let tokens_per_second = median(runs.iter().map(|run| run.tokens_per_second));
        let first_text_s = median(runs.iter().map(|run| run.first_text_s));
        Self { cell, temperature, streams, tokens_per_second, first_text_s, runs }
    }

    fn line(&self) -> String {
        let total = |count: fn(&Run) -> usize| self.runs.iter().map(count).sum::<usize>();
        let requests = self.runs.len() * self.streams;
        let rates = || self.runs.iter().map(|run| run.tokens_per_second);
        let accepted = match total(|run| run.drafted) {
            0 => "-".into(),
            drafted => format!("{}/{drafted}", total(|run| run.accepted)),
        };
        format!(
            "{:<7} {:>5} {:>8} {:>7} {:>6} {:>9.1} {:>9.1} {:>9.1} {:>8.0} ms {accepted:>9}",
            self.cell.name(),
            self.temperature.map_or("-".into(), |temperature| temperature.to_string()),
            self.streams,
            total(|run| run.prompt_tokens) / requests,
            total(|run| run.completion_tokens) / requests,
            self.tokens_per_second,
            rates().fold(f64::INFINITY, f64::min),
            rates().fold(0.0, f64::max),
            self.first_text_s * 1e3,
        )
    }
}

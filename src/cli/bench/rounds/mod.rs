//! `tensorfold bench MODEL`: whole rounds by rows, streams and context, against the time to read the weights once.

mod streams;
mod tower;

use std::io::Write;

use anyhow::{Context, Result, ensure};
use indicatif::DecimalBytes;
use serde::Serialize;

use crate::backend::Backend;
use crate::checkpoint::{RandomWeights, Shape};
use crate::cli::compiled::Compiled;
use crate::cli::device::{DeviceArgs, within};
use crate::cli::drafts::Prepared;
use crate::cli::fetch::{self, Described};
use crate::draft::{Bounds, Costs, Desk};
use crate::program::{Capacity, PAGE_SLOTS};
use crate::sampling::Sampling;
use streams::Streams;

#[derive(clap::Args)]
#[command(next_help_heading = "Options for a MODEL")]
pub struct RoundArgs {
    /// Rows of each stream in a round: its pending token and a tree of drafts
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "1,2,4,8,16,32,64")]
    #[arg(value_parser = within(1..=512))]
    rows: Vec<usize>,
    /// Tokens that each stream already has
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "1024")]
    #[arg(value_parser = within(1..=1 << 24))]
    context: Vec<usize>,
    /// Sample with temperature 1, top-k 20 and top-p 0.95, instead of greedily
    #[arg(long)]
    sampled: bool,
    /// Make up weights of the model's shapes; MODEL needs only a config.json
    #[arg(long)]
    random_weights: bool,
    /// A DFlash or DSpark drafter, packed to 4 bits, whose proposal before each round is timed too
    #[arg(long, value_name = "MODEL")]
    drafter: Option<String>,
    /// Time the vision tower instead, on an image of 1024 by 1024 pixels
    #[arg(long)]
    vision: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

#[derive(Serialize)]
struct Report {
    model: String,
    device: String,
    precision: String,
    random_weights: bool,
    weight_bytes: usize,
    bytes_per_second: f64,
    /// The time to read the weights once at that rate.
    read_ms: f64,
    prompts: Vec<Prompt>,
    rounds: Vec<Round>,
}

#[derive(Serialize)]
struct Prompt {
    tokens: usize,
    tokens_per_second: f64,
}

#[derive(Serialize)]
struct Round {
    context: usize,
    streams: usize,
    rows: usize,
    median_ms: f64,
    /// The drafter's passes and the growing of its trees.
    #[serde(skip_serializing_if = "Option::is_none")]
    proposal_ms: Option<f64>,
}

impl RoundArgs {
    fn compile(&self, backend: &dyn Backend, described: &Described, bits: Option<usize>) -> Result<Compiled> {
        if !self.random_weights {
            return Compiled::fetch(backend, described, bits);
        }
        let Some(bits) = bits else {
            return Compiled::new(described.program().clone(), described.checkpoint.outline()?, None);
        };
        let format = described.format.quantized(Shape { outputs: 1, inputs: 1024 }, bits);
        Compiled::new(described.program().clone(), RandomWeights { format }, None)
    }

    fn drafter(&self, backend: &dyn Backend, target: &Described, model: &str) -> Result<Prepared> {
        let drafter = Prepared::new(target, fetch::describe(model)?, |it| self.compile(backend, it, Some(4)))?;
        ensure!(drafter.block.is_some(), "only a DFlash or DSpark drafter has proposals of a fixed size");
        Ok(drafter)
    }
}

pub fn run(model: &str, args: &RoundArgs, streams: &[usize], json: bool) -> Result<()> {
    let backend = args.device.open()?;
    let widest = backend.pass_rows();
    ensure!(
        streams.iter().all(|&streams| streams <= widest),
        "--streams takes up to {widest}, the rows of a pass on this device"
    );
    let described = args.device.describe(model)?;
    if args.vision {
        return tower::run(backend.as_ref(), &described, args.random_weights, json);
    }
    let drafter = args
        .drafter
        .as_deref()
        .map(|model| args.drafter(backend.as_ref(), &described, model).with_context(|| format!("cannot time {model}")));
    let drafter = drafter.transpose()?;
    let compiled = args.compile(backend.as_ref(), &described, args.device.quantize)?;
    let (compiled, drafter) = Prepared::pair(&args.device.placement.apply(&compiled)?, drafter.as_ref())?;

    let most = |list: &[usize]| list.iter().copied().max().unwrap_or(1);
    let block = drafter.as_ref().and_then(|drafter| drafter.block).map_or(0, |block| block.size);
    let slots = most(&args.context) + most(&args.rows).max(block);
    let usual = compiled.capacity(backend.as_ref(), slots, most(streams) * slots.div_ceil(PAGE_SLOTS), most(streams));
    let outputs = most(streams) * most(&args.rows).max(block);
    let capacity = Capacity { outputs: outputs.clamp(usual.outputs, usual.rows), ..usual };
    let mut budget = compiled.budget(backend.as_ref(), capacity)?;
    drafter.iter().try_for_each(|drafter| drafter.charge(&mut budget, backend.as_ref(), capacity))?;
    let tables = if backend.shares_host_memory() { compiled.table_bytes()? } else { 0 };
    let needed = budget.bytes(capacity.pages, capacity.sequences) + tables;
    let [needs, free] = [needed, budget.free].map(|bytes| DecimalBytes(bytes as u64));
    ensure!(needed <= budget.free, "these streams and contexts need {needs} with the weights, and {free} is free");

    let bytes_per_second = backend.measure_bandwidth()?;
    let weight_bytes = compiled.program.pass_bytes(compiled.weights.as_ref())?;
    let mut report = Report {
        model: described.name,
        device: backend.device(),
        precision: compiled.precision(backend.as_ref())?,
        random_weights: args.random_weights,
        weight_bytes,
        bytes_per_second,
        read_ms: 1e3 * weight_bytes as f64 / bytes_per_second,
        prompts: Vec::new(),
        rounds: Vec::new(),
    };
    let sampled = Sampling { temperature: 1.0, top_k: 20, top_p: 0.95, ..Sampling::GREEDY };
    let (runner, vocabulary) = (compiled.load(backend.as_ref(), capacity)?, compiled.program.vocabulary());
    // A drafter that believes its passes free always makes one.
    let drafter = drafter.map(|drafter| {
        let desk = Desk::new(drafter.load(backend.as_ref(), runner.as_ref())?, Costs::new(vec![(1, 1e-9)]).fixed());
        drafter.start(desk, vocabulary, Bounds::NONE)
    });
    let sampling = if args.sampled { sampled } else { Sampling::GREEDY };
    let mut bench = Streams { runner, drafter: drafter.transpose()?, vocabulary, sampling };
    for &context in &args.context {
        // The first fill also warms the device up, so there are always at least two.
        let fills = (0..most(streams).max(2)).map(|stream| bench.fill(stream % most(streams), context));
        let seconds = fills.collect::<Result<Vec<f64>>>()?.into_iter().fold(f64::MAX, f64::min);
        report.prompts.push(Prompt { tokens: context, tokens_per_second: context as f64 / seconds });
        for (&streams, &rows) in streams.iter().flat_map(|streams| args.rows.iter().map(move |rows| (streams, rows))) {
            if streams * rows > capacity.rows {
                eprintln!("Left out {streams} streams of {rows} rows: a pass on this device has {}.", capacity.rows);
                continue;
            }
            let (round, proposal) = bench.medians(context, streams, rows)?;
            if bench.drafter.is_some() && proposal.is_none() {
                eprintln!("Left out the proposal for {streams} streams: a pass of the drafter takes fewer.");
            }
            let (median_ms, proposal_ms) = (1e3 * round, proposal.map(|seconds| 1e3 * seconds));
            report.rounds.push(Round { context, streams, rows, median_ms, proposal_ms });
        }
    }
    let out = &mut std::io::stdout();
    Ok(if json { writeln!(out, "{}", serde_json::to_string_pretty(&report)?) } else { report.print(out) }?)
}

impl Report {
    fn print(&self, out: &mut impl Write) -> std::io::Result<()> {
        let random = if self.random_weights { ", random" } else { "" };
        writeln!(out, "{} on {}: {}{random}", self.model.escape_debug(), self.device, self.precision)?;
        let [weights, rate] = [self.weight_bytes as f64, self.bytes_per_second].map(|bytes| bytes / 1e9);
        writeln!(
            out,
            "Reading {weights:.2} GB of weights at the measured {rate:.0} GB/s takes {:.2} ms.",
            self.read_ms
        )?;
        for Prompt { tokens, tokens_per_second } in &self.prompts {
            writeln!(out, "A prompt of {tokens} tokens fills at {tokens_per_second:.0} tok/s.")?;
        }
        let drafted = self.rounds.iter().any(|round| round.proposal_ms.is_some());
        let more = if drafted { "  ms a proposal" } else { "" };
        writeln!(out, "\ncontext  streams  rows each  ms a round  over the read    rows/s{more}")?;
        for &Round { context, streams, rows, median_ms, proposal_ms } in &self.rounds {
            let (ratio, rate) = (median_ms / self.read_ms, 1e3 * (streams * rows) as f64 / median_ms);
            let more = proposal_ms.map(|ms| format!("  {ms:>13.3}")).unwrap_or_default();
            writeln!(
                out,
                "{context:>7}  {streams:>7}  {rows:>9}  {median_ms:>10.3}  {ratio:>12.2}x  {rate:>8.0}{more}"
            )?;
        }
        Ok(())
    }
}

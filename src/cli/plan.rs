//! `tensorfold plan`.

use std::io::{self, Write};

use anyhow::Result;
use indicatif::DecimalBytes;

use super::device::Seat;
use super::load::ModelArgs;
use super::ranks;
use super::sharing::bytes;
use super::sizing::Sizing;
use super::ways::{Choice, Ways};
use crate::backend::Precision;
use crate::backend::allowance::{Allowance, GIB};
use crate::backend::cpu::Cpu;
use crate::engine::{Budget, Fit};
use crate::program::{PAGE_SLOTS, Rank, Traffic};

const USUAL_RAM_GIB: [u64; 5] = [8, 16, 32, 64, 128];
const USUAL_VRAM_GIB: [u64; 5] = [12, 16, 24, 48, 80];
const HEADINGS: [&str; 7] = ["Memory", "Budget", "Context", "At once", "One context", "Peak", "Needs"];

#[derive(clap::Args)]
pub struct Plan {
    /// Plan for this budget on this machine's device; repeatable
    #[arg(long, value_name = "GIB", value_parser = bytes, value_delimiter = ',')]
    memory_gb: Vec<u64>,
    /// Plan for a machine with this much memory: for its CPU, or on a Mac for its GPU; repeatable
    #[arg(long, value_name = "GIB", value_parser = bytes, value_delimiter = ',')]
    ram: Vec<u64>,
    /// Plan for a GPU with this much memory; repeatable
    #[arg(long, value_name = "GIB", value_parser = bytes, value_delimiter = ',')]
    vram: Vec<u64>,
    /// Plan for each of N ranks that share the model
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = ranks::count())]
    tp: usize,
    #[command(flatten)]
    model: ModelArgs,
}

impl Plan {
    pub fn run(mut self) -> Result<()> {
        if self.memory_gb.is_empty() && self.ram.is_empty() && self.vram.is_empty() {
            [self.ram, self.vram] = [USUAL_RAM_GIB, USUAL_VRAM_GIB].map(|all| all.map(|gib| gib << 30).into());
        }
        self.model.device.seat = Seat { rank: Rank { index: 0, count: self.tp }, is_local: false };
        let (backend, described) = self.model.open()?;
        let sight = self.model.vision.sight(&described)?;
        let sizing = self.model.sizing(backend.as_ref(), &described, sight.as_ref());
        let (target, drafter) = (sizing.outline(None)?, self.model.drafts.outline(sizing)?);
        let (usual, on_host) = (Allowance::default(), backend.shares_host_memory());
        let cpu = (!on_host).then(|| Cpu::new(Cpu::default_threads(), Precision::Auto)).transpose()?;
        let in_ram = cpu.as_ref().map_or(sizing, |cpu| Sizing { backend: cpu, counts_tables: true, ..sizing });
        let on_gpu = Sizing { counts_tables: false, ..sizing };
        let Budget { free, fixed, page, sequence, .. } = on_gpu.budget(&target, drafter.as_ref())?;

        let sized = |sizes: &[u64], what: &str, free: &dyn Fn(usize) -> usize| {
            let gib = |bytes: u64| (bytes as f64 / GIB as f64 * 1e3).round() / 1e3;
            Vec::from_iter(sizes.iter().map(|&size| (format!("{} GiB {what}", gib(size)), free(size as usize))))
        };
        let here = [vec![("this machine".into(), free)], sized(&self.memory_gb, "budget", &|size| size)].concat();
        let ram =
            sized(&self.ram, "RAM", &|size| if on_host { backend.share_of_host(size) } else { usual.of_host(size) });
        let mut rows = vec![HEADINGS.map(String::from).to_vec()];
        let gpus = sized(&self.vram, "GPU", &|size| usual.of_gpu(size));
        for (sizing, machines) in
            [(sizing, here), (in_ram, ram), (on_gpu, gpus)].into_iter().filter(|(_, machines)| !machines.is_empty())
        {
            let ways = Ways::new(sizing, drafter.as_ref())?;
            for (name, free) in machines {
                rows.push(row(name, free, ways.within(free)?));
            }
        }

        let (target, drafter) = sizing.shares(&target, drafter.as_ref())?;
        let (weights, drafts) = (target.weight_bytes()?, drafter.as_ref().map(|it| it.compiled.weight_bytes()));
        let drafts = drafts.transpose()?.unwrap_or(0);
        let tables = Some(target.table_bytes()?).filter(|&bytes| bytes > 0);
        let tables = tables.map(|bytes| {
            ("Tables", format!("{} of n-grams, in the host's memory beside any GPU, unless --ple-on-ssd", size(bytes)))
        });
        let model = [
            ("Model", described.name.clone()),
            ("Device", backend.device()),
            ("Weights", format!("{} ({})", size(weights), target.format_names()?)),
        ];
        let tower = sight.as_ref().map(|sight| sight.budgeted_bytes(backend.as_ref())).transpose()?;
        let beside = [
            ("Drafter", drafter.map_or("none".into(), |drafter| format!("{} ({})", size(drafts), drafter.name))),
            ("Workspace", size(fixed - weights - drafts - tower.unwrap_or(0))),
            ("State", format!("{} a token, and {} a request", size(page / PAGE_SLOTS), size(sequence))),
        ];
        let Traffic { gathers, row_bytes, output_bytes } = target.program.traffic();
        let traffic = (self.tp > 1).then(|| {
            let (row, output) = (size(row_bytes), size(output_bytes));
            ("Traffic", format!("{gathers} gathers a pass; {row} a row to each other rank, and {output} more to draw"))
        });
        let tower = sight.as_ref().map(|sight| {
            let outside = if sight.is_offloaded { ", outside the budget and only while it reads" } else { "" };
            sight.bytes(backend.as_ref()).map(|it| ("Vision", format!("{}, with its own workspace{outside}", size(it))))
        });
        let tower = tower.transpose()?;
        let on_disk = target.on_disk()?.map(|words| ("On disk", words));
        let lines = model.into_iter().chain(tables).chain(on_disk).chain(tower).chain(beside).chain(traffic);
        let mut text: String = lines.map(|(label, value)| format!("{label:12}{value}\n")).collect();
        text += &format!("\n{}\n", table(&rows));
        text += "At once counts requests that each fill the context. Peak is with every page in use.\n";
        if self.tp > 1 {
            text += &format!("Sizes are for each of the {} ranks.\n", self.tp);
        }
        if on_host && !self.vram.is_empty() {
            text += "The rows for GPUs take this device's workspace for theirs.\n";
        }
        if !described.checkpoint.has_weights()? {
            text += "Until the weights are here, sizes come from the config, and leave out any drafter among them.\n";
        }
        Ok(io::stdout().write_all(text.as_bytes())?)
    }
}

fn row(name: String, free: usize, fitting: Option<Choice>) -> Vec<String> {
    let cells = match fitting {
        Some(Choice { flags, budget, fit: Fit { context, pages, sequences } }) => {
            let context_pages = context.div_ceil(PAGE_SLOTS);
            let (one, peak) = (budget.bytes(context_pages, 1), budget.bytes(pages, sequences));
            let at_once = (pages / context_pages).min(sequences);
            [context.to_string(), at_once.to_string(), size(one), size(peak), flags.join(" ")]
        }
        None => ["-", "-", "-", "-", "more memory"].map(String::from),
    };
    [name, size(free)].into_iter().chain(cells).collect()
}

/// The first and last columns are words, and those between them figures.
fn table(rows: &[Vec<String>]) -> String {
    let cell = |(column, text): (usize, &String)| {
        let width = rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
        if column == 0 || column + 1 == HEADINGS.len() {
            format!("{text:width$}  ")
        } else {
            format!("{text:>width$}  ")
        }
    };
    rows.iter().map(|row| row.iter().enumerate().map(cell).collect::<String>().trim_end().to_owned() + "\n").collect()
}

fn size(bytes: usize) -> String {
    DecimalBytes(bytes as u64).to_string()
}

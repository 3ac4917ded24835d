//! A program compiled for its weights: how it is fetched, what memory it takes, and how it is described.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use super::fetch::Described;
use crate::backend::Backend;
use crate::checkpoint::{Format, Quantized, Weights};
use crate::engine::Budget;
use crate::program::{Axis, Capacity, Held, Program, Rank, Runner, Store};
use crate::sampling;

#[derive(Clone)]
pub struct Compiled {
    pub program: Program,
    pub weights: Arc<dyn Weights>,
    /// The weights before any packing at load.
    pub unpacked: Arc<dyn Weights>,
    source: Program,
}

impl Compiled {
    /// The weights are packed to `bits` as they load.
    pub fn new(source: Program, weights: impl Weights + 'static, bits: Option<usize>) -> Result<Self> {
        let unpacked = Arc::new(weights);
        let weights: Arc<dyn Weights> = match bits {
            Some(bits) => Arc::new(Quantized::new(unpacked.clone(), bits).sparing(source.routers())),
            None => unpacked.clone(),
        };
        Ok(Self { program: source.clone().compile(weights.as_ref())?, weights, unpacked, source })
    }

    /// Downloads the weights if need be, once the backend has accepted them.
    pub fn fetch(backend: &dyn Backend, described: &Described, bits: Option<usize>) -> Result<Self> {
        let refusal =
            || format!("{} cannot run on {}, though it can with `--backend cpu`", described.name, backend.device());
        backend.accepts(described.program(), described.format).with_context(refusal)?;
        described.fetch_weights()?;
        let stored = described.checkpoint.weights()?;
        Self::new(described.program_for(&stored)?, stored, bits)
            .with_context(|| format!("the weights of {} do not match its config", described.name))
    }

    /// The same model, leaving these layers' outputs for a drafter.
    pub fn with_taps(&self, layers: &[usize]) -> Result<Self> {
        self.with_source(self.source.clone().with_taps(layers)?)
    }

    /// The same model, taking the rows of images.
    pub fn with_pictures(&self, axes: &[Axis]) -> Result<Self> {
        self.with_source(self.source.clone().with_pictures(axes))
    }

    /// One rank's share of it.
    pub fn share(self, backend: &dyn Backend, rank: Rank) -> Result<Self> {
        if rank.is_alone() {
            return Ok(self);
        }
        Ok(Self { program: backend.share(self.source.clone(), self.weights.as_ref(), rank)?, ..self })
    }

    /// The same drafter, ready for what it borrows from `target`.
    pub fn borrowing_from(&self, target: &Program) -> Result<Self> {
        self.with_source(self.source.clone().borrowing_from(target)?)
    }

    fn with_source(&self, source: Program) -> Result<Self> {
        Ok(Self { program: source.clone().compile(self.weights.as_ref())?, source, ..self.clone() })
    }

    pub fn capacity(&self, backend: &dyn Backend, slots: usize, pages: usize, sequences: usize) -> Capacity {
        // Recurrent layers keep the inputs of every draft, which on the 27B is 5 MB a row.
        let (rows, outputs) = (backend.pass_rows(), if self.program.recurrents.is_empty() { 256 } else { 128 });
        // No more requests run than half a pass's rows, and each further output would hold a row of logits.
        Capacity { rows, outputs: outputs.min(rows / 2), slots, pages, sequences: sequences.min(rows), poisoned: false }
    }

    pub fn load(&self, backend: &dyn Backend, capacity: Capacity) -> Result<Box<dyn Runner>> {
        backend.load(&self.program, self.weights.as_ref(), capacity)
    }

    /// Weights and scratch, with the window pages that a pass takes.
    pub fn fixed_bytes(&self, backend: &dyn Backend, capacity: Capacity) -> Result<usize> {
        let program = &self.program;
        let passing = program.window_pages(0, capacity.rows) * program.page_bytes_in(Store::Windows);
        Ok(self.weight_bytes()? + backend.scratch_bytes(program, capacity) + passing)
    }

    pub fn budget(&self, backend: &dyn Backend, capacity: Capacity) -> Result<Budget> {
        let (page, sequence) = (self.program.page_bytes(), self.program.home_bytes());
        Ok(Budget {
            free: backend.free_memory()?,
            fixed: self.fixed_bytes(backend, capacity)?,
            page,
            sequence,
            spare: None,
        })
    }

    /// On the device.
    pub fn weight_bytes(&self) -> Result<usize> {
        self.program.weight_bytes(self.weights.as_ref())
    }

    /// What the host keeps of n-gram tables.
    pub fn table_bytes(&self) -> Result<usize> {
        self.program.table_bytes(self.weights.as_ref())
    }

    /// The weights that are read as passes need them, in words.
    pub fn on_disk(&self) -> Result<Option<String>> {
        let held = self.program.held(self.weights.as_ref())?.into_iter().flatten().next();
        let experts =
            held.map(|Held { experts, count, .. }| format!("all but {experts} of each layer's {count} experts"));
        let tables = (self.program.table.is_some() && self.table_bytes()? == 0).then(|| "the n-gram tables".to_owned());
        Ok(Some(list(experts.into_iter().chain(tables))).filter(|words| !words.is_empty()))
    }

    /// Such as `bf16 weights, bf16 activations`.
    pub fn precision(&self, backend: &dyn Backend) -> Result<String> {
        let activations = self.list(|&format| backend.activations(format).to_owned())?;
        let rotated = if self.multiplies_in_f16(backend) { " (f16 once rotated)" } else { "" };
        let line =
            format!("{} weights, {activations} activations{rotated}{}", self.format_names()?, self.packing(", "));
        let rounding = list(self.formats()?.into_iter().filter_map(|it| backend.rounding(it)).map(String::from));
        Ok(if rounding.is_empty() { line } else { format!("{line}; {rounding}") })
    }

    pub fn format_names(&self) -> Result<String> {
        self.list(Format::to_string)
    }

    /// Covers all that decides a reply's bits, beside the checkpoint and the request.
    pub fn fingerprint(&self, backend: &dyn Backend) -> Result<String> {
        let (formats, packing) = (self.formats()?, self.packing(" | "));
        let inputs = if self.multiplies_in_f16(backend) { " | f16 inputs" } else { "" };
        let arithmetic =
            format!("{} | draw v{} | {formats:?}{packing}{inputs}", backend.arithmetic(), sampling::VERSION);
        Ok(format!("fp_{:.12}", format!("{:x}", Sha256::digest(arithmetic))))
    }

    fn multiplies_in_f16(&self, backend: &dyn Backend) -> bool {
        backend.takes_f16_inputs() && self.program.matrices.iter().any(|matrix| matrix.f16_inputs)
    }

    /// Names the type of the keys and values after `separator`, unless it is bf16.
    fn packing(&self, separator: &str) -> String {
        let stored = self.program.kv_type();
        if stored.is_packed() { format!("{separator}{stored} keys and values") } else { String::new() }
    }

    fn formats(&self) -> Result<Vec<Format>> {
        self.program.own_matrices().map(|matrix| matrix.format(self.weights.as_ref())).collect()
    }

    fn list(&self, name: impl Fn(&Format) -> String) -> Result<String> {
        Ok(list(self.formats()?.iter().map(name)))
    }
}

/// The distinct names, in order.
pub fn list(names: impl Iterator<Item = String>) -> String {
    Vec::from_iter(BTreeSet::from_iter(names)).join(" and ")
}

//! Convolution, the gated delta rule and Mamba-2. Time is always stepped through in order, so a replayed row, a draft
//! and a prompt row have the same bits.

use std::cell::RefCell;

use anyhow::Result;
use memmap2::MmapMut;

use super::Cpu;
use super::buffers::Buffers;
use super::memory::{Disjoint, reserve};
use super::rowwise::{self, silu};
use crate::program::{Batch, Capacity, DeltaShape, Program, Recurrent, RecurrentId, Rule, Sequence, Step, View};
use crate::sampling::math::{exp, ln};

/// Values of a head that are stepped together, a lane each. Their state is `[key_dim][STRIP]`, and stays in L1.
pub const STRIP: usize = 32;

thread_local! {
    /// The copies of a strip's state that a draft tree needs.
    static LEVELS: RefCell<Vec<[f32; STRIP]>> = const { RefCell::new(Vec::new()) };
}

pub struct States {
    /// Every layer of one sequence, and then of the next.
    memory: MmapMut,
    home_len: usize,
    layers: Vec<Layer>,
    /// Room for a layer's [`Inputs`].
    prepared: Vec<f32>,
}

struct Layer {
    kind: Recurrent,
    offset: usize,
    /// The inputs of the last pass's drafts.
    kept: Vec<f32>,
}

/// The floats that a layer keeps for each draft.
pub fn kept_width(kind: Recurrent) -> usize {
    match kind {
        Recurrent::History { channels, .. } => channels,
        Recurrent::Matrices(shape) => shape.channels() + 2 * shape.value_heads,
        Recurrent::KimiMatrices(shape) => kept_width(Recurrent::Matrices(shape)) + shape.keys(),
    }
}

/// What a recurrence reads for each row and layer, beside the convolution's output.
pub struct Gates<'a> {
    pub buffers: &'a Buffers,
    pub rule: Rule,
    pub decay: View,
    pub log_rates: &'a [f32],
    pub biases: &'a [f32],
    /// Empty except under Mamba-2.
    pub skips: &'a [f32],
}

impl States {
    pub fn new(program: &Program, capacity: Capacity) -> Result<Self> {
        let mut memory = reserve(capacity.sequences * program.recurrent_bytes())?;
        if capacity.poisoned {
            memory.fill(0xff);
        }
        let (mut layers, mut home_len) = (Vec::new(), 0);
        for &kind in &program.recurrents {
            layers.push(Layer { kind, offset: home_len, kept: Vec::new() });
            home_len += kind.size();
        }
        Ok(Self { memory, home_len, layers, prepared: Vec::new() })
    }

    /// Zeroes the state of each sequence that starts in this pass.
    pub fn begin(&mut self, batch: &Batch) {
        for sequence in batch.sequences.iter().filter(|sequence| batch.rows[sequence.rows.start].position == 0) {
            self.home(sequence.recurrence.home).fill(0);
        }
    }

    pub fn home(&mut self, home: usize) -> &mut [u8] {
        &mut self.memory[4 * home * self.home_len..][..4 * self.home_len]
    }

    pub fn copy_home(&mut self, from: usize, to: usize) {
        let bytes = 4 * self.home_len;
        self.memory.copy_within(from * bytes..(from + 1) * bytes, to * bytes);
    }

    /// `kernel` holds each channel's taps, the oldest first.
    pub fn convolve(
        &mut self,
        cpu: &Cpu,
        batch: &Batch,
        id: RecurrentId,
        (buffers, view): (&Buffers, View),
        (kernel, bias): (&[f32], Option<&[f32]>),
        out: &mut [f32],
    ) {
        let Layer { kind, offset, kept } = &mut self.layers[id.0];
        let (channels, len) = (kept_width(*kind), kind.size());
        let (taps, input) = (kernel.len() / channels, |row: usize| buffers.view(view, row));
        let memory: &mut [f32] = bytemuck::cast_slice_mut(&mut self.memory);
        let start = |sequence: &Sequence| sequence.recurrence.home * self.home_len + *offset;
        let shift_in = |history: &mut [f32], row: &[f32]| {
            history.copy_within(channels.., 0);
            history[len - channels..].copy_from_slice(row);
        };

        for sequence in &batch.sequences {
            for draft in last(&sequence.recurrence.replay, taps - 1) {
                shift_in(&mut memory[start(sequence)..][..len], &kept[draft * channels..][..channels]);
            }
        }
        let out = Disjoint::new(out);
        cpu.pool.for_each(batch.rows.len(), |row| {
            let history = &memory[start(&batch.sequences[batch.rows[row].sequence])..][..len];
            let ancestors =
                std::iter::successors(Some(row), |&row| batch.rows[row].parent).map(|row| buffers.view(view, row));
            let newest_first = ancestors.chain(history.rchunks(channels)).take(taps);
            // SAFETY: each row is one task.
            let out = unsafe { out.part(row * channels, channels) };
            match bias {
                Some(bias) => out.copy_from_slice(bias),
                None => out.fill(0.0),
            }
            cpu.isa.compile(
                #[inline(always)]
                || convolve_row(newest_first, kernel, taps, out),
            );
        });
        kept.clear();
        for sequence in &batch.sequences {
            let settled: Vec<usize> = (sequence.rows.start..sequence.drafts().start).collect();
            last(&settled, taps - 1).for_each(|row| shift_in(&mut memory[start(sequence)..][..len], input(row)));
            sequence.drafts().for_each(|row| kept.extend_from_slice(input(row)));
        }
    }

    /// `qkv` holds the convolved rows.
    pub fn recur(&mut self, cpu: &Cpu, batch: &Batch, id: RecurrentId, qkv: &[f32], gates: &Gates, out: &mut [f32]) {
        let Layer { kind, offset, kept } = &mut self.layers[id.0];
        let (shape, width) = (kind.shape(), kept_width(*kind));
        self.prepared.resize(batch.rows.len() * width, 0.0);
        let prepared = Disjoint::new(&mut self.prepared);
        cpu.pool.for_each(batch.rows.len(), |row| {
            // SAFETY: each row is one task.
            let inputs = unsafe { prepared.part(row * width, width) };
            prepare(cpu, shape, &qkv[row * shape.channels()..][..shape.channels()], gates, row, inputs);
        });

        let walks: Vec<Vec<Step>> = batch.sequences.iter().map(|sequence| batch.walk(sequence)).collect();
        let (strips, strip_len) = (shape.values() / STRIP, shape.key_dim * STRIP);
        let (memory, out) = (Disjoint::<f32>::new(bytemuck::cast_slice_mut(&mut self.memory)), Disjoint::new(out));
        cpu.pool.for_each(batch.sequences.len() * strips, |task| {
            let (sequence, strip) = (&batch.sequences[task / strips], task % strips);
            let start = sequence.recurrence.home * self.home_len + *offset + strip * strip_len;
            // SAFETY: each sequence has its own home, and each of its strips is one task.
            let state = unsafe { memory.part(start, strip_len) }.as_chunks_mut::<STRIP>().0;
            let advance = |state: &mut [[f32; STRIP]], rows: &[f32], row: usize| {
                let inputs = Inputs::of(shape, &rows[row * width..][..width], strip);
                cpu.isa.compile(
                    #[inline(always)]
                    || match gates.skips.get(strip * STRIP / shape.value_dim) {
                        Some(&skip) => inputs.mamba_step(state, skip),
                        None => inputs.delta_step(state),
                    },
                )
            };
            let answer = |state: &mut [[f32; STRIP]], row: usize| {
                // SAFETY: each strip has its own columns.
                let out = unsafe { out.part(row * shape.values() + strip * STRIP, STRIP) };
                out.copy_from_slice(&advance(state, &self.prepared, row));
            };

            sequence.recurrence.replay.iter().for_each(|&draft| _ = advance(state, kept, draft));
            (sequence.rows.start..sequence.drafts().start).for_each(|row| answer(state, row));
            LEVELS.with_borrow_mut(|levels| {
                let level = |level: usize| (level - 1) * shape.key_dim..level * shape.key_dim;
                for &Step { row, from, to } in &walks[task / strips] {
                    levels.resize(levels.len().max(level(to).end), [0.0; STRIP]);
                    match from {
                        0 => levels[level(to)].copy_from_slice(state),
                        _ if from != to => levels.copy_within(level(from), level(to).start),
                        _ => {}
                    }
                    answer(&mut levels[level(to)], row);
                }
            });
        });
        kept.clear();
        for drafts in batch.sequences.iter().map(Sequence::drafts) {
            kept.extend_from_slice(&self.prepared[drafts.start * width..drafts.end * width]);
        }
    }
}

fn last(rows: &[usize], count: usize) -> impl Iterator<Item = usize> {
    rows[rows.len().saturating_sub(count)..].iter().copied()
}

/// `out` starts as the bias.
#[inline(always)]
fn convolve_row<'a>(newest_first: impl Iterator<Item = &'a [f32]>, kernel: &[f32], taps: usize, out: &mut [f32]) {
    for (tap, input) in (0..taps).rev().zip(newest_first) {
        for ((out, input), weights) in out.iter_mut().zip(input).zip(kernel.chunks_exact(taps)) {
            *out = weights[tap].mul_add(*input, *out);
        }
    }
    for out in out {
        *out = silu(*out);
    }
}

/// Lays out a row's inputs: queries, keys, values, each head's decay and write strength, and then any decays
/// of the keys' dimensions.
fn prepare(cpu: &Cpu, shape: DeltaShape, qkv: &[f32], gates: &Gates, row: usize, inputs: &mut [f32]) {
    let (vectors, rates) = inputs.split_at_mut(shape.channels());
    let (rates, decays) = rates.split_at_mut(2 * shape.value_heads);
    let beta = match gates.rule {
        Rule::Delta { beta } | Rule::Kimi { beta, .. } => Some(gates.buffers.view(beta, row)),
        Rule::Mamba { .. } => None,
    };
    if beta.is_some() {
        vectors.copy_from_slice(qkv);
        for (head, vector) in vectors[..2 * shape.keys()].chunks_mut(shape.key_dim).enumerate() {
            let length = if head < shape.key_heads { 1.0 / (shape.key_dim as f32).sqrt() } else { 1.0 };
            rowwise::rescale(cpu.isa, vector, length);
        }
    } else {
        let (keys, values) = (shape.keys(), shape.values());
        vectors[..keys].copy_from_slice(&qkv[values + keys..]);
        vectors[keys..2 * keys].copy_from_slice(&qkv[values..values + keys]);
        vectors[2 * keys..].copy_from_slice(&qkv[..values]);
    }
    let decay = gates.buffers.view(gates.decay, row);
    for (head, rates) in rates.as_chunks_mut::<2>().0.iter_mut().enumerate() {
        let (x, rate) = (decay[head] + gates.biases[head], exp(gates.log_rates[head]));
        rates[1] = beta.map_or_else(|| rowwise::softplus(x), |beta| rowwise::sigmoid(beta[head]));
        let Rule::Kimi { floor, .. } = gates.rule else {
            // Written so that a NaN passes through.
            rates[0] = exp(-rate * if x <= 20.0 { ln(1.0 + exp(x)) } else { x });
            continue;
        };
        rates[0] = 1.0;
        let own = head * shape.key_dim..(head + 1) * shape.key_dim;
        cpu.isa.compile(
            #[inline(always)]
            || {
                for ((out, x), bias) in decays[own.clone()].iter_mut().zip(&decay[own.clone()]).zip(&gates.biases[own])
                {
                    *out = exp(floor * rowwise::sigmoid(rate * (x + bias)));
                }
            },
        );
    }
}

/// One row's inputs for one strip.
struct Inputs<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: [f32; STRIP],
    alpha: f32,
    beta: f32,
    /// Of each dimension of the key, under [`Rule::Kimi`] alone.
    decays: &'a [f32],
}

impl<'a> Inputs<'a> {
    fn of(shape: DeltaShape, row: &'a [f32], strip: usize) -> Self {
        let head = strip * STRIP / shape.value_dim;
        let start = head / (shape.value_heads / shape.key_heads) * shape.key_dim;
        Self {
            query: &row[start..][..shape.key_dim],
            key: &row[shape.keys() + start..][..shape.key_dim],
            value: row[2 * shape.keys()..].as_chunks::<STRIP>().0[strip],
            alpha: row[shape.channels() + 2 * head],
            beta: row[shape.channels() + 2 * head + 1],
            decays: row[shape.channels() + 2 * shape.value_heads..].get(start..).unwrap_or_default(),
        }
    }

    /// `S ← αS + β(v - αSk)kᵀ`, and returns `Sq`.
    #[inline(always)]
    fn delta_step(&self, state: &mut [[f32; STRIP]]) -> [f32; STRIP] {
        for (state, decay) in state.iter_mut().zip(self.decays) {
            state.iter_mut().for_each(|entry| *entry *= decay);
        }
        let mut recalled = [0.0; STRIP];
        for (state, key) in state.iter().zip(self.key) {
            for lane in 0..STRIP {
                recalled[lane] = state[lane].mul_add(*key, recalled[lane]);
            }
        }
        let mut change = [0.0; STRIP];
        for lane in 0..STRIP {
            change[lane] = self.beta * recalled[lane].mul_add(-self.alpha, self.value[lane]);
        }
        self.write(state, change, [0.0; STRIP])
    }

    /// `S ← αS + βvkᵀ`, and returns `Sq + skip · v`.
    #[inline(always)]
    fn mamba_step(&self, state: &mut [[f32; STRIP]], skip: f32) -> [f32; STRIP] {
        self.write(state, self.value.map(|value| self.beta * value), self.value.map(|value| skip * value))
    }

    /// `S ← αS + change · kᵀ`, and returns `out + Sq`.
    #[inline(always)]
    fn write(&self, state: &mut [[f32; STRIP]], change: [f32; STRIP], mut out: [f32; STRIP]) -> [f32; STRIP] {
        for ((state, key), query) in state.iter_mut().zip(self.key).zip(self.query) {
            for lane in 0..STRIP {
                state[lane] = change[lane].mul_add(*key, self.alpha * state[lane]);
                out[lane] = state[lane].mul_add(*query, out[lane]);
            }
        }
        out
    }
}

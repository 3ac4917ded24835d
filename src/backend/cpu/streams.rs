//! The ops on several residual streams, those of n-grams among them.

use anyhow::{Context, Result};

use super::lanes::Isa;
use super::matmul::to_bf16;
use super::notes::{Notebook, Pen, widen};
use super::rowwise::{self, sigmoid, silu};
use super::runner::{Machine, Pass};
use super::weights::Packed;
use crate::program::{Collapse, LONGEST_NGRAM, NGram, Norm, STREAMS, Streams};
use crate::sampling::math::exp;

const SHARE: f32 = 1.0 / STREAMS as f32;

impl Machine {
    pub fn streams(&mut self, op: &Streams, rows: usize) {
        let Self { cpu, weights, buffers, .. } = self;
        match *op {
            Streams::Inject { streams, delta, gates, norm, out } => {
                if let Some(delta) = delta {
                    buffers.write_rows(cpu, streams, rows, |read, row, streams| {
                        for (at, stream) in streams.chunks_mut(delta.width).enumerate() {
                            let share = gates.map_or(1.0, |gates| 2.0 * sigmoid(read.view(gates, row)[at] * SHARE));
                            rowwise::add_scaled(cpu.isa, stream, share, read.view(delta, row));
                        }
                    });
                }
                buffers.write_rows(cpu, out, rows, |read, row, out| {
                    normalise_each(cpu.isa, weights, read.row(streams, row), norm, out)
                });
            }
            Streams::Squeeze { input, out } => buffers.write_rows(cpu, out, rows, |read, row, out| {
                out.fill(1.0);
                rowwise::gate(cpu.isa, out, read.view(input, row), |x| silu(x * SHARE));
            }),
            Streams::Average { input, gates, out } => buffers.write_rows(cpu, out, rows, |read, row, out| {
                let mut streams = read.row(input, row).to_vec();
                gates.inspect(|&gates| rowwise::gate(cpu.isa, &mut streams, read.view(gates, row), sigmoid));
                weighted_sum(cpu.isa, &streams, [SHARE; STREAMS], out);
            }),
            Streams::Remix { streams, delta, mixes, out } => {
                buffers.write_rows(cpu, out, rows, |read, row, out| {
                    let (before, width) = (read.row(streams, row), out.len() / STREAMS);
                    let mixes = mixes.map(|mixes| read.row(mixes, row));
                    for (to, out) in out.chunks_mut(width).enumerate() {
                        match mixes {
                            Some(mixes) => weighted_sum(
                                cpu.isa,
                                before,
                                std::array::from_fn(|from| mixes[(1 + from) * STREAMS + to]),
                                out,
                            ),
                            None => out.copy_from_slice(&before[to * width..][..width]),
                        }
                        if let Some(delta) = delta {
                            rowwise::add_scaled(cpu.isa, out, mixes.map_or(1.0, |it| it[to]), read.view(delta, row));
                        }
                    }
                });
                buffers
                    .write_rows(cpu, streams, rows, |read, row, streams| streams.copy_from_slice(read.row(out, row)));
            }
            Streams::Collapse(op) => {
                let logits = |streams: &[f32], raw: &[f32]| {
                    let (factor, scales) =
                        (rowwise::inverse_rms(cpu.isa, streams, op.norm.epsilon), weights.vector(op.scales));
                    let logits = raw.iter().zip(weights.vector(op.bases)).enumerate();
                    Vec::from_iter(logits.map(|(at, (raw, base))| raw * factor * scales[(at / STREAMS).min(2)] + base))
                };
                if let Some(mixes) = op.mixes {
                    buffers.write_rows(cpu, mixes, rows, |read, row, out| {
                        shares_and_mix(&op, &logits(read.row(op.streams, row), read.view(op.raw, row))[STREAMS..], out)
                    });
                }
                buffers.write_rows(cpu, op.out, rows, |read, row, out| {
                    let (streams, mut sum) = (read.row(op.streams, row), vec![0.0; out.len()]);
                    let logits = logits(streams, read.view(op.raw, row));
                    weighted_sum(cpu.isa, streams, std::array::from_fn(|at| sigmoid(logits[at]) + op.floor), &mut sum);
                    rowwise::normalise(cpu.isa, &sum, weights.vector(op.norm.gain), op.norm.epsilon, out);
                });
            }
        }
    }

    pub fn ngram(&mut self, op: &NGram, pass: &mut Pass, rows: usize) -> Result<()> {
        let (Self { cpu, weights, buffers, .. }, batch) = (self, pass.batches[0]);
        match *op {
            NGram::Lookup { out } => {
                let table = weights.table.as_ref().context("the program has no table")?;
                buffers.write(out, rows, |_, out| table.look_up(batch, out))?;
            }
            NGram::Recall { streams, query, key, value, norms: [key_norm, norm], notes } => {
                let (pen, width) = (Pen::new(pass, notes), value.width);
                buffers.write_rows(cpu, streams, rows, |read, row, streams| {
                    let (mut taken, mut normalised) = (vec![0.0; streams.len()], vec![0.0; streams.len()]);
                    normalise_each(cpu.isa, weights, read.view(key, row), key_norm, &mut normalised);
                    let pairs = normalised.chunks(width).zip(read.row(query, row).chunks(width));
                    for ((key, query), taken) in pairs.zip(taken.chunks_mut(width)) {
                        let product = rowwise::dot(cpu.isa, key, query) / (width as f32).sqrt();
                        // Written so that a NaN passes through.
                        let size = if product.abs() < 1e-6 { 1e-6 } else { product.abs() };
                        rowwise::add_scaled(
                            cpu.isa,
                            taken,
                            sigmoid(size.sqrt().copysign(product)),
                            read.view(value, row),
                        );
                    }
                    rowwise::add(streams, &taken);
                    normalise_each(cpu.isa, weights, &taken, norm, &mut normalised);
                    // SAFETY: each row is one task.
                    unsafe { pen.write(row, 0, normalised.into_iter().map(to_bf16)) };
                });
            }
            NGram::Echo { streams, notes, kernel } => {
                let (notebook, kernel) = (Notebook::new(pass.pages, pass.batches, notes), weights.vector(kernel));
                buffers.write_rows(cpu, streams, rows, |_, row, streams| {
                    let (mut sums, mut opened) = (vec![0.0; streams.len()], vec![1.0; streams.len()]);
                    let positions = (0..=batch.rows[row].position as usize).rev().step_by(LONGEST_NGRAM);
                    for (tap, position) in (0..NGram::TAPS).rev().zip(positions) {
                        let terms = notebook.note(row, position).iter().zip(kernel.as_chunks::<{ NGram::TAPS }>().0);
                        sums.iter_mut().zip(terms).for_each(|(sum, (&bits, taps))| *sum += taps[tap] * widen(bits));
                    }
                    rowwise::gate(cpu.isa, &mut opened, &sums, silu);
                    rowwise::add(streams, &opened);
                });
            }
        }
        Ok(())
    }
}

fn normalise_each(isa: Isa, weights: &Packed, streams: &[f32], Norm { gain, epsilon }: Norm, out: &mut [f32]) {
    let width = streams.len() / STREAMS;
    for ((stream, gain), out) in
        streams.chunks(width).zip(weights.vector(gain).chunks(width)).zip(out.chunks_mut(width))
    {
        rowwise::normalise(isa, stream, gain, epsilon, out);
    }
}

fn weighted_sum(isa: Isa, streams: &[f32], weights: [f32; STREAMS], out: &mut [f32]) {
    out.fill(0.0);
    streams.chunks(out.len()).zip(weights).for_each(|(stream, weight)| rowwise::add_scaled(isa, out, weight, stream));
}

fn shares_and_mix(op: &Collapse, logits: &[f32], out: &mut [f32]) {
    let (logits, out) = (logits.as_chunks::<STREAMS>().0, out.as_chunks_mut::<STREAMS>().0);
    out[0] = logits[0].map(|logit| 2.0 * sigmoid(logit));
    let mix = &mut out[1..=STREAMS];
    for (row, logits) in mix.iter_mut().zip(&logits[1..]) {
        let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let masses = logits.map(|logit| exp(logit - largest));
        *row = masses.map(|mass| mass / masses.iter().sum::<f32>() + op.floor);
    }
    for round in 0..op.rounds {
        for row in mix.iter_mut().filter(|_| round > 0) {
            let sum = row.iter().sum::<f32>() + op.floor;
            *row = row.map(|share| share / sum);
        }
        for column in 0..STREAMS {
            let sum = mix.iter().map(|row| row[column]).sum::<f32>() + op.floor;
            mix.iter_mut().for_each(|row| row[column] /= sum);
        }
    }
}

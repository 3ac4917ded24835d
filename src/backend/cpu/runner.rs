//! Runs a program over a batch, one op after another, and samples the result.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use anyhow::Result;

use super::Cpu;
use super::attached::{Blend, Shelf};
use super::attention::{self, Attention, LARGEST_HEAD};
use super::buffers::Buffers;
use super::experts::Seats;
use super::matmul::{Matmul, multiply_groups};
use super::memory::Disjoint;
use super::notes::Recent;
use super::recurrent::{Gates, States};
use super::state::Pages;
use super::weights::Packed;
use super::{packing, rowwise};
use crate::checkpoint::Weights;
use crate::program::{
    Batch, BufferId, Capacity, Gather, Holding, Map, Norm, Op, Opening, Outcome, Output, Program, Relocation, Rule,
    Runner, Sandwich, Store, View, Windows, address,
};

pub struct CpuRunner {
    program: Program,
    capacity: Capacity,
    machine: Machine,
    /// A drafter may share its target's.
    paged: Arc<Mutex<Paged>>,
}

struct Paged {
    pages: Pages,
    windows: Option<Windows>,
}

/// What an op knows of its pass.
pub struct Pass<'a> {
    pub program: &'a Program,
    /// As the layers of each [`Store`] see it.
    pub batches: [&'a Batch; 2],
    pub pages: &'a mut Pages,
}

/// Everything else that an op reads or writes.
pub struct Machine {
    pub cpu: Cpu,
    pub weights: Packed,
    pub buffers: Buffers,
    pub recent: Recent,
    /// Pages into which a few rows' chosen keys and values are copied.
    pub gathered: Vec<u8>,
    states: States,
    shelf: Shelf,
    /// A target's logits also get what rounding their input left. A drafter's need not be so fine.
    refined: Option<BufferId>,
    encoded: Vec<u32>,
    seats: Seats,
    /// For each rope, each row's sines and cosines.
    turns: Vec<Vec<(f32, f32)>>,
}

impl CpuRunner {
    pub fn load(
        cpu: Cpu,
        program: &Program,
        weights: &dyn Weights,
        capacity: Capacity,
        target: Option<&Self>,
    ) -> Result<Self> {
        attention::validate(program)?;
        let machine = Machine {
            cpu,
            weights: Packed::load(program, weights, target.map(|target| (&target.program, &target.machine.weights)))?,
            states: States::new(program, capacity)?,
            buffers: Buffers::new(program),
            recent: vec![Vec::new(); program.notes.len()],
            gathered: Vec::new(),
            shelf: target.map_or_else(|| Shelf::new(program.shelf_width()), |target| target.machine.shelf.clone()),
            refined: target.is_none().then_some(program.head_output()),
            encoded: Vec::new(),
            seats: Seats::default(),
            turns: Vec::new(),
        };
        let paged = match target.filter(|_| program.borrows_states) {
            Some(target) => target.paged.clone(),
            None => Arc::new(
                Paged { pages: Pages::new(program, capacity)?, windows: Windows::of(program, capacity) }.into(),
            ),
        };
        Ok(Self { program: program.clone(), capacity, machine, paged })
    }
}

fn lock(paged: &Mutex<Paged>) -> MutexGuard<'_, Paged> {
    paged.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Runner for CpuRunner {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn run(&mut self, batch: &Batch) -> Result<Vec<Outcome>> {
        let (program, machine) = (&self.program, &mut self.machine);
        let spots =
            Vec::from_iter(batch.rows.iter().enumerate().map(|(at, row)| batch.spot(at, row.position as usize)));
        let ropes = program.ropes.iter();
        machine.turns = ropes.map(|rope| spots.iter().flat_map(|&spot| rope.turns(spot)).collect()).collect();
        machine.states.begin(batch);
        let Paged { pages, windows } = &mut *lock(&self.paged);
        let placed = windows.as_mut().map(|windows| windows.enter(program, batch)).transpose()?;
        placed.iter().for_each(|placed| pages.relocate(Store::Windows, &placed.moves));
        let pass = &mut Pass { program, batches: [batch, placed.as_ref().map_or(batch, |it| &it.batch)], pages };
        let ops = if batch.context { &program.context } else { &program.body };
        ops.iter().try_for_each(|op| machine.apply(op, pass, batch.rows.len()))?;

        let outputs: Vec<(usize, Output)> = batch.outputs().collect();
        if outputs.is_empty() {
            return Ok(Vec::new());
        }
        for &(from, to) in &program.carried {
            machine.buffers.write_rows(&machine.cpu, to, outputs.len(), |read, at, out| {
                out.copy_from_slice(read.row(from, outputs[at].0))
            });
        }
        program.head.iter().try_for_each(|op| machine.apply(op, pass, outputs.len()))?;

        let outcomes: Vec<OnceLock<Outcome>> = vec![OnceLock::new(); outputs.len()];
        machine.cpu.pool.for_each(outputs.len(), |at| {
            let (row, output) = outputs[at];
            let logits = machine.buffers.row(program.logits, at);
            outcomes[at].get_or_init(|| {
                machine.cpu.isa.compile(
                    #[inline(always)]
                    || Outcome::of(logits, output, &batch.rows[row]),
                )
            });
        });
        Ok(outcomes.into_iter().filter_map(OnceLock::into_inner).collect())
    }

    fn relocate(&mut self, relocations: &[Relocation]) -> Result<()> {
        lock(&self.paged).pages.relocate(Store::Pages, relocations);
        Ok(())
    }

    fn copy_home(&mut self, from: usize, to: usize) -> Result<()> {
        self.machine.states.copy_home(from, to);
        let Paged { pages, windows } = &mut *lock(&self.paged);
        windows.iter_mut().for_each(|windows| pages.relocate(Store::Windows, &windows.copy_home(from, to)));
        Ok(())
    }

    fn export(&mut self, holding: Holding) -> Result<Vec<u8>> {
        let Paged { pages, windows } = &mut *lock(&self.paged);
        let mut bytes = self.machine.bytes(pages, holding).to_vec();
        if let (Holding::Home(home), Some(windows)) = (holding, windows) {
            windows.export(home, &mut bytes, |page, out| {
                out.copy_from_slice(pages.page(Store::Windows, page));
                Ok(())
            })?;
        }
        Ok(bytes)
    }

    fn import(&mut self, holding: Holding, bytes: &[u8]) -> Result<bool> {
        let Paged { pages, windows } = &mut *lock(&self.paged);
        let (own, windows) = (self.machine.bytes(pages, holding), windows.as_mut().zip(holding.home()));
        if bytes.len() != own.len() + windows.as_ref().map_or(0, |(windows, _)| windows.export_bytes()) {
            return Ok(false);
        }
        let (first, rest) = bytes.split_at(own.len());
        own.copy_from_slice(first);
        if let Some((windows, home)) = windows {
            windows.import(home, rest, |page, bytes| {
                pages.page(Store::Windows, page).copy_from_slice(bytes);
                Ok(())
            })?;
        }
        Ok(true)
    }

    fn attach(&self, drafter: &Program, weights: &dyn Weights, capacity: Capacity) -> Result<Box<dyn Runner>> {
        drafter.check_shelf(self.machine.shelf.width)?;
        Ok(Box::new(Self::load(self.machine.cpu.clone(), drafter, weights, capacity, Some(self))?))
    }

    fn readout(&mut self, outputs: usize) -> Result<Vec<f32>> {
        Ok(self.program.readout.map_or(Vec::new(), |buffer| self.machine.buffers.rows(buffer, outputs).to_vec()))
    }
}

impl Machine {
    /// A home's windows are not among them.
    fn bytes<'a>(&'a mut self, pages: &'a mut Pages, holding: Holding) -> &'a mut [u8] {
        match holding {
            Holding::Page(page) => pages.page(Store::Pages, page),
            Holding::Home(home) => self.states.home(home),
        }
    }

    /// Only a read from disk can fail, or a wait for other ranks.
    fn apply(&mut self, op: &Op, pass: &mut Pass, rows: usize) -> Result<()> {
        let Self { cpu, weights, states, buffers, shelf, refined, encoded, seats, turns, .. } = self;
        let Pass { program, batches, pages } = pass;
        let batch = batches[Store::Pages as usize];
        match *op {
            Op::Embed { table, stream } => {
                let (layout, panels) = weights.matrix(table);
                buffers.write_rows(cpu, stream, rows, |_, row, out| {
                    layout.read_output(panels, batch.rows[row].token as usize, out)
                });
            }
            Op::AddNorm { stream, delta, norm, out } => {
                if let Some(delta) = delta {
                    buffers
                        .write_rows(cpu, stream, rows, |read, row, stream| rowwise::add(stream, read.view(delta, row)));
                }
                buffers.write_rows(cpu, out, rows, |read, row, out| {
                    normalise(cpu, weights, read.row(stream, row), Some(norm), out)
                });
            }
            Op::Sandwich(ref op) => sandwich(cpu, weights, buffers, op, rows),
            Op::Map { buffer, map } => buffers.write_rows(cpu, buffer, rows, |_, _, x| rowwise::map(cpu.isa, map, x)),
            Op::Matmul { input, matrix, out } => {
                let ((layout, panels), refine) = (weights.matrix(matrix), Some(out) == *refined);
                buffers.write(out, rows, |read, out| {
                    Matmul { layout, panels, input: read.rows(input, rows), out, refine, scratch: encoded }.run(cpu)
                });
            }
            Op::Grouped { input, matrix, groups, out } => buffers.write(out, rows, |read, out| {
                let input = Vec::from_iter((0..rows).map(|row| read.view(input, row)));
                multiply_groups(cpu, weights.matrix(matrix), groups, &input, out, encoded);
            }),
            Op::Glu { gate, up, curve, out } => buffers.write_rows(cpu, out, rows, |read, row, out| {
                rowwise::glu(cpu.isa, curve, read.view(gate, row), read.view(up, row), out);
            }),
            Op::RopeStore { query, key, value, query_norm, key_norm, value_epsilon, rope, state, out } => {
                let (layer, pairs) = (pages.layer(state), turns[rope.0].len() / rows);
                let (batch, reach) = (batches[layer.shape.store() as usize], program.ropes[rope.0].reach);
                let (dim, memory) = (layer.shape.head_dim, Disjoint::new(pages.bytes_mut()));
                buffers.write_rows(cpu, out, rows, |read, index, out| {
                    let place = |head: &[f32], norm: Option<Norm>, out: &mut [f32]| {
                        normalise(cpu, weights, head, norm, out);
                        rowwise::rotate(cpu.isa, out, &turns[rope.0][index * pairs..][..pairs], reach);
                    };
                    let queries = read.view(query, index).chunks(dim);
                    queries.zip(out.chunks_mut(dim)).for_each(|(query, out)| place(query, query_norm, out));
                    if layer.shape.stored.is_packed() {
                        packing::turn(cpu.isa, out);
                    }

                    let row = &batch.rows[index];
                    let address = address(&batch.sequences[row.sequence].pages, row.slot as usize);
                    let heads = read.view(key, index).chunks(dim).zip(read.view(value, index).chunks(dim));
                    let (rotated, unit) = (&mut [0.0; LARGEST_HEAD][..dim], &mut [0.0; LARGEST_HEAD][..dim]);
                    for (head, (key, mut value)) in heads.enumerate() {
                        place(key, key_norm, rotated);
                        if let Some(epsilon) = value_epsilon {
                            rowwise::normalise(cpu.isa, value, &[1.0; LARGEST_HEAD], epsilon, unit);
                            value = unit;
                        }
                        // SAFETY: each row of a batch has its own slot.
                        unsafe { layer.store(cpu.isa, &memory, layer.slot(address, head), rotated, value) };
                    }
                });
            }
            Op::Attend { query, state, sight, scale, gate, out } => {
                buffers.write(out, rows, |read, out| {
                    let (queries, layer) = (read.rows(query, rows), pages.layer(state));
                    let batch = batches[layer.shape.store() as usize];
                    Attention { batch, layer, memory: pages.bytes(), queries, sight, scale }.run(cpu, out);
                });
                self.gate(out, gate, rows);
            }
            Op::Prepare(ref op) => self.prepare(op, pass, rows),
            Op::Pool(ref op) => self.pool(op, pass),
            Op::Sparse(ref op) => {
                self.sparse(op, pass, rows);
                self.gate(op.out, op.gate, rows);
            }
            Op::Streams(ref op) => self.streams(op, rows),
            Op::NGram(ref op) => self.ngram(op, pass, rows)?,
            Op::Convolve { input, kernel, bias, state, out } => buffers.write(out, rows, |read, out| {
                let kernel = (weights.vector(kernel), bias.map(|bias| weights.vector(bias)));
                states.convolve(cpu, batch, state, (read, input), kernel, out);
            }),
            Op::Recur { input, rule, decay, log_rates, biases, state, out } => buffers.write(out, rows, |read, out| {
                let (log_rates, biases) = (weights.vector(log_rates), weights.vector(biases));
                let skips = if let Rule::Mamba { skips } = rule { weights.vector(skips) } else { &[] };
                let gates = Gates { buffers: read, rule, decay, log_rates, biases, skips };
                states.recur(cpu, batch, state, read.rows(input, rows), &gates, out);
            }),
            Op::GroupNorm { input, gate, norm, group, out } => buffers.write_rows(cpu, out, rows, |read, row, out| {
                let mut gated = read.row(input, row).to_vec();
                rowwise::gate(cpu.isa, &mut gated, read.view(gate, row), rowwise::silu);
                for ((x, gain), out) in
                    gated.chunks(group).zip(weights.vector(norm.gain).chunks(group)).zip(out.chunks_mut(group))
                {
                    rowwise::normalise(cpu.isa, x, gain, norm.epsilon, out);
                }
            }),
            Op::SquaredRelu { input, out } => {
                buffers.write_rows(cpu, out, rows, |read, row, out| rowwise::squared_relu(read.view(input, row), out));
            }
            Op::GatedNorm { input, gate, opening, norm, out } => {
                buffers.write_rows(cpu, out, rows, |read, row, out| {
                    let dim = weights.vector(norm.gain).len();
                    let heads = read.row(input, row).chunks(dim).zip(out.chunks_mut(dim));
                    heads.for_each(|(head, out)| normalise(cpu, weights, head, Some(norm), out));
                    match opening {
                        Opening::Silu => rowwise::gate(cpu.isa, out, read.view(gate, row), rowwise::silu),
                        Opening::Sigmoid => rowwise::gate(cpu.isa, out, read.view(gate, row), rowwise::sigmoid),
                    }
                })
            }
            Op::Experts(op) => {
                buffers.write(op.out, rows, |read, out| seats.run(cpu, &op, (weights, batch), read, out))?
            }
            Op::Rotate(op) => buffers.write_rows(cpu, op.out, rows, |read, row, out| {
                if op.input != op.out {
                    let input = read.row(op.input, row);
                    out[..input.len()].copy_from_slice(input);
                    out[input.len()..].fill(0.0);
                }
                rowwise::change_basis(cpu.isa, out, weights.vector(op.signs), op.block, op.inverse);
            }),
            Op::Given { offset, out } => {
                let width = program.given_width();
                buffers.write_rows(cpu, out, rows, |_, row, out| {
                    if let Some(entry) = batch.rows[row].given {
                        out.copy_from_slice(&batch.given[entry as usize * width + offset..][..out.len()]);
                    }
                });
            }
            Op::Sum(op) => buffers.write_rows(cpu, op.out, rows, |read, row, out| {
                (op.input.buffer != op.out).then(|| out.copy_from_slice(read.view(op.input, row)));
                op.delta.inspect(|&delta| rowwise::add(out, read.view(delta, row)));
                op.bias.inspect(|&bias| rowwise::add(out, weights.vector(bias)));
                rowwise::bend(cpu.isa, op.bend, out);
            }),
            Op::Join { input, out } => buffers.write_rows(cpu, out, rows, |read, row, out| {
                for (back, out) in out.chunks_mut(program.buffers[input.0].width).rev().enumerate() {
                    out.copy_from_slice(read.row(input, row.saturating_sub(back)));
                }
            }),
            Op::Gather(Gather::Columns { from, to, ref bounds }) => {
                let parts = cpu.gather(buffers.rows(from, rows))?;
                buffers.write_rows(cpu, to, rows, |_, row, out| {
                    for (part, bounds) in parts.iter().zip(bounds.windows(2)) {
                        let own = &mut out[bounds[0]..bounds[1]];
                        own.copy_from_slice(&part[row * own.len()..][..own.len()]);
                    }
                });
            }
            Op::Gather(Gather::Slices(_)) => unreachable!("the CPU cuts no sum"),
            Op::Copy { from, to } => buffers.write_rows(cpu, to.buffer, rows, |read, row, out| {
                out[to.columns()].copy_from_slice(read.view(from, row));
            }),
            Op::Tap { from, offset, .. } => {
                let mut entries = shelf.entries(batch.shelf_at + rows);
                for (row, entry) in entries.chunks_mut(shelf.width).skip(batch.shelf_at).take(rows).enumerate() {
                    let values = buffers.row(from, row);
                    entry[offset..][..values.len()].copy_from_slice(values);
                }
            }
            Op::Feed { out } => {
                let entries = &shelf.entries(batch.rows.iter().map(|row| row.feed as usize + 1).max().unwrap_or(0))[..];
                buffers.write_rows(cpu, out, rows, |_, row, out| {
                    out.copy_from_slice(&entries[batch.rows[row].feed as usize * shelf.width..][..shelf.width]);
                });
            }
            Op::Blend { input, dynamic, base, stage, taps, out } => {
                let base = &weights.vector(base)[stage * taps * input.width..][..taps * input.width];
                buffers.write_rows(cpu, out, rows, |read, row, out| {
                    Blend { input, dynamic, base }.run(batch, read, row, out)
                });
            }
        }
        Ok(())
    }

    /// Multiplies attention's output by the sigmoid of any gate.
    fn gate(&mut self, out: BufferId, gate: Option<View>, rows: usize) {
        let Some(gate) = gate else { return };
        self.buffers.write_rows(&self.cpu, out, rows, |read, row, out| {
            rowwise::gate(self.cpu.isa, out, read.view(gate, row), rowwise::sigmoid)
        });
    }
}

fn sandwich(cpu: &Cpu, weights: &Packed, buffers: &mut Buffers, op: &Sandwich, rows: usize) {
    let norm = |gain| Norm { gain, epsilon: op.epsilon };
    buffers.write_rows(cpu, op.stream, rows, |read, row, stream| {
        let (mut sum, mut part) = (vec![0.0; stream.len()], vec![0.0; stream.len()]);
        for &(view, gain) in &op.branches {
            normalise(cpu, weights, read.view(view, row), gain.map(norm), &mut part);
            rowwise::add(&mut sum, &part);
        }
        normalise(cpu, weights, &sum, Some(norm(op.gain)), &mut part);
        rowwise::add(stream, &part);
        if let Some(scalar) = op.scalar {
            rowwise::map(cpu.isa, Map::Scale(weights.vector(scalar)[0]), stream);
        }
    });
    for &(out, gain) in &op.outs {
        buffers.write_rows(cpu, out, rows, |read, row, out| {
            normalise(cpu, weights, read.row(op.stream, row), Some(norm(gain)), out)
        });
    }
}

fn normalise(cpu: &Cpu, weights: &Packed, x: &[f32], norm: Option<Norm>, out: &mut [f32]) {
    match norm {
        Some(Norm { gain, epsilon }) => rowwise::normalise(cpu.isa, x, weights.vector(gain), epsilon, out),
        None => out.copy_from_slice(x),
    }
}

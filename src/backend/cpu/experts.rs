//! Routed experts. Rows are grouped by expert, so a pass reads each chosen expert once.

use std::ops::Range;

use anyhow::Result;
use rayon::prelude::*;

use super::Cpu;
use super::buffers::Buffers;
use super::matmul::{Group, GroupedMatmul, Layout};
use super::rowwise;
use super::weights::{ExpertPool, Packed};
use crate::backend::roster::{Placed, Wave};
use crate::checkpoint::{Shape, Trellis};
use crate::program::{Basis, Batch, Experts, Gating, Held, MatrixId};
use crate::sampling::math::exp;

/// One choice of one row.
#[derive(Clone, Copy, Default)]
struct Pair {
    expert: usize,
    weight: f32,
}

/// Kept between calls. Each buffer has a *seat* for each pair, in the order of the experts.
#[derive(Default)]
pub struct Seats {
    inputs: Vec<f32>,
    gates: Vec<f32>,
    ups: Vec<f32>,
    hidden: Vec<f32>,
    results: Vec<f32>,
    /// A matmul's inputs, where its experts have rotated bases.
    rotated: Vec<f32>,
    encoded: Vec<u32>,
}

impl Seats {
    /// The most that they hold for each row.
    pub fn bytes_a_row(op: &Experts, inner: usize) -> usize {
        4 * op.chosen * (3 + usize::from(op.bases.is_some())) * (op.width + inner)
    }

    pub fn run(
        &mut self,
        cpu: &Cpu,
        op: &Experts,
        (weights, batch): (&Packed, &Batch),
        buffers: &Buffers,
        out: &mut [f32],
    ) -> Result<()> {
        let width = op.width;
        let mut pairs = vec![Pair::default(); out.len() / width * op.chosen];
        cpu.for_each_row(&mut pairs, op.chosen, |row, pairs| {
            let guide = match op.gating {
                Gating::Softmax => &[],
                Gating::Sigmoid { biases, .. } | Gating::Root { biases, .. } => weights.vector(biases),
                Gating::Hashed { table, .. } => &weights.vector(table)[batch.rows[row].token as usize * op.chosen..],
            };
            route(buffers.view(op.scores, row), op.gating, guide, pairs)
        });
        let mut seated: Vec<usize> = (0..pairs.len()).collect();
        seated.sort_by_key(|&pair| pairs[pair].expert);
        let mut seats = vec![0; pairs.len()];
        seated.iter().enumerate().for_each(|(seat, &pair)| seats[pair] = seat);

        // Each rank's experts follow those of the one before, and so do their seats.
        seated.retain(|&pair| (op.first_own..op.first_own + op.own).contains(&pairs[pair].expert));
        let seated = Vec::from_iter(seated.into_iter().map(|pair| (pair / op.chosen, pairs[pair].expert)));
        self.results.clear();
        if !seated.is_empty() {
            self.multiply(cpu, op, weights, buffers, &seated)?;
        }
        if op.own < op.count() {
            self.results = cpu.gather(&self.results)?.concat();
        }

        cpu.for_each_row(out, width, |row, out| {
            out.fill(0.0);
            for pair in row * op.chosen..(row + 1) * op.chosen {
                let scale = op.scales.map_or(1.0, |scales| weights.vector(scales)[pairs[pair].expert]);
                rowwise::add_scaled(cpu.isa, out, pairs[pair].weight * scale, &self.results[seats[pair] * width..]);
            }
            let opening = op.shared_gate.map_or(1.0, |gate| rowwise::sigmoid(buffers.view(gate, row)[0]));
            if let Some(shared) = op.shared {
                rowwise::add_scaled(cpu.isa, out, opening, buffers.view(shared, row));
            }
        });
        Ok(())
    }

    /// Leaves a result for each seat, which is given as its row and its expert.
    fn multiply(
        &mut self,
        cpu: &Cpu,
        op: &Experts,
        weights: &Packed,
        buffers: &Buffers,
        seated: &[(usize, usize)],
    ) -> Result<()> {
        let (width, Self { inputs, gates, ups, hidden, results, rotated, encoded }) = (op.width, self);
        let runs = seated.chunk_by(|a, b| a.1 == b.1).scan(0, |end, alike| {
            *end += alike.len();
            Some((alike[0].1 - op.first_own, *end - alike.len()..*end))
        });
        let (busy, runs): (Vec<usize>, Vec<Range<usize>>) = runs.unzip();
        for pool in [op.first, op.down].into_iter().filter_map(|matrix| weights.pool(matrix)) {
            pool.roster.prefetch(&busy, op.own);
        }

        // The matrix is `stacked` matrices of each expert, of which this takes the one at `index`.
        let mut multiply =
            |(matrix, basis): (_, Option<Basis>), index: usize, stacked: usize, input: &[f32], out: &mut Vec<f32>| {
                let whole = weights.layout(matrix);
                let shape = Shape { outputs: whole.shape.outputs / stacked / op.own, ..whole.shape };
                let layout = Layout { shape, ..whole };
                let units = Vec::from_iter(busy.iter().map(|expert| index * op.own + expert));
                out.resize(seated.len() * shape.outputs, 0.0);
                let change_bases = |values: &mut [f32], scales, len: usize, inverse| {
                    cpu.for_each_row(values, len, |seat, values| {
                        let own = &weights.vector(scales)[(index * op.count() + seated[seat].1) * len..];
                        rowwise::change_basis(cpu.isa, values, own, Trellis::BLOCK, inverse);
                    })
                };
                if let Some(basis) = basis {
                    input.clone_into(rotated);
                    change_bases(rotated, basis.inputs, shape.inputs, false);
                }
                let input = if basis.is_some() { &rotated[..] } else { input };
                with_panels(weights, matrix, layout, &units, |placed, panels| {
                    let groups = Vec::from_iter(placed.iter().map(|&Placed { unit, slot }| Group {
                        rows: runs[units.partition_point(|&other| other < unit)].clone(),
                        panels: &panels[slot * layout.bytes()..][..layout.bytes()],
                    }));
                    GroupedMatmul { layout, groups: &groups, input, out, scratch: encoded }.run(cpu);
                })?;
                if let Some(basis) = basis {
                    change_bases(out, basis.outputs, shape.outputs, true);
                }
                anyhow::Ok(())
            };
        let (first, down) = ((op.first, op.bases.map(|it| it.first)), (op.down, op.bases.map(|it| it.down)));
        inputs.resize(seated.len() * width, 0.0);
        cpu.for_each_row(inputs, width, |seat, input| input.copy_from_slice(buffers.row(op.input, seated[seat].0)));
        if op.curve.is_some() {
            multiply(first, 0, 2, inputs, gates)?;
            multiply(first, 1, 2, inputs, ups)?;
        } else {
            multiply(first, 0, 1, inputs, ups)?;
        }
        let inner = ups.len() / seated.len();
        hidden.resize(ups.len(), 0.0);
        cpu.for_each_row(hidden, inner, |seat, hidden| match op.curve {
            Some(curve) => rowwise::glu(cpu.isa, curve, &gates[seat * inner..], &ups[seat * inner..], hidden),
            None => rowwise::squared_relu(&ups[seat * inner..], hidden),
        });
        multiply(down, 0, 1, hidden, results)?;
        Ok(())
    }
}

/// Gives `work` each of a matrix's `units`, which have this `layout`, with the memory that has their slots.
fn with_panels(
    weights: &Packed,
    matrix: MatrixId,
    layout: Layout,
    units: &[usize],
    mut work: impl FnMut(&[Placed], &[u8]),
) -> Result<()> {
    let Some(mut pool) = weights.pool(matrix) else {
        work(&Vec::from_iter(units.iter().map(|&unit| Placed { unit, slot: unit })), weights.matrix(matrix).1);
        return Ok(());
    };
    let (slots, ExpertPool { roster, memory }) = (pool.roster.slots(), &mut *pool);
    roster.serve(units, |Wave { placed, fetched_from }| {
        if let Some(source) = fetched_from {
            let slots = memory.chunks_mut(layout.bytes()).take(slots).enumerate();
            let mut fills = Vec::from_iter(
                slots.filter_map(|(slot, panels)| Some((placed.iter().find(|it| it.slot == slot)?.unit, panels))),
            );
            for fills in fills.chunks_mut(Held::IN_TRANSIT) {
                fills.par_iter_mut().try_for_each(|(unit, panels)| {
                    panels.fill(0);
                    source.read(*unit).map(|parts| layout.pack(panels, &parts[0], 0))
                })?;
            }
        }
        work(placed, memory);
        Ok(())
    })
}

/// `guide` has the gating's biases, or the token's choices. A NaN comes first, whatever its sign, and so reaches the
/// row's result.
fn route(scores: &[f32], gating: Gating, guide: &[f32], pairs: &mut [Pair]) {
    let share = |expert: usize| match gating {
        Gating::Sigmoid { .. } => rowwise::sigmoid(scores[expert]),
        _ => rowwise::softplus(scores[expert]).sqrt(),
    };
    let experts = match gating {
        Gating::Hashed { .. } => guide[..pairs.len()].iter().map(|&choice| choice as usize).collect(),
        Gating::Softmax => rowwise::highest(scores.to_vec(), pairs.len()),
        _ => rowwise::highest((0..scores.len()).map(|expert| share(expert) + guide[expert]).collect(), pairs.len()),
    };
    let mass =
        |expert| if gating == Gating::Softmax { exp(scores[expert] - scores[experts[0]]) } else { share(expert) };
    pairs.iter_mut().zip(&experts).for_each(|(pair, &expert)| *pair = Pair { expert, weight: mass(expert) });
    let sum = pairs.iter().map(|pair| pair.weight).sum::<f32>() + 1e-20;
    pairs.iter_mut().for_each(|pair| pair.weight = pair.weight / sum * gating.total());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ties_go_to_the_lower_id_and_a_nan_reaches_every_weight() {
        let routed = |scores: &[f32]| {
            let mut pairs = [Pair::default(); 3];
            route(scores, Gating::Softmax, &[], &mut pairs);
            (pairs.map(|pair| pair.expert), pairs.map(|pair| pair.weight))
        };
        assert_eq!(routed(&[-1.0, -0.0, 0.0, -0.0, 0.0]), ([1, 2, 3], [1.0 / 3.0; 3]));
        assert_eq!(routed(&[0.0, 200.0, 0.0, 200.0]), ([1, 3, 0], [0.5, 0.5, 0.0]));
        assert!(routed(&[3.0, 2.0, 1.0, -f32::NAN]).1.iter().all(|weight| weight.is_nan()));
    }
}

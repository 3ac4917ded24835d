//! Drops what a rank need not compute. From the last op to the first, each is narrowed to the columns that later ones
//! want of it, and says which it wants in turn. Each operand is then pointed at the place where its columns have come
//! to lie.

use std::collections::HashMap;
use std::ops::Range;

use super::Gather;
use super::runs::Runs;
use crate::program::{
    Buffer, BufferId, DeltaShape, MatrixId, Op, Place, Prepare, Program, Recurrent, Rotation, Rule, Source, Sparse,
    VectorId, VectorSpec, View,
};

/// A GPU reads a projection in runs of so many columns, which must stay aligned.
const QUAD: usize = 4;

struct Narrowing<'a> {
    program: &'a mut Program,
    /// By buffer, in the columns of the whole program.
    wanted: HashMap<usize, Runs>,
    /// Likewise, for those that are not computed whole.
    kept: HashMap<usize, Runs>,
    /// Buffers that stand for some columns of another.
    stand_ins: HashMap<usize, (BufferId, Runs)>,
}

impl Program {
    pub(super) fn narrow(&mut self) {
        let mut lists = [&mut self.context, &mut self.body].map(std::mem::take);
        let wanted = std::iter::once(self.logits).chain(self.readout);
        let wanted = wanted.map(|id| (id.0, Runs::from(0..self.buffers[id.0].width))).collect();
        let mut narrowing = Narrowing { program: self, wanted, kept: HashMap::new(), stand_ins: HashMap::new() };
        lists.iter_mut().flatten().rev().for_each(|op| narrowing.narrow(op));
        let [context, body] = lists.map(|ops| ops.into_iter().flat_map(|op| narrowing.pointed(op)).collect());
        for (buffer, runs) in narrowing.kept {
            self.buffers[buffer].width = runs.count();
        }
        (self.context, self.body) = (context, body);
        // All of them, since a drafter may have its target's and read only some.
        self.states.iter_mut().for_each(|state| state.heads = self.rank.key_heads(state.heads).len());
    }
}

impl Narrowing<'_> {
    fn narrow(&mut self, op: &mut Op) {
        let rank = self.program.rank;
        match op {
            Op::Gather(Gather::Columns { from, bounds, .. }) => {
                self.take_buffer(from, bounds[rank.index]..bounds[rank.index + 1]);
            }
            Op::Gather(Gather::Slices(_)) => {}
            Op::Embed { table, stream } => {
                let (columns, rows) = (self.keep(*stream, 1).span(), self.program.matrices[table.0].shape().outputs);
                self.narrow_matrix(table, &(0..rows).into(), columns);
            }
            Op::Matmul { input, matrix, out } => {
                let (outputs, spec) = (self.keep(*out, QUAD), &self.program.matrices[matrix.0]);
                let (first, inputs) = (spec.parts[0].portion.map_or(0, |it| it.first_input), spec.shape().inputs);
                self.narrow_matrix(matrix, &outputs, 0..inputs);
                self.take_buffer(input, first..first + inputs);
            }
            Op::Rotate(Rotation { input, signs, block, out, .. }) => {
                let (own, width) = (self.keep(*out, *block), self.width(*input));
                self.narrow_vector(signs, &own);
                match input == out {
                    true => self.want(*out, &own),
                    false => self.take_buffer(input, own.map(|column| column.min(width))),
                }
            }
            Op::Glu { gate, up, out, .. } => {
                let own = self.keep(*out, 1);
                [gate, up].into_iter().for_each(|view| self.take(view, own.clone()));
            }
            Op::SquaredRelu { input, out } => {
                let own = self.keep(*out, 1);
                self.take(input, own);
            }
            Op::Grouped { input, matrix, groups, out } => {
                let (outputs, inputs) = (self.width(*out) / *groups, input.width / *groups);
                let own = self.keep(*out, outputs);
                self.narrow_matrix(matrix, &own, 0..inputs);
                self.take(input, own.map(|column| column / outputs * inputs));
                *groups = own.count() / outputs;
            }
            Op::Prepare(Prepare { input, head_dim, out: Place::Buffer(out), .. }) => {
                let own = self.keep(*out, *head_dim);
                self.take(input, own);
            }
            Op::RopeStore { query, key, value, state, out, .. } => {
                let (own, state) = (self.keep(*out, 1), self.program.states[state.0]);
                self.take(query, own);
                let keys = scaled(&rank.key_heads(state.heads), state.head_dim);
                [key, value].into_iter().for_each(|view| self.take(view, keys.start..keys.end.min(view.width)));
            }
            Op::Attend { query, gate, out, .. } => {
                let own = self.keep(*out, 1);
                gate.iter_mut().for_each(|gate| self.take(gate, own.clone()));
                self.take_buffer(query, own);
            }
            Op::Sparse(op) => self.sparse(op),
            Op::GatedNorm { input, gate, out, .. } => {
                let own = self.keep(*out, 1);
                self.take(gate, own.clone());
                self.take_buffer(input, own);
            }
            Op::GroupNorm { input, gate, norm, out, .. } => {
                let own = self.keep(*out, 1);
                self.narrow_vector(&mut norm.gain, &own);
                self.take(gate, own.clone());
                self.take_buffer(input, own);
            }
            Op::Recur { input, rule, decay, log_rates, biases, state, out } => {
                let values = self.keep(*out, 1).span();
                let (Recurrent::Matrices(shape) | Recurrent::KimiMatrices(shape)) =
                    &mut self.program.recurrents[state.0]
                else {
                    unreachable!("the builder gives a recurrence matrices")
                };
                let (whole, keys) = (*shape, rank.key_heads(shape.key_heads));
                let heads = values.start / shape.value_dim..values.end / shape.value_dim;
                (shape.value_heads, shape.key_heads) = (heads.len(), keys.len());
                let decays = scaled(&heads, decay.width / whole.value_heads);
                self.take_buffer(input, channels(whole, *rule, scaled(&keys, whole.key_dim), values));
                self.take(decay, decays.clone());
                self.narrow_vector(biases, &decays.into());
                self.narrow_vector(log_rates, &heads.clone().into());
                match rule {
                    Rule::Delta { beta } | Rule::Kimi { beta, .. } => self.take(beta, heads),
                    Rule::Mamba { skips } => self.narrow_vector(skips, &heads.into()),
                }
            }
            Op::Convolve { input, kernel, bias, state, out } => {
                let (own, taps) = (self.keep(*out, 1), self.program.vectors[kernel.0].len / input.width);
                self.program.recurrents[state.0] = Recurrent::History { channels: own.count(), taps };
                self.narrow_vector(kernel, &own.map(|channel| channel * taps));
                bias.iter_mut().for_each(|bias| self.narrow_vector(bias, &own));
                self.take(input, own);
            }
            Op::Experts(experts) => {
                let (count, own, projections) = (experts.count(), rank.part(experts.count()), experts.projections());
                (experts.first_own, experts.own) = (own.start, own.len());
                for (matrix, stacked) in [(&mut experts.first, projections), (&mut experts.down, 1)] {
                    let shape = self.program.matrices[matrix.0].shape();
                    let runs = (0..stacked).map(|index| index * count + own.start..index * count + own.end);
                    let runs = runs.map(|run| scaled(&run, shape.outputs / stacked / count)).collect();
                    self.narrow_matrix(matrix, &runs, 0..shape.inputs);
                }
                self.take_all(op);
            }
            _ => self.take_all(op),
        }
    }

    /// Every rank chooses the keys, with all of an index's heads.
    fn sparse(&mut self, op: &mut Sparse) {
        let (own, head_dim) = (self.keep(op.out, 1), op.heads(self.program).1);
        op.sinks.iter_mut().for_each(|sinks| self.narrow_vector(sinks, &own.map(|column| column / head_dim)));
        op.gate.iter_mut().for_each(|gate| self.take(gate, own.clone()));
        self.take_buffer(&mut op.query, own);
        if let Some(index) = &mut op.index {
            index.weights.iter_mut().for_each(|weights| self.take(weights, 0..weights.width));
            self.want(index.queries, &(0..self.width(index.queries)).into());
        }
    }

    fn width(&self, buffer: BufferId) -> usize {
        self.program.buffers[buffer.0].width
    }

    /// Settles that only the wanted `unit`s of a buffer's columns are computed, and returns them.
    fn keep(&mut self, buffer: BufferId, unit: usize) -> Runs {
        let runs = self.wanted.get(&buffer.0).map(|runs| runs.widened(unit, self.width(buffer))).unwrap_or_default();
        self.kept.insert(buffer.0, runs.clone());
        runs
    }

    fn want(&mut self, buffer: BufferId, more: &Runs) {
        let wanted = self.wanted.entry(buffer.0).or_default();
        *wanted = wanted.iter().chain(more.iter()).collect();
    }

    /// Makes an operand stand for some of its own columns.
    fn take(&mut self, view: &mut View, columns: impl Into<Runs>) {
        let columns = columns.into().map(|column| view.offset + column);
        let (buffer, width) = (BufferId(self.program.buffers.len()), columns.count());
        self.program.buffers.push(Buffer { width, ..self.program.buffers[view.buffer.0] });
        self.want(view.buffer, &columns);
        self.stand_ins.insert(buffer.0, (view.buffer, columns));
        *view = View { buffer, offset: 0, width };
    }

    fn take_buffer(&mut self, buffer: &mut BufferId, columns: impl Into<Runs>) {
        let mut view = View { buffer: *buffer, offset: 0, width: self.width(*buffer) };
        self.take(&mut view, columns);
        *buffer = view.buffer;
    }

    /// For an op that every rank runs whole.
    fn take_all(&mut self, op: &mut Op) {
        let (views, buffers) = op.operands();
        views.into_iter().for_each(|view| self.take(view, 0..view.width));
        buffers.into_iter().for_each(|buffer| self.want(*buffer, &(0..self.width(*buffer)).into()));
    }

    fn narrow_matrix(&mut self, matrix: &mut MatrixId, outputs: &Runs, inputs: Range<usize>) {
        *matrix = self.program.declare(self.program.matrices[matrix.0].portion(outputs.iter(), inputs));
    }

    fn narrow_vector(&mut self, vector: &mut VectorId, own: &Runs) {
        let vectors = &mut self.program.vectors;
        if own.count() < vectors[vector.0].len {
            let source = Source::Portion { whole: Box::new(vectors[vector.0].clone()), runs: own.iter().collect() };
            *vector = VectorId(vectors.len());
            vectors.push(VectorSpec { len: own.count(), source });
        }
    }

    /// The op with its stand-ins replaced, after the copies that fill any whose columns do not lie as it needs.
    fn pointed(&mut self, mut op: Op) -> Vec<Op> {
        let (mut ops, (views, buffers)) = (Vec::new(), op.operands());
        let whole = |buffer: &BufferId| self.kept.get(&buffer.0).map_or(self.width(*buffer), Runs::count);
        let mut unfit = Vec::new();
        for view in views {
            match self.places(view.buffer).as_deref() {
                Some(&[place]) => *view = place,
                Some([]) => view.buffer = self.stand_ins[&view.buffer.0].0,
                places => unfit.extend(places.map(|places| (view.buffer, places.to_vec()))),
            }
        }
        for buffer in buffers {
            match self.places(*buffer).as_deref() {
                Some([place]) if place.width == whole(&place.buffer) => *buffer = place.buffer,
                places => unfit.extend(places.map(|places| (*buffer, places.to_vec()))),
            }
        }
        for (buffer, places) in unfit {
            let mut offset = 0;
            for from in places {
                ops.push(Op::Copy { from, to: View { buffer, offset, width: from.width } });
                offset += from.width;
            }
        }
        ops.push(op);
        ops
    }

    /// Where the columns of a stand-in have come to lie.
    fn places(&self, stand_in: BufferId) -> Option<Vec<View>> {
        let &(buffer, ref columns) = self.stand_ins.get(&stand_in.0)?;
        let places = columns.map(|column| self.kept.get(&buffer.0).map_or(column, |kept| kept.place_of(column)));
        Some(places.iter().map(|run| View { buffer, offset: run.start, width: run.len() }).collect())
    }
}

/// Where some keys, their queries and some values lie in a recurrence's row.
fn channels(shape: DeltaShape, rule: Rule, keys: Range<usize>, values: Range<usize>) -> Runs {
    let (keys_at, values_at) = match rule {
        Rule::Mamba { .. } => (shape.values(), 0),
        _ => (0, 2 * shape.keys()),
    };
    let runs = [(&keys, keys_at), (&keys, keys_at + shape.keys()), (&values, values_at)];
    runs.into_iter().map(|(run, offset)| offset + run.start..offset + run.end).collect()
}

fn scaled(range: &Range<usize>, factor: usize) -> Range<usize> {
    range.start * factor..range.end * factor
}

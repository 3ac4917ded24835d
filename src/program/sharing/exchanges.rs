//! Where ranks gather: after the table, at the end of each sublayer, and after the head. Buffers keep their whole
//! widths here.
//!
//! A sublayer ends with a *closing* matmul, whose input each rank has only a part of. Where those parts are whole
//! slices of its K, each rank multiplies its own, and they gather the slices unsummed. Otherwise they gather the input,
//! each computes some of the outputs, and they gather those.

use std::ops::Range;

use anyhow::Result;

use super::{Gather, Rank, Summation};
use crate::checkpoint::{Format, Trellis, Weights};
use crate::program::{BufferId, MatrixId, MatrixSpec, Op, Program, Slicing, intern};

/// Every backend takes a matrix's outputs, and the columns of an activation, in multiples of this.
const COLUMNS: usize = 32;
/// Every format's inputs can be cut at multiples of this.
const INPUTS: usize = 128;

/// The op that makes a closing matmul's input.
struct Mixer {
    at: usize,
    out: BufferId,
    /// Set if it works on heads, which ranks have in units of so many columns. Otherwise any can be a rank's.
    head_unit: Option<usize>,
    /// Of the largest rotation between the two.
    block: usize,
}

impl Program {
    pub(super) fn add_exchanges(&mut self, summations: &[Summation], weights: &dyn Weights) -> Result<()> {
        let (context, body) = (std::mem::take(&mut self.context), std::mem::take(&mut self.body));
        self.context = self.with_exchanges(context, summations, weights)?;
        self.body = self.with_exchanges(body, summations, weights)?;
        Ok(())
    }

    fn with_exchanges(&mut self, whole: Vec<Op>, summations: &[Summation], weights: &dyn Weights) -> Result<Vec<Op>> {
        let mut ops = Vec::with_capacity(2 * whole.len());
        for op in whole {
            ops.push(op);
            let last = ops.len() - 1;
            match ops[last] {
                Op::Embed { stream, .. } => {
                    self.gather_columns(&mut ops, last, stream, INPUTS);
                }
                Op::Matmul { matrix, .. } => self.share_matmul(&mut ops, &summations[matrix.0], weights, matrix)?,
                _ => {}
            }
        }
        Ok(ops)
    }

    /// The matmul is the last of the `ops`.
    fn share_matmul(
        &mut self,
        ops: &mut Vec<Op>,
        summation: &Summation,
        weights: &dyn Weights,
        whole: MatrixId,
    ) -> Result<()> {
        let Some(&Op::Matmul { input, out, .. }) = ops.last() else { unreachable!("the caller has matched it") };
        let (mut spec, slices) = (self.matrices[whole.0].clone(), summation.cuts.len() - 1);
        let mixer = self.mixer_of(ops, input);
        let own_inputs = mixer.as_ref().and_then(|mixer| self.own_slices(mixer, summation));
        spec.slicing = Some(match &own_inputs {
            Some(_) => Slicing { slices: slices / self.rank.count, are_shared: true },
            None => Slicing { slices, are_shared: false },
        });
        if let Some(inputs) = own_inputs.clone() {
            spec = spec.portion(std::iter::once(0..spec.shape().outputs), inputs);
        }
        let is_trellis = spec.loan.is_none() && matches!(spec.format(weights)?, Format::Trellis(_));
        ops.pop();
        ops.push(Op::Matmul { input, matrix: self.declare(spec), out });

        match mixer {
            _ if own_inputs.is_some() => ops.push(Op::Gather(Gather::Slices(out))),
            Some(Mixer { at, out: mixed, head_unit, .. }) => {
                self.gather_columns(ops, at, mixed, head_unit.unwrap_or(COLUMNS));
                self.gather_columns(ops, ops.len() - 1, out, if is_trellis { Trellis::BLOCK } else { COLUMNS });
            }
            // This unit suits every format, which a drafter that borrows the head does not know.
            None if out == self.logits => self.own_logits = self.gather_columns(ops, ops.len() - 1, out, INPUTS),
            None => {}
        }
        Ok(())
    }

    /// This rank's inputs, if every rank's part of what the `mixer` makes can be whole slices.
    fn own_slices(&self, mixer: &Mixer, Summation { cuts, most_apart }: &Summation) -> Option<Range<usize>> {
        let (Rank { index, count }, slices) = (self.rank, cuts.len() - 1);
        let each = Some(slices / count).filter(|each| each * count == slices && each <= most_apart)?;
        let width = self.buffers[mixer.out.0].width;
        let fits = |index: usize| {
            let (cut, first) = (cuts[index * each], |unit| Rank { index, count }.part(width / unit).start * unit);
            cut.is_multiple_of(mixer.block) && mixer.head_unit.is_none_or(|unit| cut == first(unit))
        };
        (0..count).all(fits).then(|| cuts[index * each]..cuts[(index + 1) * each])
    }

    /// Has the op `at` write a new buffer, from which each rank's `unit`s of columns are gathered into `to`, and
    /// returns that buffer. With too few units to go round, every rank computes them all.
    fn gather_columns(&mut self, ops: &mut Vec<Op>, at: usize, to: BufferId, unit: usize) -> Option<BufferId> {
        let (count, width, from) = (self.rank.count, self.buffers[to.0].width, BufferId(self.buffers.len()));
        let units = Some(width.div_ceil(unit)).filter(|&units| units >= count)?;
        let bounds = (0..=count).map(|index| (Rank { index, count }.part(units).start * unit).min(width)).collect();
        self.buffers.push(self.buffers[to.0]);
        ops[at].buffers_mut().into_iter().filter(|id| **id == to).for_each(|id| *id = from);
        ops.insert(at + 1, Op::Gather(Gather::Columns { from, to, bounds }));
        Some(from)
    }

    pub(super) fn declare(&mut self, spec: MatrixSpec) -> MatrixId {
        MatrixId(intern(&mut self.matrices, spec))
    }

    /// None unless a matmul of this `input` is a closing one.
    fn mixer_of(&self, ops: &[Op], mut input: BufferId) -> Option<Mixer> {
        let (mut block, mut recurrent_keys) = (1, ops.iter().rev().filter_map(|op| self.key_heads_of_recurrence(op)));
        for (at, op) in ops.iter().enumerate().rev() {
            let key_heads = match *op {
                Op::Rotate(op) if op.out == input => {
                    (input, block) = (op.input, block.max(op.block));
                    continue;
                }
                Op::Glu { out, .. } | Op::SquaredRelu { out, .. } if out == input => None,
                Op::Attend { state, out, .. } if out == input => Some(self.states[state.0].heads),
                Op::Sparse(op) if op.out == input => Some(op.heads(self).0),
                Op::Grouped { groups, out, .. } if out == input => Some(groups),
                Op::GatedNorm { out, .. } | Op::GroupNorm { out, .. } if out == input => recurrent_keys.next(),
                _ => continue,
            };
            let head_unit = key_heads.map(|heads| self.rank.head_unit(self.buffers[input.0].width, heads));
            return Some(Mixer { at, out: input, head_unit, block });
        }
        None
    }

    fn key_heads_of_recurrence(&self, op: &Op) -> Option<usize> {
        if let Op::Recur { state, .. } = op { Some(self.recurrents[state.0].shape().key_heads) } else { None }
    }
}

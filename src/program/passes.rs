//! The rewrites between a family's program and the one that a backend runs. None changes what a row computes.

use anyhow::Result;

use super::{Buffer, BufferId, MatrixId, MatrixSpec, Op, Program, Role};
use crate::checkpoint::Weights;

impl Program {
    pub fn compile(self, weights: &dyn Weights) -> Result<Self> {
        Ok(self.joined(weights)?.finished())
    }

    /// The passes that depend on the weights.
    pub(super) fn joined(mut self, weights: &dyn Weights) -> Result<Self> {
        self.weight_bytes(weights)?;
        self.table_bytes(weights)?;
        (self.layer_outputs, self.last_state) = (Vec::new(), None);
        self.offset_gains(weights)?;
        self.share_rotations(weights)?;
        self = self.with_bases(weights)?;
        let (context, body) = (std::mem::take(&mut self.context), std::mem::take(&mut self.body));
        (self.context, self.body) = (self.join_projections(context, weights)?, self.join_projections(body, weights)?);
        self.mark_f16_inputs(weights)?;
        Ok(self)
    }

    pub(super) fn finished(mut self) -> Self {
        self.drop_unused_matrices();
        self.split_head();
        self.share_buffers();
        self
    }

    /// Makes neighbouring matmuls with one input and one format into one matmul.
    fn join_projections(&mut self, mut ops: Vec<Op>, weights: &dyn Weights) -> Result<Vec<Op>> {
        let mut at = 0;
        while at + 1 < ops.len() {
            if let [Op::Matmul { input, matrix, out }, Op::Matmul { input: same, matrix: next, out: absorbed }] =
                ops[at..at + 2]
                && input == same
                && [matrix, next].iter().all(|id| self.matrices[id.0].loan.is_none())
                && self.matrices[matrix.0].format(weights)? == self.matrices[next.0].format(weights)?
            {
                let parts = [matrix, next].iter().flat_map(|id| self.matrices[id.0].parts.clone()).collect();
                self.matrices.push(MatrixSpec::new(parts));
                ops[at] = Op::Matmul { input, matrix: MatrixId(self.matrices.len() - 1), out };
                ops.remove(at + 1);
                for view in ops.iter_mut().flat_map(Op::views_mut).filter(|view| view.buffer == absorbed) {
                    view.buffer = out;
                    view.offset += self.buffers[out.0].width;
                }
                self.buffers[out.0].width += self.buffers[absorbed.0].width;
            } else {
                at += 1;
            }
        }
        Ok(ops)
    }

    /// Leaves the matrices in the order of their first use.
    pub(super) fn drop_unused_matrices(&mut self) {
        let declared = std::mem::take(&mut self.matrices);
        let mut renamed: Vec<Option<MatrixId>> = vec![None; declared.len()];
        for id in self.context.iter_mut().chain(&mut self.body).flat_map(Op::matrices_mut) {
            *id = *renamed[id.0].get_or_insert_with(|| {
                self.matrices.push(declared[id.0].clone());
                MatrixId(self.matrices.len() - 1)
            });
        }
    }

    /// A prompt row only has to leave its state, so everything after the last stateful op moves to the head.
    fn split_head(&mut self) {
        let last_stateful = self.body.iter().rposition(Op::needs_every_row);
        let mut cut = last_stateful.map_or(1, |at| at + 1);
        // A projection cannot be carried, so the ops that still read one stay in the body.
        let is_cut_across = |cut: usize| {
            let earlier = Vec::from_iter(self.body[..cut].iter().flat_map(Op::buffers));
            let mut later = self.body[cut..].iter().flat_map(Op::buffers);
            later.any(|id| self.buffers[id.0].role == Role::Projection && earlier.contains(&id))
        };
        while is_cut_across(cut) {
            cut += 1;
        }
        self.head = self.body.split_off(cut);
        let in_body: Vec<BufferId> = self.body.iter().flat_map(Op::buffers).collect();
        for buffer in self.head.iter_mut().flat_map(Op::buffers_mut).filter(|buffer| in_body.contains(buffer)) {
            *buffer = match self.carried.iter().find(|(from, _)| from == buffer) {
                Some(&(_, copy)) => copy,
                None => {
                    let copy = BufferId(self.buffers.len());
                    self.buffers.push(self.buffers[buffer.0]);
                    self.carried.push((*buffer, copy));
                    copy
                }
            };
        }
    }

    /// Gives one buffer to values of the same width and role whose lives do not overlap. The logits and the
    /// readout keep their own.
    fn share_buffers(&mut self) {
        let mut steps: Vec<Vec<&mut BufferId>> =
            self.context.iter_mut().chain(&mut self.body).map(Op::buffers_mut).collect();
        steps.push(self.carried.iter_mut().flat_map(|(from, to)| [from, to]).collect());
        steps.extend(self.head.iter_mut().map(Op::buffers_mut));

        let mut last_use = vec![0; self.buffers.len()];
        for (step, buffers) in steps.iter().enumerate() {
            buffers.iter().for_each(|buffer| last_use[buffer.0] = step);
        }
        let mut shared: Vec<(Buffer, usize)> = Vec::new();
        let mut renamed: Vec<Option<BufferId>> = vec![None; self.buffers.len()];
        for kept in std::iter::once(&mut self.logits).chain(&mut self.readout).chain(&mut self.own_logits) {
            *kept = *renamed[kept.0].get_or_insert_with(|| {
                shared.push((self.buffers[kept.0], usize::MAX));
                BufferId(shared.len() - 1)
            });
        }
        for (step, buffers) in steps.into_iter().enumerate() {
            for id in buffers {
                *id = *renamed[id.0].get_or_insert_with(|| {
                    let wanted = self.buffers[id.0];
                    let free = shared.iter().position(|&(buffer, busy_until)| buffer == wanted && busy_until < step);
                    let index = free.unwrap_or_else(|| {
                        shared.push((wanted, 0));
                        shared.len() - 1
                    });
                    shared[index].1 = last_use[id.0];
                    BufferId(index)
                });
            }
        }
        self.buffers = shared.into_iter().map(|(buffer, _)| buffer).collect();
    }
}

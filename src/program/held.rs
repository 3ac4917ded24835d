//! `--ssd-experts`: how many of each layer's routed experts a device holds at once.

use std::ops::Range;

use anyhow::Result;

use super::{Experts, MatrixSpec, Op, Program};
use crate::checkpoint::{Matrix, Shape, Weights};

/// The part of a matrix of experts that is on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Held {
    /// At least one, and fewer than the `count`.
    pub experts: usize,
    pub count: usize,
    /// The projections that the matrix has for each expert.
    pub stacked: usize,
}

impl Held {
    /// The most experts that are on their way to the device at once, in one matrix.
    pub const IN_TRANSIT: usize = 8;

    pub fn shape(self, whole: Shape) -> Shape {
        Shape { outputs: whole.outputs / self.count * self.experts, ..whole }
    }
}

impl Program {
    /// For each matrix, unless all of it is there. Every layer holds the same share.
    pub fn held(&self, weights: &dyn Weights) -> Result<Vec<Option<Held>>> {
        let mut held = vec![None; self.matrices.len()];
        let Some(pool) = weights.on_disk().and_then(|disk| disk.expert_pool) else { return Ok(held) };
        let all = self.expert_bytes(weights)?.end as u128;
        for op in self.mixtures() {
            let (count, experts) = (op.own, ((pool as u128 * op.own as u128 / all) as usize).max(1));
            for (matrix, stacked) in [(op.first, op.projections()), (op.down, 1)] {
                held[matrix.0] = (experts < count).then_some(Held { experts, count, stacked });
            }
        }
        Ok(held)
    }

    /// From the size of one routed expert of each layer, which is the smallest pool, to that of all.
    pub fn expert_bytes(&self, weights: &dyn Weights) -> Result<Range<usize>> {
        self.mixtures().try_fold(0..0, |sum, op| {
            let layer = self.matrices[op.first.0].bytes(weights)? + self.matrices[op.down.0].bytes(weights)?;
            Ok(sum.start + layer / op.own..sum.end + layer)
        })
    }

    fn mixtures(&self) -> impl Iterator<Item = &Experts> {
        self.ops().filter_map(|op| if let Op::Experts(op) = op { Some(op) } else { None })
    }
}

/// These take the outputs of one projection of one expert, which are neighbours in one of the checkpoint's matrices.
impl MatrixSpec {
    pub fn read_piece<'a>(&self, weights: &'a dyn Weights, outputs: Range<usize>) -> Result<Matrix<'a>> {
        let (module, shape, stored) = self.locate(outputs);
        weights.rows(&module, shape, stored)
    }

    pub fn prefetch_piece(&self, weights: &dyn Weights, outputs: Range<usize>) {
        let (module, shape, stored) = self.locate(outputs);
        weights.prefetch(&module, shape, stored);
    }

    fn locate(&self, outputs: Range<usize>) -> (String, Shape, Range<usize>) {
        let mut first = outputs.start;
        let part = self.parts.iter().find(|part| first.checked_sub(part.shape.outputs).map(|it| first = it).is_none());
        let (whole, offset) = part.expect("the outputs are the matrix's").whole();
        let first = whole.stored_at(offset + first);
        (whole.module, whole.shape, first..first + outputs.len())
    }
}

//! Weights that are stored in a rotated basis, and the op that takes their inputs there, or an embedding back.

use anyhow::Result;

use super::{BufferId, Loan, Op, Program, Source, VectorId, VectorSpec};
use crate::checkpoint::{Float, Format, Weights};

/// Multiplies by the signs, and then each run of `block` values by the orthonormal Walsh-Hadamard matrix in
/// Sylvester's order. It goes from an activation to another, which may be wider, as if the input ended in zeros. The
/// `inverse` does the two the other way round, from a stream to another or on a projection in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rotation {
    pub input: BufferId,
    /// They may be scales too.
    pub signs: VectorId,
    pub block: usize,
    pub inverse: bool,
    /// Whether all that reads it has [`f16_inputs`](super::MatrixSpec::f16_inputs).
    pub to_f16: bool,
    pub out: BufferId,
}

impl Rotation {
    pub const BLOCKS: [usize; 2] = [512, 1024];

    pub fn scale(block: usize) -> f32 {
        1.0 / (block as f32).sqrt()
    }
}

impl Program {
    /// Rotates an input once for all the matmuls whose signs are the same, which lets them be joined.
    pub(super) fn share_rotations(&mut self, weights: &dyn Weights) -> Result<()> {
        let (mut at, mut made): (usize, Vec<(Rotation, Vec<f32>)>) = (0, Vec::new());
        while let Some(op) = self.body.get(at) {
            at += 1;
            let &Op::Rotate(own) = op else { continue };
            if self.vectors[own.signs.0].lender().is_some() {
                continue;
            }
            let signs = self.vectors[own.signs.0].read(weights)?;
            made.retain(|(earlier, _)| earlier.input == own.input);
            match made.iter().find(|(earlier, its)| earlier.block == own.block && *its == signs) {
                None => made.push((own, signs)),
                Some((earlier, _)) => {
                    at -= 1;
                    self.body.remove(at);
                    self.rename(at, own.out, earlier.out);
                }
            }
        }
        Ok(())
    }

    /// Marks the rotations that only narrow codes with f16 scales multiply, and those matrices.
    pub(super) fn mark_f16_inputs(&mut self, weights: &dyn Weights) -> Result<()> {
        for at in 0..self.body.len() {
            let Op::Rotate(Rotation { out: rotated, inverse: false, .. }) = self.body[at] else { continue };
            let (mut matrices, mut all_take_f16) = (Vec::new(), true);
            for reader in self.body[at + 1..].iter().filter(|op| op.buffers().contains(&rotated)) {
                match *reader {
                    Op::Matmul { matrix, .. } if self.matrices[matrix.0].loan.is_none() => {
                        let format = self.matrices[matrix.0].format(weights)?;
                        all_take_f16 &= matches!(format, Format::Affine { bits: ..4, scales: Float::F16, .. });
                        matrices.push(matrix);
                    }
                    _ => all_take_f16 = false,
                }
            }
            matrices.into_iter().for_each(|matrix| self.matrices[matrix.0].f16_inputs = all_take_f16);
            if let Op::Rotate(rotation) = &mut self.body[at] {
                rotation.to_f16 = all_take_f16;
            }
        }
        Ok(())
    }

    /// The rotations just before a matrix which a drafter borrows, the nearest first, and any just after it.
    fn rotations_of(&self, loan: Loan) -> (Vec<Rotation>, Option<Rotation>) {
        let (ops, at) = (Vec::from_iter(self.ops()), self.use_of(loan).0);
        let rotation = |op: &Op, inverse| {
            if let Op::Rotate(it) = *op { Some(it) } else { None }.filter(|it| it.inverse == inverse)
        };
        let before = ops[..at].iter().rev().map_while(|op| rotation(op, false));
        (before.collect(), ops.get(at + 1).and_then(|op| rotation(op, true)))
    }

    /// Gives an uncompiled drafter the rotations that go with what it borrows from `target`.
    pub(super) fn with_rotations_of(mut self, target: &Self) -> Self {
        for at in (0..self.body.len()).rev() {
            let (Op::Embed { table: matrix, stream: out } | Op::Matmul { matrix, out, .. }) = self.body[at] else {
                continue;
            };
            let Some(loan) = self.matrices[matrix.0].loan else { continue };
            let (before, after) = target.rotations_of(loan);
            if let Some(its) = after {
                let signs = self.borrow_signs(target, its);
                let input = if its.input == its.out { out } else { self.buffer_like(target, its.input) };
                self.body[at].buffers_mut().into_iter().filter(|id| **id == out).for_each(|id| *id = input);
                self.body.insert(at + 1, Op::Rotate(Rotation { input, signs, out, ..its }));
            }
            for its in before {
                let (signs, out) = (self.borrow_signs(target, its), self.buffer_like(target, its.out));
                // This is the matmul, and then each rotation in turn. The input is the first buffer of either.
                let input = std::mem::replace(self.body[at].buffers_mut()[0], out);
                self.body.insert(at, Op::Rotate(Rotation { input, signs, out, ..its }));
            }
        }
        self
    }

    fn borrow_signs(&mut self, target: &Self, Rotation { signs, .. }: Rotation) -> VectorId {
        self.vectors.push(VectorSpec { len: target.vectors[signs.0].len, source: Source::Lender(signs) });
        VectorId(self.vectors.len() - 1)
    }

    fn buffer_like(&mut self, target: &Self, its: BufferId) -> BufferId {
        self.buffers.push(target.buffers[its.0]);
        BufferId(self.buffers.len() - 1)
    }

    /// In the body's ops from `first` on.
    fn rename(&mut self, first: usize, from: BufferId, to: BufferId) {
        self.body[first..].iter_mut().flat_map(Op::buffers_mut).filter(|id| **id == from).for_each(|id| *id = to);
    }
}

//! The pass that gives a trellis its two transforms: its inputs are taken into its rotated basis, and its outputs out.

use anyhow::{Result, bail, ensure};

use super::{
    Buffer, BufferId, Experts, MatrixId, MatrixSpec, Op, Part, Program, Role, Rotation, Source, VectorId, VectorSpec,
    intern,
};
use crate::checkpoint::{Format, Shape, Trellis, Weights};

const BLOCK: usize = Trellis::BLOCK;

/// The signed scales of a matrix's two [`Rotation`]s, for each of its parts in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Basis {
    pub inputs: VectorId,
    pub outputs: VectorId,
}

/// Every projection of every expert has its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertBases {
    pub first: Basis,
    pub down: Basis,
}

impl Program {
    /// For an uncompiled program. It pads those matrices and their projections, whose views stay as they are.
    pub fn with_bases(mut self, weights: &dyn Weights) -> Result<Self> {
        let (context, body) = (std::mem::take(&mut self.context), std::mem::take(&mut self.body));
        (self.context, self.body) = (self.add_bases(context, weights)?, self.add_bases(body, weights)?);
        self.drop_unused_matrices();
        Ok(self)
    }

    fn add_bases(&mut self, ops: Vec<Op>, weights: &dyn Weights) -> Result<Vec<Op>> {
        let mut changed = Vec::with_capacity(ops.len());
        for op in ops {
            let matrices = op.clone().matrices_mut().into_iter().map(|id| &self.matrices[id.0]).collect::<Vec<_>>();
            let own = matrices.iter().filter(|matrix| matrix.loan.is_none());
            let formats = own.map(|matrix| matrix.format(weights)).collect::<Result<Vec<_>>>()?;
            let trellises = formats.iter().filter(|format| matches!(format, Format::Trellis(_))).count();
            if trellises == 0 {
                changed.push(op);
                continue;
            }
            let module = matrices[0].parts[0].module.clone();
            match op {
                Op::Matmul { input, matrix, out } => changed.extend(self.rotated_matmul(input, matrix, out)?),
                Op::Experts(op) => {
                    ensure!(trellises == formats.len(), "only some projections of the experts at {module} are EXL3");
                    ensure!(op.width.is_multiple_of(BLOCK), "EXL3 experts need a hidden size that {BLOCK} divides");
                    changed.push(Op::Experts(self.rotated_experts(op)?));
                }
                Op::Grouped { .. } => bail!("{module} is read in groups, which EXL3 cannot be"),
                _ => bail!("{module} is a table, and cannot be read from EXL3 tiles"),
            }
        }
        Ok(changed)
    }

    fn rotated_matmul(&mut self, input: BufferId, matrix: MatrixId, out: BufferId) -> Result<[Op; 3]> {
        let parts = self.matrices[matrix.0].parts.clone();
        let Part { module, shape: Shape { outputs, .. }, .. } = &parts[0];
        ensure!(parts.len() == 1, "{module} is read together with its neighbours, which EXL3 cannot be");
        ensure!(
            outputs.is_multiple_of(BLOCK) || out != self.logits && Some(out) != self.readout,
            "{module} has {outputs} outputs, and a head in EXL3 needs a multiple of {BLOCK}"
        );
        let (matrix, basis) = self.padded(parts)?;
        let (shape, rotated) = (self.matrices[matrix.0].shape(), BufferId(self.buffers.len()));
        self.buffers.push(Buffer { width: shape.inputs, role: Role::Activation });
        self.buffers[out.0].width = shape.outputs;
        let to_f16 = false;
        Ok([
            Op::Rotate(Rotation { input, signs: basis.inputs, block: BLOCK, inverse: false, to_f16, out: rotated }),
            Op::Matmul { input: rotated, matrix, out },
            Op::Rotate(Rotation { input: out, signs: basis.outputs, block: BLOCK, inverse: true, to_f16, out }),
        ])
    }

    fn rotated_experts(&mut self, op: Experts) -> Result<Experts> {
        let (first, first_basis) = self.padded(unstacked(&self.matrices[op.first.0], op.projections() * op.count()))?;
        let (down, down_basis) = self.padded(unstacked(&self.matrices[op.down.0], op.count()))?;
        Ok(Experts { first, down, bases: Some(ExpertBases { first: first_basis, down: down_basis }), ..op })
    }

    /// Declares these parts as they are stored, with their scales. A matrix that is used twice is declared once.
    fn padded(&mut self, parts: Vec<Part>) -> Result<(MatrixId, Basis)> {
        for Part { module, interleaved, .. } in &parts {
            ensure!(
                interleaved.is_none_or(|run| run.is_multiple_of(BLOCK)),
                "{module} holds two projections by turns, and in EXL3 their heads must be a multiple of {BLOCK} wide"
            );
        }
        let stored = parts.iter().map(|part| Part { shape: Trellis::padded(part.shape), ..part.clone() });
        let spec = MatrixSpec::new(stored.collect());
        let shape = spec.shape();
        let inputs = VectorSpec { len: parts.len() * shape.inputs, source: Source::InputScales(parts.clone()) };
        let outputs = VectorSpec { len: shape.outputs, source: Source::OutputScales(parts) };
        let [inputs, outputs] = [inputs, outputs].map(|spec| VectorId(intern(&mut self.vectors, spec)));
        Ok((MatrixId(intern(&mut self.matrices, spec)), Basis { inputs, outputs }))
    }
}

/// A part for each of `count` projections. Only random weights have stacks in this format, under any name.
fn unstacked(matrix: &MatrixSpec, count: usize) -> Vec<Part> {
    let each = count / matrix.parts.len();
    let split = |Part { module, shape, .. }: &Part, index: usize| {
        let module = if each == 1 { module.clone() } else { format!("{module}.{index}") };
        Part::new(module, Shape { outputs: shape.outputs / each, ..*shape })
    };
    matrix.parts.iter().flat_map(|part| (0..each).map(move |index| split(part, index))).collect()
}

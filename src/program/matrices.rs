//! The matrices of a program, and how each is read from a checkpoint's.

use std::ops::Range;

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::Loan;
use crate::checkpoint::{Float, Format, Matrix, Shape, Weights};

/// One or more of a checkpoint's matrices with the same inputs and format, stacked by output.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MatrixSpec {
    pub parts: Vec<Part>,
    /// Set if it is the target's, in which case the drafter's checkpoint lacks it.
    pub loan: Option<Loan>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub module: String,
    pub shape: Shape,
    /// If the checkpoint's outputs alternate between two projections in runs of this length, they are read as all of
    /// the first and then all of the second.
    pub interleaved: Option<usize>,
    pub cut: Option<Cut>,
}

/// The same few outputs of each head of a stored matrix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cut {
    pub stored: Shape,
    pub heads: usize,
    pub outputs: Range<usize>,
    /// Whether each head's are transposed. Codes are grouped along the inputs, so packed weights are then widened.
    pub transposed: bool,
}

impl Cut {
    pub fn shape(&self) -> Shape {
        let (own, inputs) = (self.outputs.len(), self.stored.inputs);
        let [outputs, inputs] = if self.transposed { [inputs, own] } else { [own, inputs] };
        Shape { outputs: self.heads * outputs, inputs }
    }

    fn format(&self, stored: Format) -> Format {
        if self.transposed && !matches!(stored, Format::Dense(_)) { Format::Dense(Float::F32) } else { stored }
    }

    fn apply(&self, stored: &Matrix) -> Matrix<'static> {
        let (shape, format) = (self.shape(), self.format(stored.format));
        let source = |head: usize, output: usize| head * self.stored.outputs / self.heads + self.outputs.start + output;
        let (Format::Dense(float), true) = (format, self.transposed) else {
            return stored.select(shape.outputs, |at| source(at / self.outputs.len(), at % self.outputs.len()));
        };
        let mut data = vec![0; format.bytes(shape)];
        data.par_chunks_mut(shape.inputs * float.bytes()).enumerate().for_each(|(at, row)| {
            let (head, input) = (at / self.stored.inputs, at % self.stored.inputs);
            (0..shape.inputs).for_each(|output| float.write(row, output, stored.get(source(head, output), input)));
        });
        Matrix::new(shape, format, data)
    }
}

impl Part {
    pub fn new(module: impl Into<String>, shape: Shape) -> Self {
        Self { module: module.into(), shape, interleaved: None, cut: None }
    }

    pub fn format(&self, weights: &dyn Weights) -> Result<Format> {
        let Some(cut) = &self.cut else { return weights.format(&self.module, self.shape) };
        let stored = weights.format(&self.module, cut.stored)?;
        ensure!(!matches!(stored, Format::Trellis(_)), "{} is read head by head, which EXL3 cannot be", self.module);
        Ok(cut.format(stored))
    }

    pub fn read<'a>(&self, weights: &'a dyn Weights) -> Result<Matrix<'a>> {
        if let Some(cut) = &self.cut {
            return Ok(cut.apply(&weights.matrix(&self.module, cut.stored)?));
        }
        let matrix = weights.matrix(&self.module, self.shape)?;
        let reordered = |_| matrix.select(matrix.shape.outputs, |output| self.stored_at(output));
        Ok(self.interleaved.map(reordered).unwrap_or(matrix))
    }

    /// Which of the checkpoint's outputs is read as this one.
    pub(super) fn stored_at(&self, output: usize) -> usize {
        let half = self.shape.outputs / 2;
        self.interleaved.map_or(output, |run| (2 * (output % half / run) + output / half) * run + output % run)
    }
}

impl MatrixSpec {
    pub fn shape(&self) -> Shape {
        Shape { outputs: self.parts.iter().map(|part| part.shape.outputs).sum(), inputs: self.parts[0].shape.inputs }
    }

    pub fn format(&self, weights: &dyn Weights) -> Result<Format> {
        let (first, format) = (&self.parts[0].module, self.parts[0].format(weights)?);
        for part in &self.parts[1..] {
            let other = part.format(weights)?;
            ensure!(other == format, "{} is {other} and {first} is {format}, but they must be alike", part.module);
        }
        Ok(format)
    }

    pub fn bytes(&self, weights: &dyn Weights) -> Result<usize> {
        Ok(self.format(weights)?.bytes(self.shape()))
    }
}

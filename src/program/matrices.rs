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
    /// Set for a matmul's in a rank's share, whose own shape no longer tells how the whole matrix is summed.
    pub slicing: Option<Slicing>,
    /// Whether its inputs come from a rotation and its scales are f16, so that a device may multiply in f16. In bf16
    /// the inputs would be rounded a second time, and ternary weights would not be exact.
    pub f16_inputs: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slicing {
    /// Of the K that this rank has.
    pub slices: usize,
    /// Whether each other rank has as many more, so that the matmul must leave them apart.
    pub are_shared: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub module: String,
    pub shape: Shape,
    /// If the checkpoint's outputs alternate between two projections in runs of this length, they are read as all of
    /// the first and then all of the second.
    pub interleaved: Option<usize>,
    pub cut: Option<Cut>,
    /// Set if `shape` is only a rank's part of what the rest describes.
    pub portion: Option<Portion>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Portion {
    pub whole: Shape,
    pub first_output: usize,
    pub first_input: usize,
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
        Self { module: module.into(), shape, interleaved: None, cut: None, portion: None }
    }

    /// What it is a portion of, and its first output there.
    pub(super) fn whole(&self) -> (Self, usize) {
        let (shape, first) = self.portion.map_or((self.shape, 0), |it| (it.whole, it.first_output));
        (Self { shape, portion: None, ..self.clone() }, first)
    }

    pub fn format(&self, weights: &dyn Weights) -> Result<Format> {
        let Some(cut) = &self.cut else {
            return weights.format(&self.module, self.portion.map_or(self.shape, |it| it.whole));
        };
        let stored = weights.format(&self.module, cut.stored)?;
        ensure!(!matches!(stored, Format::Trellis(_)), "{} is read head by head, which EXL3 cannot be", self.module);
        Ok(cut.format(stored))
    }

    pub fn read<'a>(&self, weights: &'a dyn Weights) -> Result<Matrix<'a>> {
        if let Some(Portion { first_input, .. }) = self.portion {
            return Ok(self.read_own_outputs(weights)?.columns(first_input..first_input + self.shape.inputs));
        }
        if let Some(cut) = &self.cut {
            return Ok(cut.apply(&weights.matrix(&self.module, cut.stored)?));
        }
        let matrix = weights.matrix(&self.module, self.shape)?;
        let reordered = |_| matrix.select(matrix.shape.outputs, |output| self.stored_at(output));
        Ok(self.interleaved.map(reordered).unwrap_or(matrix))
    }

    /// Where a checkpoint's rows are its outputs in order, no others are read.
    fn read_own_outputs<'a>(&self, weights: &'a dyn Weights) -> Result<Matrix<'a>> {
        let ((whole, first), count) = (self.whole(), self.shape.outputs);
        if count == whole.shape.outputs {
            return whole.read(weights);
        }
        if whole.cut.is_some() || matches!(whole.format(weights)?, Format::Trellis(_)) {
            return Ok(whole.read(weights)?.select(count, |output| first + output));
        }
        let stored = (first..first + count).map(|output| whole.stored_at(output));
        let span = stored.clone().min().unwrap_or(0)..stored.max().map_or(0, |last| last + 1);
        let rows = weights.rows(&self.module, whole.shape, span.clone())?;
        let reordered = |_| rows.select(count, |output| whole.stored_at(first + output) - span.start);
        Ok(self.interleaved.map(reordered).unwrap_or(rows))
    }

    /// Which of the checkpoint's outputs is read as this one.
    pub(super) fn stored_at(&self, output: usize) -> usize {
        let half = self.shape.outputs / 2;
        self.interleaved.map_or(output, |run| (2 * (output % half / run) + output / half) * run + output % run)
    }
}

impl MatrixSpec {
    pub fn new(parts: Vec<Part>) -> Self {
        Self { parts, loan: None, slicing: None, f16_inputs: false }
    }

    /// Some runs of its outputs, over some of its inputs.
    pub(super) fn portion(&self, outputs: impl Iterator<Item = Range<usize>>, inputs: Range<usize>) -> Self {
        let mut parts = Vec::new();
        for run in outputs {
            let mut start = 0;
            for part in &self.parts {
                let [first, end] = [run.start, run.end].map(|at| at.saturating_sub(start).min(part.shape.outputs));
                let shape = Shape { outputs: end - first, inputs: inputs.len() };
                let mut own = part.portion.unwrap_or(Portion { whole: part.shape, first_output: 0, first_input: 0 });
                (own.first_output, own.first_input) = (own.first_output + first, own.first_input + inputs.start);
                let portion = Some(own).filter(|own| own.whole != shape);
                parts.extend((first < end).then(|| Part { shape, portion, ..part.clone() }));
                start += part.shape.outputs;
            }
        }
        Self { parts, ..*self }
    }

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

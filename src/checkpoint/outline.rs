//! A checkpoint as its configs describe it, for sizes before a download and for benchmarks.

use std::ops::Range;

use anyhow::Result;

use super::{Format, Matrix, RandomWeights, Scheme, Shape, Weights};

/// Random weights, each matrix in the format that is declared for it.
pub struct Outline(pub(super) Scheme);

impl Outline {
    fn random(&self, module: &str) -> RandomWeights {
        RandomWeights { format: self.0.likely_format(module) }
    }
}

impl Weights for Outline {
    fn format(&self, module: &str, shape: Shape) -> Result<Format> {
        self.random(module).format(module, shape)
    }

    fn matrix(&self, module: &str, shape: Shape) -> Result<Matrix<'_>> {
        Ok(RandomWeights::matrix_in(self.format(module, shape)?, module, shape))
    }

    fn rows(&self, module: &str, shape: Shape, outputs: Range<usize>) -> Result<Matrix<'_>> {
        Ok(RandomWeights::rows_in(self.format(module, shape)?, module, shape, outputs))
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.random(name).vector(name, len)
    }
}

//! `--ple-on-ssd` and `--ssd-experts`: weights of which some are read only as passes need them.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::{Format, Matrix, Shape, Weights};

/// The same weights as its `source`, which a runner keeps open.
pub struct OnDisk {
    pub source: Arc<dyn Weights>,
    /// Whether n-gram tables stay there.
    pub tables: bool,
    /// Set if routed experts do, to the bytes of them that the device holds at once.
    pub expert_pool: Option<usize>,
}

impl Weights for OnDisk {
    fn format(&self, module: &str, shape: Shape) -> Result<Format> {
        self.source.format(module, shape)
    }

    fn matrix(&self, module: &str, shape: Shape) -> Result<Matrix<'_>> {
        self.source.matrix(module, shape)
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.source.vector(name, len)
    }

    fn prefetch(&self, module: &str, shape: Shape, outputs: Range<usize>) {
        self.source.prefetch(module, shape, outputs);
    }

    fn integers(&self, name: &str, len: usize) -> Result<Option<Vec<u64>>> {
        self.source.integers(name, len)
    }

    fn rows(&self, module: &str, shape: Shape, outputs: Range<usize>) -> Result<Matrix<'_>> {
        self.source.rows(module, shape, outputs)
    }

    fn on_disk(&self) -> Option<&OnDisk> {
        Some(self)
    }
}

//! Dense weights with their outputs and inputs moved about and padded, into shapes that the kernels take.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;

use super::{Float, Format, Matrix, Shape, Weights};

const FLOAT: Float = Float::Bf16;

/// How one matrix is made, and its bias.
#[derive(Clone, Debug)]
pub struct Arrangement {
    /// These are stacked by output. Their weights may have any number of dimensions.
    pub modules: Vec<String>,
    /// Of each.
    pub stored: Shape,
    /// For each, which of the stored ones it is, or None for zeros.
    pub outputs: Vec<Option<usize>>,
    pub inputs: Vec<Option<usize>>,
}

/// Its matrices are in bf16. Any module without an arrangement is as in the source.
pub struct Rearranged {
    pub source: Arc<dyn Weights>,
    pub arrangements: HashMap<String, Arrangement>,
}

impl Rearranged {
    /// One tensor of each module, one after another.
    fn stacked(&self, arrangement: &Arrangement, tensor: &str, len: usize) -> Result<Vec<f32>> {
        let each = arrangement.modules.iter().map(|module| self.source.vector(&format!("{module}.{tensor}"), len));
        Ok(each.collect::<Result<Vec<_>>>()?.concat())
    }
}

impl Weights for Rearranged {
    fn format(&self, module: &str, shape: Shape) -> Result<Format> {
        self.arrangements.get(module).map_or_else(|| self.source.format(module, shape), |_| Ok(Format::Dense(FLOAT)))
    }

    fn matrix(&self, module: &str, shape: Shape) -> Result<Matrix<'_>> {
        let Some(own @ Arrangement { stored, outputs, inputs, .. }) = self.arrangements.get(module) else {
            return self.source.matrix(module, shape);
        };
        let (values, format) = (self.stacked(own, "weight", stored.outputs * stored.inputs)?, Format::Dense(FLOAT));
        let mut data = vec![0; format.bytes(shape)];
        data.par_chunks_mut(shape.inputs * FLOAT.bytes()).zip(outputs).for_each(|(row, output)| {
            for (at, source) in inputs.iter().enumerate().filter_map(|(at, input)| Some((at, output.zip(*input)?))) {
                FLOAT.write(row, at, values[source.0 * stored.inputs + source.1]);
            }
        });
        Ok(Matrix::new(shape, format, data))
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        let Some(own) = name.strip_suffix(".bias").and_then(|module| self.arrangements.get(module)) else {
            return self.source.vector(name, len);
        };
        let values = self.stacked(own, "bias", own.stored.outputs)?;
        Ok(own.outputs.iter().map(|output| output.map_or(0.0, |at| values[at])).collect())
    }
}

//! Repeatable random weights of any shape, for benchmarks and for checking kernels.

use std::ops::Range;

use anyhow::Result;
use rayon::prelude::*;

use super::{Float, Format, InputScale, Matrix, Minifloat, Scaling, Shape, Trellis, Weights};
use crate::sampling::mix;

/// Elements that one task fills.
const BATCH: usize = 1 << 16;

/// Every tensor exists, with values fixed by its name. A matrix keeps the variance of its input; gains are near 1.
pub struct RandomWeights {
    pub format: Format,
}

impl Weights for RandomWeights {
    fn format(&self, module: &str, shape: Shape) -> Result<Format> {
        let is_table = module == "table" || module.contains("embed");
        Ok(match self.format {
            // Its converter leaves these alone too.
            Format::Trellis(_) if is_table || shape.outputs < Trellis::BLOCK => Format::Dense(Float::Bf16),
            Format::Affine { group, scales, .. } if !shape.inputs.is_multiple_of(group) => Format::Dense(scales),
            format => format,
        })
    }

    fn matrix(&self, module: &str, shape: Shape) -> Result<Matrix<'_>> {
        Ok(Self::matrix_in(self.format(module, shape)?, module, shape))
    }

    fn rows(&self, module: &str, shape: Shape, outputs: Range<usize>) -> Result<Matrix<'_>> {
        Ok(Self::rows_in(self.format(module, shape)?, module, shape, outputs))
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        // As in a real pack, signs differ by width alone.
        if name.ends_with(".signs") {
            return Ok((0..len).map(|at| uniform(len as u64, at).signum()).collect());
        }
        let key = key(name);
        // The values of a codebook have a variance near 1, so the scales of its inputs bring weights to their size.
        let scale = |size: f32| (0..len).map(|at| uniform(key, at)).map(move |x| size * (x.signum() + x / 4.0));
        match name.rsplit('.').next() {
            Some("suh") => return Ok(scale(0.7 / (len as f32).sqrt()).collect()),
            Some("svh") => return Ok(scale(1.0).collect()),
            _ => {}
        }
        // Recurrent layers get signed taps, and decay slowly enough for old state to matter.
        let (centre, spread) = match name {
            _ if name.ends_with("conv1d.weight") => (0.0, 1.0),
            _ if name.ends_with("correction_bias") => (0.0, 0.05),
            _ if name.ends_with("A_log") => (-3.0, 2.0),
            _ => (1.0, 0.25),
        };
        Ok((0..len).map(|at| centre + uniform(key, at) * spread).collect())
    }
}

impl RandomWeights {
    /// `format` must suit the shape.
    pub fn matrix_in(format: Format, module: &str, shape: Shape) -> Matrix<'static> {
        Self::rows_in(format, module, shape, 0..shape.outputs)
    }

    /// Some of its outputs, or of a trellis all.
    pub fn rows_in(format: Format, module: &str, shape: Shape, outputs: Range<usize>) -> Matrix<'static> {
        let (key, shape) = (key(module), Shape { outputs: outputs.len(), ..shape });
        let each = |count: usize| outputs.start * count..outputs.end * count;
        let limit = (3.0 / shape.inputs as f32).sqrt();
        let (data, scales, biases) = match format {
            Format::Dense(float) => {
                (floats(float, each(shape.inputs), |at| limit * uniform(key, at)), Vec::new(), Vec::new())
            }
            Format::Affine { bits, group, scales } => {
                // As in real checkpoints, half the scales are negative.
                let edge = |at: usize| limit * (uniform(!key, at) / 2.0 + 0.75f32.copysign(uniform(!key, at)));
                let steps = ((1 << bits) - 1) as f32;
                (
                    bytes(key, each(shape.inputs * bits / 8)),
                    floats(scales, each(shape.inputs / group), |at| -2.0 * edge(at) / steps),
                    floats(scales, each(shape.inputs / group), edge),
                )
            }
            Format::Minifloat(mini) => return minifloats(mini, key, shape, outputs),
            Format::Trellis(_) => {
                let shape = Trellis::padded(shape);
                return Matrix::new(shape, format, bytes(key, 0..format.bytes(shape)));
            }
        };
        Matrix { scales: scales.into(), biases: biases.into(), ..Matrix::new(shape, format, data) }
    }
}

/// Scales are near 1, and the factors bring weights to their size.
fn minifloats(mini: Minifloat, key: u64, shape: Shape, outputs: Range<usize>) -> Matrix<'static> {
    let each = |count: usize| outputs.start * count..outputs.end * count;
    let mut data = bytes(key, each(shape.inputs * mini.bits() / 8));
    if mini.bits() == 8 {
        // These would be NaN.
        data.par_iter_mut().with_min_len(BATCH).for_each(|code| *code -= u8::from(*code & 0x7f == 0x7f));
    }
    let len = mini.scaling().bytes(shape.inputs);
    let among = |least: u8, count: u8| bytes(!key, each(len)).into_iter().map(|byte| least + byte % count).collect();
    let scales: Vec<u8> = match mini.scaling() {
        Scaling::None => Vec::new(),
        Scaling::E4m3 => among(0x30, 16),
        Scaling::E8m0 => among(126, 3),
        Scaling::F32 => floats(Float::F32, each(len / 4), |at| 1.0 + uniform(!key, at) / 2.0),
    };
    let typical_weight = if mini.bits() == 4 { 3.5 } else { 115.0 } * (shape.inputs as f32).sqrt();
    let factor = |output| f64::from((1.0 + uniform(mix(key), output) / 4.0) / typical_weight);
    let (format, factors) = (Format::Minifloat(mini), outputs.map(factor).collect());
    let input_scale = if mini == Minifloat::Fp8 { InputScale::Static(1.0 / 16.0) } else { InputScale::ByRow };
    let input_scale = mini.may_narrow_inputs().then_some(input_scale);
    Matrix { scales: scales.into(), factors, input_scale, ..Matrix::new(shape, format, data) }
}

fn key(name: &str) -> u64 {
    name.bytes().fold(0, |key, byte| mix(key ^ u64::from(byte)))
}

/// A value in [-1, 1).
fn uniform(key: u64, index: usize) -> f32 {
    (mix(key.wrapping_add(index as u64)) >> 40) as f32 / (1 << 23) as f32 - 1.0
}

fn floats(float: Float, range: Range<usize>, value: impl Fn(usize) -> f32 + Sync) -> Vec<u8> {
    let mut data = vec![0; range.len() * float.bytes()];
    data.par_chunks_mut(BATCH * float.bytes()).enumerate().for_each(|(batch, data)| {
        for at in 0..data.len() / float.bytes() {
            float.write(data, at, value(range.start + batch * BATCH + at));
        }
    });
    data
}

fn bytes(key: u64, range: Range<usize>) -> Vec<u8> {
    let (key, mut data) = (key.wrapping_add(range.start as u64 / 8), vec![0; range.start % 8 + range.len()]);
    data.par_chunks_mut(8).with_min_len(BATCH).enumerate().for_each(|(word, data)| {
        data.copy_from_slice(&mix(key.wrapping_add(word as u64)).to_le_bytes()[..data.len()]);
    });
    data.drain(..range.start % 8);
    data
}

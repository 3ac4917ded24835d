//! `--quantize`: packing dense matrices at load, to the same bits as MLX's affine quantiser.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::{Float, Format, Matrix, Shape, Weights};

const GROUP: usize = 64;
/// Adding this to a smaller, positive float rounds it to an integer, ties to even, and leaves that in the low bits.
/// Unlike `round_ties_even`, it vectorises on every x86-64.
const ROUNDER: f32 = (1 << 23) as f32;

/// Packs each matrix when it is asked for, and keeps none. Those that are packed already, or whose inputs are not
/// whole groups, pass through.
pub struct Quantized {
    inner: Arc<dyn Weights>,
    bits: usize,
    finer: Vec<String>,
}

impl Quantized {
    /// `bits` is 4 or 8.
    pub fn new(inner: Arc<dyn Weights>, bits: usize) -> Self {
        assert!(matches!(bits, 4 | 8), "only 4 and 8 bits can be packed");
        Self { inner, bits, finer: Vec::new() }
    }

    /// These modules get 8 bits in any case, as MLX gives routers.
    pub fn sparing(self, finer: Vec<String>) -> Self {
        Self { finer, ..self }
    }
}

impl Weights for Quantized {
    fn format(&self, module: &str, shape: Shape) -> Result<Format> {
        let bits = if self.finer.iter().any(|finer| finer == module) { 8 } else { self.bits };
        Ok(self.inner.format(module, shape)?.quantized(shape, bits))
    }

    fn matrix(&self, module: &str, shape: Shape) -> Result<Matrix<'_>> {
        Ok(packed_as(self.inner.matrix(module, shape)?, self.format(module, shape)?))
    }

    fn rows(&self, module: &str, shape: Shape, outputs: Range<usize>) -> Result<Matrix<'_>> {
        Ok(packed_as(self.inner.rows(module, shape, outputs)?, self.format(module, shape)?))
    }

    fn prefetch(&self, module: &str, shape: Shape, outputs: Range<usize>) {
        self.inner.prefetch(module, shape, outputs);
    }

    fn integers(&self, name: &str, len: usize) -> Result<Option<Vec<u64>>> {
        self.inner.integers(name, len)
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.inner.vector(name, len)
    }
}

impl Format {
    /// What [`Quantized`] makes of a matrix in this format.
    pub fn quantized(self, shape: Shape, bits: usize) -> Self {
        match self {
            Self::Dense(scales) if shape.inputs.is_multiple_of(GROUP) => Self::Affine { bits, group: GROUP, scales },
            format => format,
        }
    }
}

fn packed_as(source: Matrix, format: Format) -> Matrix {
    match (source.format, format) {
        (Format::Dense(float), Format::Affine { bits, .. }) => pack(&source, float, bits),
        _ => source,
    }
}

fn pack(dense: &Matrix, float: Float, bits: usize) -> Matrix<'static> {
    let shape = dense.shape;
    let (code_bytes, scale_bytes) = (shape.inputs * bits / 8, shape.inputs / GROUP * float.bytes());
    let [mut data, mut scales, mut biases] =
        [code_bytes, scale_bytes, scale_bytes].map(|row_bytes| vec![0; shape.outputs * row_bytes]);
    let rows =
        (data.par_chunks_mut(code_bytes), scales.par_chunks_mut(scale_bytes), biases.par_chunks_mut(scale_bytes));
    rows.into_par_iter().enumerate().for_each(|(output, (codes, scales, biases))| {
        let groups = dense.row(output).chunks(GROUP * float.bytes()).zip(codes.chunks_mut(GROUP * bits / 8));
        for (at, (values, codes)) in groups.enumerate() {
            let (scale, bias) = pack_group(&widen(values, float), bits, codes);
            float.write(scales, at, scale);
            float.write(biases, at, bias);
        }
    });
    let format = Format::Affine { bits, group: GROUP, scales: float };
    Matrix { scales: scales.into(), biases: biases.into(), ..Matrix::new(shape, format, data) }
}

fn widen(bytes: &[u8], float: Float) -> [f32; GROUP] {
    let halves = || bytemuck::pod_read_unaligned::<[u16; GROUP]>(bytes);
    match float {
        Float::Bf16 => halves().map(|bits| f32::from_bits(u32::from(bits) << 16)),
        Float::F16 => {
            let mut values = [0.0; GROUP];
            halves().map(f16::from_bits).convert_to_f32_slice(&mut values);
            values
        }
        Float::F32 => bytemuck::pod_read_unaligned(bytes),
    }
}

/// Writes a group's codes, and returns its scale and bias, which are rounded for storage only afterwards.
fn pack_group(values: &[f32; GROUP], bits: usize, packed: &mut [u8]) -> (f32, f32) {
    let steps = ((1 << bits) - 1) as f32;
    let (low, high) = (extreme(values, |a, b| a < b), extreme(values, |a, b| a > b));
    let step = ((high - low) / steps).max(1e-7);
    // Code 0 is the extreme of larger magnitude, and the step is nudged so that zero is on the grid too.
    let (edge, step) = if low.abs() > high.abs() { (low, step) } else { (high, -step) };
    let to_zero = (edge / step).round_ties_even();
    let (scale, bias) = if to_zero == 0.0 { (step, 0.0) } else { (edge / to_zero, edge) };
    let codes = values.map(|value| (((value - bias) / scale).clamp(0.0, steps) + ROUNDER).to_bits() as u8);
    if bits == 8 {
        packed.copy_from_slice(&codes);
    } else {
        packed.iter_mut().zip(codes.as_chunks().0).for_each(|(byte, [even, odd])| *byte = even | odd << 4);
    }
    (scale, bias)
}

/// Folds the group in halves, which vectorises.
fn extreme(values: &[f32; GROUP], beats: impl Fn(f32, f32) -> bool) -> f32 {
    let mut best = *values;
    for half in [32, 16, 8, 4, 2, 1] {
        for at in 0..half {
            best[at] = if beats(best[at + half], best[at]) { best[at + half] } else { best[at] };
        }
    }
    best[0]
}

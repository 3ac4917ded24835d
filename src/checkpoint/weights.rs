//! Weight formats, and the interface through which backends read weights.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use anyhow::Result;
use half::{bf16, f16};

use super::{InputScale, Minifloat, OnDisk, Scaling, Trellis};

/// Named tensors. A matrix is named by its module (`lm_head`), a vector by its tensor (`model.norm.weight`).
///
/// Each method fails, naming the tensor, if it is missing or has another shape.
pub trait Weights: Send + Sync {
    /// The format in which [`Self::matrix`] will come, found without reading it.
    fn format(&self, module: &str, shape: Shape) -> Result<Format>;
    fn matrix(&self, module: &str, shape: Shape) -> Result<Matrix<'_>>;
    /// A tensor of `len` values, flattened.
    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>>;

    /// The same for a tensor of integers, none negative. Weights that are made up have none.
    fn integers(&self, _name: &str, _len: usize) -> Result<Option<Vec<u64>>> {
        Ok(None)
    }

    /// Some outputs of a matrix. A checkpoint reads no others, and leaves none in the process's memory.
    fn rows(&self, module: &str, shape: Shape, outputs: Range<usize>) -> Result<Matrix<'_>> {
        Ok(self.matrix(module, shape)?.select(outputs.len(), |output| outputs.start + output))
    }

    /// A hint that those will soon be read.
    fn prefetch(&self, _module: &str, _shape: Shape, _outputs: Range<usize>) {}

    /// Set if some are to be read as passes need them.
    fn on_disk(&self) -> Option<&OnDisk> {
        None
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub outputs: usize,
    pub inputs: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Float {
    Bf16,
    F16,
    F32,
}

impl Float {
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// Element `index` of a little-endian array, which need not be aligned.
    #[inline]
    pub fn read(self, data: &[u8], index: usize) -> f32 {
        let at = index * self.bytes();
        match self {
            Self::Bf16 => bf16::from_le_bytes([data[at], data[at + 1]]).to_f32(),
            Self::F16 => f16::from_le_bytes([data[at], data[at + 1]]).to_f32(),
            Self::F32 => f32::from_le_bytes([data[at], data[at + 1], data[at + 2], data[at + 3]]),
        }
    }

    /// Rounds `value` into element `index`.
    #[inline]
    pub fn write(self, data: &mut [u8], index: usize, value: f32) {
        let element = &mut data[index * self.bytes()..][..self.bytes()];
        match self {
            Self::Bf16 => element.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
            Self::F16 => element.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
            Self::F32 => element.copy_from_slice(&value.to_le_bytes()),
        }
    }
}

pub const AFFINE_BITS: [usize; 6] = [2, 3, 4, 5, 6, 8];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Dense(Float),
    /// MLX affine: a weight is `scale · code + bias`, with one scale and bias for every `group` inputs. `bits` is one
    /// of [`AFFINE_BITS`], and `group` is 32, 64 or 128 and divides the inputs.
    Affine {
        bits: usize,
        group: usize,
        scales: Float,
    },
    Minifloat(Minifloat),
    /// EXL3. The matrix comes padded, and in rotated bases whose scales are the vectors `suh` and `svh`.
    Trellis(Trellis),
}

impl Format {
    /// The size of a matrix, with its scales and biases, and its factors in f32.
    pub fn bytes(self, shape: Shape) -> usize {
        let count = shape.outputs * shape.inputs;
        match self {
            Self::Dense(float) => count * float.bytes(),
            Self::Affine { bits, group, scales } => count * bits / 8 + count / group * 2 * scales.bytes(),
            Self::Minifloat(mini) => {
                count * mini.bits() / 8 + shape.outputs * (mini.scaling().bytes(shape.inputs) + size_of::<f32>())
            }
            Self::Trellis(trellis) => count * trellis.pair_bits / 16,
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dense(Float::Bf16) => f.write_str("bf16"),
            Self::Dense(Float::F16) => f.write_str("f16"),
            Self::Dense(Float::F32) => f.write_str("f32"),
            Self::Affine { bits, group, .. } => write!(f, "{bits}-bit affine, group {group}"),
            Self::Minifloat(mini) => f.write_str(mini.name()),
            Self::Trellis(trellis) => trellis.fmt(f),
        }
    }
}

/// One matrix as a checkpoint stores it: little-endian, and but for a trellis, one output's row after another.
pub struct Matrix<'a> {
    pub shape: Shape,
    pub format: Format,
    /// Floats, or codes with the first in the lowest bits.
    pub data: Cow<'a, [u8]>,
    /// These are empty in a format that has none.
    pub scales: Cow<'a, [u8]>,
    pub biases: Cow<'a, [u8]>,
    /// One for each output of a minifloat matrix. Some checkpoints store a divisor, which f32 could not stand in for.
    pub factors: Vec<f64>,
    pub input_scale: Option<InputScale>,
}

impl<'a> Matrix<'a> {
    /// With no scales, biases or factors.
    pub fn new(shape: Shape, format: Format, data: impl Into<Cow<'a, [u8]>>) -> Self {
        let (scales, biases, factors) = Default::default();
        Self { shape, format, data: data.into(), scales, biases, factors, input_scale: None }
    }

    /// The bytes of the tile of a trellis that has this weight.
    pub fn tile(&self, trellis: Trellis, output: usize, input: usize) -> &[u8] {
        let index = (input / Trellis::TILE * self.shape.outputs + output) / Trellis::TILE;
        &self.data[index * trellis.tile_bytes()..][..trellis.tile_bytes()]
    }

    /// The bytes of one output's floats or codes.
    pub fn row(&self, output: usize) -> &[u8] {
        let len = self.data.len() / self.shape.outputs;
        &self.data[output * len..][..len]
    }

    /// The bytes of each of a minifloat output's scales in one of its blocks of [`Scaling::BLOCK`] inputs.
    pub fn block_scales(&self, scaling: Scaling, output: usize, block: usize) -> impl Iterator<Item = &[u8]> {
        let len = scaling.bytes(self.shape.inputs);
        let own = &self.scales[output * len..][..len][scaling.bytes(block * Scaling::BLOCK)..];
        own.chunks(scaling.bytes(1).max(1)).take(Scaling::BLOCK / scaling.group())
    }

    /// The matrix of so many `outputs` whose `n`th is this one's `source(n)`. Those of a trellis move in whole tiles.
    pub fn select(&self, outputs: usize, source: impl Fn(usize) -> usize) -> Matrix<'static> {
        let shape = Shape { outputs, ..self.shape };
        if let Format::Trellis(trellis) = self.format {
            let [outputs, inputs] = [outputs, shape.inputs].map(|len| (0..len).step_by(Trellis::TILE));
            let places = inputs.flat_map(|input| outputs.clone().map(move |output| (output, input)));
            let tiles: Vec<&[u8]> = places.map(|(output, input)| self.tile(trellis, source(output), input)).collect();
            return Matrix::new(shape, self.format, tiles.concat());
        }
        let [data, scales, biases] = [&self.data, &self.scales, &self.biases].map(|bytes| {
            let len = bytes.len() / self.shape.outputs;
            let rows: Vec<&[u8]> = (0..outputs).map(|output| &bytes[source(output) * len..][..len]).collect();
            rows.concat().into()
        });
        let factors = (0..outputs).filter_map(|output| self.factors.get(source(output)).copied()).collect();
        Matrix { shape, format: self.format, data, scales, biases, factors, input_scale: self.input_scale }
    }

    /// The matrix of some of its inputs, which start at a multiple of 128 and end at one or at the last.
    pub fn columns(self, inputs: Range<usize>) -> Self {
        let (whole, shape) = (self.shape, Shape { inputs: inputs.len(), ..self.shape });
        if shape == whole {
            return self;
        }
        // A trellis lies by inputs first, as if it were one row.
        let rows = if matches!(self.format, Format::Trellis(_)) { 1 } else { whole.outputs };
        let cut = |bytes: &[u8], place: &dyn Fn(usize) -> usize| -> Cow<'a, [u8]> {
            let own = (0..rows).map(|row| &bytes[row * bytes.len() / rows..][place(inputs.start)..place(inputs.end)]);
            Vec::from_iter(own).concat().into()
        };
        let evenly = |bytes: &[u8]| cut(bytes, &|input| bytes.len() / rows * input / whole.inputs);
        let scales = match self.format {
            Format::Minifloat(mini) => cut(&self.scales, &|input| mini.scaling().bytes(input)),
            _ => evenly(&self.scales),
        };
        Self { shape, data: evenly(&self.data), scales, biases: evenly(&self.biases), ..self }
    }

    pub fn into_owned(self) -> Matrix<'static> {
        let [data, scales, biases] = [self.data, self.scales, self.biases].map(|bytes| bytes.into_owned().into());
        let Self { shape, format, factors, input_scale, .. } = self;
        Matrix { shape, format, data, scales, biases, factors, input_scale }
    }

    /// The first outputs and inputs of a dense matrix.
    pub fn cropped(self, shape: Shape) -> Self {
        if shape == self.shape {
            return self;
        }
        let len = self.format.bytes(Shape { outputs: 1, ..shape });
        let rows: Vec<&[u8]> = (0..shape.outputs).map(|output| &self.row(output)[..len]).collect();
        Self::new(shape, self.format, rows.concat())
    }

    /// The value of one weight.
    pub fn get(&self, output: usize, input: usize) -> f32 {
        match self.format {
            Format::Dense(float) => float.read(self.row(output), input),
            Format::Affine { bits, group, scales } => {
                let code = code(self.row(output), bits, input);
                let at = (output * self.shape.inputs + input) / group;
                scales.read(&self.scales, at).mul_add(f32::from(code), scales.read(&self.biases, at))
            }
            Format::Minifloat(mini) => {
                let (code, scaling) = (code(self.row(output), mini.bits(), input), mini.scaling());
                let scales = &self.scales[output * scaling.bytes(self.shape.inputs)..];
                mini.weight(code, scaling.read(scales, input / scaling.group()), self.factors[output])
            }
            Format::Trellis(trellis) => {
                trellis.weight(self.tile(trellis, output, input), output % Trellis::TILE, input % Trellis::TILE)
            }
        }
    }
}

/// Code `index` of a row, which may straddle two bytes.
#[inline(always)]
pub fn code(row: &[u8], bits: usize, index: usize) -> u8 {
    let (at, shift) = (index * bits / 8, index * bits % 8);
    let pair = u16::from_le_bytes([row[at], if shift + bits > 8 { row[at + 1] } else { 0 }]);
    (pair >> shift) as u8 & (0xff >> (8 - bits))
}

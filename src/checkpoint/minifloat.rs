//! The formats whose codes are floats of 4 or 8 bits, and the values of those codes and of their scales.

use super::{Float, Matrix};

/// A weight is its code's value, times the scale of its group of inputs, times the *factor* of its output. A tensor's
/// one scale is a factor too, so that stacked tensors each keep their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Minifloat {
    Mxfp4,
    Nvfp4,
    /// With a scale for the tensor or for each output.
    Fp8,
    BlockFp8,
    Mxfp8,
}

/// What a group of one output's inputs shares. Kernels know these by their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scaling {
    None,
    /// Never negative.
    E4m3,
    E8m0,
    /// A block's scale, repeated for each of its outputs.
    F32,
}

/// What a row is divided by before it is rounded to E4M3, where a checkpoint declares that for a matrix's inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InputScale {
    Static(f32),
    /// Its largest magnitude over the largest code.
    ByRow,
}

impl InputScale {
    /// For matrices that read one input: none unless all have one, and otherwise one that clips no more than any.
    pub fn joined(parts: &[Matrix]) -> Option<Self> {
        parts.iter().map(|part| part.input_scale).reduce(|first, second| match (first?, second?) {
            (Self::Static(first), Self::Static(second)) => Some(Self::Static(first.max(second))),
            _ => Some(Self::ByRow),
        })?
    }
}

impl Minifloat {
    /// In their order, which is that of their sizes.
    pub const ALL: [Self; 5] = [Self::Mxfp4, Self::Nvfp4, Self::Fp8, Self::BlockFp8, Self::Mxfp8];

    /// Codes of 4 bits are E2M1, and those of 8 are E4M3.
    pub fn bits(self) -> usize {
        if matches!(self, Self::Mxfp4 | Self::Nvfp4) { 4 } else { 8 }
    }

    /// Whether FP8 instructions can take its codes, which needs one scale for each block of inputs at most.
    pub fn may_narrow_inputs(self) -> bool {
        matches!(self, Self::Fp8 | Self::BlockFp8)
    }

    pub fn scaling(self) -> Scaling {
        match self {
            Self::Fp8 => Scaling::None,
            Self::Nvfp4 => Scaling::E4m3,
            Self::Mxfp4 | Self::Mxfp8 => Scaling::E8m0,
            Self::BlockFp8 => Scaling::F32,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Mxfp4 => "MXFP4",
            Self::Nvfp4 => "NVFP4",
            Self::Fp8 => "FP8",
            Self::BlockFp8 => "block FP8",
            Self::Mxfp8 => "MXFP8",
        }
    }

    pub fn value(self, code: u8) -> f32 {
        if self.bits() == 4 { e2m1(code) } else { e4m3(code) }
    }

    /// The scale and the factor are multiplied first, as the formats' own decoders do it.
    pub fn weight(self, code: u8, scale: f32, factor: f64) -> f32 {
        self.value(code) * (f64::from(scale) * factor) as f32
    }
}

impl Scaling {
    /// The inputs of the largest group, which every other divides. A row may end in part of one.
    pub const BLOCK: usize = 128;

    pub fn group(self) -> usize {
        match self {
            Self::E4m3 => 16,
            Self::E8m0 => 32,
            Self::None | Self::F32 => Self::BLOCK,
        }
    }

    /// The size of the scales of so many of an output's inputs.
    pub fn bytes(self, inputs: usize) -> usize {
        match self {
            Self::None => 0,
            Self::E4m3 | Self::E8m0 => inputs.div_ceil(self.group()),
            Self::F32 => inputs.div_ceil(self.group()) * size_of::<f32>(),
        }
    }

    pub fn read(self, scales: &[u8], index: usize) -> f32 {
        match self {
            Self::None => 1.0,
            Self::E4m3 => e4m3(scales[index]),
            Self::E8m0 => e8m0(scales[index]),
            Self::F32 => Float::F32.read(scales, index),
        }
    }
}

fn e2m1(code: u8) -> f32 {
    let magnitude = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)];
    if code & 8 == 0 { magnitude } else { -magnitude }
}

/// There is no infinity, and only the last code of each sign is NaN.
fn e4m3(code: u8) -> f32 {
    let magnitude = match (code >> 3 & 15, code & 7) {
        (15, 7) => f32::NAN,
        (0, mantissa) => f32::from(mantissa) / 512.0,
        (exponent, mantissa) => (u32::from(8 + mantissa) << exponent) as f32 / 1024.0,
    };
    if code & 0x80 == 0 { magnitude } else { -magnitude }
}

fn e8m0(code: u8) -> f32 {
    match code {
        0 => f32::MIN_POSITIVE / 2.0,
        0xff => f32::NAN,
        _ => f32::from_bits(u32::from(code) << 23),
    }
}

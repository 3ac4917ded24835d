//! Weights as the kernels read them: *panels* of 32 interleaved outputs, each one run of memory from the first input
//! to the last. A 64-byte line holds one 32-bit word for each of 16 outputs, so a vector lane owns an output.
//!
//! | Format | A panel repeats |
//! | --- | --- |
//! | f32, f16 | one input: 32 values |
//! | bf16 | two inputs: 32 words, the first input in the high half; then it is [squeezed](super::squeeze) |
//! | affine | a group: 32 scales, 32 biases, and then its blocks of 32 inputs |
//! | minifloat | 128 inputs: scales as `[group][output]`, then 4-bit blocks, or 32 bytes an input |
//!
//! A minifloat panel ends in its 32 factors, and [`super::trellis`] describes those of EXL3.
//!
//! A block's codes are cut into [`planes`] of 8, 4, 2 or 1 bits, so that no field straddles a byte. A word's four bytes
//! are four neighbouring inputs, and each byte holds a field of as many [`Place`]s as fit.

use rayon::prelude::*;

use super::inputs::{BLOCK, flush_tiny};
use super::squeeze::{Squeeze, squeeze};
use super::trellis;
use crate::checkpoint::{Float, Format, Matrix, Minifloat, Scaling, Shape, code};

/// Outputs in a panel, and in each of its halves.
pub const PANEL: usize = 32;
pub const HALF: usize = 16;
const FACTOR_BYTES: usize = PANEL * size_of::<f32>();

/// The widths of the low and the high plane of a code. The second may be zero.
pub const fn planes(bits: usize) -> [usize; 2] {
    let low = 1 << bits.ilog2();
    [low, bits - low]
}

/// Where a block keeps one plane of four inputs, for the outputs of one half of the panel.
pub struct Place {
    pub line: usize,
    pub shift: u32,
    /// The field's bits in each of a word's bytes.
    pub mask: u32,
}

impl Place {
    #[inline(always)]
    pub const fn of(bits: usize, plane: usize, quad: usize, half: usize) -> Self {
        let widths = planes(bits);
        let bit = plane * 16 * widths[0] + (2 * quad + half) * widths[plane];
        Self { line: bit / 8, shift: (bit % 8) as u32, mask: ((1 << widths[plane]) - 1) * 0x0101_0101 }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub shape: Shape,
    pub format: Format,
}

impl Layout {
    pub fn panels(self) -> usize {
        self.shape.outputs.div_ceil(PANEL)
    }

    pub fn panel_bytes(self) -> usize {
        let Format::Minifloat(mini) = self.format else {
            return self.format.bytes(Shape { outputs: PANEL, ..self.shape });
        };
        let scales = self.shape.inputs.div_ceil(Scaling::BLOCK) * scale_bytes(mini);
        scales + PANEL * self.shape.inputs * mini.bits() / 8 + FACTOR_BYTES
    }

    pub fn bytes(self) -> usize {
        self.panels() * self.panel_bytes()
    }

    /// Writes `part` as the outputs from `first` on, into panels that start zeroed. Parts come in order.
    pub fn pack(self, panels: &mut [u8], part: &Matrix, first: usize) {
        let end = first + part.shape.outputs;
        let touched = panels.par_chunks_mut(self.panel_bytes()).enumerate().take(end.div_ceil(PANEL));
        touched.skip(first / PANEL).for_each(|(index, panel)| {
            if let Format::Trellis(format) = self.format {
                return trellis::pack(panel, part, format, index * PANEL - first);
            }
            let panel_end = self.shape.outputs.min((index + 1) * PANEL);
            for output in first.max(index * PANEL)..end.min(panel_end) {
                pack_output(panel, output % PANEL, part, output - first);
            }
            if self.format == Format::Dense(Float::Bf16) && end >= panel_end {
                squeeze(panel);
            }
        });
    }

    /// One output's weights, as an embedding reads them.
    pub fn read_output(self, panels: &[u8], output: usize, values: &mut [f32]) {
        let (panel, lane) = (&panels[output / PANEL * self.panel_bytes()..][..self.panel_bytes()], output % PANEL);
        match self.format {
            Format::Dense(Float::Bf16) => {
                for (values, pair) in values.as_chunks_mut().0.iter_mut().zip(Squeeze::of(panel).pairs(lane)) {
                    *values = [pair & 0xffff_0000, pair << 16].map(f32::from_bits);
                }
            }
            Format::Dense(float) => {
                values
                    .iter_mut()
                    .enumerate()
                    .for_each(|(input, value)| *value = float.read(panel, input * PANEL + lane));
            }
            Format::Affine { bits, group, scales } => {
                for (values, packed) in values.chunks_mut(group).zip(panel.chunks(group_bytes(self.format))) {
                    let (scale, bias) = (scales.read(packed, lane), scales.read(packed, PANEL + lane));
                    let codes = &packed[2 * PANEL * scales.bytes()..];
                    for (input, value) in values.iter_mut().enumerate() {
                        *value = scale.mul_add(f32::from(gather_code(codes, bits, lane, input)), bias);
                    }
                }
            }
            Format::Minifloat(mini) => {
                let (spans, factors) = panel.split_at(panel.len() - FACTOR_BYTES);
                let (factor, scaling) = (f64::from(Float::F32.read(factors, lane)), mini.scaling());
                for (values, span) in values.chunks_mut(Scaling::BLOCK).zip(spans.chunks(span_bytes(mini))) {
                    let (scales, codes) = span.split_at(scale_bytes(mini));
                    for (input, value) in values.iter_mut().enumerate() {
                        let code = match mini.bits() {
                            4 => gather_code(codes, 4, lane, input),
                            _ => codes[input * PANEL + lane],
                        };
                        *value =
                            mini.weight(code, scaling.read(scales, input / scaling.group() * PANEL + lane), factor);
                    }
                }
            }
            Format::Trellis(_) => unreachable!("no program has such a table"),
        }
    }
}

/// The inputs that share a scale and a bias, or one block of a matrix that has no biases.
pub fn group_inputs(format: Format) -> usize {
    match format {
        Format::Dense(_) | Format::Minifloat(_) | Format::Trellis(_) => BLOCK,
        Format::Affine { group, .. } => group,
    }
}

fn group_bytes(format: Format) -> usize {
    format.bytes(Shape { outputs: PANEL, inputs: group_inputs(format) })
}

/// Of a minifloat panel's *span* of [`Scaling::BLOCK`] inputs. The last span has as many, though it may be short.
pub fn scale_bytes(mini: Minifloat) -> usize {
    PANEL * mini.scaling().bytes(Scaling::BLOCK)
}

fn span_bytes(mini: Minifloat) -> usize {
    scale_bytes(mini) + PANEL * Scaling::BLOCK * mini.bits() / 8
}

fn pack_output(panel: &mut [u8], lane: usize, matrix: &Matrix, output: usize) {
    let row = matrix.row(output);
    match matrix.format {
        Format::Dense(Float::Bf16) => scatter(panel, lane, row, |[a, b, c, d]| {
            let [first, second] = [[a, b], [c, d]].map(|bytes| u32::from(flush_tiny(u16::from_le_bytes(bytes))));
            (first << 16 | second).to_le_bytes()
        }),
        Format::Dense(Float::F16) => scatter::<2>(panel, lane, row, |value| value),
        Format::Dense(Float::F32) => scatter::<4>(panel, lane, row, |value| value),
        Format::Affine { bits, group, scales } => {
            let size = scales.bytes();
            let groups = panel.chunks_mut(group_bytes(matrix.format)).zip(row.chunks(group * bits / 8));
            for (index, (packed, codes)) in (output * matrix.shape.inputs / group..).zip(groups) {
                let (header, packed) = packed.split_at_mut(2 * PANEL * size);
                header[lane * size..][..size].copy_from_slice(&matrix.scales[index * size..][..size]);
                header[(PANEL + lane) * size..][..size].copy_from_slice(&matrix.biases[index * size..][..size]);
                with_bits!(bits, BITS => scatter_codes::<BITS>(packed, lane, codes));
            }
        }
        Format::Minifloat(mini) => {
            let (spans, factors) = panel.split_at_mut(panel.len() - FACTOR_BYTES);
            Float::F32.write(factors, lane, matrix.factors[output] as f32);
            let spans = spans.chunks_mut(span_bytes(mini)).zip(row.chunks(Scaling::BLOCK * mini.bits() / 8));
            for (index, (span, codes)) in spans.enumerate() {
                let (scales, packed) = span.split_at_mut(scale_bytes(mini));
                for (group, scale) in matrix.block_scales(mini.scaling(), output, index).enumerate() {
                    scales[(group * PANEL + lane) * scale.len()..][..scale.len()].copy_from_slice(scale);
                }
                match mini.bits() {
                    4 => scatter_codes::<4>(packed, lane, codes),
                    _ => scatter::<1>(packed, lane, codes, |code| code),
                }
            }
        }
        Format::Trellis(_) => unreachable!("it is packed a panel at a time"),
    }
}

/// Puts each `N` bytes of a row in `lane` of its own run of 32.
fn scatter<const N: usize>(panel: &mut [u8], lane: usize, row: &[u8], convert: impl Fn([u8; N]) -> [u8; N]) {
    let runs = panel.as_chunks_mut::<N>().0.chunks_exact_mut(PANEL);
    runs.zip(row.as_chunks::<N>().0).for_each(|(run, &unit)| run[lane] = convert(unit));
}

fn scatter_codes<const BITS: usize>(packed: &mut [u8], lane: usize, codes: &[u8]) {
    let blocks = packed.as_chunks_mut::<4>().0.chunks_exact_mut(2 * BITS * HALF);
    for (words, codes) in blocks.zip(codes.chunks_exact(BLOCK * BITS / 8)) {
        for quad in 0..BLOCK / 4 {
            let bytes = u32::from_le_bytes(std::array::from_fn(|input| code(codes, BITS, 4 * quad + input)));
            for plane in (0..2).filter(|&plane| planes(BITS)[plane] > 0) {
                let Place { line, shift, mask } = Place::of(BITS, plane, quad, lane / HALF);
                let word = &mut words[line * HALF + lane % HALF];
                *word =
                    (u32::from_le_bytes(*word) | (bytes >> (plane * planes(BITS)[0]) & mask) << shift).to_le_bytes();
            }
        }
    }
}

/// Finds a code where [`scatter_codes`] put it.
fn gather_code(packed: &[u8], bits: usize, lane: usize, input: usize) -> u8 {
    let block = &packed[input / BLOCK * 128 * bits..];
    let field = |plane: usize| {
        let Place { line, shift, mask } = Place::of(bits, plane, input % BLOCK / 4, lane / HALF);
        if mask == 0 { 0 } else { block[4 * (line * HALF + lane % HALF) + input % 4] >> shift & mask as u8 }
    };
    field(0) | field(1) << (planes(bits)[0] % 8)
}

/// Evaluates `$call` with the constant `$BITS` equal to `$bits`, an affine width.
macro_rules! with_bits {
    ($bits:expr, $BITS:ident => $call:expr) => {
        with_bits!(@ $bits, $BITS, $call, 2 3 4 5 6 8)
    };
    (@ $bits:expr, $BITS:ident, $call:expr, $($n:literal)*) => {
        match $bits {
            $($n => {
                const $BITS: usize = $n;
                $call
            })*
            _ => unreachable!("other widths are refused at load"),
        }
    };
}
pub(super) use with_bits;

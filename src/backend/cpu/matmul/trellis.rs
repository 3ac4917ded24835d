//! EXL3 panels. Decoding a weight costs more than multiplying a few rows by it, so a task decodes its panel once, into
//! the form of an f32 one.
//!
//! A panel is a pair of tiles for each 16 inputs. A tile's ring is cut into eight *streams*, one for each of its
//! first eight outputs and the output eight after that. A pair lies as `[16 bits][tile][stream]`, so that the same
//! arithmetic serves sixteen streams, which is what the compiler vectorises.

use super::decoded::{Decoded, decoded_bytes};
use super::panels::PANEL;
use crate::checkpoint::{Codebook, Matrix, Trellis};

const TILE: usize = Trellis::TILE;
const STREAMS: usize = 16;

type Streams<T> = [T; STREAMS];

/// Fills a panel with the outputs from `first` on.
pub fn pack(panel: &mut [u8], matrix: &Matrix, trellis: Trellis, first: usize) {
    for (index, pair) in panel.chunks_mut(2 * trellis.tile_bytes()).enumerate() {
        for (at, place) in pair.as_chunks_mut::<2>().0.iter_mut().enumerate() {
            let (piece, stream) = (at / STREAMS, at % STREAMS);
            let tile = matrix.tile(trellis, first + stream / 8 * TILE, index * TILE).as_chunks().0;
            // A word's high half comes first in the ring.
            *place = tile[(stream % 8 * trellis.pair_bits + piece) ^ 1];
        }
    }
}

#[inline(always)]
pub fn decoded(panel: &[u8], trellis: Trellis) -> Decoded {
    let pairs = panel.chunks_exact(2 * trellis.tile_bytes());
    Decoded::new(
        decoded_bytes::<f32>(pairs.len() * TILE),
        #[inline(always)]
        |tiles| {
            for (pair, out) in pairs.zip(tiles) {
                match trellis.codebook {
                    Codebook::Mul1 => decode::<true>(pair, trellis, out),
                    _ => decode::<false>(pair, trellis, out),
                }
            }
        },
    )
}

#[inline(always)]
fn decode<const BYTES: bool>(pair: &[u8], trellis: Trellis, out: &mut [[f32; PANEL]; TILE]) {
    let (pieces, (multiplier, addend)) = (bytemuck::cast_slice::<_, Streams<u16>>(pair), trellis.codebook.scrambler());
    // Each piece with the one before it. Before a stream comes the end of its neighbour.
    let mut windows = [[0u32; STREAMS]; 16];
    let mut before: Streams<u16> = std::array::from_fn(|at| pieces[pieces.len() - 1][at & 8 | (at + 7) & 7]);
    for (window, piece) in windows.iter_mut().zip(pieces) {
        for stream in 0..STREAMS {
            window[stream] = u32::from(before[stream]) << 16 | u32::from(piece[stream]);
        }
        before = *piece;
    }
    for place in 0..2 * TILE {
        let end = (place + 1) * trellis.pair_bits / 2;
        let (window, shift) = (&windows[(end - 1) / 16 % 16], end.wrapping_neg() % 16);
        let mut values = [0.0; STREAMS];
        for stream in 0..STREAMS {
            let word = (window[stream] >> shift & 0xffff).wrapping_mul(multiplier).wrapping_add(addend);
            values[stream] = to_f16(if BYTES { sum_of_bytes(word) } else { sum_of_halves(word) });
        }
        let (input, output) = (place / 8 * 2 + (place & 2) * 4 + place % 2, (place & 4) * 2);
        out[input][output..][..8].copy_from_slice(&values[..8]);
        out[input][TILE + output..][..8].copy_from_slice(&values[8..]);
    }
}

/// These three are [`Codebook::value`] in steps that every vector set has.
#[inline(always)]
fn sum_of_bytes(word: u32) -> f32 {
    let pairs = (word & 0x00ff_00ff) + (word >> 8 & 0x00ff_00ff);
    (((pairs + (pairs >> 16)) & 0xffff) as i32 as f32).mul_add(887.0 / 131_072.0, -3.453_125)
}

#[inline(always)]
fn sum_of_halves(word: u32) -> f32 {
    let high = |word: u32| f32::from_bits((word as i32 >> 3) as u32 & 0x81ff_e000 ^ 0x3f6c_0000);
    high(word) + high(word << 16)
}

/// A value that is too small to be a normal f16 needs no rounding.
#[inline(always)]
fn to_f16(value: f32) -> f32 {
    let bits = value.to_bits();
    f32::from_bits((bits + 0xfff + (bits >> 13 & 1)) & !0x1fff)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_state_has_its_codebook_s_value() {
        for (codebook, state) in Codebook::ALL.into_iter().flat_map(|it| (0..=u16::MAX).map(move |state| (it, state))) {
            let (multiplier, addend) = codebook.scrambler();
            let word = u32::from(state).wrapping_mul(multiplier).wrapping_add(addend);
            let got = to_f16(if codebook == Codebook::Mul1 { sum_of_bytes(word) } else { sum_of_halves(word) });
            assert_eq!(got.to_bits(), codebook.value(state).to_bits(), "{codebook:?} at {state}");
        }
    }
}

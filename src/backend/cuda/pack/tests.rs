//! Packed weights, read back as the kernels read them.

use super::*;
use crate::backend::gpu::Layout;
use crate::backend::gpu::cases::{check_packing, factor};

/// One weight, found and unpacked as the kernels do it.
fn unpack(layout: &Layout, packed: &[u32], output: usize, input: usize) -> f32 {
    let tile = &packed[(input / CHUNK * layout.strips + output / STRIP) * layout.tile_bytes() / 4..];
    let (block, lane, at) =
        (input % CHUNK / BLOCK, output % STRIP / 4 * 4 + input % 8 / 2, input % BLOCK / 8 * 2 + input % 2);
    let half = |words: usize, word: usize| {
        let (load, within) = if words == 2 { (output % 4 / 2, output % 2 + 2 * word) } else { (word, output % 4) };
        let word = tile[((block * words + load) * LANES + lane) * 4 + within];
        (word >> (at % 2 * 16)) as u16
    };
    let whole_code = |bits: usize| half(bits / 4, at / 2 * bits / 16) >> (at / 2 * bits % 16) & ((1 << bits) - 1);
    match layout.format {
        Format::Dense(Float::F32) => [0, 4].map(|term| bf16::from_bits(half(8, term + at / 2)).to_f32()).iter().sum(),
        Format::Dense(float) => float.read(&half(4, at / 2).to_le_bytes(), 0),
        Format::Affine { bits, group, scales } => {
            let low = if bits < 4 { 2 } else { 4 };
            let plane = |first: usize, width: usize| {
                let (place, pair) = (output % 4 * width, if low == 2 { at / 2 } else { [0, 2, 1, 3][at / 2] });
                let word = tile[(block * bits + first) * LANES + lane * width + place / 4];
                (word >> (at % 2 * 16 + 4 * pair + place % 4)) as u16 & ((1 << width) - 1)
            };
            let code = match bits {
                4 | 8 => whole_code(bits),
                _ => plane(0, low) | plane(low, bits - low) << low,
            };
            let stored = bytemuck::cast_slice(&tile[STRIP * CHUNK * bits / 32..]);
            let index = 2 * (input % CHUNK / group * STRIP + output % STRIP);
            let (scale, bias) = (scales.read(stored, index), scales.read(stored, index + 1));
            match scales {
                Float::Bf16 => bf16::from_bits(code).to_f32().mul_add(scale, bias) * 2f32.powi(32),
                _ => f32::from(code).mul_add(scale, bias),
            }
        }
        Format::Trellis(_) => unreachable!("`check_unpacking` reads it back through the kernels"),
        Format::Minifloat(mini) if mini.bits() == 4 => {
            let (word, group) = (u32::from(half(1, 0)), mini.scaling().group());
            let moved = [word, word * 8, word * 64, (word >> 8 & 0x6c) * 0x421][at / 2];
            let stored: &[u8] = bytemuck::cast_slice(&tile[STRIP * CHUNK / 8..]);
            let steps = u16::from(stored[input % CHUNK / group * STRIP + output % STRIP]);
            let scale = if group == 16 { 16 * steps + ((127 + 94 - 9) << 7) } else { (steps + 94) << 7 };
            let [code, scale] = [moved as u16 & 0x81c0, scale].map(|bits| bf16::from_bits(bits).to_f32());
            code * 2f32.powi(126) * (f64::from(scale / 2f32.powi(94)) * factor(layout, packed, output)) as f32
        }
        Format::Minifloat(mini) => {
            let (stored, scaling) = (bytemuck::cast_slice(&tile[STRIP * CHUNK * mini.bits() / 32..]), mini.scaling());
            let index = input % CHUNK / scaling.group() * STRIP + output % STRIP;
            let scale = match mini {
                Minifloat::BlockFp8 => {
                    (0..2).map(|term| Float::Bf16.read(stored, 2 * index + term) / 2f32.powi(88)).sum()
                }
                _ => scaling.read(stored, index),
            };
            mini.weight(whole_code(mini.bits()) as u8, scale, factor(layout, packed, output))
        }
    }
}

#[test]
fn packed_weights_unpack_to_their_values_and_padding_to_zero() {
    // An f32 weight or scale keeps 16 significant bits.
    check_packing(TILING, unpack, 1.0 / 65536.0);
}

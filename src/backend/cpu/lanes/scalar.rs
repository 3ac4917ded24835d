//! One lane: the definition of each operation, and the path for processors with no supported vector set.

use super::{E4M3_IN_F16, Lanes, operations};

pub struct Scalar;

impl Lanes for Scalar {
    const WIDTH: usize = 1;
    const FLOAT_ROWS: usize = 4;
    const INTEGER_ROWS: usize = 2;

    type F = f32;
    type I = u32;

    operations! {
        fn splat(value: f32) -> f32 { value }
        fn load(from: *const f32) -> f32 { from.read_unaligned() }
        fn load_bf16(from: *const u16) -> f32 { f32::from_bits(u32::from(from.read_unaligned()) << 16) }
        fn load_f16(from: *const u16) -> f32 { half::f16::from_bits(from.read_unaligned()).to_f32() }
        fn load_e4m3(from: *const u8) -> f32 {
            half::f16::from_bits((from.read() as i8 as u16) << 7 & E4M3_IN_F16).to_f32()
        }
        fn store(to: *mut f32, value: f32) { to.write_unaligned(value) }
        fn mul(a: f32, b: f32) -> f32 { a * b }
        fn fma(a: f32, b: f32, c: f32) -> f32 { a.mul_add(b, c) }

        fn splat_bits(value: u32) -> u32 { value }
        fn load_bits(from: *const u32) -> u32 { from.read_unaligned() }
        fn store_bits(to: *mut u32, value: u32) { to.write_unaligned(value) }
        fn load_u16(from: *const u16) -> u32 { from.read_unaligned().into() }
        fn load_u8(from: *const u8) -> u32 { from.read().into() }
        fn field(bits: u32, shift: u32, mask: u32) -> u32 { (bits >> shift) & mask }
        fn join(low: u32, high: u32, shift: u32) -> u32 { low | high << shift }
        fn look_up(table: [u8; 16], bytes: u32) -> u32 {
            u32::from_le_bytes(bytes.to_le_bytes().map(|byte| table[usize::from(byte)]))
        }
        fn to_float(integer: u32) -> f32 { integer as i32 as f32 }
        fn unpair(pairs: u32) -> [f32; 2] { [f32::from_bits(pairs & 0xffff_0000), f32::from_bits(pairs << 16)] }

        fn dot_bytes(sum: u32, codes: u32, x: u32) -> u32 {
            let pairs = codes.to_le_bytes().into_iter().zip(x.to_le_bytes());
            sum.wrapping_add_signed(pairs.map(|(code, x)| i32::from(code) * i32::from(x as i8)).sum())
        }
    }
}

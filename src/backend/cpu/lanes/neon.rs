//! NEON with the dot-product extension. Instructions that stable Rust has no intrinsic for are written as assembly.

use std::arch::aarch64::*;
use std::arch::asm;

use super::{E4M3_IN_F16, Lanes, Vectorised, operations};

#[target_feature(enable = "neon,dotprod")]
pub unsafe fn run<V: Vectorised>(code: V) -> V::Output {
    code.run::<Neon>()
}

/// Adds each lane's four products of signed bytes.
#[inline]
#[target_feature(enable = "neon,dotprod")]
unsafe fn sdot(mut sum: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    sum
}

#[inline(always)]
unsafe fn widen_f16(halves: uint16x4_t) -> float32x4_t {
    let wide;
    asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) wide, in(vreg) halves, options(pure, nomem, nostack));
    wide
}

struct Neon;

impl Lanes for Neon {
    const WIDTH: usize = 4;
    const FLOAT_ROWS: usize = 10;
    const INTEGER_ROWS: usize = 6;

    type F = float32x4_t;
    type I = uint32x4_t;

    operations! {
        fn splat(value: f32) -> float32x4_t { vdupq_n_f32(value) }
        fn load(from: *const f32) -> float32x4_t { vld1q_f32(from) }
        fn load_bf16(from: *const u16) -> float32x4_t { vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from))) }
        fn load_f16(from: *const u16) -> float32x4_t { widen_f16(vld1_u16(from)) }
        fn load_e4m3(from: *const u8) -> float32x4_t {
            let codes = vget_low_s16(vmovl_s8(vcreate_s8(from.cast::<u32>().read_unaligned().into())));
            widen_f16(vand_u16(vreinterpret_u16_s16(vshl_n_s16::<7>(codes)), vdup_n_u16(E4M3_IN_F16)))
        }
        fn store(to: *mut f32, value: float32x4_t) { vst1q_f32(to, value) }
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmulq_f32(a, b) }
        fn fma(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t { vfmaq_f32(c, a, b) }

        fn splat_bits(value: u32) -> uint32x4_t { vdupq_n_u32(value) }
        fn load_bits(from: *const u32) -> uint32x4_t { vld1q_u32(from) }
        fn store_bits(to: *mut u32, value: uint32x4_t) { vst1q_u32(to, value) }
        fn load_u16(from: *const u16) -> uint32x4_t { vmovl_u16(vld1_u16(from)) }
        fn load_u8(from: *const u8) -> uint32x4_t {
            vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(from.cast::<u32>().read_unaligned().into()))))
        }
        fn field(bits: uint32x4_t, shift: u32, mask: u32) -> uint32x4_t {
            vandq_u32(vshlq_u32(bits, vdupq_n_s32(-(shift as i32))), vdupq_n_u32(mask))
        }
        fn join(low: uint32x4_t, high: uint32x4_t, shift: u32) -> uint32x4_t {
            vorrq_u32(low, vshlq_u32(high, vdupq_n_s32(shift as i32)))
        }
        fn look_up(table: [u8; 16], bytes: uint32x4_t) -> uint32x4_t {
            vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_u32(bytes)))
        }
        fn to_float(integer: uint32x4_t) -> float32x4_t { vcvtq_f32_s32(vreinterpretq_s32_u32(integer)) }
        fn unpair(pairs: uint32x4_t) -> [float32x4_t; 2] {
            [vreinterpretq_f32_u32(Self::field(pairs, 0, 0xffff_0000)), vreinterpretq_f32_u32(vshlq_n_u32::<16>(pairs))]
        }

        // `sdot` reads codes as signed, so each half of a code goes through it alone.
        fn dot_bytes(sum: uint32x4_t, codes: uint32x4_t, x: uint32x4_t) -> uint32x4_t {
            let high = sdot(vdupq_n_u32(0), Self::field(codes, 4, 0x0f0f_0f0f), x);
            vmlaq_n_u32(sdot(sum, Self::field(codes, 0, 0x0f0f_0f0f), x), high, 16)
        }
        fn dot_nibbles(sum: uint32x4_t, codes: uint32x4_t, x: uint32x4_t) -> uint32x4_t { sdot(sum, codes, x) }

        fn prefetch(line: *const u8) {
            asm!("prfm pldl2keep, [{0}]", in(reg) line, options(nostack, readonly, preserves_flags))
        }
    }
}

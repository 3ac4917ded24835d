//! AVX2, and AVX-512 with VNNI.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::{E4M3_IN_F16, Lanes, Scalar, Vectorised, operations};
use crate::sampling::mix;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Avx2,
    Avx512,
    Avx512Bf16,
}

impl Level {
    /// The fastest last.
    pub fn available() -> Vec<Self> {
        let avx2 =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        let avx512 = avx2
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        // SAFETY: the instruction sets were detected first.
        let bf16 = avx512 && is_x86_feature_detected!("avx512bf16") && unsafe { pairs_are_exact() };
        let mut levels = vec![(Self::Avx2, avx2), (Self::Avx512, avx512), (Self::Avx512Bf16, bf16)];
        // AMD issues `vdpbf16ps` as often as a multiply-add, for twice the work. Intel does not.
        if __cpuid(0).ebx != u32::from_le_bytes(*b"Auth") {
            levels.swap(1, 2);
        }
        levels.into_iter().filter_map(|(level, present)| present.then_some(level)).collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Avx2 => "AVX2",
            Self::Avx512 => "AVX-512 VNNI",
            Self::Avx512Bf16 => "AVX-512 VNNI BF16",
        }
    }

    pub unsafe fn run<V: Vectorised>(self, code: V) -> V::Output {
        match self {
            Self::Avx2 => run_avx2(code),
            Self::Avx512 => run_avx512(code),
            Self::Avx512Bf16 => run_avx512_bf16(code),
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn run_avx2<V: Vectorised>(code: V) -> V::Output {
    code.run::<Avx2>()
}

#[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni")]
unsafe fn run_avx512<V: Vectorised>(code: V) -> V::Output {
    code.run::<Avx512<false>>()
}

#[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")]
unsafe fn run_avx512_bf16<V: Vectorised>(code: V) -> V::Output {
    code.run::<Avx512<true>>()
}

/// `vdpbf16ps` is specified as two fused multiply-adds. Equal bits on every processor are a promise, so see that it is.
#[target_feature(enable = "avx512bw,avx512bf16")]
unsafe fn pairs_are_exact() -> bool {
    // Either sign, and exponents from -15 to 0.
    let pair = |bits: u64| bits as u32 & 0x87ff_87ff | 0x3800_3800;
    (1..=4096).map(mix).all(|random| {
        let (sum, a, b) = (f32::from_bits(pair(mix(random))), pair(random), pair(random >> 32));
        let got =
            Avx512::<true>::dot_pairs(_mm512_set1_ps(sum), _mm512_set1_epi32(a as i32), _mm512_set1_epi32(b as i32));
        _mm512_cvtss_f32(got).to_bits() == Scalar::dot_pairs(sum, a, b).to_bits()
    })
}

/// Hides a running sum from the optimiser, which would regroup the additions and spill every product to the stack.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn opaque(mut sum: __m256i) -> __m256i {
    asm!("/* {0} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags));
    sum
}

struct Avx2;

impl Lanes for Avx2 {
    const WIDTH: usize = 8;
    const FLOAT_ROWS: usize = 5;
    const INTEGER_ROWS: usize = 4;

    type F = __m256;
    type I = __m256i;

    operations! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn load(from: *const f32) -> __m256 { _mm256_loadu_ps(from) }
        fn load_bf16(from: *const u16) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))))
        }
        fn load_f16(from: *const u16) -> __m256 { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
        fn load_e4m3(from: *const u8) -> __m256 {
            let halves = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(_mm_loadu_si64(from)));
            _mm256_cvtph_ps(_mm_and_si128(halves, _mm_set1_epi16(E4M3_IN_F16 as i16)))
        }
        fn store(to: *mut f32, value: __m256) { _mm256_storeu_ps(to, value) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn fma(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }

        fn splat_bits(value: u32) -> __m256i { _mm256_set1_epi32(value as i32) }
        fn load_bits(from: *const u32) -> __m256i { _mm256_loadu_si256(from.cast()) }
        fn store_bits(to: *mut u32, value: __m256i) { _mm256_storeu_si256(to.cast(), value) }
        fn load_u16(from: *const u16) -> __m256i { _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())) }
        fn load_u8(from: *const u8) -> __m256i { _mm256_cvtepu8_epi32(_mm_loadu_si64(from)) }
        fn field(bits: __m256i, shift: u32, mask: u32) -> __m256i {
            _mm256_and_si256(_mm256_srlv_epi32(bits, Self::splat_bits(shift)), Self::splat_bits(mask))
        }
        fn join(low: __m256i, high: __m256i, shift: u32) -> __m256i {
            _mm256_or_si256(low, _mm256_sllv_epi32(high, Self::splat_bits(shift)))
        }
        fn look_up(table: [u8; 16], bytes: __m256i) -> __m256i {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), bytes)
        }
        fn to_float(integer: __m256i) -> __m256 { _mm256_cvtepi32_ps(integer) }
        fn unpair(pairs: __m256i) -> [__m256; 2] {
            let high = _mm256_castsi256_ps(Self::field(pairs, 0, 0xffff_0000));
            [high, _mm256_castsi256_ps(_mm256_slli_epi32::<16>(pairs))]
        }

        // `vpmaddubsw` saturates on whole bytes, so each half of a code goes through it alone.
        fn dot_bytes(sum: __m256i, codes: __m256i, x: __m256i) -> __m256i {
            let low = _mm256_maddubs_epi16(Self::field(codes, 0, 0x0f0f_0f0f), x);
            let high = _mm256_maddubs_epi16(Self::field(codes, 4, 0x0f0f_0f0f), x);
            let total = _mm256_add_epi32(Self::nibble_total(low), _mm256_madd_epi16(high, _mm256_set1_epi16(16)));
            opaque(_mm256_add_epi32(sum, total))
        }
        // Two 16-bit sums a lane. Eight steps reach at most 8 · 2 · 15 · 127 = 30,480.
        fn dot_nibbles(sum: __m256i, codes: __m256i, x: __m256i) -> __m256i {
            opaque(_mm256_add_epi16(sum, _mm256_maddubs_epi16(codes, x)))
        }
        fn nibble_total(sum: __m256i) -> __m256i { _mm256_madd_epi16(sum, _mm256_set1_epi16(1)) }

        fn prefetch(line: *const u8) { _mm_prefetch::<_MM_HINT_T1>(line.cast()) }
    }
}

struct Avx512<const BF16: bool>;

impl<const BF16: bool> Lanes for Avx512<BF16> {
    const WIDTH: usize = 16;
    const FLOAT_ROWS: usize = 12;
    const INTEGER_ROWS: usize = 6;
    const FAST_PAIRS: bool = BF16;

    type F = __m512;
    type I = __m512i;

    operations! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load(from: *const f32) -> __m512 { _mm512_loadu_ps(from) }
        fn load_bf16(from: *const u16) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))))
        }
        fn load_f16(from: *const u16) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
        fn load_e4m3(from: *const u8) -> __m512 {
            let halves = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
            _mm512_cvtph_ps(_mm256_and_si256(halves, _mm256_set1_epi16(E4M3_IN_F16 as i16)))
        }
        fn store(to: *mut f32, value: __m512) { _mm512_storeu_ps(to, value) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn fma(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }

        fn splat_bits(value: u32) -> __m512i { _mm512_set1_epi32(value as i32) }
        fn load_bits(from: *const u32) -> __m512i { _mm512_loadu_si512(from.cast()) }
        fn store_bits(to: *mut u32, value: __m512i) { _mm512_storeu_si512(to.cast(), value) }
        fn load_u16(from: *const u16) -> __m512i { _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())) }
        fn load_u8(from: *const u8) -> __m512i { _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast())) }
        fn field(bits: __m512i, shift: u32, mask: u32) -> __m512i {
            _mm512_and_si512(_mm512_srlv_epi32(bits, Self::splat_bits(shift)), Self::splat_bits(mask))
        }
        fn join(low: __m512i, high: __m512i, shift: u32) -> __m512i {
            _mm512_or_si512(low, _mm512_sllv_epi32(high, Self::splat_bits(shift)))
        }
        fn look_up(table: [u8; 16], bytes: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), bytes)
        }
        fn to_float(integer: __m512i) -> __m512 { _mm512_cvtepi32_ps(integer) }
        fn unpair(pairs: __m512i) -> [__m512; 2] {
            let high = _mm512_castsi512_ps(Self::field(pairs, 0, 0xffff_0000));
            [high, _mm512_castsi512_ps(_mm512_slli_epi32::<16>(pairs))]
        }

        fn dot_bytes(sum: __m512i, codes: __m512i, x: __m512i) -> __m512i { _mm512_dpbusd_epi32(sum, codes, x) }
        fn dot_pairs(sum: __m512, a: __m512i, b: __m512i) -> __m512 {
            if BF16 {
                return _mm512_dpbf16_ps(sum, transmute::<__m512i, __m512bh>(a), transmute::<__m512i, __m512bh>(b));
            }
            let (a, b) = (Self::unpair(a), Self::unpair(b));
            Self::fma(a[1], b[1], Self::fma(a[0], b[0], sum))
        }

        fn prefetch(line: *const u8) { _mm_prefetch::<_MM_HINT_T1>(line.cast()) }
    }
}

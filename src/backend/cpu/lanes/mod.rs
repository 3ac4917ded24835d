//! The vector operations that kernels are written in, once for every instruction set, and the choice among those sets.
//!
//! A lane always owns one output, and each operation is exact or correctly rounded, so the width of a vector cannot
//! change a bit. [`Scalar`], with one lane, is the definition.

// Every function here has the one contract stated on `Lanes`.
#![allow(unsafe_op_in_unsafe_fn)]

#[cfg(target_arch = "aarch64")]
mod neon;
mod scalar;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use scalar::Scalar;

/// An E4M3 code that is extended with its sign and moved up seven bits is an f16, once this clears the second sign.
const E4M3_IN_F16: u16 = 0xbfff;

/// # Safety
///
/// The processor must have the instruction set, and a pointer must be valid for `WIDTH` elements, at any alignment.
pub trait Lanes {
    /// Lanes in a vector: a divisor of 16.
    const WIDTH: usize;
    /// How many rows of two accumulators the registers hold, in a float and in an integer kernel.
    const FLOAT_ROWS: usize;
    const INTEGER_ROWS: usize;
    /// Whether one instruction does [`Self::dot_pairs`], faster than two multiply-adds.
    const FAST_PAIRS: bool = false;

    /// An f32 in each lane.
    type F: Copy;
    /// 32 bits in each lane.
    type I: Copy;

    unsafe fn splat(value: f32) -> Self::F;
    unsafe fn load(from: *const f32) -> Self::F;
    unsafe fn load_bf16(from: *const u16) -> Self::F;
    unsafe fn load_f16(from: *const u16) -> Self::F;
    /// A 256th of each E4M3 value, none of which is NaN.
    unsafe fn load_e4m3(from: *const u8) -> Self::F;
    unsafe fn store(to: *mut f32, value: Self::F);
    unsafe fn mul(a: Self::F, b: Self::F) -> Self::F;
    /// `a · b + c`, rounded once.
    unsafe fn fma(a: Self::F, b: Self::F, c: Self::F) -> Self::F;

    unsafe fn splat_bits(value: u32) -> Self::I;
    unsafe fn load_bits(from: *const u32) -> Self::I;
    unsafe fn store_bits(to: *mut u32, value: Self::I);
    /// These two extend with zeros.
    unsafe fn load_u16(from: *const u16) -> Self::I;
    unsafe fn load_u8(from: *const u8) -> Self::I;
    /// `(bits >> shift) & mask`.
    unsafe fn field(bits: Self::I, shift: u32, mask: u32) -> Self::I;
    /// `low | high << shift`.
    unsafe fn join(low: Self::I, high: Self::I, shift: u32) -> Self::I;
    /// Replaces each byte, which is under 16, by its entry.
    unsafe fn look_up(table: [u8; 16], bytes: Self::I) -> Self::I;
    /// The value of a signed integer.
    unsafe fn to_float(integer: Self::I) -> Self::F;
    /// The two bf16 values of each lane, the high half first.
    unsafe fn unpair(pairs: Self::I) -> [Self::F; 2];

    /// Adds the four products of unsigned `codes` and signed bytes `x`, none of which is -128.
    unsafe fn dot_bytes(sum: Self::I, codes: Self::I, x: Self::I) -> Self::I;

    /// As [`Self::dot_bytes`] for codes under 16, but the sum may be in a form of its own. It starts as zero bits,
    /// takes at most eight steps, or four with codes under 32, and is read by [`Self::nibble_total`].
    #[inline(always)]
    unsafe fn dot_nibbles(sum: Self::I, codes: Self::I, x: Self::I) -> Self::I {
        Self::dot_bytes(sum, codes, x)
    }

    #[inline(always)]
    unsafe fn nibble_total(sum: Self::I) -> Self::I {
        sum
    }

    /// Two fused multiply-adds of bf16 pairs, the high halves first. No value or result may be subnormal.
    #[inline(always)]
    unsafe fn dot_pairs(sum: Self::F, a: Self::I, b: Self::I) -> Self::F {
        let (a, b) = (Self::unpair(a), Self::unpair(b));
        Self::fma(a[1], b[1], Self::fma(a[0], b[0], sum))
    }

    /// A hint, so `line` may point anywhere.
    #[inline(always)]
    unsafe fn prefetch(_line: *const u8) {}
}

/// Code to be compiled once for each instruction set. `run` and all that it calls must be `#[inline(always)]`.
pub trait Vectorised {
    type Output;

    /// # Safety
    ///
    /// The processor must have `L`'s instruction set.
    unsafe fn run<L: Lanes>(self) -> Self::Output;
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Scalar,
    #[cfg(target_arch = "x86_64")]
    X86(x86::Level),
    #[cfg(target_arch = "aarch64")]
    Neon,
}

impl Isa {
    pub const SCALAR: Self = Self(Kind::Scalar);

    /// Every set that runs here, the fastest last.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        let vector = x86::Level::available().into_iter().map(Kind::X86);
        #[cfg(target_arch = "aarch64")]
        let vector = std::arch::is_aarch64_feature_detected!("dotprod").then_some(Kind::Neon);
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let vector = None;
        std::iter::once(Kind::Scalar).chain(vector).map(Self).collect()
    }

    pub fn fastest() -> Self {
        Self::available().pop().unwrap_or(Self::SCALAR)
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Kind::Scalar => "scalar",
            #[cfg(target_arch = "x86_64")]
            Kind::X86(level) => level.name(),
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => "NEON",
        }
    }

    pub fn run<V: Vectorised>(self, code: V) -> V::Output {
        // SAFETY: an `Isa` is only ever made for a set that was detected.
        unsafe {
            match self.0 {
                Kind::Scalar => code.run::<Scalar>(),
                #[cfg(target_arch = "x86_64")]
                Kind::X86(level) => level.run(code),
                #[cfg(target_arch = "aarch64")]
                Kind::Neon => neon::run(code),
            }
        }
    }

    pub fn registers(self) -> Registers {
        struct Query;
        impl Vectorised for Query {
            type Output = Registers;

            unsafe fn run<L: Lanes>(self) -> Registers {
                Registers { float_rows: L::FLOAT_ROWS, integer_rows: L::INTEGER_ROWS, fast_pairs: L::FAST_PAIRS }
            }
        }
        self.run(Query)
    }

    /// Runs plain Rust, marked `#[inline(always)]`, for the compiler to vectorise. It never reorders float arithmetic.
    pub fn compile<T>(self, plain: impl FnOnce() -> T) -> T {
        struct Plain<F>(F);
        impl<T, F: FnOnce() -> T> Vectorised for Plain<F> {
            type Output = T;

            #[inline(always)]
            unsafe fn run<L: Lanes>(self) -> T {
                self.0()
            }
        }
        self.run(Plain(plain))
    }
}

/// The constants of a set's [`Lanes`].
pub struct Registers {
    pub float_rows: usize,
    pub integer_rows: usize,
    pub fast_pairs: bool,
}

/// The most rows that any set holds in registers.
pub const MOST_ROWS: usize = 12;

/// Evaluates `$call` with the constant `$R` equal to `$rows`, which is from 1 to the constant `$most`.
macro_rules! with_rows {
    ($rows:expr, $most:expr, $R:ident => $call:expr) => {
        with_rows!(@ $rows, $most, $R, $call, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    (@ $rows:expr, $most:expr, $R:ident, $call:expr, $($n:literal)*) => {
        match $rows {
            $($n if const { $n <= $most } => {
                const $R: usize = $n;
                $call
            })*
            _ => unreachable!("more rows than the registers hold"),
        }
    };
}
pub(super) use with_rows;

/// Writes an `impl Lanes` body with every function inlined and unsafe.
macro_rules! operations {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)? $body:block)*) => {
        $(#[inline(always)] unsafe fn $name($($argument: $type),*) $(-> $output)? $body)*
    };
}
use operations;

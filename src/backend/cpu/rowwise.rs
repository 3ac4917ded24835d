//! The ops that work on one row at a time, in plain Rust that the compiler vectorises. A reduction keeps 16 logical
//! lanes and adds them in one fixed tree, whatever the processor's width.

use super::lanes::Isa;
use crate::program::{Bend, Curve, Map, Rotation};
use crate::sampling::math::{exp, ln};

pub const LANES: usize = 16;

/// Inlined, its narrow last steps would make the compiler vectorise the loop before it two lanes wide.
#[inline(never)]
pub fn total(mut lanes: [f32; LANES]) -> f32 {
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] += lanes[lane + width];
        }
    }
    lanes[0]
}

#[inline(always)]
pub fn add(stream: &mut [f32], delta: &[f32]) {
    for (x, delta) in stream.iter_mut().zip(delta) {
        *x += delta;
    }
}

pub fn add_scaled(isa: Isa, sum: &mut [f32], factor: f32, values: &[f32]) {
    isa.compile(
        #[inline(always)]
        || {
            for (sum, value) in sum.iter_mut().zip(values) {
                *sum = factor.mul_add(*value, *sum);
            }
        },
    );
}

/// The length is a multiple of 16.
#[inline(always)]
fn sum_of_squares(x: &[f32]) -> f32 {
    let mut squares = [0.0; LANES];
    for chunk in x.as_chunks::<LANES>().0 {
        for lane in 0..LANES {
            squares[lane] = chunk[lane].mul_add(chunk[lane], squares[lane]);
        }
    }
    total(squares)
}

/// Likewise.
pub fn dot(isa: Isa, a: &[f32], b: &[f32]) -> f32 {
    isa.compile(
        #[inline(always)]
        || {
            let mut sums = [0.0; LANES];
            for (a, b) in a.as_chunks::<LANES>().0.iter().zip(b.as_chunks::<LANES>().0) {
                for lane in 0..LANES {
                    sums[lane] = a[lane].mul_add(b[lane], sums[lane]);
                }
            }
            total(sums)
        },
    )
}

/// What a norm multiplies by.
pub fn inverse_rms(isa: Isa, x: &[f32], epsilon: f32) -> f32 {
    1.0 / (dot(isa, x, x) / x.len() as f32 + epsilon).sqrt()
}

pub fn bend(isa: Isa, bend: Bend, values: &mut [f32]) {
    let Curve { linear, cubic, .. } = Curve::GELU;
    isa.compile(
        #[inline(always)]
        || match bend {
            Bend::None => {}
            Bend::TanhGelu => values.iter_mut().for_each(|x| *x *= sigmoid(*x * cubic.mul_add(*x * *x, linear))),
            Bend::Gelu => values.iter_mut().for_each(|x| *x *= normal_chance(*x)),
        },
    );
}

/// That a standard normal value is under `x`, within 1e-7, by formula 26.2.17 of Abramowitz and Stegun.
#[inline(always)]
fn normal_chance(x: f32) -> f32 {
    let t = 1.0 / 0.231_641_9f32.mul_add(x.abs(), 1.0);
    let series = [-1.821_256, 1.781_477_9, -0.356_563_8, 0.319_381_53]
        .iter()
        .fold(1.330_274_4, |sum, &term| t.mul_add(sum, term));
    let tail = 0.398_942_3 * exp(-0.5 * x * x) * series * t;
    if x < 0.0 { tail } else { 1.0 - tail }
}

/// The indices of the `count` highest values, in their order. Ties go to the lower index, and a NaN comes first.
pub fn highest(mut values: Vec<f32>, count: usize) -> Vec<usize> {
    values.iter_mut().for_each(|value| *value = if value.is_nan() { f32::NAN } else { *value + 0.0 });
    let order = |&a: &usize, &b: &usize| values[b].total_cmp(&values[a]).then(a.cmp(&b));
    let mut indices = Vec::from_iter(0..values.len());
    indices.select_nth_unstable_by(count - 1, order);
    indices.truncate(count);
    indices.sort_unstable_by(order);
    indices
}

/// Written so that a NaN passes through.
#[inline(always)]
pub fn softplus(x: f32) -> f32 {
    match exp(x) {
        // Adding 1 would round most of so small a value away.
        power if x < -5.0 => power * power.mul_add(-0.5, 1.0),
        power if x <= 20.0 => ln(1.0 + power),
        _ => x,
    }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x / (1.0 + exp(-x))
}

/// Written so that a NaN passes through.
pub fn squared_relu(x: &[f32], out: &mut [f32]) {
    for (out, &x) in out.iter_mut().zip(x) {
        *out = if x < 0.0 { 0.0 } else { x * x };
    }
}

/// Multiplies each value by `open` of its gate.
pub fn gate(isa: Isa, x: &mut [f32], gate: &[f32], open: impl Fn(f32) -> f32) {
    isa.compile(
        #[inline(always)]
        || {
            for (x, gate) in x.iter_mut().zip(gate) {
                *x *= open(*gate);
            }
        },
    );
}

/// Gives a vector this Euclidean length, unless it is close to zero.
pub fn rescale(isa: Isa, x: &mut [f32], length: f32) {
    isa.compile(
        #[inline(always)]
        || {
            let scale = length / (sum_of_squares(x) + 1e-6).sqrt();
            for x in x {
                *x *= scale;
            }
        },
    );
}

pub fn normalise(isa: Isa, x: &[f32], gain: &[f32], epsilon: f32, out: &mut [f32]) {
    isa.compile(
        #[inline(always)]
        || {
            let scale = 1.0 / (sum_of_squares(x) / x.len() as f32 + epsilon).sqrt();
            for ((out, x), gain) in out.iter_mut().zip(x).zip(gain) {
                *out = x * scale * gain;
            }
        },
    );
}

pub fn map(isa: Isa, map: Map, x: &mut [f32]) {
    isa.compile(
        #[inline(always)]
        || match map {
            Map::Scale(factor) => x.iter_mut().for_each(|x| *x *= factor),
            Map::Cap(limit) => x.iter_mut().for_each(|x| *x = limit - 2.0 * limit / (exp(*x * (2.0 / limit)) + 1.0)),
        },
    );
}

pub fn glu(isa: Isa, curve: Curve, gate: &[f32], up: &[f32], out: &mut [f32]) {
    isa.compile(
        #[inline(always)]
        || {
            let under = |x: f32| if x > curve.limit { curve.limit } else { x };
            for ((out, &gate), &up) in out.iter_mut().zip(gate).zip(up) {
                let (gate, up) = (under(gate), -under(-under(up)));
                *out = gate / (1.0 + exp(-gate * (curve.cubic * gate).mul_add(gate, curve.linear))) * up;
            }
        },
    );
}

/// `turns` holds each pair's sine and cosine.
pub fn rotate(isa: Isa, head: &mut [f32], turns: &[(f32, f32)], reach: usize) {
    isa.compile(
        #[inline(always)]
        || {
            let (first, second) = head.split_at_mut(reach);
            for ((first, second), &(sin, cos)) in first.iter_mut().zip(second).zip(turns) {
                (*first, *second) = (first.mul_add(cos, -(*second * sin)), second.mul_add(cos, *first * sin));
            }
        },
    );
}

/// As [`Rotation`] says, in place.
pub fn change_basis(isa: Isa, values: &mut [f32], signs: &[f32], block: usize, inverse: bool) {
    let scale = Rotation::scale(block);
    isa.compile(
        #[inline(always)]
        || {
            if !inverse {
                values.iter_mut().zip(signs).for_each(|(value, sign)| *value *= sign);
            }
            // The first butterflies are within a vector, and the compiler needs their strides as constants.
            for lanes in values.as_chunks_mut::<LANES>().0 {
                [1, 2, 4, 8].into_iter().for_each(|stride| butterflies(lanes, stride));
            }
            (LANES.ilog2()..block.ilog2()).for_each(|stage| butterflies(values, 1 << stage));
            for (value, sign) in values.iter_mut().zip(signs) {
                *value *= if inverse { scale * sign } else { scale };
            }
        },
    );
}

#[inline(always)]
fn butterflies(values: &mut [f32], stride: usize) {
    for (early, late) in values.chunks_exact_mut(2 * stride).map(|both| both.split_at_mut(stride)) {
        for (early, late) in early.iter_mut().zip(late) {
            (*early, *late) = (*early + *late, *early - *late);
        }
    }
}

/// Turns scores into softmax masses, and returns their total. Minus infinity pads the length to a multiple of 16.
#[inline(always)]
pub fn exponentiate(scores: &mut [f32]) -> f32 {
    let chunks = scores.as_chunks_mut::<LANES>().0;
    let mut largest = [f32::NEG_INFINITY; LANES];
    for chunk in chunks.iter() {
        for lane in 0..LANES {
            largest[lane] = if chunk[lane] > largest[lane] { chunk[lane] } else { largest[lane] };
        }
    }
    let largest = largest.into_iter().fold(f32::NEG_INFINITY, f32::max);
    for score in chunks.as_flattened_mut() {
        *score = exp(*score - largest);
    }
    let mut totals = [0.0; LANES];
    for chunk in chunks {
        add(&mut totals, chunk);
    }
    total(totals)
}

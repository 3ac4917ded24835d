// The project's `exp` and `ln`, line for line as in src/sampling/math.rs, and sums in a fixed tree.
#pragma once

#define INFINITE float_of(0x7f800000u)
#define LN2_HIGH 0.6933594f
#define LN2_LOW -2.1219444e-4f

INLINE float exact_exp(float x) {
    const float rounder = 12582912.0f;
    float clamped = x > 88.0f ? 88.0f : x;
    float rounded = fma(clamped, 1.44269504088896340736f, rounder);
    float n = rounded - rounder;
    float r = fma(n, -LN2_LOW, fma(n, -LN2_HIGH, clamped));
    float p = fma(r, 1.0f / 5040.0f, 1.0f / 720.0f);
    p = fma(p, r, 1.0f / 120.0f);
    p = fma(p, r, 1.0f / 24.0f);
    p = fma(p, r, 1.0f / 6.0f);
    p = fma(p, r, 0.5f);
    p = fma(p, r, 1.0f);
    p = fma(p, r, 1.0f);
    float power = float_of((bits_of(rounded) << 23) + bits_of(1.0f));
    return x < -87.0f ? 0.0f : p * power;
}

INLINE float exact_ln(float x) {
    int n = int(bits_of(x) - bits_of(0.70710678118654752440f)) >> 23;
    float f = float_of(bits_of(x) - (u32(n) << 23)) - 1.0f;
    float s = f / (2.0f + f);
    float z = s * s;
    float p = fma(z, 2.0f / 9.0f, 2.0f / 7.0f);
    p = fma(p, z, 2.0f / 5.0f);
    p = fma(p, z, 2.0f / 3.0f);
    float ln_m = fma(s, fma(p, z, -f), f);
    return fma(float(n), LN2_HIGH, fma(float(n), LN2_LOW, ln_m));
}

INLINE float sigmoid(float x) { return 1.0f / (1.0f + exact_exp(-x)); }

// Written so that a NaN passes through.
INLINE float coarse_softplus(float x) { return x <= 20.0f ? exact_ln(1.0f + exact_exp(x)) : x; }

// Adding 1 rounds most of a small result away.
INLINE float softplus(float x) {
    const float power = exact_exp(x);
    return x < -5.0f ? power * fma(power, -0.5f, 1.0f) : coarse_softplus(x);
}

// What a gate opens by: `x · sigmoid(linear · x + cubic · x³)`. First it is kept under the `limit`, and what it
// multiplies within that of zero.
struct Curve {
    float linear, cubic, limit;
};

INLINE float opened(Curve curve, float gate, float up) {
    // Written so that a NaN passes through.
    if (gate > curve.limit) gate = curve.limit;
    if (fabs(up) > curve.limit) up = up < 0.0f ? -curve.limit : curve.limit;
    return gate / (1.0f + exact_exp(-gate * fma(curve.cubic * gate, gate, curve.linear))) * up;
}

INLINE float silu_times(float gate, float up) { return gate / (1.0f + exact_exp(-gate)) * up; }

// Written so that a NaN passes through.
INLINE float squared_relu(float x) { return x < 0.0f ? 0.0f : x * x; }

// Every lane gets the same bits.
template <class T> INLINE T warp_sum(T value) {
    UNROLL for (u32 mask = LANES / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
    return value;
}

template <class T> INLINE T warp_max(T value) {
    UNROLL for (u32 mask = LANES / 2; mask > 0; mask /= 2) value = max(value, shuffle_xor(value, mask));
    return value;
}

// The sum over this lane and those before it.
INLINE u64 warp_total_through(u64 value, u32 lane) {
    UNROLL for (u32 distance = 1; distance < LANES; distance *= 2) {
        const u64 earlier = shuffle_up(value, distance);
        if (lane >= distance) value += earlier;
    }
    return value;
}

// What a norm multiplies by.
INLINE float inverse_rms(float squares, u32 count, float epsilon) {
    return 1.0f / sqrt(squares / float(count) + epsilon);
}

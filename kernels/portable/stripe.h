// A row that one block keeps in registers.
#pragma once

#define STRIPE_THREADS 512u
#define STRIPE_QUADS 3u

// A thread's columns of a row. Past its end, a thread repeats the last quad, and drops it.
struct Stripe {
    Quad quads[STRIPE_QUADS];
};

INLINE u32 stripe_column(Place at, u32 quad) { return 4 * (quad * STRIPE_THREADS + at.thread_id); }

// Over the block. Each sum has its own `warps`, so that one barrier serves it.
INLINE float stripe_sum(float value, Place at, LOCAL float* warps) {
    value = warp_sum(value);
    if (at.lane() == 0) warps[at.warp()] = value;
    block_barrier();
    return warp_sum(at.lane() < STRIPE_THREADS / LANES ? warps[at.lane()] : 0.0f);
}

INLINE float add_stripe_squares(float sum, const THREAD Stripe& x, u32 width, Place at) {
    UNROLL for (u32 q = 0; q < STRIPE_QUADS; q++) {
        if (stripe_column(at, q) < width) sum = add_squares(sum, x.quads[q]);
    }
    return sum;
}

// What the row's norm multiplies by.
INLINE float stripe_factor(const THREAD Stripe& x, u32 width, float epsilon, Place at, LOCAL float* warps) {
    return inverse_rms(stripe_sum(add_stripe_squares(0.0f, x, width, at), at, warps), width, epsilon);
}

INLINE Stripe load_stripe(DEVICE const float* row, u32 width, Place at) {
    Stripe x;
    UNROLL for (u32 q = 0; q < STRIPE_QUADS; q++) x.quads[q] = load_quad(row + min(stripe_column(at, q), width - 4));
    return x;
}

// The same from column `first` of a projection.
INLINE Stripe read_stripe(Projection from, u32 row, u32 first, u32 width, Place at) {
    Stripe x;
    UNROLL for (u32 q = 0; q < STRIPE_QUADS; q++) {
        x.quads[q] = read_projection(from, row, first + min(stripe_column(at, q), width - 4));
    }
    return x;
}

INLINE void add_scaled_stripe(THREAD Stripe& sum, float factor, const THREAD Stripe& x) {
    UNROLL for (u32 i = 0; i < 4 * STRIPE_QUADS; i++) {
        sum.quads[i / 4].v[i % 4] = fma(factor, x.quads[i / 4].v[i % 4], sum.quads[i / 4].v[i % 4]);
    }
}

// Gains are read once a pass, and so are never in a cache. An absent one is null.
INLINE void warm_stripe(DEVICE const float* gain, u32 width, Place at) {
    if (gain && 32 * at.thread_id < width) warm_line(gain + 32 * at.thread_id);
}

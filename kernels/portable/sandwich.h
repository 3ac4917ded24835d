// Everything between two sublayers that have norms on both sides, as `Sandwich` in src/program/sandwich.rs describes.
// One block a row, which stays in registers throughout.
#pragma once

#define SANDWICH_BRANCHES 2u
#define SANDWICH_OUTS 3u

struct SandwichArgs {
    DEVICE const u32* rows;
    DEVICE float* stream;
    // A branch that is absent has no slices, and an absent gain or scalar is null.
    Projection branches[SANDWICH_BRANCHES];
    DEVICE const float* branch_gains[SANDWICH_BRANCHES];
    DEVICE const float *gain, *scalar;
    // The first is always there.
    Activation outs[SANDWICH_OUTS];
    DEVICE const float* out_gains[SANDWICH_OUTS];
    float epsilon;
};

#define SANDWICH_THREADS 512u
#define SANDWICH_QUADS 3u

// Each norm has its own, so that one barrier serves it.
struct NormSquares {
    float of[SANDWICH_BRANCHES + 2][SANDWICH_THREADS / LANES];
};

// A thread's columns of a row. Past its end, a thread repeats the last quad, and drops it.
struct Stripe {
    Quad quads[SANDWICH_QUADS];
};

INLINE u32 stripe_column(Place at, u32 quad) { return 4 * (quad * SANDWICH_THREADS + at.thread_id); }

// What the row's norm multiplies by.
INLINE float stripe_factor(const THREAD Stripe& x, u32 width, float epsilon, Place at, LOCAL float* warps) {
    float squares = 0.0f;
    UNROLL for (u32 q = 0; q < SANDWICH_QUADS; q++) {
        if (stripe_column(at, q) < width) squares = add_squares(squares, x.quads[q]);
    }
    squares = warp_sum(squares);
    if (at.lane() == 0) warps[at.warp()] = squares;
    block_barrier();
    return inverse_rms(warp_sum(at.lane() < SANDWICH_THREADS / LANES ? warps[at.lane()] : 0.0f), width, epsilon);
}

INLINE Stripe load_stripe(DEVICE const float* row, u32 width, Place at) {
    Stripe x;
    UNROLL for (u32 q = 0; q < SANDWICH_QUADS; q++) x.quads[q] = load_quad(row + min(stripe_column(at, q), width - 4));
    return x;
}

// Gains are read once a pass, and so are never in a cache. An absent one is null.
INLINE void warm_stripe(DEVICE const float* gain, u32 width, Place at) {
    if (gain && 32 * at.thread_id < width) warm_line(gain + 32 * at.thread_id);
}

// Adds `x` to `sum`, through a norm if there is a gain.
INLINE void add_stripe(THREAD Stripe& sum, Stripe x, DEVICE const float* gain, u32 width, float epsilon, Place at,
                       LOCAL float* warps) {
    if (gain) {
        const Stripe gains = load_stripe(gain, width, at);
        const float factor = stripe_factor(x, width, epsilon, at, warps);
        UNROLL for (u32 q = 0; q < SANDWICH_QUADS; q++) x.quads[q] = normalised(x.quads[q], factor, gains.quads[q]);
    }
    UNROLL for (u32 i = 0; i < 4 * SANDWICH_QUADS; i++) sum.quads[i / 4].v[i % 4] += x.quads[i / 4].v[i % 4];
}

KERNEL_SHARING(sandwich, SandwichArgs, SANDWICH_THREADS, NormSquares) {
    const u32 width = args.outs[0].width;
    if (at.row >= *args.rows) return;
    DEVICE float* stream = args.stream + u64(at.row) * width;
    const float scalar = args.scalar ? *args.scalar : 1.0f;
    warm_stripe(args.gain, width, at);
    UNROLL for (u32 b = 0; b < SANDWICH_BRANCHES; b++) warm_stripe(args.branch_gains[b], width, at);
    UNROLL for (u32 o = 0; o < SANDWICH_OUTS; o++) warm_stripe(args.out_gains[o], width, at);
    await_inputs();

    Stripe x = load_stripe(stream, width, at), sum = {}, branches[SANDWICH_BRANCHES];
    UNROLL for (u32 i = 0; i < SANDWICH_BRANCHES * SANDWICH_QUADS; i++) {
        const u32 b = i / SANDWICH_QUADS, q = i % SANDWICH_QUADS;
        branches[b].quads[q] = read_projection(args.branches[b], at.row, min(stripe_column(at, q), width - 4));
    }
    UNROLL for (u32 b = 0; b < SANDWICH_BRANCHES; b++) {
        add_stripe(sum, branches[b], args.branch_gains[b], width, args.epsilon, at, shared.of[b]);
    }
    add_stripe(x, sum, args.gain, width, args.epsilon, at, shared.of[SANDWICH_BRANCHES]);
    UNROLL for (u32 i = 0; i < 4 * SANDWICH_QUADS; i++) x.quads[i / 4].v[i % 4] *= scalar;

    // All are loaded before the first store, which the compiler would not move a load past.
    Stripe gains[SANDWICH_OUTS];
    UNROLL for (u32 o = 0; o < SANDWICH_OUTS; o++) {
        gains[o] = load_stripe(args.out_gains[o] ? args.out_gains[o] : args.out_gains[0], width, at);
    }
    const float factor = stripe_factor(x, width, args.epsilon, at, shared.of[SANDWICH_BRANCHES + 1]);
    UNROLL for (u32 q = 0; q < SANDWICH_QUADS; q++) {
        const u32 column = stripe_column(at, q);
        if (column >= width) break;
        *(DEVICE Quad*)(stream + column) = x.quads[q];
        UNROLL for (u32 o = 0; o < SANDWICH_OUTS; o++) {
            if (!args.out_gains[o]) break;
            *activation_at(args.outs[o], at.row, column) = rounded(normalised(x.quads[q], factor, gains[o].quads[q]));
        }
    }
}

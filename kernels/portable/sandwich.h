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

// Each norm has its own, so that one barrier serves it.
struct NormSquares {
    float of[SANDWICH_BRANCHES + 2][STRIPE_THREADS / LANES];
};

// Adds `x` to `sum`, through a norm if there is a gain.
INLINE void add_stripe(THREAD Stripe& sum, Stripe x, DEVICE const float* gain, u32 width, float epsilon, Place at,
                       LOCAL float* warps) {
    if (gain) {
        const Stripe gains = load_stripe(gain, width, at);
        const float factor = stripe_factor(x, width, epsilon, at, warps);
        UNROLL for (u32 q = 0; q < STRIPE_QUADS; q++) x.quads[q] = normalised(x.quads[q], factor, gains.quads[q]);
    }
    UNROLL for (u32 i = 0; i < 4 * STRIPE_QUADS; i++) sum.quads[i / 4].v[i % 4] += x.quads[i / 4].v[i % 4];
}

KERNEL_SHARING(sandwich, SandwichArgs, STRIPE_THREADS, NormSquares) {
    const u32 width = args.outs[0].width;
    if (at.row >= *args.rows) return;
    DEVICE float* stream = args.stream + u64(at.row) * width;
    const float scalar = args.scalar ? *args.scalar : 1.0f;
    warm_stripe(args.gain, width, at);
    UNROLL for (u32 b = 0; b < SANDWICH_BRANCHES; b++) warm_stripe(args.branch_gains[b], width, at);
    UNROLL for (u32 o = 0; o < SANDWICH_OUTS; o++) warm_stripe(args.out_gains[o], width, at);
    await_inputs();

    Stripe x = load_stripe(stream, width, at), sum = {}, branches[SANDWICH_BRANCHES];
    UNROLL for (u32 b = 0; b < SANDWICH_BRANCHES; b++) {
        branches[b] = read_stripe(args.branches[b], at.row, 0, width, at);
    }
    UNROLL for (u32 b = 0; b < SANDWICH_BRANCHES; b++) {
        add_stripe(sum, branches[b], args.branch_gains[b], width, args.epsilon, at, shared.of[b]);
    }
    add_stripe(x, sum, args.gain, width, args.epsilon, at, shared.of[SANDWICH_BRANCHES]);
    UNROLL for (u32 i = 0; i < 4 * STRIPE_QUADS; i++) x.quads[i / 4].v[i % 4] *= scalar;

    // All are loaded before the first store, which the compiler would not move a load past.
    Stripe gains[SANDWICH_OUTS];
    UNROLL for (u32 o = 0; o < SANDWICH_OUTS; o++) {
        gains[o] = load_stripe(args.out_gains[o] ? args.out_gains[o] : args.out_gains[0], width, at);
    }
    const float factor = stripe_factor(x, width, args.epsilon, at, shared.of[SANDWICH_BRANCHES + 1]);
    UNROLL for (u32 q = 0; q < STRIPE_QUADS; q++) {
        const u32 column = stripe_column(at, q);
        if (column >= width) break;
        *(DEVICE Quad*)(stream + column) = x.quads[q];
        UNROLL for (u32 o = 0; o < SANDWICH_OUTS; o++) {
            if (!args.out_gains[o]) break;
            *activation_at(args.outs[o], at.row, column) = rounded(normalised(x.quads[q], factor, gains[o].quads[q]));
        }
    }
}

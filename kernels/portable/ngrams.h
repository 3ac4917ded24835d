// How the streams take in a row's n-gram embeddings, as `NGram` in src/program/ngrams.rs describes.
#pragma once

struct RecallArgs {
    DEVICE const Pass* pass;
    DEVICE float* streams;
    DEVICE const float *key_gain, *gain;
    Activation query;
    Projection key, value;
    Notes notes;
    float key_epsilon, epsilon;
};

// One block for each stream of a row.
KERNEL_SHARING(recall_ngrams, RecallArgs, STRIPE_THREADS, StripeSums) {
    const u32 width = args.value.width, first = at.part * width;
    if (at.row >= args.pass->rows) return;
    DEVICE float* stream = args.streams + u64(at.row) * STREAMS * width + first;
    const u32 address = rows_of(args.pass)[at.row].address;
    const Stripe key_gains = load_stripe(args.key_gain + first, width, at);
    const Stripe gains = load_stripe(args.gain + first, width, at);
    await_inputs();
    Stripe x = load_stripe(stream, width, at), taken = {};
    const Stripe key = read_stripe(args.key, at.row, first, width, at);
    const Stripe value = read_stripe(args.value, at.row, 0, width, at);
    const float key_factor = stripe_factor(key, width, args.key_epsilon, at, shared.of[0]);
    float product = 0.0f;
    UNROLL for (u32 q = 0; q < STRIPE_QUADS; q++) {
        const u32 column = stripe_column(at, q);
        if (column >= width) break;
        const Quad own = normalised(key.quads[q], key_factor, key_gains.quads[q]);
        const Quad query = widened(*activation_at(args.query, at.row, first + column));
        UNROLL for (u32 i = 0; i < 4; i++) product = fma(own.v[i], query.v[i], product);
    }
    product = stripe_sum(product, at, shared.of[1]) / sqrt(float(width));
    // Written so that a NaN passes through.
    const float root = sqrt(fabs(product) < 1e-6f ? 1e-6f : fabs(product));
    add_scaled_stripe(taken, sigmoid(product < 0.0f ? -root : root), value);
    add_scaled_stripe(x, 1.0f, taken);
    const float factor = stripe_factor(taken, width, args.epsilon, at, shared.of[2]);
    UNROLL for (u32 q = 0; q < STRIPE_QUADS; q++) {
        const u32 column = stripe_column(at, q);
        if (column >= width) break;
        *(DEVICE Quad*)(stream + column) = x.quads[q];
        *note_at(args.notes, address, first + column) = rounded(normalised(taken.quads[q], factor, gains.quads[q]));
    }
}

struct EchoArgs {
    DEVICE const Pass* pass;
    DEVICE float* streams;
    // A quad for each channel, the oldest first.
    DEVICE const Quad* taps;
    Notes notes;
};

// The positions between two taps.
#define ECHO_STEP 3u

KERNEL(echo_ngrams, EchoArgs, COLUMN_THREADS) {
    const u32 column = 4 * (at.part * COLUMN_THREADS + at.thread_id);
    if (at.row >= args.pass->rows || column >= args.notes.width) return;
    const Trail trail = trail_of(args.pass, at.row);
    Quad taps[4], sums = {};
    UNROLL for (u32 i = 0; i < 4; i++) taps[i] = args.taps[column + i];
    await_inputs();
    DEVICE float* own = args.streams + u64(at.row) * args.notes.width + column;
    Quad x = load_quad(own);
    UNROLL for (u32 age = 0; age < 4; age++) {
        if (ECHO_STEP * age > trail.row.position) break;
        const Quad note = widened(*note_at(args.notes, trail.address(trail.row.position - ECHO_STEP * age), column));
        UNROLL for (u32 i = 0; i < 4; i++) sums.v[i] = fma(taps[i].v[3 - age], note.v[i], sums.v[i]);
    }
    UNROLL for (u32 i = 0; i < 4; i++) x.v[i] += silu_times(sums.v[i], 1.0f);
    *(DEVICE Quad*)own = x;
}

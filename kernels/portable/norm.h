// Adds a projection to the residual stream and normalises it. One block a row.
#pragma once

struct AddNormArgs {
    DEVICE const u32* rows;
    DEVICE float* stream;
    DEVICE const float* gain;
    // With no slices, nothing is added.
    Projection delta;
    Activation out;
    float epsilon;
};

#define NORM_THREADS 512u
// The quads that a thread keeps in registers. A wider row is read twice.
#define NORM_KEPT 3u

INLINE Quad stream_plus_delta(DEVICE const float* stream, Projection delta, u32 row, u32 column) {
    Quad x = load_quad(stream + column);
    const Quad more = read_projection(delta, row, column);
    UNROLL for (u32 i = 0; i < 4; i++) x.v[i] += more.v[i];
    return x;
}

struct WarpSquares {
    float of[NORM_THREADS / LANES];
};

INLINE void add_and_normalise(ARGUMENT const AddNormArgs& args, Place at, LOCAL WarpSquares& shared) {
    const u32 width = args.out.width, step = 4 * NORM_THREADS, first = 4 * at.thread_id;
    if (at.row >= *args.rows) return;
    DEVICE float* stream = args.stream + u64(at.row) * width;

    // A thread past the end repeats the last quad and drops it, so that no branch separates the loads.
    Quad kept[NORM_KEPT], gain[NORM_KEPT];
    UNROLL for (u32 i = 0; i < NORM_KEPT; i++) gain[i] = load_quad(args.gain + min(first + i * step, width - 4));
    await_inputs();
    UNROLL for (u32 i = 0; i < NORM_KEPT; i++) {
        kept[i] = stream_plus_delta(stream, args.delta, at.row, min(first + i * step, width - 4));
    }

    float squares = 0.0f;
    UNROLL for (u32 i = 0; i < NORM_KEPT; i++) {
        if (first + i * step < width) squares = add_squares(squares, kept[i]);
    }
    for (u32 column = first + NORM_KEPT * step; column < width; column += step) {
        Quad x = stream_plus_delta(stream, args.delta, at.row, column);
        *(DEVICE Quad*)(stream + column) = x;
        squares = add_squares(squares, x);
    }
    squares = warp_sum(squares);
    if (at.lane() == 0) shared.of[at.warp()] = squares;
    block_barrier();
    squares = warp_sum(at.lane() < NORM_THREADS / LANES ? shared.of[at.lane()] : 0.0f);
    const float factor = inverse_rms(squares, width, args.epsilon);

    UNROLL for (u32 i = 0; i < NORM_KEPT; i++) {
        const u32 column = first + i * step;
        if (column >= width) break;
        *(DEVICE Quad*)(stream + column) = kept[i];
        *activation_at(args.out, at.row, column) = rounded(normalised(kept[i], factor, gain[i]));
    }
    for (u32 column = first + NORM_KEPT * step; column < width; column += step) {
        Quad x = normalised(load_quad(stream + column), factor, load_quad(args.gain + column));
        *activation_at(args.out, at.row, column) = rounded(x);
    }
}

// With registers for all of its loads at once.
KERNEL_SHARING(add_norm, AddNormArgs, NORM_THREADS, WarpSquares) { add_and_normalise(args, at, shared); }

// Two blocks of this fit together, or one beside a matmul's.
KERNEL_SHARING(add_norm_lean, AddNormArgs, FITTING(2, NORM_THREADS), WarpSquares) {
    add_and_normalise(args, at, shared);
}

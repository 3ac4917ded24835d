// Scales a stream, or caps the logits, in place. One thread for four columns of a row.
#pragma once

struct MapArgs {
    DEVICE const u32* rows;
    // Of one slice, whose rows are padded to whole quads.
    Projection values;
    // With no `limit`, a value is multiplied by `factor`. With one, it becomes `limit · tanh(x · factor / 2)`.
    float factor, limit;
};

#define MAP_THREADS 256u

KERNEL(map_values, MapArgs, MAP_THREADS) {
    const u32 column = 4 * (at.part * MAP_THREADS + at.thread_id);
    if (at.row >= *args.rows || column >= args.values.width) return;
    await_inputs();
    DEVICE Quad* place = (DEVICE Quad*)(args.values.values + u64(at.row) * args.values.row_stride + column);
    Quad x = *place;
    UNROLL for (u32 i = 0; i < 4; i++) {
        x.v[i] *= args.factor;
        if (args.limit > 0.0f) x.v[i] = args.limit - 2.0f * args.limit / (exact_exp(x.v[i]) + 1.0f);
    }
    *place = x;
}

// As `Bend` in src/program/pictures.rs.
enum Bend { UNBENT, TANH_GELU, GELU };

struct SumArgs {
    DEVICE const u32* rows;
    Columns input, out;
    // It has no slices, and the bias is null, if there is none.
    Projection delta;
    DEVICE const float* bias;
    Curve tanh_gelu;
    u32 width, bend;
};

// That a standard normal value is under `x`, within 1e-7, by formula 26.2.17 of Abramowitz and Stegun.
INLINE float normal_chance(float x) {
    const float t = 1.0f / fma(0.2316419f, fabs(x), 1.0f);
    const float series = fma(t, fma(t, fma(t, fma(t, 1.3302744f, -1.821256f), 1.7814779f), -0.3565638f), 0.31938153f);
    const float tail = 0.3989423f * exact_exp(-0.5f * x * x) * series * t;
    return x < 0.0f ? tail : 1.0f - tail;
}

KERNEL(sum_values, SumArgs, MAP_THREADS) {
    const u32 column = 4 * (at.part * MAP_THREADS + at.thread_id);
    if (at.row >= *args.rows || column >= args.width) return;
    Quad bias = {};
    if (args.bias) bias = load_quad(args.bias + column);
    await_inputs();
    Quad x = read_columns(args.input, at.row, column);
    const Quad delta = read_projection(args.delta, at.row, column);
    UNROLL for (u32 i = 0; i < 4; i++) {
        x.v[i] = x.v[i] + delta.v[i] + bias.v[i];
        if (args.bend == TANH_GELU) x.v[i] = opened(args.tanh_gelu, x.v[i], 1.0f);
        if (args.bend == GELU) x.v[i] *= normal_chance(x.v[i]);
    }
    write_columns(args.out, at.row, column, x);
}

// The norms that follow a recurrent layer, with its gate.
#pragma once

struct GatedNormArgs {
    DEVICE const u32* rows;
    DEVICE const float* input;
    DEVICE const float* gain;
    Projection gate;
    Activation out;
    u32 head_dim;
    float epsilon;
    // Whether a head's gate opens by its sigmoid, and not by SiLU.
    u32 by_sigmoid;
};

#define GATED_NORM_THREADS 128u

// One warp for a head of up to 128 values.
KERNEL(gated_norm, GatedNormArgs, GATED_NORM_THREADS) {
    const u32 head = at.part * (GATED_NORM_THREADS / LANES) + at.warp();
    if (at.row >= *args.rows || head * args.head_dim >= args.out.width) return;
    // A lane past the end repeats the last quad and drops it.
    const bool inside = 4 * at.lane() < args.head_dim;
    const u32 offset = min(4 * at.lane(), args.head_dim - 4), column = head * args.head_dim + offset;
    const Quad gain = load_quad(args.gain + offset);
    await_inputs();
    Quad x = load_quad(args.input + u64(at.row) * args.out.width + column);
    const Quad gate = read_projection(args.gate, at.row, column);
    x = normalised(x, inverse_rms(warp_sum(inside ? add_squares(0.0f, x) : 0.0f), args.head_dim, args.epsilon), gain);
    UNROLL for (u32 i = 0; i < 4; i++) x.v[i] *= (args.by_sigmoid ? 1.0f : gate.v[i]) / (1.0f + exact_exp(-gate.v[i]));
    if (inside) *activation_at(args.out, at.row, column) = rounded(x);
}

// The quads of a group that a lane has in flight together. It keeps them, unless the group is longer.
#define GROUP_QUADS 4u

struct GroupQuads {
    Quad of[GROUP_QUADS];
};

// Past the `end`, a lane repeats the last quad.
INLINE u32 group_column(u32 first, u32 quad, u32 end) { return min(first + 4 * LANES * quad, end - 4); }

INLINE GroupQuads gated_inputs(ARGUMENT const GatedNormArgs& args, u32 row, u32 first, u32 end) {
    GroupQuads x, gates;
    UNROLL for (u32 q = 0; q < GROUP_QUADS; q++) {
        x.of[q] = load_quad(args.input + u64(row) * args.out.width + group_column(first, q, end));
        gates.of[q] = read_projection(args.gate, row, group_column(first, q, end));
    }
    UNROLL for (u32 i = 0; i < 4 * GROUP_QUADS; i++) {
        x.of[i / 4].v[i % 4] = silu_times(gates.of[i / 4].v[i % 4], x.of[i / 4].v[i % 4]);
    }
    return x;
}

// The gate comes first here, and the gain is as wide as the row. One warp for a group of `head_dim` values.
KERNEL(group_norm, GatedNormArgs, GATED_NORM_THREADS) {
    const u32 start = (at.part * (GATED_NORM_THREADS / LANES) + at.warp()) * args.head_dim, end = start + args.head_dim;
    if (at.row >= *args.rows || start >= args.out.width) return;
    const u32 own = start + 4 * at.lane(), batch = 4 * LANES * GROUP_QUADS;
    for (u32 column = own; column < end; column += 4 * LANES) warm_line(args.gain + column);
    await_inputs();
    GroupQuads x = {};
    float squares = 0.0f;
    ROLLED for (u32 first = own; first < end; first += batch) {
        x = gated_inputs(args, at.row, first, end);
        UNROLL for (u32 q = 0; q < GROUP_QUADS; q++) {
            if (first + 4 * LANES * q < end) squares = add_squares(squares, x.of[q]);
        }
    }
    const float factor = inverse_rms(warp_sum(squares), args.head_dim, args.epsilon);
    ROLLED for (u32 first = own; first < end; first += batch) {
        if (args.head_dim > batch) x = gated_inputs(args, at.row, first, end);
        UNROLL for (u32 q = 0; q < GROUP_QUADS; q++) {
            x.of[q] = normalised(x.of[q], factor, load_quad(args.gain + group_column(first, q, end)));
        }
        UNROLL for (u32 q = 0; q < GROUP_QUADS; q++) {
            const u32 column = first + 4 * LANES * q;
            if (column < end) *activation_at(args.out, at.row, column) = rounded(x.of[q]);
        }
    }
}

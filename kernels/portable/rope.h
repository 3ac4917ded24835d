// Normalises and rotates each query and key head, and stores keys and values. One warp for a head of a row.
#pragma once

struct RopeStoreArgs {
    DEVICE const Pass* pass;
    Projection query, key, value;
    // Null where a head has no norm.
    DEVICE const float *query_gain, *key_gain;
    Turns turns;
    // Rows of bf16 heads.
    DEVICE u16* out;
    State state;
    // Values have no norm if theirs is zero.
    float query_epsilon, key_epsilon, value_epsilon;
    // The first `pairs` dimensions turn with those `reach` further on.
    u32 pairs, reach;
};

#define ROPE_WARPS 4u

// A lane has up to `HEAD_QUADS` quads of a head.
template <u32 HEAD_QUADS> struct WarpHeads {
    Quad of[ROPE_WARPS][HEAD_QUADS * LANES];
};

template <u32 HEAD_QUADS>
INLINE void place_head(ARGUMENT const RopeStoreArgs& args, Place at, LOCAL WarpHeads<HEAD_QUADS>& shared) {
    const u32 dim = args.state.head_dim, query_heads = args.query.width / dim, pairs = args.pairs, reach = args.reach;
    const u32 task = at.part * ROPE_WARPS + at.warp();
    if (at.row >= args.pass->rows || task >= query_heads + args.key.width / dim) return;
    const bool is_key = task >= query_heads;
    const u32 head = is_key ? task - query_heads : task;
    const Row row = rows_of(args.pass)[at.row];
    DEVICE const float* gain = is_key ? args.key_gain : args.query_gain;
    const Spot spot = spot_of(args.pass, row, row.position);

    Quad sines[HEAD_QUADS] = {}, cosines[HEAD_QUADS] = {}, x[HEAD_QUADS] = {}, value[HEAD_QUADS] = {};
    UNROLL for (u32 q = 0; q < HEAD_QUADS; q++) {
        const u32 column = 4 * (q * LANES + at.lane()), pair = column < reach ? column : column - reach;
        if (gain && column < dim) warm_line(gain + column);
        if (pair >= pairs) continue;
        sines[q] = turn_quad(args.turns, pairs, spot, pair, 0);
        cosines[q] = turn_quad(args.turns, pairs, spot, pair, pairs);
    }
    await_inputs();

    float squares = 0.0f, value_squares = 0.0f;
    u32 overflows = 0;
    UNROLL for (u32 q = 0; q < HEAD_QUADS; q++) {
        const u32 column = 4 * (q * LANES + at.lane());
        if (column >= dim) continue;
        if (is_key) {
            x[q] = read_projection(args.key, at.row, head * dim + column);
            value[q] = read_projection(args.value, at.row, head * dim + column);
        } else {
            x[q] = read_projection(args.query, at.row, head * dim + column);
        }
        squares = add_squares(squares, x[q]);
        value_squares = add_squares(value_squares, value[q]);
        UNROLL for (u32 i = 0; i < 4; i++) overflows += !(fabs(value[q].v[i]) < VALUE_LIMIT);
    }
    // Rows that must not see this one multiply its value by zero, so a value is always stored finite. A NaN key
    // carries the fault to the rows that do see it.
    const bool faulty = warp_sum(overflows) > 0;

    const float epsilon = is_key ? args.key_epsilon : args.query_epsilon;
    const float factor = gain ? inverse_rms(warp_sum(squares), dim, epsilon) : 1.0f;
    const bool has_norm = args.value_epsilon > 0.0f;
    const float shrink = has_norm ? inverse_rms(warp_sum(value_squares), dim, args.value_epsilon) : 1.0f;
    UNROLL for (u32 q = 0; q < HEAD_QUADS; q++) {
        const u32 column = 4 * (q * LANES + at.lane());
        if (column >= dim) continue;
        if (gain) x[q] = normalised(x[q], factor, load_quad(gain + column));
        UNROLL for (u32 i = 0; i < 4; i++) value[q].v[i] *= shrink;
        shared.of[at.warp()][column / 4] = x[q];
    }
    warp_barrier();

    DEVICE u16* query_out = args.out + (u64(at.row) * query_heads + head) * dim;
    const Destination out = destination(args.state, row.address, head, is_key, query_out);
    UNROLL for (u32 q = 0; q < HEAD_QUADS; q++) {
        const u32 column = 4 * (q * LANES + at.lane());
        if (column >= dim) continue;
        const bool leads = column < reach;
        if ((leads ? column : column - reach) < pairs) {
            const Quad partner = shared.of[at.warp()][(leads ? column + reach : column - reach) / 4];
            UNROLL for (u32 i = 0; i < 4; i++) {
                x[q].v[i] = fma(x[q].v[i], cosines[q].v[i], (leads ? -partner.v[i] : partner.v[i]) * sines[q].v[i]);
            }
        }
        out.store(column, x[q], value[q], faulty);
    }
}

// For heads of up to 256, and of 512.
KERNEL_SHARING(rope_store, RopeStoreArgs, ROPE_WARPS * LANES, WarpHeads<2>) { place_head<2>(args, at, shared); }
KERNEL_SHARING(rope_store_wide, RopeStoreArgs, ROPE_WARPS * LANES, WarpHeads<4>) { place_head<4>(args, at, shared); }

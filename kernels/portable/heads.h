// Normalises and turns heads. One block a head.
#pragma once

#define HEAD_THREADS 1024u
// Of a head that turns, and of a pool.
#define WIDEST_KEY 512u

// As `Pairs` in src/program/notes.rs.
enum Partners { APART, TRAILING, TRAILING_BACK };

struct Finish {
    // Either may be null. With a bias, the mean is taken off first.
    DEVICE const float *gain, *bias;
    Turns turns;
    // There is no norm if it is zero.
    float epsilon;
    u32 dim, pairs, reach, pairing;
};

struct HeadWork {
    // Each use has its own, so that one barrier serves it.
    float sums[2][HEAD_THREADS / LANES];
    Quad unturned[WIDEST_KEY / 4];
};

INLINE float head_sum(float value, u32 dim, Place at, LOCAL float* warps) {
    value = warp_sum(4 * at.thread_id < dim ? value : 0.0f);
    if (at.lane() == 0) warps[at.warp()] = value;
    block_barrier();
    return warp_sum(4 * LANES * at.lane() < dim ? warps[at.lane()] : 0.0f);
}

// A thread past the head's end repeats the last quad, and drops it.
INLINE u32 head_column(Place at, u32 dim) { return min(4 * at.thread_id, dim - 4); }

INLINE Quad normalised_head(Quad x, ARGUMENT const Finish& how, Place at, LOCAL HeadWork& work) {
    Quad gain = {{1.0f, 1.0f, 1.0f, 1.0f}}, bias = {};
    if (how.gain) gain = load_quad(how.gain + head_column(at, how.dim));
    if (how.bias) {
        bias = load_quad(how.bias + head_column(at, how.dim));
        const float sum = head_sum((x.v[0] + x.v[1]) + (x.v[2] + x.v[3]), how.dim, at, work.sums[0]);
        UNROLL for (u32 i = 0; i < 4; i++) x.v[i] -= sum / float(how.dim);
    }
    const float squares = head_sum(add_squares(0.0f, x), how.dim, at, work.sums[1]);
    x = normalised(x, inverse_rms(squares, how.dim, how.epsilon), gain);
    UNROLL for (u32 i = 0; i < 4; i++) x.v[i] += bias.v[i];
    return x;
}

INLINE Quad turned_head(Quad x, ARGUMENT const Finish& how, Spot spot, Place at, LOCAL HeadWork& work) {
    const u32 column = head_column(at, how.dim), pairs = how.pairs;
    if (how.pairing == APART) {
        if (4 * at.thread_id < how.dim) work.unturned[at.thread_id] = x;
        block_barrier();
        const bool leads = column < how.reach;
        const u32 pair = leads ? column : column - how.reach;
        if (pair >= pairs) return x;
        const Quad partner = work.unturned[(leads ? column + how.reach : pair) / 4];
        const Quad sines = turn_quad(how.turns, pairs, spot, pair, 0);
        const Quad cosines = turn_quad(how.turns, pairs, spot, pair, pairs);
        UNROLL for (u32 i = 0; i < 4; i++) {
            x.v[i] = fma(x.v[i], cosines.v[i], (leads ? -partner.v[i] : partner.v[i]) * sines.v[i]);
        }
    } else if (column + 2 * pairs >= how.dim) {
        DEVICE const float* turns = how.turns.table + u64(spot.time) * 2 * pairs;
        UNROLL for (u32 i = 0; i < 4; i += 2) {
            const u32 pair = (column + i + 2 * pairs - how.dim) / 2;
            const float sine = how.pairing == TRAILING ? turns[pair] : -turns[pair], cosine = turns[pairs + pair];
            const float first = x.v[i], second = x.v[i + 1];
            x.v[i] = fma(first, cosine, -second * sine), x.v[i + 1] = fma(second, cosine, first * sine);
        }
    }
    return x;
}

INLINE Quad finished(Quad x, ARGUMENT const Finish& how, Spot spot, Place at, LOCAL HeadWork& work) {
    if (how.epsilon > 0.0f) x = normalised_head(x, how, at, work);
    if (how.pairs > 0) x = turned_head(x, how, spot, at, work);
    return x;
}

// Its gains and turns are read once a pass, and so are never in a cache.
INLINE void warm_finish(ARGUMENT const Finish& how, Spot spot, Place at) {
    const u32 column = 8 * at.thread_id;
    if (how.gain && column < how.dim) warm_line(how.gain + column);
    if (how.bias && column < how.dim) warm_line(how.bias + column);
    if (column < 2 * how.pairs) warm_line(how.turns.table + u64(spot.time) * 2 * how.pairs + column);
}

struct Preparation {
    DEVICE const Pass* pass;
    Columns input, out;
    Finish finish;
    u32 heads;
    // Whether the rows of `out` are slots, and whether attention reads those.
    u32 to_notes, are_keys;
};

#define MOST_PREPARATIONS 6u

// None reads or writes what another writes.
struct PrepareArgs {
    DEVICE const u32* rows;
    Preparation each[MOST_PREPARATIONS];
};

// A block has at least a thread for each quad of its head, in whole warps.
KERNEL_SHARING(prepare_heads, PrepareArgs, HEAD_THREADS, HeadWork) {
    if (at.row >= *args.rows) return;
    u32 index = 0, head = at.part;
    for (; head >= args.each[index].heads; index++) head -= args.each[index].heads;
    ARGUMENT const Preparation& own = args.each[index];
    const u32 dim = own.finish.dim, column = head * dim + head_column(at, dim);
    const Row row = rows_of(own.pass)[at.row];
    const Spot spot = spot_of(own.pass, row, row.position);
    if (head == 0) warm_finish(own.finish, spot, at);
    await_inputs();
    Quad x = finished(read_columns(own.input, at.row, column), own.finish, spot, at, shared);
    // Rows that must not see a key multiply it by zero, as their value.
    UNROLL for (u32 i = 0; i < 4; i++) x.v[i] = own.are_keys && !(fabs(x.v[i]) < 3e38f) ? 0.0f : x.v[i];
    if (4 * at.thread_id < dim) write_columns(own.out, own.to_notes ? row.address : at.row, column, x);
}

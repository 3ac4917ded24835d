// Normalises and turns heads, whether they come from a buffer or are pooled from notes. One block a head.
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
    Quad pooled[WIDEST_KEY / 4], unturned[WIDEST_KEY / 4];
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

struct PrepareArgs {
    DEVICE const Pass* pass;
    DEVICE const u32* rows;
    Columns input, out;
    Finish finish;
    // Whether the rows of `out` are slots, and whether attention reads those.
    u32 to_notes, are_keys;
};

// A block has a thread for each quad of its head, in whole warps.
KERNEL_SHARING(prepare_heads, PrepareArgs, HEAD_THREADS, HeadWork) {
    const u32 dim = args.finish.dim, column = at.part * dim + head_column(at, dim);
    if (at.row >= *args.rows) return;
    const Row row = rows_of(args.pass)[at.row];
    const Spot spot = spot_of(args.pass, row, row.position);
    await_inputs();
    Quad x = finished(read_columns(args.input, at.row, column), args.finish, spot, at, shared);
    // Rows that must not see a key multiply it by zero, as their value.
    UNROLL for (u32 i = 0; i < 4; i++) x.v[i] = args.are_keys && !(fabs(x.v[i]) < 3e38f) ? 0.0f : x.v[i];
    if (4 * at.thread_id < dim) write_columns(args.out, args.to_notes ? row.address : at.row, column, x);
}

struct PoolArgs {
    // For the stores of the two layers.
    DEVICE const Pass *raw_pass, *pass;
    Notes raw, pools;
    // Null for a mean.
    DEVICE const float* biases;
    Finish finish;
    u32 overlaps;
};

// So many lanes share the positions of a pool, for each quad of it.
#define POOL_LANES 8u

// One position's part in four channels of a pool.
struct Member {
    Quad values, scores;
};

INLINE Member member_of(ARGUMENT const PoolArgs& args, const THREAD Trail& raw, u32 pool, u32 position, u32 column) {
    const u32 group = args.pools.group, address = raw.address(position), to_scores = args.raw.width / 2;
    if (args.overlaps && position >= pool * group) column += args.pools.width;
    Member member{widened(*note_at(args.raw, address, column)), Quad{}};
    if (args.biases) {
        const Quad bias = load_quad(args.biases + position % group * to_scores + column);
        member.scores = widened(*note_at(args.raw, address, to_scores + column));
        UNROLL for (u32 i = 0; i < 4; i++) member.scores.v[i] += bias.v[i];
    }
    return member;
}

#define ACROSS_MEMBERS(mask) UNROLL for (u32 mask = LANES / POOL_LANES; mask < LANES; mask *= 2)

// Each channel's mean, under the softmax of its scores.
INLINE Quad pooled(ARGUMENT const PoolArgs& args, u32 pool, u32 column, Place at) {
    const Trail raw = trail_of(args.raw_pass, at.row);
    const u32 group = args.pools.group, end = (pool + 1) * group;
    const u32 first = (pool - min(pool, args.overlaps)) * group + at.lane() / (LANES / POOL_LANES);
    Quad largest = {{NO_SCORE, NO_SCORE, NO_SCORE, NO_SCORE}}, masses = {}, sums = {};
    for (u32 position = first; position < end; position += POOL_LANES) {
        const Quad scores = member_of(args, raw, pool, position, column).scores;
        UNROLL for (u32 i = 0; i < 4; i++) largest.v[i] = max(largest.v[i], scores.v[i]);
    }
    ACROSS_MEMBERS(mask) {
        UNROLL for (u32 i = 0; i < 4; i++) largest.v[i] = max(largest.v[i], shuffle_xor(largest.v[i], mask));
    }
    for (u32 position = first; position < end; position += POOL_LANES) {
        const Member member = member_of(args, raw, pool, position, column);
        UNROLL for (u32 i = 0; i < 4; i++) {
            const float mass = exact_exp(member.scores.v[i] - largest.v[i]);
            masses.v[i] += mass, sums.v[i] = fma(mass, member.values.v[i], sums.v[i]);
        }
    }
    UNROLL for (u32 i = 0; i < 4; i++) {
        ACROSS_MEMBERS(mask) masses.v[i] += shuffle_xor(masses.v[i], mask), sums.v[i] += shuffle_xor(sums.v[i], mask);
        sums.v[i] /= masses.v[i];
    }
    return sums;
}

// Earlier passes wrote most of a pool's members, which would each be waited for in turn.
INLINE void warm_members(ARGUMENT const PoolArgs& args, u32 pool, Place at) {
    const Trail raw = trail_of(args.raw_pass, at.row);
    const u32 group = args.pools.group, width = args.raw.width, lines = (width + 63) / 64;
    const u32 first = (pool - min(pool, args.overlaps)) * group, count = ((pool + 1) * group - first) * lines;
    for (u32 line = at.thread_id; line < count; line += args.pools.width / 4 * POOL_LANES) {
        const u32 position = first + line / lines, column = line % lines * 64;
        warm_line(note_at(args.raw, raw.address(position), column));
        if (args.biases) warm_line(args.biases + (position % group * width + column) / 2);
    }
}

// A block computes one of a row's recent pools, with `POOL_LANES` threads for each quad.
KERNEL_SHARING(pool_notes, PoolArgs, HEAD_THREADS, HeadWork) {
    if (at.row >= args.pass->rows) return;
    const Notes pools = args.pools;
    const Trail trail = trail_of(args.pass, at.row);
    const u32 pool = trail.first_recent(pools) + at.part, quads = LANES / POOL_LANES;
    const u32 quad = at.warp() * quads + at.lane() % quads, column = head_column(at, pools.width);
    const bool exists = pool < trail.whole_groups(pools);
    if (exists && at.row == 0) warm_members(args, pool, at);
    await_inputs();
    if (!exists) return;
    const Quad mean = pooled(args, pool, 4 * quad, at);
    if (at.lane() < quads) shared.pooled[quad] = mean;
    block_barrier();
    const Spot start = spot_of(args.pass, trail.row, pool * pools.group);
    const u32 position = trail.row.position;
    const RoundedQuad x = rounded(finished(shared.pooled[column / 4], args.finish, start, at, shared));
    if (4 * at.thread_id >= pools.width) return;
    *note_at(pools, trail.pool_address(pools, pool), column) = x;
    if (position == (pool + 1) * pools.group + column / pools.slice) {
        *note_at(pools, trail.row.address, column % pools.slice) = x;
    }
}

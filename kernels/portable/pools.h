// The recent pools of each row. Many blocks find their channels' means, and then one finishes each as a head.
#pragma once

struct Pooling {
    // For the stores of the two layers.
    DEVICE const Pass *raw_pass, *pass;
    Notes raw, pools;
    // Null for a plain mean.
    DEVICE const float* biases;
    // As [row][recent pool][channel].
    DEVICE float* means;
    Finish finish;
    u32 overlaps;
};

// The first takes so many of a row's blocks, and the second any others.
struct PoolArgs {
    Pooling each[2];
    u32 first_parts;
};

INLINE ARGUMENT const Pooling& own_pooling(ARGUMENT const PoolArgs& args, THREAD u32& part) {
    const u32 is_second = part >= args.first_parts;
    part -= is_second * args.first_parts;
    return args.each[is_second];
}

#define MEAN_THREADS 128u
// So many lanes share the positions of a pool, its *members*, for each quad of it.
#define POOL_LANES 8u
// The members of a long pool whose loads a lane has in flight together.
#define POOL_BATCH 16u

INLINE DEVICE float* means_of(ARGUMENT const Pooling& op, u32 row, u32 recent) {
    return op.means + (u64(row) * op.pools.most_recent + recent) * op.pools.width;
}

// Some positions' parts in four channels of a pool.
template <u32 COUNT> struct Members {
    RoundedQuad values[COUNT];
    Quad scores[COUNT];
};

// A lane's, from position `first` on.
template <u32 COUNT>
INLINE Members<COUNT> members_of(ARGUMENT const Pooling& op, Trail raw, u32 pool, u32 first, u32 column) {
    const u32 group = op.pools.group, to_scores = op.raw.width / 2;
    if (op.overlaps && first >= pool * group) column += op.pools.width;
    u32 addresses[COUNT];
    Members<COUNT> members = {};
    UNROLL for (u32 m = 0; m < COUNT; m++) addresses[m] = raw.address(first + m * POOL_LANES);
    UNROLL for (u32 m = 0; m < COUNT; m++) members.values[m] = *note_at(op.raw, addresses[m], column);
    if (!op.biases) return members;
    UNROLL for (u32 m = 0; m < COUNT; m++) {
        const Quad bias = load_quad(op.biases + ((first & (group - 1)) + m * POOL_LANES) * to_scores + column);
        members.scores[m] = widened(*note_at(op.raw, addresses[m], to_scores + column));
        UNROLL for (u32 i = 0; i < 4; i++) members.scores[m].v[i] += bias.v[i];
    }
    return members;
}

#define ACROSS_MEMBERS(mask) UNROLL for (u32 mask = LANES / POOL_LANES; mask < LANES; mask *= 2)

// Each channel's mean, under the softmax of its scores. A `BATCH` lies within one group.
template <u32 BATCH> INLINE Quad pooled(ARGUMENT const Pooling& op, Trail raw, u32 pool, u32 column, Place at) {
    const u32 group = op.pools.group, end = (pool + 1) * group;
    const u32 first = (pool - min(pool, op.overlaps)) * group + at.lane() / (LANES / POOL_LANES);
    Quad largest = {{NO_SCORE, NO_SCORE, NO_SCORE, NO_SCORE}}, masses = {}, sums = {};
    // The largest score is sought backwards, which leaves the first batch at hand for the sums.
    const u32 step = BATCH * POOL_LANES, batches = (end + step - 1 - first) / step;
    Members<BATCH> members = {};
    ROLLED for (u32 batch = batches; batch > 0; batch--) {
        members = members_of<BATCH>(op, raw, pool, first + (batch - 1) * step, column);
        UNROLL for (u32 m = 0; m < BATCH; m++) {
            UNROLL for (u32 i = 0; i < 4; i++) largest.v[i] = max(largest.v[i], members.scores[m].v[i]);
        }
    }
    ACROSS_MEMBERS(mask) {
        UNROLL for (u32 i = 0; i < 4; i++) largest.v[i] = max(largest.v[i], shuffle_xor(largest.v[i], mask));
    }
    ROLLED for (u32 batch = 0; batch < batches; batch++) {
        if (batch > 0) members = members_of<BATCH>(op, raw, pool, first + batch * step, column);
        UNROLL for (u32 m = 0; m < BATCH; m++) {
            const Quad values = widened(members.values[m]);
            UNROLL for (u32 i = 0; i < 4; i++) {
                const float mass = exact_exp(members.scores[m].v[i] - largest.v[i]);
                masses.v[i] += mass, sums.v[i] = fma(mass, values.v[i], sums.v[i]);
            }
        }
    }
    UNROLL for (u32 i = 0; i < 4; i++) {
        ACROSS_MEMBERS(mask) masses.v[i] += shuffle_xor(masses.v[i], mask), sums.v[i] += shuffle_xor(sums.v[i], mask);
        sums.v[i] /= masses.v[i];
    }
    return sums;
}

// Earlier passes wrote most of a pool's members. This thread is the `own` of the pool's `threads`.
INLINE void warm_members(ARGUMENT const Pooling& op, Trail raw, u32 pool, u32 own, u32 threads) {
    const u32 group = op.pools.group, width = op.raw.width, lines = (width + 63) / 64;
    const u32 first = (pool - min(pool, op.overlaps)) * group, count = ((pool + 1) * group - first) * lines;
    for (u32 line = own; line < count; line += threads) {
        const u32 position = first + line / lines, column = line % lines * 64;
        warm_line(note_at(op.raw, raw.address(position), column));
        if (op.biases) warm_line(op.biases + (position % group * width + column) / 2);
    }
}

// `POOL_LANES` threads for each quad of each of a row's recent pools.
KERNEL(weigh_members, PoolArgs, FITTING(3, MEAN_THREADS)) {
    ARGUMENT const Pooling& op = own_pooling(args, at.part);
    if (at.row >= op.pass->rows) return;
    const u32 threads = op.pools.width / 4 * POOL_LANES, index = at.part * MEAN_THREADS + at.thread_id;
    const u32 recent = index / threads, own = index % threads, quads = LANES / POOL_LANES;
    const Trail raw = trail_of(op.raw_pass, at.row);
    const u32 pool = raw.first_recent(op.pools) + recent, column = 4 * (own / LANES * quads + at.lane() % quads);
    const bool exists = pool < raw.whole_groups(op.pools);
    // A block that waited for nothing would hold registers that the next matmul needs.
    if (!exists && at.part > 0) return;
    if (exists && at.row == 0) warm_members(op, raw, pool, own, threads);
    await_inputs();
    if (!exists) return;
    const Quad mean = op.pools.group >= POOL_BATCH * POOL_LANES ? pooled<POOL_BATCH>(op, raw, pool, column, at)
                                                                : pooled<1>(op, raw, pool, column, at);
    if (at.lane() < quads) *(DEVICE Quad*)(means_of(op, at.row, recent) + column) = mean;
}

// A block for each of a row's recent pools, with at least a thread for each quad, in whole warps.
KERNEL_SHARING(store_pools, PoolArgs, WIDEST_KEY / 4, HeadWork) {
    ARGUMENT const Pooling& op = own_pooling(args, at.part);
    if (at.row >= op.pass->rows) return;
    const Notes pools = op.pools;
    const Trail trail = trail_of(op.pass, at.row);
    const u32 pool = trail.first_recent(pools) + at.part, column = head_column(at, pools.width);
    const bool exists = pool < trail.whole_groups(pools);
    const Spot start = spot_of(op.pass, trail.row, pool * pools.group);
    if (exists) warm_finish(op.finish, start, at);
    await_inputs();
    if (!exists) return;
    const Quad mean = load_quad(means_of(op, at.row, at.part) + column);
    const RoundedQuad x = rounded(finished(mean, op.finish, start, at, shared));
    if (4 * at.thread_id >= pools.width) return;
    *note_at(pools, trail.pool_address(pools, pool), column) = x;
    if (trail.row.position == (pool + 1) * pools.group + column / pools.slice) {
        *note_at(pools, trail.row.address, column % pools.slice) = x;
    }
}

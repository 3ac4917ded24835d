// Each row's list of keys for sparse attention, as src/program/sparse.rs describes it. The rows come in *waves*, which
// share the room for their scores.
#pragma once

struct ListArgs {
    // The second is attention's, whose rows say where their lists go.
    DEVICE const Pass *pass, *listed;
    // The index's keys, and the pools that are listed. Without those, the chosen groups' positions are.
    Notes keys, pools;
    // Rows of heads.
    DEVICE const float* queries;
    // With no slices, all are 1.
    Projection weights;
    // As [row of the wave][group].
    DEVICE float* scores;
    u32 first_row, most_groups, heads, most;
    // The blocks that score one row.
    u32 parts;
};

#define INDEX_THREADS 256u
#define INDEX_HEADS 64u
// A *team* of so many lanes holds two keys of up to 128 dimensions.
#define INDEX_LANES 4u
#define INDEX_QUADS 8u

struct HeadWeights {
    float of[INDEX_HEADS];
};

KERNEL_SHARING(score_groups, ListArgs, INDEX_THREADS, HeadWeights) {
    const u32 row = args.first_row + at.row, dim = args.keys.width, own = 4 * (at.thread_id % INDEX_LANES);
    const u32 each_block = 2 * INDEX_THREADS / INDEX_LANES;
    await_inputs();
    if (row >= args.pass->rows) return;
    const Trail trail = trail_of(args.pass, row);
    const u32 groups = trail.whole_groups(args.keys);
    if (groups <= args.most || at.part * each_block >= groups) return;
    if (at.thread_id < args.heads) {
        shared.of[at.thread_id] = args.weights.slices > 0 ? read_value(args.weights, row, at.thread_id) : 1.0f;
    }
    block_barrier();

    for (u32 start = at.part * each_block; start < groups; start += args.parts * each_block) {
        const u32 first = start + at.thread_id / INDEX_LANES * 2;
        Quad keys[2][INDEX_QUADS] = {};
        UNROLL for (u32 k = 0; k < 2; k++) {
            // Past the last group, it is scored again and dropped.
            const u32 address = trail.pool_address(args.keys, min(first + k, groups - 1));
            UNROLL for (u32 q = 0; q < INDEX_QUADS; q++) {
                const u32 column = 4 * INDEX_LANES * q + own;
                if (column < dim) keys[k][q] = widened(*note_at(args.keys, address, column));
            }
        }
        float scores[2] = {};
        for (u32 head = 0; head < args.heads; head++) {
            DEVICE const float* query = args.queries + (u64(row) * args.heads + head) * dim;
            float products[2] = {};
            UNROLL for (u32 q = 0; q < INDEX_QUADS; q++) {
                // Past the last dimension, the key is zero.
                const Quad x = load_quad(query + min(4 * INDEX_LANES * q + own, dim - 4));
                UNROLL for (u32 i = 0; i < 8; i++) {
                    products[i % 2] = fma(x.v[i / 2], keys[i % 2][q].v[i / 2], products[i % 2]);
                }
            }
            UNROLL for (u32 k = 0; k < 2; k++) {
                UNROLL for (u32 mask = 1; mask < INDEX_LANES; mask *= 2) products[k] += shuffle_xor(products[k], mask);
                // Written so that a NaN passes through.
                scores[k] = fma(shared.of[head], products[k] < 0.0f ? 0.0f : products[k], scores[k]);
            }
        }
        UNROLL for (u32 k = 0; k < 2; k++) {
            if (own == 0 && first + k < groups) args.scores[u64(at.row) * args.most_groups + first + k] = scores[k];
        }
    }
}

// The sum over the threads before this one.
INLINE u32 total_before(u32 own, LOCAL Workspace& work, Place at) {
    const u64 through = warp_total_through(own, at.lane());
    block_barrier();
    if (at.lane() == LANES - 1) work.of_warp[at.warp()] = through;
    block_barrier();
    return u32(through + warp_sum(at.lane() < at.warp() ? work.of_warp[at.lane()] : 0)) - own;
}

// One block a row. Each thread lists what is chosen of its own run of groups.
KERNEL_SHARING(list_keys, ListArgs, DRAW_THREADS, Workspace) {
    const u32 row = args.first_row + at.row, group = args.keys.group;
    await_inputs();
    if (row >= args.pass->rows || rows_of(args.listed)[row].direct > 0) return;
    DEVICE u32* list = (DEVICE u32*)args.listed + args.listed->tables_at + rows_of(args.listed)[row].detour;
    const Trail trail = trail_of(args.pass, row);
    const u32 groups = trail.whole_groups(args.keys), each = (groups + DRAW_THREADS - 1) / DRAW_THREADS;
    const u32 first = min(at.thread_id * each, groups), end = min(first + each, groups);

    const bool chooses = groups > args.most;
    const Tokens scored{args.scores + u64(at.row) * args.most_groups, nullptr, groups, 0};
    u64 bound = 0;
    u32 place = first;
    if (chooses) {
        bound = prefix_bound(scored, Scale{0.0f, 0.0f}, args.most, shared, at);
        u32 count = 0;
        for (u32 index = first; index < end; index++) count += scored.key(index) >= bound;
        place = total_before(count, shared, at);
    }
    for (u32 index = first; index < end; index++) {
        if (chooses && scored.key(index) < bound) continue;
        if (args.pools.values) {
            list[place] = trail.pool_address(args.pools, index);
        } else {
            for (u32 member = 0; member < group; member++) {
                list[place * group + member] = trail.address(index * group + member);
            }
        }
        place++;
    }
    const u32 later = groups * group + at.thread_id;
    if (!args.pools.values && later <= trail.row.position) {
        list[min(groups, args.most) * group + at.thread_id] = trail.address(later);
    }
}

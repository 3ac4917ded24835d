// The work of paged attention, which src/backend/gpu/spans.rs plans, and the order of its sums.
//
// Positions are cut into *splits* and splits into tiles, both at absolute positions. A query's softmax starts afresh
// in each split and takes its tiles in order; splits are joined in order, by attention or by the merge, with one rule.
// Keys are gathered by position, so a tree's row finds its ancestors where a chain's row would. A masked key adds
// exact zeros.
#pragma once

// One task for each key head: some queries over the positions from `start` to `end`. It starts with a split, or with
// a page before which they see nothing. Queries are numbered by row, then by head within the group that shares a key
// head.
struct Span {
    u32 first_query, queries, start, end;
    // Which of each row's partials receives the result.
    u32 partial;
    // As in a `Row`. Where it has a list, its positions are the places in that.
    u32 pages, detour, direct;
};

struct AttendArgs {
    DEVICE const Pass* pass;
    DEVICE const u16* query;
    DEVICE float* partials;
    State state;
    u32 group;
    float scale;
    // No position this far behind a row's own is seen. It is under 2³¹.
    u32 window;
    // Whether the later rows of its block are.
    u32 ahead;
    u32 longest_split;
};

INLINE u32 split_end(ARGUMENT const AttendArgs& args, u32 position) {
    const u32 length = min(position < 2048 ? 128u : position < 4096 ? 256u : 512u, args.longest_split);
    return (position | (length - 1)) + 1;
}

// The positions that a row sees. Spans are planned for all up to its horizon.
struct Sight {
    u32 first, end;
};

INLINE Sight sight_of(ARGUMENT const AttendArgs& args, const THREAD Row& row) {
    return Sight{row.position + 1 - min(args.window, row.position + 1), args.ahead ? row.horizon : row.position + 1};
}

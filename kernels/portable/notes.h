// Notes and pools, as src/program/notes.rs describes them: where a row finds one, and the moves of their slots.
#pragma once

// One layer. Its slots hold `slice` bf16 values each, and an *address* counts them. The pools that the rows of a pass
// compute lie after the last page, from the address `annex` on, as [row][pool].
struct Notes {
    DEVICE u16* values;
    u32 width, slice, group, most_recent, annex;
};

INLINE DEVICE RoundedQuad* note_at(Notes notes, u32 address, u32 column) {
    return (DEVICE RoundedQuad*)(notes.values + u64(address) * notes.slice + column);
}

// A row's way to its own history, in one store.
struct Trail {
    DEVICE const u32* tables;
    Row row;
    u32 index;

    // With one load and no branch, so that several can be in flight.
    METHOD u32 address(u32 position) const {
        const bool is_detoured = position >= row.direct;
        const u32 entry = tables[is_detoured ? row.detour + position - row.direct : row.pages + position / PAGE_SLOTS];
        return is_detoured ? entry : entry * PAGE_SLOTS + position % PAGE_SLOTS;
    }

    METHOD u32 whole_groups(Notes pools) const { return (row.position + 1) / pools.group; }
    METHOD u32 first_recent(Notes pools) const { return max((row.direct - 1) / pools.group, 1u) - 1; }

    METHOD u32 pool_address(Notes pools, u32 pool) const {
        const u32 first = first_recent(pools);
        if (pool < first) return address((pool + 1) * pools.group);
        return pools.annex + (index * pools.most_recent + pool - first) * (pools.width / pools.slice);
    }
};

INLINE Trail trail_of(DEVICE const Pass* pass, u32 row) {
    return Trail{section<u32>(pass, pass->tables_at), rows_of(pass)[row], row};
}

// As `relocate`, for layers as latent.h has them. A block takes 256 columns of one.
KERNEL(relocate_notes, RelocateArgs, MAX_MOVES * LANES) {
    const State state = args.states[at.row];
    const u32 column = 8 * (at.part * LANES + at.lane());
    const bool active = 2 * PAGE_SLOTS * column < state.block_bytes;
    await_inputs();
    Quad moved = {};
    if (active) moved = *(DEVICE const Quad*)(key_at(state, args.from[at.warp()], 0) + column);
    device_barrier();
    if (active) *(DEVICE Quad*)(key_at(state, args.to[at.warp()], 0) + column) = moved;
}

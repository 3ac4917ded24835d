// Keys and values in bf16. A block lies as [keys, values][slot][dimension]. A module takes either this or packed.h.
#pragma once

// A row with a value of this magnitude is faulty.
#define VALUE_LIMIT 3e38f
#define KEYS_ARE_VALUES false

// The value lies `PAGE_SLOTS * head_dim` further on.
INLINE DEVICE u16* key_at(State state, u32 address, u32 head) {
    u64 block = u64(address / PAGE_SLOTS) * state.heads + head;
    return (DEVICE u16*)state.blocks + (block * 2 * PAGE_SLOTS + address % PAGE_SLOTS) * state.head_dim;
}

// Where one head of a row goes: to its slot if it is a key, and else among the queries.
struct Destination {
    DEVICE u16* out;
    u32 dim;
    bool is_key;

    METHOD void store(u32 column, Quad x, Quad value, bool faulty) const {
        RoundedQuad own = rounded(x), values = rounded(value);
        if (faulty) own = RoundedQuad{~0u, ~0u}, values = RoundedQuad{0, 0};
        *(DEVICE RoundedQuad*)(out + column) = own;
        if (is_key) *(DEVICE RoundedQuad*)(out + PAGE_SLOTS * dim + column) = values;
    }
};

INLINE Destination destination(State state, u32 address, u32 head, bool is_key, DEVICE u16* query) {
    return Destination{is_key ? key_at(state, address, head) : query, state.head_dim, is_key};
}

// Four columns of attention's output, from the same of its mix of stored values.
INLINE Quad restored(Quad mixed, u32) { return mixed; }

KERNEL(relocate, RelocateArgs, MAX_MOVES * LANES) {
    const State state = args.states[at.row];
    if (at.part >= state.heads) return;
    const u32 to_value = PAGE_SLOTS * state.head_dim;
    DEVICE const u16* from = key_at(state, args.from[at.warp()], at.part);
    DEVICE u16* to = key_at(state, args.to[at.warp()], at.part);
    await_inputs();
    for (u32 first = 0; first < state.head_dim; first += 8 * LANES) {
        const u32 column = first + 8 * at.lane();
        const bool active = column < state.head_dim;
        Quad key = {}, value = {};
        if (active) {
            key = *(DEVICE const Quad*)(from + column);
            value = *(DEVICE const Quad*)(from + column + to_value);
        }
        device_barrier();
        if (active) {
            *(DEVICE Quad*)(to + column) = key;
            *(DEVICE Quad*)(to + column + to_value) = value;
        }
    }
}

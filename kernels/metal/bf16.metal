// How attention reads bf16 keys and values. A library takes either this or packed.metal.

// One head of one slot.
struct Entry {
    DEVICE const uint2* quads;
    u32 to_value;

    METHOD Quad at(u32 index) const {
        const uint2 words = quads[index];
        return widened(RoundedQuad{words.x, words.y});
    }

    METHOD Quad key(u32 column) const { return at(column / 4); }
    METHOD Quad value(u32 column) const { return at(to_value + column / 4); }
};

INLINE Entry entry_at(State state, u32 address, u32 head) {
    const u32 to_value = KEYS_ARE_VALUES ? 0 : PAGE_SLOTS * state.head_dim / 4;
    return Entry{(DEVICE const uint2*)key_at(state, address, head), to_value};
}

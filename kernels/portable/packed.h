// Keys and values in 8 or 4 bits, as `KvType` in src/program/paged.rs describes. It gives the names that bf16.h does.
//
// A block lies as [keys, values][piece][slot], in pieces of 16 bytes, and then as [group][slot] words, each a key's
// scale above a value's. A word of a piece holds four neighbouring codes, a byte each, or at 4 bits eight: four in its
// low nibbles and the next four in its high ones. A code stands for `(code - 2^(bits - 1)) * scale`.
//
// Eight neighbouring lanes hold a group, four columns each.
#pragma once

#define GROUP 32u
// A row with a value of this magnitude is faulty. Below it, neither packing nor unpacking can overflow.
#define VALUE_LIMIT 1e30f
#define KEYS_ARE_VALUES false

// One head of one slot.
struct Slot {
    DEVICE u8* block;
    // `pieces` is how many its key has. As many of its value's follow them.
    u32 index, pieces;

    METHOD DEVICE Quad* piece(u32 at) const { return (DEVICE Quad*)block + at * PAGE_SLOTS + index; }
    METHOD DEVICE u32* scales(u32 group) const {
        return (DEVICE u32*)block + (8 * pieces + group) * PAGE_SLOTS + index;
    }
};

INLINE Slot slot_at(State state, u32 address, u32 head) {
    const u64 block = u64(address / PAGE_SLOTS) * state.heads + head;
    return Slot{state.blocks + block * state.block_bytes, address % PAGE_SLOTS, state.head_dim * state.bits / 128};
}

// Multiplies a group by the orthonormal Hadamard matrix, which is its own inverse.
INLINE Quad turned(Quad x, u32 column) {
    const float a = x.v[0] + x.v[1], b = x.v[0] - x.v[1], c = x.v[2] + x.v[3], d = x.v[2] - x.v[3];
    x = Quad{{a + c, b + d, a - c, b - d}};
    UNROLL for (u32 i = 0; i < 4; i++) {
        UNROLL for (u32 mask = 1; mask < 8; mask *= 2) {
            x.v[i] = shuffle_eight(x.v[i], mask) + (column / 4 & mask ? -x.v[i] : x.v[i]);
        }
        x.v[i] *= 0.17677669529663688f;
    }
    return x;
}

// A lane's four codes, a byte each, and its group's scale.
struct Codes {
    u32 bytes;
    float scale;
};

INLINE Codes packed(Quad x, u32 bits) {
    // With the sign as the lowest bit, these order by magnitude, and a NaN comes last.
    u32 order = 0;
    UNROLL for (u32 i = 0; i < 4; i++) order = max(order, bits_of(x.v[i]) << 1 | bits_of(x.v[i]) >> 31);
    UNROLL for (u32 mask = 1; mask < 8; mask *= 2) order = max(order, shuffle_eight(order, mask));
    const float peak = order < 2 ? 1.0f : float_of(order >> 1 | order << 31), middle = float(1u << (bits - 1));

    u32 bytes = 0;
    float products = 0.0f, squares = 0.0f;
    UNROLL for (u32 i = 0; i < 4; i++) {
        const float step = fmin(rint(x.v[i] / peak * -middle), middle - 1.0f);
        bytes |= u32(step + middle) << 8 * i;
        products = fma(x.v[i], step, products);
        squares = fma(step, step, squares);
    }
    UNROLL for (u32 mask = 1; mask < 8; mask *= 2) {
        products += shuffle_eight(products, mask);
        squares += shuffle_eight(squares, mask);
    }
    return Codes{bytes, products / fmax(squares, 1.0f)};
}

struct Destination {
    Slot slot;
    DEVICE u16* query;
    u32 bits;
    bool is_key;

    // Stores the codes of the key or value that starts at piece `first`, and returns their scale.
    METHOD float store_codes(u32 first, u32 column, Quad x) const {
        const Codes codes = packed(x, bits);
        const u32 next = shuffle_eight(codes.bytes, 1), word = column * bits / 32;
        DEVICE u32* to = (DEVICE u32*)slot.piece(first + word / 4) + word % 4;
        if (column * bits % 32 == 0) *to = bits == 8 ? codes.bytes : codes.bytes | next << 4;
        return codes.scale;
    }

    METHOD void store(u32 column, Quad x, Quad value, bool faulty) const {
        x = turned(x, column);
        if (!is_key) {
            *(DEVICE RoundedQuad*)(query + column) = rounded(x);
            return;
        }
        const float key_scale = store_codes(0, column, x);
        const float value_scale = store_codes(slot.pieces, column, turned(value, column));
        const u32 scales = faulty ? 0xffff0000u : bf16_pair(value_scale, key_scale);
        if (column % GROUP == 0) *slot.scales(column / GROUP) = scales;
    }
};

INLINE Destination destination(State state, u32 address, u32 head, bool is_key, DEVICE u16* query) {
    return Destination{slot_at(state, address, head), query, state.bits, is_key};
}

INLINE Quad restored(Quad mixed, u32 column) { return turned(mixed, column); }

KERNEL(relocate, RelocateArgs, MAX_MOVES * LANES) {
    const State state = args.states[at.row];
    if (at.part >= state.heads) return;
    const Slot from = slot_at(state, args.from[at.warp()], at.part), to = slot_at(state, args.to[at.warp()], at.part);
    await_inputs();
    for (u32 first = 0; first < 2 * from.pieces; first += LANES) {
        const u32 index = first + at.lane();
        const bool has_piece = index < 2 * from.pieces, has_scales = index < state.head_dim / GROUP;
        Quad piece = {};
        u32 scales = 0;
        if (has_piece) piece = *from.piece(index);
        if (has_scales) scales = *from.scales(index);
        device_barrier();
        if (has_piece) *to.piece(index) = piece;
        if (has_scales) *to.scales(index) = scales;
    }
}

// Finding a prefix of the tokens' order without sorting them, by one block.
//
// A token's *key* is an integer that is larger the earlier the token comes: by logit, descending, then by id.
#pragma once

#define DRAW_THREADS 1024u
#define TOKEN_BITS 24u
#define TOKEN_MASK ((1u << TOKEN_BITS) - 1)
#define KEY_BITS (32 + TOKEN_BITS)
#define BINS 256u
#define MASS_UNIT 1099511627776.0f

// An integer that orders as the value does. The two zeros are equal, and NaN is above everything.
INLINE u32 level_of(float value) {
    const u32 bits = bits_of(value + 0.0f);
    return value != value ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

INLINE float value_of(u32 level) { return float_of(level >> 31 ? level ^ 1u << 31 : ~level); }

INLINE u64 key_of(float logit, u32 token) { return u64(level_of(logit)) << TOKEN_BITS | (TOKEN_MASK - token); }
INLINE float logit_of(u64 key) { return value_of(u32(key >> TOKEN_BITS)); }
INLINE u32 token_of(u64 key) { return TOKEN_MASK - (u32(key) & TOKEN_MASK); }

// A whole row of logits or, where `logits` is null, a list of keys. Only keys from `least` up take part.
struct Tokens {
    DEVICE const float* logits;
    LOCAL const u64* keys;
    u32 count;
    u64 least;
    METHOD u64 key(u32 index) const { return logits ? key_of(logits[index], index) : keys[index]; }
};

// A token weighs its share of probability in 2⁻⁴⁰ fixed point or, where the divisor is zero, one.
struct Scale {
    float divisor, top;
    METHOD u64 weight(u64 key) const {
        return divisor == 0.0f ? 1 : u64(exact_exp(logit_of(key) / divisor - top) * MASS_UNIT);
    }
};

struct Workspace {
    u32 low[BINS], high[BINS];
    u64 of_warp[DRAW_THREADS / LANES];
    // The bin in which a prefix ends, the weight that it takes from that bin, and the bin's own.
    u32 bin;
    u64 taken, held;
};

INLINE u64 block_sum(u64 value, LOCAL Workspace& work, Place at) {
    value = warp_sum(value);
    block_barrier();
    if (at.lane() == 0) work.of_warp[at.warp()] = value;
    block_barrier();
    return warp_sum(work.of_warp[at.lane()]);
}

INLINE u64 block_max(u64 value, LOCAL Workspace& work, Place at) {
    value = warp_max(value);
    block_barrier();
    if (at.lane() == 0) work.of_warp[at.warp()] = value;
    block_barrier();
    return warp_max(work.of_warp[at.lane()]);
}

OUTLINED u64 total_weight(Tokens tokens, Scale scale, LOCAL Workspace& work, Place at) {
    u64 sum = 0;
    for (u32 index = at.thread_id; index < tokens.count; index += DRAW_THREADS) {
        const u64 key = tokens.key(index);
        if (key >= tokens.least) sum += scale.weight(key);
    }
    return block_sum(sum, work, at);
}

// A 64-bit sum from 32-bit atomics. Integer sums are exact in any order.
INLINE void add_to_bin(LOCAL Workspace& work, u32 bin, u64 weight) {
    if (weight == 0) return;
    const u32 low = u32(weight), carry = local_add(&work.low[bin], low) + low < low;
    const u32 high = u32(weight >> 32) + carry;
    if (high > 0) local_add(&work.high[bin], high);
}

// One warp walks the bins from the top until their weight reaches `needed`. If it never does, the bin is `BINS`.
INLINE void find_bin(u64 needed, LOCAL Workspace& work, u32 lane) {
    const u32 each = BINS / LANES, top = BINS - 1 - lane * each;
    u64 weights[each], own = 0;
    UNROLL for (u32 i = 0; i < each; i++) own += weights[i] = u64(work.high[top - i]) << 32 | work.low[top - i];
    const u64 through = warp_total_through(own, lane);
    if (lane == LANES - 1 && through < needed) work.bin = BINS;
    u64 before = through - own;
    UNROLL for (u32 i = 0; i < each; i++) {
        if (before < needed && needed <= before + weights[i]) {
            work.bin = top - i;
            work.taken = needed - before;
            work.held = weights[i];
        }
        before += weights[i];
    }
}

// The bound from which keys form the shortest prefix that weighs `needed`, found a byte at a time. If all the tokens
// weigh less, it keeps them all.
OUTLINED u64 prefix_bound(Tokens tokens, Scale scale, u64 needed, LOCAL Workspace& work, Place at) {
    u64 prefix = 0;
    for (u32 shift = KEY_BITS - 8;; shift -= 8) {
        if (at.thread_id < BINS) work.low[at.thread_id] = work.high[at.thread_id] = 0;
        block_barrier();
        for (u32 index = at.thread_id; index < tokens.count; index += DRAW_THREADS) {
            const u64 key = tokens.key(index);
            if (key >= tokens.least && key >> (shift + 8) == prefix) {
                add_to_bin(work, u32(key >> shift) % BINS, scale.weight(key));
            }
        }
        block_barrier();
        if (at.warp() == 0) find_bin(needed, work, at.lane());
        block_barrier();
        if (work.bin == BINS) return tokens.least;
        prefix = prefix << 8 | work.bin;
        needed = work.taken;
        // Counting can stop at a bin that is taken whole. A bin of masses may end in tokens that weigh nothing.
        if (shift == 0 || (scale.divisor == 0.0f && needed == work.held)) return max(prefix << shift, tokens.least);
    }
}

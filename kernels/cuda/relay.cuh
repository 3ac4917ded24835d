// How a block hands the sums of an unfinished unit to the next block, which goes on from the same bits.
//
// A word of the relay is `VACANT` until it is written, so its reader needs no flag, and leaves it so again.
#pragma once

// No arithmetic gives this NaN.
constexpr u32 VACANT = ~0u;
// Those of a lane in the widest tile.
constexpr u32 RELAY_QUADS = 32;

// As [block][quad of a lane's sums][consumer's thread].
INLINE uint4* relay_place(uint4* relay, u32 block, u32 quad) {
    return relay + (block * RELAY_QUADS + quad) * MAX_CONSUMERS * LANES + threadIdx.x;
}

// With `stored`, the next block also adds to what this one stored for earlier slices.
template <u32 GROUPS> INLINE void hand_over(const Sums<GROUPS>& sums, uint4* relay, bool stored) {
    if (stored) __threadfence();
    UNROLL for (u32 quad = 0; quad < 2 * GROUPS; quad++) {
        u32 x[4];
        const float(&own)[4] = sums.values[quad / GROUPS][quad % GROUPS];
        UNROLL for (u32 i = 0; i < 4; i++) x[i] = min(bits_of(own[i]), VACANT - 1);
        asm volatile("st.volatile.global.v4.u32 [%0], {%1,%2,%3,%4};"
                     :
                     : "l"(relay_place(relay, blockIdx.x, quad)), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
                     : "memory");
    }
}

// The block before does that unit ahead of any that it could wait for. Where the card cannot hold all blocks at once,
// this assumes that they start in order, as they do on every known card.
template <u32 GROUPS> INLINE void take_over(Sums<GROUPS>& sums, uint4* relay, bool stored) {
    u32 largest;
    do {
        largest = 0;
        UNROLL for (u32 quad = 0; quad < 2 * GROUPS; quad++) {
            float(&x)[4] = sums.values[quad / GROUPS][quad % GROUPS];
            asm volatile("ld.volatile.global.v4.f32 {%0,%1,%2,%3}, [%4];"
                         : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3])
                         : "l"(relay_place(relay, blockIdx.x - 1, quad))
                         : "memory");
        }
        UNROLL for (u32 i = 0; i < 8 * GROUPS; i++) {
            largest = max(largest, bits_of(sums.values[i / 4 / GROUPS][i / 4 % GROUPS][i % 4]));
        }
    } while (__any_sync(~0u, largest == VACANT));
    if (stored) __threadfence();
    UNROLL for (u32 quad = 0; quad < 2 * GROUPS; quad++) {
        *relay_place(relay, blockIdx.x - 1, quad) = {VACANT, VACANT, VACANT, VACANT};
    }
}

// The products of some chunks of K, by `mma` or by Hopper's `wgmma`. The two give the same bits, as both take 16 inputs
// at a time in the same order.
#pragma once

// A lane's sums for `GROUPS` times 8 rows. In each group it has rows 2t and 2t + 1 of the outputs 4g to 4g + 3.
template <u32 GROUPS> struct Sums {
    float values[2][GROUPS][4] = {};
    METHOD float at(u32 group, u32 row, u32 output) const { return values[output / 2][group][output % 2 * 2 + row]; }

    METHOD void scale(Quad factors) {
        UNROLL for (u32 i = 0; i < 8 * GROUPS; i++) {
            values[i / 4 / GROUPS][i / 4 % GROUPS][i % 4] *= factors.v[i / 4 / GROUPS * 2 + i % 4 / 2];
        }
    }

    // `scales` starts with that of the lane's first row.
    METHOD void scale_rows(const float* scales) {
        UNROLL for (u32 group = 0; group < GROUPS; group++) {
            const float2 pair = __ldcg((const float2*)(scales + 8 * group));
            UNROLL for (u32 i = 0; i < 8; i++) values[i / 4][group][i % 4] *= i % 2 ? pair.y : pair.x;
        }
    }
};

// The bytes of a stage's inputs for one row, for 8 rows, and for the 16 bytes of each of those that lie together.
constexpr u32 ROW_BYTES = CHUNK * INPUT_BYTES<FORMAT>, GROUP_BYTES = 8 * ROW_BYTES, PIECE_BYTES = 8 * 16;

// Narrow tiles are as fast by `mma`, which leaves a warp without a strip idle.
template <u32 GROUPS> constexpr bool BY_WARPGROUP = HOPPER && (GROUPS > 2 || INPUT_BYTES<FORMAT> == 1);

// Reads a block of one warp's tile in the stage at `stage`.
template <class Format> struct TileReader {
    u32 offset, lane;
    Grouping grouping;

    METHOD const u8* in(u32 stage) const { return (const u8*)__cvta_shared_to_generic(stage + offset); }
    METHOD Packed<Format> read(u32 stage, u32 block) const { return Packed<Format>(in(stage), block, lane, grouping); }
};

// Returns the last word that it loaded.
template <u32 GROUPS, u32 TERMS>
INLINE u32 multiply_by_warp(Sums<GROUPS>& sums, const Block<TERMS>& weights, u32 inputs, u32 lane) {
    uint4 x;
    UNROLL for (u32 group = 0; group < GROUPS; group++) {
        x = load_pieces(inputs + group * GROUP_BYTES + 16 * lane);
        UNROLL for (u32 step = 0; step < 4 * TERMS; step++) {
            const bool late = step / 2 % 2;
            mma(sums.values[step % 2][group], weights.operand(step), late ? x.z : x.x, late ? x.w : x.y);
        }
    }
    return x.w;
}

template <u32 GROUPS, u32 TERMS>
INLINE void multiply_by_warpgroup(Sums<GROUPS>& sums, const Block<TERMS>& weights, u64 inputs) {
    open_products();
    UNROLL for (u32 step = 0; step < 4 * TERMS; step++) {
        const u32 piece = step / 2 % 2 * 2;
        wgmma(sums.values[step % 2], Groups<GROUPS>(), weights.operand(step), inputs + piece * PIECE_BYTES / 16);
    }
    close_products();
    // Weights of two terms leave no registers for a second block.
    await_products<TERMS == 1>();
}

// By `mma`, wide tiles have parallel work enough within a block, and no registers for more.
template <class Format, u32 GROUPS>
INLINE void multiply_in_step(Sums<GROUPS>& sums, Ring& ring, u32 chunks, TileReader<Format> tile) {
    ROLLED for (; chunks > 0; chunks--, ring.advance()) {
        ring.await_filled();
        ROLLED for (u32 block = 0; block < BLOCKS; block++) {
            const u32 inputs = ring.data() + 4 * block * PIECE_BYTES;
            multiply_by_warp(sums, tile.read(ring.data(), block).unpack(), inputs, ring.lane);
        }
        ring.release(true);
    }
}

// While the tensor cores multiply one block, the next is unpacked and the one after it is loaded.
template <class Format, u32 GROUPS>
INLINE void multiply(Sums<GROUPS>& sums, Ring& ring, u32 chunks, TileReader<Format> tile) {
    constexpr bool TOGETHER = BY_WARPGROUP<GROUPS>;
    if (!TOGETHER && GROUPS > 4) return multiply_in_step(sums, ring, chunks, tile);
    if (chunks == 0) return;
    Ring previous = ring;
    Packed<Format> packed;
    bool loaded = false;
    if constexpr (TOGETHER) pin(sums.values[0]), pin(sums.values[1]);
    ROLLED for (u32 left = chunks; left > 0; left--) {
        if (!loaded) {
            ring.await_filled();
            packed = tile.read(ring.data(), 0);
        }
        const Ring current = ring;
        ring.advance();
        UNROLL for (u32 block = 0; block < BLOCKS; block++) {
            const Block<Format::TERMS> weights = packed.unpack();
            // A barrier is slow to answer, so it is asked a block ahead. If the answer is no, the load is dropped.
            if (block == BLOCKS - 2) loaded = ring.has_happened(FILLED);
            packed = tile.read(block == BLOCKS - 1 && loaded ? ring.data() : current.data(), (block + 1) % BLOCKS);
            const u32 offset = 4 * block * PIECE_BYTES;
            if constexpr (TOGETHER) {
                const u64 inputs = descriptor(current.data(), PIECE_BYTES, GROUP_BYTES, false);
                multiply_by_warpgroup(sums, weights, inputs + offset / 16);
                if (block == 0) previous.release(left < chunks);
            } else {
                const u32 latest = multiply_by_warp(sums, weights, current.data() + offset, ring.lane);
                if (block == BLOCKS - 1) current.release(true, latest);
            }
        }
        previous = current;
    }
    if constexpr (TOGETHER) {
        await_products<0>();
        pin(sums.values[0]), pin(sums.values[1]);
        previous.release(true);
    }
}

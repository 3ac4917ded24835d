// `--precision checkpoint`: FP8 weights times inputs that are rounded to E4M3 too.
//
// The tensor cores keep few bits of such sums, so each chunk's start from zero and are then added in f32. `mma` and
// `wgmma` differ in those bits, so one of them serves every tile.
#pragma once

struct NarrowArgs {
    const u32* rows;
    // The second lies as the first does, with 16 inputs in each piece.
    Activation from, to;
    float* row_scales;
    // Zero gives each row its own.
    float scale;
};

constexpr u32 NARROW_THREADS = 512;
constexpr float LARGEST_E4M3 = 448.0f;

// Of 16 inputs, which start at `column`.
INLINE void load_sixteen(float (&x)[16], Activation from, u32 row, u32 column) {
    UNROLL for (u32 half = 0; half < 2; half++) {
        const uint4 words = *(const uint4*)activation_at(from, row, column + 8 * half);
        const Quad quads[2] = {widened({words.x, words.y}), widened({words.z, words.w})};
        UNROLL for (u32 i = 0; i < 8; i++) x[8 * half + i] = quads[i / 4].v[i % 4];
    }
}

INLINE u32 e4m3_pair(float first, float second) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
    return pair;
}

struct RowMaxima {
    float of[NARROW_THREADS / LANES][2];
};

// A block takes two rows, which share their cache sectors.
KERNEL_SHARING(narrow_inputs, NarrowArgs, NARROW_THREADS, RowMaxima) {
    if (2 * at.row >= *args.rows) return;
    const u32 row = 2 * at.row + at.thread_id % 2, first = at.thread_id / 2 * 16, step = NARROW_THREADS / 2 * 16;
    const u32 width = (args.from.width + CHUNK - 1) / CHUNK * CHUNK;
    await_inputs();
    float scale = args.scale, x[16];
    if (scale == 0.0f) {
        float largest = 1e-30f;
        _Pragma("unroll 4") for (u32 column = first; column < width; column += step) {
            load_sixteen(x, args.from, row, column);
            UNROLL for (u32 i = 0; i < 16; i++) largest = max(largest, fabs(x[i]));
        }
        UNROLL for (u32 mask = 2; mask < LANES; mask *= 2) largest = max(largest, shuffle_xor(largest, mask));
        if (at.lane() < 2) shared.of[at.warp()][at.lane()] = largest;
        block_barrier();
        for (const auto& warp : shared.of) largest = max(largest, warp[row % 2]);
        scale = largest / LARGEST_E4M3;
    }
    if (first == 0) args.row_scales[row] = scale;
    const float inverse = 1.0f / scale;
    _Pragma("unroll 4") for (u32 column = first; column < width; column += step) {
        load_sixteen(x, args.from, row, column);
        // In the order of a lane's weights.
        u32 words[4] = {};
        UNROLL for (u32 i = 0; i < 8; i++) words[i / 2] |= e4m3_pair(x[i] * inverse, x[8 + i] * inverse) << i % 2 * 16;
        u8* group = (u8*)args.to.values + (u64(column / CHUNK) * args.to.row_capacity + row / 8 * 8) * ROW_BYTES;
        ((uint4*)group)[column % CHUNK / 16 * 8 + row % 8] = {words[0], words[1], words[2], words[3]};
    }
}

INLINE void mma_e4m3(float (&sums)[4], uint4 a, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

INLINE void promote(float (&sums)[4], const float (&products)[4], const float (&scales)[2]) {
    UNROLL for (u32 i = 0; i < 4; i++) sums[i] = fma(products[i], scales[i / 2], sums[i]);
}

// One chunk of half a strip's outputs. Returns the last word that it loaded and may not have waited for.
template <u32 GROUPS>
INLINE u32 multiply_half(float (&sums)[GROUPS][4], const uint4 (&codes)[BLOCKS], const float (&scales)[2], Ring ring) {
    uint4 x = {};
    if constexpr (HOPPER) {
        const u64 inputs = descriptor(ring.data(), PIECE_BYTES, GROUP_BYTES, false);
        float products[GROUPS][4];
        open_products();
        wgmma_e4m3<true>(products, Groups<GROUPS>(), codes[0], inputs);
        UNROLL for (u32 block = 1; block < BLOCKS; block++) {
            wgmma_e4m3<false>(products, Groups<GROUPS>(), codes[block], inputs + 2 * block * PIECE_BYTES / 16);
        }
        close_products();
        await_products<0>();
        pin(products);
        UNROLL for (u32 group = 0; group < GROUPS; group++) promote(sums[group], products[group], scales);
        pin(sums);
    } else {
        UNROLL for (u32 group = 0; group < GROUPS; group++) {
            float products[4] = {};
            UNROLL for (u32 block = 0; block < BLOCKS; block += 2) {
                x = load_pieces(ring.data() + group * GROUP_BYTES + 2 * block * PIECE_BYTES + 16 * ring.lane);
                mma_e4m3(products, codes[block], x.x, x.y);
                mma_e4m3(products, codes[block + 1], x.z, x.w);
            }
            promote(sums[group], products, scales);
        }
    }
    return x.w;
}

template <u32 GROUPS> INLINE void multiply(Sums<GROUPS>& sums, Ring& ring, u32 chunks, TileReader<Float8Inputs> tile) {
    ROLLED for (; chunks > 0; chunks--, ring.advance()) {
        ring.await_filled();
        const uint4* blocks = (const uint4*)tile.in(ring.data());
        UNROLL for (u32 half = 0; half < 2; half++) {
            uint4 codes[BLOCKS];
            UNROLL for (u32 block = 0; block < BLOCKS; block++) {
                codes[block] = blocks[(2 * block + half) * LANES + ring.lane];
            }
            Float8::Scale terms[4];
            Float8::load_scales(terms, (const u8*)(blocks + 2 * BLOCKS * LANES), 0, ring.lane / 4, tile.grouping);
            float scales[2];
            UNROLL for (u32 r = 0; r < 2; r++) {
                const u32 both = terms[2 * half + r];
                scales[r] = (float_of(both << 16) + float_of(both & 0xffff0000)) * 0x1p-88f;
            }
            const u32 latest = multiply_half(sums.values[half], codes, scales, ring);
            if (half == 1) ring.release(true, latest | terms[3]);
        }
    }
}

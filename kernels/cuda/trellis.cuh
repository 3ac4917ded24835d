// The unpacking step of EXL3. A lane's eight weights of a ring follow one another there, and are an operand as they
// come. Each is rounded to bf16.
#pragma once

// `BYTES` is for `mul1`, whose instructions differ from those of the other two codebooks.
template <bool BYTES> struct Trellis {
    static constexpr u32 TERMS = 1;
    static constexpr float UNIT = 1.0f;

    // A pair's first state. `mul1` keeps the multiplier busy. The others wait for shifts and masks, and spare one so.
    INLINE u32 earlier(u32 window, u32 pair_bits) {
        if (BYTES) return window >> (pair_bits + 1) / 2;
        asm("mul.lo.u32 %0, %0, %1;" : "+r"(window) : "r"(0x10000u >> (pair_bits + 1) / 2));
        return window >> 16;
    }

    INLINE float value(u32 bits, u32 codebook) {
        if (BYTES) return value_of_bytes(__dp4a(scrambled(bits, CODEBOOK_MUL1), 0x01010101u, BYTES_START));
        float sum;
        asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; add.rn.f16 a, a, b; cvt.f32.f16 %0, a; }"
            : "=f"(sum)
            : "r"(halves_of(scrambled(bits, min(codebook, CODEBOOK_MCG)))));
        return sum;
    }
};

using TrellisHalves = Trellis<false>;
using TrellisBytes = Trellis<true>;

template <bool BYTES> constexpr u32 OUTPUT_STEP<Trellis<BYTES>> = 8;

// At any number of bits, those eight weights' states lie within three words.
template <bool BYTES> struct Packed<Trellis<BYTES>> {
    // For each ring, the last word first.
    u32 words[4][3], shift, pair_bits, codebook;

    Packed() = default;

    METHOD Packed(const u8* tile, u32 block, u32 lane, Grouping grouping)
        : pair_bits(grouping.bits), codebook(grouping.scale_type) {
        const uint4* rings = (const uint4*)tile + block * 4 * pair_bits;
        const u32 end = 4 * (lane + 1) * pair_bits;
        shift = -end % 32;
        UNROLL for (u32 back = 0; back < 3; back++) {
            const uint4 loaded = rings[ring_word(end, back, pair_bits)];
            words[0][back] = loaded.x, words[1][back] = loaded.y, words[2][back] = loaded.z, words[3][back] = loaded.w;
        }
    }

    METHOD Block<1> unpack() const {
        Block<1> block;
        UNROLL for (u32 ring = 0; ring < 4; ring++) {
            const u32* own = words[ring];
            const u32 low = __funnelshift_r(own[0], own[1], shift), middle = __funnelshift_r(own[1], own[2], shift);
            const u32 early = __funnelshift_rc(low, middle, 2 * pair_bits);
            const u32 earliest = __funnelshift_rc(middle, own[2] >> shift, 2 * pair_bits);
            // Each ends with a pair's second state.
            const u32 windows[4] = {__funnelshift_r(early, earliest, pair_bits), early,
                                    __funnelshift_r(low, middle, pair_bits), low};
            UNROLL for (u32 pair = 0; pair < 4; pair++) {
                const float first = Trellis<BYTES>::value(Trellis<BYTES>::earlier(windows[pair], pair_bits), codebook);
                const float second = Trellis<BYTES>::value(windows[pair], codebook);
                block.runs[ring % 2 * 2 + pair / 2].pairs[0][ring / 2 * 2 + pair % 2] = bf16_pair(first, second);
            }
        }
        return block;
    }
};

// The unpacking step of each weight format: from packed words to bf16 operands. src/backend/cuda/pack writes them.
//
// A matrix lies as [chunk of 128 inputs][strip of 32 outputs], and such a *tile* is four *blocks* of 32 inputs, then
// its scales. In a block, lane 4g + t owns a *run* of 8 inputs for each of the outputs 4g to 4g + 3: the four pairs
// that start at 2t, 8 + 2t, 16 + 2t and 24 + 2t. A run takes `WORDS` words, and a block lies as [word][lane][output].
// With two words it lies as [two outputs][lane][word][output], as FP8 instructions take it.
// Scales lie as [group][output], each with any bias.
#pragma once

constexpr u32 STRIP = 32, BLOCKS = CHUNK / 32;

// A run as four bf16 pairs. Where bf16 cannot hold a weight, it is the sum of two terms.
template <u32 TERMS> struct Run {
    u32 pairs[TERMS][4];
};

struct Grouping {
    // A group is 2 to this power of blocks.
    u32 shift;
    // For affine codes, whether their scales are f32. For a minifloat, its `SCALING`, which gives its group too.
    // For a trellis, its `CODEBOOK`.
    u32 scale_type;
    // Of a code, or of two weights of a trellis.
    u32 bits;
};

struct Dense {
    // What the sums of unpacked weights are multiplied by.
    static constexpr float UNIT = 1.0f;
    struct Scale {};
    INLINE void load_scales(Scale (&)[4], const u8*, u32, u32, Grouping) {}
};

struct Bf16 : Dense {
    static constexpr u32 WORDS = 4, TERMS = 1;
    INLINE Run<1> unpack(const u32 (&words)[4], Scale) { return {{{words[0], words[1], words[2], words[3]}}}; }
};

INLINE float f16_value(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
    return value;
}

// Eleven significant bits are eight and three, so the two terms are exact.
struct F16 : Dense {
    static constexpr u32 WORDS = 4, TERMS = 2;
    INLINE Run<2> unpack(const u32 (&words)[4], Scale) {
        Run<2> run;
        UNROLL for (u32 p = 0; p < 4; p++) {
            const float first = f16_value(words[p]), second = f16_value(words[p] >> 16);
            const u32 high = run.pairs[0][p] = __byte_perm(bits_of(first), bits_of(second), 0x7632);
            const float rest[2] = {first - float_of(high << 16), second - float_of(high & 0xffff0000)};
            run.pairs[1][p] = __byte_perm(bits_of(rest[0]), bits_of(rest[1]), 0x7632);
        }
        return run;
    }
};

// Split into its two terms at load.
struct F32 : Dense {
    static constexpr u32 WORDS = 8, TERMS = 2;
    INLINE Run<2> unpack(const u32 (&w)[8], Scale) { return {{{w[0], w[1], w[2], w[3]}, {w[4], w[5], w[6], w[7]}}}; }
};

// Affine codes need no conversion. Read as a float, a small integer n is n times the least subnormal, so one mask and
// one fused multiply-add give `scale · code + bias`, rounded once. To keep the multiplier in range, every weight comes
// out 2⁻³² of its size; powers of two change no other bit.
//
// The two codes of a pair lie 16 bits apart, and pairs fill a word from its lowest bit.
template <u32 BITS> struct Affine {
    static_assert(BITS == 4 || BITS == 8, "other widths are `Planes`, which widen to these");
    static constexpr u32 WORDS = BITS / 4, TERMS = 1;
    static constexpr float UNIT = 0x1p32f;

    // Whether pair `p` is left in the upper half of a byte, at 16 times its value, which saves a shift.
    INLINE bool raised(u32 p) { return BITS == 4 && p % 2 == 1; }

    INLINE u32 codes(const u32 (&words)[WORDS], u32 p) {
        if (BITS == 8) return __byte_perm(words[p / 2 % WORDS], 0, p % 2 ? 0x4341 : 0x4240);
        return words[0] >> p / 2 * 8 & (raised(p) ? 0x00f000f0 : 0x000f000f);
    }
};

INLINE u32 fma_bf16(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// With bf16 scales, two weights at a time. They are stored as scale · 2¹⁰¹ and bias · 2⁻³².
template <u32 BITS> struct AffineBf16 : Affine<BITS> {
    using Codes = Affine<BITS>;
    using Scale = u32;

    INLINE void load_scales(Scale (&scales)[4], const u8* stored, u32 block, u32 g, Grouping grouping) {
        const uint4 loaded = ((const uint4*)(stored + (block >> grouping.shift) * STRIP * 4))[g];
        scales[0] = loaded.x, scales[1] = loaded.y, scales[2] = loaded.z, scales[3] = loaded.w;
    }

    INLINE Run<1> unpack(const u32 (&words)[Codes::WORDS], Scale both) {
        u32 scale, bias;
        asm("{ .reg .b16 s, b; mov.b32 {s, b}, %2; mov.b32 %0, {s, s}; mov.b32 %1, {b, b}; }"
            : "=r"(scale), "=r"(bias)
            : "r"(both));
        const u32 sixteenth = fma_bf16(scale, 0x3d803d80, 0x80008000);
        Run<1> run;
        UNROLL for (u32 p = 0; p < 4; p++) {
            run.pairs[0][p] = fma_bf16(Codes::codes(words, p), Codes::raised(p) ? sixteenth : scale, bias);
        }
        return run;
    }
};

// With f16 or f32 scales, stored as they came: one weight at a time in f32, then rounded.
template <u32 BITS> struct AffineWide : Affine<BITS> {
    using Codes = Affine<BITS>;
    struct Scale {
        float scale, bias;
    };

    INLINE void load_scales(Scale (&scales)[4], const u8* stored, u32 block, u32 g, Grouping grouping) {
        const u32 index = (block >> grouping.shift) * 8 + g;
        if (grouping.scale_type) {
            const Quad* quads = (const Quad*)stored + 2 * index;
            UNROLL for (u32 r = 0; r < 4; r++) {
                scales[r] = Scale{quads[r / 2].v[r % 2 * 2], quads[r / 2].v[r % 2 * 2 + 1]};
            }
        } else {
            const uint4 loaded = ((const uint4*)stored)[index];
            const u32 words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
            UNROLL for (u32 r = 0; r < 4; r++) scales[r] = {f16_value(words[r]), f16_value(words[r] >> 16)};
        }
        UNROLL for (u32 r = 0; r < 4; r++) scales[r] = {scales[r].scale * 0x1p101f, scales[r].bias * 0x1p-32f};
    }

    INLINE Run<1> unpack(const u32 (&words)[Codes::WORDS], Scale scale) {
        Run<1> run;
        UNROLL for (u32 p = 0; p < 4; p++) {
            const u32 codes = Codes::codes(words, p);
            const float step = Codes::raised(p) ? scale.scale * 0x1p-4f : scale.scale;
            run.pairs[0][p] = bf16_pair(fma(float_of(codes << 16), step, scale.bias),
                                        fma(float_of(codes & 0xffff0000), step, scale.bias));
        }
        return run;
    }
};

INLINE u32 fma_f16(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// With f16 scales, to f16 operands for inputs that are f16 too. A code under the exponent of 1,024 adds itself to that.
struct AffineF16 : AffineBf16<4> {
    static constexpr float UNIT = 1.0f;
    static constexpr u32 ONE = 0x3c003c00, SIXTEENTH = 0x2c002c00, BASE = 0x64006400;
    static constexpr u32 LESS_BASE = 0xe400e400, LESS_SIXTEENTH_OF_BASE = 0xd400d400;

    INLINE Run<1> unpack(const u32 (&words)[1], Scale both) {
        const u32 scale = __byte_perm(both, 0, 0x1010), bias = __byte_perm(both, 0, 0x3232);
        Run<1> run;
        UNROLL for (u32 p = 0; p < 4; p++) {
            const u32 based = codes(words, p) | BASE;
            const u32 code =
                raised(p) ? fma_f16(based, SIXTEENTH, LESS_SIXTEENTH_OF_BASE) : fma_f16(based, ONE, LESS_BASE);
            run.pairs[0][p] = fma_f16(code, scale, bias);
        }
        return run;
    }
};

// Codes of 2 or 3 bits that are widened to 4 in registers, or of 5 or 6 that are widened to 8.
template <class Widened> struct Planes : Widened {};

// E2M1 or E4M3 codes. Set in the low bits of a bf16's exponent and the high ones of its
// mantissa, a code has its own value times 2⁻¹²⁶ or 2⁻¹²⁰, even if it is subnormal. Its scale makes that 2⁻³².
struct Minifloat {
    static constexpr u32 TERMS = 1;
    static constexpr float UNIT = 0x1p32f;

    // Both halves are 2 to this power.
    INLINE u32 power(int exponent) { return (127 + exponent) * 0x00800080; }
    INLINE u32 times(u32 a, u32 b) { return fma_bf16(a, b, 0x80008000); }

    // One half of a word in both.
    INLINE u32 twice(u32 word, u32 half) {
        u32 both[2];
        asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; mov.b32 %0, {a, a}; mov.b32 %1, {b, b}; }"
            : "=r"(both[0]), "=r"(both[1])
            : "r"(word));
        return both[half];
    }
};

// A code times its scale is exact. In each half of a word, the first pair has the bits 15 and 8 to 6, the next two
// those 3 and 6 lower, and the last the rest: 13 for its sign, and then 11, 10 and 14.
//
// A scale times 2⁹⁴ is stored as how many steps its bits are above the least one's. An E4M3 scale of zero is stored in
// the codes. The two halves of a `Scale` are for the two halves of a block.
struct Float4 : Minifloat {
    static constexpr u32 WORDS = 1;
    using Scale = u32;

    INLINE void load_scales(Scale (&scales)[4], const u8* stored, u32 block, u32 g, Grouping grouping) {
        const u32 halved = grouping.scale_type == SCALING_E4M3;
        const u32* groups = (const u32*)stored + (8 * block << halved) + g;
        const u32 early = groups[0], late = groups[8 * halved];
        UNROLL for (u32 r = 0; r < 4; r++) {
            const u32 steps = __byte_perm(early, late, 0x0400 + 0x0101 * r) & 0x00ff00ff;
            scales[r] = steps * (halved ? 16 : 128) + (halved ? power(94 - 9) : power(94 - 127));
        }
    }

    INLINE Run<1> unpack(const u32 (&words)[1], Scale scale) {
        // The last product has three copies of a code, none of which overlap.
        const u32 moved[4] = {words[0], words[0] * 8, words[0] * 64, (words[0] >> 8 & 0x006c006c) * 0x421};
        Run<1> run;
        UNROLL for (u32 p = 0; p < 4; p++) run.pairs[0][p] = times(moved[p] & 0x81c081c0, twice(scale, p / 2));
        return run;
    }
};

// Codes lie as affine ones do. A `Scale` is two bf16 terms, and an f32 one is stored as such, times 2⁸⁸. Only under
// that is a weight rounded.
struct Float8 : Minifloat {
    static constexpr u32 WORDS = 2;
    using Scale = u32;

    INLINE void load_scales(Scale (&scales)[4], const u8* stored, u32 block, u32 g, Grouping grouping) {
        UNROLL for (u32 r = 0; r < 4; r++) scales[r] = power(88) & 0xffff;
        if (grouping.scale_type == SCALING_F32) {
            const uint4 loaded = ((const uint4*)stored)[g];
            scales[0] = loaded.x, scales[1] = loaded.y, scales[2] = loaded.z, scales[3] = loaded.w;
        } else if (grouping.scale_type == SCALING_E8M0) {
            const u32 codes = ((const u32*)stored)[8 * block + g];
            UNROLL for (u32 r = 0; r < 4; r++) scales[r] = times((codes >> 8 * r & 0xff) << 7, power(88));
        }
    }

    INLINE Run<1> unpack(const u32 (&words)[2], Scale scale) {
        Run<1> run;
        UNROLL for (u32 p = 0; p < 4; p++) {
            const u32 raised = p % 2 ? words[p / 2] : words[p / 2] << 8;
            const u32 codes = (raised & 0x80008000) | (raised >> 4 & 0x07f007f0);
            run.pairs[0][p] = fma_bf16(codes, twice(scale, 0), times(codes, twice(scale, 1)));
        }
        return run;
    }
};

// The same weights under float8_inputs.cuh, which unpacks nothing.
struct Float8Inputs : Float8 {
    static constexpr float UNIT = 1.0f;
};

template <class Format> constexpr u32 INPUT_BYTES = 2;
template <> constexpr u32 INPUT_BYTES<Float8Inputs> = 1;

// Whether each output's sum is multiplied by a factor of its own.
template <class Format> constexpr bool HAS_FACTORS = __is_base_of(Minifloat, Format);

// How far apart a lane's outputs lie.
template <class Format> constexpr u32 OUTPUT_STEP = 1;

using Affine4 = AffineBf16<4>;
using Affine8 = AffineBf16<8>;
using Affine4Wide = AffineWide<4>;
using Affine8Wide = AffineWide<8>;
using Planes4 = Planes<Affine4>;
using Planes8 = Planes<Affine8>;
using Planes4Wide = Planes<Affine4Wide>;
using Planes8Wide = Planes<Affine8Wide>;
using Planes4F16 = Planes<AffineF16>;

// A lane's four runs of one block.
template <u32 TERMS> struct Block {
    Run<TERMS> runs[4];

    // The A operands in the order of their use: by term, then by 16 inputs, then by half of the strip's outputs.
    METHOD uint4 operand(u32 step) const {
        const u32 half = step % 2, pair = step / 2 % 2 * 2, term = step / 4;
        const u32 *upper = runs[2 * half].pairs[term], *lower = runs[2 * half + 1].pairs[term];
        return {upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]};
    }
};

// The same as they are stored.
template <class Format> struct Packed {
    u32 words[4][Format::WORDS];
    typename Format::Scale scales[4];

    Packed() = default;

    METHOD Packed(const u8* tile, u32 block, u32 lane, Grouping grouping) {
        const uint4* blocks = (const uint4*)tile;
        UNROLL for (u32 word = 0; word < Format::WORDS; word++) {
            const uint4 loaded = blocks[(block * Format::WORDS + word) * LANES + lane];
            const u32 four[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
            UNROLL for (u32 i = 0; i < 4; i++) {
                if constexpr (Format::WORDS == 2) words[2 * word + i % 2][i / 2] = four[i];
                else words[i][word] = four[i];
            }
        }
        Format::load_scales(scales, (const u8*)(blocks + BLOCKS * Format::WORDS * LANES), block, lane / 4, grouping);
    }

    METHOD Block<Format::TERMS> unpack() const {
        Block<Format::TERMS> block;
        UNROLL for (u32 r = 0; r < 4; r++) block.runs[r] = Format::unpack(words[r], scales[r]);
        return block;
    }
};

// A block is a plane of each code's low bits, 2 or 4, and then a plane of the rest. In a plane of n bits a lane has n
// words, and a code has n bits of a nibble, which it shares with the same code of the lane's other outputs. Nibbles
// are in the order of 4-bit codes; for widening to 8 bits, the second and third pairs change places.
template <class Widened> struct Packed<Planes<Widened>> {
    static constexpr u32 LOW = 2 * Widened::WORDS;
    u32 low[LOW], high[LOW / 2], high_bits;
    typename Widened::Scale scales[4];

    Packed() = default;

    METHOD Packed(const u8* tile, u32 block, u32 lane, Grouping grouping) : high_bits(grouping.bits - LOW) {
        const u32* plane = (const u32*)tile + block * grouping.bits * LANES;
        if constexpr (LOW == 2) {
            const uint2 loaded = ((const uint2*)plane)[lane];
            low[0] = loaded.x, low[1] = loaded.y;
        } else {
            const uint4 loaded = ((const uint4*)plane)[lane];
            low[0] = loaded.x, low[1] = loaded.y, low[2] = loaded.z, low[3] = loaded.w;
        }
        // A plane of one bit is read twice. Without a plane, the word after the block is read and masked away.
        UNROLL for (u32 i = 0; i < LOW / 2; i++) high[i] = plane[LOW * LANES + lane * high_bits + i * high_bits / 2];
        Widened::load_scales(scales, tile + BLOCKS * grouping.bits * LANES * 4, block, lane / 4, grouping);
    }

    METHOD Block<1> unpack() const {
        Block<1> block;
        const u32 mask = 0x11111111u * ((1 << high_bits) - 1);
        UNROLL for (u32 r = 0; r < 4; r++) {
            const u32 upper = high[r / 2 % (LOW / 2)] >> r * high_bits % 4 & mask;
            u32 words[Widened::WORDS];
            if constexpr (LOW == 2) {
                words[0] = (low[r / 2] >> r % 2 * 2 & 0x33333333u) | upper << 2;
            } else {
                words[0] = (low[r] & 0x0f0f0f0fu) | (upper << 4 & 0xf0f0f0f0u);
                words[1] = (low[r] >> 4 & 0x0f0f0f0fu) | (upper & 0xf0f0f0f0u);
            }
            block.runs[r] = Widened::unpack(words, scales[r]);
        }
        return block;
    }
};

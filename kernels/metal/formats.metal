// The unpacking step of each weight format: from packed words to f32. src/backend/metal/pack.rs writes them.
//
// A matrix lies as [strip of 32 outputs][chunk of 128 inputs], so a warp reads straight through memory. In such a
// *tile*, the lane at row r and quarter q has the 32 inputs from 32q of each of the outputs 4r to 4r + 3: a *run*,
// which lies within one group, and takes as many words as a weight takes bits. The low halves of those words hold the
// run's first 16 weights, packed as in the checkpoint, and the high halves its last 16; f32 weights take words by
// turns. A tile lies as [word][row][quarter][output], and then its scales as [group][output], each with any bias.

#define STRIP 32u
// A chunk is multiplied in steps, each of which takes one weight from either half of every run.
#define STEPS 16u

#define FLOAT_BF16 0u
#define FLOAT_F16 1u
#define FLOAT_F32 2u

struct Matrix {
    DEVICE const Words* tiles;
    // A tile's length counts `Words`, and a group is 2 to the power `group_shift` runs. A minifloat's
    // `scale_type` is a `SCALING`, which gives its group too, and that of a trellis is its `CODEBOOK`.
    u32 strips, chunks, tile_length, group_shift, scale_type;
};

INLINE DEVICE const Words* tile_at(Matrix matrix, u32 strip, u32 chunk) {
    return matrix.tiles + u64(strip * matrix.chunks + chunk) * matrix.tile_length;
}

// Those of the outputs 4 * `row` to 4 * `row` + 3 of a strip.
INLINE Quad factors_at(Matrix matrix, u32 strip, u32 row) {
    return load_quad((DEVICE const float*)tile_at(matrix, matrix.strips, 0) + strip * STRIP + 4 * row);
}

// A lane's weights in one step, for its four outputs.
struct Operands {
    Quad first, second;
};

// From a word for each output, with a 16-bit float in each half.
INLINE Operands widened_halves(Words words, u32 type) {
    Operands wide;
    UNROLL for (u32 i = 0; i < 4; i++) {
        Pair pair{bf16_at(words, 2 * i), bf16_at(words, 2 * i + 1)};
        if (type == FLOAT_F16) pair = f16_pair(words.v[i]);
        wide.first.v[i] = pair.first;
        wide.second.v[i] = pair.second;
    }
    return wide;
}

// A format is a lane's view of one tile, which `open` makes and `unpack` reads. If it `has_factors`, each output's
// sum is then multiplied by its own. A lane's outputs lie `output_step` apart.
template <u32 TYPE> struct Dense {
    DEVICE const Words* words;

    INLINE bool has_factors() { return false; }
    INLINE u32 output_step() { return 1; }

    METHOD void open(Matrix matrix, u32 strip, u32 chunk, LaneSpot spot) {
        words = tile_at(matrix, strip, chunk) + 4 * spot.row + spot.quarter;
    }

    METHOD Operands unpack(u32 step) const {
        if (TYPE != FLOAT_F32) return widened_halves(words[step * LANES], TYPE);
        DEVICE const float* first = (DEVICE const float*)(words + 2 * step * LANES);
        return Operands{load_quad(first), load_quad(first + 4 * LANES)};
    }
};

template <u32 BITS> struct Affine {
    DEVICE const Words* words;
    // Scales first, and biases second.
    Operands terms;

    INLINE bool has_factors() { return false; }
    INLINE u32 output_step() { return 1; }

    METHOD void open(Matrix matrix, u32 strip, u32 chunk, LaneSpot spot) {
        DEVICE const Words* tile = tile_at(matrix, strip, chunk);
        words = tile + 4 * spot.row + spot.quarter;
        const u32 own = (spot.quarter >> matrix.group_shift) * 8 + spot.row;
        if (matrix.scale_type != FLOAT_F32) {
            terms = widened_halves(tile[BITS * LANES + own], matrix.scale_type);
            return;
        }
        DEVICE const float* stored = (DEVICE const float*)(tile + BITS * LANES + 2 * own);
        UNROLL for (u32 i = 0; i < 4; i++) {
            terms.first.v[i] = stored[2 * i];
            terms.second.v[i] = stored[2 * i + 1];
        }
    }

    METHOD Operands unpack(u32 step) const {
        const u32 word = step * BITS / 16, shift = step * BITS % 16;
        // Codes of 3, 5 and 6 bits may go on in the next word.
        const u32 here = min(BITS, 16 - shift);
        const u32 mask = ((1u << BITS) - 1) * 0x10001u, early_mask = ((1u << here) - 1) * 0x10001u;
        // Shifts are slow too, so codes stay where they lie in a byte if they can.
        const u32 raised = here == BITS && shift % 8 + BITS <= 10 ? shift % 8 : 0;
        const Words early = words[word * LANES], late = words[(here == BITS ? word : word + 1) * LANES];
        Operands weights;
        UNROLL for (u32 i = 0; i < 4; i++) {
            const u32 low = early.v[i] >> (shift - raised) & early_mask << raised;
            const u32 high = late.v[i] << here & (mask ^ early_mask);
            const Pair pair = scaled_codes(low | high, raised, terms.first.v[i], terms.second.v[i]);
            weights.first.v[i] = pair.first;
            weights.second.v[i] = pair.second;
        }
        return weights;
    }
};

// E2M1 or E4M3 codes. Set in the low bits of an f16's exponent and the high ones of its mantissa, a code has its own
// value times a power of two, even if it is subnormal.
template <u32 BITS> struct Minifloat {
    DEVICE const Words* words;
    // For each half of a run, with that power of two taken out.
    Operands scales;

    INLINE bool has_factors() { return true; }
    INLINE u32 output_step() { return 1; }

    // Scale `i` of a lane's four, in the group that has its run's inputs from 16 * `side`.
    INLINE float scale(DEVICE const u32* stored, u32 scaling, LaneSpot spot, u32 side, u32 i) {
        if (scaling == SCALING_NONE) return 1.0f;
        if (scaling == SCALING_F32) return float_of(stored[4 * spot.row + i]);
        const u32 group = scaling == SCALING_E4M3 ? 2 * spot.quarter + side : spot.quarter;
        const u32 code = stored[8 * group + spot.row] >> 8 * i & 0xffu;
        return scaling == SCALING_E4M3 ? f16_pair(code << 7).first * 256.0f : float_of(code << 23);
    }

    METHOD void open(Matrix matrix, u32 strip, u32 chunk, LaneSpot spot) {
        DEVICE const Words* tile = tile_at(matrix, strip, chunk);
        words = tile + 4 * spot.row + spot.quarter;
        DEVICE const u32* stored = (DEVICE const u32*)(tile + BITS * LANES);
        const float unit = BITS == 4 ? 16384.0f : 256.0f;
        UNROLL for (u32 i = 0; i < 4; i++) {
            scales.first.v[i] = scale(stored, matrix.scale_type, spot, 0, i) * unit;
            scales.second.v[i] = scale(stored, matrix.scale_type, spot, 1, i) * unit;
        }
    }

    METHOD Operands unpack(u32 step) const {
        const Words codes = words[step * BITS / 16 * LANES];
        Operands weights;
        UNROLL for (u32 i = 0; i < 4; i++) {
            // Each half of the word now starts with its code.
            const u32 raised = codes.v[i] << (16 - BITS - step * BITS % 16);
            const u32 magnitudes = BITS == 4 ? raised >> 3 & 0x0e000e00u : raised >> 1 & 0x3f803f80u;
            const Pair pair = f16_pair((raised & 0x80008000u) | magnitudes);
            weights.first.v[i] = pair.first * scales.first.v[i];
            weights.second.v[i] = pair.second * scales.second.v[i];
        }
        return weights;
    }
};

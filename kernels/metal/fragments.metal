// The 8 by 8 matrix multiplication that the matmul and attention share, and the widening of its operands to f32.

// A lane's two neighbouring elements of an 8 by 8 matrix.
struct Pair {
    float first, second;
};

// Its pairs of four matrices, which make two quads.
struct Pairs {
    Pair v[4];

    METHOD Quad side(u32 which) const {
        Quad x;
        UNROLL for (u32 i = 0; i < 4; i++) x.v[i] = which == 0 ? v[i].first : v[i].second;
        return x;
    }
};

// A lane's pair is in `row`, from column `2 * quarter`. The specification leaves this open. MLX relies on it too, and
// the self-check would fail on a GPU that differed.
struct LaneSpot {
    u32 row, quarter;
};

INLINE LaneSpot lane_spot(u32 lane) {
    return LaneSpot{lane / 16 * 4 + lane / 2 % 4, lane / 8 % 2 * 2 + lane % 2};
}

// Over the four lanes of a row, which all get the same bits.
INLINE float row_sum(float value) {
    value += shuffle_xor(value, 1);
    return value + shuffle_xor(value, 8);
}

INLINE float row_max(float value) {
    value = max(value, shuffle_xor(value, 1));
    return max(value, shuffle_xor(value, 8));
}

// `left · right + sums`, by a whole warp. An element's bits depend on its own row and column alone.
INLINE Pair multiply_add(Pair left, Pair right, Pair sums) {
    metal::simdgroup_float8x8 a, b, c, d;
    a.thread_elements()[0] = left.first;
    a.thread_elements()[1] = left.second;
    b.thread_elements()[0] = right.first;
    b.thread_elements()[1] = right.second;
    c.thread_elements()[0] = sums.first;
    c.thread_elements()[1] = sums.second;
    metal::simdgroup_multiply_accumulate(d, a, b, c);
    return Pair{d.thread_elements()[0], d.thread_elements()[1]};
}

// Sixteen bytes, loaded at once.
struct Words {
    uint4 v;
};

// One of eight bf16 values.
INLINE float bf16_at(Words words, u32 index) {
    return float_of(index % 2 == 0 ? words.v[index / 2] << 16 : words.v[index / 2] & 0xffff0000u);
}

INLINE Pair f16_pair(u32 word) {
    const half2 both = as_type<half2>(word);
    return Pair{float(both.x), float(both.y)};
}

// `scale · code + bias` for the code in each half of a word, which lies `raised` bits up and within the low ten.
//
// Converting an integer is slow, and widening an f16 is free. So a code is set in the mantissa of the power of two at
// which that bit is worth one, and the bias takes that power away again.
INLINE Pair scaled_codes(u32 codes, u32 raised, float scale, float bias) {
    const Pair lifted = f16_pair(codes | (25 - raised) * 0x04000400u);
    const float lowered = fma(-float(1024u >> raised), scale, bias);
    return Pair{fma(lifted.first, scale, lowered), fma(lifted.second, scale, lowered)};
}

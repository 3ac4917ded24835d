// The Walsh-Hadamard transform, in Sylvester's order, of values that threads hold four at a time.
#pragma once

// One butterfly between two threads, of which the `later` keeps the difference.
INLINE Quad butterfly(Quad own, Quad other, bool later) {
    UNROLL for (u32 i = 0; i < 4; i++) own.v[i] = other.v[i] + (later ? -own.v[i] : own.v[i]);
    return own;
}

// Of the 128 values of a whole warp, and not yet scaled.
INLINE Quad warp_hadamard(Quad x, u32 lane) {
    const float a = x.v[0] + x.v[1], b = x.v[0] - x.v[1], c = x.v[2] + x.v[3], d = x.v[2] - x.v[3];
    x = Quad{{a + c, b + d, a - c, b - d}};
    UNROLL for (u32 mask = 1; mask < LANES; mask *= 2) {
        Quad other;
        UNROLL for (u32 i = 0; i < 4; i++) other.v[i] = shuffle_xor(x.v[i], mask);
        x = butterfly(x, other, (lane & mask) != 0);
    }
    return x;
}

// One side of a stack of matrices, each of which may be in a rotated basis of its own, in blocks of 128.
struct Bases {
    // As [matrix][column], or null if they are not rotated.
    DEVICE const float* scales;
    u32 width;
};

// A whole warp takes its columns into the basis of a matrix's inputs, or `back` out of that of its outputs.
INLINE Quad change_basis(Quad x, Bases bases, u32 matrix, u32 column, Place at, bool back) {
    if (!bases.scales) return x;
    const Quad scales = load_quad(bases.scales + u64(matrix) * bases.width + column);
    UNROLL for (u32 i = 0; i < 4; i++) x.v[i] *= back ? 1.0f : scales.v[i];
    x = warp_hadamard(x, at.lane());
    UNROLL for (u32 i = 0; i < 4; i++) x.v[i] *= back ? 0.088388348f * scales.v[i] : 0.088388348f;
    return x;
}

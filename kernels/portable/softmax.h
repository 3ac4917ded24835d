// A partial result of attention, and the one rule by which two are joined.
//
// A partial holds a head's weighted sum of values, then a quad with the largest score and the sum of the masses,
// both sums relative to that score. Attention may use the rest of that quad. Partials lie as
// [partial][head][head_dim + 4].
#pragma once

// The largest score of no keys. It is finite, so that differences with it are never NaN.
#define NO_SCORE -1e30f

struct alignas(8) Softmax {
    float largest, mass;
};

// What the earlier and the later sums are multiplied by.
struct Blend {
    float earlier, later;
    METHOD float of(float before, float after) const { return fma(before, earlier, after * later); }
};

// Joining with an empty partial, on either side, changes no bit of the other.
INLINE Blend join(THREAD Softmax& running, Softmax next) {
    const float largest = max(running.largest, next.largest);
    const float lesser = exact_exp(min(running.largest, next.largest) - largest);
    const Blend blend = running.largest < next.largest ? Blend{lesser, 1.0f} : Blend{1.0f, lesser};
    running = Softmax{largest, blend.of(running.mass, next.mass)};
    return blend;
}

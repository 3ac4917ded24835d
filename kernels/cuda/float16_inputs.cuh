// The rotation that leaves a matmul's inputs in f16, for `Planes4F16`.
#pragma once

#include "../portable/columns.h"
#include "../portable/hadamard.h"
#include "../portable/rotate.h"

// Two values rounded to f16, the first in the low half. One that is too large becomes the largest, and a NaN passes.
INLINE u32 f16_pair(float first, float second) {
    constexpr float LARGEST = 65504.0f;
    const auto within = [](float x) { return fabsf(x) > LARGEST && fabsf(x) < INFINITE ? copysignf(LARGEST, x) : x; };
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(within(second)), "f"(within(first)));
    return pair;
}

KERNEL_SHARING(rotate_to_float16, RotateArgs, ROTATE_THREADS, Exchange) {
    if (at.row >= *args.rows) return;
    const Quad x = rotated_run(args, at, shared);
    *activation_at(args.to.narrow, at.row, rotated_column(args, at)) =
        RoundedQuad{f16_pair(x.v[0], x.v[1]), f16_pair(x.v[2], x.v[3])};
}

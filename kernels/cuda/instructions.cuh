// The PTX instructions that the matmul and attention share.
#pragma once

#include "wgmma.cuh"

// Tells the compiler that a warp's lanes agree on a value, and keeps it from computing that again in every loop.
INLINE u32 uniform(u32 value) { return __shfl_sync(~0u, value, 0); }

// sums (16 × 8) += a (16 × 16) · b (16 × 8). An element's bits depend on its own row and column alone.
INLINE void mma(float (&sums)[4], uint4 a, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." OPERANDS ".f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Four 8 × 8 pieces of 16-bit values. Each lane names a row of one, in shared memory.
template <bool TRANSPOSED = false> INLINE uint4 load_pieces(u32 row) {
    uint4 x;
    if constexpr (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                     : "r"(row));
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                     : "r"(row));
    }
    return x;
}

// As `copy_16`, for 4 bytes.
INLINE void copy_4(u32 to, const void* from, bool wanted) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(wanted ? 4 : 0) : "memory");
}

// What the portable kernels need from Metal: the same names as cuda/prelude.cuh.
//
// Metal compiles one text with no includes of its own, so src/backend/metal/shaders.rs joins each library's files.
#include <metal_stdlib>

// Without fast math, Metal would still fuse a product into a sum. `fma` is to be the only fused step.
#pragma METAL fp math_mode(safe)
#pragma METAL fp contract(off)
// No library uses all of the common functions.
#pragma clang diagnostic ignored "-Wunused-function"

using u8 = uchar;
using u16 = ushort;
using u32 = uint;
using u64 = ulong;

#define DEVICE device
#define LOCAL threadgroup
#define THREAD thread
#define ARGUMENT constant

#define METHOD inline __attribute__((always_inline))
#define INLINE static METHOD
#define OUTLINED INLINE
#define UNROLL _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")

#define LANES 32u
#define LOCAL_BYTES 32768u

// Where a thread is: in a grid of blocks, `row` by `part`, of `LANES`-wide warps. Metal calls these threadgroups and
// SIMD-groups.
struct Place {
    u32 thread_id, part, row;
    METHOD u32 lane() const { return thread_id % LANES; }
    METHOD u32 warp() const { return thread_id / LANES; }
};

// Here a kernel starts only when the one ahead of it has ended.
INLINE void await_inputs() {}
// Metal has no such hint.
INLINE void warm_line(DEVICE const void*) {}

// A copy of 16 bytes, which here has landed at once.
template <class T> INLINE void start_copy(LOCAL T* to, DEVICE const float* from) { *to = *(DEVICE const T*)from; }
INLINE void await_copies() {}

// Only CUDA limits registers by the blocks that should fit together.
#define FITTING(blocks, threads) (threads)

INLINE void store_if(bool wanted, DEVICE float* place, float value) {
    if (wanted) *place = value;
}

// The arguments are one struct, whose pointers are the GPU addresses of resident buffers.
#define ENTRY(name, Args, threads)                                                              \
    [[max_total_threads_per_threadgroup(threads)]] kernel void name(                            \
        constant Args& args [[buffer(0)]], uint2 group [[threadgroup_position_in_grid]],        \
        uint thread_id [[thread_index_in_threadgroup]])

// Opens the body of a kernel, which sees `args` and `at`.
#define KERNEL(name, Args, threads)                                                             \
    INLINE void name##_body(constant Args& args, Place at);                                     \
    ENTRY(name, Args, threads) { name##_body(args, Place{thread_id, group.x, group.y}); }       \
    INLINE void name##_body(constant Args& args, Place at)

// The same with `shared`, one for each block. Only a kernel's own function may declare that.
#define KERNEL_SHARING(name, Args, threads, Shared)                                             \
    static_assert(sizeof(Shared) <= LOCAL_BYTES, "an M1 has 32 KiB of threadgroup memory");     \
    INLINE void name##_body(constant Args& args, Place at, threadgroup Shared& shared);         \
    ENTRY(name, Args, threads) {                                                                \
        threadgroup Shared shared;                                                              \
        name##_body(args, Place{thread_id, group.x, group.y}, shared);                          \
    }                                                                                           \
    INLINE void name##_body(constant Args& args, Place at, threadgroup Shared& shared)

// Metal's names are taken one by one, since many of the rest are the names of things here.
using metal::fabs;
using metal::fma;
using metal::fmax;
using metal::fmin;
using metal::rint;

INLINE float sqrt(float value) { return metal::precise::sqrt(value); }
INLINE float min(float a, float b) { return fmin(a, b); }
INLINE float max(float a, float b) { return fmax(a, b); }
INLINE u32 min(u32 a, u32 b) { return a < b ? a : b; }
INLINE u32 max(u32 a, u32 b) { return a < b ? b : a; }
INLINE u64 max(u64 a, u64 b) { return a < b ? b : a; }

INLINE void block_barrier() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }
INLINE void device_barrier() { metal::threadgroup_barrier(metal::mem_flags::mem_device); }
INLINE void warp_barrier() { metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup); }

INLINE float shuffle_xor(float value, u32 mask) { return metal::simd_shuffle_xor(value, ushort(mask)); }
INLINE u32 shuffle_xor(u32 value, u32 mask) { return metal::simd_shuffle_xor(value, ushort(mask)); }
// Within eight neighbouring lanes, whatever the warp's others are doing.
template <class T> INLINE T shuffle_eight(T value, u32 mask) { return shuffle_xor(value, mask); }

// Metal shuffles no more than 32 bits.
INLINE u64 shuffle_xor(u64 value, u32 mask) {
    const u32 low = shuffle_xor(u32(value), mask), high = shuffle_xor(u32(value >> 32), mask);
    return u64(high) << 32 | low;
}

INLINE u64 shuffle_up(u64 value, u32 distance) {
    const u32 low = metal::simd_shuffle_up(u32(value), ushort(distance));
    const u32 high = metal::simd_shuffle_up(u32(value >> 32), ushort(distance));
    return u64(high) << 32 | low;
}

// Returns the earlier value.
INLINE u32 local_add(LOCAL u32* counter, u32 amount) {
    return metal::atomic_fetch_add_explicit((LOCAL metal::atomic_uint*)counter, amount, metal::memory_order_relaxed);
}

INLINE u32 bits_of(float value) { return as_type<u32>(value); }
INLINE float float_of(u32 bits) { return as_type<float>(bits); }

// Metal may round a conversion toward zero. These two are exact, and the low bits are kept only to break a tie.
INLINE float nearest_float(u64 mass) {
    const u64 kept = mass >> 15 | u64((mass & 0x7fff) != 0);
    return fma(float(u32(kept >> 24)), 16777216.0f, float(u32(kept) & 0xffffffu)) * 32768.0f;
}

// To the nearest, and ties to even. Integers do it alike on every chip, which an M1's lack of bf16 might not.
INLINE u32 bf16_bits(float value) {
    const u32 bits = bits_of(value);
    return (bits & 0x7fffffffu) > 0x7f800000u ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}

// Two values rounded to bf16, the first in the low half.
INLINE u32 bf16_pair(float first, float second) { return bf16_bits(first) | bf16_bits(second) << 16; }

// What the portable kernels need from CUDA. metal/prelude.metal supplies the same names.
//
// Everything is compiled without fast-math and without contraction, so an operator rounds once and `fma` is the only
// fused step.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// The address spaces of pointers and references: all blocks', one block's, one thread's, and a kernel's arguments.
#define DEVICE
#define LOCAL
#define THREAD
#define ARGUMENT

#define INLINE static __device__ __forceinline__
#define METHOD __device__ __forceinline__
#define OUTLINED static __device__ __noinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

constexpr u32 LANES = 32;
// The most shared memory that a kernel may declare.
constexpr u32 LOCAL_BYTES = 48 << 10;

// Where a thread is: in a grid of blocks, `row` by `part`, of `LANES`-wide warps.
struct Place {
    u32 thread_id, part, row;
    METHOD u32 lane() const { return thread_id % LANES; }
    METHOD u32 warp() const { return thread_id / LANES; }
};

// On Hopper a kernel starts while those before it still run. Until `await_inputs` it may read only what no kernel
// writes, and may write nothing. Block 0 must always wait, so that a kernel never ends before the one ahead of it.
INLINE void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A hint that the cache line with this byte will soon be read.
INLINE void warm_line(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// Without a branch, past which the compiler would move nothing. The kernel must not read the place.
INLINE void store_if(bool wanted, float* place, float value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.f32 [%1], %2; }"
                 :
                 : "r"(u32(wanted)), "l"(place), "f"(value));
}

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Starts a copy of 16 bytes to shared memory. Unless `wanted`, it reads nothing and writes zeros.
INLINE void copy_16(u32 to, const void* from, bool wanted = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(wanted ? 16 : 0) : "memory");
}

template <class T> INLINE void start_copy(T* to, const float* from) { copy_16(shared_address(to), from); }

// Until this thread's have landed.
INLINE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// In place of a kernel's threads, this limits its registers so that a multiprocessor holds so many blocks.
#define FITTING(blocks, threads) ((blocks) * (threads))

// Asking for one block frees ptxas to issue loads together.
#define ENTRY(name, Args, threads) \
    extern "C" __global__ void __launch_bounds__(threads, 1) name(const __grid_constant__ Args args)

// Opens the body of a kernel, which sees `args` and `at`.
#define KERNEL(name, Args, threads)                                            \
    INLINE void name##_body(const Args& args, Place at);                       \
    ENTRY(name, Args, threads) {                                               \
        start_next_kernel();                                                   \
        name##_body(args, Place{threadIdx.x, blockIdx.x, blockIdx.y});         \
    }                                                                          \
    INLINE void name##_body(const Args& args, Place at)

// The same with `shared`, one for each block.
#define KERNEL_SHARING(name, Args, threads, Shared)                            \
    INLINE void name##_body(const Args& args, Place at, Shared& shared);       \
    ENTRY(name, Args, threads) {                                               \
        __shared__ Shared shared;                                              \
        start_next_kernel();                                                   \
        name##_body(args, Place{threadIdx.x, blockIdx.x, blockIdx.y}, shared); \
    }                                                                          \
    INLINE void name##_body(const Args& args, Place at, Shared& shared)

// The first need order only the block's shared memory, and the second orders its accesses to the device's too.
INLINE void block_barrier() { __syncthreads(); }
INLINE void device_barrier() { __syncthreads(); }
INLINE void warp_barrier() { __syncwarp(); }
template <class T> INLINE T shuffle_xor(T value, u32 mask) { return __shfl_xor_sync(~0u, value, mask); }
// Within eight neighbouring lanes, whatever the warp's others are doing.
template <class T> INLINE T shuffle_eight(T value, u32 mask) {
    return __shfl_xor_sync(0xffu << (threadIdx.x & 24), value, mask);
}
template <class T> INLINE T shuffle_up(T value, u32 distance) { return __shfl_up_sync(~0u, value, distance); }
// Returns the earlier value.
INLINE u32 local_add(LOCAL u32* counter, u32 amount) { return atomicAdd(counter, amount); }

INLINE u32 bits_of(float value) { return __float_as_uint(value); }
INLINE float float_of(u32 bits) { return __uint_as_float(bits); }
// Of a sum of masses, from 2⁴⁰ to 2⁶³. Ties go to even.
INLINE float nearest_float(u64 mass) { return float(mass); }

// Two values rounded to bf16, the first in the low half.
INLINE u32 bf16_pair(float first, float second) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

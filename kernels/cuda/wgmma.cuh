// Hopper's products by four warps at once, which run while the warps go on. For 16 bits they give the bits of `mma`.
#pragma once

constexpr bool HOPPER = __CUDA_ARCH__ >= 900;
constexpr u32 WARPGROUP = 4;

#ifdef FLOAT16_INPUTS
#define OPERANDS "f16.f16"
#else
#define OPERANDS "bf16.bf16"
#endif

#define SUMS_1(at) "+f"(sums[at][0]), "+f"(sums[at][1]), "+f"(sums[at][2]), "+f"(sums[at][3])
#define SUMS_2(at) SUMS_1(at), SUMS_1(at + 1)
#define SUMS_4(at) SUMS_2(at), SUMS_2(at + 2)
#define SUMS_8(at) SUMS_4(at), SUMS_4(at + 4)
#define SUMS_16(at) SUMS_8(at), SUMS_8(at + 8)
#define NAMES_1 "%0,%1,%2,%3"
#define NAMES_2 NAMES_1 ",%4,%5,%6,%7"
#define NAMES_4 NAMES_2 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_8 NAMES_4 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_16                                                                   \
    NAMES_8 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48" \
            ",%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

// Starts sums += a · b, where `b` describes 16 inputs of each of `columns` in shared memory: a column's lie together,
// unless it is `TRANSPOSED`. With E4M3 there are 32 inputs, and the `FIRST` product starts from zero.
#define WGMMA(groups, columns, operands, flag)                                                                    \
    template <bool TRANSPOSED = false> INLINE void wgmma(float (*sums)[4], Groups<groups>, uint4 a, u64 b) {      \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." OPERANDS " {" NAMES_##groups "}, "   \
                     operands ", 1, 1, 1, " flag ";"                                                              \
                     : SUMS_##groups(0)                                                                           \
                     : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(u32(TRANSPOSED)));                     \
    }                                                                                                             \
    template <bool FIRST> INLINE void wgmma_e4m3(float (*sums)[4], Groups<groups>, uint4 a, u64 b) {              \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k32.f32.e4m3.e4m3 {" NAMES_##groups "}, "      \
                     operands ", " flag ", 1, 1;"                                                                 \
                     : SUMS_##groups(0)                                                                           \
                     : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(u32(!FIRST)));                         \
    }

// So many times 8 columns.
template <u32> struct Groups {};

WGMMA(1, 8, "{%4,%5,%6,%7}, %8", "%9")
WGMMA(2, 16, "{%8,%9,%10,%11}, %12", "%13")
WGMMA(4, 32, "{%16,%17,%18,%19}, %20", "%21")
WGMMA(8, 64, "{%32,%33,%34,%35}, %36", "%37")
WGMMA(16, 128, "{%64,%65,%66,%67}, %68", "%69")

// Of an operand in shared memory, whose pieces lie so many bytes apart in its two directions.
INLINE u64 descriptor(u32 address, u32 leading, u32 stride, bool swizzled) {
    return u64(swizzled) << 62 | u64(stride / 16) << 32 | u64(leading / 16) << 16 | address % (1 << 18) / 16;
}

// Keeps the compiler from moving work on the sums across the instructions that order them.
template <u32 GROUPS> INLINE void pin(float (&sums)[GROUPS][4]) {
    UNROLL for (u32 i = 0; i < 4 * GROUPS; i++) asm volatile("" : "+f"(sums[i / 4][i % 4]));
}

INLINE void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void close_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until only the latest `PENDING` batches are left.
template <u32 PENDING> INLINE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Lets the tensor cores and bulk copies see this thread's writes to shared memory, after the next barrier.
INLINE void publish_shared() {
    if constexpr (HOPPER) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

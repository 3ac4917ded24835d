// Every kernel that touches keys and values, for packed ones of either width.
//
// A tile's codes are copied into the second stage while the tile before it is multiplied, and then unpacked into the
// first. A thread unpacks only what it copied itself.
#include "prelude.cuh"

#include "../portable/layout.h"
#include "../portable/math.h"
#include "../portable/softmax.h"
#include "../portable/spans.h"
#include "instructions.cuh"

#include "../portable/packed.h"

#include "../portable/merge.h"
#include "../portable/rope.h"
#include "attention.cuh"

// Eight codes, a byte each, in bf16. Each is exact in f32 first: set in the mantissa of 2^15, and then scaled.
INLINE uint4 unpacked(u32 early, u32 late, float scale, float bias) {
    float x[8];
    UNROLL for (u32 i = 0; i < 8; i++) {
        x[i] = fma(float_of(__byte_perm(i < 4 ? early : late, 0x47000000, 0x7404 + i % 4 * 16)), scale, bias);
    }
    return {bf16_pair(x[0], x[1]), bf16_pair(x[2], x[3]), bf16_pair(x[4], x[5]), bf16_pair(x[6], x[7])};
}

template <u32 DIM> struct Unpacking : Tile<DIM> {
    using Tile<DIM>::KEYS, Tile<DIM>::STAGE_BYTES, Tile<DIM>::THREADS;
    // A *unit* is one group of a key and of its value. A thread's units are of one key. The second stage lies as
    // [key, value][first piece, second piece][unit], and then the units' scales. At 4 bits there is no second piece.
    static constexpr u32 UNITS = KEYS * DIM / GROUP;
    static_assert(THREADS % KEYS == 0 && (4 * 16 + 4) * UNITS <= STAGE_BYTES, "the units fit a stage");

    INLINE u32 codes_at(u32 side, u32 piece, u32 unit) {
        return STAGE_BYTES + 16 * ((2 * side + piece) * UNITS + unit);
    }

    INLINE u32 scales_at(u32 unit) { return codes_at(2, 0, 0) + 4 * unit; }

    // Calls `codes` and `scales` with an offset in shared memory and what belongs there, for this thread's units.
    template <class Codes, class Scales>
    INLINE void each_copy(const Source& source, u32 start, Codes codes, Scales scales) {
        const u32 address = source.address(source.page(start), start + threadIdx.x % KEYS);
        const Slot slot = slot_at(source.state, address, source.head);
        const u32 pieces = source.state.bits / 4;
        ROLLED for (u32 unit = threadIdx.x; unit < UNITS; unit += THREADS) {
            UNROLL for (u32 side = 0; side < 2; side++) {
                const Quad* first = slot.piece(side * slot.pieces + unit / KEYS * pieces);
                codes(codes_at(side, 0, unit), first);
                if (pieces > 1) codes(codes_at(side, 1, unit), first + PAGE_SLOTS);
            }
            scales(scales_at(unit), slot.scales(unit / KEYS));
        }
    }

    INLINE u32 stage(u32) { return 0; }

    INLINE void warm(const Source& source, u32 start) {
        if (threadIdx.x % 4 != 0 || start + threadIdx.x % KEYS >= source.span.end) return;
        const auto visit = [](u32, const void* from) { warm_line(from); };
        each_copy(source, start, visit, visit);
    }

    // A key past the span's end gets scales of zero, and so unpacks to zeros.
    INLINE void fetch(const Source& source, u32 start) {
        const u32 memory = shared_address(source.memory);
        const bool exists = start + threadIdx.x % KEYS < source.span.end;
        if (start < source.span.end) {
            each_copy(
                source, start, [=](u32 offset, const Quad* from) { copy_16(memory + offset, from, exists); },
                [=](u32 offset, const u32* from) { copy_4(memory + offset, from, exists); });
        }
    }

    INLINE void finish(const Source& source) {
        await_copies();
        // Other warps may still be reading the tile before.
        __syncthreads();
        const u32 bits = source.state.bits, nibbles = 0x0f0f0f0f;
        const float zero = 32768.0f + float(1u << (bits - 1));
        ROLLED for (u32 unit = threadIdx.x; unit < UNITS; unit += THREADS) {
            const u32 scales = *(const u32*)(source.memory + scales_at(unit));
            ROLLED for (u32 side = 0; side < 2; side++) {
                const float scale = float_of(scales << 16 * side & 0xffff0000), bias = -zero * scale;
                uint4 early = *(const uint4*)(source.memory + codes_at(side, 0, unit)), late;
                if (bits == 8) {
                    late = *(const uint4*)(source.memory + codes_at(side, 1, unit));
                } else {
                    late = {early.z & nibbles, early.z >> 4 & nibbles, early.w & nibbles, early.w >> 4 & nibbles};
                    early = {early.x & nibbles, early.x >> 4 & nibbles, early.y & nibbles, early.y >> 4 & nibbles};
                }
                const u32 words[8] = {early.x, early.y, early.z, early.w, late.x, late.y, late.z, late.w};
                u8* tile = source.memory + side * Tile<DIM>::BYTES;
                UNROLL for (u32 i = 0; i < 4; i++) {
                    const u32 offset = Tile<DIM>::piece_offset(threadIdx.x % KEYS, unit / KEYS * 4 + i);
                    *(uint4*)(tile + offset) = unpacked(words[2 * i], words[2 * i + 1], scale, bias);
                }
            }
        }
    }
};

ATTEND(32, Unpacking)
ATTEND(64, Unpacking)
ATTEND(128, Unpacking)
ATTEND(256, Unpacking)
ATTEND(512, Unpacking)

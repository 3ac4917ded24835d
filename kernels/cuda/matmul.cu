// The matmul and the embedding lookup for one weight format, named by the macro FORMAT.
//
// Weights are the A operand of the tensor cores and token rows their N side. A consumer warp owns one strip of 32
// outputs for a tile of rows; one more warp feeds the ring with weights, and another with inputs. An output is summed
// over each K slice from zero, 16 inputs at a time and in order, and slices are then added in order: by this kernel
// if it *folds*, else by its reader. A sum may pass to another block midway. Nothing else about a launch can
// change a bit.
#include "prelude.cuh"

#include "../portable/layout.h"
#include "../portable/math.h"
#include "../portable/minifloat.h"
#include "../portable/trellis.h"
#include "formats.cuh"
#include "instructions.cuh"
#include "ring.cuh"
#include "trellis.cuh"

#include "matmul_work.cuh"
#include "multiply.cuh"
#include "producers.cuh"
#include "relay.cuh"
#ifdef FLOAT8_INPUTS
#include "float8_inputs.cuh"
#endif
#ifdef FLOAT16_INPUTS
#include "float16_inputs.cuh"
#endif

// A lane's four outputs of a row start at its `first_output` of the strip, and lie `STEP` apart.
constexpr u32 STEP = OUTPUT_STEP<FORMAT>;
INLINE u32 first_output(u32 lane) { return lane / 4 * (STEP == 1 ? 4 : 1); }

INLINE Quad load_outputs(const float* first) {
    return STEP == 1 ? load_quad(first) : Quad{{first[0], first[STEP], first[2 * STEP], first[3 * STEP]}};
}

INLINE void store_outputs(float* first, Quad outputs) {
    if constexpr (STEP == 1) {
        *(Quad*)first = outputs;
    } else {
        UNROLL for (u32 r = 0; r < 4; r++) first[r * STEP] = outputs.v[r];
    }
}

// Hopper's L2 cache can add four values, so that a warp need not wait for the earlier ones. It flushes subnormal
// numbers, which no multiple of a large `UNIT` is.
template <u32 GROUPS> constexpr bool ADDS_IN_CACHE = HOPPER && GROUPS >= 4 && STEP == 1 && FORMAT::UNIT >= 0x1p23f;

template <u32 GROUPS> INLINE void add_in_cache(const Sums<GROUPS>& sums, float* out, u32 stride, int rows) {
    UNROLL for (u32 i = 0; i < 2 * GROUPS; i++) {
        const u32 row = i / 2 * 8 + i % 2;
        float x[4];
        UNROLL for (u32 r = 0; r < 4; r++) x[r] = sums.at(i / 2, i % 2, r) * FORMAT::UNIT;
        if (int(row) >= rows) continue;
        asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};"
                     :
                     : "l"(out + row * stride), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3])
                     : "memory");
    }
}

// Writes a lane's part of the first `rows` rows, or adds it to what the same lane wrote for earlier slices.
template <u32 GROUPS> INLINE void store(const Sums<GROUPS>& sums, float* out, u32 stride, int rows, bool add) {
    if constexpr (ADDS_IN_CACHE<GROUPS>) {
        if (add) return add_in_cache(sums, out, stride, rows);
    }
    // The loads of several rows are in flight together. Adding minus zero changes no bit.
    constexpr u32 BATCH = GROUPS < 4 ? 2 * GROUPS : GROUPS < 16 || __CUDA_ARCH__ >= 900 ? 8 : 4;
    UNROLL for (u32 first = 0; first < 2 * GROUPS; first += BATCH) {
        Quad quads[BATCH];
        UNROLL for (u32 i = first; i < first + BATCH; i++) {
            const u32 row = i / 2 * 8 + i % 2;
            quads[i - first] = Quad{{-0.0f, -0.0f, -0.0f, -0.0f}};
            if (add && int(row) < rows) quads[i - first] = load_outputs(out + row * stride);
        }
        UNROLL for (u32 i = first; i < first + BATCH; i++) {
            const u32 row = i / 2 * 8 + i % 2;
            Quad& quad = quads[i - first];
            UNROLL for (u32 r = 0; r < 4; r++) quad.v[r] = fma(sums.at(i / 2, i % 2, r), FORMAT::UNIT, quad.v[r]);
            if (int(row) < rows) store_outputs(out + row * stride, quad);
        }
    }
}

// Two columns of two neighbouring rows. One copy of this code serves every group of rows.
OUTLINED void store_glu(u32* out, Curve curve, Quad upper, Quad lower, int rows) {
    u32 pairs[2];
    UNROLL for (u32 row = 0; row < 2; row++) {
        Quad x = row == 0 ? upper : lower;
        UNROLL for (u32 r = 0; r < 4; r++) x.v[r] *= FORMAT::UNIT;
        pairs[row] = bf16_pair(opened(curve, x.v[0], x.v[2]), opened(curve, x.v[1], x.v[3]));
    }
    if (rows > 0) out[0] = pairs[0];
    if (rows > 1) out[4] = pairs[1];
}

template <u32 GROUPS> INLINE void store_gated(const Sums<GROUPS>& sums, u32* out, Curve curve, int rows) {
    UNROLL for (u32 group = 0; group < GROUPS; group++) {
        if (rows <= int(8 * group)) break;
        Quad quads[2];
        UNROLL for (u32 i = 0; i < 8; i++) quads[i / 4].v[i % 4] = sums.at(group, i / 4, i % 4);
        store_glu(out + group * 8 * CHUNK / 2, curve, quads[0], quads[1], rows - int(8 * group));
    }
}

// One warp's part of a stint. The pass has `rows` rows.
template <u32 GROUPS, class Args>
INLINE void work(const Args& args, const Stint& stint, Ring& ring, TileReader<FORMAT> tile, u32 warp, u32 rows) {
    const u32 lane = ring.lane, stride = output_strips(args) * STRIP, row = stint.row + lane % 4 * 2;
    const u32 column = (stint.strip - stint.origin + warp) * STRIP + first_output(lane);
    const int own_rows = warp < stint.strips ? int((IS_ROUTED<Args> ? stint.end_seat : rows) - row) : 0;
    for (u32 slice = stint.slice; slice < stint.end_slice; slice++) {
        const u32 start = args.cuts[slice], stop = args.cuts[slice + 1];
        if (stop < stint.first) continue;
        Sums<GROUPS> sums;
        if (start < stint.first) take_over(sums, args.relay, slice > stint.slice);
        // They are asked for early, so that nothing waits for them, unless the sums need every register.
        Quad factors = {};
        if (HAS_FACTORS<FORMAT> && GROUPS < 16) factors = args.matrix.factors(stint.strip_of(warp), lane / 4);
        multiply(sums, ring, uniform(min(stop, stint.end) - max(start, stint.first)), tile);
        if (stint.end <= stop && stint.end < args.cuts[stint.end_slice]) {
            return hand_over(sums, args.relay, slice > stint.slice);
        }
        if constexpr (HAS_FACTORS<FORMAT>) {
            sums.scale(GROUPS < 16 ? factors : args.matrix.factors(stint.strip_of(warp), lane / 4));
        }
        if constexpr (INPUT_BYTES<FORMAT> == 1) sums.scale_rows(args.row_scales + row);
        if (STEP == 1 && args.gated.values) {
            store_gated(sums, (u32*)activation_at(args.gated, row, column / 2), args.curve, own_rows);
        } else {
            float* out = args.out + stint.slice * args.slice_stride + u64(row) * stride + column;
            store(sums, out, stride, own_rows, slice > stint.slice);
        }
    }
}

template <u32 GROUPS, class Args> INLINE void consume(const Args& args, Ring ring, u32 warp) {
    // A warp with no strip multiplies whatever it finds, and stores nothing.
    const u32 offset = GROUPS * GROUP_BYTES + min(warp, args.consumers - 1) * args.matrix.tile_bytes, rows = *args.rows;
    const TileReader<FORMAT> tile{offset, ring.lane, args.matrix.grouping};
    for (Rota<Args> rota(args); rota.has_more();) {
        const Stint stint = rota.next(8 * GROUPS);
        if (stint.first == stint.end) continue;
        if constexpr (IS_ROUTED<Args> && GROUPS == 8) {
            // Many experts fill no more than half of their last tile.
            if (uniform(stint.end_seat - stint.row) <= 4 * GROUPS) {
                work<GROUPS / 2>(args, stint, ring, tile, warp, rows);
                continue;
            }
        }
        work<GROUPS>(args, stint, ring, tile, warp, rows);
    }
}

// A block is whole warpgroups of consumers, then the producers. With the widest tile these make a warpgroup too, and
// hand registers to the consumers.
template <u32 GROUPS, class Args> INLINE void matmul(const Args& args) {
    extern __shared__ __align__(128) u8 memory[];
    constexpr bool TRADE_REGISTERS = HOPPER && GROUPS == 16;
    start_next_kernel();
    const u32 warp = uniform(threadIdx.x / LANES), base = uniform(shared_address(memory));
    const u32 first_producer = (args.consumers + WARPGROUP - 1) / WARPGROUP * WARPGROUP;
    const u32 consumers = BY_WARPGROUP<GROUPS> ? first_producer : args.consumers;
    const u32 stage_bytes = GROUPS * GROUP_BYTES + args.consumers * args.matrix.tile_bytes;
    const Ring ring{base, args.stages, stage_bytes, threadIdx.x % LANES};
    ring.init(consumers);
    // Even the choice of weights is an input then.
    if constexpr (IS_ROUTED<Args>) await_inputs();
    if (warp >= first_producer) {
        if constexpr (TRADE_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (warp == first_producer) feed_weights(args, ring, 8 * GROUPS);
        if (warp == blockDim.x / LANES - 1) feed_inputs(args, ring, 8 * GROUPS);
    } else {
        if constexpr (TRADE_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        if (warp < consumers) consume<GROUPS>(args, ring, warp);
    }
}

#define MATMUL(name, Args, rows, producers)                                              \
    extern "C" __global__ void __launch_bounds__((MAX_CONSUMERS + producers) * LANES, 1) \
        name##_##rows(const __grid_constant__ Args args) {                               \
        matmul<rows / 8>(args);                                                          \
    }

MATMUL(matmul, MatmulArgs, 8, 2)
MATMUL(matmul, MatmulArgs, 16, 2)
MATMUL(matmul, MatmulArgs, 32, 2)
MATMUL(matmul, MatmulArgs, 64, 2)
MATMUL(matmul, MatmulArgs, 128, WARPGROUP)

#if !defined(FLOAT8_INPUTS) && !defined(FLOAT16_INPUTS)
MATMUL(routed, RoutedArgs, 8, 2)
MATMUL(routed, RoutedArgs, 64, 2)

struct EmbedArgs {
    const Pass* pass;
    Matrix table;
    float* stream;
    u32 width;
};

// One warp for each block of a token's row. It unpacks as the matmul does, so a tied head needs no second copy.
KERNEL(embed, EmbedArgs, BLOCKS * LANES) {
    if (at.row >= args.pass->rows) return;
    const u32 token = rows_of(args.pass)[at.row].token, first = at.part * CHUNK + at.warp() * 32;
    const u8* tile = args.table.tile(at.part, token / STRIP);
    const auto block = Packed<FORMAT>(tile, at.warp(), at.lane(), args.table.grouping).unpack();
    await_inputs();
    if (first >= args.width) return;
    float* out = args.stream + u64(at.row) * args.width + first + at.lane() % 4 * 2;
    UNROLL for (u32 r = 0; r < 4; r++) {
        UNROLL for (u32 i = 0; i < 8; i++) {
            float value = 0.0f;
            for (const auto& pairs : block.runs[r].pairs) value += float_of(pairs[i / 2] >> i % 2 * 16 << 16);
            if constexpr (HAS_FACTORS<FORMAT>) value *= args.table.factors(token / STRIP, at.lane() / 4).v[r];
            if (first_output(at.lane()) + r * STEP == token % STRIP) out[i / 2 * 8 + i % 2] = value * FORMAT::UNIT;
        }
    }
}
#endif

// The matmul for one weight format, named by the macro FORMAT.
//
// Weights are the left operand and token rows the right one's columns. A warp owns one strip of 32 outputs for up to 32
// rows. An output is summed over each K slice from zero, step by step, and slices are then added in order: here if one
// block takes them all, else by the reader. Nothing else about a launch can change a bit.

struct MatmulArgs {
    DEVICE const u32* rows;
    Matrix matrix;
    Activation input;
    DEVICE float* out;
    // If it has values, outputs come in fours of two gates and two ups, and their gated product goes here instead.
    Activation gated;
    Curve curve;
    // Slice `s` is the chunks from `cuts[s]` to `cuts[s + 1]`.
    u32 cuts[FINE_SLICES + 1];
    u32 slice_stride;
    // How many slices a block takes, and how many warps it has.
    u32 folded, warps;
};

// The steps whose inputs are loaded together.
#define RUN_STEPS 8u
#define NARROW_WARPS 4u
#define WIDE_WARPS 8u
#define WIDE_GROUPS 4u

// A lane has two neighbouring rows of each group of eight. These are their inputs to `RUN_STEPS` steps.
template <u32 GROUPS> struct Inputs {
    Words of[GROUPS][2];

    METHOD void load(Activation input, u32 first_row, u32 chunk, u32 first_step, LaneSpot spot) {
        const u32 row = first_row + 2 * spot.quarter, column = chunk * CHUNK + STEPS * spot.row + first_step;
        DEVICE const Words* pieces = (DEVICE const Words*)activation_at(input, row, column);
        UNROLL for (u32 group = 0; group < GROUPS; group++) {
            of[group][0] = pieces[group * CHUNK];
            of[group][1] = pieces[group * CHUNK + 1];
        }
    }
};

// A warp's part of the output, whose rows have `strips` in all, and where those start among the inputs.
struct Target {
    u32 first_row, end_row, strip, strips, slice, input_row;
};

// The sums of a lane's rows for its four outputs.
template <u32 GROUPS> struct Sums {
    Pairs of[GROUPS];

    METHOD void add(Operands weights, const THREAD Inputs<GROUPS>& inputs, u32 step) {
        UNROLL for (u32 group = 0; group < GROUPS; group++) {
            const Pair rows{bf16_at(inputs.of[group][0], step), bf16_at(inputs.of[group][1], step)};
            UNROLL for (u32 i = 0; i < 4; i++) {
                of[group].v[i] = multiply_add(Pair{weights.first.v[i], weights.second.v[i]}, rows, of[group].v[i]);
            }
        }
    }

    // Applies the factors of this strip of the matrix, if its format has any.
    METHOD void finish(Matrix matrix, u32 strip, LaneSpot spot) {
        if (!FORMAT::has_factors()) return;
        const Quad factors = factors_at(matrix, strip, spot.row);
        UNROLL for (u32 group = 0; group < GROUPS; group++) {
            UNROLL for (u32 i = 0; i < 4; i++) {
                of[group].v[i] = Pair{of[group].v[i].first * factors.v[i], of[group].v[i].second * factors.v[i]};
            }
        }
    }

    // Writes them to their place, or adds them to what this lane wrote there before.
    METHOD void store(ARGUMENT MatmulArgs& args, Target target, bool adding, LaneSpot spot) const {
        const u32 apart = FORMAT::output_step(), column = target.strip * STRIP + (apart == 1 ? 4 : 1) * spot.row;
        UNROLL for (u32 index = 0; index < 2 * GROUPS; index++) {
            const u32 row = target.first_row + index / 2 * 8 + 2 * spot.quarter + index % 2;
            if (row >= target.end_row) continue;
            Quad x = of[index / 2].side(index % 2);
            if (args.gated.values) {
                DEVICE u32* pairs = (DEVICE u32*)activation_at(args.gated, row, column / 8 * 4);
                pairs[spot.row % 2] = bf16_pair(opened(args.curve, x.v[0], x.v[2]), opened(args.curve, x.v[1], x.v[3]));
                continue;
            }
            const u32 stride = target.strips * STRIP;
            DEVICE float* out = args.out + target.slice * args.slice_stride + u64(row) * stride + column;
            if (apart > 1) {
                UNROLL for (u32 i = 0; i < 4; i++) out[i * apart] = adding ? x.v[i] + out[i * apart] : x.v[i];
                continue;
            }
            if (adding) {
                const Quad earlier = load_quad(out);
                UNROLL for (u32 i = 0; i < 4; i++) x.v[i] += earlier.v[i];
            }
            *(DEVICE Quad*)out = x;
        }
    }
};

// Up to 32 rows by one strip of the matrix, which a warp unpacks straight into the operands.
template <u32 GROUPS> INLINE void multiply_strip(ARGUMENT MatmulArgs& args, u32 strip, Target target, LaneSpot spot) {
    const u32 first_slice = target.slice * args.folded;
    for (u32 slice = first_slice; slice < first_slice + args.folded; slice++) {
        Sums<GROUPS> sums = {};
        for (u32 chunk = args.cuts[slice], end = args.cuts[slice + 1]; chunk < end; chunk++) {
            FORMAT tile;
            tile.open(args.matrix, strip, chunk, spot);
            UNROLL for (u32 first = 0; first < STEPS; first += RUN_STEPS) {
                Inputs<GROUPS> inputs;
                inputs.load(args.input, target.input_row, chunk, first, spot);
                UNROLL for (u32 step = 0; step < RUN_STEPS; step++) sums.add(tile.unpack(first + step), inputs, step);
            }
        }
        sums.finish(args.matrix, strip, spot);
        sums.store(args, target, slice > first_slice, spot);
    }
}

template <u32 GROUPS> INLINE void narrow_matmul(ARGUMENT MatmulArgs& args, Place at) {
    const u32 strip = at.part * NARROW_WARPS + at.warp(), strips = args.matrix.strips;
    if (strip >= strips) return;
    multiply_strip<GROUPS>(args, strip, Target{0, *args.rows, strip, strips, at.row, 0}, lane_spot(at.lane()));
}

KERNEL(matmul_8, MatmulArgs, NARROW_WARPS * LANES) { narrow_matmul<1>(args, at); }
KERNEL(matmul_16, MatmulArgs, NARROW_WARPS * LANES) { narrow_matmul<2>(args, at); }
KERNEL(matmul_24, MatmulArgs, NARROW_WARPS * LANES) { narrow_matmul<3>(args, at); }
KERNEL(matmul_32, MatmulArgs, NARROW_WARPS * LANES) { narrow_matmul<4>(args, at); }

// A row of blocks for each tile of portable/experts.h, by its own expert's strips. There is one slice.
struct RoutedArgs {
    MatmulArgs matmul;
    Routing routing;
    u32 expert_strips;
};

template <u32 GROUPS> INLINE void routed_matmul(ARGUMENT RoutedArgs& args, Place at) {
    const u32 strip = at.part * NARROW_WARPS + at.warp(), strips = args.expert_strips;
    if (strip >= strips || at.row >= *args.routing.tile_count) return;
    const SeatTile tile = args.routing.tiles[at.row];
    const Target target{tile.first, tile.end, strip, strips, 0, args.routing.in_place ? 0 : tile.first};
    multiply_strip<GROUPS>(args.matmul, tile.expert * strips + strip, target, lane_spot(at.lane()));
}

KERNEL(routed_8, RoutedArgs, NARROW_WARPS * LANES) { routed_matmul<1>(args, at); }
KERNEL(routed_16, RoutedArgs, NARROW_WARPS * LANES) { routed_matmul<2>(args, at); }

struct Unpacked {
    Quad first[RUN_STEPS][LANES], second[RUN_STEPS][LANES];
};

// Up to 256 rows a block, over all slices. Its warps unpack one strip together, and each multiplies 32 rows by it.
KERNEL_SHARING(matmul_wide, MatmulArgs, WIDE_WARPS * LANES, Unpacked) {
    const u32 strip = at.part, first_row = (at.row * args.warps + at.warp()) * 8 * WIDE_GROUPS, lane = at.lane();
    const bool has_rows = first_row < *args.rows;
    const LaneSpot spot = lane_spot(lane);
    for (u32 slice = 0; slice < args.folded; slice++) {
        Sums<WIDE_GROUPS> sums = {};
        for (u32 chunk = args.cuts[slice], end = args.cuts[slice + 1]; chunk < end; chunk++) {
            FORMAT tile;
            tile.open(args.matrix, strip, chunk, spot);
            ROLLED for (u32 first = 0; first < STEPS; first += RUN_STEPS) {
                block_barrier();
                for (u32 step = at.warp(); step < RUN_STEPS; step += args.warps) {
                    const Operands weights = tile.unpack(first + step);
                    shared.first[step][lane] = weights.first;
                    shared.second[step][lane] = weights.second;
                }
                block_barrier();
                if (has_rows) {
                    Inputs<WIDE_GROUPS> inputs;
                    inputs.load(args.input, first_row, chunk, first, spot);
                    UNROLL for (u32 step = 0; step < RUN_STEPS; step++) {
                        const Quad early = shared.first[step][lane], late = shared.second[step][lane];
                        sums.add(Operands{early, late}, inputs, step);
                    }
                }
            }
        }
        sums.finish(args.matrix, strip, spot);
        sums.store(args, Target{first_row, *args.rows, strip, args.matrix.strips, 0, first_row}, slice > 0, spot);
    }
}

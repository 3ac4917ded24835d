// What a matmul is asked to do, and how that is dealt out to blocks. src/backend/cuda/tiling.rs chooses the numbers.
#pragma once

constexpr u32 MAX_CONSUMERS = 8;

struct Matrix {
    const u8* tiles;
    u32 strips, chunks, tile_bytes, slices;
    Grouping grouping;

    METHOD const u8* tile(u32 chunk, u32 strip) const { return tiles + (u64(chunk) * strips + strip) * tile_bytes; }

    // Those of the outputs 4g to 4g + 3 of a strip.
    METHOD Quad factors(u32 strip, u32 g) const {
        return load_quad((const float*)tile(chunks, 0) + strip * STRIP + 4 * g);
    }
};

// Some of the next matmul's weights, for the L2 cache. Block `b` has `pieces` of `bytes` each, `stride` apart, and
// begins at piece `b / runs` from start `b % runs`. For experts, those are the first expert's pieces, from start 0.
struct Upcoming {
    const u8* starts[FINE_SLICES];
    u32 runs, pieces, bytes, stride;
};

// How fast a block may ask for weights that nothing waits for yet, as the loads of other kernels queue behind them.
// It may be `lead` bytes ahead of that pace at its start, and ask for `parting` bytes as it ends.
struct Pace {
    u32 bytes_a_cycle, lead, parting;
};

struct MatmulArgs {
    const u32* rows;
    Matrix matrix;
    Activation input;
    // Of inputs in E4M3.
    const float* row_scales;
    float* out;
    // Null, unless blocks even out their work by sharing units.
    uint4* relay;
    // If it has values, outputs come in fours of two gates and two ups, and their gated product goes here instead.
    Activation gated;
    Curve curve;
    Upcoming upcoming;
    Pace pace;
    // Slice `s` is the chunks from `cuts[s]` to `cuts[s + 1]`.
    u32 cuts[FINE_SLICES + 1];
    u32 slice_stride, row_tiles, consumers, units, fold, stages;
    // The chunks of the longest unit.
    u32 span;
};

// Tiles of seats, each by its own expert's strips, of which there are `expert_strips`. There is one slice, and the
// device alone knows the row tiles and the units.
struct RoutedArgs : MatmulArgs {
    Routing routing;
    u32 expert_strips;
};

// A tile of rows by one strip for each consumer, over one slice or all. Neighbouring units share weights.
struct Unit {
    u32 row, input_row, strip, strips, slice, end_slice;
    // For experts alone: the end of its seats, and its expert's first strip.
    u32 end_seat = 0, origin = 0;

    METHOD Unit(const MatmulArgs& args, u32 index, u32 tile_rows) {
        const u32 parts = args.fold ? 1 : args.matrix.slices, rest = index / args.row_tiles;
        input_row = row = index % args.row_tiles * tile_rows;
        slice = rest % parts;
        end_slice = args.fold ? args.matrix.slices : slice + 1;
        strip = rest / parts * args.consumers;
        strips = min(args.consumers, args.matrix.strips - strip);
    }

    METHOD Unit(const RoutedArgs& args, u32 index, u32) : slice(0), end_slice(1) {
        const u32 tiles = *args.routing.tile_count, within = index / tiles * args.consumers;
        const SeatTile tile = args.routing.tiles[index % tiles];
        row = tile.first, end_seat = tile.end, input_row = args.routing.in_place ? 0 : row;
        origin = tile.expert * args.expert_strips, strip = origin + within;
        strips = min(args.consumers, args.expert_strips - within);
    }

    // The last one, for a warp that has none.
    METHOD u32 strip_of(u32 warp) const { return strip + min(warp, strips - 1); }
};

template <class Args> constexpr bool IS_ROUTED = false;
template <> constexpr bool IS_ROUTED<RoutedArgs> = true;

INLINE u32 unit_count(const MatmulArgs& args) { return args.units; }

INLINE u32 unit_count(const RoutedArgs& args) {
    return *args.routing.tile_count * ((args.expert_strips + args.consumers - 1) / args.consumers);
}

INLINE u32 output_strips(const MatmulArgs& args) { return args.matrix.strips; }
INLINE u32 output_strips(const RoutedArgs& args) { return args.expert_strips; }

// The chunks from `first` to `end` of a unit.
struct Stint : Unit {
    u32 first, end;
};

// A block's stints. Blocks take whole units in turn. With a relay, they stop when less than two each are left, and cut
// those into equal shares of chunks. A block takes its share from the end, so the unit that it leaves to the next block
// is begun long before that wants it.
template <class Args> struct Rota {
    const Args& args;
    u32 index = blockIdx.x, whole, from, to;

    METHOD Rota(const Args& args) : args(args) {
        const u32 count = unit_count(args), blocks = gridDim.x;
        whole = args.relay && count > blocks ? (count / blocks - 1) * blocks : count;
        const u32 shared = (count - whole) * args.span;
        from = shared * index / blocks, to = shared * (index + 1) / blocks;
    }

    METHOD bool has_more() const { return index < whole || from < to; }

    // It may have no chunks, where a unit is shorter than the longest.
    METHOD Stint next(u32 tile_rows) {
        u32 chosen = index, first = 0, end = args.span;
        if (index < whole) {
            index += gridDim.x;
        } else {
            const u32 late = (to - 1) / args.span, start = late * args.span;
            chosen = whole + late, first = max(from, start) - start, end = to - start;
            to = start + first;
        }
        const Unit unit(args, chosen, tile_rows);
        const u32 start = args.cuts[unit.slice];
        return {unit, start + first, min(start + end, args.cuts[unit.end_slice])};
    }
};

// How a pass and its buffers lie in device memory. src/backend/gpu/args.rs declares the same structs.
#pragma once

#define PAGE_SLOTS 64u
// The inputs that a matmul takes at a time. Its K is padded with zeros to a multiple.
#define CHUNK 128u

// Four neighbouring values, moved at once.
struct alignas(16) Quad {
    float v[4];
};

struct alignas(8) RoundedQuad {
    u32 low, high;
};

INLINE RoundedQuad rounded(Quad x) { return RoundedQuad{bf16_pair(x.v[0], x.v[1]), bf16_pair(x.v[2], x.v[3])}; }

INLINE Quad widened(RoundedQuad x) {
    const u32 high = 0xffff0000u;
    return Quad{{float_of(x.low << 16), float_of(x.low & high), float_of(x.high << 16), float_of(x.high & high)}};
}

INLINE Quad load_quad(DEVICE const float* values) { return *(DEVICE const Quad*)values; }

INLINE float add_squares(float sum, Quad x) {
    UNROLL for (u32 i = 0; i < 4; i++) sum = fma(x.v[i], x.v[i], sum);
    return sum;
}

INLINE Quad normalised(Quad x, float factor, Quad gain) {
    UNROLL for (u32 i = 0; i < 4; i++) x.v[i] = x.v[i] * factor * gain.v[i];
    return x;
}

#define NO_ROW 0xffffffffu

struct Row {
    // The position counts from the sequence's first slot, which holds position `origin` of its text.
    u32 token, position, origin;
    // The position after the last of its block, and the row before it there, or `NO_ROW`.
    u32 horizon, previous;
    // The entry of the shelf that it reads.
    u32 feed;
    // Where the row stores its keys and values, among the slots of all pages.
    u32 address;
    // Its partial results of attention.
    u32 first_partial, partials;
    // Offsets into the pass's tables: its pages, and the addresses of its positions from `direct` on. With none
    // direct, those are a list that the device makes.
    u32 pages, detour, direct;
    // Which of the given rows it takes, or `NO_ROW`; and its sequence's pictures, as an offset into the tables.
    u32 given, pictures, picture_count;
};

// The head of the one block of words that the host uploads for a pass. The rows follow it directly.
struct Pass {
    u32 rows, outputs, spans;
    // Offsets in words.
    u32 requests_at, spans_at, tables_at;
    // The entry of the shelf at which its taps start.
    u32 shelf_at;
};

template <class T> INLINE DEVICE const T* section(DEVICE const Pass* pass, u32 offset) {
    return (DEVICE const T*)((DEVICE const u32*)pass + offset);
}

INLINE DEVICE const Row* rows_of(DEVICE const Pass* pass) { return (DEVICE const Row*)(pass + 1); }

// As in src/program/pictures.rs. Text after it lies `lag` behind its position, for this picture and all before.
struct Picture {
    u32 start, end, columns, side, lag;
};

struct Spot {
    u32 time, row, column;
};

// What turns keys and queries at one of a row's positions.
INLINE Spot spot_of(DEVICE const Pass* pass, Row row, u32 position) {
    u32 lag = 0;
    ROLLED for (u32 index = 0; index < row.picture_count; index++) {
        const Picture picture = section<Picture>(pass, pass->tables_at + row.pictures)[index];
        if (position < picture.start) break;
        if (position < picture.end) {
            const u32 side = picture.side, time = row.origin + picture.start - lag;
            const u32 own = position - picture.start, block = own / (side * side), within = own % (side * side);
            return Spot{time, time + block / picture.columns * side + within / side,
                        time + block % picture.columns * side + within % side};
        }
        lag = picture.lag;
    }
    const u32 along = row.origin + position - lag;
    return Spot{along, along, along};
}

struct Turns {
    // As [position][sines, cosines][pair].
    DEVICE const float* table;
    // A bit for each pair that turns by row, and for each that turns by column.
    u64 by_row, by_column;
};

// Four sines, or with `offset` at `pairs` four cosines, from `pair` on.
INLINE Quad turn_quad(Turns turns, u32 pairs, Spot spot, u32 pair, u32 offset) {
    if ((spot.row == spot.time && spot.column == spot.time) || pair >= 64) {
        return load_quad(turns.table + u64(spot.time) * 2 * pairs + offset + pair);
    }
    Quad values;
    UNROLL for (u32 i = 0; i < 4; i++) {
        const u64 bit = u64(1) << (pair + i);
        const u32 along = turns.by_row & bit ? spot.row : turns.by_column & bit ? spot.column : spot.time;
        values.v[i] = turns.table[u64(along) * 2 * pairs + offset + pair + i];
    }
    return values;
}

// What one row wants back.
struct Request {
    u32 row;
    // How many of the best tokens; none if the host reads the logits.
    u32 count;
    // Zero is off, and so is a zero divisor, which means greedy.
    u32 top_k, nucleus;
    float divisor, floor;
    u32 position, seed_low, seed_high;
};

// Some columns of a matmul's f32 output, which is still in `slices` parts, `slice_stride` values apart.
struct Projection {
    DEVICE const float* values;
    u32 row_stride, slice_stride, slices, width;
};

#define MAX_SLICES 4u
// Of the few outputs that a connection of streams takes from all of them.
#define FINE_SLICES 16u

// Adds the slices in order, if there are any. All loads are issued before the first sum.
template <u32 MOST = MAX_SLICES> INLINE Quad read_projection(Projection from, u32 row, u32 column) {
    DEVICE const float* first = from.values + u64(row) * from.row_stride + column;
    Quad parts[MOST];
    UNROLL for (u32 slice = 0; slice < MOST; slice++) {
        // Adding minus zero changes no bit.
        parts[slice] = Quad{{-0.0f, -0.0f, -0.0f, -0.0f}};
        if (slice < from.slices) parts[slice] = load_quad(first + slice * from.slice_stride);
    }
    UNROLL for (u32 slice = 1; slice < MOST; slice++) {
        UNROLL for (u32 i = 0; i < 4; i++) parts[0].v[i] += parts[slice].v[i];
    }
    return parts[0];
}

// The same for one value.
template <u32 MOST = MAX_SLICES> INLINE float read_value(Projection from, u32 row, u32 column) {
    DEVICE const float* first = from.values + u64(row) * from.row_stride + column;
    float parts[MOST];
    UNROLL for (u32 slice = 0; slice < MOST; slice++) {
        parts[slice] = slice < from.slices ? first[slice * from.slice_stride] : -0.0f;
    }
    UNROLL for (u32 slice = 1; slice < MOST; slice++) parts[0] += parts[slice];
    return parts[0];
}

// A matmul's bf16 input, as [chunk][8 rows][8 columns][row][column]: a tile of rows is contiguous within a chunk, in
// the 8 by 8 pieces that matrix instructions read.
struct Activation {
    DEVICE u16* values;
    u32 row_capacity, width;
};

INLINE DEVICE RoundedQuad* activation_at(Activation of, u32 row, u32 column) {
    u64 tile = (u64(column / CHUNK) * of.row_capacity + row / 8 * 8) * CHUNK;
    return (DEVICE RoundedQuad*)(of.values + tile + column % CHUNK / 8 * 64 + row % 8 * 8 + column % 8);
}

// One layer's keys and values, as [page][head] blocks. bf16.h, packed.h and latent.h each say what a block holds.
struct State {
    DEVICE u8* blocks;
    u32 heads, head_dim, bits, block_bytes;
};

// experts.h says what pairs and seats are.
// A tile is some seats of one expert, which a matmul takes at once. They start at a multiple of 8.
struct SeatTile {
    u32 expert, first, end;
};

struct Pairing {
    u32 expert, seat;
    float weight;
};

struct Routing {
    // As [row][choice].
    DEVICE Pairing* pairs;
    DEVICE SeatTile* tiles;
    DEVICE u32* tile_count;
    // The row in each seat, as [tile][seat].
    DEVICE u32* sitters;
    // At most `LANES` are chosen.
    u32 experts, chosen;
    // The most seats in a tile, a multiple of 8.
    u32 tile_rows;
    // Whether each chosen expert seats all of the pass's few rows, and a matmul reads its inputs from those.
    u32 in_place;
};

#define MAX_MOVES 32u

// `relocate` has one warp a move and one block for each head of each layer. All moves read before any writes.
struct RelocateArgs {
    DEVICE const State* states;
    u32 from[MAX_MOVES], to[MAX_MOVES];
};

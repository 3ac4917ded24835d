// A grouped matmul is that of experts, in which every row has a seat with each. These two kernels come before and after
// it, with one thread for four columns of a row.
#pragma once

struct GroupArgs {
    DEVICE const u32* rows;
    // Its experts are the groups, and it has only tiles.
    Routing routing;
    // The op's input or its output, and the columns that one group has there.
    Columns whole;
    u32 width;
    Activation seats;
    DEVICE const float* results;
};

#define GROUP_THREADS 256u

INLINE u32 first_seat_of(u32 group, u32 rows) { return group * ((rows + 7) / 8 * 8); }

// Ops of other widths share the seats, so it pads each with zeros.
KERNEL(spread_groups, GroupArgs, GROUP_THREADS) {
    const u32 rows = *args.rows, padded = (args.width + CHUNK - 1) / CHUNK * CHUNK, tile_rows = args.routing.tile_rows;
    const u32 index = 4 * (at.part * GROUP_THREADS + at.thread_id), group = index / padded, column = index % padded;
    if (at.row >= rows || group >= args.routing.experts) return;
    const u32 first = first_seat_of(group, rows), tiles = (rows + tile_rows - 1) / tile_rows;
    await_inputs();
    Quad x = {};
    if (column < args.width) x = read_columns(args.whole, at.row, group * args.width + column);
    *activation_at(args.seats, first + at.row, column) = rounded(x);
    if (column > 0 || at.row % tile_rows > 0) return;
    const SeatTile tile{group, first + at.row, first + min(at.row + tile_rows, rows)};
    args.routing.tiles[group * tiles + at.row / tile_rows] = tile;
    if (tile.first == 0) *args.routing.tile_count = args.routing.experts * tiles;
}

KERNEL(collect_groups, GroupArgs, GROUP_THREADS) {
    const u32 column = 4 * (at.part * GROUP_THREADS + at.thread_id), group = column / args.width;
    if (at.row >= *args.rows || group >= args.routing.experts) return;
    const u64 seat = first_seat_of(group, *args.rows) + at.row;
    await_inputs();
    write_columns(args.whole, at.row, column, load_quad(args.results + seat * args.width + column % args.width));
}

// What attached drafters add: copies between kinds of buffer, the shelf among them, and the convolution over a block.
// One thread for four columns of a row.
#pragma once

#define ATTACHED_THREADS 256u

struct CopyArgs {
    DEVICE const Pass* pass;
    DEVICE const u32* rows;
    Columns from, to;
    // Whether either is the shelf, whose rows are entries.
    u32 width, from_shelf, to_shelf;
    // Whether `from` is the given rows, which only some rows take; or else how many rows back each reads.
    u32 from_given, back;
};

KERNEL(copy_columns, CopyArgs, ATTACHED_THREADS) {
    const u32 column = 4 * (at.part * ATTACHED_THREADS + at.thread_id);
    if (at.row >= *args.rows || column >= args.width) return;
    u32 source = at.row - min(args.back, at.row);
    if (args.from_shelf) source = rows_of(args.pass)[at.row].feed;
    if (args.from_given) source = rows_of(args.pass)[at.row].given;
    const u32 destination = args.to_shelf ? args.pass->shelf_at + at.row : at.row;
    await_inputs();
    if (source != NO_ROW) write_columns(args.to, destination, column, read_columns(args.from, source, column));
}

struct BlendArgs {
    DEVICE const Pass* pass;
    Columns input, out;
    // As [tap][group], and as [tap][channel].
    Projection dynamic;
    DEVICE const float* base;
    // A group is a multiple of four channels.
    u32 width, taps, group;
};

KERNEL(blend, BlendArgs, ATTACHED_THREADS) {
    const u32 column = 4 * (at.part * ATTACHED_THREADS + at.thread_id);
    if (at.row >= args.pass->rows || column >= args.width) return;
    await_inputs();
    Quad sum = {};
    for (u32 tap = 0, source = at.row; tap < args.taps && source != NO_ROW; tap++) {
        const u32 channel = tap * args.width + column, group = channel / args.group;
        const Quad base = load_quad(args.base + channel), input = read_columns(args.input, source, column);
        const Quad groups = read_projection(args.dynamic, at.row, group / 4 * 4);
        float dynamic = groups.v[0];
        UNROLL for (u32 i = 1; i < 4; i++) dynamic = group % 4 == i ? groups.v[i] : dynamic;
        UNROLL for (u32 i = 0; i < 4; i++) sum.v[i] = fma(base.v[i] + dynamic, input.v[i], sum.v[i]);
        source = rows_of(args.pass)[source].previous;
    }
    write_columns(args.out, at.row, column, sum);
}

// Some columns of a buffer of any kind, for the kernels that take several.
#pragma once

// F32 rows if `wide.slices` is not zero, and otherwise bf16 from `offset` on: an activation, or plain rows if that has
// no `row_capacity`. Plain rows are only written.
struct Columns {
    Projection wide;
    Activation narrow;
    u32 offset;
};

INLINE Quad read_columns(Columns from, u32 row, u32 column) {
    if (from.wide.slices > 0) return read_projection(from.wide, row, column);
    return widened(*activation_at(from.narrow, row, from.offset + column));
}

INLINE void write_columns(Columns to, u32 row, u32 column, Quad values) {
    if (to.wide.slices > 0) {
        *(DEVICE Quad*)(to.wide.values + u64(row) * to.wide.row_stride + column) = values;
    } else if (to.narrow.row_capacity > 0) {
        *activation_at(to.narrow, row, to.offset + column) = rounded(values);
    } else {
        *(DEVICE RoundedQuad*)(to.narrow.values + u64(row) * to.narrow.width + to.offset + column) = rounded(values);
    }
}

//! The memory in which ranks gather what is not a matmul's slices. Each has an equal *parcel* of it, in f32.

use super::padded_rows;
use crate::program::{Capacity, Gather, Op, Program};

/// The values of a row in a parcel of columns.
pub fn width(bounds: &[usize]) -> usize {
    Gather::widest(bounds).next_multiple_of(4)
}

pub fn bytes(program: &Program, capacity: Capacity) -> usize {
    let parts = [(&program.context, capacity.rows), (&program.body, capacity.rows), (&program.head, capacity.outputs)];
    let each = parts.into_iter().flat_map(|(ops, rows)| {
        ops.iter().map(move |op| match op {
            Op::Gather(Gather::Columns { bounds, .. }) => padded_rows(rows) * width(bounds),
            Op::Experts(op) if op.own < op.count() => padded_rows(rows) * op.chosen * op.width,
            _ => 0,
        })
    });
    size_of::<f32>() * program.rank.count * each.max().unwrap_or(0)
}

//! The seats of grouped matmuls, which kernels/portable/groups.h describes. All of a program's share them.

use anyhow::{Result, ensure};

use super::Stream;
use super::args::{CHUNK, STRIP, SeatTile};
use super::experts::LARGEST_TILE;
use crate::checkpoint::Shape;
use crate::program::{Capacity, MatrixId, Op, Program};

pub struct Groups<S: Stream> {
    pub tiles: S::Memory,
    pub tile_count: S::Memory,
    pub inputs: S::Memory,
    pub results: S::Memory,
}

impl<S: Stream> Groups<S> {
    /// None for a program without such matmuls.
    pub fn new(stream: &S, program: &Program, capacity: Capacity) -> Result<Option<Self>> {
        let Some(bytes) = bytes(program, capacity) else { return Ok(None) };
        let [tiles, tile_count, inputs, results] = bytes.map(|bytes| stream.filled(bytes, 0));
        Ok(Some(Self { tiles: tiles?, tile_count: tile_count?, inputs: inputs?, results: results? }))
    }
}

/// The allocations of [`Groups`], in their order.
pub fn bytes(program: &Program, capacity: Capacity) -> Option<[usize; 4]> {
    let each = all(program).map(|(groups, Shape { outputs, inputs })| {
        let seats = seats(groups, capacity);
        [seats / 8 * size_of::<SeatTile>(), 4, 2 * seats * inputs.next_multiple_of(CHUNK), 4 * seats * outputs]
    });
    each.reduce(|most, own| std::array::from_fn(|at| most[at].max(own[at])))
}

pub fn seats(groups: usize, capacity: Capacity) -> usize {
    groups * capacity.rows.next_multiple_of(8) + LARGEST_TILE
}

/// One group's part of a matrix.
pub fn shape(program: &Program, matrix: MatrixId, groups: usize) -> Shape {
    let whole = program.matrices[matrix.0].shape();
    Shape { outputs: whole.outputs / groups, ..whole }
}

pub fn validate(program: &Program) -> Result<()> {
    all(program).try_for_each(|(_, Shape { outputs, .. })| {
        ensure!(outputs.is_multiple_of(STRIP), "a head has {outputs} outputs, and a GPU needs a multiple of {STRIP}");
        Ok(())
    })
}

fn all(program: &Program) -> impl Iterator<Item = (usize, Shape)> {
    program.ops().filter_map(|op| {
        let Op::Grouped { matrix, groups, .. } = *op else { return None };
        Some((groups, shape(program, matrix, groups)))
    })
}

//! A loaded tower: from pixels to the one pass that encodes them.

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::{CHANNELS, FRAMES, MERGED, PositionTable, Tower};
use crate::checkpoint::Weights;
use crate::program::{Batch, Capacity, Encoder, Node, Output, PAGE_SLOTS, PageId, Picture, Pixels, Runner};
use crate::sampling::Sampling;

const BLOCK_PATCHES: usize = MERGED * MERGED;

pub struct Running {
    tower: Tower,
    runner: Box<dyn Runner>,
    /// Of its [`PositionTable`], if it has one.
    table: Vec<f32>,
    /// The last image's patches, kept so that the next need not fault in as much memory again.
    given: Vec<f32>,
}

impl Tower {
    /// For images of up to so many of the model's rows.
    pub fn capacity(outputs: usize) -> Capacity {
        let rows = BLOCK_PATCHES * outputs;
        Capacity { rows, outputs, slots: rows, pages: rows.div_ceil(PAGE_SLOTS), sequences: 1, poisoned: false }
    }

    /// Starts `out` with a patch's values, by channel and then by frame. It is so many patches `down` and `across`.
    pub fn write_patch(&self, pixels: &Pixels, [down, across]: [usize; 2], out: &mut [f32]) {
        let (side, rgb) = (self.patch, pixels.rgb.as_chunks::<CHANNELS>().0);
        for (channel, frames) in out[..self.patch_len()].chunks_mut(FRAMES * side * side).enumerate() {
            for (y, line) in frames[..side * side].chunks_mut(side).enumerate() {
                for (value, pixel) in line.iter_mut().zip(&rgb[(down * side + y) * pixels.width + across * side..]) {
                    *value = (f32::from(pixel[channel]) / 255.0 - self.mean[channel]) / self.deviation[channel];
                }
            }
            (1..FRAMES).for_each(|frame| frames.copy_within(..side * side, frame * side * side));
        }
    }

    pub fn patch_len(&self) -> usize {
        CHANNELS * FRAMES * self.patch * self.patch
    }
}

impl Running {
    /// The `runner` has the tower's compiled program.
    pub fn new(tower: Tower, runner: Box<dyn Runner>, weights: &dyn Weights) -> Result<Self> {
        let read = |PositionTable { tensor, side, width }: &PositionTable| weights.vector(tensor, side * side * width);
        let table = tower.positions.as_ref().map(read).transpose()?.unwrap_or_default();
        Ok(Self { tower, runner, table, given: Vec::new() })
    }
}

impl Encoder for Running {
    fn encode(&mut self, pixels: &Pixels) -> Result<Vec<f32>> {
        let (tower, table, block) = (&self.tower, &self.table, self.tower.framing.block);
        let picture = Picture { start: 0, rows: pixels.height / block, columns: pixels.width / block, side: MERGED };
        let (rows, width, capacity) = (picture.positions().len(), tower.program.given_width(), self.runner.capacity());
        ensure!(
            (1..=capacity.rows).contains(&rows),
            "an image has {rows} patches, and the tower takes {}",
            capacity.rows
        );

        let mut given = std::mem::take(&mut self.given);
        given.resize(rows * width, 0.0);
        given.par_chunks_mut(width).enumerate().for_each(|(row, values)| {
            let [_, down, across] = Picture::spot(&[picture], row).map(|along| along as usize);
            tower.write_patch(pixels, [down, across], values);
            values[tower.patch_len()..].fill(0.0);
            if let Some(&PositionTable { side, width: own, .. }) = tower.positions.as_ref() {
                let [downs, acrosses] = [(down, picture.rows), (across, picture.columns)]
                    .map(|(at, blocks)| neighbours(at, MERGED * blocks, side));
                for ((y, high), (x, wide)) in downs.into_iter().flat_map(|y| acrosses.map(|x| (y, x))) {
                    let entry = values[width - own..].iter_mut().zip(&table[(y * side + x) * own..]);
                    entry.for_each(|(sum, value)| *sum += high * wide * value);
                }
            }
        });
        // A row that wants an output goes through the head. Its draw means nothing.
        let (mut nodes, mut batch) = (Node::chain(&vec![0; rows]), Batch::default());
        nodes
            .iter_mut()
            .rev()
            .step_by(BLOCK_PATCHES)
            .for_each(|last| last.output = Some(Output::Draw(Sampling::GREEDY)));
        batch.push(&Vec::from_iter(0..capacity.pages as PageId), 0, &nodes, 0);
        batch.join_block();
        batch.show(vec![picture]);
        batch.give(0..rows, given);
        self.runner.run(&batch)?;
        self.given = batch.given;
        self.runner.readout(rows / BLOCK_PATCHES)
    }
}

/// The two of a table's `side` entries that one of `count` places lies between, with their weights. The ends align.
fn neighbours(at: usize, count: usize, side: usize) -> [(usize, f32); 2] {
    let place = (at * (side - 1)) as f32 / (count - 1) as f32;
    [(place as usize, 1.0 - place.fract()), ((place as usize + 1).min(side - 1), place.fract())]
}

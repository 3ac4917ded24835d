//! Vision towers: each is a program of its own, which turns an image's patches into rows for its model.

mod glm;
mod qwen;
mod running;
mod wiring;

use std::collections::HashMap;

use anyhow::Result;

pub use self::running::Running;
use super::Tensors;
use crate::checkpoint::{Arrangement, Config, ProcessorSettings};
use crate::program::{Axis, Program};

/// A row of the model stands for a block of this many patches each way.
pub const MERGED: usize = 2;
/// A still image is taken for so many equal frames.
const FRAMES: usize = 2;
const CHANNELS: usize = 3;

pub type Build = fn(&Config, ProcessorSettings, Tensors) -> Result<Tower>;
pub const QWEN: Build = qwen::build;
pub const GLM: Build = glm::build;

#[derive(Clone)]
pub struct Tower {
    /// Not yet compiled. Its readout is the rows.
    pub program: Program,
    pub arrangements: HashMap<String, Arrangement>,
    pub framing: Framing,
    /// The tokens that open an image, stand for each of its rows, and close it.
    pub markers: [u32; 3],
    /// For the model's own ropes.
    pub axes: Vec<Axis>,
    patch: usize,
    /// What a channel, from 0 to 1, has taken off and is then divided by.
    pub mean: [f32; CHANNELS],
    pub deviation: [f32; CHANNELS],
    positions: Option<PositionTable>,
}

/// The sizes at which a tower takes images.
#[derive(Clone, Copy, Debug)]
pub struct Framing {
    /// The pixels along a side of one row's block.
    pub block: usize,
    /// In pixels.
    pub least_area: usize,
    pub most_area: usize,
    /// Whether an image keeps its proportions, with black to its right and below. Otherwise it is stretched.
    pub pads: bool,
}

/// Learnt values for a square grid, which is stretched over each image.
#[derive(Clone)]
struct PositionTable {
    tensor: String,
    side: usize,
    width: usize,
}

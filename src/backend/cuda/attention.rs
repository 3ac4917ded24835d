//! The launches of attention, and the choice between its kernels, which changes no bit.

use anyhow::Result;

use super::driver::Function;
use super::{Cuda, args};
use crate::backend::gpu::{Attention, Breadth, Geometry, Grid, Launcher, Stream};

/// As in kernels/cuda/abreast.cuh: the width of its latents, its threads, and its room for keys, queries and scores.
const ABREAST_DIM: u32 = 512;
const ABREAST_THREADS: usize = 256;
const ABREAST_BYTES: usize = (128 + 16 + 16) << 10;
/// That kernel reads each key four times, which pays only while multiprocessors would stand idle.
const ABREAST_ROWS: usize = 16;

/// As in kernels/cuda/attention_split.cuh.
fn halves(head_dim: usize) -> usize {
    head_dim.div_ceil(256)
}

pub fn breadth(head_dim: usize, multiprocessors: usize) -> Breadth {
    Breadth { queries: 64, tasks: 2 / halves(head_dim) * multiprocessors }
}

pub fn attend(launcher: &Launcher<Cuda>, works: &[Attention<Function>]) -> Result<()> {
    let suits = |work: &Attention<_>| work.is_latent && work.args.state.head_dim == ABREAST_DIM;
    match launcher.gpu.kernels.abreast() {
        Some(kernel) if launcher.rows <= ABREAST_ROWS && works.iter().all(suits) => {
            let sources = std::array::from_fn(|at| works.get(at).map(|work| work.args).unwrap_or_default());
            let parts = launcher.gpu.properties.multiprocessors;
            let grid = Grid { parts, rows: 1, threads: ABREAST_THREADS, shared_bytes: ABREAST_BYTES };
            launcher.stream.launch(kernel, grid, args::Abreast { sources, count: works.len() as u32 })
        }
        _ => works.iter().try_for_each(|work| work.launch(launcher.stream)),
    }
}

/// A block has two stages of keys and values, and room for any halves' scores. It takes tasks in turn.
pub fn grid(Geometry { head_dim, breadth, .. }: Geometry) -> Grid {
    let (keys, halves) = ((8192 / head_dim).min(64), halves(head_dim));
    let scores = if halves > 1 { halves * breadth.queries * keys * size_of::<f32>() } else { 0 };
    Grid { parts: breadth.tasks, rows: 1, threads: 128 * halves, shared_bytes: 2 * 2 * keys * head_dim * 2 + scores }
}

//! The launches of the ops that prepare heads, pool notes, and list each row's keys.

use anyhow::Result;

use super::Launcher;
use crate::backend::gpu::args::{self, Columns, DRAW_THREADS, LANES};
use crate::backend::gpu::kinds::WAVE_ROWS;
use crate::backend::gpu::{Address, Gpu, Grid, HEAD_DIMS, Memory, Stream};
use crate::program::{HeadNorm, Keys, Listing, NotesId, Op, Place, Pooling, Prepare, Sparse, Turn};

/// As in kernels/portable/heads.h and lists.h.
const POOL_LANES: usize = 8;
const INDEX_THREADS: usize = 256;
const GROUPS_AT_ONCE: usize = 128;

impl<G: Gpu> Launcher<'_, G> {
    pub(super) fn prepare(&self, op: &Prepare) -> Result<()> {
        let (rows, input, finish) =
            (self.row_count(), self.columns(op.input), self.finish(op.head_dim, op.norm, op.turn));
        let args = args::Prepare { rows, input, finish, ..Default::default() };
        let args = match op.out {
            Place::Buffer(out) => args::Prepare { pass: self.pass(), out: self.whole(out), ..args },
            Place::Notes(id, offset) => {
                let (pass, notes) = self.notes(id);
                let attends = |op: &Op| matches!(op, Op::Sparse(op) if op.keys == Keys::Latent(id));
                let (out, are_keys) = (
                    Columns::plain(notes.values, notes.slice as usize, offset),
                    self.resident.program.ops().any(attends),
                );
                args::Prepare { pass, out, to_notes: 1, are_keys: are_keys.into(), ..args }
            }
        };
        let grid = self.blocks(op.input.width / op.head_dim, (op.head_dim / 4).next_multiple_of(LANES));
        self.stream.launch(&self.gpu.braided().prepare_heads, grid, args)
    }

    pub(super) fn pool(&self, op: &Pooling) -> Result<()> {
        let [(raw_pass, raw), (pass, pools)] = [op.raw, op.pooled].map(|id| self.notes(id));
        let (width, biases) = (pools.width as usize, self.any_vector(op.biases));
        let finish = self.finish(width, op.norm.map(HeadNorm::from), op.turn);
        let args = args::Pool { raw_pass, pass, raw, pools, biases, finish, overlaps: op.overlaps.into() };
        self.stream.launch(
            &self.gpu.braided().pool_notes,
            self.blocks(pools.most_recent as usize, POOL_LANES * width / 4),
            args,
        )
    }

    /// Writes the lists that the upload at `listed` has room for.
    pub(super) fn list(&self, op: &Sparse, listing: Listing, listed: Address) -> Result<()> {
        let (kernels, most_groups) = (self.gpu.braided(), self.resident.capacity.slots / listing.group);
        let (pass, keys) = self.notes(op.index.map(|index| index.keys).or(op.pools).expect("a listing has either"));
        let index = op.index.filter(|_| most_groups > listing.most);
        let args = args::ListKeys {
            pass,
            listed,
            keys,
            pools: op.pools.map(|id| self.notes(id).1).unwrap_or_default(),
            queries: index.map_or(0, |index| self.address(index.queries)),
            weights: self.any_projection(index.and_then(|index| index.weights)),
            scores: self.resident.scores.address(),
            most_groups: most_groups as u32,
            heads: index.map_or(0, |index| self.width(index.queries) as u32 / keys.width),
            most: listing.most as u32,
            ..Default::default()
        };
        let wave = if index.is_some() { WAVE_ROWS } else { self.rows };
        for first in (0..self.rows).step_by(wave) {
            let rows = wave.min(self.rows - first);
            // A narrow pass may have only one real row, which should still fill the GPU.
            let parts =
                (8 * self.gpu.breadth(HEAD_DIMS[0]).tasks / rows).min(most_groups.div_ceil(GROUPS_AT_ONCE)).max(1);
            let args = args::ListKeys { first_row: first as u32, parts: parts as u32, ..args };
            if index.is_some() {
                self.stream.launch(&kernels.score_groups, Grid { rows, ..self.blocks(parts, INDEX_THREADS) }, args)?;
            }
            self.stream.launch(&kernels.list_keys, Grid { rows, ..self.blocks(1, DRAW_THREADS) }, args)?;
        }
        Ok(())
    }

    /// A layer, after the upload that lists its pages.
    pub(super) fn notes(&self, id: NotesId) -> (Address, args::Notes) {
        (self.pass_in(self.resident.program.notes[id.0].store()), self.resident.paged.notes[id.0])
    }

    fn finish(&self, dim: usize, norm: Option<HeadNorm>, turn: Option<Turn>) -> args::Finish {
        let mut finish = args::Finish { dim: dim as u32, ..Default::default() };
        if let Some(HeadNorm { gain, bias, epsilon }) = norm {
            (finish.gain, finish.bias, finish.epsilon) = (self.any_vector(gain), self.any_vector(bias), epsilon);
        }
        if let Some(Turn { rope: id, pairs }) = turn {
            let rope = &self.resident.program.ropes[id.0];
            (finish.turns, finish.pairing) = (self.turns(id), pairs as u32);
            (finish.pairs, finish.reach) = (rope.frequencies.len() as u32, rope.reach as u32);
        }
        finish
    }
}

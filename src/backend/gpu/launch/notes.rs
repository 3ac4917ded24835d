//! The launches of the ops that prepare heads, pool notes, and list each row's keys.

use anyhow::Result;

use super::Launcher;
use crate::backend::gpu::args::{self, Columns, DRAW_THREADS, LANES, MOST_POOLINGS, MOST_PREPARATIONS};
use crate::backend::gpu::kinds::WAVE_ROWS;
use crate::backend::gpu::{Address, Gpu, Grid, HEAD_DIMS, Memory, Stream};
use crate::program::{HeadNorm, Keys, Listing, NotesId, Op, Place, Pooling, Prepare, Sparse, Turn};

/// As in kernels/portable/pools.h and lists.h.
const MEAN_THREADS: usize = 128;
const POOL_LANES: usize = 8;
const INDEX_THREADS: usize = 256;
const GROUPS_AT_ONCE: usize = 128;

/// The preparations that open `ops`, as far as they can share a launch. A buffer is used again once its value is dead,
/// so one may write where an earlier one reads.
fn side_by_side(ops: &[Op]) -> Vec<Prepare> {
    let mut together: Vec<Prepare> = Vec::new();
    for op in ops.iter().take(MOST_PREPARATIONS) {
        let disturbs = |a: &Prepare, b: &Prepare| a.out == b.out || a.out == Place::Buffer(b.input.buffer);
        match op {
            Op::Prepare(op) if !together.iter().any(|it| disturbs(it, op) || disturbs(op, it)) => together.push(*op),
            _ => break,
        }
    }
    together
}

fn head_threads(head_dim: usize) -> usize {
    (head_dim / 4).next_multiple_of(LANES)
}

impl<G: Gpu> Launcher<'_, G> {
    /// Launches the preparations that open `ops` together, as far as they can be. Returns how many it took.
    pub(super) fn prepare(&self, ops: &[Op]) -> Result<usize> {
        let ops = side_by_side(ops);
        let each = std::array::from_fn(|at| ops.get(at).map(|op| self.preparation(op)).unwrap_or_default());
        let heads = each.iter().map(|it| it.heads as usize).sum();
        let grid = self.blocks(heads, ops.iter().map(|op| head_threads(op.head_dim)).fold(0, usize::max));
        self.stream.launch(&self.gpu.braided().prepare_heads, grid, args::Prepare { rows: self.row_count(), each })?;
        Ok(ops.len())
    }

    fn preparation(&self, op: &Prepare) -> args::Preparation {
        let (input, finish) = (self.columns(op.input), self.finish(op.head_dim, op.norm, op.turn));
        let args =
            args::Preparation { input, finish, heads: (op.input.width / op.head_dim) as u32, ..Default::default() };
        match op.out {
            Place::Buffer(out) => args::Preparation { pass: self.pass(), out: self.whole(out), ..args },
            Place::Notes(id, offset) => {
                let (pass, notes) = self.notes(id);
                let attends = |op: &Op| matches!(op, Op::Sparse(op) if op.keys == Keys::Latent(id));
                let (out, are_keys) = (
                    Columns::plain(notes.values, notes.slice as usize, offset),
                    self.resident.program.ops().any(attends),
                );
                args::Preparation { pass, out, to_notes: 1, are_keys: are_keys.into(), ..args }
            }
        }
    }

    /// Launches the poolings that open `ops` together, as far as they fit. Returns how many it took.
    pub(super) fn pool(&self, ops: &[Op]) -> Result<usize> {
        let ops = ops.iter().map_while(|op| if let Op::Pool(op) = op { Some(op) } else { None });
        let poolings = Vec::from_iter(ops.zip(0..MOST_POOLINGS).map(|(op, at)| self.pooling(op, at)));
        let each = std::array::from_fn(|at| poolings.get(at).copied().unwrap_or_default());
        let launch = |kernel, parts: [usize; MOST_POOLINGS], threads| {
            let args = args::Pool { each, first_parts: parts[0] as u32 };
            self.stream.launch(kernel, self.blocks(parts.iter().sum(), threads), args)
        };
        let (kernels, shapes) =
            (self.gpu.braided(), each.map(|it| (it.pools.most_recent as usize, it.pools.width as usize)));
        let parts = shapes.map(|(recent, width)| (recent * POOL_LANES * width / 4).div_ceil(MEAN_THREADS));
        launch(&kernels.weigh_members, parts, MEAN_THREADS)?;
        let threads = shapes.iter().map(|&(_, width)| head_threads(width)).fold(0, usize::max);
        launch(&kernels.store_pools, shapes.map(|(recent, _)| recent), threads)?;
        Ok(poolings.len())
    }

    /// As the one at this `place` in its launch.
    fn pooling(&self, op: &Pooling, place: usize) -> args::Pooling {
        let [(raw_pass, raw), (pass, pools)] = [op.raw, op.pooled].map(|id| self.notes(id));
        let (room, biases) = (&self.resident.means, self.any_vector(op.biases));
        let means = room.address() + (place * room.bytes() / MOST_POOLINGS) as u64;
        let finish = self.finish(pools.width as usize, op.norm.map(HeadNorm::from), op.turn);
        args::Pooling { raw_pass, pass, raw, pools, biases, means, finish, overlaps: op.overlaps.into() }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::program::{BufferId, View};

    #[test]
    fn preparations_share_a_launch_until_one_could_disturb_another() {
        let count = |ops: &[(usize, Place)]| {
            let ops = ops.iter().map(|&(from, out)| {
                let input = View { buffer: BufferId(from), offset: 0, width: 32 };
                Op::Prepare(Prepare { input, head_dim: 32, norm: None, turn: None, out })
            });
            side_by_side(&Vec::from_iter(ops)).len()
        };
        let (buffer, note) = (|id| Place::Buffer(BufferId(id)), |offset| Place::Notes(NotesId(0), offset));
        assert_eq!(count(&[(0, buffer(1)), (0, note(0)), (0, note(32)), (2, buffer(3))]), 4);
        assert_eq!(count(&Vec::from_iter((1..10).map(|id| (0, buffer(id))))), MOST_PREPARATIONS);
        assert_eq!(count(&[(0, buffer(1)), (1, buffer(2)), (0, buffer(3))]), 1);
        assert_eq!(count(&[(0, buffer(1)), (2, note(0)), (3, buffer(0))]), 2);
        assert_eq!(count(&[(0, buffer(1)), (2, buffer(1))]), 1);
    }
}

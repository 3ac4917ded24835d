//! The ops that write notes and pools, and where a row finds them.

use super::lanes::Isa;
use super::matmul::to_bf16;
use super::memory::Disjoint;
use super::rowwise::{self, LANES};
use super::runner::{Machine, Pass};
use super::state::{NotesLayer, Pages};
use super::weights::Packed;
use crate::program::{Batch, HeadNorm, NotesId, Place, Pooling, Prepare, Program, Spot, Turn};
use crate::sampling::math::exp;

/// For each layer of pools, those that each row of the pass has computed, as `[row][pool][value]`.
pub type Recent = Vec<Vec<u16>>;

/// One layer, as the rows of a pass see it.
pub struct Notebook<'a> {
    pub layer: NotesLayer,
    batch: &'a Batch,
    values: &'a [u16],
}

impl<'a> Notebook<'a> {
    pub fn new(pages: &'a Pages, batches: [&'a Batch; 2], notes: NotesId) -> Self {
        let layer = pages.notes(notes);
        Self { layer, batch: batches[layer.shape.store() as usize], values: bytemuck::cast_slice(pages.bytes()) }
    }

    pub fn note(&self, row: usize, position: usize) -> &'a [u16] {
        &self.values[self.layer.start(self.batch.address_of(row, position))..][..self.layer.shape.width]
    }

    /// `recent` is this layer's.
    pub fn pool(&self, recent: &'a [u16], row: usize, pool: usize) -> &'a [u16] {
        let shape = self.layer.shape;
        match pool.checked_sub(shape.recent(&self.batch.rows[row]).start) {
            Some(index) => &recent[(row * shape.most_recent() + index) * shape.width..][..shape.width],
            None => self.note(row, (pool + 1) * shape.group),
        }
    }
}

/// Lets each row of a pass write its own slot of one layer.
pub struct Pen<'a> {
    layer: NotesLayer,
    batch: &'a Batch,
    values: Disjoint<'a, u16>,
}

impl<'a> Pen<'a> {
    pub fn new(Pass { batches, pages, .. }: &'a mut Pass, notes: NotesId) -> Self {
        let layer = pages.notes(notes);
        let values = Disjoint::new(bytemuck::cast_slice_mut(pages.bytes_mut()));
        Self { layer, batch: batches[layer.shape.store() as usize], values }
    }

    /// # Safety
    ///
    /// No other thread may write for this row meanwhile.
    pub unsafe fn write(&self, row: usize, offset: usize, values: impl ExactSizeIterator<Item = u16>) {
        assert!(offset + values.len() <= self.layer.shape.slice());
        let start = self.layer.start(self.batch.address_of(row, self.batch.rows[row].position as usize));
        // SAFETY: each row of a batch has its own slot.
        unsafe { self.values.part(start + offset, values.len()) }.iter_mut().zip(values).for_each(|(to, it)| *to = it);
    }
}

#[inline(always)]
pub fn widen(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

impl Machine {
    pub fn prepare(&mut self, op: &Prepare, pass: &mut Pass, rows: usize) {
        let (Self { cpu, weights, buffers, .. }, program, batch) = (self, pass.program, pass.batches[0]);
        let fill = |input: &[f32], row: usize, out: &mut [f32]| {
            out.copy_from_slice(input);
            // In the head, where nothing turns, rows are not the batch's.
            let turn = op.turn.map(|turn| (turn, batch.spot(row, batch.rows[row].position as usize)));
            finish(cpu.isa, (program, weights), out, op.head_dim, op.norm, turn);
        };
        match op.out {
            Place::Buffer(out) => {
                buffers.write_rows(cpu, out, rows, |read, row, out| fill(read.view(op.input, row), row, out))
            }
            Place::Notes(notes, offset) => {
                let pen = Pen::new(pass, notes);
                cpu.pool.for_each(rows, |row| {
                    let mut values = vec![0.0; op.input.width];
                    fill(buffers.view(op.input, row), row, &mut values);
                    // SAFETY: each row is one task.
                    unsafe { pen.write(row, offset, values.into_iter().map(to_bf16)) };
                });
            }
        }
    }

    pub fn pool(&mut self, op: &Pooling, pass: &mut Pass) {
        let (Self { cpu, weights, recent, .. }, program, batch) = (self, pass.program, pass.batches[0]);
        let (shape, raw) = (program.notes[op.pooled.0], Notebook::new(pass.pages, pass.batches, op.raw));
        let (recent, most) = (&mut recent[op.pooled.0], shape.most_recent());
        recent.resize(batch.rows.len() * most * shape.width, 0);
        cpu.for_each_row(recent, shape.width, |task, out| {
            let (row, own) = (task / most, &batch.rows[task / most]);
            let Some(pool) = shape.recent(own).nth(task % most) else { return };
            let members = op.members(shape, pool).map(|(position, first)| {
                let (note, half) = (raw.note(row, position), raw.layer.shape.width / 2);
                let scores = op
                    .biases
                    .map(|it| (&note[half + first..], &weights.vector(it)[position % shape.group * half + first..]));
                Member { values: &note[first..], scores }
            });
            let mut values = vec![0.0; shape.width];
            let members = Vec::from_iter(members);
            cpu.isa.compile(
                #[inline(always)]
                || weigh(&members, &mut values),
            );
            let turn = op.turn.map(|turn| (turn, batch.spot(row, pool * shape.group)));
            finish(cpu.isa, (program, weights), &mut values, shape.width, op.norm.map(HeadNorm::from), turn);
            out.iter_mut().zip(values).for_each(|(out, value)| *out = to_bf16(value));
        });

        let pen = Pen::new(pass, op.pooled);
        for (row, own) in batch.rows.iter().enumerate() {
            let (position, pools) = (own.position as usize, &recent[row * most * shape.width..]);
            let Some(pool) = (position / shape.group).checked_sub(1) else { continue };
            let pool = &pools[(pool - shape.recent(own).start) * shape.width..][..shape.width];
            if let Some(slice) = pool.chunks(shape.slice()).nth(position % shape.group) {
                // SAFETY: this is the only thread.
                unsafe { pen.write(row, 0, slice.iter().copied()) };
            }
        }
    }
}

/// One position's part in a pool, from its first channel on.
struct Member<'a> {
    values: &'a [u16],
    /// With their biases.
    scores: Option<(&'a [u16], &'a [f32])>,
}

/// Each channel's mean, under the softmax of any scores.
#[inline(always)]
fn weigh(members: &[Member], out: &mut [f32]) {
    for (block, out) in out.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
        let scores = |member: &Member| -> [f32; LANES] {
            let Some((scores, biases)) = member.scores else { return [0.0; LANES] };
            let (scores, biases) = (&scores.as_chunks::<LANES>().0[block], &biases.as_chunks::<LANES>().0[block]);
            std::array::from_fn(|lane| widen(scores[lane]) + biases[lane])
        };
        let (mut largest, mut masses, mut sums) = ([f32::NEG_INFINITY; LANES], [0.0; LANES], [0.0; LANES]);
        for scores in members.iter().map(scores) {
            for lane in 0..LANES {
                largest[lane] = if scores[lane] > largest[lane] { scores[lane] } else { largest[lane] };
            }
        }
        for member in members {
            let (scores, values) = (scores(member), &member.values.as_chunks::<LANES>().0[block]);
            for lane in 0..LANES {
                let mass = exp(scores[lane] - largest[lane]);
                (masses[lane], sums[lane]) = (masses[lane] + mass, mass.mul_add(widen(values[lane]), sums[lane]));
            }
        }
        *out = std::array::from_fn(|lane| sums[lane] / masses[lane]);
    }
}

/// Normalises each head and then turns it, as at a spot, where asked.
fn finish(
    isa: Isa,
    (program, weights): (&Program, &Packed),
    heads: &mut [f32],
    head_dim: usize,
    norm: Option<HeadNorm>,
    turn: Option<(Turn, Spot)>,
) {
    if let Some(HeadNorm { gain, bias, epsilon }) = norm {
        let [gain, bias] = [gain, bias].map(|vector| vector.map_or(&[][..], |vector| weights.vector(vector)));
        for head in heads.chunks_mut(head_dim) {
            if !bias.is_empty() {
                let mean = head.iter().sum::<f32>() / head_dim as f32;
                head.iter_mut().for_each(|x| *x -= mean);
            }
            let factor = rowwise::inverse_rms(isa, head, epsilon);
            head.iter_mut().for_each(|x| *x *= factor);
            head.iter_mut().zip(gain).for_each(|(x, gain)| *x *= gain);
            rowwise::add(head, bias);
        }
    }
    let Some((Turn { rope, pairs }, spot)) = turn else { return };
    let rope = &program.ropes[rope.0];
    for (pair, (sin, cos)) in rope.turns(spot).enumerate() {
        let [a, b] = pairs.of(pair, rope.frequencies.len(), rope.reach, head_dim);
        for head in heads.chunks_mut(head_dim) {
            (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[b] * cos + head[a] * sin);
        }
    }
}

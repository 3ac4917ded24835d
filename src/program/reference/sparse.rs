//! What notes, pools and sparse attention mean.

use super::{Machine, Row, Values, attend, dot, highest, overwrite, softmax, unit};
use crate::program::{HeadNorm, Index, Keys, NotesId, Picture, Place, Pooling, Prepare, Sparse, Turn};

impl Machine<'_> {
    pub(super) fn prepare(&mut self, op: &Prepare, at: usize) {
        let position = self.rows[at].position;
        let heads = self.rows[at].view(op.input).chunks(op.head_dim);
        let values: Values = heads.flat_map(|head| self.finish(head, op.norm, op.turn, position)).collect();
        match op.out {
            Place::Buffer(out) => self.rows[at].buffers[out.0] = values,
            Place::Notes(notes, offset) => {
                self.notes[notes.0][position] = overwrite(&self.notes[notes.0][position], offset, &values);
            }
        }
    }

    pub(super) fn pool(&mut self, op: &Pooling, at: usize) {
        let (position, shape) = (self.rows[at].position, self.program.notes[op.pooled.0]);
        if !(position + 1).is_multiple_of(shape.group) {
            return;
        }
        let (members, raw) = (op.members(shape, position / shape.group), &self.notes[op.raw.0]);
        let scores = self.program.notes[op.raw.0].width / 2;
        let pooled = Values::from_iter((0..shape.width).map(|channel| {
            let shares = softmax(members.clone().map(|(member, first)| {
                let bias = |biases: &[f32]| f64::from(biases[member % shape.group * scores + first + channel]);
                op.biases.map_or(0.0, |id| raw[member][scores + first + channel] + bias(&self.vectors[id.0]))
            }));
            members.clone().zip(shares).map(|((member, first), share)| share * raw[member][first + channel]).sum()
        }));
        self.notes[op.pooled.0][position] =
            self.finish(&pooled, op.norm.map(HeadNorm::from), op.turn, position + 1 - shape.group);
    }

    pub(super) fn sparse(&self, op: &Sparse, row: &Row) -> Values {
        let own = |position: usize| match op.keys {
            Keys::Paged(state) => self.history[state.0][position].clone(),
            Keys::Latent(notes) => (self.notes[notes.0][position].clone(), self.notes[notes.0][position].clone()),
        };
        let in_sight = op.seen(row.position, self.rows[0].position + self.rows.len());
        let seen: Vec<(Values, Values)> = match (op.pools, op.index) {
            (None, None) => in_sight.map(own).collect(),
            (None, Some(index)) => {
                let group = self.program.notes[index.keys.0].group;
                let chosen = self.choose(&index, row).into_iter().flat_map(|at| at * group..(at + 1) * group);
                chosen.chain(in_sight.end / group * group..in_sight.end).map(own).collect()
            }
            (Some(pools), index) => {
                let pools = self.pools(pools, row);
                let chosen = index.map_or_else(|| (0..pools.len()).collect(), |index| self.choose(&index, row));
                in_sight.map(own).chain(chosen.into_iter().map(|at| (pools[at].clone(), pools[at].clone()))).collect()
            }
        };
        let (sinks, gate) = (op.sinks.map_or(&[][..], |id| &self.vectors[id.0]), op.gate.map(|gate| row.view(gate)));
        attend(&row.buffers[op.query.0], op.heads(self.program), &seen, op.scale, sinks, gate)
    }

    fn choose(&self, index: &Index, row: &Row) -> Vec<usize> {
        let scores = self.pools(index.keys, row).into_iter().map(|key| {
            let weight = |head: usize| index.weights.map_or(1.0, |weights| row.view(weights)[head]);
            let heads = row.buffers[index.queries.0].chunks(key.len()).enumerate();
            heads.map(|(head, query)| weight(head) * dot(query, key).max(0.0)).sum()
        });
        highest(&Values::from_iter(scores), index.most)
    }

    /// Those of the whole groups up to the row's own.
    fn pools(&self, notes: NotesId, row: &Row) -> Vec<&Values> {
        let group = self.program.notes[notes.0].group;
        self.notes[notes.0][..=row.position].iter().skip(group - 1).step_by(group).collect()
    }

    fn finish(&self, head: &[f64], norm: Option<HeadNorm>, turn: Option<Turn>, position: usize) -> Values {
        let mut head = head.to_vec();
        if let Some(HeadNorm { gain, bias, epsilon }) = norm {
            let mean = bias.map_or(0.0, |_| head.iter().sum::<f64>() / head.len() as f64);
            let [gain, bias] = [(gain, 1.0), (bias, 0.0)]
                .map(|(id, absent)| move |at: usize| id.map_or(absent, |id| f64::from(self.vectors[id.0][at])));
            let centred = Values::from_iter(head.iter().map(|x| x - mean));
            head = unit(&centred, epsilon).iter().enumerate().map(|(at, x)| x * gain(at) + bias(at)).collect();
        }
        let Some(Turn { rope, pairs }) = turn else { return head };
        let rope = &self.program.ropes[rope.0];
        for (pair, (sin, cos)) in rope.turns(Picture::spot(&self.pictures, position)).enumerate() {
            let ([a, b], sin, cos) =
                (pairs.of(pair, rope.frequencies.len(), rope.reach, head.len()), f64::from(sin), f64::from(cos));
            (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[b] * cos + head[a] * sin);
        }
        head
    }
}

//! What the ops on several streams mean, those of n-grams among them.

use super::{Machine, Row, Values, dot, sigmoid, softmax, unit};
use crate::program::{Collapse, LONGEST_NGRAM, NGram, Norm, STREAMS, Streams};

impl Machine<'_> {
    pub(super) fn streams(&mut self, op: &Streams, at: usize) {
        let (row, count) = (&self.rows[at], STREAMS as f64);
        let (out, values) = match *op {
            Streams::Inject { streams, delta, gates, norm, out } => {
                let share = |stream: usize| gates.map_or(1.0, |gates| 2.0 * sigmoid(row.view(gates)[stream] / count));
                let added = |stream, column| delta.map_or(0.0, |delta| share(stream) * row.view(delta)[column]);
                let sums = each_value(&row.buffers[streams.0], |stream, column, x| x + added(stream, column));
                let normalised = self.normalise_each(&sums, norm);
                self.rows[at].buffers[streams.0] = sums;
                (out, normalised)
            }
            Streams::Squeeze { input, out } => (out, row.view(input).iter().map(|x| silu(x / count)).collect()),
            Streams::Average { input, gates, out } => {
                let weight = |at: usize| gates.map_or(1.0, |gates| sigmoid(row.view(gates)[at])) / count;
                (out, weighted_sum(&row.buffers[input.0], weight))
            }
            Streams::Remix { streams, delta, mixes, out } => {
                let (before, width) = (&row.buffers[streams.0], row.buffers[streams.0].len() / STREAMS);
                let after = each_value(before, |to, column, x| {
                    let delta = delta.map_or(0.0, |delta| row.view(delta)[column]);
                    let Some(mixes) = mixes.map(|mixes| &row.buffers[mixes.0]) else { return x + delta };
                    let mixed =
                        (0..STREAMS).map(|from| mixes[(1 + from) * STREAMS + to] * before[from * width + column]);
                    mixes[to] * delta + mixed.sum::<f64>()
                });
                self.rows[at].buffers[streams.0] = after.clone();
                (out, after)
            }
            Streams::Collapse(ref op) => {
                let (logits, streams) = (self.logits_of(op, row), &row.buffers[op.streams.0]);
                let weight = |at: usize| sigmoid(logits[at / (streams.len() / STREAMS)]) + f64::from(op.floor);
                let normalised = self.normalise(&weighted_sum(streams, weight), op.norm);
                op.mixes.inspect(|mixes| self.rows[at].buffers[mixes.0] = shares_and_mix(op, &logits[STREAMS..]));
                (op.out, normalised)
            }
        };
        self.rows[at].buffers[out.0] = values;
    }

    pub(super) fn ngram(&mut self, op: &NGram, at: usize) {
        let row = &self.rows[at];
        let (streams, added) = match *op {
            NGram::Lookup { out } => {
                let mut values = vec![0.0; self.program.buffers[out.0].width];
                let tokens = self.text[..=row.position].iter().rev().take(LONGEST_NGRAM).copied().collect();
                let table = self.table.as_ref().expect("the builder gives a lookup its table");
                table.embed(&[tokens], &mut values).expect("the table has been read");
                return self.rows[at].buffers[out.0] = values.into_iter().map(f64::from).collect();
            }
            NGram::Recall { streams, query, key, value, norms: [key_norm, norm], notes } => {
                let (keys, width) = (self.normalise_each(row.view(key), key_norm), value.width);
                let taken = keys.chunks(width).zip(row.buffers[query.0].chunks(width)).flat_map(|(key, query)| {
                    let product = dot(key, query) / (width as f64).sqrt();
                    let gate = sigmoid(product.abs().max(1e-6).sqrt().copysign(product));
                    row.view(value).iter().map(move |value| gate * value)
                });
                let taken: Values = taken.collect();
                self.notes[notes.0][row.position] = self.normalise_each(&taken, norm);
                (streams, taken)
            }
            NGram::Echo { streams, notes, kernel } => {
                let earlier = || self.notes[notes.0][..=row.position].iter().rev().step_by(LONGEST_NGRAM);
                let sums = self.vectors[kernel.0].chunks(NGram::TAPS).enumerate().map(|(channel, taps)| {
                    taps.iter().rev().zip(earlier()).map(|(&tap, note)| f64::from(tap) * note[channel]).sum()
                });
                (streams, sums.map(silu).collect())
            }
        };
        self.rows[at].buffers[streams.0].iter_mut().zip(added).for_each(|(x, added)| *x += added);
    }

    fn normalise_each(&self, streams: &[f64], Norm { gain, epsilon }: Norm) -> Values {
        let units = streams.chunks(streams.len() / STREAMS).flat_map(|stream| unit(stream, epsilon));
        units.zip(&self.vectors[gain.0]).map(|(x, &gain)| x * f64::from(gain)).collect()
    }

    fn logits_of(&self, op: &Collapse, row: &Row) -> Values {
        let streams = &row.buffers[op.streams.0];
        let root_mean_square = (dot(streams, streams) / streams.len() as f64 + f64::from(op.norm.epsilon)).sqrt();
        let logits = row.view(op.raw).iter().zip(&self.vectors[op.bases.0]).enumerate().map(|(at, (raw, &base))| {
            raw / root_mean_square * f64::from(self.vectors[op.scales.0][(at / STREAMS).min(2)]) + f64::from(base)
        });
        logits.collect()
    }
}

fn shares_and_mix(op: &Collapse, logits: &[f64]) -> Values {
    let (floor, (shares, mix)) = (f64::from(op.floor), logits.split_at(STREAMS));
    let rows = mix.chunks(STREAMS).flat_map(|row| softmax(row.iter().copied()));
    let mut mix: Values = rows.map(|share| share + floor).collect();
    for step in 0..2 * op.rounds - 1 {
        let line = |at: usize| if step % 2 == 0 { at % STREAMS } else { at / STREAMS };
        let sum = |own: usize| (0..mix.len()).filter(|&at| line(at) == line(own)).map(|at| mix[at]).sum::<f64>();
        mix = (0..mix.len()).map(|at| mix[at] / (sum(at) + floor)).collect();
    }
    shares.iter().map(|&logit| 2.0 * sigmoid(logit)).chain(mix).collect()
}

/// `change` is given each value's stream and column too.
fn each_value(streams: &[f64], change: impl Fn(usize, usize, f64) -> f64) -> Values {
    let width = streams.len() / STREAMS;
    streams.iter().enumerate().map(|(at, &x)| change(at / width, at % width, x)).collect()
}

/// Of the streams. `weight` is given a value's index among all of them.
fn weighted_sum(streams: &[f64], weight: impl Fn(usize) -> f64) -> Values {
    let width = streams.len() / STREAMS;
    (0..width).map(|column| (column..streams.len()).step_by(width).map(|at| weight(at) * streams[at]).sum()).collect()
}

fn silu(x: f64) -> f64 {
    x * sigmoid(x)
}

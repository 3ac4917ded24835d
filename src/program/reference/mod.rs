//! What each op means: a plain interpreter over one sequence, in f64, with no pages and no rounding. Backends are
//! checked against it for accuracy.

mod pictures;
mod sparse;
mod streams;

use anyhow::{Context, Result};

use super::{
    Basis, BufferId, Curve, DeltaShape, Experts, Gating, Map, MatrixId, MatrixSpec, Norm, Op, Opening, Picture,
    Program, Rotation, Rule, Sandwich, Table, VectorId, View,
};
use crate::checkpoint::{Trellis, Weights};

type Values = Vec<f64>;

/// The logits of every position of `tokens`, for an uncompiled program.
pub fn logits(program: &Program, weights: &dyn Weights, tokens: &[u32]) -> Result<Vec<Vec<f32>>> {
    logits_with(program, weights, tokens, Vec::new())
}

/// The same among pictures, each with the values that its rows are given.
pub fn logits_with(
    program: &Program,
    weights: &dyn Weights,
    tokens: &[u32],
    pictures: Vec<(Picture, Vec<f32>)>,
) -> Result<Vec<Vec<f32>>> {
    let mut program = program.clone().with_bases(weights)?;
    program.offset_gains(weights)?;
    let mut machine = Machine::new(&program, weights, None)?;
    (machine.pictures, machine.given) = pictures.into_iter().unzip();
    Ok(machine.run(0, tokens, &[]))
}

fn matrix(spec: &MatrixSpec, weights: &dyn Weights) -> Result<Vec<Values>> {
    let mut rows = Vec::new();
    for part in &spec.parts {
        let matrix = part.read(weights)?;
        let row = |output: usize| (0..part.shape.inputs).map(|input| f64::from(matrix.get(output, input))).collect();
        rows.extend((0..part.shape.outputs).map(row));
    }
    Ok(rows)
}

pub struct Machine<'a> {
    program: &'a Program,
    matrices: Vec<Vec<Values>>,
    vectors: Vec<Vec<f32>>,
    /// Each layer's keys and values, by position.
    history: Vec<Vec<(Values, Values)>>,
    /// By position too. A pool is with the last of its group.
    notes: Vec<Vec<Values>>,
    recurrents: Vec<Values>,
    table: Option<Table>,
    text: Vec<u32>,
    pictures: Vec<Picture>,
    /// For each of those, the values of its rows.
    given: Vec<Vec<f32>>,
    /// The rows of the pass, which are one block.
    rows: Vec<Row>,
}

struct Row {
    token: u32,
    position: usize,
    fed: Values,
    tapped: Values,
    buffers: Vec<Values>,
}

impl Row {
    fn view(&self, view: View) -> &[f64] {
        &self.buffers[view.buffer.0][view.columns()]
    }
}

impl<'a> Machine<'a> {
    /// A drafter borrows from its `target`, and takes any keys and values as they are now.
    pub fn new(program: &'a Program, weights: &dyn Weights, target: Option<&Self>) -> Result<Self> {
        let matrices = program.matrices.iter().map(|spec| match spec.loan {
            Some(loan) => target.map(|it| it.matrices[it.program.lend(loan).0].clone()).context("there is no target"),
            None => matrix(spec, weights),
        });
        let vectors = program.vectors.iter().map(|spec| {
            let borrowed = target.and_then(|it| Some(it.vectors[spec.lender()?.0].clone()));
            borrowed.map_or_else(|| spec.read(weights), Ok)
        });
        Ok(Self {
            program,
            matrices: matrices.collect::<Result<_>>()?,
            vectors: vectors.collect::<Result<_>>()?,
            history: match target.filter(|_| program.borrows_states) {
                Some(target) => target.history.clone(),
                None => vec![Vec::new(); program.states.len()],
            },
            notes: vec![Vec::new(); program.notes.len()],
            table: program.table.as_ref().map(|spec| Table::load(spec, weights)).transpose()?,
            text: Vec::new(),
            pictures: Vec::new(),
            given: Vec::new(),
            recurrents: program.recurrents.iter().map(|recurrent| vec![0.0; recurrent.size()]).collect(),
            rows: Vec::new(),
        })
    }

    /// The logits of `tokens`, which replace every position from `first` on. `feeds` are their entries of the shelf.
    pub fn run(&mut self, first: usize, tokens: &[u32], feeds: &[Values]) -> Vec<Vec<f32>> {
        let program = self.program;
        self.begin(first, tokens, feeds);
        self.apply_all(&program.body);
        for row in &mut self.rows {
            program.carried.iter().for_each(|(from, to)| row.buffers[to.0] = row.buffers[from.0].clone());
        }
        self.apply_all(&program.head);
        self.rows.iter().map(|row| row.buffers[program.logits.0].iter().map(|&logit| logit as f32).collect()).collect()
    }

    /// The same for context rows.
    #[cfg(test)]
    pub fn run_context(&mut self, first: usize, feeds: &[Values]) {
        self.begin(first, &vec![0; feeds.len()], feeds);
        self.apply_all(&self.program.context);
    }

    /// What the last pass's rows left on the shelf.
    #[cfg(test)]
    pub fn shelf(&self) -> Vec<Values> {
        self.rows.iter().map(|row| row.tapped.clone()).collect()
    }

    fn begin(&mut self, first: usize, tokens: &[u32], feeds: &[Values]) {
        self.history.iter_mut().for_each(|layer| layer.truncate(first));
        for layer in &mut self.notes {
            layer.truncate(first);
            layer.resize(first + tokens.len(), Values::new());
        }
        self.text.truncate(first);
        self.text.extend(tokens);
        let rows = tokens.iter().enumerate().map(|(at, &token)| Row {
            token,
            position: first + at,
            fed: feeds.get(at).cloned().unwrap_or_default(),
            tapped: Values::new(),
            buffers: vec![Values::new(); self.program.buffers.len()],
        });
        self.rows = rows.collect();
    }

    fn apply_all(&mut self, ops: &[Op]) {
        ops.iter().for_each(|op| (0..self.rows.len()).for_each(|at| self.apply(op, at)));
    }

    fn apply(&mut self, op: &Op, at: usize) {
        if let Op::AddNorm { stream, delta: Some(delta), .. } = *op {
            let row = &mut self.rows[at];
            row.buffers[stream.0] = row.buffers[stream.0].iter().zip(row.view(delta)).map(|(x, d)| x + d).collect();
        }
        let row = &self.rows[at];
        let (out, values): (BufferId, Values) = match *op {
            Op::Embed { table, stream } => (stream, self.matrices[table.0][row.token as usize].clone()),
            Op::AddNorm { stream, norm, out, .. } => (out, self.normalise(&row.buffers[stream.0], norm)),
            Op::Matmul { input, matrix, out } => {
                (out, self.matrices[matrix.0].iter().map(|weights| dot(weights, &row.buffers[input.0])).collect())
            }
            Op::Grouped { input, matrix, groups, out } => {
                let (outputs, inputs) = (self.matrices[matrix.0].len() / groups, input.width / groups);
                let groups = row.view(input).chunks(inputs).enumerate();
                (out, groups.flat_map(|(group, x)| self.project(matrix, None, group, outputs, x)).collect())
            }
            Op::Sandwich(ref op) => return self.sandwich(op, at),
            Op::Prepare(ref op) => return self.prepare(op, at),
            Op::Pool(ref op) => return self.pool(op, at),
            Op::Sparse(ref op) => (op.out, self.sparse(op, row)),
            Op::Streams(ref op) => return self.streams(op, at),
            Op::NGram(ref op) => return self.ngram(op, at),
            Op::Map { buffer, map } => {
                let mapped = row.buffers[buffer.0].iter().map(|x| match map {
                    Map::Scale(factor) => x * f64::from(factor),
                    Map::Cap(limit) => f64::from(limit) * (x / f64::from(limit)).tanh(),
                });
                (buffer, mapped.collect())
            }
            Op::Glu { gate, up, curve, out } => {
                let pairs = row.view(gate).iter().zip(row.view(up));
                (out, pairs.map(|(gate, up)| opened(curve, *gate, *up)).collect())
            }
            Op::RopeStore { query, key, value, query_norm, key_norm, value_epsilon, rope, state, out } => {
                let (rope, head_dim) = (&self.program.ropes[rope.0], self.program.states[state.0].head_dim);
                let turns: Vec<(f32, f32)> = rope.turns(Picture::spot(&self.pictures, row.position)).collect();
                let place = |view: View, norm: Option<Norm>| -> Values {
                    let heads = row.view(view).chunks(head_dim);
                    let heads = heads.map(|head| norm.map_or_else(|| head.to_vec(), |norm| self.normalise(head, norm)));
                    heads.flat_map(|head| rotate(head, &turns, rope.reach)).collect()
                };
                let values = row.view(value).chunks(head_dim);
                let values = values.flat_map(|head| value_epsilon.map_or(head.to_vec(), |epsilon| unit(head, epsilon)));
                let (query, entry) = (place(query, query_norm), (place(key, key_norm), values.collect()));
                if key.width > 0 {
                    let position = row.position;
                    self.history[state.0].truncate(position);
                    self.history[state.0].push(entry);
                }
                (out, query)
            }
            Op::Attend { query, state, sight, scale, gate, out } => {
                let (history, last) = (&self.history[state.0], row.position - usize::from(self.program.borrows_states));
                let seen = &history[sight.range(last, history.len())];
                let (query, shape) = (&row.buffers[query.0], self.program.states[state.0]);
                (out, attend(query, (shape.heads, shape.head_dim), seen, scale, &[], gate.map(|gate| row.view(gate))))
            }
            Op::Convolve { input, kernel, bias, state, out } => {
                let window = [&self.recurrents[state.0], row.view(input)].concat();
                let taps = self.vectors[kernel.0].chunks(window.len() / input.width);
                let sums = taps.enumerate().map(|(channel, taps)| {
                    let inputs = window[channel..].iter().step_by(input.width);
                    taps.iter().zip(inputs).map(|(&tap, x)| f64::from(tap) * x).sum::<f64>()
                        + bias.map_or(0.0, |bias| f64::from(self.vectors[bias.0][channel]))
                });
                let values = sums.map(|sum| sum * sigmoid(sum)).collect();
                self.recurrents[state.0] = window[input.width..].to_vec();
                (out, values)
            }
            Op::Recur { input, rule, decay, log_rates, biases, state, out } => {
                let shape = self.program.recurrents[state.0].shape();
                let vector = |id: VectorId, head: usize| f64::from(self.vectors[id.0][head]);
                let rates = (0..shape.value_heads).map(|head| {
                    let (rate, biased) = (vector(log_rates, head).exp(), |at| row.view(decay)[at] + vector(biases, at));
                    let (step, keys) = (softplus(biased(head)), head * shape.key_dim..(head + 1) * shape.key_dim);
                    let alike = vec![(-rate * step).exp(); shape.key_dim];
                    match rule {
                        Rule::Delta { beta } => (alike, sigmoid(row.view(beta)[head])),
                        Rule::Kimi { beta, floor } => {
                            let each = keys.map(|key| (f64::from(floor) * sigmoid(rate * biased(key))).exp());
                            (each.collect(), sigmoid(row.view(beta)[head]))
                        }
                        Rule::Mamba { .. } => (alike, step),
                    }
                });
                let (rates, input, state) =
                    (Vec::from_iter(rates), &row.buffers[input.0], &mut self.recurrents[state.0]);
                match rule {
                    Rule::Delta { .. } | Rule::Kimi { .. } => (out, delta_rule(shape, input, &rates, state)),
                    Rule::Mamba { skips } => (out, mamba(shape, input, &rates, &self.vectors[skips.0], state)),
                }
            }
            Op::GroupNorm { input, gate, norm, group, out } => {
                let gated: Values =
                    row.buffers[input.0].iter().zip(row.view(gate)).map(|(x, z)| x * z * sigmoid(*z)).collect();
                let runs = gated.chunks(group).flat_map(|run| unit(run, norm.epsilon));
                (out, runs.zip(&self.vectors[norm.gain.0]).map(|(x, &gain)| x * f64::from(gain)).collect())
            }
            Op::SquaredRelu { input, out } => (out, row.view(input).iter().map(|x| x.max(0.0).powi(2)).collect()),
            Op::GatedNorm { input, gate, opening, norm, out } => {
                let open = |gate: f64| if opening == Opening::Silu { gate * sigmoid(gate) } else { sigmoid(gate) };
                let heads = row.buffers[input.0].chunks(self.vectors[norm.gain.0].len());
                let normalised = heads.flat_map(|head| self.normalise(head, norm));
                (out, normalised.zip(row.view(gate)).map(|(x, gate)| x * open(*gate)).collect())
            }
            Op::Experts(op) => (op.out, self.experts(&op, row)),
            Op::Rotate(Rotation { input, signs, block, inverse, out, .. }) => {
                (out, change_basis(&row.buffers[input.0], &self.vectors[signs.0], block, inverse))
            }
            Op::Given { offset, out } => (out, self.given(row, offset, out)),
            Op::Sum(ref op) => (op.out, self.sum(op, row)),
            Op::Join { input, out } => (out, self.join(at, input, out)),
            Op::Gather(_) => unreachable!("the reference runs whole programs"),
            Op::Copy { from, to } => (to.buffer, overwrite(&row.buffers[to.buffer.0], to.offset, row.view(from))),
            Op::Tap { from, offset, .. } => {
                self.rows[at].tapped = overwrite(&row.tapped, offset, &row.buffers[from.0]);
                return;
            }
            Op::Feed { out } => (out, row.fed.clone()),
            Op::Blend { input, dynamic, base, stage, taps, out } => {
                let (width, groups) = (input.width, dynamic.width / taps);
                let term = |channel: usize, (tap, earlier): (usize, &Row)| {
                    let own = f64::from(self.vectors[base.0][(stage * taps + tap) * width + channel]);
                    (own + row.view(dynamic)[tap * groups + channel * groups / width]) * earlier.view(input)[channel]
                };
                let window = || self.rows[..=at].iter().rev().take(taps).enumerate();
                (out, (0..width).map(|channel| window().map(|tap| term(channel, tap)).sum()).collect())
            }
        };
        self.rows[at].buffers[out.0] = values;
    }

    fn sandwich(&mut self, op: &Sandwich, at: usize) {
        let (row, norm) = (&self.rows[at], |gain| Norm { gain, epsilon: op.epsilon });
        let mut sum = vec![0.0; row.buffers[op.stream.0].len()];
        for &(view, gain) in &op.branches {
            let branch = gain.map_or(row.view(view).to_vec(), |gain| self.normalise(row.view(view), norm(gain)));
            sum.iter_mut().zip(branch).for_each(|(sum, x)| *sum += x);
        }
        let scalar = op.scalar.map_or(1.0, |scalar| f64::from(self.vectors[scalar.0][0]));
        let added = row.buffers[op.stream.0].iter().zip(self.normalise(&sum, norm(op.gain)));
        let stream: Values = added.map(|(x, delta)| (x + delta) * scalar).collect();
        for &(out, gain) in &op.outs {
            self.rows[at].buffers[out.0] = self.normalise(&stream, norm(gain));
        }
        self.rows[at].buffers[op.stream.0] = stream;
    }

    fn experts(&self, op: &Experts, row: &Row) -> Values {
        let (scores, x) = (row.view(op.scores), &row.buffers[op.input.0]);
        let (inner, largest) = (self.matrices[op.down.0][0].len(), scores.iter().copied().fold(f64::MIN, f64::max));
        let mass = Values::from_iter(scores.iter().map(|&score| match op.gating {
            Gating::Softmax => (score - largest).exp(),
            Gating::Sigmoid { .. } => sigmoid(score),
            Gating::Root { .. } | Gating::Hashed { .. } => softplus(score).sqrt(),
        }));
        let chosen = match op.gating {
            Gating::Softmax => highest(scores, op.chosen),
            Gating::Sigmoid { biases, .. } | Gating::Root { biases, .. } => {
                let ranks = mass.iter().zip(&self.vectors[biases.0]).map(|(mass, &bias)| mass + f64::from(bias));
                highest(&Values::from_iter(ranks), op.chosen)
            }
            Gating::Hashed { table, .. } => {
                let own = &self.vectors[table.0][row.token as usize * op.chosen..][..op.chosen];
                own.iter().map(|&expert| expert as usize).collect()
            }
        };
        let share = f64::from(op.gating.total()) / chosen.iter().map(|&expert| mass[expert]).sum::<f64>();

        let opening = op.shared_gate.map_or(1.0, |gate| sigmoid(row.view(gate)[0]));
        let shared = op.shared.map(|shared| row.view(shared).iter().map(|y| y * opening).collect());
        let mut out: Values = shared.unwrap_or_else(|| vec![0.0; op.width]);
        for expert in chosen {
            let first = |index: usize| self.project(op.first, op.bases.map(|it| it.first), index, inner, x);
            let hidden: Values = match op.curve {
                Some(curve) => first(expert)
                    .into_iter()
                    .zip(first(op.count() + expert))
                    .map(|(g, u)| opened(curve, g, u))
                    .collect(),
                None => first(expert).iter().map(|up| up.max(0.0).powi(2)).collect(),
            };
            let result = self.project(op.down, op.bases.map(|it| it.down), expert, op.width, &hidden);
            let weight = mass[expert] * share * op.scales.map_or(1.0, |it| f64::from(self.vectors[it.0][expert]));
            out.iter_mut().zip(result).for_each(|(y, result)| *y += weight * result);
        }
        out
    }

    /// `x` through the matrix at `index` of a stack, in which each has so many `outputs`.
    fn project(&self, stack: MatrixId, basis: Option<Basis>, index: usize, outputs: usize, x: &[f64]) -> Values {
        let rows = &self.matrices[stack.0][index * outputs..][..outputs];
        let product = |x: &[f64]| Values::from_iter(rows.iter().map(|weights| dot(weights, x)));
        let Some(basis) = basis else { return product(x) };
        let scales = |id: VectorId, len: usize| &self.vectors[id.0][index * len..][..len];
        let x = change_basis(x, scales(basis.inputs, x.len()), Trellis::BLOCK, false);
        change_basis(&product(&x), scales(basis.outputs, outputs), Trellis::BLOCK, true)
    }

    fn normalise(&self, x: &[f64], norm: Norm) -> Values {
        unit(x, norm.epsilon).iter().zip(&self.vectors[norm.gain.0]).map(|(x, &gain)| x * f64::from(gain)).collect()
    }
}

fn change_basis(x: &[f64], signs: &[f32], block: usize, inverse: bool) -> Values {
    let term = |to: usize, from: usize| {
        let entry = if (to & from & (block - 1)).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
        entry * x.get(from).unwrap_or(&0.0) * f64::from(signs[if inverse { to } else { from }]) / (block as f64).sqrt()
    };
    (0..signs.len()).map(|to| (0..block).map(|at| term(to, to / block * block + at)).sum()).collect()
}

/// `x` over its root mean square.
fn unit(x: &[f64], epsilon: f32) -> Values {
    let root_mean_square = (dot(x, x) / x.len() as f64 + f64::from(epsilon)).sqrt();
    x.iter().map(|x| x / root_mean_square).collect()
}

fn opened(curve: Curve, gate: f64, up: f64) -> f64 {
    let (x, up) = (gate.min(curve.limit.into()), up.clamp((-curve.limit).into(), curve.limit.into()));
    x * sigmoid(f64::from(curve.linear) * x + f64::from(curve.cubic) * x.powi(3)) * up
}

/// `values` with `part` in the columns from `offset`.
fn overwrite(values: &[f64], offset: usize, part: &[f64]) -> Values {
    let mut values = values.to_vec();
    values.resize(values.len().max(offset + part.len()), 0.0);
    values[offset..][..part.len()].copy_from_slice(part);
    values
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn softplus(x: f64) -> f64 {
    x.exp().ln_1p()
}

/// The indices of up to `count` values, from the highest down. Ties go to the lower index.
fn highest(values: &[f64], count: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..values.len()).collect();
    order.sort_by(|&a, &b| (values[b] + 0.0).total_cmp(&(values[a] + 0.0)));
    order.truncate(count);
    order
}

/// `state` has a row for each value. `rates` are each head's decay, by key, and its write strength.
fn delta_rule(shape: DeltaShape, input: &[f64], rates: &[(Values, f64)], state: &mut [f64]) -> Values {
    let unit = |head: &[f64]| -> Values { head.iter().map(|x| x / (dot(head, head) + 1e-6).sqrt()).collect() };
    let units: Vec<Values> = input[..2 * shape.keys()].chunks(shape.key_dim).map(unit).collect();
    let rows = state.chunks_mut(shape.key_dim).zip(&input[2 * shape.keys()..]).enumerate();
    let outputs = rows.map(|(at, (row, value))| {
        let head = at / shape.value_dim;
        let (key_head, (alpha, beta)) = (head / (shape.value_heads / shape.key_heads), &rates[head]);
        let (query, key) = (&units[key_head], &units[shape.key_heads + key_head]);
        row.iter_mut().zip(alpha).for_each(|(entry, alpha)| *entry *= alpha);
        let change = beta * (value - dot(row, key));
        row.iter_mut().zip(key).for_each(|(entry, key)| *entry += change * key);
        dot(row, query) / (shape.key_dim as f64).sqrt()
    });
    outputs.collect()
}

/// The same for Mamba-2.
fn mamba(shape: DeltaShape, input: &[f64], rates: &[(Values, f64)], skips: &[f32], state: &mut [f64]) -> Values {
    let outputs = state.chunks_mut(shape.key_dim).zip(input).enumerate().map(|(at, (row, value))| {
        let head = at / shape.value_dim;
        let key = &input[shape.values() + head / (shape.value_heads / shape.key_heads) * shape.key_dim..];
        let (alpha, step) = (rates[head].0[0], rates[head].1);
        row.iter_mut().zip(key).for_each(|(entry, key)| *entry = alpha * *entry + step * value * key);
        dot(row, &key[shape.keys()..]) + f64::from(skips[head]) * value
    });
    outputs.collect()
}

fn rotate(mut head: Values, turns: &[(f32, f32)], reach: usize) -> Values {
    for (first, &(sin, cos)) in turns.iter().enumerate() {
        let (second, sin, cos) = (first + reach, f64::from(sin), f64::from(cos));
        (head[first], head[second]) = (head[first] * cos - head[second] * sin, head[second] * cos + head[first] * sin);
    }
    head
}

/// Every query head, over the keys and values of so many `heads`. `sinks` may be empty.
fn attend(
    queries: &[f64],
    (heads, dim): (usize, usize),
    seen: &[(Values, Values)],
    scale: f32,
    sinks: &[f32],
    gate: Option<&[f64]>,
) -> Values {
    let mixed = queries.chunks(dim).enumerate().flat_map(|(head, query)| {
        let start = head / (queries.len() / dim / heads) * dim;
        let scores = seen.iter().map(|(key, _)| dot(query, &key[start..]) * f64::from(scale));
        let shares = softmax(scores.chain(sinks.get(head).map(|&sink| sink.into())));
        (start..start + dim).map(move |at| shares.iter().zip(seen).map(|(share, (_, value))| share * value[at]).sum())
    });
    mixed.enumerate().map(|(at, x): (usize, f64)| x * gate.map_or(1.0, |gate| sigmoid(gate[at]))).collect()
}

fn softmax(scores: impl Iterator<Item = f64>) -> Values {
    let scores: Values = scores.collect();
    let largest = scores.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = scores.iter().map(|score| (score - largest).exp()).sum();
    scores.iter().map(|score| (score - largest).exp() / total).collect()
}

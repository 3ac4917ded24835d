//! Drafters that are *attached* to a target: they borrow its embedding table and its head, and read what its layers
//! computed. One may borrow its keys and values too.
//!
//! The target's taps leave each row's values on the *shelf*, a buffer on the device that both programs reach. A pass of
//! the target fills the first entries, by row, and they last until its next. A drafter's row names the entry that it
//! is fed, and a drafter that taps its own outputs uses the entries after the target's.

use anyhow::{Context, Result, ensure};

use super::{
    Batch, Buffer, BufferId, Capacity, KvState, Map, MatrixId, Node, Op, Output, Program, Residence, Role, Row,
    STREAMS, StateId, Streams,
};

/// A matrix that a drafter borrows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loan {
    Table,
    Head,
}

impl Program {
    /// Makes an uncompiled program leave these layers' outputs on the shelf, side by side. As in transformers, the last
    /// layer's is taken after the final norm. Of several streams it is their mean, and the layer after the last stands
    /// for any [`Program::last_state`]. No logit changes.
    pub fn with_taps(mut self, layers: &[usize]) -> Result<Self> {
        let (mut taps, mut offset) = (Vec::new(), 0);
        for &layer in layers {
            let found = self.layer_outputs.iter().chain(&self.last_state).nth(layer);
            let &(after, input) = found.with_context(|| format!("there is no layer {layer}"))?;
            let is_averaged = self.last_state.is_some() && layer < self.layer_outputs.len();
            let from = if is_averaged { BufferId(self.buffers.len()) } else { input };
            taps.push((after, Op::Tap { from, offset, every_row: true }));
            if is_averaged {
                self.buffers.push(Buffer { width: self.buffers[input.0].width / STREAMS, role: Role::Activation });
                taps.push((after, Op::Streams(Streams::Average { input, gates: None, out: from })));
            }
            offset += self.buffers[from.0].width;
        }
        taps.sort_by_key(|&(after, _)| std::cmp::Reverse(after));
        taps.into_iter().for_each(|(after, tap)| self.body.insert(after, tap));
        self.layer_outputs.clear();
        Ok(self)
    }

    /// The values in an entry of the shelf that this program fills.
    pub fn shelf_width(&self) -> usize {
        let ends = self.ops().filter_map(|op| match *op {
            Op::Tap { from, offset, every_row: true } => Some(offset + self.buffers[from.0].width),
            _ => None,
        });
        ends.max().unwrap_or(0)
    }

    /// Fails unless this drafter's rows take whole entries of a shelf of that width, and leave no wider ones.
    pub fn check_shelf(&self, width: usize) -> Result<()> {
        for op in self.ops() {
            if let Op::Feed { out: buffer } | Op::Tap { from: buffer, .. } = op {
                let own = self.buffers[buffer.0].width;
                ensure!(own == width, "the drafter takes {own} values a row, and the model's taps leave {width}");
            }
        }
        Ok(())
    }

    /// Gives an uncompiled drafter what goes with the things that it borrows from a compiled `target`.
    pub fn borrowing_from(mut self, target: &Self) -> Result<Self> {
        self.scale_table_as(target);
        if self.borrows_states {
            let lenders = self.states.iter().map(|own| target.lend_state(own)).collect::<Result<Vec<_>>>()?;
            for op in &mut self.body {
                if let Op::RopeStore { state, .. } | Op::Attend { state, .. } = op {
                    *state = lenders[state.0];
                }
                if let Op::RopeStore { rope, .. } = op {
                    let same = target.ropes.iter().position(|its| *its == self.ropes[rope.0]);
                    rope.0 = same.context("its rope_parameters differ from those of the keys that it would read")?;
                }
            }
            (self.states, self.ropes) = (target.states.clone(), target.ropes.clone());
        }
        Ok(self.with_rotations_of(target))
    }

    /// The last layer whose keys and values are of the shape that a drafter wants.
    fn lend_state(&self, wanted: &KvState) -> Result<StateId> {
        let found = self.states.iter().rposition(|own| *own == KvState { stored: own.stored, ..*wanted });
        let (KvState { heads, head_dim, .. }, reach) =
            (wanted, wanted.window.map_or("all".into(), |it| it.to_string()));
        found.map(StateId).with_context(|| {
            format!(
                "it reads a layer with {heads} key heads of {head_dim} over {reach} positions, and the model has none"
            )
        })
    }

    /// What the program multiplies a token's row of the table by, if anything.
    fn table_scale(&self) -> Option<Map> {
        self.body.windows(2).find_map(|pair| match *pair {
            [Op::Embed { .. }, Op::Map { map, .. }] => Some(map),
            _ => None,
        })
    }

    /// A drafter takes embeddings as its target does, unless it has a factor of its own.
    fn scale_table_as(&mut self, target: &Self) {
        let Some(map) = target.table_scale().filter(|_| self.table_scale().is_none()) else { return };
        for at in (0..self.body.len()).rev() {
            if let Op::Embed { stream, .. } = self.body[at] {
                self.body.insert(at + 1, Op::Map { buffer: stream, map });
            }
        }
    }

    /// Which of a target's matrices a drafter means.
    pub fn lend(&self, loan: Loan) -> MatrixId {
        self.use_of(loan).1
    }

    /// That matrix, after the place among the ops of the one that reads it.
    pub(super) fn use_of(&self, loan: Loan) -> (usize, MatrixId) {
        let found = self.ops().enumerate().filter_map(|(at, op)| match (op, loan) {
            (&Op::Embed { table, .. }, Loan::Table) => Some((at, table)),
            (&Op::Matmul { matrix, out, .. }, Loan::Head) if out == self.head_output() => Some((at, matrix)),
            _ => None,
        });
        found.last().expect("a target starts with its table and ends with its head")
    }
}

impl Capacity {
    pub fn shelf_entries(self) -> usize {
        2 * self.rows
    }
}

impl Batch {
    /// Adds rows of a drafter that borrows its target's states. Each is a token with its lead. It stands at the
    /// position after the `committed` tokens, and sees only those.
    pub fn look_on(&mut self, residence: Residence, committed: usize, tokens: &[(u32, usize)], output: Output) {
        let (last, output) = (committed - 1, Some(output));
        self.push(residence.pages, last, &[Node { token: 0, parent: None, output }], 0);
        let row = self.rows.pop().expect("it was just pushed");
        self.rows.extend(tokens.iter().map(|&(token, lead)| Row {
            token,
            origin: 1,
            lead: lead as u32,
            ..row.clone()
        }));
        self.sequences.last_mut().expect("it was just pushed").rows.end = self.rows.len();
        self.recur(residence.home, residence.replay.to_vec(), tokens.len());
    }
}

/// These describe the sequence that was pushed last.
impl Batch {
    /// Its first slot holds position `origin` of the text, the earlier ones having been dropped.
    pub fn start_at(&mut self, origin: usize) {
        self.newest_rows().iter_mut().for_each(|row| row.origin = origin as u32);
    }

    /// The entry of the shelf for each of its rows.
    pub fn feed(&mut self, entries: impl IntoIterator<Item = usize>) {
        self.newest_rows().iter_mut().zip(entries).for_each(|(row, entry)| row.feed = entry as u32);
    }

    /// Its rows, which form a chain, are one block.
    pub fn join_block(&mut self) {
        let rows = self.newest_rows();
        let horizon = rows.last().map_or(0, |last| last.horizon);
        rows.iter_mut().for_each(|row| row.horizon = horizon);
    }

    fn newest_rows(&mut self) -> &mut [Row] {
        let first = self.sequences.last().map_or(0, |sequence| sequence.rows.start);
        &mut self.rows[first..]
    }
}

//! Recurrent layers: their memory, and the plan that tells their kernels where each input is.
//!
//! Writing a state back is half of a recurrence's traffic. So a sequence that takes one row a pass lets its state
//! *lag*: its latest steps are kept as drafts are, and taken again by the next pass, which gives the same bits.

use std::ops::Range;

use anyhow::{Result, ensure};
use bytemuck::{bytes_of, cast_slice};

use super::args::{Ancestry, Course, Plan, Step};
use super::{KEY_DIMS, Stream};
use crate::program::{Batch, Capacity, Program, Recurrent, Sequence};

const LARGEST_VALUE_DIM: usize = 128;
const TAPS: usize = 4;
/// Saved copies of the state. Only a tree of more than 256 drafts could need another.
const LEVELS: usize = 8;
/// The most steps that a state lags by. More would cost more arithmetic than they spare memory.
const MOST_LAG: usize = 3;

const NONE: u32 = u32::MAX;
const LEAF: u32 = NONE - 1;
const FROM_KEPT: u32 = 1 << 30;
const FROM_HISTORY: u32 = 2 << 30;

pub struct Layer<S: Stream> {
    pub state: S::Memory,
    /// The inputs of drafts: one half from the last pass, and one for this pass.
    pub kept: S::Memory,
}

impl<S: Stream> Layer<S> {
    pub fn new(stream: &S, kind: Recurrent, capacity: Capacity) -> Result<Self> {
        let element =
            if matches!(kind, Recurrent::History { .. }) { size_of::<half::bf16>() } else { size_of::<f32>() };
        let fill = if capacity.poisoned { 0xff } else { 0 };
        Ok(Self {
            state: stream.filled(capacity.sequences * kind.size() * element, fill)?,
            kept: stream.filled(kept_bytes(kind, capacity), fill)?,
        })
    }
}

pub fn validate(kind: Recurrent) -> Result<()> {
    match kind {
        Recurrent::History { taps, .. } => ensure!(taps == TAPS, "a GPU convolves {TAPS} taps, not {taps}"),
        Recurrent::Matrices(shape) | Recurrent::KimiMatrices(shape) => ensure!(
            KEY_DIMS.contains(&shape.key_dim) && shape.value_dim <= LARGEST_VALUE_DIM,
            "a GPU takes recurrent keys of {KEY_DIMS:?}, and values of up to {LARGEST_VALUE_DIM}"
        ),
    }
    Ok(())
}

/// Of one step, as in kernels/portable/ready.h.
pub fn rates_width(kind: Recurrent) -> usize {
    match kind {
        Recurrent::History { .. } => 0,
        Recurrent::Matrices(shape) => 4 * shape.value_heads,
        Recurrent::KimiMatrices(shape) => 4 * shape.value_heads + shape.keys(),
    }
}

pub fn kept_bytes(kind: Recurrent, capacity: Capacity) -> usize {
    let each = match kind {
        Recurrent::History { channels, .. } => channels * size_of::<half::bf16>(),
        Recurrent::Matrices(shape) | Recurrent::KimiMatrices(shape) => {
            (shape.keys() + shape.values() + rates_width(kind)) * size_of::<f32>()
        }
    };
    2 * capacity.outputs * each
}

/// Makes the plan of each pass in turn.
pub struct Planner {
    capacity: Capacity,
    /// Where this pass keeps its drafts: zero, or the start of the second half.
    half: usize,
    /// How many drafts the last pass kept.
    kept: usize,
    /// The homes that lag, each with where the last pass kept the steps that it lacks.
    lags: Vec<(usize, Range<u32>)>,
}

impl Planner {
    /// None for a program with no recurrent layers.
    pub fn of(program: &Program, capacity: Capacity) -> Option<Self> {
        (!program.recurrents.is_empty()).then(|| Self::new(capacity))
    }

    fn new(capacity: Capacity) -> Self {
        Self { capacity, half: 0, kept: 0, lags: Vec::new() }
    }

    pub fn max_words(capacity: Capacity) -> usize {
        let Capacity { rows, outputs, .. } = capacity;
        (size_of::<Plan>()
            + rows * (size_of::<Ancestry>() + size_of::<Course>())
            + (rows + outputs) * size_of::<Step>())
            / 4
    }

    /// The plan that brings the `chosen` homes up to date, with how many of them lag. None if none does.
    pub fn catch_up(&mut self, chosen: impl Fn(usize) -> bool) -> Option<(Vec<u32>, usize)> {
        let (mut courses, mut steps) = (Vec::new(), Vec::new());
        for (home, lag) in self.lags.extract_if(.., |(home, _)| chosen(*home)) {
            let (home, first_step, count) = (home as u32, steps.len() as u32, lag.len() as u32);
            steps.extend(settling(lag.map(|kept| FROM_KEPT | kept), None));
            courses.push(Course { home, first_step, steps: count, ..Course::default() });
        }
        (!courses.is_empty()).then(|| (encode(&[], &courses, &steps), courses.len()))
    }

    /// Homes that are not in the batch must have caught up.
    pub fn plan(&mut self, batch: &Batch) -> Result<Vec<u32>> {
        self.validate(batch)?;
        let (mut rows, mut courses, mut steps, mut lags) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let drafts = batch.sequences.iter().map(|it| it.recurrence.first_draft + it.drafts().len()).max();
        let mut spare = (self.half + drafts.unwrap_or(0)) as u32..(self.half + self.capacity.outputs) as u32;
        for sequence in &batch.sequences {
            let (home, first_step) = (sequence.recurrence.home as u32, steps.len());
            let fresh = batch.rows[sequence.rows.start].position == 0;
            let replayed = sequence
                .recurrence
                .replay
                .iter()
                .map(|draft| FROM_KEPT | (self.capacity.outputs - self.half + draft) as u32);
            let history = (0..).map(|age| if fresh { NONE } else { FROM_HISTORY | age });
            let mut before = replayed.clone().rev().chain(history);
            let before: [u32; TAPS - 1] = std::array::from_fn(|_| before.next().unwrap_or(NONE));
            for row in sequence.rows.clone() {
                let earlier = batch.rows[row].parent.map_or(before, |parent| {
                    let Ancestry { earlier: [first, second, _], .. } = rows[parent];
                    [parent as u32, first, second]
                });
                rows.push(Ancestry { earlier, keep: self.keep(sequence, row), home });
            }

            let last_settled = sequence.drafts().start as u32 - 1;
            let lag = self.lags.iter().find(|(own, _)| *own == sequence.recurrence.home && !fresh);
            let lag = lag.into_iter().flat_map(|(_, lag)| lag.clone()).map(|kept| FROM_KEPT | kept);
            let sources = Vec::from_iter(lag.chain(replayed).chain(sequence.rows.start as u32..=last_settled));
            let may_lag = !fresh && sequence.rows.len() == 1 && sources.len() <= MOST_LAG.min(spare.len());
            let keeps = may_lag.then(|| spare.start..spare.start + sources.len() as u32);
            steps.extend(settling(sources.into_iter(), may_lag.then_some(&mut spare)));
            lags.extend(keeps.map(|keeps| (sequence.recurrence.home, keeps)));
            let plain_steps = (steps.len() - 1 - first_step) as u32;
            self.add_drafts(batch, sequence, &mut steps)?;
            let count = (steps.len() - first_step) as u32;
            courses.push(Course {
                home,
                fresh: fresh.into(),
                last_settled,
                first_step: first_step as u32,
                steps: count,
                plain_steps,
            });
        }
        let words = encode(&rows, &courses, &steps);
        ensure!(words.len() <= Self::max_words(self.capacity), "a pass replays a draft more than once");
        self.kept = batch.sequences.iter().map(|sequence| sequence.drafts().len()).sum();
        (self.half, self.lags) = (self.capacity.outputs - self.half, lags);
        Ok(words)
    }

    /// A step finds its parent's state in registers if only leaves came between, and otherwise has it saved.
    fn add_drafts(&self, batch: &Batch, sequence: &Sequence, steps: &mut Vec<Step>) -> Result<()> {
        let (mut writers, mut held) = (vec![steps.len() - 1], 0);
        let walk = batch.walk(sequence);
        for (at, step) in walk.iter().enumerate() {
            let load = if step.from == held { NONE } else { step.from as u32 };
            if load != NONE {
                ensure!(step.from <= LEVELS, "a draft tree branches more than {LEVELS} levels deep");
                steps[writers[step.from]].save = load;
            }
            writers.truncate(step.to);
            writers.push(steps.len());
            // A node's first child comes straight after it.
            let has_child = walk.get(at + 1).is_some_and(|next| batch.rows[next.row].parent == Some(step.row));
            let save;
            (held, save) = if has_child { (step.to, NONE) } else { (step.from, LEAF) };
            steps.push(Step { source: step.row as u32, keep: self.keep(sequence, step.row), load, save });
        }
        Ok(())
    }

    fn keep(&self, sequence: &Sequence, row: usize) -> u32 {
        let draft = row.checked_sub(sequence.drafts().start);
        draft.map_or(NONE, |draft| (self.half + sequence.recurrence.first_draft + draft) as u32)
    }

    /// The kernels trust every index.
    fn validate(&self, batch: &Batch) -> Result<()> {
        let Capacity { outputs, sequences, .. } = self.capacity;
        ensure!(batch.sequences.len() <= sequences, "a pass has more than {sequences} sequences");
        for sequence in &batch.sequences {
            let recurrence = &sequence.recurrence;
            ensure!(recurrence.home < sequences, "a sequence's recurrent state is past the last");
            ensure!((1..=sequence.rows.len()).contains(&recurrence.settled), "a sequence has no settled row");
            ensure!(
                recurrence.first_draft + sequence.drafts().len() <= outputs,
                "a pass has more than {outputs} drafts"
            );
            ensure!(
                recurrence.replay.iter().all(|&draft| draft < self.kept),
                "a draft to replay was not in the last pass"
            );
        }
        Ok(())
    }
}

/// Steps that are each kept in the next `spare` place, or without those, of which the last saves the state.
fn settling(
    sources: impl ExactSizeIterator<Item = u32>,
    mut spare: Option<&mut Range<u32>>,
) -> impl Iterator<Item = Step> {
    let last = sources.len() - 1;
    sources.enumerate().map(move |(at, source)| {
        let keep = spare.as_mut().and_then(Iterator::next);
        Step {
            source,
            keep: keep.unwrap_or(NONE),
            load: NONE,
            save: if at == last && keep.is_none() { 0 } else { NONE },
        }
    })
}

fn encode(rows: &[Ancestry], courses: &[Course], steps: &[Step]) -> Vec<u32> {
    let sequences_at = (size_of::<Plan>() + size_of_val(rows)) as u32 / 4;
    let steps_at = sequences_at + size_of_val(courses) as u32 / 4;
    let plan = Plan { rows: rows.len() as u32, sequences: courses.len() as u32, sequences_at, steps_at };
    [cast_slice(bytes_of(&plan)), cast_slice(rows), cast_slice(courses), cast_slice::<_, u32>(steps)].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::program::Node;

    fn sections(words: &[u32]) -> (Vec<[u32; 3]>, Vec<[u32; 4]>) {
        let [_, _, sequences_at, steps_at, ..] = *words else { panic!("no plan") };
        let rows: &[Ancestry] = cast_slice(&words[4..sequences_at as usize]);
        (rows.iter().map(|row| row.earlier).collect(), cast_slice(&words[steps_at as usize..]).to_vec())
    }

    #[test]
    fn a_tree_saves_only_where_long_branches_part_and_its_path_is_replayed() {
        let capacity = Capacity { rows: 8, outputs: 8, slots: 64, pages: 1, sequences: 2, poisoned: false };
        let mut planner = Planner::new(capacity);
        let mut plan = |committed: usize, parents: &[Option<usize>], replay: Vec<usize>| {
            let nodes: Vec<Node> = parents.iter().map(|&parent| Node { token: 0, parent, output: None }).collect();
            let mut batch = Batch::default();
            batch.push(&[0], committed, &nodes, 0);
            batch.recur(1, replay, 1);
            planner.plan(&batch).map(|words| sections(&words))
        };
        let (_, steps) = plan(0, &[None, Some(0), Some(1), Some(2), Some(1), Some(4)], vec![]).unwrap();
        assert_eq!(
            steps[1..],
            [[1, 0, NONE, 1], [2, 1, NONE, NONE], [3, 2, NONE, LEAF], [4, 3, 1, NONE], [5, 4, NONE, LEAF]]
        );
        plan(0, &[None], vec![]).unwrap();
        let (rows, steps) = plan(0, &[None, Some(0), Some(1), Some(2), Some(1)], vec![]).unwrap();
        assert_eq!(rows[3..], [[2, 1, 0], [1, 0, NONE]]);
        assert_eq!(
            steps,
            [[0, NONE, NONE, 0], [1, 0, NONE, NONE], [4, 3, NONE, LEAF], [2, 1, NONE, NONE], [3, 2, NONE, LEAF]]
        );

        let (rows, steps) = plan(3, &[None, Some(0)], vec![0, 3]).unwrap();
        assert_eq!(rows, [[FROM_KEPT | 3, FROM_KEPT, FROM_HISTORY], [0, FROM_KEPT | 3, FROM_KEPT]]);
        assert_eq!(steps[1..], [[FROM_KEPT | 3, NONE, NONE, NONE], [0, NONE, NONE, 0], [1, 8, NONE, LEAF]]);
        assert!(plan(4, &[None], vec![1]).unwrap_err().to_string().contains("not in the last pass"));
    }

    #[test]
    fn a_state_is_saved_by_every_fourth_plain_row_or_when_it_is_wanted_or_there_is_no_room() {
        let mut planner =
            Planner::new(Capacity { rows: 8, outputs: 4, slots: 64, pages: 2, sequences: 2, poisoned: false });
        let plan = |planner: &mut Planner, homes: usize| {
            let mut batch = Batch::default();
            for home in 0..homes {
                batch.push(&[0], 9, &Node::chain(&[0]), 0);
                batch.recur(home, Vec::new(), 1);
            }
            sections(&planner.plan(&batch).unwrap()).1
        };
        let saves =
            Vec::from_iter((0..8).map(|_| plan(&mut planner, 1)).map(|steps| (steps.len(), steps[steps.len() - 1][3])));
        assert_eq!(saves, [(1, NONE), (2, NONE), (3, NONE), (4, 0)].repeat(2));
        assert!(planner.catch_up(|_| true).is_none());

        assert_eq!(plan(&mut planner, 2), [[0, 0, NONE, NONE], [1, 1, NONE, NONE]]);
        assert_eq!(plan(&mut planner, 2)[2..], [[FROM_KEPT | 1, 6, NONE, NONE], [1, 7, NONE, NONE]]);
        assert_eq!(plan(&mut planner, 2)[4..], [[FROM_KEPT | 7, NONE, NONE, NONE], [1, NONE, NONE, 0]]);
        assert!(planner.catch_up(|home| home == 1).is_none());
        let (words, homes) = planner.catch_up(|home| home == 0).unwrap();
        assert_eq!((homes, sections(&words).1[2]), (1, [FROM_KEPT | 2, NONE, NONE, 0]));
    }
}

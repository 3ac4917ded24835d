//! A model that says what a test tells it to.

use anyhow::{Result, ensure};

use crate::draft::{Costs, Drafting};
use crate::engine::{Engine, Limits, Policy};
use crate::program::{Batch, Capacity, Holding, Outcome, Output, PAGE_SLOTS, Relocation, Row, Runner, address};
use crate::sampling::{Candidate, Sampling, mix};

type Script = dyn Fn(&[u32]) -> u32 + Send;

/// Its paged state is the tokens themselves. A row's history is read back through its pages and detour, as attention
/// would read it, so any slip in paging shows in the reply. Its recurrent state is the tokens too, and must agree.
///
/// A row with a mask, penalties or scoring draws greedily from [`Self::logits`], whatever its sampling settings: it
/// gives the scripted token unless that is forbidden or pushed below another.
pub struct Scripted {
    capacity: Capacity,
    slots: Vec<u32>,
    /// Each home's settled tokens, and the last pass's drafts. A drafter has none.
    recurrent: Option<(Vec<Vec<u32>>, Vec<u32>)>,
    script: Box<Script>,
    vocabulary: usize,
}

impl Scripted {
    /// The script's answer for logits that are not finite.
    pub const NOT_FINITE: u32 = u32::MAX;
    /// The script's answer for a lost device.
    pub const DEVICE_LOST: u32 = u32::MAX - 1;

    /// `script` gives the token after a whole history.
    pub fn new(capacity: Capacity, script: impl Fn(&[u32]) -> u32 + Send + Sync + 'static) -> Self {
        let slots = vec![u32::MAX; capacity.pages * PAGE_SLOTS];
        Self { capacity, slots, recurrent: None, script: Box::new(script), vocabulary: 0 }
    }

    /// Only rows with a mask, penalties or scoring need it.
    pub fn with_vocabulary(self, vocabulary: usize) -> Self {
        Self { vocabulary, ..self }
    }

    /// Zero for the scripted token, and for each other a number from -12 to -4 that depends on the whole history.
    pub fn logits(history: &[u32], scripted: u32, vocabulary: usize) -> Vec<f32> {
        let key = history.iter().fold(0, |key, &token| mix(!key ^ u64::from(token)));
        let other = |token: u32| -4.0 - (mix(key ^ u64::from(token)) >> 48) as f32 / 8192.0;
        (0..vocabulary as u32).map(|token| if token == scripted { 0.0 } else { other(token) }).collect()
    }

    pub fn with_recurrent_state(self) -> Self {
        Self { recurrent: Some((vec![Vec::new(); self.capacity.sequences], Vec::new())), ..self }
    }

    fn history(&self, batch: &Batch, row: &Row) -> Vec<u32> {
        let slots = (0..row.direct()).chain(row.detour.iter().map(|&slot| slot as usize));
        slots.map(|slot| self.slots[address(&batch.sequences[row.sequence].pages, slot)]).collect()
    }

    fn settle(&mut self, batch: &Batch) {
        let Some((mut homes, kept)) = self.recurrent.take() else { return };
        for sequence in &batch.sequences {
            let (home, settled) =
                (&mut homes[sequence.recurrence.home], &batch.rows[sequence.rows.start..sequence.drafts().start]);
            if settled[0].position == 0 {
                home.clear();
            }
            home.extend(sequence.recurrence.replay.iter().map(|&draft| kept[draft]));
            home.extend(settled.iter().map(|row| row.token));
            assert_eq!(*home, self.history(batch, &settled[settled.len() - 1]));
        }
        let drafts = batch.sequences.iter().flat_map(|sequence| &batch.rows[sequence.drafts()]);
        self.recurrent = Some((homes, drafts.map(|row| row.token).collect()));
    }
}

impl Runner for Scripted {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn run(&mut self, batch: &Batch) -> Result<Vec<Outcome>> {
        assert!((1..=self.capacity.rows).contains(&batch.rows.len()));
        assert!(batch.outputs().count() <= self.capacity.outputs);
        for row in &batch.rows {
            assert!((row.slot as usize) < self.capacity.slots);
            self.slots[address(&batch.sequences[row.sequence].pages, row.slot as usize)] = row.token;
        }
        self.settle(batch);
        let outcomes = batch.outputs().map(|(index, output)| {
            let (row, history) = (&batch.rows[index], self.history(batch, &batch.rows[index]));
            let token = (self.script)(&history);
            ensure!(token != Self::DEVICE_LOST, "the device is lost");
            Ok(match output {
                _ if token == Self::NOT_FINITE => Outcome::NotFinite,
                Output::Rank(_) => {
                    Outcome::Ranked(vec![Candidate { token, score: 0.5 }, Candidate { token: token ^ 1, score: 0.0 }])
                }
                _ if row.steering.is_some() => {
                    Outcome::of(&Self::logits(&history, token, self.vocabulary), Output::Draw(Sampling::GREEDY), row)
                }
                _ => Outcome::Token(token),
            })
        });
        outcomes.collect()
    }

    fn relocate(&mut self, relocations: &[Relocation]) -> Result<()> {
        relocations.iter().for_each(|relocation| self.slots[relocation.to] = self.slots[relocation.from]);
        Ok(())
    }

    fn copy_home(&mut self, from: usize, to: usize) -> Result<()> {
        self.recurrent.iter_mut().for_each(|(homes, _)| homes[to] = homes[from].clone());
        Ok(())
    }

    fn export(&mut self, holding: Holding) -> Result<Vec<u8>> {
        let tokens = match holding {
            Holding::Page(page) => &self.slots[page as usize * PAGE_SLOTS..][..PAGE_SLOTS],
            Holding::Home(home) => self.recurrent.as_ref().map_or(&[][..], |(homes, _)| &homes[home]),
        };
        Ok(bytemuck::cast_slice(tokens).to_vec())
    }

    fn import(&mut self, holding: Holding, bytes: &[u8]) -> Result<bool> {
        let tokens: Vec<u32> = bytemuck::pod_collect_to_vec(bytes);
        match holding {
            Holding::Page(page) => self.slots[page as usize * PAGE_SLOTS..][..PAGE_SLOTS].copy_from_slice(&tokens),
            Holding::Home(home) => self.recurrent.iter_mut().for_each(|(homes, _)| homes[home] = tokens.clone()),
        }
        Ok(true)
    }
}

/// A real engine, with context copies, over a [`Scripted`] model.
pub fn scripted_engine(
    context: usize,
    vocabulary: usize,
    script: impl Fn(&[u32]) -> u32 + Send + Sync + 'static,
) -> Engine {
    let capacity = Capacity {
        rows: 64,
        outputs: 64,
        slots: context,
        pages: 8 * context.div_ceil(PAGE_SLOTS),
        sequences: 32,
        poisoned: false,
    };
    let drafting = Drafting::new(Costs::new(vec![(1, 1.0), (64, 1.5)]), None);
    let model = Scripted::new(capacity, script).with_vocabulary(vocabulary);
    Engine::start(Box::new(model), Some(drafting), None, Limits { context, vocabulary }, Policy::default()).unwrap()
}

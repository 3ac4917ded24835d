//! A program loaded on a device, as the engine and the drafters see it.

use std::borrow::Cow;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::{Batch, Output, PageId, Program, Relocation, Row};
use crate::checkpoint::Weights;
use crate::sampling::{self, Candidate, Logprobs, NotFinite};

/// The sizes that a runner is loaded for.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// Rows in a pass.
    pub rows: usize,
    /// Rows in a pass that want an output.
    pub outputs: usize,
    /// Slots in one sequence, draft rows included.
    pub slots: usize,
    /// Pages in all. Their ids count from zero.
    pub pages: usize,
    /// Sequences that hold recurrent state or windows at once. Their homes count from zero.
    pub sequences: usize,
    /// Fills all state with NaN first, so that a check notices any use of a slot that nothing wrote.
    pub poisoned: bool,
}

/// The answer to one row's [`Output`].
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Token(u32),
    /// A draw whose steering asks for scores.
    Scored(u32, Logprobs),
    Ranked(Vec<Candidate>),
    Logits(Vec<f32>),
    /// The row's logits allow no draw. The other rows are unaffected.
    NotFinite,
}

impl Outcome {
    /// What every backend must answer for a row with these logits.
    #[inline(always)]
    pub fn of(logits: &[f32], output: Output, row: &Row) -> Self {
        Self::checked(logits, output, row).unwrap_or(Self::NotFinite)
    }

    #[inline(always)]
    fn checked(logits: &[f32], output: Output, row: &Row) -> Result<Self, NotFinite> {
        let (steered, scoring) = match &row.steering {
            Some(steering) => (steering.apply(logits), steering.scoring.as_deref()),
            None => (Cow::Borrowed(logits), None),
        };
        Ok(match output {
            Output::Draw(settings) => match (sampling::draw(&steered, &settings, row.next_position())?, scoring) {
                (token, Some(scoring)) => Self::Scored(token, sampling::score(logits, scoring, token)?),
                (token, None) => Self::Token(token),
            },
            Output::Rank(settings) => Self::Ranked(sampling::rank(&steered, &settings, row.next_position())?),
            Output::Logits => Self::Logits(logits.to_vec()),
        })
    }
}

/// A piece of state that can leave the device and come back.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Holding {
    Page(PageId),
    /// A sequence's recurrent state and windows, as far as they are settled.
    Home(usize),
}

impl Holding {
    pub fn home(self) -> Option<usize> {
        if let Self::Home(home) = self { Some(home) } else { None }
    }
}

pub trait Runner: Send {
    fn capacity(&self) -> Capacity;

    /// One forward pass. Returns an outcome for each row that wants one, in row order. An error is the device's.
    fn run(&mut self, batch: &Batch) -> Result<Vec<Outcome>>;

    /// Makes the copies one after another, before any later pass. Windows are left to a replay.
    fn relocate(&mut self, relocations: &[Relocation]) -> Result<()>;

    /// Copies one sequence's home over another's, before any later pass.
    fn copy_home(&mut self, _from: usize, _to: usize) -> Result<()> {
        bail!("this model cannot take snapshots")
    }

    /// The bytes are in the backend's own layout, which changes only with its arithmetic.
    fn export(&mut self, _holding: Holding) -> Result<Vec<u8>> {
        bail!("this model's state cannot be saved")
    }

    /// Returns false, and changes nothing, if `bytes` are not of the size that an export has.
    fn import(&mut self, _holding: Holding, _bytes: &[u8]) -> Result<bool> {
        Ok(false)
    }

    /// Loads a compiled drafter that borrows this runner's matrices and shares its shelf. The two never run at once.
    fn attach(&self, _drafter: &Program, _weights: &dyn Weights, _capacity: Capacity) -> Result<Box<dyn Runner>> {
        bail!("no drafter can be attached to this model")
    }

    /// The program's readout for the first `outputs` of the last pass, one after another. It may have none.
    fn readout(&mut self, _outputs: usize) -> Result<Vec<f32>> {
        Ok(Vec::new())
    }
}

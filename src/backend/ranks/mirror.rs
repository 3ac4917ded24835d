//! Rank 0's calls on its runners, made on every rank's. Only rank 0's draws count, so no other answers a pass.

use std::borrow::Cow;
use std::collections::hash_map::{Entry, HashMap};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{Ending, Team};
use crate::program::{Batch, Capacity, Holding, Outcome, Relocation, Runner};

#[derive(Serialize, Deserialize)]
enum Order<'a> {
    Run(Cow<'a, Batch>),
    Relocate(Cow<'a, [Relocation]>),
    CopyHome {
        from: usize,
        to: usize,
    },
    Export(Holding),
    /// The rank's own bytes follow.
    Import(Holding),
}

pub struct Mirror {
    own: Box<dyn Runner>,
    /// Which of each rank's runners it is.
    number: usize,
    team: Team,
}

impl Mirror {
    /// The runners for rank 0, where the others [`follow`] with theirs in the same order.
    pub fn of(own: Box<dyn Runner>, number: usize, team: &Team) -> Box<dyn Runner> {
        if team.rank.is_alone() { own } else { Box::new(Self { own, number, team: team.clone() }) }
    }

    /// A rank that fails midway can never catch up with the others.
    fn everywhere<T>(&mut self, order: Order, own: impl FnOnce(&mut dyn Runner, &Team) -> Result<T>) -> Result<T> {
        let bytes = postcard::to_stdvec(&(self.number, order))?;
        (0..self.team.links.len()).try_for_each(|link| self.team.send(link, &bytes))?;
        own(self.own.as_mut(), &self.team).inspect_err(|error| self.team.fail(error))
    }
}

impl Runner for Mirror {
    fn capacity(&self) -> Capacity {
        self.own.capacity()
    }

    fn run(&mut self, batch: &Batch) -> Result<Vec<Outcome>> {
        self.everywhere(Order::Run(Cow::Borrowed(batch)), |own, _| own.run(batch))
    }

    fn relocate(&mut self, relocations: &[Relocation]) -> Result<()> {
        self.everywhere(Order::Relocate(relocations.into()), |own, _| own.relocate(relocations))
    }

    fn copy_home(&mut self, from: usize, to: usize) -> Result<()> {
        self.everywhere(Order::CopyHome { from, to }, |own, _| own.copy_home(from, to))
    }

    /// Each rank's bytes in turn, padded to the length of rank 0's, which has the most heads.
    fn export(&mut self, holding: Holding) -> Result<Vec<u8>> {
        let parts = self.everywhere(Order::Export(holding), |own, team| team.collect(&own.export(holding)?))?;
        let mut parts = parts.expect("rank 0 gets them");
        let each = parts[0].len();
        parts.iter_mut().for_each(|part| part.resize(each, 0));
        Ok(parts.concat())
    }

    fn import(&mut self, holding: Holding, bytes: &[u8]) -> Result<bool> {
        let (count, each) = (self.team.rank.count, bytes.len() / self.team.rank.count);
        if each * count != bytes.len() || !self.own.import(holding, &bytes[..each])? {
            return Ok(false);
        }
        self.everywhere(Order::Import(holding), |_, team| {
            (1..count).try_for_each(|index| team.send(index - 1, &bytes[index * each..][..each])).map(|()| true)
        })
    }

    fn readout(&mut self, outputs: usize) -> Result<Vec<f32>> {
        self.own.readout(outputs)
    }
}

/// Carries out rank 0's orders until it stops in good order, or any rank fails.
pub fn follow(team: &Team, runners: &mut [Box<dyn Runner>]) -> Result<()> {
    let mut sizes = HashMap::new();
    let error = loop {
        if let Err(error) = team.receive(0).and_then(|order| obey(team, runners, &mut sizes, &order)) {
            break error;
        }
    };
    team.fail(&error);
    if team.ending() == Some(&Ending::Dismissed) { Ok(()) } else { bail!(team.loss()) }
}

/// `sizes` has the length of an export, by its runner and whether it is a home's.
fn obey(
    team: &Team,
    runners: &mut [Box<dyn Runner>],
    sizes: &mut HashMap<(usize, bool), usize>,
    order: &[u8],
) -> Result<()> {
    let (number, order): (usize, Order) = postcard::from_bytes(order).context("an order cannot be read")?;
    let runner = runners.get_mut(number).context("an order is for a drafter that this rank lacks")?;
    match order {
        Order::Run(batch) => runner.run(&batch).map(drop),
        Order::Relocate(relocations) => runner.relocate(&relocations),
        Order::CopyHome { from, to } => runner.copy_home(from, to),
        Order::Export(holding) => team.collect(&runner.export(holding)?).map(drop),
        Order::Import(holding) => {
            let mut bytes = team.receive(0)?;
            bytes.truncate(match sizes.entry((number, holding.home().is_some())) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => *new.insert(runner.export(holding)?.len()),
            });
            ensure!(runner.import(holding, &bytes)?, "saved state is not of this rank's size");
            Ok(())
        }
    }
}

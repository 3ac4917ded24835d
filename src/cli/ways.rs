//! The search for flags under which a model fits in some memory, for `plan` and for a start that fails.

use anyhow::Result;

use super::compiled::Compiled;
use super::drafts::Prepared;
use super::placement::Placement;
use super::sizing::Sizing;
use crate::engine::{Budget, Fit};
use crate::program::PAGE_SLOTS;

/// A pool of experts that is proposed leaves room for this context, unless one was asked for, and for so many homes.
const CONTEXT_BESIDE_POOL: usize = 32_768;
const HOMES_BESIDE_POOL: usize = 4;

/// From the one that was asked for to the smallest.
pub struct Ways<'a> {
    sizing: Sizing<'a>,
    window: usize,
    /// For each width of the weights: with any drafter, and then without.
    widths: Vec<Vec<Way>>,
}

struct Way {
    flags: Vec<String>,
    /// This rank's share.
    target: Compiled,
    /// Its `fixed` bytes leave out the target's weights and tables.
    beside: Budget,
    /// Those under the given flags.
    weights: usize,
    tables: usize,
    /// For a model with experts: the bytes of the smallest pool, and those of the weights with it.
    leanest: Option<(usize, usize)>,
}

/// The flags are those beyond the ones that were given.
pub struct Choice {
    pub flags: Vec<String>,
    pub budget: Budget,
    pub fit: Fit,
}

impl<'a> Ways<'a> {
    pub fn new(sizing: Sizing<'a>, drafter: Option<&Prepared>) -> Result<Self> {
        let widths = [None].into_iter().chain(sizing.narrower_bits().map(Some)).map(|bits| {
            let model = sizing.outline(bits)?;
            let target = sizing.shares(&model, None)?.0;
            let (weights, tables) =
                (target.weight_bytes()?, if sizing.counts_tables { target.table_bytes()? } else { 0 });
            let least = Some(target.program.expert_bytes(target.weights.as_ref())?.start).filter(|&least| least > 0);
            let leanest = least.map(|least| anyhow::Ok((least, weights_with(&target, least as u64)?))).transpose()?;
            let ways = [drafter].into_iter().chain(drafter.map(|_| None)).map(|kept| {
                let dropped = (drafter.is_some() && kept.is_none()).then(|| "--drafter none".to_owned());
                let flags = bits.map(|bits| format!("--quantize {bits}")).into_iter().chain(dropped).collect();
                let whole = sizing.budget(&model, kept)?;
                let beside = Budget { fixed: whole.fixed - weights - tables, ..whole };
                Ok(Way { flags, target: target.clone(), beside, weights, tables, leanest })
            });
            ways.collect()
        });
        Ok(Self { sizing, window: sizing.window()?, widths: widths.collect::<Result<_>>()? })
    }

    /// The first that fits in `free` bytes. Experts stay on disk only where no other way does.
    pub fn within(&self, free: usize) -> Result<Option<Choice>> {
        let given = self.sizing.device.placement;
        let without_tables = |way: &Way| Placement { ple_on_ssd: given.ple_on_ssd || way.tables > 0, ..given };
        let resident = self.widths.iter().flatten().find_map(|way| {
            let whole = self.choice(way, given, way.weights + way.tables, free);
            whole.or_else(|| self.choice(way, without_tables(way), way.weights, free))
        });
        if resident.is_some() {
            return Ok(resident);
        }
        let pooled = self.widths.iter().find_map(|ways| {
            let pools = ways.iter().filter_map(|way| Some((way, self.pool(way, free)?)));
            // A drafter is not worth over half of the pool.
            pools.reduce(|with, without| if 2 * with.1 < without.1 { without } else { with })
        });
        let Some((way, pool)) = pooled else { return Ok(None) };
        let placement = Placement { ssd_experts: Some(pool), ..without_tables(way) };
        Ok(self.choice(way, placement, weights_with(&way.target, pool)?, free))
    }

    /// The largest that leaves room for some requests, or else the smallest, if that fits at all.
    fn pool(&self, way: &Way, free: usize) -> Option<u64> {
        let (least, weights) = way.leanest?;
        let Choice { budget, .. } = self.choice(way, Placement::default(), weights, free)?;
        let pages = self.sizing.context.unwrap_or(self.window.min(CONTEXT_BESIDE_POOL)).div_ceil(PAGE_SLOTS);
        let room = least + free.saturating_sub(budget.bytes(pages, HOMES_BESIDE_POOL));
        Some(Placement::round_down(room).max(Placement::round_up(least)))
    }

    /// If it fits. Under the `placement`, the target's weights and tables take `bytes`.
    fn choice(&self, way: &Way, placement: Placement, bytes: usize, free: usize) -> Option<Choice> {
        let budget = Budget { free, fixed: way.beside.fixed + bytes, ..way.beside };
        let flags = [way.flags.clone(), placement.flags_beyond(self.sizing.device.placement)].concat();
        Some(Choice { flags, budget, fit: budget.fit(self.sizing.context, self.window).ok()? })
    }
}

fn weights_with(target: &Compiled, pool: u64) -> Result<usize> {
    Placement { ssd_experts: Some(pool), ple_on_ssd: false }.apply(target)?.weight_bytes()
}

//! Fits the context, and the pages behind it, into the memory that weights and scratch leave.

use crate::program::PAGE_SLOTS;

/// Pages for more full contexts than this would be taken from other programs and rarely used.
const MOST_CONTEXTS: usize = 16;
/// The same, for recurrent states.
const MOST_SEQUENCES: usize = 64;
const USUAL_SEQUENCES: usize = 8;
/// Kept prefixes take one of this many parts of a budget that other programs want too.
pub const CACHE_PARTS: usize = 6;
/// A model is refused rather than served with less context than this, unless less was asked for.
const SMALLEST_CONTEXT: usize = 512;

/// In bytes, for the target and its drafter together.
#[derive(Clone, Copy, Debug, Default)]
pub struct Budget {
    pub free: usize,
    /// Weights and scratch.
    pub fixed: usize,
    pub page: usize,
    /// One sequence's recurrent state and windows, which may be nothing.
    pub sequence: usize,
    /// Set where state takes the host's memory even while unused. Beyond one request's, it then gets this much, or
    /// another request's, or a [`CACHE_PARTS`]-th of `free`, whichever is most.
    pub spare: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fit {
    pub context: usize,
    pub pages: usize,
    pub sequences: usize,
}

/// A context that does not fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortfall {
    pub context: usize,
    /// The bytes that it would take in all.
    pub needed: usize,
    /// The largest context that does fit, which may be zero.
    pub largest: usize,
}

impl Budget {
    /// What the model takes with so much state.
    pub fn bytes(&self, pages: usize, sequences: usize) -> usize {
        self.fixed + pages * self.page + sequences * self.sequence
    }

    /// The context `asked` for, or else as much of the model's `window` as fits.
    pub fn fit(&self, asked: Option<usize>, window: usize) -> Result<Fit, Shortfall> {
        let fixed = self.fixed + self.sequence;
        let room = self.free.saturating_sub(fixed);
        let slots = |bytes: usize| bytes / self.page * PAGE_SLOTS;
        // A few more recurrent states come before the last of a window, or requests would run one at a time.
        let company = (room / 4).checked_div(self.sequence).map_or(0, |more| more.min(USUAL_SEQUENCES - 1));
        let context = asked.unwrap_or(slots(room - company * self.sequence).max(SMALLEST_CONTEXT).min(window));
        let context_pages = context.div_ceil(PAGE_SLOTS);
        let Some(spare) = room.checked_sub(context_pages * self.page) else {
            return Err(Shortfall { context, needed: fixed + context_pages * self.page, largest: slots(room) });
        };
        let usual = (context_pages * self.page + company * self.sequence).max(self.free / CACHE_PARTS);
        let spare = self.spare.map_or(spare, |wanted| spare.min(wanted.max(usual)));
        // Further states may take half of what is left.
        let more = spare.checked_div(self.sequence).map(|fit| (fit / 2).max(company.min(fit)).min(MOST_SEQUENCES - 1));
        let pages = context_pages + (spare - more.unwrap_or(0) * self.sequence) / self.page;
        let sequences = more.map_or(usize::MAX, |more| 1 + more);
        Ok(Fit { context, pages: pages.min(MOST_CONTEXTS * context_pages), sequences })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: Budget = Budget { free: 1000, fixed: 600, page: 10, sequence: 0, spare: None };

    #[test]
    fn the_window_is_reduced_to_fit() {
        assert_eq!(BUDGET.fit(None, 8192), Ok(Fit { context: 2560, pages: 40, sequences: usize::MAX }));
        assert_eq!(BUDGET.fit(None, 100), Ok(Fit { context: 100, pages: 32, sequences: usize::MAX }));
    }

    #[test]
    fn a_context_that_was_asked_for_is_never_reduced() {
        assert_eq!(BUDGET.fit(Some(2560), 8192), Ok(Fit { context: 2560, pages: 40, sequences: usize::MAX }));
        assert_eq!(BUDGET.fit(Some(2561), 8192), Err(Shortfall { context: 2561, needed: 1010, largest: 2560 }));
    }

    #[test]
    fn recurrent_states_share_what_one_request_leaves() {
        let hybrid = Budget { sequence: 50, ..BUDGET };
        assert_eq!(hybrid.fit(Some(640), 8192), Ok(Fit { context: 640, pages: 25, sequences: 3 }));
        assert_eq!(hybrid.fit(None, 8192), Ok(Fit { context: 1920, pages: 30, sequences: 2 }));
        assert_eq!(hybrid.fit(Some(2240), 8192), Ok(Fit { context: 2240, pages: 35, sequences: 1 }));
    }

    #[test]
    fn memory_that_is_taken_while_unused_is_not_all_taken() {
        let pages = |spare, context| Budget { free: 6000, spare, ..BUDGET }.fit(Some(context), 1 << 20).unwrap().pages;
        assert_eq!([None, Some(0), Some(3000), Some(9000)].map(|spare| pages(spare, 50 * 64)), [540, 150, 350, 540]);
        assert_eq!([200, 500].map(|context| pages(Some(0), context * 64)), [400, 540]);
    }

    #[test]
    fn weights_that_leave_no_useful_context_are_refused() {
        assert_eq!(
            Budget { free: 500, ..BUDGET }.fit(None, 8192),
            Err(Shortfall { context: 512, needed: 680, largest: 0 })
        );
    }
}

//! Sets of columns.

use std::ops::Range;

/// In order, with a gap between any two and none empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Runs(Vec<Range<usize>>);

impl FromIterator<Range<usize>> for Runs {
    fn from_iter<I: IntoIterator<Item = Range<usize>>>(ranges: I) -> Self {
        let (mut sorted, mut runs) = (Vec::from_iter(ranges), Vec::<Range<usize>>::new());
        sorted.sort_by_key(|range| range.start);
        for range in sorted.into_iter().filter(|range| !range.is_empty()) {
            match runs.last_mut() {
                Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
                _ => runs.push(range),
            }
        }
        Self(runs)
    }
}

impl From<Range<usize>> for Runs {
    fn from(range: Range<usize>) -> Self {
        std::iter::once(range).collect()
    }
}

impl Runs {
    pub fn iter(&self) -> impl Iterator<Item = Range<usize>> {
        self.0.iter().cloned()
    }

    pub fn count(&self) -> usize {
        self.iter().map(|run| run.len()).sum()
    }

    /// From the first to the last.
    pub fn span(&self) -> Range<usize> {
        self.0.first().zip(self.0.last()).map_or(0..0, |(first, last)| first.start..last.end)
    }

    pub fn map(&self, column: impl Fn(usize) -> usize) -> Self {
        self.iter().map(|run| column(run.start)..column(run.end)).collect()
    }

    /// With each `unit` that they touch, as far as `width`.
    pub fn widened(&self, unit: usize, width: usize) -> Self {
        self.iter().map(|run| run.start / unit * unit..run.end.next_multiple_of(unit).min(width)).collect()
    }

    /// Where a column lies, once those that are not among these are gone.
    pub fn place_of(&self, column: usize) -> usize {
        self.iter().map(|run| column.clamp(run.start, run.end) - run.start).sum()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn runs_are_their_set_of_columns(
            ranges in prop::collection::vec((0..60usize, 0..12usize), 0..8),
            unit in 1..9usize,
        ) {
            let ranges = ranges.into_iter().map(|(start, len)| start..start + len);
            let (runs, set) = (Runs::from_iter(ranges.clone()), BTreeSet::from_iter(ranges.flatten()));
            prop_assert!(runs.iter().flatten().eq(set.iter().copied()) && runs.count() == set.len());
            prop_assert!(runs.0.windows(2).all(|pair| pair[0].end < pair[1].start));
            prop_assert!((0..75).all(|column| runs.place_of(column) == set.range(..column).count()));
            let touched = (0..71).filter(|column| set.iter().any(|own| own / unit == column / unit));
            prop_assert!(runs.widened(unit, 71).iter().flatten().eq(touched));
        }
    }
}

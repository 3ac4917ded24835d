//! The pages of layers that see only a sliding window. They belong to a sequence's *home*, as recurrent state does, and
//! so the engine treats them alike: it resumes them from snapshots, and names accepted drafts in a replay.
//!
//! They come from a pool of their own, which is large enough for every home's window and one pass. A home gives a page
//! back as soon as no later row can see it, and a copy of a home shares its whole pages.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::{Batch, Capacity, PAGE_SLOTS, PageId, PagePool, Program, Relocation, Sequence, Store, copy_slots};

/// An export starts with the count of its settled positions.
const HEADER_BYTES: usize = size_of::<u64>();

pub struct Windows {
    /// How many positions a row sees, its own included.
    window: usize,
    page_bytes: usize,
    pool: PagePool,
    homes: Vec<Home>,
    /// The homes of the last pass, which may still hold the pages of its drafts and of a long chunk.
    latest: Vec<usize>,
}

#[derive(Clone, Default)]
struct Home {
    /// How many pages have been given back.
    released: usize,
    pages: Vec<PageId>,
    settled: usize,
    /// The numbers of the drafts in the slots after those, until the accepted ones have been moved into place.
    drafts: Range<usize>,
    /// How many have been.
    accepted: usize,
}

/// A batch as its windowed layers see it.
pub struct Placed {
    /// Its sequences list those layers' pages. Where one has been given back stands another, which no row sees.
    pub batch: Batch,
    /// To be made in those layers first.
    pub moves: Vec<Relocation>,
}

impl Program {
    /// The widest window of any layer that keeps no more than one.
    pub fn window(&self) -> Option<usize> {
        self.states.iter().map(|state| state.window).chain(self.notes.iter().map(|notes| notes.window)).max()?
    }

    /// The pages of those layers that a runner needs: each home's, with one for its drafts, and a pass's.
    pub fn window_pages(&self, sequences: usize, rows: usize) -> usize {
        self.window().map_or(0, |window| sequences * (straddled(window) + 1) + rows.div_ceil(PAGE_SLOTS))
    }
}

/// The most pages in which so many neighbouring slots can lie.
fn straddled(slots: usize) -> usize {
    slots.div_ceil(PAGE_SLOTS) + 1
}

impl Windows {
    /// None for a program without such layers.
    pub fn of(program: &Program, capacity: Capacity) -> Option<Self> {
        Some(Self {
            window: program.window()?,
            page_bytes: program.page_bytes_in(Store::Windows),
            pool: PagePool::new(program.window_pages(capacity.sequences, capacity.rows)),
            homes: vec![Home::default(); capacity.sequences],
            latest: Vec::new(),
        })
    }

    /// Before each pass of the program whose windows these are, or of a drafter that borrows them.
    pub fn enter(&mut self, program: &Program, batch: &Batch) -> Result<Placed> {
        if program.borrows_states { self.lend(batch) } else { self.place(batch) }
    }

    /// Gives each sequence the pages for its rows, and takes back those that have left a window.
    fn place(&mut self, batch: &Batch) -> Result<Placed> {
        let moves = self.replay(batch)?;
        let starts = batch.sequences.iter().map(|sequence| (sequence.recurrence.home, batch.first_slot(sequence)));
        let starts: Vec<(usize, usize)> = starts.collect();
        for &(home, start) in &starts {
            ensure!(start == 0 || self.can_go_on(&self.homes[home], start), "a window is not at position {start}");
        }
        for home in std::mem::take(&mut self.latest) {
            if starts.iter().all(|&(running, _)| running != home) {
                self.keep_window(home, self.homes[home].settled);
            }
        }
        for &(home, start) in &starts {
            self.keep_window(home, start);
            self.latest.push(home);
        }

        for (sequence, (home, start)) in batch.sequences.iter().zip(starts) {
            let (home, first_draft) = (&mut self.homes[home], sequence.recurrence.first_draft);
            let slots = start + sequence.rows.len() - home.released * PAGE_SLOTS;
            ensure!(self.pool.fit(&mut home.pages, slots), "a pass has more rows than its windows have room for");
            home.settled = start + sequence.recurrence.settled;
            home.drafts = first_draft..first_draft + sequence.drafts().len();
        }
        Ok(Placed { batch: self.listed(batch), moves })
    }

    /// For a drafter's rows, which read the windows between two passes and store nothing.
    fn lend(&mut self, batch: &Batch) -> Result<Placed> {
        Ok(Placed { moves: self.replay(batch)?, batch: self.listed(batch) })
    }

    /// Returns the copy of the last page, unless that is whole.
    pub fn copy_home(&mut self, from: usize, to: usize) -> Vec<Relocation> {
        let (settled, source) = (self.homes[from].settled, self.settled_pages(from).to_vec());
        let whole = &source[..source.len() - usize::from(!settled.is_multiple_of(PAGE_SLOTS))];
        whole.iter().for_each(|&page| _ = self.pool.share(page));
        self.start_at(to, settled, whole.to_vec());
        let last = source.last().zip(self.homes[to].pages.last());
        last.into_iter().flat_map(|(&from, &to)| copy_slots(from, to, settled % PAGE_SLOTS)).collect()
    }

    /// The bytes of every export, wherever its window lies.
    pub fn export_bytes(&self) -> usize {
        HEADER_BYTES + straddled(self.window) * self.page_bytes
    }

    /// Appends a home's settled window to `out`. `read` fills a page's bytes.
    pub fn export(
        &self,
        home: usize,
        out: &mut Vec<u8>,
        mut read: impl FnMut(PageId, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let start = out.len();
        out.extend((self.homes[home].settled as u64).to_le_bytes());
        out.resize(start + self.export_bytes(), 0);
        let places = out[start + HEADER_BYTES..].chunks_mut(self.page_bytes);
        self.settled_pages(home).iter().zip(places).try_for_each(|(&page, bytes)| read(page, bytes))
    }

    /// `bytes` are an export's.
    pub fn import(
        &mut self,
        home: usize,
        bytes: &[u8],
        mut write: impl FnMut(PageId, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (header, pages) = bytes.split_first_chunk().expect("the caller has checked their length");
        self.start_at(home, u64::from_le_bytes(*header) as u32 as usize, Vec::new());
        let pages = self.homes[home].pages.iter().zip(pages.chunks(self.page_bytes));
        pages.into_iter().try_for_each(|(&page, bytes)| write(page, bytes))
    }

    /// Moves each sequence's accepted drafts into place, unless that has been done.
    fn replay(&mut self, batch: &Batch) -> Result<Vec<Relocation>> {
        let mut moves = Vec::new();
        for Sequence { recurrence, .. } in &batch.sequences {
            ensure!(recurrence.home < self.homes.len(), "a sequence names a home past the last");
            let home = &mut self.homes[recurrence.home];
            let drafts = std::mem::take(&mut home.drafts);
            for draft in recurrence.replay.iter().take_while(|draft| drafts.contains(draft)) {
                let [from, to] =
                    [draft - drafts.start, home.accepted].map(|offset| home.address(home.settled + offset));
                moves.extend((from != to).then_some(Relocation { from, to }));
                home.accepted += 1;
            }
        }
        Ok(moves)
    }

    fn can_go_on(&self, home: &Home, start: usize) -> bool {
        let is_reached = start <= home.settled + home.accepted;
        let has_window = home.released * PAGE_SLOTS <= (start + 1).saturating_sub(self.window);
        let page = (start / PAGE_SLOTS).checked_sub(home.released).and_then(|index| home.pages.get(index));
        let may_write = start.is_multiple_of(PAGE_SLOTS) || page.is_none_or(|&page| self.pool.holders(page) == 1);
        is_reached && has_window && may_write
    }

    /// How many pages lie wholly before the `window` positions that end at `end`.
    fn pages_before(&self, end: usize) -> usize {
        end.saturating_sub(self.window) / PAGE_SLOTS
    }

    fn settled_pages(&self, home: usize) -> &[PageId] {
        let Home { released, pages, settled, .. } = &self.homes[home];
        &pages[self.pages_before(*settled).saturating_sub(*released)..settled.div_ceil(PAGE_SLOTS) - released]
    }

    /// Gives back every page that holds none of the window before `end`.
    fn keep_window(&mut self, home: usize, end: usize) {
        let (before, home) = (self.pages_before(end), &mut self.homes[home]);
        self.pool.shrink(&mut home.pages, end.saturating_sub(home.released * PAGE_SLOTS));
        self.pool.drop_first(&mut home.pages, before.saturating_sub(home.released));
        home.released = if end == 0 { 0 } else { home.released.max(before) };
        (home.drafts, home.accepted) = (0..0, 0);
    }

    /// Replaces a home's window with one that starts with `pages`, which it already holds, and ends in new ones.
    fn start_at(&mut self, home: usize, settled: usize, mut pages: Vec<PageId>) {
        self.keep_window(home, 0);
        let released = self.pages_before(settled);
        assert!(self.pool.fit(&mut pages, settled - released * PAGE_SLOTS), "the pool has a window for every home");
        self.homes[home] = Home { released, pages, settled, ..Home::default() };
    }

    fn listed(&self, batch: &Batch) -> Batch {
        let mut batch = batch.clone();
        for sequence in &mut batch.sequences {
            let Home { released, pages, .. } = &self.homes[sequence.recurrence.home];
            let held = |index: usize| pages.get(index.saturating_sub(*released)).copied().unwrap_or(0);
            sequence.pages = (0..sequence.pages.len()).map(held).collect();
        }
        batch
    }
}

impl Home {
    fn address(&self, slot: usize) -> usize {
        super::address(&self.pages, slot - self.released * PAGE_SLOTS)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::program::{KvState, KvType, Node, address};
    use crate::testing::seeded;

    const CAPACITY: Capacity = Capacity { rows: 200, outputs: 0, slots: 0, pages: 0, sequences: 3, poisoned: false };

    /// Windows over a device whose slots each hold one number, beside the text that each home should have.
    struct Rig {
        windows: Windows,
        slots: Vec<u32>,
        texts: [Vec<u32>; 3],
        /// The drafts that each has accepted, by their numbers, with what they hold.
        accepted: [Vec<(usize, u32)>; 3],
        next: u32,
    }

    impl Rig {
        fn new(window: usize) -> Self {
            let state = KvState { heads: 1, head_dim: 1, stored: KvType::Bf16, window: Some(window) };
            let program = Program { states: vec![state], ..Program::default() };
            let slots = vec![0; program.window_pages(CAPACITY.sequences, CAPACITY.rows) * PAGE_SLOTS];
            let windows = Windows::of(&program, CAPACITY).unwrap();
            Self { windows, slots, texts: Default::default(), accepted: Default::default(), next: 0 }
        }

        fn make(&mut self, moves: &[Relocation]) {
            moves.iter().for_each(|copy| self.slots[copy.to] = self.slots[copy.from]);
        }

        /// Each home with a chunk takes it, and drafts of which every other one is accepted. The rest drop theirs.
        fn pass(&mut self, work: [(usize, usize); 3], lend_first: bool) {
            let mut batch = Batch::default();
            for (home, (chunk, drafts)) in work.into_iter().enumerate() {
                let (replay, values): (Vec<usize>, Vec<u32>) = self.accepted[home].drain(..).unzip();
                if chunk > 0 {
                    self.texts[home].extend(values);
                    let tokens = Vec::from_iter((0..chunk + drafts).map(|_| (self.next += 1, self.next).1));
                    batch.push(&[0; 200], self.texts[home].len(), &Node::chain(&tokens), 0);
                    let first = batch.recur(home, replay, chunk);
                    self.texts[home].extend(&tokens[..chunk]);
                    self.accepted[home] = (first..).zip(tokens[chunk..].iter().copied()).skip(1).step_by(2).collect();
                }
            }
            if lend_first {
                let lent = self.windows.lend(&batch).unwrap();
                self.make(&lent.moves);
            }
            let Placed { batch, moves } = self.windows.place(&batch).unwrap();
            self.make(&moves);
            for row in &batch.rows {
                self.slots[address(&batch.sequences[row.sequence].pages, row.slot as usize)] = row.token;
            }
            for sequence in &batch.sequences {
                let text = &self.texts[sequence.recurrence.home];
                let first = (batch.first_slot(sequence) + 1).saturating_sub(self.windows.window);
                let held = (first..text.len()).map(|slot| self.slots[address(&sequence.pages, slot)]);
                assert_eq!(Vec::from_iter(held), text[first..]);
            }
        }

        fn copy(&mut self, from: usize, to: usize, through_bytes: bool) {
            if through_bytes {
                let (mut bytes, pages) = (Vec::new(), self.slots.as_chunks_mut::<PAGE_SLOTS>().0);
                let read = |page: PageId, out: &mut [u8]| {
                    out.copy_from_slice(bytemuck::cast_slice(&pages[page as usize]));
                    Ok(())
                };
                self.windows.export(from, &mut bytes, read).unwrap();
                assert_eq!(bytes.len(), self.windows.export_bytes());
                let write = |page: PageId, bytes: &[u8]| {
                    bytemuck::cast_slice_mut(&mut pages[page as usize]).copy_from_slice(bytes);
                    Ok(())
                };
                self.windows.import(to, &bytes, write).unwrap();
            } else {
                let moves = self.windows.copy_home(from, to);
                self.make(&moves);
            }
            (self.texts[to], self.accepted[to]) = (self.texts[from].clone(), Vec::new());
        }
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn every_row_finds_its_window_in_a_pool_that_never_runs_out(
            window in prop_oneof![1usize..200, Just(64), Just(128)],
            steps in prop::collection::vec((0..8usize, prop::array::uniform3((0..70usize, 0..20usize))), 1..40),
        ) {
            let mut rig = Rig::new(window);
            for (choice, work) in steps {
                let (home, other) = (work[0].0 % 3, (work[0].0 + 1 + work[0].1 % 2) % 3);
                match choice {
                    0 | 1 => rig.copy(home, other, choice == 1),
                    2 => (rig.texts[home], rig.accepted[home]) = Default::default(),
                    3 => rig.pass(std::array::from_fn(|at| (if at == home { CAPACITY.rows } else { 0 }, 0)), false),
                    _ => rig.pass(work.map(|(chunk, drafts)| (chunk.saturating_sub(23), drafts)), choice == 4),
                }
            }
        }
    }

    #[test]
    fn a_sequence_cannot_go_back_past_its_window_or_skip_ahead() {
        let mut rig = Rig::new(64);
        [200, 1].into_iter().for_each(|chunk| rig.pass([(chunk, 0), (0, 0), (0, 0)], false));
        assert_eq!(rig.windows.homes[0].pages.len(), 2);
        for (start, allowed) in [(190, false), (202, false), (200, true)] {
            let mut batch = Batch::default();
            batch.push(&[0; 4], start, &Node::chain(&[0]), 0);
            assert_eq!(rig.windows.place(&batch).is_ok(), allowed, "{start}");
        }
    }

    #[test]
    fn drafts_that_sat_out_a_pass_cannot_be_replayed() {
        let mut rig = Rig::new(64);
        [[(10, 4), (0, 0), (0, 0)], [(0, 0), (1, 0), (0, 0)]].into_iter().for_each(|work| rig.pass(work, false));
        let mut batch = Batch::default();
        batch.push(&[0], 12, &Node::chain(&[0]), 0);
        batch.recur(0, vec![1, 3], 1);
        assert!(rig.windows.place(&batch).is_err());
    }
}

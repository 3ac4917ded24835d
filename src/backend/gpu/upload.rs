//! A batch as the one block of words that a pass uploads. kernels/portable/layout.h describes it.

use std::borrow::Cow;
use std::cmp::Reverse;

use anyhow::{Result, ensure};
use bytemuck::{bytes_of, cast_slice};

use super::args::{NO_ROW, Pass, Request, Row, Span};
use super::kinds::{Keying, Kind};
use super::spans::Plan;
use crate::program::{self, Batch, Capacity, MAX_DETOUR, Output, PAGE_SLOTS, Picture, address};
use crate::sampling::{RANKED, Sampling};

/// Sequences that share pages may list more than there are, up to this many.
const LISTED_PAGES: usize = 1 << 21;

/// A kernel may read the upload before lists are written, so no cache line holds some of both.
const LINE_WORDS: usize = 32;

/// As in kernels/portable/layout.h.
const PICTURE_WORDS: usize = 5;

const fn words<T>(count: usize) -> usize {
    count * size_of::<T>() / 4
}

#[derive(Clone, Copy)]
pub struct Encoder {
    pub capacity: Capacity,
    pub kind: Kind,
    /// The rows of the embedding table.
    pub tokens: usize,
}

impl Encoder {
    pub fn max_words(&self) -> usize {
        let Capacity { rows, outputs, slots, pages, .. } = self.capacity;
        let pictures = outputs * Picture::MOST * PICTURE_WORDS;
        let tables = pictures + rows * MAX_DETOUR + (rows * slots.div_ceil(PAGE_SLOTS)).min(pages.max(LISTED_PAGES));
        let spans = self.kind.geometry.max_spans(self.capacity);
        let words = words::<Pass>(1) + words::<Row>(rows) + words::<Request>(outputs) + tables + words::<Span>(spans);
        words.next_multiple_of(LINE_WORDS)
    }

    /// With the room for the rows' lists, which follows.
    pub fn device_words(&self) -> usize {
        self.max_words() + self.capacity.rows * self.longest_list()
    }

    fn longest_list(&self) -> usize {
        if let Keying::Listed(listing) = self.kind.keying { listing.longest(self.capacity.slots) } else { 0 }
    }

    /// Writes the batch to the start of `out`, and returns how many words it takes, and how many spans.
    pub fn encode(&self, batch: &Batch, out: &mut [u32]) -> Result<(usize, usize)> {
        self.validate(batch)?;
        let requests: Vec<Request> =
            batch.outputs().map(|(row, output)| request(row, batch.rows[row].next_position(), output)).collect();
        let requests_at = words::<Pass>(1) + words::<Row>(batch.rows.len());
        let tables_at = requests_at + words::<Request>(requests.len());

        let pages_of = |row: &program::Row| &batch.sequences[row.sequence].pages;
        let listed =
            Vec::from_iter(batch.sequences.iter().map(|sequence| self.has_lists(&batch.rows[sequence.rows.clone()])));
        let (mut tables, mut detours, mut pages) = (Vec::new(), Vec::with_capacity(batch.rows.len()), Vec::new());
        for (index, row) in batch.rows.iter().enumerate() {
            let list = self.max_words() + index * self.longest_list() - tables_at;
            detours.push(if listed[row.sequence] { list } else { tables.len() } as u32);
            tables.extend(row.detour.iter().map(|&slot| address(pages_of(row), slot as usize) as u32));
        }
        let seen = self.as_attention_sees(batch, &listed);
        let mut plan = Plan::new(self.kind.geometry, self.capacity, &seen, &detours);
        for (sequence, &is_listed) in batch.sequences.iter().zip(&listed) {
            pages.push(tables.len() as u32);
            if is_listed {
                plan.add_lists(sequence.rows.clone());
                continue;
            }
            if self.kind.keying != Keying::Nothing {
                plan.add_sequence(sequence.rows.clone(), tables.len() as u32);
            }
            tables.extend(&sequence.pages);
        }
        let mut pictures = Vec::new();
        for sequence in &batch.sequences {
            pictures.push(tables.len() as u32);
            let mut lag = 0;
            for picture in &sequence.pictures {
                lag += picture.lag();
                let words: [_; PICTURE_WORDS] =
                    [picture.start, picture.positions().end, picture.columns, picture.side, lag];
                tables.extend(words.map(|word| word as u32));
            }
        }
        // Spans are taken in turn, so the longest go first.
        plan.spans.sort_by_key(|span| Reverse(span.end - span.start));

        let rows = seen.iter().zip(&plan.partials).zip(&detours).scan(0, |next, ((row, &partials), &detour)| {
            let program::Row { token, position, origin, horizon, feed, parent, sequence, .. } = *row;
            Some(Row {
                token,
                position,
                origin,
                horizon,
                previous: parent.map_or(NO_ROW, |parent| parent as u32),
                feed,
                address: address(pages_of(row), row.slot as usize) as u32,
                first_partial: std::mem::replace(next, *next + partials),
                partials,
                pages: pages[sequence],
                detour,
                direct: if listed[sequence] { 0 } else { row.direct() as u32 },
                given: row.given.unwrap_or(NO_ROW),
                pictures: pictures[sequence],
                picture_count: batch.sequences[sequence].pictures.len() as u32,
            })
        });
        let rows: Vec<Row> = rows.collect();

        let spans_at = tables_at + tables.len();
        let end = spans_at + words::<Span>(plan.spans.len());
        ensure!(end <= out.len(), "the sequences of one pass list too many pages");
        let pass = Pass {
            rows: rows.len() as u32,
            outputs: requests.len() as u32,
            spans: plan.spans.len() as u32,
            requests_at: requests_at as u32,
            spans_at: spans_at as u32,
            tables_at: tables_at as u32,
            shelf_at: batch.shelf_at as u32,
        };
        let sections = [
            cast_slice(bytes_of(&pass)),
            cast_slice(&rows),
            cast_slice(&requests),
            &tables[..],
            cast_slice(&plan.spans),
        ];
        out[..end].copy_from_slice(&sections.concat());
        Ok((end, plan.spans.len()))
    }

    /// For a sequence's rows. A list of all positions would give the bits that they get in place, only more slowly.
    fn has_lists(&self, rows: &[program::Row]) -> bool {
        let Keying::Listed(listing) = self.kind.keying else { return false };
        listing.of_pools || rows.iter().any(|row| listing.must_choose(row.position as usize))
    }

    /// A row with a list stands at the last place of it, and a row of a block at the block's last position.
    fn as_attention_sees<'a>(&self, batch: &'a Batch, listed: &[bool]) -> Cow<'a, [program::Row]> {
        if self.kind.is_truthful() {
            return Cow::Borrowed(&batch.rows);
        }
        let rows = batch.rows.iter().cloned().map(|row| match self.kind.keying {
            Keying::Block => program::Row { position: row.horizon - 1, ..row },
            Keying::Listed(listing) if listed[row.sequence] => {
                let horizon = listing.len(row.position as usize) as u32;
                program::Row { position: horizon.saturating_sub(1), horizon, detour: Vec::new(), ..row }
            }
            _ => row,
        });
        rows.collect()
    }

    /// The kernels trust every index, and one stray access ends every request on the GPU.
    fn validate(&self, batch: &Batch) -> Result<()> {
        let Capacity { rows, outputs, slots, pages, .. } = self.capacity;
        ensure!(batch.rows.len() <= rows, "a pass has {} rows, over {rows}", batch.rows.len());
        ensure!(batch.outputs().count() <= outputs, "a pass has more than {outputs} outputs");
        for row in &batch.rows {
            ensure!((row.token as usize) < self.tokens, "token {} is outside the vocabulary", row.token);
            ensure!(((row.origin + row.slot) as usize) < slots, "a sequence has more than {slots} slots");
        }
        // Only the taps of outputs start past the first entry.
        let fed = batch.rows.iter().map(|row| row.feed as usize + 1);
        let entries = fed.fold(batch.shelf_at + batch.outputs().count(), usize::max);
        ensure!(entries <= self.capacity.shelf_entries(), "a pass reaches past the end of the shelf");
        let mut listed = batch.sequences.iter().flat_map(|sequence| &sequence.pages);
        ensure!(listed.all(|&page| (page as usize) < pages), "a sequence names a page past the last");
        Ok(())
    }
}

fn request(row: usize, position: u32, output: Output) -> Request {
    let (count, sampling) = match output {
        Output::Draw(sampling) => (1, sampling),
        Output::Rank(sampling) => (RANKED as u32, sampling),
        Output::Logits => (0, Sampling::GREEDY),
    };
    let greedy = Request { row: row as u32, count, ..Request::default() };
    if sampling.is_greedy() {
        return greedy;
    }
    Request {
        top_k: sampling.top_k,
        nucleus: sampling.nucleus().unwrap_or(0) as u32,
        divisor: sampling.divisor(),
        floor: sampling.floor(),
        position,
        seed_low: sampling.seed as u32,
        seed_high: (sampling.seed >> 32) as u32,
        ..greedy
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::gpu::{Breadth, Geometry};
    use crate::program::{Listing, Node, Store};

    const ENCODER: Encoder = Encoder {
        capacity: Capacity { rows: 4, outputs: 1, slots: 100, pages: 8, sequences: 1, poisoned: false },
        kind: Kind {
            store: Store::Pages,
            keying: Keying::Own,
            geometry: Geometry {
                kv_heads: 2,
                group: 2,
                head_dim: 64,
                window: None,
                breadth: Breadth { queries: 64, tasks: 200 },
            },
        },
        tokens: 10,
    };

    fn encode(pages: &[u32], committed: usize, nodes: &[Node]) -> Result<Vec<u32>> {
        let (mut batch, mut out) = (Batch::default(), vec![0; ENCODER.max_words()]);
        batch.push(pages, committed, nodes, 0);
        let (len, _) = ENCODER.encode(&batch, &mut out)?;
        Ok(out[..len].to_vec())
    }

    #[test]
    fn a_tree_is_encoded_with_addresses_in_its_pages() {
        let mut nodes = [None, Some(0), Some(0)].map(|parent| Node { token: 7, parent, output: None });
        nodes[2].output = Some(Output::Rank(Sampling { temperature: 0.5, seed: 3 << 32 | 9, ..Sampling::GREEDY }));
        let out = encode(&[5, 2], 63, &nodes).unwrap();
        let pass: &Pass = &cast_slice(&out[..words::<Pass>(1)])[0];
        let rows: &[Row] = cast_slice(&out[words::<Pass>(1)..pass.requests_at as usize]);
        let placed: Vec<_> = rows.iter().map(|row| (row.position, row.address, row.first_partial)).collect();
        assert_eq!(placed, [(63, 5 * 64 + 63, 0), (64, 2 * 64, 1), (64, 2 * 64 + 1, 2)]);
        let [request]: [Request; 1] =
            cast_slice(&out[pass.requests_at as usize..pass.tables_at as usize]).try_into().unwrap();
        assert_eq!(
            (request.row, request.count, request.position, request.seed_low, request.seed_high),
            (2, 4, 65, 9, 3)
        );
        assert_eq!(out[pass.tables_at as usize..pass.spans_at as usize], [2 * 64 + 1, 5, 2]);
    }

    #[test]
    fn only_a_sequence_that_must_choose_has_lists_and_they_lie_past_any_upload() {
        let keying = Keying::Listed(Listing { group: 4, most: 5, of_pools: false });
        let (encoder, mut batch) = (Encoder { kind: Kind { keying, ..ENCODER.kind }, ..ENCODER }, Batch::default());
        [21, 22].into_iter().for_each(|committed| batch.push(&[0], committed, &Node::chain(&[0, 0]), 0));
        let mut out = vec![0; encoder.max_words()];
        encoder.encode(&batch, &mut out).unwrap();
        let pass: &Pass = &cast_slice(&out[..words::<Pass>(1)])[0];
        let rows: &[Row] = cast_slice(&out[words::<Pass>(1)..pass.requests_at as usize]);
        assert_eq!(
            Vec::from_iter(rows.iter().map(|row| (row.horizon, row.direct))),
            [(22, 22), (23, 23), (23, 0), (20, 0)]
        );
        let [third, last] = [2, 3].map(|row| (pass.tables_at + rows[row].detour) as usize);
        assert!(third >= out.len() && third + 23 <= last && last + 20 <= encoder.device_words());
    }

    #[test]
    fn a_batch_that_would_stray_is_refused() {
        let asking = [Node { token: 0, parent: None, output: Some(Output::Logits) }; 2];
        for (outcome, cause) in [
            (encode(&[0], 0, &Node::chain(&[10])), "vocabulary"),
            (encode(&[8], 0, &Node::chain(&[0])), "page"),
            (encode(&[0, 1], 100, &Node::chain(&[0])), "slots"),
            (encode(&[0], 0, &Node::chain(&[0; 5])), "rows"),
            (encode(&[0], 0, &asking), "outputs"),
        ] {
            assert!(outcome.unwrap_err().to_string().contains(cause), "{cause}");
        }
    }
}

//! What a pass with masks, penalties or scores adds to a plain one: a second upload, a steered copy of the logits, and
//! scores written straight to the host. kernels/portable/steer.h describes the upload.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytemuck::cast_slice;

use super::args::{self, LANES, List, STRIP, Scores};
use super::{Pinned, Stream};
use crate::program::{Batch, Capacity, Outcome, Output};
use crate::sampling::{Logprobs, Scoring, Steering};

pub struct Steerer<S: Stream> {
    upload: S::Pinned,
    pub words: S::Memory,
    pub logits: Arc<S::Memory>,
    pub masses: S::Memory,
    pub scores: S::Pinned,
    vocabulary: usize,
}

impl<S: Stream> Steerer<S> {
    pub fn new(stream: &S, vocabulary: usize, capacity: Capacity, target: Option<&Self>) -> Result<Self> {
        let [words, logits, masses] = Self::bytes(vocabulary, capacity);
        Ok(Self {
            upload: stream.pinned(words / 4)?,
            words: stream.filled(words, 0)?,
            logits: stream.scratch(logits, target.map(|target| &target.logits))?,
            masses: stream.filled(masses, 0)?,
            scores: stream.pinned(capacity.outputs * size_of::<Scores>() / 4)?,
            vocabulary,
        })
    }

    /// Its allocations on the GPU. The upload starts with room for a mask for each output.
    pub fn bytes(vocabulary: usize, capacity: Capacity) -> [usize; 3] {
        let row = size_of::<args::Steering>() + 4 * vocabulary.div_ceil(32);
        [row, 4 * vocabulary.next_multiple_of(STRIP), LANES * size_of::<u64>()].map(|bytes| capacity.outputs * bytes)
    }

    /// Starts the upload. Returns whether it outgrew its memory, which earlier recordings still name.
    pub fn send(&mut self, stream: &S, batch: &Batch) -> Result<bool> {
        let words = encode(batch, self.vocabulary)?;
        let outgrown = words.len() > self.upload.words().len();
        if outgrown {
            // Both or neither, so that they stay of one size if memory runs out.
            (self.upload, self.words) = (stream.pinned(2 * words.len())?, stream.filled(4 * 2 * words.len(), 0)?);
        }
        self.upload.words()[..words.len()].copy_from_slice(&words);
        stream.upload(&self.upload, &self.words, words.len())?;
        Ok(outgrown)
    }

    /// The outcome of the pass's `output`-th draw, once the pass has ended.
    pub fn outcome(&mut self, output: usize, token: u32, steering: Option<&Steering>) -> Outcome {
        let Some(scoring) = steering.and_then(|steering| steering.scoring.as_ref()) else {
            return Outcome::Token(token);
        };
        let scores = &cast_slice::<u32, Scores>(self.scores.words())[output];
        if scores.finite == 0 {
            return Outcome::NotFinite;
        }
        let top = scores.top_tokens.into_iter().zip(scores.top).take(scores.top_count as usize).collect();
        let named = scores.named[..scoring.tokens.len()].to_vec();
        Outcome::Scored(token, Logprobs { chosen: scores.chosen, top, named })
    }
}

/// A header for each output, and then their lists. A list that several rows share is written once.
fn encode(batch: &Batch, vocabulary: usize) -> Result<Vec<u32>> {
    let mut words = vec![0; batch.outputs().count() * size_of::<args::Steering>() / 4];
    let mut placed: HashMap<*const [u32], u32> = HashMap::new();
    let mut place = |list: &[u32], count: usize| {
        let at = *placed.entry(list).or_insert_with(|| {
            words.extend(list);
            (words.len() - list.len()) as u32
        });
        List { at, count: count as u32 }
    };
    let mut headers = Vec::new();
    for (row, output) in batch.outputs() {
        let header = headers.push_mut(args::Steering::default());
        let Some(Steering { mask, tally, drafts, scoring }) = &batch.rows[row].steering else { continue };
        if let Some(mask) = mask {
            header.mask = place(mask.words(), mask.words().len());
        }
        if let Some(tally) = tally {
            header.mentions = place(cast_slice(tally.mentions()), tally.mentions().len());
            header.drafts = place(drafts, drafts.len());
            (header.presence, header.frequency, header.repetition) =
                (tally.presence, tally.frequency, tally.repetition);
        }
        if let (Some(Scoring { top, tokens }), Output::Draw(_)) = (scoring.as_deref(), output) {
            // The kernel trusts every index.
            ensure!(*top <= Scoring::MOST_TOP && tokens.len() <= Scoring::MOST_NAMED, "a row wants too many scores");
            ensure!(tokens.iter().all(|&token| (token as usize) < vocabulary), "a scored id is outside the vocabulary");
            (header.named, header.top) = (place(tokens, tokens.len()), *top as u32);
        }
    }
    let headers: &[u32] = cast_slice(&headers);
    words[..headers.len()].copy_from_slice(headers);
    Ok(words)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::program::Node;
    use crate::sampling::{Mask, Penalties, Sampling, Tally};

    const HEADER_WORDS: usize = size_of::<args::Steering>() / 4;

    fn encoded(steerings: &[Option<Steering>]) -> Result<Vec<u32>> {
        let node = Node { token: 0, parent: None, output: Some(Output::Draw(Sampling::GREEDY)) };
        let mut batch = Batch::default();
        for (row, steering) in steerings.iter().enumerate() {
            batch.push(&[0], 0, &[node], 0);
            batch.rows[row].steering = steering.clone();
        }
        encode(&batch, 5000)
    }

    #[test]
    fn rows_share_one_copy_of_a_long_history() {
        let prompt: Vec<u32> = (0..100_000).map(|at| at % 1000).collect();
        let tally = Tally::new(&Penalties { repetition: 1.1, ..Penalties::default() }, &prompt).map(Arc::new);
        let row =
            |drafts: &[u32]| Some(Steering { tally: tally.clone(), drafts: drafts.to_vec(), ..Steering::default() });
        let words = encoded(&[row(&[7]), row(&[7, 9])]).unwrap();
        assert_eq!(words.len(), 2 * HEADER_WORDS + 4 * 1000 + 3);
        let headers: &[args::Steering] = cast_slice(&words[..2 * HEADER_WORDS]);
        assert_eq!((headers[1].mentions.at, headers[1].mentions.count), (headers[0].mentions.at, 1000));
        assert_eq!(words[headers[1].drafts.at as usize..], [7, 9]);
    }

    #[test]
    fn an_empty_list_differs_from_an_absent_one() {
        let empty =
            Steering { mask: Some(Mask::from_words(&[])), scoring: Some(Arc::default()), ..Steering::default() };
        let words = encoded(&[None, Some(empty)]).unwrap();
        let headers: &[args::Steering] = cast_slice(&words);
        let present = |header: &args::Steering| [header.mask.at != 0, header.named.at != 0];
        assert_eq!([present(&headers[0]), present(&headers[1])], [[false; 2], [true; 2]]);
    }

    #[test]
    fn scores_that_would_stray_are_refused() {
        for (top, tokens) in [(21, vec![]), (0, vec![0; 33]), (0, vec![5000])] {
            let scoring = Some(Arc::new(Scoring { top, tokens }));
            assert!(encoded(&[Some(Steering { scoring, ..Steering::default() })]).is_err());
        }
    }
}

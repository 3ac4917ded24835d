//! The launches of hyper-connections, and of the n-grams that the streams take in.

use anyhow::Result;

use super::Launcher;
use crate::backend::gpu::args::{self, Columns, CopyColumns};
use crate::backend::gpu::{Gpu, Memory, Stream};
use crate::program::{BufferId, Collapse, NGram, STREAMS, Streams};

/// As in kernels/portable/stripe.h and streams.h.
const STRIPE_THREADS: usize = 512;
const COLUMN_THREADS: usize = 128;

impl<G: Gpu> Launcher<'_, G> {
    pub(super) fn streams(&self, op: Streams) -> Result<()> {
        let (kernels, rows) = (self.gpu.braided(), self.row_count());
        let any_buffer = |buffer: Option<BufferId>| buffer.map_or(0, |buffer| self.address(buffer));
        let average = |(kernel, lanes): (_, usize), input, gates, out| {
            let (gates, width) = (self.any_projection(gates), self.width(out));
            let args = args::Average { rows, input, out: self.whole(out), gates, width: width as u32 };
            self.stream.launch(kernel, self.each_row(lanes * width / 4, COLUMN_THREADS), args)
        };
        match op {
            Streams::Inject { streams, delta, gates, norm, out } => {
                let (delta, (gain, epsilon)) = (self.any_projection(delta), self.norm(Some(norm)));
                let gates = gates.map(|gates| self.fine_projection(gates)).unwrap_or_default();
                let (streams, out) = (self.address(streams), self.activation(out));
                let args = args::Inject { rows, streams, gain, delta, gates, out, epsilon };
                self.stream.launch(&kernels.inject_streams, self.blocks(STREAMS, STRIPE_THREADS), args)
            }
            Streams::Squeeze { input, out } => {
                let input = Columns { wide: self.fine_projection(input), ..Columns::default() };
                average((&kernels.squeeze_gates, 1), input, None, out)
            }
            Streams::Average { input, gates, out } => {
                average((&kernels.average_streams, STREAMS), self.whole(input), gates, out)
            }
            Streams::Remix { streams, delta, mixes, out } => {
                let (grid, delta) =
                    (self.each_row(self.width(out) / STREAMS / 4, COLUMN_THREADS), self.any_projection(delta));
                let (streams, mixes, out) = (self.address(streams), any_buffer(mixes), self.activation(out));
                self.stream.launch(&kernels.remix_streams, grid, args::Remix { rows, streams, mixes, delta, out })
            }
            Streams::Collapse(Collapse { streams, raw, scales, bases, floor, rounds, mixes, norm, out }) => {
                let args = args::Collapse {
                    rows,
                    streams: self.address(streams),
                    scales: self.vector(scales),
                    bases: self.vector(bases),
                    gain: self.vector(norm.gain),
                    mixes: any_buffer(mixes),
                    raw: self.fine_projection(raw),
                    out: self.activation(out),
                    floor,
                    epsilon: norm.epsilon,
                    rounds: rounds as u32,
                };
                let grid = self.blocks(1 + usize::from(mixes.is_some()), STRIPE_THREADS);
                self.stream.launch(&kernels.collapse_streams, grid, args)
            }
        }
    }

    pub(super) fn ngram(&self, op: NGram) -> Result<()> {
        let kernels = self.gpu.braided();
        match op {
            NGram::Lookup { out } => {
                let (values, width) = (self.resident.ngrams.address(), self.width(out) as u32);
                let wide = args::Projection { values, row_stride: width, slice_stride: 0, slices: 1, width };
                let from = Columns { wide, ..Columns::default() };
                self.launch_copy(self.width(out), CopyColumns { from, to: self.whole(out), ..Default::default() })
            }
            NGram::Recall { streams, query, key, value, norms, notes } => {
                let ((pass, notes), [key, value]) = (self.notes(notes), [key, value].map(|view| self.projection(view)));
                let [(key_gain, key_epsilon), (gain, epsilon)] = norms.map(|norm| self.norm(Some(norm)));
                let (streams, query) = (self.address(streams), self.activation(query));
                let args =
                    args::Recall { pass, streams, key_gain, gain, query, key, value, notes, key_epsilon, epsilon };
                self.stream.launch(&kernels.recall_ngrams, self.blocks(STREAMS, STRIPE_THREADS), args)
            }
            NGram::Echo { streams, notes, kernel } => {
                let ((pass, notes), grid) = (self.notes(notes), self.each_row(self.width(streams) / 4, COLUMN_THREADS));
                let args = args::Echo { pass, streams: self.address(streams), taps: self.vector(kernel), notes };
                self.stream.launch(&kernels.echo_ngrams, grid, args)
            }
        }
    }
}

//! The launches of the sampler: steering, the draw and scores.

use anyhow::Result;

use super::Launcher;
use crate::backend::gpu::args::{self, DRAW_THREADS, LANES};
use crate::backend::gpu::steering::Steerer;
use crate::backend::gpu::{Address, Gpu, Memory, Part, Stream};
use crate::program::View;

/// As in kernels/portable/draw.h and steer.h.
const THREADS: usize = 256;

impl<G: Gpu> Launcher<'_, G> {
    /// Draws from the logits that are on the device.
    pub(in crate::backend::gpu) fn draw(&self, drawn: Address, steerer: &Steerer<G::Stream>) -> Result<()> {
        let (kernels, program, pass) = (self.gpu.portable(), &self.resident.program, self.pass());
        let logits = self.projection(View { buffer: program.logits, offset: 0, width: program.vocabulary() });
        let each_row = self.each_row(1, DRAW_THREADS);
        if self.part != Part::SteeredHead {
            return self.stream.launch(&kernels.draw, each_row, self.find_maxima(logits, drawn)?);
        }
        let (words, steered) = (steerer.words.address(), steerer.logits.address());
        let grid = self.each_row(program.vocabulary().div_ceil(4), THREADS);
        self.stream.launch(&kernels.steer, grid, args::Steer { pass, words, logits, steered })?;
        let steered = args::Projection { values: steered, ..logits };
        self.stream.launch(&kernels.draw, each_row, self.find_maxima(steered, drawn)?)?;

        let draw = self.find_maxima(logits, drawn)?;
        let args = args::Score { draw, words, masses: steerer.masses.address(), scores: steerer.scores.address() };
        self.stream.launch(&kernels.add_masses, self.each_row(draw.segments as usize * LANES, DRAW_THREADS), args)?;
        self.stream.launch(&kernels.score, each_row, args)
    }

    /// Returns what a kernel needs to use them.
    fn find_maxima(&self, logits: args::Projection, drawn: Address) -> Result<args::Draw> {
        let segment_length = logits.width.div_ceil(DRAW_THREADS as u32).next_multiple_of(4 * LANES as u32);
        let (segments, maxima) = (logits.width.div_ceil(segment_length), self.resident.maxima.address());
        let args = args::Draw { pass: self.pass(), logits, maxima, drawn, segments, segment_length };
        let grid = self.each_row(segments as usize * LANES, THREADS);
        self.stream.launch(&self.gpu.portable().segment_maxima, grid, args).map(|()| args)
    }
}

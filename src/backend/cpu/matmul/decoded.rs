//! The space that each thread keeps for a panel that it decodes once, and then multiplies by every row.

use std::cell::Cell;

use bytemuck::{Pod, Zeroable};

use super::panels::{HALF, PANEL};

thread_local! {
    static SPARE: Cell<Vec<Line>> = const { Cell::new(Vec::new()) };
}

/// A cache line, so that no vector straddles two.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Line([u32; HALF]);

/// What each thread keeps for a matrix of so many inputs, which it decodes to `T`.
pub fn decoded_bytes<T>(inputs: usize) -> usize {
    PANEL * inputs * size_of::<T>()
}

pub struct Decoded(Vec<Line>);

impl Decoded {
    /// `fill` is given so many `bytes`, which hold whatever was there.
    #[inline(always)]
    pub fn new<T: Pod>(bytes: usize, fill: impl FnOnce(&mut [T])) -> Self {
        let (mut lines, count) = (SPARE.take(), bytes / size_of::<Line>());
        lines.resize(lines.len().max(count), Line::zeroed());
        fill(bytemuck::cast_slice_mut(&mut lines[..count]));
        Self(lines)
    }

    #[inline(always)]
    pub fn as_ptr(&self) -> *const u8 {
        self.0.as_ptr().cast()
    }
}

impl Drop for Decoded {
    fn drop(&mut self) {
        SPARE.set(std::mem::take(&mut self.0));
    }
}

//! A program's scratch buffers, all in f32. Each grows to the widest pass so far.

use anyhow::Result;

use super::Cpu;
use super::memory::Disjoint;
use crate::program::{BufferId, Program, View};

pub struct Buffers {
    widths: Vec<usize>,
    values: Vec<Vec<f32>>,
}

impl Buffers {
    pub fn new(program: &Program) -> Self {
        let widths: Vec<usize> = program.buffers.iter().map(|buffer| buffer.width).collect();
        Self { values: vec![Vec::new(); widths.len()], widths }
    }

    pub fn rows(&self, buffer: BufferId, rows: usize) -> &[f32] {
        &self.values[buffer.0][..rows * self.widths[buffer.0]]
    }

    pub fn row(&self, buffer: BufferId, row: usize) -> &[f32] {
        &self.values[buffer.0][row * self.widths[buffer.0]..][..self.widths[buffer.0]]
    }

    pub fn view(&self, view: View, row: usize) -> &[f32] {
        &self.row(view.buffer, row)[view.columns()]
    }

    /// Lends `fill` the first `rows` of one buffer to change, and the other buffers to read.
    pub fn write<T>(&mut self, buffer: BufferId, rows: usize, fill: impl FnOnce(&Self, &mut [f32]) -> T) -> T {
        let (mut values, len) = (std::mem::take(&mut self.values[buffer.0]), rows * self.widths[buffer.0]);
        values.resize(len.max(values.len()), 0.0);
        let outcome = fill(self, &mut values[..len]);
        self.values[buffer.0] = values;
        outcome
    }

    /// As [`Self::write`], with the rows shared among threads.
    pub fn write_rows(
        &mut self,
        cpu: &Cpu,
        buffer: BufferId,
        rows: usize,
        fill: impl Fn(&Self, usize, &mut [f32]) + Sync,
    ) {
        let width = self.widths[buffer.0];
        self.write(buffer, rows, |others, values| {
            let values = Disjoint::new(values);
            // SAFETY: each row is one task.
            cpu.pool.for_each(rows, |row| fill(others, row, unsafe { values.part(row * width, width) }));
        });
    }
}

impl Cpu {
    /// Every rank's values, in order.
    pub(super) fn gather(&self, own: &[f32]) -> Result<Vec<Vec<f32>>> {
        Ok(self.team.gather(bytemuck::cast_slice(own))?.iter().map(|part| bytemuck::pod_collect_to_vec(part)).collect())
    }

    /// Shares the rows of `values` among threads.
    pub(super) fn for_each_row<T: Send>(&self, values: &mut [T], width: usize, fill: impl Fn(usize, &mut [T]) + Sync) {
        let (rows, values) = (values.len() / width, Disjoint::new(values));
        // SAFETY: each row is one task.
        self.pool.for_each(rows, |row| fill(row, unsafe { values.part(row * width, width) }));
    }
}

//! The launches of the ops that attached drafters add.

use anyhow::Result;

use super::Launcher;
use crate::backend::gpu::args::{self, Columns, CopyColumns};
use crate::backend::gpu::{Address, Gpu, Stream};
use crate::program::{BufferId, Role, View};

const THREADS: usize = 256;

impl<G: Gpu> Launcher<'_, G> {
    pub(super) fn copy(&self, from: View, to: View) -> Result<()> {
        self.launch_copy(
            from.width,
            CopyColumns { from: self.columns(from), to: self.columns(to), ..Default::default() },
        )
    }

    pub(super) fn tap(&self, buffer: BufferId, offset: usize) -> Result<()> {
        let (from, to) = (self.whole(buffer), self.shelf(offset));
        self.launch_copy(self.width(buffer), CopyColumns { from, to, to_shelf: 1, ..Default::default() })
    }

    pub(super) fn feed(&self, buffer: BufferId) -> Result<()> {
        let (from, to) = (self.shelf(0), self.whole(buffer));
        self.launch_copy(self.width(buffer), CopyColumns { from, to, from_shelf: 1, ..Default::default() })
    }

    pub(super) fn blend(&self, input: View, dynamic: View, base: Address, taps: usize, out: BufferId) -> Result<()> {
        let args = args::Blend {
            pass: self.pass(),
            input: self.columns(input),
            out: self.whole(out),
            dynamic: self.projection(dynamic),
            base,
            width: input.width as u32,
            taps: taps as u32,
            group: (taps * input.width / dynamic.width) as u32,
        };
        self.stream.launch(&self.gpu.portable().blend, self.each_row(input.width / 4, THREADS), args)
    }

    pub(super) fn launch_copy(&self, width: usize, args: CopyColumns) -> Result<()> {
        let args = CopyColumns { pass: self.pass(), rows: self.row_count(), width: width as u32, ..args };
        self.stream.launch(&self.gpu.portable().copy_columns, self.each_row(width / 4, THREADS), args)
    }

    /// A stream or a plain buffer reads as a projection of one slice.
    pub(super) fn columns(&self, view: View) -> Columns {
        match self.resident.program.buffers[view.buffer.0].role {
            Role::Activation => {
                Columns { narrow: self.activation(view.buffer), offset: view.offset as u32, ..Columns::default() }
            }
            Role::Query => Columns::plain(self.address(view.buffer), self.width(view.buffer), view.offset),
            _ => Columns { wide: self.projection(view), ..Columns::default() },
        }
    }

    pub(super) fn whole(&self, buffer: BufferId) -> Columns {
        self.columns(View { buffer, offset: 0, width: self.width(buffer) })
    }

    fn shelf(&self, offset: usize) -> Columns {
        Columns { narrow: self.resident.shelf.args, offset: offset as u32, ..Columns::default() }
    }
}

//! Several matrices of one shape, each with rows of its own, as one job for the threads.

use std::marker::PhantomData;
use std::ops::Range;

use super::inputs::BLOCK;
use super::kernels::Kernel;
use super::panels::group_inputs;
use super::{Job, Layout, PanelTask, Tiles, choose_kernel, encode_tile};
use crate::backend::cpu::Cpu;
use crate::backend::cpu::memory::Disjoint;
use crate::checkpoint::Shape;

pub struct Group<'a> {
    pub rows: Range<usize>,
    pub panels: &'a [u8],
}

/// A row gets the bits that [`super::Matmul`] would give it.
pub struct GroupedMatmul<'a> {
    pub layout: Layout,
    /// In the order of their rows. Any other row is left as it is.
    pub groups: &'a [Group<'a>],
    pub input: &'a [f32],
    pub out: &'a mut [f32],
    pub scratch: &'a mut Vec<u32>,
}

impl GroupedMatmul<'_> {
    pub fn run(self, cpu: &Cpu) {
        choose_kernel(self.layout.format, cpu, self);
    }
}

/// [`crate::program::Op::Grouped`], whose groups each have whole panels.
pub fn multiply_groups(
    cpu: &Cpu,
    (whole, panels): (Layout, &[u8]),
    count: usize,
    rows: &[&[f32]],
    out: &mut [f32],
    scratch: &mut Vec<u32>,
) {
    let shape @ Shape { outputs, inputs } = Shape { outputs: whole.shape.outputs / count, ..whole.shape };
    let (layout, len) = (Layout { shape, ..whole }, rows.len());
    let (mut input, mut results) = (vec![0.0; count * len * inputs], vec![0.0; out.len()]);
    cpu.for_each_row(&mut input, inputs, |at, own| own.copy_from_slice(&rows[at % len][at / len * inputs..][..inputs]));
    let groups =
        panels.chunks(layout.bytes()).enumerate().map(|(at, panels)| Group { rows: at * len..(at + 1) * len, panels });
    GroupedMatmul { layout, groups: &Vec::from_iter(groups), input: &input, out: &mut results, scratch }.run(cpu);
    cpu.for_each_row(out, outputs, |at, own| {
        own.copy_from_slice(&results[(at % count * len + at / count) * outputs..][..outputs])
    });
}

impl Job for GroupedMatmul<'_> {
    fn run_with<K: Kernel>(self, cpu: &Cpu) {
        let Self { layout, groups, input, out, scratch } = self;
        let (blocks, group_blocks) = (layout.shape.inputs / BLOCK, group_inputs(layout.format) / BLOCK);
        let (input, registers) = (input.as_chunks::<BLOCK>().0, cpu.isa.registers());
        let most = if K::INTEGER { registers.integer_rows } else { registers.float_rows };
        let tiles = |group: &Group| Tiles::new(group.rows.len(), most);
        let own_blocks = |group: &Group| group.rows.start * blocks..group.rows.end * blocks;
        assert!(groups.windows(2).all(|pair| pair[0].rows.end <= pair[1].rows.start));

        let words = input.len() * size_of::<K::Block>() / 4;
        scratch.resize(words.max(scratch.len()), 0);
        let encoded: &mut [K::Block] = bytemuck::cast_slice_mut(&mut scratch[..words]);
        let shared = Disjoint::new(encoded);
        cpu.pool.for_each(groups.len(), |index| {
            let (group, tiles) = (&groups[index], tiles(&groups[index]));
            for rows in (0..tiles.count).map(|tile| tiles.rows(tile)) {
                let (first, len) = ((group.rows.start + rows.start) * blocks, rows.len() * blocks);
                // SAFETY: each tile of each group has its own rows.
                let tile = unsafe { shared.part(first, len) };
                cpu.isa.compile(
                    #[inline(always)]
                    || encode_tile(&input[first..][..len], tile, blocks, group_blocks),
                );
            }
        });

        let (out, outputs) = (Disjoint::new(out), layout.shape.outputs);
        // SAFETY: no two groups share a row.
        let own_rows = |group: &Group| unsafe { out.part(group.rows.start * outputs, group.rows.len() * outputs) };
        let outs = Vec::from_iter(groups.iter().map(own_rows).map(Disjoint::new));
        cpu.pool.for_each(groups.len() * layout.panels(), |task| {
            let (index, panel) = (task / layout.panels(), task % layout.panels());
            let (group, out) = (&groups[index], &outs[index]);
            let (panels, tiles, encoded) = (group.panels, tiles(group), &encoded[own_blocks(group)]);
            cpu.isa.run(PanelTask::<K> { layout, panels, panel, tiles, terms: 1, encoded, out, kernel: PhantomData });
        });
    }
}

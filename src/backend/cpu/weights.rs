//! A program's weights in host memory: every matrix packed into one allocation, in the order that a pass reads them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use memmap2::MmapMut;

use super::matmul::{BLOCK, Layout};
use super::memory::reserve;
use crate::backend::roster::Roster;
use crate::checkpoint::{AFFINE_BITS, Format, Weights};
use crate::program::{MatrixId, Program, Table, VectorId};

pub struct Packed {
    /// Each matrix's layout, memory and offset.
    matrices: Vec<(Layout, Arc<MmapMut>, usize)>,
    /// Set in place of that memory for experts of which only some are here.
    pools: Vec<Option<Mutex<ExpertPool>>>,
    vectors: Vec<Vec<f32>>,
    pub table: Option<Table>,
}

pub struct ExpertPool {
    pub roster: Roster,
    /// Each slot's panels.
    pub memory: MmapMut,
}

impl Packed {
    /// A drafter borrows from its `target`.
    pub fn load(program: &Program, weights: &dyn Weights, target: Option<(&Program, &Self)>) -> Result<Self> {
        let (mut own, mut bytes, mut pools) = (Vec::new(), 0, Vec::from_iter(program.matrices.iter().map(|_| None)));
        let specs = program.matrices.iter().zip(program.held(weights)?).enumerate();
        for (id, (spec, held)) in specs.filter(|(_, (spec, _))| spec.loan.is_none()) {
            let (layout, name) = (Layout { shape: spec.shape(), format: spec.format(weights)? }, &spec.parts[0].module);
            ensure!(layout.shape.inputs.is_multiple_of(BLOCK), "the inputs of {name} are not a multiple of {BLOCK}");
            let known = match layout.format {
                Format::Dense(_) | Format::Minifloat(_) | Format::Trellis(_) => true,
                Format::Affine { bits, group, .. } => {
                    AFFINE_BITS.contains(&bits)
                        && matches!(group, 32 | 64 | 128)
                        && layout.shape.inputs.is_multiple_of(group)
                }
            };
            ensure!(known, "the CPU backend has no kernel for {name}, which is {}", layout.format);
            own.push((id, layout, bytes));
            let Some(held) = held else {
                bytes += layout.bytes();
                continue;
            };
            let memory = reserve(Layout { shape: held.shape(layout.shape), ..layout }.bytes())?;
            pools[id] = Some(Mutex::new(ExpertPool { roster: Roster::new(weights, spec, held, false)?, memory }));
        }
        let mut memory = reserve(bytes)?;
        for &(id, layout, offset) in own.iter().filter(|&&(id, ..)| pools[id].is_none()) {
            let mut first = 0;
            for part in &program.matrices[id].parts {
                layout.pack(&mut memory[offset..][..layout.bytes()], &part.read(weights)?, first);
                first += part.shape.outputs;
            }
        }
        let vectors = program.vectors.iter().map(|spec| {
            let borrowed = target.and_then(|(_, packed)| Some(packed.vector(spec.lender()?).to_vec()));
            borrowed.map_or_else(|| spec.read(weights), Ok)
        });
        let vectors = vectors.collect::<Result<_>>()?;
        let (memory, mut own) = (Arc::new(memory), own.into_iter());
        let matrices = program.matrices.iter().map(|spec| match spec.loan {
            Some(loan) => target.map(|(program, packed)| packed.matrices[program.lend(loan).0].clone()),
            None => own.next().map(|(_, layout, offset)| (layout, memory.clone(), offset)),
        });
        let matrices = matrices.collect::<Option<_>>().context("a drafter needs its target")?;
        let table = program.table.as_ref().map(|spec| Table::load(spec, weights)).transpose()?;
        Ok(Self { matrices, pools, vectors, table })
    }

    pub fn layout(&self, id: MatrixId) -> Layout {
        self.matrices[id.0].0
    }

    pub fn pool(&self, id: MatrixId) -> Option<MutexGuard<'_, ExpertPool>> {
        Some(self.pools[id.0].as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// For one without a pool.
    pub fn matrix(&self, id: MatrixId) -> (Layout, &[u8]) {
        let (layout, memory, offset) = &self.matrices[id.0];
        (*layout, &memory[*offset..][..layout.bytes()])
    }

    pub fn vector(&self, id: VectorId) -> &[f32] {
        &self.vectors[id.0]
    }
}

//! A drafter that is known to fit its target: the memory that it takes, and how it starts.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::backend::Backend;
use crate::backend::ranks::{Mirror, Team};
use crate::chat;
use crate::cli::compiled::Compiled;
use crate::cli::fetch::{Blueprint, Described};
use crate::draft::{AssistantDrafter, BlockDrafter, Bounds, Codebooks, Desk, Drafter, ModelDrafter, MtpDrafter};
use crate::engine::Budget;
use crate::models::drafters::{Attached, Block, CodebookSpec};
use crate::program::{Capacity, PAGE_SLOTS, Rank, Runner};

/// Each output of a drafter's pass costs two rows of logits, and drafts stop paying long before this many.
const ATTACHED_OUTPUTS: usize = 128;

#[derive(Clone)]
pub struct Prepared {
    pub name: String,
    pub compiled: Compiled,
    /// Empty if it is among its target's files.
    pub files: Vec<PathBuf>,
    /// The target's layers that it reads. A model of its own reads none.
    pub taps: Vec<usize>,
    pub block: Option<Block>,
    codebooks: Option<CodebookSpec>,
}

impl Prepared {
    /// `compile` may download, so it is called only for a drafter that fits.
    pub fn new(
        target: &Described,
        drafter: Described,
        compile: impl FnOnce(&Described) -> Result<Compiled>,
    ) -> Result<Self> {
        let drafter = drafter.beside(target)?;
        let name = drafter.name.clone();
        match &drafter.blueprint {
            Blueprint::Drafter(kind, attached) => {
                attached.check_fit(target.program())?;
                let compiled = compile(&drafter)?;
                // Its tensors may tell more than its config.
                let stored = drafter.checkpoint.weights().ok();
                let tensors = |name: &str| stored.as_ref()?.shape(name);
                let attached = kind.build_for(&drafter.checkpoint.config, &tensors)?;
                Ok(Self { files: drafter.checkpoint.files()?, ..Self::attached(name, &attached, target, compiled)? })
            }
            Blueprint::Model(_, model) => {
                // Its trees grow over several passes, and a home keeps drafts for one.
                let is_fit = !model.program.needs_snapshots();
                ensure!(is_fit, "a model with recurrent layers or sliding windows cannot be a drafter");
                chat::same_vocabulary(&target.checkpoint.dir, &drafter.checkpoint.dir)?;
                let (compiled, files) = (compile(&drafter)?, drafter.checkpoint.files()?);
                Ok(Self { name, compiled, files, taps: Vec::new(), block: None, codebooks: None })
            }
        }
    }

    fn attached(name: String, attached: &Attached, target: &Described, compiled: Compiled) -> Result<Self> {
        if let Some(CodebookSpec { modules, shape, .. }) = &attached.codebooks {
            modules.iter().try_for_each(|module| compiled.weights.format(module, *shape).map(drop))?;
        }
        let (taps, codebooks) = (attached.taps(target.program()), attached.codebooks.clone());
        Ok(Self { name, compiled, files: Vec::new(), taps, block: attached.block, codebooks })
    }

    /// The MTP head or other drafter that came with a downloaded model, if one did.
    pub fn own_head(backend: &dyn Backend, target: &Described, bits: Option<usize>) -> Result<Option<Self>> {
        let (family, checkpoint) = (target.model()?.0, &target.checkpoint);
        let main = checkpoint.weights()?;
        let (head, stored) = match family.head_among(&checkpoint.config, &|name| main.shape(name))? {
            Some(head) => (head, main),
            None => {
                let Some(side) = checkpoint.side_weights()? else { return Ok(None) };
                (family.head_apart(&checkpoint.config, &|name| side.shape(name))?, side)
            }
        };
        backend.accepts(&head.program, target.format)?;
        let name = if head.block.is_some() { "its own block drafter" } else { "its MTP head" };
        Self::attached(name.into(), &head, target, Compiled::new(head.program.clone(), stored, bits)?).map(Some)
    }

    /// The target with any drafter's taps, and that drafter with what it borrows, which depends on the formats.
    pub fn pair(target: &Compiled, drafter: Option<&Self>) -> Result<(Compiled, Option<Self>)> {
        let Some(drafter) = drafter else { return Ok((target.clone(), None)) };
        let target = target.with_taps(&drafter.taps)?;
        let compiled = drafter.compiled.borrowing_from(&target.program)?;
        Ok((target, Some(Self { compiled, ..drafter.clone() })))
    }

    /// One rank's share of that pair. A model of its own drafts on rank 0 alone, whole.
    pub fn shares(
        target: &Compiled,
        drafter: Option<&Self>,
        backend: &dyn Backend,
        rank: Rank,
    ) -> Result<(Compiled, Option<Self>)> {
        let (target, drafter) = Self::pair(target, drafter)?;
        let drafter = match drafter {
            Some(whole) if !whole.taps.is_empty() => {
                let refusal = || format!("its drafter, {}, cannot be shared", whole.name);
                Some(Self { compiled: whole.compiled.clone().share(backend, rank).with_context(refusal)?, ..whole })
            }
            apart => apart.filter(|_| rank.index == 0),
        };
        Ok((target.share(backend, rank)?, drafter))
    }

    /// Rank 0's runner for it, whose calls the other ranks make too if they have a share.
    pub fn mirrored(&self, runner: Box<dyn Runner>, team: &Team) -> Box<dyn Runner> {
        if self.taps.is_empty() { runner } else { Mirror::of(runner, 1, team) }
    }

    /// An MTP head, or an assistant.
    pub fn is_head(&self) -> bool {
        !self.taps.is_empty() && self.block.is_none()
    }

    /// Adds what it takes beside a target of this capacity.
    pub fn charge(&self, budget: &mut Budget, backend: &dyn Backend, target: Capacity) -> Result<()> {
        let page = self.compiled.program.page_bytes();
        budget.fixed += self.compiled.fixed_bytes(backend, self.capacity(target))?;
        if let Some(codebooks) = self.codebooks.as_ref().filter(|_| backend.shares_host_memory()) {
            budget.fixed += Codebooks::bytes(codebooks.shape);
        }
        match self.window_pages(target) {
            Some(pages) => {
                budget.sequence += pages * page;
                budget.fixed += target.rows.div_ceil(PAGE_SLOTS) * page;
            }
            None => budget.page += page,
        }
        Ok(())
    }

    /// Beside the `target` that it was paired with.
    pub fn load(&self, backend: &dyn Backend, target: &dyn Runner) -> Result<Box<dyn Runner>> {
        let (Compiled { program, weights, .. }, capacity) = (&self.compiled, self.capacity(target.capacity()));
        match self.taps.is_empty() {
            true => backend.load(program, weights.as_ref(), capacity),
            false => target.attach(program, weights.as_ref(), capacity),
        }
    }

    /// `vocabulary` is the target's, and `bounds` are for an MTP head.
    pub fn start(&self, desk: Desk, vocabulary: usize, bounds: Bounds) -> Result<Box<dyn Drafter>> {
        Ok(match self.block {
            Some(block) => {
                let read = |spec| Codebooks::read(self.compiled.unpacked.as_ref(), spec);
                Box::new(BlockDrafter::new(desk, block, self.codebooks.as_ref().map(read).transpose()?)?)
            }
            None if self.compiled.program.borrows_states => Box::new(AssistantDrafter::new(desk, vocabulary, bounds)),
            None if self.is_head() => Box::new(MtpDrafter::new(desk, vocabulary, bounds)),
            None => Box::new(ModelDrafter::new(desk, vocabulary.min(self.compiled.program.vocabulary()))),
        })
    }

    fn capacity(&self, target: Capacity) -> Capacity {
        let windows = self.window_pages(target).map(|each| each * target.sequences + target.rows.div_ceil(PAGE_SLOTS));
        let outputs = if self.taps.is_empty() { target.outputs } else { target.outputs.min(ATTACHED_OUTPUTS) };
        Capacity { pages: windows.unwrap_or(target.pages), outputs, ..target }
    }

    /// The pages of one request between two passes, if it keeps only a window: those that the window may straddle,
    /// and its block's.
    fn window_pages(&self, target: Capacity) -> Option<usize> {
        let Block { window, size, .. } = self.block?;
        Some((window?.min(target.slots) + size).div_ceil(PAGE_SLOTS) + 1)
    }
}

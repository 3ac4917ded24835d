//! What a model and its drafter take of a device's memory, which needs no weights, and what helps when it is too much.

use anyhow::{Error, Result, anyhow, ensure};
use indicatif::DecimalBytes;

use super::compiled::Compiled;
use super::device::DeviceArgs;
use super::drafts::Prepared;
use super::fetch::Described;
use super::vision::Sight;
use super::ways::Ways;
use crate::backend::Backend;
use crate::backend::allowance::host_memory;
use crate::checkpoint::Format;
use crate::engine::{Budget, Fit, Shortfall};

/// What the process holds beside the model: its code and threads, and a tokenizer that grows with the vocabulary.
const PROCESS_BYTES: usize = 20 << 20;
const BYTES_A_TOKEN: usize = 450;

/// A model with the flags that decide its size.
#[derive(Clone, Copy)]
pub struct Sizing<'a> {
    pub backend: &'a dyn Backend,
    pub described: &'a Described,
    pub device: &'a DeviceArgs,
    /// Under `--vision`. Only rank 0 loads it.
    pub sight: Option<&'a Sight>,
    pub context: Option<usize>,
    pub cache_bytes: Option<u64>,
    /// Whether the budget is for the host's memory, in which n-gram tables lie.
    pub counts_tables: bool,
}

/// For its sizes only: from the files' headers if they are here, and otherwise from the config.
pub fn outline(described: &Described, bits: Option<usize>) -> Result<Compiled> {
    match described.checkpoint.weights() {
        Ok(stored) => Compiled::new(described.program_for(&stored)?, stored, bits),
        Err(_) => Compiled::new(described.program().clone(), described.checkpoint.outline()?, bits),
    }
}

impl Sizing<'_> {
    pub fn window(&self) -> Result<usize> {
        Ok(self.described.model()?.1.context)
    }

    /// The model's [`outline`] under the flags, or with its weights packed to other `bits`.
    pub fn outline(&self, bits: Option<usize>) -> Result<Compiled> {
        self.device.placement.apply(&outline(self.described, bits.or(self.device.quantize))?)
    }

    /// What this rank loads of a whole model and its drafter.
    pub fn shares(&self, target: &Compiled, drafter: Option<&Prepared>) -> Result<(Compiled, Option<Prepared>)> {
        let seeing = self.sight.map(|sight| target.with_pictures(&sight.tower.axes)).transpose()?;
        Prepared::shares(seeing.as_ref().unwrap_or(target), drafter, self.backend, self.device.seat.rank)
    }

    pub fn budget(&self, target: &Compiled, drafter: Option<&Prepared>) -> Result<Budget> {
        let (target, drafter) = self.shares(target, drafter)?;
        let largest = target.capacity(self.backend, self.context.unwrap_or(self.window()?), 0, usize::MAX);
        let mut budget = target.budget(self.backend, largest)?;
        drafter.map(|drafter| drafter.charge(&mut budget, self.backend, largest)).transpose()?;
        let sight = self.sight.filter(|_| self.device.seat.rank.index == 0);
        budget.fixed += sight.map_or(Ok(0), |sight| sight.budgeted_bytes(self.backend))?;
        if self.backend.shares_host_memory() {
            budget.free /= self.device.seat.neighbours();
        }
        if self.backend.wires_host_memory() {
            budget.spare = Some(self.cache_bytes.unwrap_or(0) as usize);
        } else if self.backend.shares_host_memory() {
            budget.fixed += PROCESS_BYTES + BYTES_A_TOKEN * target.program.vocabulary();
        }
        budget.fixed += if self.counts_tables { target.table_bytes()? } else { 0 };
        Ok(budget)
    }

    /// Fails with the settings that would help.
    pub fn fit(&self, target: &Compiled, drafter: Option<&Prepared>) -> Result<(Budget, Fit)> {
        if !self.counts_tables {
            let [needed, free] = [target.table_bytes()? * self.device.seat.neighbours(), host_memory()?]
                .map(|bytes| DecimalBytes(bytes as u64));
            ensure!(
                needed.0 <= free.0,
                "the n-gram tables need {needed} of the host's memory, and {free} is free. Try --ple-on-ssd"
            );
        }
        let budget = self.budget(target, drafter)?;
        match budget.fit(self.context, self.window()?) {
            Ok(fit) => Ok((budget, fit)),
            Err(shortfall) => Err(self.explain(shortfall, budget.free, drafter)?),
        }
    }

    /// The widths that `--quantize` could narrow the weights to, widest first.
    pub fn narrower_bits(&self) -> impl Iterator<Item = usize> + use<> {
        let (dense, given) = (matches!(self.described.format, Format::Dense(_)), self.device.quantize);
        [8, 4].into_iter().filter(move |&bits| dense && given.is_none_or(|given| bits < given))
    }

    fn explain(
        &self,
        Shortfall { context, needed, largest }: Shortfall,
        free: usize,
        drafter: Option<&Prepared>,
    ) -> Result<Error> {
        let variable = match self.backend.shares_host_memory() {
            true => "TENSORFOLD_MEMORY_LIMIT_GB",
            false => "TENSORFOLD_MEMORY_RESERVE_GIB",
        };
        // Where the weights fit, each of these makes room for more context.
        let gains = [
            Some(format!("--context {largest}")),
            self.described
                .program()
                .states
                .iter()
                .any(|state| !state.stored.is_packed())
                .then(|| "--kv-dtype int8".to_owned()),
            self.narrower_bits().last().map(|bits| format!("--quantize {bits}")),
            drafter.map(|_| "--drafter none".to_owned()),
            self.sight.map(|_| "fewer --vision-image-tokens".to_owned()),
        ];
        let mut remedies = Vec::from_iter(gains.into_iter().flatten().filter(|_| largest > 0));
        let mut found = Ways::new(*self, drafter)?.within(free)?.map(|choice| choice.flags.join(" "));
        if found.is_none() && largest == 0 && self.context.is_some() {
            let shorter = Ways::new(Self { context: None, ..*self }, drafter)?.within(free)?;
            found = shorter.map(|choice| [vec!["--context 0".to_owned()], choice.flags].concat().join(" "));
        }
        remedies.extend(found.filter(|found| !remedies.contains(found)));
        remedies.extend(self.backend.wires_host_memory().then(|| "--backend cpu".to_owned()));
        remedies.push("a smaller model".to_owned());
        let [needed, free] = [needed, free].map(|bytes| DecimalBytes(bytes as u64));
        Ok(anyhow!(
            "a context of {context} tokens needs {needed} with the weights, and {free} is free. Try {}. {variable} \
             changes what counts as free, and `tensorfold plan` shows what fits",
            remedies.join(", or ")
        ))
    }
}

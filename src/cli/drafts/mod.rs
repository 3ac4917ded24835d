//! The flags for drafting, and which drafter they choose.

mod prepared;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result};

use super::compiled::Compiled;
use super::device::{one_of, up_to};
use super::fetch::{self, Described};
use super::sizing::{self, Sizing};
use crate::backend::Backend;
use crate::draft::Bounds;
pub use prepared::Prepared;

#[derive(clap::Args)]
#[command(next_help_heading = "Drafts")]
pub struct DraftArgs {
    /// A DFlash or DSpark drafter, an MTP head, an assistant, or a smaller model with the same vocabulary; `none`; or
    /// `auto` for the one that the model's recipe names, and else the one among its weights
    #[arg(long, value_name = "MODEL", default_value = "auto")]
    drafter: String,
    /// Pack the drafter's weights; 0 leaves them as they are
    #[arg(long, value_name = "BITS", default_value = "4")]
    #[arg(value_parser = one_of(&[("0", None), ("4", Some(4usize)), ("8", Some(8))]))]
    drafter_bits: std::option::Option<usize>,
    /// Draft with the model's MTP head, up to N tokens a round; 0 never uses one [default: as many as pay]
    #[arg(long, value_name = "N")]
    mtp_drafts: Option<usize>,
    /// Draft with the model's MTP head, and end a path before a later draft that is less likely than P
    #[arg(long, value_name = "P", value_parser = up_to(1.0))]
    mtp_confidence: Option<f32>,
    /// Decode one token a round: no drafter and no context copies
    #[arg(long)]
    pub no_drafts: bool,
}

impl DraftArgs {
    /// A drafter that was named must work, and is refused before the target's weights download.
    pub fn named(&self, backend: &dyn Backend, target: &Described) -> Result<Option<Prepared>> {
        self.named_from(|model| self.fetch(backend, target, model))
    }

    /// With no drafter named, the best that works, once the target's weights are here. Says why any does not.
    pub fn found(&self, backend: &dyn Backend, target: &Described) -> Option<Prepared> {
        self.found_from(backend, target, |model| self.fetch(backend, target, model))
    }

    fn named_from(&self, source: impl Fn(&str) -> Result<Prepared>) -> Result<Option<Prepared>> {
        if self.no_drafts || !self.is_named() {
            return Ok(None);
        }
        Ok(Some(source(&self.drafter)?).filter(|drafter| !drafter.is_head() || self.mtp_drafts != Some(0)))
    }

    fn found_from(
        &self,
        backend: &dyn Backend,
        target: &Described,
        source: impl Fn(&str) -> Result<Prepared>,
    ) -> Option<Prepared> {
        if self.no_drafts || self.is_named() {
            return None;
        }
        let allowed = self.mtp_drafts != Some(0);
        let wanted = allowed && (self.mtp_drafts.is_some() || self.mtp_confidence.is_some());
        let head = || {
            target.checkpoint.has_weights().ok().filter(|&here| here)?;
            let head = Prepared::own_head(backend, target, self.drafter_bits);
            if wanted && matches!(head, Ok(None)) {
                eprintln!(
                    "{} has no MTP head of its own for --mtp-drafts and --mtp-confidence to choose.",
                    target.name
                );
            }
            or_notice(head.with_context(|| format!("the MTP head of {} cannot draft", target.name)))?
        };
        let recipe = || or_notice(source(target.recipe?.drafter.as_deref()?)).filter(|it| allowed || !it.is_head());
        match (self.drafter == "auto", wanted) {
            (true, true) => head().or_else(recipe),
            (true, false) => recipe().or_else(|| allowed.then(head)?),
            (false, _) => wanted.then(head)?,
        }
    }

    /// The drafter that serving would take, for its sizes only. A model's own MTP head is found among its weights, so
    /// it counts once they are here.
    pub fn outline(&self, Sizing { backend, described, .. }: Sizing) -> Result<Option<Prepared>> {
        let outline = |model: &str| prepare(described, model, |drafter| sizing::outline(drafter, self.drafter_bits));
        match self.is_named() {
            true => self.named_from(outline),
            false => Ok(self.found_from(backend, described, outline)),
        }
    }

    pub fn is_named(&self) -> bool {
        !matches!(self.drafter.as_str(), "auto" | "none")
    }

    pub fn head_bounds(&self) -> Bounds {
        let Bounds { drafts, confidence } = Bounds::NONE;
        Bounds { drafts: self.mtp_drafts.unwrap_or(drafts), confidence: self.mtp_confidence.unwrap_or(confidence) }
    }

    fn fetch(&self, backend: &dyn Backend, target: &Described, model: &str) -> Result<Prepared> {
        prepare(target, model, |drafter| Compiled::fetch(backend, drafter, self.drafter_bits))
    }
}

fn prepare(target: &Described, model: &str, compile: impl FnOnce(&Described) -> Result<Compiled>) -> Result<Prepared> {
    let prepared = fetch::describe(model).and_then(|drafter| Prepared::new(target, drafter, compile));
    prepared.with_context(|| format!("{model} cannot draft for {}", target.name))
}

fn or_notice<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|error| eprintln!("{error:#}. Going on without it; context copies still draft.")).ok()
}

//! `tensorfold info`.

use std::collections::HashSet;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::DecimalBytes;

use super::compiled::list;
use super::device::{GpuArg, notice};
use super::fetch::{Blueprint, Described, describe};
use super::fit;
use crate::backend::Precision;
use crate::backend::select::{self, Choice, Options};
use crate::checkpoint::{Format, Weights};
use crate::program::{PAGE_SLOTS, Program};

/// The device that `serve` would take.
const DEVICE: Options = Options {
    choice: Choice::Auto,
    device: None,
    base_kernels: false,
    keep_warm: Duration::ZERO,
    threads: None,
    precision: Precision::Auto,
    fp8_inputs: false,
};

#[derive(clap::Args)]
pub struct Info {
    /// A folder, a Hub repo id or repo@revision
    model: String,
    #[command(flatten)]
    gpu: GpuArg,
}

impl Info {
    pub fn run(self) -> Result<()> {
        let described = describe(&self.model)?;
        let Described { checkpoint, blueprint, recipe, snapshot, .. } = &described;
        let (Sizes { all: bytes, resident }, formats) =
            weights(&described).with_context(|| format!("cannot use {}", self.model))?;
        let state = DecimalBytes((described.program().page_bytes() / PAGE_SLOTS) as u64);
        let (family, context) = match blueprint {
            Blueprint::Model(family, model) => {
                (family.name.into(), Some(format!("{} tokens, at {state} each", model.context)))
            }
            Blueprint::Drafter(kind, _) => (format!("{} drafter", kind.name), None),
        };
        let licence = checkpoint.licence().or(recipe.and_then(|recipe| recipe.licence.clone()));
        let backend = select::open(&Options { device: self.gpu.device, ..DEVICE }, notice)?;
        let runs = match formats.iter().try_for_each(|&format| backend.accepts(described.program(), format)) {
            Ok(()) => format!("yes, on {}", backend.device()),
            Err(reason) => format!("not on {}: {reason:#}", backend.device()),
        };
        let (bytes, memory) = (bytes as u64, backend.free_memory()? as u64);
        let verdict = match [bytes, resident as u64].map(|bytes| fit::verdict(bytes, described.format, memory)) {
            [whole, part] if whole == "no" && part == "yes" => {
                "with weights on disk, as `tensorfold plan` shows".into()
            }
            [whole, _] => whole,
        };
        let downloaded = if checkpoint.has_weights()? { "yes" } else { "no" };
        let lines = [
            ("Model", Some(described.name.clone())),
            ("Family", Some(family)),
            ("Format", Some(list(formats.iter().map(Format::to_string)))),
            ("Size", Some(DecimalBytes(bytes).to_string())),
            ("Context", context),
            ("Licence", licence.or(Some("not stated".into()))),
            ("Terms", recipe.and_then(|recipe| recipe.terms.clone())),
            ("Drafter", recipe.and_then(|recipe| recipe.drafter.clone())),
            ("Downloaded", Some(downloaded.into())),
            ("Runs", Some(runs)),
            ("Fits", Some(format!("{verdict} ({} for models here)", DecimalBytes(memory)))),
            ("Commit", snapshot.as_ref().map(|snapshot| snapshot.commit.clone())),
            ("Folder", Some(checkpoint.dir.display().to_string())),
        ];
        let text: String =
            lines.into_iter().filter_map(|(label, value)| Some(format!("{label:12}{}\n", value?))).collect();
        Ok(io::stdout().write_all(text.as_bytes())?)
    }
}

/// Of the weights.
struct Sizes {
    all: usize,
    /// Those that cannot be left on disk.
    resident: usize,
}

impl Sizes {
    fn of(program: &Program, weights: &dyn Weights) -> Result<Self> {
        let (on_device, experts) = (program.weight_bytes(weights)?, program.expert_bytes(weights)?);
        Ok(Self { all: on_device + program.table_bytes(weights)?, resident: on_device - experts.len() })
    }
}

/// Their sizes and formats: from the files' headers if they are here, which checks each tensor's name and shape, and
/// otherwise from the config.
fn weights(described: &Described) -> Result<(Sizes, HashSet<Format>)> {
    let checkpoint = &described.checkpoint;
    if !checkpoint.has_weights()? {
        // Some drafters' configs do not say that they are packed.
        if let Some(recipe) =
            described.recipe.filter(|recipe| recipe.model_type.is_none() && recipe.format != described.format)
        {
            return Ok((Sizes { all: recipe.bytes as usize, resident: recipe.bytes as usize }, [recipe.format].into()));
        }
        let (formats, outline) = (checkpoint.declared_formats()?.into_iter().collect(), checkpoint.outline()?);
        return Ok((Sizes::of(&described.program().clone().with_bases(&outline)?, &outline)?, formats));
    }
    let weights = checkpoint.weights()?;
    let program = described.program_for(&weights)?.with_bases(&weights)?;
    for vector in &program.vectors {
        vector.read(&weights)?;
    }
    let formats = program.own_matrices().map(|matrix| matrix.format(&weights)).collect::<Result<_>>()?;
    Ok((Sizes::of(&program, &weights)?, formats))
}

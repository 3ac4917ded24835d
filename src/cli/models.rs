//! `tensorfold models`.

use std::io::{self, Write};

use anyhow::Result;
use indicatif::DecimalBytes;

use super::device::{GpuArg, notice};
use super::fit;
use crate::backend::select::memory_for_models;
use crate::checkpoint::Recipe;
use crate::checkpoint::hub::{RepoId, Snapshot};
use crate::models::FAMILIES;

#[derive(clap::Args)]
pub struct Models {
    #[command(flatten)]
    gpu: GpuArg,
}

impl Models {
    pub fn run(self) -> Result<()> {
        let memory = memory_for_models(self.gpu.device.unwrap_or(0), notice)? as u64;
        let width = Recipe::all().iter().map(|recipe| recipe.repo.len()).max().unwrap_or(0) + 2;
        let row = |[model, size, downloaded, fits]: [&str; 4]| {
            format!("{model:width$}  {size:>9}  {downloaded:10}  {fits}\n")
        };
        let mut text = String::new();
        let families = FAMILIES
            .iter()
            .map(|family| (format!("{} (model_type {})", family.name, family.model_type), Some(family.model_type)));
        for (title, model_type) in families.chain([("Drafters".to_owned(), None)]) {
            text += &row([&title, "Size", "Downloaded", "Fits"]);
            for recipe in Recipe::all().iter().filter(|recipe| recipe.model_type.as_deref() == model_type) {
                let downloaded = if Snapshot::is_downloaded(&RepoId::parse(&recipe.repo)?)? { "yes" } else { "no" };
                let fits = fit::verdict(recipe.bytes, recipe.format, memory);
                text +=
                    &row([&format!("  {}", recipe.repo), &DecimalBytes(recipe.bytes).to_string(), downloaded, &fits]);
            }
            text.push('\n');
        }
        text += &format!(
            "This machine has {} for models. Other checkpoints of these families work too, as safetensors in\n\
             bf16, f16, f32, NVFP4, FP8, EXL3 or MLX's formats: `tensorfold info MODEL` checks one without its weights.\n\
             A model with experts may run in less: `tensorfold plan MODEL` says what to leave on disk.\n",
            DecimalBytes(memory)
        );
        Ok(io::stdout().write_all(text.as_bytes())?)
    }
}

//! The named checkpoints of `recipes/`, compiled in.

use std::sync::LazyLock;

use serde::{Deserialize, Deserializer, de};

use super::{AFFINE_BITS, Float, Format, Minifloat, Trellis};

/// In the order that `tensorfold models` lists them.
const FILES: &[&str] = &[
    include_str!("../../recipes/smollm2-135m.toml"),
    include_str!("../../recipes/smollm2-360m.toml"),
    include_str!("../../recipes/smollm2-1.7b.toml"),
    include_str!("../../recipes/llama-3.2-1b.toml"),
    include_str!("../../recipes/llama-3.1-8b.toml"),
    include_str!("../../recipes/qwen3-0.6b.toml"),
    include_str!("../../recipes/qwen3-1.7b.toml"),
    include_str!("../../recipes/qwen3-8b.toml"),
    include_str!("../../recipes/qwen3.8-27b-mlx-4bit.toml"),
    include_str!("../../recipes/qwen3.8-27b-nvfp4.toml"),
    include_str!("../../recipes/qwen3.8-27b-exl3.toml"),
    include_str!("../../recipes/qwen3.8-27b.toml"),
    include_str!("../../recipes/qwen3.8-27b-dflash2.toml"),
    include_str!("../../recipes/qwen3.6-35b-a3b-mlx-4bit.toml"),
    include_str!("../../recipes/qwen3.6-35b-a3b-nvfp4.toml"),
    include_str!("../../recipes/qwen3.6-35b-a3b-exl3.toml"),
    include_str!("../../recipes/qwen3.6-35b-a3b.toml"),
    include_str!("../../recipes/nemotron-3.5-lightning-mlx-4bit.toml"),
    include_str!("../../recipes/nemotron-3.5-lightning-nvfp4.toml"),
    include_str!("../../recipes/nemotron-3.5-lightning.toml"),
    include_str!("../../recipes/gemma-4-26b-a4b-mlx-4bit.toml"),
    include_str!("../../recipes/gemma-4-26b-a4b-nvfp4.toml"),
    include_str!("../../recipes/gemma-4-26b-a4b-exl3.toml"),
    include_str!("../../recipes/gemma-4-26b-a4b.toml"),
    include_str!("../../recipes/gemma-4-26b-a4b-assistant.toml"),
    include_str!("../../recipes/gemma-4-26b-a4b-dflash.toml"),
    include_str!("../../recipes/ternary-bonsai-2-27b.toml"),
    include_str!("../../recipes/qwen3.8-flash-next-mlx-4bit.toml"),
    include_str!("../../recipes/qwen3.8-flash-next-mlx-6bit.toml"),
    include_str!("../../recipes/qwen3.8-flash-next.toml"),
    include_str!("../../recipes/glm-5.3-flash-mlx-4bit.toml"),
    include_str!("../../recipes/glm-5.3-flash.toml"),
    include_str!("../../recipes/glm-5.3-flash-dflash2.toml"),
    include_str!("../../recipes/deepseek-v4-flash-mlx-4bit.toml"),
    include_str!("../../recipes/deepseek-v4-flash.toml"),
    include_str!("../../recipes/deepseek-v4-flash-0731.toml"),
    include_str!("../../recipes/deepseek-v4-flash-dspark.toml"),
    include_str!("../../recipes/deepseek-v4-flash-mtp.toml"),
];

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    pub repo: String,
    /// The branch that the repo id means by itself, where `main` has no weights.
    pub revision: Option<String>,
    /// As in its `config.json`. A drafter that cannot be served by itself has none.
    pub model_type: Option<String>,
    #[serde(deserialize_with = "format_by_name")]
    pub format: Format,
    /// The size of its weight files.
    pub bytes: u64,
    /// Unset where it has not been confirmed. The model card's comes first in any case.
    pub licence: Option<String>,
    /// Set if its licence may forbid some uses, to a warning that points to it. No recipe names such a drafter.
    pub terms: Option<String>,
    /// The repo id of the drafter that `--drafter auto` takes.
    pub drafter: Option<String>,
}

impl Recipe {
    pub fn all() -> &'static [Self] {
        static ALL: LazyLock<Vec<Recipe>> = LazyLock::new(|| {
            FILES.iter().map(|file| toml::from_str(file).expect("a test parses each recipe")).collect()
        });
        &ALL
    }

    /// Like the Hub, this ignores case.
    pub fn find(repo_id: &str) -> Option<&'static Self> {
        Self::all().iter().find(|recipe| recipe.repo.eq_ignore_ascii_case(repo_id))
    }
}

fn format_by_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Format, D::Error> {
    let name = String::deserialize(deserializer)?;
    let packed = AFFINE_BITS.map(|bits| [32, 64, 128].map(|group| Format::Affine { bits, group, scales: Float::Bf16 }));
    let packed = packed.into_iter().flatten().chain(Minifloat::ALL.map(Format::Minifloat));
    let packed = packed.chain(Trellis::all().map(Format::Trellis));
    let mut formats = [Float::Bf16, Float::F16, Float::F32].map(Format::Dense).into_iter().chain(packed);
    formats.find(|format| format.to_string() == name).ok_or_else(|| de::Error::custom("unknown format"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::hub::RepoId;

    #[test]
    fn every_file_is_compiled_in_and_names_known_repos() {
        assert_eq!(Recipe::all().len(), std::fs::read_dir("recipes").unwrap().count());
        for recipe in Recipe::all() {
            RepoId::parse(&recipe.repo).unwrap();
            assert!(std::ptr::eq(Recipe::find(&recipe.repo.to_uppercase()).unwrap(), recipe));
            if let Some(drafter) = &recipe.drafter {
                // A model packed below 4 bits is no smaller a model, so it counts as at 4.
                let bytes = match recipe.format {
                    Format::Affine { bits, .. } if bits < 4 => recipe.bytes * 4 / bits as u64,
                    _ => recipe.bytes,
                };
                let drafter = Recipe::find(drafter).unwrap();
                assert!(drafter.bytes < bytes / 4 && drafter.terms.is_none(), "{}", recipe.repo);
            }
        }
    }
}

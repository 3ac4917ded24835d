//! The model families. Each turns a config into a program, and knows no backend, weight format or request.

mod bonsai;
mod braided;
mod checks;
mod decoder;
mod deepseek;
pub mod drafters;
mod flash_next;
mod gemma4;
mod glm;
mod llama;
mod mixture;
mod nemotron_h;
#[cfg(test)]
mod published;
mod qwen3;
mod qwen3_5;
mod rope;
pub mod vision;

use anyhow::{Context, Result, bail, ensure};

use self::drafters::{Attached, Head};
use self::vision::Tower;
use crate::checkpoint::{Config, ProcessorSettings};
use crate::program::Program;

pub struct Family {
    pub name: &'static str,
    /// The `model_type` of its `config.json`, to which a text-only config may add `_text`.
    pub model_type: &'static str,
    build: fn(&Config, Tensors) -> Result<Model>,
    head: Option<Head>,
    tower: Option<vision::Build>,
}

/// The shape of a checkpoint's tensor, if it has one of that name. It tells a family's layouts apart.
pub type Tensors<'a> = &'a dyn Fn(&str) -> Option<Vec<usize>>;

pub const FAMILIES: &[Family] = &[
    Family { name: "Llama", model_type: "llama", build: llama::build, head: None, tower: None },
    Family { name: "Qwen3", model_type: "qwen3", build: qwen3::build, head: None, tower: None },
    Family {
        name: "Qwen3.5",
        model_type: "qwen3_5",
        build: qwen3_5::build,
        head: Some(drafters::mtp::HEAD),
        tower: Some(vision::QWEN),
    },
    Family {
        name: "Qwen3.5 MoE",
        model_type: "qwen3_5_moe",
        build: qwen3_5::build,
        head: Some(drafters::mtp::HEAD),
        tower: Some(vision::QWEN),
    },
    Family {
        name: "Nemotron-H",
        model_type: "nemotron_h",
        build: nemotron_h::build,
        head: Some(drafters::nemotron_mtp::HEAD),
        tower: None,
    },
    Family { name: "Gemma 4", model_type: "gemma4", build: gemma4::build, head: None, tower: None },
    Family {
        name: "Ternary Bonsai 2",
        model_type: "prism_hadamard_qwen35",
        build: bonsai::build,
        head: None,
        tower: None,
    },
    Family {
        name: "Qwen3.8 Flash Next",
        model_type: "qwen4_exp",
        build: flash_next::build,
        head: Some(drafters::flash_mtp::HEAD),
        tower: Some(vision::QWEN),
    },
    Family {
        name: "GLM-5.3",
        model_type: "glm5_next",
        build: glm::build,
        head: Some(drafters::glm_mtp::HEAD),
        tower: Some(vision::GLM),
    },
    Family {
        name: "DeepSeek-V4",
        model_type: deepseek::MODEL_TYPE,
        build: deepseek::build,
        head: Some(drafters::deepseek::HEAD),
        tower: None,
    },
];

pub struct Model {
    /// Not yet compiled for any weights.
    pub program: Program,
    /// The positions that the model was trained for.
    pub context: usize,
}

impl Family {
    pub fn of(config: &Config) -> Result<&'static Self> {
        let model_type = config.model_type().context("config.json has no model_type")?;
        let usual = match model_type.trim_end_matches("_text") {
            // As one conversion to NVFP4 has it.
            "qwen3_8_flash_next" => "qwen4_exp",
            other => other,
        };
        match FAMILIES.iter().find(|family| family.model_type == usual) {
            Some(family) => Ok(family),
            None => {
                let known: Vec<&str> = FAMILIES.iter().map(|family| family.model_type).collect();
                bail!(
                    "the model family {model_type:?} is not supported; these are: {}. `tensorfold models` lists \
                     checkpoints that work",
                    known.join(", ")
                )
            }
        }
    }

    /// Needs no weights, so a config that cannot be served is refused before they download.
    pub fn build(&self, config: &Config) -> Result<Model> {
        self.build_for(config, &|_| None)
    }

    /// The same model, under the names and conventions of a checkpoint's own tensors.
    pub fn build_for(&self, config: &Config, tensors: Tensors) -> Result<Model> {
        (self.build)(config, tensors).with_context(|| format!("this {} config cannot be served", self.name))
    }

    /// Its vision tower. Like [`Self::build`], it needs no weights.
    pub fn tower(&self, config: &Config, processor: ProcessorSettings, tensors: Tensors) -> Result<Tower> {
        let Some(build) = self.tower else {
            let seeing = Vec::from_iter(FAMILIES.iter().filter(|it| it.tower.is_some()).map(|it| it.name));
            bail!("no images are read for {} models; they are for {}", self.name, seeing.join(", "))
        };
        let (tower, model) = (build(config, processor, tensors)?, self.build(config)?.program);
        let (width, vocabulary) = (model.clone().with_pictures(&[]).given_width(), model.vocabulary());
        ensure!(tower.program.vocabulary() == width, "the tower's out_hidden_size is not the model's {width}");
        ensure!(
            tower.markers.iter().all(|&id| (id as usize) < vocabulary),
            "an image's tokens are past the vocabulary"
        );
        Ok(tower)
    }

    /// The MTP head among a checkpoint's own tensors, if there is one.
    pub fn head_among(&self, config: &Config, tensors: Tensors) -> Result<Option<Attached>> {
        self.head.as_ref().map_or(Ok(None), |head| (head.among)(config, tensors))
    }

    /// The MTP head in a file of its own beside them.
    pub fn head_apart(&self, config: &Config, tensors: Tensors) -> Result<Attached> {
        (self.head.as_ref().with_context(|| format!("{} models have none", self.name))?.apart)(config, tensors)
    }
}

#[cfg(test)]
mod config_tests;
#[cfg(test)]
mod tests;

//! How a checkpoint's own image processor is set.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

use super::json;

pub const PREPROCESSOR_CONFIG: &str = "preprocessor_config.json";
pub const PROCESSOR_CONFIG: &str = "processor_config.json";

/// What is unset takes the family's usual value.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ProcessorSettings {
    pub image_mean: Option<[f32; 3]>,
    pub image_std: Option<[f32; 3]>,
    pub size: Areas,
    pub min_image_tokens: Option<usize>,
    pub max_image_tokens: Option<usize>,
}

/// In pixels, whatever their names say.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Areas {
    pub shortest_edge: Option<usize>,
    pub longest_edge: Option<usize>,
}

impl ProcessorSettings {
    pub fn read(dir: &Path) -> Result<Self> {
        let nested = json::read_if_present::<Value>(&dir.join(PROCESSOR_CONFIG))?.unwrap_or_default();
        if let Some(settings) = nested.get("image_processor") {
            return serde_path_to_error::deserialize(settings).context(PROCESSOR_CONFIG);
        }
        Ok(json::read_if_present(&dir.join(PREPROCESSOR_CONFIG))?.unwrap_or_default())
    }
}

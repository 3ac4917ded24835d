//! Checkpoints: the Hub cache, configs, safetensors, weight formats and recipes. Nothing here knows how weights are
//! used.

mod card;
mod config;
mod generation;
pub mod hub;
pub mod json;
mod minifloat;
mod on_disk;
mod outline;
mod processor;
mod quantize;
mod random;
mod read_ahead;
mod rearranged;
mod recipe;
mod scheme;
mod shards;
mod stored;
mod trellis;
mod weights;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

pub use config::Config;
pub use generation::Generation;
pub use minifloat::{InputScale, Minifloat, Scaling};
pub use on_disk::OnDisk;
pub use outline::Outline;
pub use processor::ProcessorSettings;
pub use quantize::Quantized;
pub use random::RandomWeights;
pub use read_ahead::reading_ahead;
pub use rearranged::{Arrangement, Rearranged};
pub use recipe::Recipe;
use scheme::Scheme;
pub use stored::Stored;
pub use trellis::{Codebook, Trellis};
pub use weights::{AFFINE_BITS, Float, Format, Matrix, Shape, Weights, code};

const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";

/// A folder in the layout of transformers and MLX.
pub struct Checkpoint {
    pub dir: PathBuf,
    pub config: Config,
    pub generation: Generation,
}

impl Checkpoint {
    /// Reads the configs. The weights need not be there yet.
    pub fn open(dir: &Path) -> Result<Self> {
        if dir.is_file() {
            ensure!(dir.extension().is_none_or(|extension| extension != "gguf"), scheme::unsupported("GGUF"));
            bail!("it is a file; give the folder that holds {CONFIG} and the weights");
        }
        ensure!(dir.join(CONFIG).exists(), shards::explain_missing_config(&shards::list(dir)));
        let config = Config::from_json(json::read(&dir.join(CONFIG))?);
        let generation = Generation::read(dir, &config)?;
        Ok(Self { dir: dir.to_owned(), config, generation })
    }

    /// The format of most matrices, from the configs alone. Fails for a format that cannot be read.
    pub fn declared_format(&self) -> Result<Format> {
        Ok(self.scheme()?.format())
    }

    /// That, and those that the configs give to particular layers. One may come more than once.
    pub fn declared_formats(&self) -> Result<Vec<Format>> {
        Ok(self.scheme()?.formats())
    }

    pub fn outline(&self) -> Result<Outline> {
        self.scheme().map(Outline)
    }

    /// As its model card names it.
    pub fn licence(&self) -> Option<String> {
        card::licence(&self.dir)
    }

    /// Whether every weight file is there, sound or not. Fails if their index cannot be read.
    pub fn has_weights(&self) -> Result<bool> {
        shards::are_present(&self.dir)
    }

    /// Maps the weight files and reads their headers.
    pub fn weights(&self) -> Result<Stored> {
        // The configs of some drafters hold little more than their kind.
        let scheme = Some(self.scheme()?).filter(|scheme| scheme.is_quantised() || !self.config.is_attached_drafter());
        let stored = Stored::open(&self.dir, scheme);
        stored.with_context(|| format!("the weights in {} cannot be read", self.dir.display()))
    }

    /// Changes whenever the config or a weight file does. Hashing the weights would take longer than loading them, so
    /// this goes by what the file system records, which a copy does not share.
    pub fn stamp(&self) -> Result<String> {
        let mut stamp = std::fs::read_to_string(self.dir.join(CONFIG))?;
        for name in shards::names(&self.dir)? {
            let file = self.dir.join(&name).metadata()?;
            let changed = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
            stamp += &format!("\n{name} {} {} {changed:?}", file.ino(), file.len());
        }
        Ok(stamp)
    }

    /// Every file that decides what its weights are.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        let beside = [Some(scheme::MODELOPT_CONFIG.into()), shards::side_file(&shards::list(&self.dir)).cloned()];
        let beside = beside.into_iter().flatten().filter(|name: &String| self.dir.join(name).exists());
        let names = [CONFIG.into()].into_iter().chain(beside).chain(shards::names(&self.dir)?);
        Ok(names.map(|name| self.dir.join(name)).collect())
    }

    /// Maps the file of an MTP head, if there is one.
    pub fn side_weights(&self) -> Result<Option<Stored>> {
        let open = |name: &String| Stored::open_side_file(&self.dir.join(name)).context(name.clone());
        shards::side_file(&shards::list(&self.dir)).map(open).transpose()
    }

    fn scheme(&self) -> Result<Scheme> {
        Scheme::read(&self.dir, &self.config)
    }
}

#[cfg(test)]
mod tests;

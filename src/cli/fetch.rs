//! From a MODEL argument to a checkpoint on disk, in two steps, so that a model is refused before its weights download.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::progress::{Meter, Notes};
use crate::checkpoint::hub::{Freshness, RepoId, Snapshot};
use crate::checkpoint::{Checkpoint, Format, Recipe, Stored};
use crate::models::drafters::{Attached, Kind};
use crate::models::{Family, Model};
use crate::program::{KvType, Program};

/// A checkpoint that can be used. Its weights may not be there yet.
pub struct Described {
    /// The last part of its repo id or folder.
    pub name: String,
    pub checkpoint: Checkpoint,
    pub blueprint: Blueprint,
    /// As its config declares it.
    pub format: Format,
    pub recipe: Option<&'static Recipe>,
    /// None for a folder.
    pub snapshot: Option<Snapshot>,
}

/// What a checkpoint's config describes, under the usual names of its tensors.
pub enum Blueprint {
    Model(&'static Family, Model),
    Drafter(&'static Kind, Attached),
}

/// Takes a folder, a repo id or `repo@revision`, and fetches all but the weights. A model that is whole in the cache
/// needs no network.
pub fn describe(model: &str) -> Result<Described> {
    let path = Path::new(model);
    if path.exists() {
        return Described::open(path).with_context(|| format!("cannot use {}", path.display()));
    }
    // A mistyped folder can look like a repo id, so both readings are reported.
    let snapshot = RepoId::parse(model).and_then(|repo| Snapshot::resolve(&repo, Freshness::Cached));
    Described::fetch(snapshot.with_context(|| format!("there is no folder {model:?}, nor can the Hub supply it"))?)
}

impl Described {
    /// Fetches all of a snapshot but its weights.
    pub fn fetch(snapshot: Snapshot) -> Result<Self> {
        let steps = || -> Result<Self> {
            snapshot.fetch_configs(&Notes)?;
            let described = Self::open(&snapshot.dir())?;
            snapshot.fetch_small_files(&Notes)?;
            Ok(described)
        };
        let repo = &snapshot.repo;
        let described = steps().with_context(|| format!("cannot use {repo}"))?;
        Ok(Self { name: repo.name().into(), recipe: Recipe::find(repo.id()), snapshot: Some(snapshot), ..described })
    }

    /// The same model, with its keys and values stored in this type.
    pub fn with_kv_type(mut self, stored: KvType) -> Self {
        if let Blueprint::Model(_, Model { program, .. }) = &mut self.blueprint {
            *program = std::mem::take(program).with_kv_type(stored);
        }
        self
    }

    /// The same drafter, with any sizes that it leaves to its `target`.
    pub fn beside(mut self, target: &Self) -> Result<Self> {
        if let Blueprint::Drafter(kind, attached) = &mut self.blueprint {
            self.checkpoint.config = Kind::config_beside(&self.checkpoint.config, &target.checkpoint.config);
            *attached = kind.build_for(&self.checkpoint.config, &|_| None)?;
        }
        Ok(self)
    }

    /// Downloads the weights that are missing, showing progress on standard error.
    pub fn fetch_weights(&self) -> Result<()> {
        let Some(snapshot) = &self.snapshot else { return Ok(()) };
        let meter = Meter::new(snapshot.repo.to_string());
        snapshot.fetch_weights(&meter).with_context(|| format!("cannot download {}", snapshot.repo))
    }

    /// Fails for a drafter that cannot run by itself.
    pub fn model(&self) -> Result<(&'static Family, &Model)> {
        match &self.blueprint {
            Blueprint::Model(family, model) => Ok((family, model)),
            Blueprint::Drafter(kind, _) => bail!(
                "{} is a {} drafter, not a model. Name the model that it was made for, and this with --drafter",
                self.name,
                kind.name
            ),
        }
    }

    pub fn program(&self) -> &Program {
        match &self.blueprint {
            Blueprint::Model(_, Model { program, .. }) | Blueprint::Drafter(_, Attached { program, .. }) => program,
        }
    }

    /// The program in the layout that its weights turn out to have.
    pub fn program_for(&self, weights: &Stored) -> Result<Program> {
        let (config, tensors) = (&self.checkpoint.config, |name: &str| weights.shape(name));
        Ok(match self.blueprint {
            Blueprint::Model(family, _) => {
                family.build_for(config, &tensors)?.program.with_kv_type(self.program().kv_type())
            }
            Blueprint::Drafter(kind, _) => kind.build_for(config, &tensors)?.program,
        })
    }

    fn open(dir: &Path) -> Result<Self> {
        let checkpoint = Checkpoint::open(dir)?;
        let config = &checkpoint.config;
        // The family comes first: another format is no help for a family that cannot be served.
        let blueprint = match Kind::of(config) {
            Some(kind) => Blueprint::Drafter(kind, kind.build_for(config, &|_| None)?),
            None => Family::of(config).and_then(|family| Ok(Blueprint::Model(family, family.build(config)?)))?,
        };
        let format = checkpoint.declared_format()?;
        Ok(Self { name: folder_name(dir)?, checkpoint, blueprint, format, recipe: None, snapshot: None })
    }
}

fn folder_name(dir: &Path) -> Result<String> {
    // `.` and `..` have no name of their own, but a link's name is the one that its user knows.
    let named = if dir.file_name().is_some() { dir.to_owned() } else { dir.canonicalize()? };
    Ok(named.file_name().map_or("model".into(), |name| name.to_string_lossy().into_owned()))
}

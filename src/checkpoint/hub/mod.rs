//! Checkpoints on the Hugging Face Hub, and in its cache.
//!
//! A [`Snapshot`] is tied to one commit and fills in three steps: the configs, which are enough to refuse a model; the
//! other small files; and the weights. So a snapshot with its weights is whole, and needs no network.

mod cache;
mod client;
mod download;
mod downloaded;
mod partial;
mod repo;
mod settings;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::card::CARD;
use super::processor::{PREPROCESSOR_CONFIG, PROCESSOR_CONFIG};
use super::scheme::MODELOPT_CONFIG;
use super::{CONFIG, Config, GENERATION_CONFIG, json, shards};
use cache::RepoCache;
use client::{Client, RemoteFile};
use download::Download;
pub use download::Progress;
pub use downloaded::Downloaded;
pub use repo::RepoId;
use settings::Settings;

const TOKENIZER: &str = "tokenizer.json";
const CONFIGS: &[&str] = &[CONFIG, GENERATION_CONFIG, MODELOPT_CONFIG];
const CHAT_FILES: &[&str] =
    &[TOKENIZER, "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"];
/// A snapshot is whole without them.
const EXTRAS: [&str; 3] = [CARD, PREPROCESSOR_CONFIG, PROCESSOR_CONFIG];

/// What to do when a revision is whole in the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    /// Use it, with no request.
    Cached,
    /// Ask the Hub whether it has moved.
    Latest,
}

pub struct Snapshot {
    pub repo: RepoId,
    pub commit: String,
    cache: RepoCache,
    /// None if the cache alone is used.
    remote: Option<Remote>,
}

struct Remote {
    client: Client,
    files: Vec<RemoteFile>,
}

impl Snapshot {
    /// Settles the commit, and downloads nothing.
    pub fn resolve(repo: &RepoId, freshness: Freshness) -> Result<Self> {
        let settings = Settings::from_env()?;
        let cached = Self::cached(&settings, repo);
        if settings.offline {
            let cache = settings.cache.display();
            return cached.with_context(|| format!("it is not in the cache at {cache}, and HF_HUB_OFFLINE is set"));
        }
        let cache = match cached {
            Some(cached) if freshness == Freshness::Cached && cached.is_whole() => return Ok(cached),
            Some(cached) => cached.cache,
            None => RepoCache::new(&settings.cache, repo),
        };
        let client = Client::new(&settings, repo);
        let commit = client.commit()?;
        let files = client.files(&commit)?;
        Ok(Self { repo: repo.clone(), commit, cache, remote: Some(Remote { client, files }) })
    }

    /// Whether a revision is whole in the cache. Makes no request.
    pub fn is_downloaded(repo: &RepoId) -> Result<bool> {
        Ok(Self::cached(&Settings::from_env()?, repo).is_some_and(|cached| cached.is_whole()))
    }

    pub fn dir(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    pub fn fetch_configs(&self, progress: &dyn Progress) -> Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        ensure!(remote.file(CONFIG).is_some(), shards::explain_missing_config(&remote.names()));
        self.download(remote, CONFIGS.iter().filter_map(|name| remote.file(name)).collect(), progress)
    }

    /// The tokenizer, the chat template, the image settings, the model card and the index of the weights.
    pub fn fetch_small_files(&self, progress: &dyn Progress) -> Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        let sharded = remote.file(shards::SINGLE).is_none();
        ensure!(!sharded || remote.file(shards::INDEX).is_some(), shards::explain_absence(&remote.names()));
        ensure!(
            remote.file(TOKENIZER).is_some() || borrows_tokenizer(&self.dir()),
            "it has no {TOKENIZER}, and other tokenizer files are not supported"
        );
        let names = CHAT_FILES.iter().copied().chain(EXTRAS).chain(sharded.then_some(shards::INDEX));
        self.download(remote, names.filter_map(|name| remote.file(name)).collect(), progress)?;
        // An earlier commit that is whole stays in use until this one is.
        if self.cache.commit().is_none_or(|earlier| !is_whole(&self.cache, &earlier)) {
            self.cache.set_commit(&self.commit)?;
        }
        Ok(())
    }

    /// Comes after the other steps.
    pub fn fetch_weights(&self, progress: &dyn Progress) -> Result<()> {
        let Some(remote) = &self.remote else {
            ensure!(self.is_whole(), "only part of it is in the cache, and HF_HUB_OFFLINE is set");
            return Ok(());
        };
        let files = self.weight_files(remote)?;
        // An MTP head's file goes first, so that a snapshot which is whole has it.
        let side = shards::side_file(&remote.names()).and_then(|name| remote.file(name));
        self.download(remote, side.into_iter().collect(), progress)?;
        self.download(remote, files, progress)?;
        self.cache.set_commit(&self.commit)
    }

    /// A download under the repository's former name serves too.
    fn cached(settings: &Settings, repo: &RepoId) -> Option<Self> {
        let under = |name: &RepoId| {
            let cache = RepoCache::new(&settings.cache, name);
            let snapshot = Self { repo: repo.clone(), commit: cache.commit()?, cache, remote: None };
            snapshot.dir().join(CONFIG).exists().then_some(snapshot)
        };
        let found = [Some(repo.clone()), repo.former()].into_iter().flatten().filter_map(|name| under(&name));
        found.min_by_key(|snapshot| !snapshot.is_whole())
    }

    fn is_whole(&self) -> bool {
        is_whole(&self.cache, &self.commit)
    }

    fn weight_files<'a>(&self, remote: &'a Remote) -> Result<Vec<&'a RemoteFile>> {
        if let Some(single) = remote.file(shards::SINGLE) {
            return Ok(vec![single]);
        }
        let listed = |name: &String| {
            remote.file(name).with_context(|| format!("{} names {name}, which the repository lacks", shards::INDEX))
        };
        shards::names(&self.dir())?.iter().map(listed).collect()
    }

    fn download(&self, remote: &Remote, files: Vec<&RemoteFile>, progress: &dyn Progress) -> Result<()> {
        Download { client: &remote.client, cache: &self.cache, commit: &self.commit, progress }.run(files)
    }
}

impl Remote {
    fn file(&self, name: &str) -> Option<&RemoteFile> {
        self.files.iter().find(|file| file.name == name)
    }

    fn names(&self) -> Vec<String> {
        self.files.iter().map(|file| file.name.clone()).collect()
    }
}

fn borrows_tokenizer(dir: &Path) -> bool {
    json::read(&dir.join(CONFIG)).is_ok_and(|json| Config::from_json(json).is_attached_drafter())
}

fn is_whole(cache: &RepoCache, commit: &str) -> bool {
    let dir = cache.snapshot(commit);
    let present = |name: &str| dir.join(name).exists();
    // Python fetches files in any order, or only some, but it records which ones there are.
    let recorded = cache.recorded_names(commit);
    let mut optional =
        recorded.iter().filter(|name| CONFIGS.contains(&name.as_str()) || CHAT_FILES.contains(&name.as_str()));
    present(CONFIG)
        && (present(TOKENIZER) || borrows_tokenizer(&dir))
        && shards::are_present(&dir).unwrap_or(false)
        && optional.all(|name| present(name))
}

//! What is in the Hub cache, and which files there a download made.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::partial::is_hash;
use super::repo::{RepoId, is_commit};
use super::settings::Settings;
use super::{CHAT_FILES, CONFIGS, EXTRAS, shards};

/// A repository's folder, whoever filled it and however far.
pub struct Downloaded {
    /// `owner/name`, as the folder spells it.
    pub id: String,
    pub folder: PathBuf,
    locks: PathBuf,
}

impl Downloaded {
    /// The cache, and its models in order.
    pub fn all() -> Result<(PathBuf, Vec<Self>)> {
        let root = Settings::from_env()?.cache;
        let found = fs::read_dir(&root).into_iter().flatten().flatten().filter_map(|entry| {
            let name = entry.file_name().into_string().ok()?;
            let id = name.strip_prefix("models--")?.replace("--", "/");
            RepoId::parse(&id).ok().map(|_| Self { id, folder: entry.path(), locks: root.join(".locks").join(name) })
        });
        let mut all: Vec<Self> = found.collect();
        all.sort_by(|a, b| a.id.cmp(&b.id));
        Ok((root, all))
    }

    /// Whether a process holds the lock of one of its files.
    pub fn is_in_progress(&self) -> bool {
        let locks = fs::read_dir(&self.locks).into_iter().flatten().flatten();
        let mut opened = locks.filter(|lock| lock.path().is_file()).filter_map(|lock| File::open(lock.path()).ok());
        opened.any(|lock| matches!(lock.try_lock(), Err(TryLockError::WouldBlock)))
    }

    /// Whether this program or Python's made what is at `path` within the folder.
    pub fn is_own_file(&self, path: &Path) -> bool {
        let (Some(parts), file) =
            (path.iter().map(|part| part.to_str()).collect::<Option<Vec<_>>>(), self.folder.join(path))
        else {
            return false;
        };
        let size = file.symlink_metadata().ok().filter(|about| about.is_file()).map(|about| about.len());
        match parts[..] {
            ["blobs", name] => is_hash(name.strip_suffix(".incomplete").unwrap_or(name)),
            ["refs", _, ..] => {
                size.is_some_and(|size| size < 64) && fs::read_to_string(file).is_ok_and(|text| is_commit(text.trim()))
            }
            ["trees", name] => name.strip_suffix(".json").is_some_and(is_commit),
            [".no_exist", commit, _, ..] => is_commit(commit) && size == Some(0),
            ["snapshots", commit, .., name] if is_commit(commit) => match fs::read_link(file) {
                Ok(target) => target.parent().is_some_and(|folder| folder.ends_with("blobs")),
                // Where a file system has no links, the blob itself is here.
                Err(_) => {
                    name.ends_with(".safetensors")
                        || [CONFIGS, CHAT_FILES, &EXTRAS, &[shards::INDEX]].concat().contains(&name)
                }
            },
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_links_every_file_that_is_fetched_counts_as_its_own() {
        let dir = tempfile::tempdir().unwrap();
        let downloaded = Downloaded { id: "a/b".into(), folder: dir.path().into(), locks: PathBuf::new() };
        let snapshot = Path::new("snapshots").join("0".repeat(40));
        fs::create_dir_all(dir.path().join(&snapshot)).unwrap();
        let is_own = |name: &str| {
            fs::write(dir.path().join(&snapshot).join(name), "{}").unwrap();
            downloaded.is_own_file(&snapshot.join(name))
        };
        for name in [CONFIGS, CHAT_FILES, &EXTRAS, &[shards::INDEX, shards::SINGLE]].concat() {
            assert!(is_own(name), "{name}");
        }
        assert!(!is_own("notes.txt"));
    }
}

//! The disk tier: prefixes as files, so that they outlive the device's memory and the process. Files are read and
//! written on other threads, and whatever goes wrong with one is a miss.

mod entry;
mod index;
mod saved;
mod writer;

use std::collections::VecDeque;
use std::fs::{self, DirBuilder, DirEntry};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, TrySendError, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{Builder, JoinHandle};

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::cache::{Cache, Keeping};
use crate::program::{Holding, PAGE_SLOTS, Runner};
pub use entry::Contents;
use entry::{HEADER_BYTES, Key, Name};
use index::Index;
pub use index::Stop;
pub use saved::SavedPrefixes;
use writer::{Chore, Writer};

/// The format's version. Other folders beside it are left alone.
const VERSION: &str = "prefixes-v1";
const MODEL_FILE: &str = "model.txt";
/// Exported entries that may wait for the writer, and entries that are read at once.
const WRITES_AHEAD: usize = 4;
const READS_AHEAD: usize = 8;
/// A prefix whose snapshot is more than this many times its pages is about as quick to compute as to read.
const SNAPSHOT_OVER_PAGES: usize = 8;
/// Prefixes that may wait to be saved. The oldest is dropped for a further one.
const MOST_PENDING: usize = 64;

#[derive(Clone, Debug)]
pub struct Settings {
    pub dir: PathBuf,
    /// Everything that decides the bits of a page: the weights and the arithmetic.
    pub identity: Vec<u8>,
    /// How many devices have a page or a home of the size that is kept, all of which go into its entry.
    pub devices: usize,
    /// For people who look into the folder.
    pub model: String,
    /// For every model in the folder together.
    pub most_bytes: u64,
    /// What is left free on the disk.
    pub spare_bytes: u64,
}

/// What the engine's thread, the writer and the readers share.
struct Folder {
    settings: Settings,
    root: Key,
    /// This model's.
    own: PathBuf,
    index: Mutex<Index>,
    /// How many entries could not be written.
    failures: AtomicU64,
}

pub struct Disk {
    folder: Arc<Folder>,
    keeping: Keeping,
    pending: VecDeque<Vec<u32>>,
    saving: Option<Saving>,
    /// A chore that the writer had no room for.
    held: Option<Chore>,
    writer: Option<(SyncSender<Chore>, JoinHandle<()>)>,
}

struct Saving {
    tokens: Vec<u32>,
    /// The entries still to write, with their indices, the next one last.
    missing: Vec<(usize, Stop)>,
    /// The folder's when it began. After another, exporting the rest would be in vain.
    failures: u64,
}

/// Entries as they are read, in order. It ends early at one that is damaged or gone.
pub type Restore = Receiver<(Stop, Contents)>;

impl Disk {
    pub fn open(settings: Settings, keeping: Keeping) -> Result<Self> {
        let [page_bytes, home_bytes] = [keeping.page_bytes, keeping.home_bytes].map(|bytes| bytes * settings.devices);
        let (root, keeping) = (Key::root(&settings.identity), Keeping { page_bytes, home_bytes, ..keeping });
        let own = settings.dir.join(VERSION).join(format!("{:032x}", root.0));
        let folder = Arc::new(Folder { settings, root, own, index: Mutex::default(), failures: AtomicU64::new(0) });
        let (writer, (chores, received)) = (Writer::new(folder.clone()), sync_channel(WRITES_AHEAD));
        let thread = Builder::new().name("disk".into()).spawn(move || writer.run(&received));
        let writer = Some((chores, thread.context("starting the disk's thread")?));
        Ok(Self { folder, keeping, pending: VecDeque::new(), saving: None, held: None, writer })
    }

    /// Starts to read the longest prefix of `tokens` that is here, from the page of `stored` on, unless that saves
    /// less than a page.
    pub fn restore(&self, tokens: &[u32], stored: usize) -> Option<Restore> {
        let (mut stops, mut tails) = self.folder.index().follow(self.folder.root, tokens);
        let paged = if self.keeping.needs_snapshots { 0 } else { stops.len() * PAGE_SLOTS };
        let tail = tails.pop().filter(|tail| tail.position > paged);
        let end = tail.map_or(paged, |tail| tail.position);
        if end < stored + PAGE_SLOTS {
            return None;
        }
        stops.retain(|stop| (stored + 1..=end).contains(&stop.position));
        stops.extend(tail);
        let (folder, (sender, restore)) = (self.folder.clone(), sync_channel(READS_AHEAD));
        let most_bytes = (HEADER_BYTES + self.keeping.page_bytes + self.keeping.home_bytes) as u64;
        let read = move || {
            for stops in stops.chunks(READS_AHEAD) {
                let read: Vec<_> = stops.par_iter().map(|stop| stop.name.read(&folder.own, most_bytes)).collect();
                for (&stop, contents) in stops.iter().zip(read) {
                    let contents = match contents {
                        Ok(Some(contents)) => contents,
                        Ok(None) => return folder.remove(stop.name),
                        Err(_) => return folder.index().remove(stop.name),
                    };
                    if sender.send((stop, contents)).is_err() {
                        return;
                    }
                }
            }
        };
        Builder::new().name("restore".into()).spawn(read).ok().map(|_| restore)
    }

    /// For an entry that was read whole, and that the runner would not take.
    pub fn discard(&self, stop: Stop) {
        self.folder.remove(stop.name);
    }

    /// Has a prefix that the cache can resume saved, bit by bit, in later calls of [`Self::work`].
    pub fn save(&mut self, tokens: Vec<u32>) {
        let (pages, home) = (tokens.len().div_ceil(PAGE_SLOTS) * self.keeping.page_bytes, self.keeping.home_bytes);
        let is_worthwhile = tokens.len() >= PAGE_SLOTS && pages >= home / SNAPSHOT_OVER_PAGES;
        if is_worthwhile && (pages + home) as u64 <= self.folder.settings.most_bytes {
            self.pending.drain(..(self.pending.len() + 1).saturating_sub(MOST_PENDING));
            self.pending.push_back(tokens);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.pending.is_empty() && self.saving.is_none() && self.held.is_none()
    }

    pub fn is_overdue(&self) -> bool {
        self.pending.len() > MOST_PENDING / 8
    }

    /// Exports at most one entry. Returns false if the writer is behind.
    pub fn work(&mut self, cache: &Cache, runner: &mut dyn Runner) -> Result<bool> {
        let chore = match self.held.take() {
            Some(held) => Some(held),
            None => self.next_chore(cache, runner)?,
        };
        if let (Some(chore), Some((chores, _))) = (chore, &self.writer)
            && let Err(TrySendError::Full(chore)) = chores.try_send(chore)
        {
            self.held = Some(chore);
        }
        Ok(self.held.is_none())
    }

    fn next_chore(&mut self, cache: &Cache, runner: &mut dyn Runner) -> Result<Option<Chore>> {
        let failures = self.folder.failures.load(Ordering::Relaxed);
        let Some(mut saving) = self.saving.take().filter(|saving| saving.failures == failures) else {
            let Some(tokens) = self.pending.pop_front() else { return Ok(None) };
            let mut stops = index::entries(self.folder.root, &tokens);
            if !self.keeping.needs_snapshots && tokens.len().is_multiple_of(PAGE_SLOTS) {
                stops.pop();
            }
            self.saving = Some(Saving { tokens, missing: stops.iter().copied().enumerate().rev().collect(), failures });
            return Ok(Some(Chore::Begin(stops.iter().map(|stop| stop.name).collect())));
        };
        let index = self.folder.index();
        let next = std::iter::from_fn(|| saving.missing.pop()).find(|(_, stop)| !index.contains(stop.name));
        let Some((at, stop)) = next else {
            // A conversation keeps its first tail, the one before this in case this turn is taken back, and any other
            // that the cache holds current.
            let (_, tails) = index.follow(self.folder.root, &saving.tokens[..saving.tokens.len() - 1]);
            let current = if self.keeping.needs_snapshots { cache.current(&saving.tokens) } else { Vec::new() };
            let between = tails.iter().take(tails.len().saturating_sub(1)).skip(1);
            let between = between.filter(|tail| !current.contains(&tail.position));
            return Ok(Some(Chore::Remove(between.map(|tail| tail.name).collect())));
        };
        drop(index);
        // The cache may have given it up since.
        let hit = cache.find(&saving.tokens);
        if hit.len < saving.tokens.len() {
            return Ok(None);
        }
        let (mut contents, (has_page, has_home)) = (Contents::default(), stop.parts(self.keeping.needs_snapshots));
        if has_page {
            contents.page = runner.export(Holding::Page(hit.pages[(stop.position - 1) / PAGE_SLOTS]))?;
        }
        if let Some(snapshot) = hit.snapshot.filter(|_| has_home) {
            contents.home = runner.export(Holding::Home(snapshot.home))?;
        }
        self.saving = Some(saving);
        Ok(Some(Chore::Write(at, contents)))
    }
}

impl Drop for Disk {
    /// Waits for the entries that the writer has been given.
    fn drop(&mut self) {
        if let Some((chores, thread)) = self.writer.take() {
            drop(chores);
            thread.join().ok();
        }
    }
}

impl Folder {
    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Before each write, since anyone may clear the cache at any time.
    fn create(&self) -> Result<()> {
        if !self.own.is_dir() {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.own)?;
            fs::write(self.own.join(MODEL_FILE), &self.settings.model)?;
        }
        Ok(())
    }

    fn remove(&self, name: Name) {
        self.index().remove(name);
        fs::remove_file(self.own.join(name.file())).ok();
    }
}

/// The files of every model. A link to a folder is not followed, since what is found may be removed.
fn files(dir: &Path) -> impl Iterator<Item = DirEntry> {
    let listed = |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten();
    let models = listed(dir.join(VERSION)).filter(|model| model.file_type().is_ok_and(|kind| kind.is_dir()));
    models.flat_map(move |model| listed(model.path()))
}

//! The flags that say how requests share the device and the disk. None of them changes a reply.

use std::path::PathBuf;
use std::time::Duration;

use crate::backend::Backend;
use crate::backend::allowance::GIB;
use crate::engine::{Budget, CACHE_PARTS, DiskSettings, Keeping, Policy};
use crate::program::PAGE_SLOTS;
use crate::server::archive::Archive;

const MOST_RESPONSE_BYTES: u64 = 1 << 30;

/// A background request that is the oldest of all is starved for no longer.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[command(next_help_heading = "Sharing the device")]
pub struct SharingArgs {
    /// Memory for prefixes that no request is using; 0 keeps none, on disk either [default: what requests leave of a
    /// GPU's; of the host's, a sixth of what models may take, or one context if that is more]
    #[arg(long, value_name = "GIB", value_parser = bytes)]
    pub prompt_cache_gib: Option<u64>,
    /// Keep no more prefixes in memory than N conversations that fill the context would take
    #[arg(long, value_name = "N")]
    checkpoint_slots: Option<usize>,
    /// The most requests that run at once, or `auto` for as many as fit
    #[arg(long, value_name = "N", default_value = "auto", value_parser = count_or_auto)]
    parallel: std::option::Option<usize>,
    /// While replies stream, the time that they get for each unit spent on prompts; 0 fills prompts at full speed
    #[arg(long, value_name = "F", default_value = "0.1", value_parser = super::device::up_to(100.0))]
    decode_share: f32,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Prefixes on disk")]
pub struct DiskArgs {
    #[command(flatten)]
    folder: FolderArgs,
    /// The most that prefixes take in that folder, over all models; 0 writes none
    #[arg(long, value_name = "GIB", default_value = "16", value_parser = bytes)]
    spill_gib: u64,
    /// What is left free on that folder's disk
    #[arg(long, alias = "learn-min-free-gib", value_name = "GIB", default_value = "5", value_parser = bytes)]
    min_free_gib: u64,
    // The original's later way to ask for a disk tier, which it keeps apart from `--snapshot-dir`.
    #[arg(long, hide = true)]
    learn: bool,
    #[arg(long, hide = true)]
    learn_dir: Option<PathBuf>,
    #[arg(long, hide = true, value_parser = bytes)]
    learn_gib: Option<u64>,
}

#[derive(clap::Args)]
pub struct FolderArgs {
    /// Where prefixes and stored responses outlive the process, or `none` [default: ~/.cache/tensorfold/prefix-snapshots]
    #[arg(long, global = true, value_name = "DIR", env = "TENSORFOLD_SNAPSHOT_DIR")]
    snapshot_dir: Option<PathBuf>,
}

impl SharingArgs {
    /// `budget` has the sizes of the model's state, its drafter's included.
    pub fn policy(&self, backend: &dyn Backend, budget: Budget, needs_snapshots: bool, context: usize) -> Policy {
        let one_context = context.div_ceil(PAGE_SLOTS) * budget.page + 4 * budget.sequence;
        let usual =
            if backend.shares_host_memory() { (budget.free / CACHE_PARTS).max(one_context) } else { usize::MAX };
        let limits = [
            self.prompt_cache_gib.map(|bytes| bytes as usize),
            self.checkpoint_slots.map(|slots| slots.saturating_mul(one_context)),
        ];
        let most_bytes = limits.into_iter().flatten().min().unwrap_or(usual);
        Policy {
            keeping: Keeping { needs_snapshots, page_bytes: budget.page, home_bytes: budget.sequence, most_bytes },
            disk: None,
            parallel: self.parallel,
            decode_share: f64::from(self.decode_share),
            patience: Some(PATIENCE),
        }
    }
}

impl DiskArgs {
    /// None if the disk tier is off.
    pub fn settings(&self, model: &str, identity: String, devices: usize) -> Option<DiskSettings> {
        // State lies rank by rank, so another count of them cannot read it.
        let identity = if devices == 1 { identity } else { format!("{identity}\n{devices} ranks") };
        let ((dir, most_bytes), identity) = (self.tier()?, identity.into_bytes());
        Some(DiskSettings { dir, identity, devices, model: model.into(), most_bytes, spare_bytes: self.min_free_gib })
    }

    /// Where stored responses go, unless the disk tier is off.
    pub fn archive(&self) -> Option<Archive> {
        let (dir, most_bytes) = self.tier()?;
        Some(Archive::new(&dir, most_bytes.min(MOST_RESPONSE_BYTES), self.min_free_gib))
    }

    /// Its folder and its size.
    fn tier(&self) -> Option<(PathBuf, u64)> {
        let learned = || usual_dir().filter(|_| self.learn || self.learn_gib.is_some());
        let dir = self.learn_dir.clone().or_else(|| self.folder.dir()).or_else(learned)?;
        Some((dir, self.learn_gib.unwrap_or(self.spill_gib))).filter(|&(_, most_bytes)| most_bytes > 0)
    }
}

impl FolderArgs {
    /// None for `none`, and for a user with no home.
    pub fn dir(&self) -> Option<PathBuf> {
        self.snapshot_dir.clone().or_else(usual_dir).filter(|dir| dir.as_os_str() != "none")
    }
}

fn usual_dir() -> Option<PathBuf> {
    let xdg = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    Some(xdg.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("tensorfold/prefix-snapshots"))
}

pub fn bytes(gib: &str) -> Result<u64, &'static str> {
    let gib = gib.parse().ok().filter(|gib: &f64| (0.0..=1e9).contains(gib));
    gib.map(|gib| (gib * GIB as f64) as u64).ok_or("not a number of GiB")
}

fn count_or_auto(text: &str) -> Result<Option<usize>, &'static str> {
    match text {
        "auto" => Ok(None),
        count => {
            count.parse().ok().filter(|&count| count > 0).map(Some).ok_or("neither `auto` nor a count of at least 1")
        }
    }
}

//! Whether all ranks have the same files.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use crate::backend::ranks::Team;

const PIECE: u64 = 8 << 20;
/// Reading more than this takes long enough to be mentioned.
const QUICK_BYTES: u64 = 1 << 30;

/// Fails, naming the file, if one differs. They are read only if the ranks have copies, and not the very same files.
pub fn compare(team: &Team, owner: &str, files: &[PathBuf]) -> Result<()> {
    let names = Vec::from_iter(files.iter().map(|file| file.file_name().unwrap_or_default().to_string_lossy()));
    team.agree(&[(&format!("the files of {owner}"), format!("{names:?}"))])?;
    let records = files.iter().map(|file| {
        let record = file.metadata().with_context(|| format!("cannot read {}", file.display()))?;
        Ok((record.len(), record.ino(), record.ctime(), record.ctime_nsec()))
    });
    let records = team.poll(records.collect::<Result<Vec<_>>>())?;
    if records.iter().all(|theirs| *theirs == records[0]) {
        return Ok(());
    }
    if records[0].iter().map(|record| record.0).sum::<u64>() > QUICK_BYTES {
        eprintln!("Comparing the ranks' copies of {owner}.");
    }
    files.iter().zip(names).try_for_each(|(file, name)| {
        let own = digest(file).with_context(|| format!("cannot read {}", file.display()))?;
        team.agree(&[(&format!("{name} of {owner}"), own)])
    })
}

/// It guards against mistakes. The ranks trust each other.
fn digest(path: &Path) -> Result<String> {
    let file = File::open(path)?;
    let len = file.metadata()?.len();
    let pieces = (0..len.div_ceil(PIECE)).into_par_iter().map_init(Vec::new, |bytes, piece| {
        bytes.resize(PIECE.min(len - piece * PIECE) as usize, 0);
        file.read_exact_at(bytes, piece * PIECE).map(|()| xxh3_64(bytes).to_le_bytes())
    });
    Ok(format!("{len} bytes with the hash {:016x}", xxh3_64(&pieces.collect::<Result<Vec<_>, _>>()?.concat())))
}

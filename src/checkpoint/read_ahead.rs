//! Reading weight files into the system's cache ahead of the loader, which otherwise leaves the disk idle while it packs.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::thread;

const READERS: usize = 4;
const PIECE_BYTES: usize = 4 << 20;

/// Runs `load` while other threads read the files in order, unless those are larger than `room`. Only speed depends on
/// the reads, so their errors are left for the loader to meet.
pub fn reading_ahead<T>(paths: &[PathBuf], room: usize, load: impl FnOnce() -> T) -> T {
    let open = |path| File::open(path).and_then(|file| Ok((file.metadata()?.len(), file))).ok();
    let files = Vec::from_iter(paths.iter().filter_map(open));
    if files.iter().map(|(bytes, _)| bytes).sum::<u64>() > room as u64 {
        return load();
    }
    let pieces = files.iter().flat_map(|(bytes, file)| (0..*bytes).step_by(PIECE_BYTES).map(move |at| (file, at)));
    let pieces = Mutex::new(Some(pieces));
    let left = || pieces.lock().unwrap_or_else(PoisonError::into_inner);
    let next = || left().as_mut()?.next();
    let read = || {
        let mut piece = vec![0; PIECE_BYTES];
        while next().is_some_and(|(file, at)| file.read_at(&mut piece, at).is_ok()) {}
    };
    thread::scope(|scope| {
        (0..READERS).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, read)));
        let loaded = load();
        left().take();
        loaded
    })
}

//! A tiny checkpoint with a tower that can be run. Its own is only a placeholder, so the two are joined here.

use std::fs;
use std::path::Path;

use safetensors::SafeTensors;
use tempfile::TempDir;

/// Also has the files of `tests/fixtures/vision/NAME`.
pub fn with_tower(name: &str) -> TempDir {
    let (fixtures, dir) = (Path::new("tests/fixtures"), TempDir::new().unwrap());
    let [base, own] = [fixtures.join(name), fixtures.join("vision").join(name)];
    for entry in [&base, &own].into_iter().flat_map(|folder| fs::read_dir(folder).unwrap()).map(Result::unwrap) {
        fs::write(dir.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    let files = [base.join("model.safetensors"), own.join("tower.safetensors")].map(|file| fs::read(file).unwrap());
    let [model, tower] = files.each_ref().map(|bytes| SafeTensors::deserialize(bytes).unwrap().tensors());
    let tensors = model.into_iter().filter(|(name, _)| !name.contains(".visual.")).chain(tower);
    safetensors::serialize_to_file(tensors, None, &dir.path().join("model.safetensors")).unwrap();
    dir
}

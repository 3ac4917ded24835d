//! Reading a checkpoint's JSON files.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Several times the index of the largest published checkpoint.
const MAX_BYTES: u64 = 64 << 20;

/// Reads a file that holds one JSON object.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let parse = || {
        let bytes = bytes_within(path, MAX_BYTES)?;
        let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0')).context("it is not UTF-8 text")?;
        // Editors on Windows add a byte order mark.
        let text = text.trim_start_matches('\u{feff}');
        let value: Value = serde_json::from_str(text)
            .or_else(|error| serde_json::from_str(&with_tagged_floats(text)).map_err(|_| error))
            .context("it is not valid JSON")?;
        ensure!(value.is_object(), "it does not hold a JSON object");
        Ok(serde_path_to_error::deserialize(value)?)
    };
    parse().with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_if_present<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    path.exists().then(|| read(path)).transpose()
}

/// The whole of a file, unless it is over `max_bytes`. The caller names it in an error.
pub fn bytes_within(path: &Path, max_bytes: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(max_bytes + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= max_bytes, "it is over {} MiB", max_bytes >> 20);
    Ok(bytes)
}

/// Python writes `Infinity` and `NaN` bare, which JSON forbids. This spells them as transformers now does.
fn with_tagged_floats(text: &str) -> String {
    let (mut tagged, mut rest, mut quoted, mut escaped) = (String::new(), text, false, false);
    while let Some(next) = rest.chars().next() {
        if !quoted && let Some(word) = ["Infinity", "-Infinity", "NaN"].iter().find(|word| rest.starts_with(**word)) {
            tagged += &format!(r#"{{"__float__": "{word}"}}"#);
            rest = &rest[word.len()..];
            continue;
        }
        quoted ^= next == '"' && !escaped;
        escaped = next == '\\' && !escaped;
        tagged.push(next);
        rest = &rest[next.len_utf8()..];
    }
    tagged
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn python_s_bare_floats_are_read_and_strings_keep_their_text() {
        let dir = tempfile::TempDir::new().unwrap();
        let path = dir.path().join("config.json");
        std::fs::write(&path, r#"{"a \"NaN\" é\\": [0.0, Infinity], "Infinity": -Infinity, "c": NaN}"#).unwrap();
        let float = |name: &str| json!({"__float__": name});
        let expected =
            json!({"a \"NaN\" é\\": [0.0, float("Infinity")], "Infinity": float("-Infinity"), "c": float("NaN")});
        assert_eq!(read::<Value>(&path).unwrap(), expected);

        std::fs::write(&path, r#"{"a": Infinityy}"#).unwrap();
        assert!(format!("{:#}", read::<Value>(&path).unwrap_err()).contains("not valid JSON"));
    }
}

//! Where the running binary was installed from, by cargo's own record beside it.

use std::fs;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;

use super::NAME;

/// As cargo records it, whichever protocol it used.
const CRATES_IO: &str = "https://github.com/rust-lang/crates.io-index";

#[derive(Debug, PartialEq, Eq)]
pub enum Origin {
    Git {
        url: String,
        tag: Option<String>,
        /// The folder above `bin`.
        root: PathBuf,
    },
    /// Any other, with what its user does to update it.
    Other(String),
}

impl Origin {
    /// `binary` has no links left in it.
    pub fn of(binary: &Path) -> Self {
        if binary.components().any(|part| part.as_os_str() == "Cellar") {
            return Self::Other(format!("This copy came from Homebrew. Update it with `brew upgrade {NAME}`."));
        }
        let root = binary.parent().filter(|bin| bin.ends_with("bin")).and_then(Path::parent);
        root.and_then(|root| Self::from_source(&recorded_source(root)?, root)).unwrap_or_else(|| {
            Self::Other(
                "This copy was not installed by cargo or Homebrew. Replace it with the binary or the image of a newer \
                 release, or in a checkout run `git pull && cargo build --release`."
                    .into(),
            )
        })
    }

    /// From cargo's name for one, such as `git+URL?tag=TAG#COMMIT`.
    fn from_source(source: &str, root: &Path) -> Option<Self> {
        let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let install = format!("cargo install --locked --root {}", quoted(&root.to_string_lossy()));
        Some(match source.split_once('+')? {
            ("git", rest) => {
                let address = rest.split('#').next()?;
                let (url, query) = address.split_once('?').unwrap_or((address, ""));
                Self::Git { url: url.into(), tag: query.strip_prefix("tag=").map(decoded), root: root.into() }
            }
            ("path", url) => Self::Other(format!(
                "This copy was built from a folder. Bring that up to date, and run `{install} --path {}`.",
                quoted(&decoded(url.strip_prefix("file://")?))
            )),
            (_, url) => {
                // On another registry, the name may be another package's.
                let index = if url == CRATES_IO {
                    String::new()
                } else {
                    format!(" --index {}", quoted(source.trim_start_matches("registry+")))
                };
                Self::Other(format!("This copy came from a registry. Update it with `{install}{index} {NAME}`."))
            }
        })
    }
}

/// Each key of the record is `NAME VERSION (SOURCE)`.
fn recorded_source(root: &Path) -> Option<String> {
    let record: toml::Table = fs::read_to_string(root.join(".crates.toml")).ok()?.parse().ok()?;
    let own = record.get("v1")?.as_table()?.keys().find(|package| package.split(' ').next() == Some(NAME))?;
    Some(own.split_once(" (")?.1.strip_suffix(')')?.into())
}

/// As a shell takes it.
fn quoted(word: &str) -> String {
    let is_plain = word.chars().all(|character| character.is_alphanumeric() || "/._-".contains(character));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_source_gives_its_own_way_to_update() {
        let of = |source| Origin::from_source(source, Path::new("/opt")).unwrap();
        let git =
            |tag: Option<&str>| Origin::Git { url: "file:///a".into(), tag: tag.map(Into::into), root: "/opt".into() };
        assert_eq!(of("git+file:///a?tag=v1.2.3%2Bx#abc"), git(Some("v1.2.3+x")));
        assert_eq!([of("git+file:///a?branch=main#abc"), of("git+file:///a#abc")], [git(None), git(None)]);
        for (origin, command) in [
            (of("path+file:///a%20b/it's"), r"--root /opt --path '/a b/it'\''s'`"),
            (of("sparse+https://registry.example/"), "--index 'sparse+https://registry.example/' tensorfold`"),
            (
                of("registry+https://github.com/rust-lang/crates.io-index"),
                "`cargo install --locked --root /opt tensorfold`",
            ),
            (Origin::of(Path::new("/opt/homebrew/Cellar/tensorfold/1.0.0/bin/tensorfold")), "brew upgrade"),
            (Origin::of(Path::new("/a/target/release/tensorfold")), "git pull"),
        ] {
            assert!(matches!(&origin, Origin::Other(advice) if advice.contains(command)), "{origin:?}");
        }
    }
}

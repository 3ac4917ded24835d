//! `tensorfold update`: the newest stable tag of the git source that this copy came from. Nothing else looks for one.

mod origin;

use std::env;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use semver::Version;

use origin::Origin;

const NAME: &str = env!("CARGO_PKG_NAME");

#[derive(clap::Args)]
pub struct Update {
    /// Only say whether there is a newer release
    #[arg(long)]
    check: bool,
    /// Install the newest release even if this copy is no older
    #[arg(long, conflicts_with = "check")]
    force: bool,
}

impl Update {
    pub fn run(&self) -> Result<()> {
        let binary = env::current_exe().and_then(|path| path.canonicalize()).context("cannot find this binary")?;
        let say = |line: String| Ok(writeln!(io::stdout(), "{line}")?);
        let (url, tag, root) = match Origin::of(&binary) {
            Origin::Git { url, tag, root } => (url, tag, root),
            Origin::Other(advice) if self.check => return say(advice),
            Origin::Other(advice) => bail!("nothing was updated. {advice}"),
        };
        // A tag may be ahead of the version in its own manifest.
        let own = tag.iter().filter_map(|tag| stable(tag)).fold(env!("CARGO_PKG_VERSION").parse()?, Version::max);
        let tags = list_tags(&url)?;
        let (newest, tag) = newest_stable(&tags).context("its git source has no tag of a release, such as v1.2.3")?;
        if newest <= own && !self.force {
            return say(format!("{NAME} {own} is up to date: the newest release is {newest}."));
        }
        if self.check {
            return say(format!("{NAME} {newest} is newer than this {own}. `{NAME} update` installs it."));
        }
        install(&url, tag, &root).with_context(|| format!("cannot install {tag}, so {own} stays"))?;
        say(format!("Installed {NAME} {newest}. A server that is running keeps {own} until it is started again."))
    }
}

/// A line for each, of its commit and its full name.
fn list_tags(url: &str) -> Result<String> {
    let listing =
        Command::new("git").args(["ls-remote", "--tags", "--refs", "--", url]).stderr(Stdio::inherit()).output();
    let listing = listing.context("cannot run git, which lists the releases")?;
    ensure!(listing.status.success(), "git could not list the tags of the source that this copy came from");
    Ok(String::from_utf8_lossy(&listing.stdout).into())
}

fn newest_stable(listing: &str) -> Option<(Version, &str)> {
    let tags = listing.lines().filter_map(|line| Some(line.split_once("\trefs/tags/")?.1));
    tags.filter_map(|tag| Some((stable(tag)?, tag))).max()
}

fn stable(tag: &str) -> Option<Version> {
    Version::parse(tag.strip_prefix('v').unwrap_or(tag)).ok().filter(|version| version.pre.is_empty())
}

/// Cargo replaces the binary only once the new one is built.
fn install(url: &str, tag: &str, root: &Path) -> Result<()> {
    let mut cargo = Command::new("cargo");
    cargo.args(["install", "--locked", "--force", "--git", url, "--tag", tag, NAME, "--root"]).arg(root);
    // The folder that this was called in may pin another toolchain.
    let status = cargo.current_dir(root).status().context("cannot run cargo")?;
    ensure!(status.success(), "cargo failed");
    Ok(())
}

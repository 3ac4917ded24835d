//! `tensorfold pull`.

use std::io::{self, Write};

use anyhow::{Context, Result};

use super::fetch::Described;
use crate::checkpoint::Recipe;
use crate::checkpoint::hub::{Freshness, RepoId, Snapshot};

#[derive(clap::Args)]
pub struct Pull {
    /// Hub repo ids, each as owner/name or owner/name@revision
    #[arg(required = true, value_name = "REPO")]
    repos: Vec<String>,
    /// Leave out the drafter that a model's recipe names
    #[arg(long)]
    no_drafts: bool,
}

impl Pull {
    pub fn run(self) -> Result<()> {
        let repos = self.repos()?;
        // Every refusal comes before the first long download.
        let describe = |repo| {
            Described::fetch(Snapshot::resolve(repo, Freshness::Latest).with_context(|| format!("cannot pull {repo}"))?)
        };
        let models = repos.iter().map(describe).collect::<Result<Vec<_>>>()?;
        for (repo, described) in repos.iter().zip(models) {
            if let Some(terms) = described.recipe.and_then(|recipe| recipe.terms.as_ref()) {
                eprintln!("{repo}: {terms}");
            }
            described.fetch_weights()?;
            writeln!(io::stdout(), "{repo} is in {}", described.checkpoint.dir.display())?;
        }
        Ok(())
    }

    /// Those asked for and their drafters, each once.
    fn repos(&self) -> Result<Vec<RepoId>> {
        let mut repos = Vec::new();
        for text in &self.repos {
            let repo = RepoId::parse(text).with_context(|| format!("cannot pull {text:?}"))?;
            let drafter = Recipe::find(repo.id()).and_then(|recipe| recipe.drafter.as_deref());
            let drafter = drafter.filter(|_| !self.no_drafts).map(RepoId::parse).transpose()?;
            for repo in [repo].into_iter().chain(drafter) {
                if !repos.contains(&repo) {
                    repos.push(repo);
                }
            }
        }
        Ok(repos)
    }
}

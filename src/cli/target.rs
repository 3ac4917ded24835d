//! What `verify` and `run` talk to: a running server, or a model that they serve for themselves.

use anyhow::Result;
use clap::ArgMatches;

use super::client::{Client, is_url};
use super::load::ModelArgs;
use super::refuse_flags_of;
use super::serve::{self, Background};

#[derive(clap::Args)]
pub struct Target {
    /// Bearer token, for a URL
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    #[command(flatten)]
    model: ModelArgs,
}

impl Target {
    /// For the subcommand's `model` argument.
    pub fn describe(model: clap::Arg) -> clap::Arg {
        model.value_name("MODEL|URL").help("A running server's URL, or a folder, repo id or repo@revision to serve")
    }

    /// With any server of its own, which must be kept for as long as the client is used.
    pub fn connect(&self, flags: &ArgMatches) -> Result<(Client, Option<Background>)> {
        let target = &self.model.model;
        if is_url(target) {
            refuse_flags_of::<ModelArgs>(flags, "a URL, whose server is already set up")?;
            return Ok((Client::new(target, self.api_key.as_deref())?, None));
        }
        let server = serve::start(&self.model)?;
        Ok((Client::new(&server.url, self.api_key.as_deref())?, Some(server)))
    }
}

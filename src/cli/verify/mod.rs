//! `tensorfold verify`: a user's own audit of the equalities, through the HTTP API.

mod audit;
mod cases;
#[cfg(test)]
mod tests;

use anyhow::Result;
use clap::ArgMatches;

use super::client::MAX_STREAMS;
use super::device::within;
use super::target::Target;

#[derive(clap::Args)]
pub struct Verify {
    /// Requests sent at once, to compare with each alone
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = within(2..=MAX_STREAMS as u64))]
    streams: usize,
    /// Tokens in each reply, as far as the context allows
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = within(2..))]
    tokens: usize,
    #[command(flatten)]
    target: Target,
}

impl Verify {
    pub fn run(&self, flags: &ArgMatches) -> Result<()> {
        let (client, _server) = self.target.connect(flags)?;
        audit::run(&client, self.streams, self.tokens, &mut std::io::stdout())
    }
}

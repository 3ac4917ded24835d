//! `tensorfold bench`: a server as its clients see it, or a model's rounds on this device.

mod rounds;
mod url;

use anyhow::Result;
use clap::ArgMatches;

use super::client::{MAX_STREAMS, is_url};
use super::device::within;
use super::refuse_flags_of;

#[derive(clap::Args)]
pub struct Bench {
    /// The URL of an OpenAI-compatible server, or a folder, a repo id or repo@revision
    #[arg(value_name = "URL|MODEL")]
    target: String,
    /// How many streams run together
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "1")]
    #[arg(value_parser = within(1..=MAX_STREAMS as u64))]
    streams: Vec<usize>,
    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    url: url::UrlArgs,
    #[command(flatten)]
    rounds: rounds::RoundArgs,
}

impl Bench {
    pub fn run(&self, flags: &ArgMatches) -> Result<()> {
        if is_url(&self.target) {
            refuse_flags_of::<rounds::RoundArgs>(flags, "a URL, whose server is already set up")?;
            return url::run(&self.target, &self.url, &self.streams, self.json);
        }
        refuse_flags_of::<url::UrlArgs>(flags, "a MODEL, only to the URL of a server")?;
        rounds::run(&self.target, &self.rounds, &self.streams, self.json)
    }
}

/// Of at least one value.
fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

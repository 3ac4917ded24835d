//! Subcommands, flags and terminal output. Puts the other modules together.

mod bench;
mod cache;
mod client;
mod compiled;
mod device;
mod drafts;
mod fetch;
mod fit;
#[cfg(test)]
mod fixture;
mod info;
mod load;
mod models;
mod placement;
mod plan;
mod progress;
mod pull;
mod ranks;
mod run;
mod serve;
mod sharing;
mod sizing;
mod target;
mod update;
mod verify;
mod vision;
mod ways;

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, Parser};
use clap_complete::Shell;

use target::Target;

#[derive(Parser)]
#[command(version, about)]
enum Command {
    /// Answer OpenAI's and Anthropic's APIs with a model
    Serve(Box<serve::Serve>),
    /// Chat with a model in the terminal
    #[command(mut_arg("model", Target::describe))]
    Run(run::Run),
    /// Download models to the Hugging Face cache
    Pull(pull::Pull),
    /// Check that drafts, other requests and resuming change no token of a reply
    #[command(mut_arg("model", Target::describe))]
    Verify(verify::Verify),
    /// Time a server, or a model's rounds on this device
    Bench(bench::Bench),
    /// Describe a model without downloading its weights
    Info(info::Info),
    /// List the model families and the named checkpoints
    Models(models::Models),
    /// Say what fits in this machine's memory, and in other sizes, without downloading weights
    Plan(plan::Plan),
    /// Show or clear what is kept on disk, and remove downloaded models
    Cache(cache::Cache),
    /// Install the newest release from the git source that this copy came from
    Update(update::Update),
    /// Print the script that completes these commands in a shell
    Completions { shell: Shell },
}

/// Runs the `tensorfold` command line on the process's arguments.
pub fn run() -> ExitCode {
    #[cfg(target_os = "macos")]
    crate::backend::metal::relax_watchdog();
    // A checkpoint's files stay open, and the usual limit would run out before a server's queue does.
    rlimit::increase_nofile_limit(2 * crate::server::MOST_CONNECTIONS as u64).ok();
    let matches = Command::command().get_matches();
    let flags = matches.subcommand().map_or(&matches, |(_, flags)| flags);
    let result = match Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()) {
        Command::Serve(serve) => serve.run(),
        Command::Run(chat) => chat.run(flags),
        Command::Verify(verify) => verify.run(flags),
        Command::Bench(bench) => bench.run(flags),
        Command::Pull(pull) => pull.run(),
        Command::Info(info) => info.run(),
        Command::Models(models) => models.run(),
        Command::Plan(plan) => plan.run(),
        Command::Cache(cache) => cache.run(),
        Command::Update(update) => update.run(),
        Command::Completions { shell } => print_completions(shell),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn print_completions(shell: Shell) -> Result<()> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), env!("CARGO_PKG_NAME"), &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

/// Fails if one of `A`'s flags was typed. They are all for the other kind of target, and would have no effect.
fn refuse_flags_of<A: Args>(flags: &ArgMatches, target: &str) -> Result<()> {
    let group = A::augment_args(clap::Command::new(""));
    let typed = |arg: &&clap::Arg| flags.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine);
    match group.get_arguments().filter(typed).find_map(clap::Arg::get_long) {
        Some(flag) => bail!("--{flag} does not apply to {target}"),
        None => Ok(()),
    }
}

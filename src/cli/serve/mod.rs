//! `tensorfold serve`.

mod access;
mod defaults;
mod legacy;
mod stopping;

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use clap::builder::NonEmptyStringValueParser;
use futures_util::FutureExt;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;

use super::device::{up_to, within};
use super::load::{Loaded, ModelArgs};
use super::ranks::{RankArgs, Venue};
use super::sharing::DiskArgs;
use crate::backend::ranks::{self, Team};
use crate::server::{self, Served, Store};
use access::AccessArgs;
use defaults::{ReasoningArgs, SamplingArgs};
use legacy::LegacyArgs;
use stopping::Signals;

/// HTTP is light work, and every other core is the model's.
const HTTP_THREADS: usize = 2;

#[derive(clap::Args)]
pub struct Serve {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The model id in replies [default: the last part of MODEL]
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// A further id for the model; repeatable
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    alias: Vec<String>,
    /// Requests for this name or alias yield to others, unless they state a priority; repeatable
    #[arg(long, value_name = "ID=background", value_parser = background_id)]
    name_priority: Vec<String>,
    /// A Jinja template to use instead of the checkpoint's
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// The reply limit of requests that set none [default: the room left in the context]
    #[arg(long, value_name = "N", value_parser = within(1..))]
    max_tokens: Option<usize>,
    /// How long replies in progress get to finish after SIGTERM or Ctrl-C
    #[arg(long, value_name = "S", default_value = "5", value_parser = up_to(86_400.0))]
    drain_seconds: f32,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    ranks: RankArgs,
    #[command(flatten)]
    disk: DiskArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    reasoning: ReasoningArgs,
    #[command(flatten)]
    access: AccessArgs,
    #[command(flatten)]
    legacy: LegacyArgs,
}

impl Serve {
    pub fn run(mut self) -> Result<()> {
        let venue = self.ranks.venue()?;
        self.model.device.seat = venue.seat;
        venue.leave(self.serve(&venue))
    }

    fn serve(self, venue: &Venue) -> Result<()> {
        tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .with_target(false)
            .with_ansi(false)
            .log_internal_errors(false)
            .init();
        self.legacy.notices().for_each(|notice| eprintln!("{notice}"));
        let seed_salt = seed_salt()?;
        let runtime = runtime()?;
        let _context = runtime.enter();
        let signals = Signals::catch()?;
        if venue.seat.rank.index > 0 {
            return self.follow(venue, signals);
        }
        let listener = self.bind()?;
        let address = listener.local_addr()?;
        let access = self.access.access(&self.host, address)?;
        if let Some(file) = &self.chat_template {
            // A slip in its name need not wait for the model.
            File::open(file).with_context(|| format!("cannot read the chat template {}", file.display()))?;
        }
        access::reload_on_hangup(access.keys.clone())?;
        let (ready, awaited) = oneshot::channel::<()>();
        let waiting = runtime.spawn(server::await_model(listener.try_clone()?, access.clone(), awaited.map(drop)));
        let opened = self.model.open()?;
        let name = self.name.unwrap_or_else(|| opened.1.name.clone());
        let aliases = aliases(&name, self.alias, &self.name_priority)?;
        let crew = venue.meet()?;
        let mut loaded = self.model.load(opened, &crew.team, Some(&self.disk)).inspect_err(|it| crew.team.fail(it))?;
        let longest_round = loaded.longest_round;
        if let Some(file) = &self.chat_template {
            loaded.chat = loaded.chat.with_template(file)?;
        }
        let mut served = served(loaded, &self.model);
        (served.name, served.aliases, served.background) = (name, aliases, self.name_priority);
        served.preferences = self.sampling.preferences().or(served.preferences);
        served.reasoning = self.reasoning.reasoning();
        (served.max_tokens, served.seed_salt, served.access) = (self.max_tokens, seed_salt, access);
        served.drain = Duration::from_secs_f32(self.drain_seconds);
        if let Some(archive) = self.disk.archive() {
            served.responses = Arc::new(Store::with_archive(archive)?);
        }

        if !address.ip().is_loopback() && !served.access.keys.required() {
            tracing::warn!("anyone who can reach {address} can use this server: it has no --api-key");
        }
        drop(ready);
        runtime.block_on(waiting)??;
        signals.loaded();
        crew.attend();
        let lines = [("model", served.name.escape_debug().to_string())].into_iter().chain(served.setup.summary.clone());
        let urls = [("dashboard", "dashboard"), ("url", "v1")]
            .map(|(label, path)| (label, format!("http://{address}/{path}")));
        for (label, value) in lines.chain(urls) {
            // A closed terminal is no reason to stop serving.
            let _ = writeln!(std::io::stdout(), "{label:<10} {value}");
        }
        let (engine, responses) = (served.engine.clone(), served.responses.clone());
        runtime.block_on(server::serve(listener, served, signals.or_failure(&engine, &crew.team, longest_round)))?;
        // Dropping it would wait for requests that are still being prepared.
        runtime.shutdown_background();
        stopping::finish(&engine, || responses.flush())?;
        crew.dismiss()
    }

    /// As any rank but the first. Needs a runtime.
    fn follow(&self, venue: &Venue, mut signals: Signals) -> Result<()> {
        // To rank 0 it may mean to read the keys again. If it ends that instead, this rank notices.
        signal_hook::flag::register(signal_hook::consts::SIGHUP, Arc::default())?;
        let (opened, team) = (self.model.open()?, venue.meet()?.team);
        let device = opened.0.device();
        let mut runners = self.model.load_share(opened, &team).inspect_err(|error| team.fail(error))?;
        signals.loaded();
        tracing::info!("rank {} of {} has loaded its share on {device}", team.rank().index, team.rank().count);
        let asking = team.clone();
        tokio::spawn(async move {
            signals.first().await;
            asking.ask_to_stop();
        });
        ranks::follow(&team, &mut runners)
    }

    /// Comes before the model, so that a busy port is found at once.
    fn bind(&self) -> Result<TcpListener> {
        let Self { host, port, .. } = self;
        TcpListener::bind((host.trim_matches(['[', ']']), *port)).map_err(|error| match error.kind() {
            ErrorKind::AddrInUse => anyhow!("port {port} on {host} is already in use; choose another with --port"),
            _ => anyhow!("cannot listen on {host}, port {port}: {error}"),
        })
    }
}

/// A server on a free loopback port, for this process's own use. It stops when dropped.
pub struct Background {
    pub url: String,
    _runtime: Runtime,
}

pub fn start(args: &ModelArgs) -> Result<Background> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on loopback")?;
    let url = format!("http://{}/v1", listener.local_addr()?);
    let loaded = args.load(args.open()?, &Team::default(), None)?;
    loaded.setup.summary.iter().for_each(|(label, value)| eprintln!("{label:<10} {value}"));
    let runtime = runtime()?;
    runtime.spawn(server::serve(listener, served(loaded, args), std::future::pending()));
    Ok(Background { url, _runtime: runtime })
}

fn served(loaded: Loaded, args: &ModelArgs) -> Served {
    let Loaded { engine, chat, vision, name, preferences, fingerprint, setup, .. } = loaded;
    let mut served = Served::new(engine, chat, name, fingerprint);
    (served.vision, served.preferences, served.drafts) = (vision, preferences, !args.drafts.no_drafts);
    served.setup = setup;
    served
}

/// The model's further ids, each once. Fails if `background` names an id that it does not have.
fn aliases(name: &str, given: Vec<String>, background: &[String]) -> Result<Vec<String>> {
    let mut aliases = Vec::new();
    for alias in given {
        if alias != name && !aliases.contains(&alias) {
            aliases.push(alias);
        }
    }
    if let Some(unknown) = background.iter().find(|&id| id != name && !aliases.contains(id)) {
        bail!("--name-priority names {unknown}, which is neither the model's name ({name}) nor an --alias");
    }
    Ok(aliases)
}

fn background_id(text: &str) -> Result<String, &'static str> {
    text.strip_suffix("=background").map(str::to_owned).ok_or("write it as ID=background")
}

fn runtime() -> Result<Runtime> {
    Builder::new_multi_thread()
        .worker_threads(HTTP_THREADS)
        .enable_all()
        .build()
        .context("starting the server's threads")
}

fn seed_salt() -> Result<i64> {
    let Some(salt) = std::env::var_os("TENSORFOLD_SEED_SALT") else { return Ok(0) };
    let parsed = salt.to_str().and_then(|salt| salt.trim().parse().ok());
    parsed.with_context(|| format!("TENSORFOLD_SEED_SALT must be an integer, not {salt:?}"))
}

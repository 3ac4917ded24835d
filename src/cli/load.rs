//! From flags to a running engine: checks everything that it can, downloads, fits the memory, and loads.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::DecimalBytes;

use super::compiled::Compiled;
use super::device::DeviceArgs;
use super::drafts::{DraftArgs, Prepared};
use super::fetch::Described;
use super::sharing::{DiskArgs, SharingArgs};
use super::sizing::Sizing;
use crate::backend::Backend;
use crate::chat::Chat;
use crate::checkpoint::Format;
use crate::draft::{Costs, Desk, Drafting};
use crate::engine::{DiskSettings, Engine, Limits, Policy};
use crate::sampling::Preferences;

#[derive(clap::Args)]
pub struct ModelArgs {
    /// A folder, a Hugging Face repo id, or repo@revision
    pub model: String,
    /// Tokens in a prompt and its reply together [default: as much of the model's window as fits]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    #[command(flatten)]
    pub drafts: DraftArgs,
    #[command(flatten)]
    sharing: SharingArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

pub struct Loaded {
    pub engine: Engine,
    pub chat: Chat,
    pub name: String,
    /// The checkpoint's own.
    pub preferences: Preferences,
    pub fingerprint: String,
    /// One that takes longer has hung.
    pub longest_round: Duration,
    /// Labelled lines for the terminal.
    pub summary: Vec<(&'static str, String)>,
}

struct Started {
    engine: Engine,
    /// The sources of drafts, in words.
    drafts: String,
    /// Where prefixes are kept, likewise.
    cache: String,
    sequences: usize,
}

impl ModelArgs {
    /// The device, and all of the model but its weights.
    pub fn open(&self) -> Result<(Box<dyn Backend>, Described)> {
        let backend = self.device.open()?;
        let described = self.device.describe(&self.model)?;
        let window = described.model()?.1.context;
        ensure!(
            self.asked_context().is_none_or(|context| (2..=window).contains(&context)),
            "--context must be from 2 to {window}, the window of {}",
            described.name
        );
        Ok((backend, described))
    }

    pub fn sizing<'a>(&'a self, backend: &'a dyn Backend, described: &'a Described) -> Sizing<'a> {
        Sizing {
            backend,
            described,
            device: &self.device,
            context: self.asked_context(),
            cache_bytes: self.sharing.prompt_cache_gib,
            counts_tables: backend.shares_host_memory(),
        }
    }

    /// Without `disk`, nothing is written there or read.
    pub fn load(&self, disk: Option<&DiskArgs>) -> Result<Loaded> {
        let (backend, described) = self.open()?;
        let backend = backend.as_ref();
        let sizing = self.sizing(backend, &described);
        let (window, generation) = (sizing.window()?, &described.checkpoint.generation);
        let chat = Chat::load(&described.checkpoint.dir, &generation.end_tokens)?;
        if !described.checkpoint.has_weights()? {
            // Only a drafter that was named is never given up.
            let drafter = self.drafts.is_named().then(|| self.drafts.outline(sizing)).transpose()?.flatten();
            sizing.fit(&sizing.outline(None)?, drafter.as_ref())?;
        }
        let named = self.drafts.named(backend, &described)?;
        let earlier = described.checkpoint.stamp().ok();
        let target = self.device.placement.apply(&Compiled::fetch(backend, &described, self.device.quantize)?)?;
        if let Some(bits) = self.device.quantize.filter(|_| !matches!(described.format, Format::Dense(_))) {
            eprintln!("{} is packed already, so --quantize {bits} changes only what it left unpacked.", described.name);
        }
        let stamp = earlier.map_or_else(|| described.checkpoint.stamp(), Ok)?;
        let drafter = named.or_else(|| self.drafts.found(backend, &described));
        let fingerprint = target.fingerprint(backend)?;
        let disk = disk.and_then(|disk| disk.settings(&described.name, format!("{fingerprint}\n{stamp}")));

        let start = |drafter| self.start(sizing, &target, drafter, disk.clone());
        let Started { engine, drafts, cache, sequences } = match start(drafter.as_ref()) {
            Err(error) if drafter.is_some() && !self.drafts.is_named() && sizing.fit(&target, None).is_ok() => {
                eprintln!("With its drafter, {error:#}. Trying without it.");
                start(None)?
            }
            started => started?,
        };
        // What these weights compute would be filed under the stamp of others.
        ensure!(described.checkpoint.stamp()? == stamp, "the files of {} changed while it loaded", described.name);
        let mut context = format!("{} tokens", engine.context());
        if self.asked_context().is_none() && engine.context() < window {
            context += &format!(" (memory allows no more of {window})");
        }
        if target.program.needs_snapshots() {
            let state = if target.program.recurrents.is_empty() { "windows" } else { "recurrent state" };
            context += &format!(", with {state} for {sequences} at once");
        }
        let mut summary = vec![("device", backend.device()), ("precision", target.precision(backend)?)];
        summary.extend(target.on_disk()?.map(|weights| ("disk", weights)));
        summary.extend([("drafter", drafts), ("context", context), ("cache", cache)]);
        Ok(Loaded {
            summary,
            engine,
            chat,
            preferences: generation.preferences,
            fingerprint,
            longest_round: longest_round(backend, &target)?,
            name: described.name,
        })
    }

    fn asked_context(&self) -> Option<usize> {
        self.context.filter(|&context| context > 0)
    }

    /// Fits the memory, loads, and measures costs.
    fn start(
        &self,
        sizing: Sizing,
        target: &Compiled,
        drafter: Option<&Prepared>,
        disk: Option<DiskSettings>,
    ) -> Result<Started> {
        let (backend, (budget, fit)) = (sizing.backend, sizing.fit(target, drafter)?);
        let (target, drafter) = Prepared::pair(target, drafter)?;
        let limits = Limits { context: fit.context, vocabulary: target.program.vocabulary() };
        let needs_snapshots = target.program.needs_snapshots();
        let policy = Policy { disk, ..self.sharing.policy(backend, budget, needs_snapshots, fit.context) };
        let kept =
            policy.keeping.most_bytes.min(fit.pages * budget.page + fit.sequences.saturating_mul(budget.sequence));
        let cache = match &policy.disk {
            _ if kept == 0 => "off".to_owned(),
            None => format!("up to {} in memory", DecimalBytes(kept as u64)),
            Some(DiskSettings { dir, most_bytes, .. }) => {
                format!(
                    "up to {} in memory, and {} in {}",
                    DecimalBytes(kept as u64),
                    DecimalBytes(*most_bytes),
                    dir.display()
                )
            }
        };

        let mut runner = target.load(backend, target.capacity(backend, fit.context, fit.pages, fit.sequences))?;
        let (mut source, mut drafts) = (None, if self.drafts.no_drafts { "off" } else { "context copies" }.to_owned());
        if let Some(drafter) = drafter {
            let desk = drafter
                .load(backend, runner.as_ref())
                .and_then(|runner| Desk::measure(runner, drafter.compiled.program.vocabulary()));
            let started = desk.and_then(|desk| drafter.start(desk, limits.vocabulary, self.drafts.head_bounds()));
            source = Some(started.with_context(|| format!("cannot load the drafter, {}", drafter.name))?);
            drafts = format!("{} ({}) and {drafts}", drafter.name, drafter.compiled.format_names()?);
        }
        let costs = (!self.drafts.no_drafts).then(|| Costs::measure(runner.as_mut(), limits.vocabulary)).transpose()?;
        let engine = Engine::start(runner, costs.map(|costs| Drafting::new(costs, source)), limits, policy)?;
        Ok(Started { engine, drafts, cache, sequences: fit.sequences })
    }
}

/// A GPU's round takes under a second. One slow core may need minutes for each GB of weights, or for a long context,
/// and a slow disk some seconds for each GB of experts.
fn longest_round(backend: &dyn Backend, target @ Compiled { program, weights, .. }: &Compiled) -> Result<Duration> {
    let is_fetched = program.held(weights.as_ref())?.iter().any(Option::is_some);
    let fetched = if is_fetched { program.expert_bytes(weights.as_ref())?.end >> 30 } else { 0 };
    let gib = (target.weight_bytes()? >> 30) + fetched;
    Ok(Duration::from_mins(if backend.shares_host_memory() { 10 + 4 * gib } else { 2 + fetched / 4 } as u64))
}

//! From flags to a running engine: checks everything that it can, downloads, fits the memory, and loads.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::DecimalBytes;

use super::compiled::Compiled;
use super::device::DeviceArgs;
use super::drafts::{DraftArgs, Prepared};
use super::fetch::Described;
use super::ranks::likeness;
use super::sharing::{DiskArgs, SharingArgs};
use super::sizing::Sizing;
use super::vision::{Sight, VisionArgs};
use crate::backend::Backend;
use crate::backend::allowance::host_memory;
use crate::backend::ranks::{self, Mirror, Team};
use crate::chat::Chat;
use crate::checkpoint::{Format, reading_ahead};
use crate::draft::{Costs, Desk, Drafting};
use crate::engine::{Budget, DiskSettings, Engine, Fit, Limits, Policy};
use crate::program::{Encoder, Runner};
use crate::sampling::Preferences;
use crate::server::{Setup, Vision};

/// An image is encoded within one round, and the largest takes the 27B's tower about 75 TFLOP.
const IMAGE_ON_HOST: Duration = Duration::from_hours(3);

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
    pub vision: VisionArgs,
    #[command(flatten)]
    sharing: SharingArgs,
    #[command(flatten)]
    pub device: DeviceArgs,
}

pub struct Loaded {
    pub engine: Engine,
    pub chat: Chat,
    pub vision: Option<Vision>,
    pub name: String,
    /// The checkpoint's own.
    pub preferences: Preferences,
    pub fingerprint: String,
    /// One that takes longer has hung.
    pub longest_round: Duration,
    pub setup: Setup,
}

/// The device, and all of the model but its weights.
pub type Opened = (Box<dyn Backend>, Described);

/// A whole model whose weights are here, and the same on every rank.
struct Fetched {
    target: Compiled,
    drafter: Option<Prepared>,
    sight: Option<Sight>,
    stamp: String,
}

/// This rank's share, on its device.
struct Placed {
    budget: Budget,
    fit: Fit,
    runner: Box<dyn Runner>,
    drafter: Option<(Prepared, Box<dyn Runner>)>,
}

struct Started {
    engine: Engine,
    /// The sources of drafts, in words.
    drafts: String,
    /// Where prefixes are kept, likewise.
    cache: String,
    sequences: usize,
    budget: Budget,
}

impl ModelArgs {
    pub fn open(&self) -> Result<Opened> {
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

    pub fn sizing<'a>(
        &'a self,
        backend: &'a dyn Backend,
        described: &'a Described,
        sight: Option<&'a Sight>,
    ) -> Sizing<'a> {
        Sizing {
            sight,
            backend,
            described,
            device: &self.device,
            context: self.asked_context(),
            cache_bytes: self.sharing.prompt_cache_gib,
            counts_tables: backend.shares_host_memory(),
        }
    }

    /// As rank 0. Without `disk`, nothing is written there or read.
    pub fn load(&self, (mut backend, described): Opened, team: &Team, disk: Option<&DiskArgs>) -> Result<Loaded> {
        self.join(backend.as_mut(), team)?;
        let shared: Arc<dyn Backend> = backend.into();
        let backend = shared.as_ref();
        let generation = &described.checkpoint.generation;
        let mut chat = Chat::load(&described.checkpoint.dir, &generation.end_tokens)?;
        let fetched @ Fetched { target, sight, stamp, .. } = &self.fetch(backend, &described, team)?;
        let (sizing, vision) = (
            self.sizing(backend, &described, sight.as_ref()),
            sight.as_ref().map(|it| self.vision.for_server(&it.tower)),
        );
        if let Some(Vision { markers: [_, token, _], .. }) = vision {
            chat =
                chat.with_image_token(token).with_context(|| format!("{} cannot be shown images", described.name))?;
        }
        let window = sizing.window()?;
        let (fingerprint, ranks) = (target.fingerprint(backend)?, team.rank().count);
        let disk = disk.and_then(|disk| disk.settings(&described.name, format!("{fingerprint}\n{stamp}"), ranks));

        let start = |placed| {
            let encoder = sight.as_ref().map(|sight| sight.encoder(&shared, &described.checkpoint)).transpose()?;
            self.start(backend, team, target, placed, encoder, disk.clone())
        };
        let Started { engine, drafts, cache, sequences, budget } = self.place_and(sizing, team, fetched, start)?;
        let mut context = format!("{} tokens", engine.context());
        if self.asked_context().is_none() && engine.context() < window {
            context += &format!(" (memory allows no more of {window})");
        }
        if target.program.needs_snapshots() {
            let state = if target.program.recurrents.is_empty() { "windows" } else { "recurrent state" };
            context += &format!(", with {state} for {sequences} at once");
        }
        let mut summary = vec![("device", backend.device()), ("precision", target.precision(backend)?)];
        summary.extend((ranks > 1).then(|| ("ranks", format!("{ranks}, of which this is rank 0"))));
        summary.extend(sizing.shares(target, None)?.0.on_disk()?.map(|weights| ("disk", weights)));
        summary.extend(vision.as_ref().map(|Vision { most_images, tokens, fetcher, .. }| {
            let sources = if fetcher.is_some() { "inline or from public URLs" } else { "inline" };
            ("images", format!("up to {most_images} a request, in {tokens} tokens, {sources}"))
        }));
        summary.extend([("drafter", drafts), ("context", context), ("cache", cache)]);
        let longest_image =
            if sight.is_some() && backend.shares_host_memory() { IMAGE_ON_HOST } else { Duration::ZERO };
        Ok(Loaded {
            setup: Setup { summary, budget },
            engine,
            chat,
            vision,
            preferences: generation.preferences,
            fingerprint,
            longest_round: longest_round(backend, target)? + longest_image,
            name: described.name,
        })
    }

    /// As any other rank: its runners, in the order of rank 0's.
    pub fn load_share(&self, (mut backend, described): Opened, team: &Team) -> Result<Vec<Box<dyn Runner>>> {
        self.join(backend.as_mut(), team)?;
        let fetched = self.fetch(backend.as_ref(), &described, team)?;
        let sizing = self.sizing(backend.as_ref(), &described, fetched.sight.as_ref());
        let Placed { runner, drafter, .. } = self.place_and(sizing, team, &fetched, Ok)?;
        Ok([runner].into_iter().chain(drafter.map(|(_, runner)| runner)).collect())
    }

    fn asked_context(&self) -> Option<usize> {
        self.context.filter(|&context| context > 0)
    }

    /// Compares all that is known before any weights download.
    fn join(&self, backend: &mut dyn Backend, team: &Team) -> Result<()> {
        if team.rank().is_alone() {
            return Ok(());
        }
        let given = |flag: Option<usize>| flag.map_or("none".into(), |value| value.to_string());
        team.agree(&[("their version", env!("CARGO_PKG_VERSION").into())])?;
        team.agree(&[
            ("their arithmetic, which follows from the device and --precision", backend.arithmetic()),
            ("the rows that their devices take in a pass", backend.pass_rows().to_string()),
            ("--quantize", given(self.device.quantize)),
            ("--kv-dtype", self.device.kv_dtype.to_string()),
            ("--context", given(self.asked_context())),
            ("--vision", self.vision.is_on().to_string()),
            ("whether --drafter names one", self.drafts.is_named().to_string()),
        ])?;
        ranks::join(backend, team)
    }

    fn fetch(&self, backend: &dyn Backend, described: &Described, team: &Team) -> Result<Fetched> {
        if !described.checkpoint.has_weights()? {
            let sight = self.vision.sight(described)?;
            let sizing = self.sizing(backend, described, sight.as_ref());
            // Only a drafter that was named is never given up.
            let drafter = self.drafts.is_named().then(|| self.drafts.outline(sizing)).transpose()?.flatten();
            sizing.fit(&sizing.outline(None)?, drafter.as_ref())?;
        }
        let named = self.drafts.named(backend, described)?;
        let earlier = described.checkpoint.stamp().ok();
        let target = self.device.placement.apply(&Compiled::fetch(backend, described, self.device.quantize)?)?;
        if let Some(bits) = self.device.quantize.filter(|_| !matches!(described.format, Format::Dense(_))) {
            eprintln!("{} is packed already, so --quantize {bits} changes only what it left unpacked.", described.name);
        }
        let stamp = earlier.map_or_else(|| described.checkpoint.stamp(), Ok)?;
        let drafter = named.or_else(|| self.drafts.found(backend, described));
        if !team.rank().is_alone() {
            likeness::compare(team, "the model", &described.checkpoint.files()?)?;
            let packed = drafter.as_ref().map_or(Ok("none".into()), |drafter| drafter.compiled.format_names())?;
            team.agree(&[("their fingerprint", target.fingerprint(backend)?), ("their drafter", packed)])?;
            drafter.iter().try_for_each(|drafter| likeness::compare(team, "the drafter", &drafter.files))?;
        }
        Ok(Fetched { target, drafter, sight: self.vision.sight(described)?, stamp })
    }

    /// Gives `then` this rank's share, without a drafter that was not named if it fails with that.
    fn place_and<T>(
        &self,
        sizing: Sizing,
        team: &Team,
        Fetched { target, drafter, stamp, .. }: &Fetched,
        then: impl Fn(Placed) -> Result<T>,
    ) -> Result<T> {
        let attempt = |drafter| then(place(sizing, team, target, drafter)?).inspect_err(|error| team.fail(error));
        let may_do_without = || drafter.is_some() && !self.drafts.is_named();
        let outcome = match attempt(drafter.as_ref()) {
            Err(error) if may_do_without() && team.together(sizing.fit(target, None)).is_ok() => {
                eprintln!("With its drafter, {error:#}. Trying without it.");
                attempt(None)?
            }
            outcome => outcome?,
        };
        // What these weights compute would be filed under the stamp of others.
        let Described { checkpoint, name, .. } = sizing.described;
        ensure!(checkpoint.stamp()? == *stamp, "the files of {name} changed while it loaded");
        Ok(outcome)
    }

    /// Measures costs, and starts the engine.
    fn start(
        &self,
        backend: &dyn Backend,
        team: &Team,
        target: &Compiled,
        Placed { budget, fit, runner, drafter }: Placed,
        encoder: Option<Box<dyn Encoder>>,
        disk: Option<DiskSettings>,
    ) -> Result<Started> {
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

        let mut runner = Mirror::of(runner, 0, team);
        let (mut source, mut drafts) = (None, if self.drafts.no_drafts { "off" } else { "context copies" }.to_owned());
        if let Some((drafter, runner)) = drafter {
            let desk = Desk::measure(drafter.mirrored(runner, team), drafter.compiled.program.vocabulary());
            let started = desk.and_then(|desk| drafter.start(desk, limits.vocabulary, self.drafts.head_bounds()));
            source = Some(started.with_context(|| format!("cannot load the drafter, {}", drafter.name))?);
            drafts = format!("{} ({}) and {drafts}", drafter.name, drafter.compiled.format_names()?);
        }
        let costs = (!self.drafts.no_drafts).then(|| Costs::measure(runner.as_mut(), limits.vocabulary)).transpose()?;
        let engine = Engine::start(runner, costs.map(|costs| Drafting::new(costs, source)), encoder, limits, policy)?;
        Ok(Started { engine, drafts, cache, sequences: fit.sequences, budget })
    }
}

/// Fits the memory of every rank, and loads.
fn place(sizing: Sizing, team: &Team, target: &Compiled, drafter: Option<&Prepared>) -> Result<Placed> {
    let (backend, (budget, own)) = (sizing.backend, team.together(sizing.fit(target, drafter))?);
    let all = team.poll(Ok([own.context, own.pages, own.sequences]))?;
    let [context, pages, sequences] = [0, 1, 2].map(|at| all.iter().map(|fit| fit[at]).fold(usize::MAX, usize::min));
    let (target, drafter) = team.together(sizing.shares(target, drafter))?;
    // A rank that fetches experts records no launches, and NCCL needs all to or none.
    team.agree(&[("whether --ssd-experts leaves any on disk", fetches_experts(&target)?.to_string())])?;
    let mut files = sizing.described.checkpoint.files().unwrap_or_default();
    files.extend(drafter.iter().flat_map(|drafter| drafter.files.clone()));
    let load = || {
        let runner = target.load(backend, target.capacity(backend, context, pages, sequences))?;
        let drafter = drafter.map(|drafter| match drafter.load(backend, runner.as_ref()) {
            Ok(runner) => Ok((drafter, runner)),
            Err(error) => Err(error.context(format!("cannot load the drafter, {}", drafter.name))),
        });
        let drafter = drafter.transpose()?;
        Ok(Placed { budget, fit: Fit { context, pages, sequences }, runner, drafter })
    };
    // Only a GPU with memory of its own leaves the host room to cache the files, and all of them must be wanted.
    let reads_all = !backend.shares_host_memory() && team.rank().is_alone() && target.on_disk()?.is_none();
    let room = if reads_all { host_memory().unwrap_or(0) / 2 } else { 0 };
    team.together(reading_ahead(&files, room, load))
}

fn fetches_experts(Compiled { program, weights, .. }: &Compiled) -> Result<bool> {
    Ok(program.held(weights.as_ref())?.iter().any(Option::is_some))
}

/// A GPU's round takes under a second. One slow core may need minutes for each GB of weights, or for a long context,
/// and a slow disk some seconds for each GB of experts.
fn longest_round(backend: &dyn Backend, target @ Compiled { program, weights, .. }: &Compiled) -> Result<Duration> {
    let fetched = if fetches_experts(target)? { program.expert_bytes(weights.as_ref())?.end >> 30 } else { 0 };
    let gib = (target.weight_bytes()? >> 30) + fetched;
    Ok(Duration::from_mins(if backend.shares_host_memory() { 10 + 4 * gib } else { 2 + fetched / 4 } as u64))
}

//! The flags for images, and the tower that they load.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::compiled::Compiled;
use super::device::within;
use super::fetch::Described;
use crate::backend::Backend;
use crate::checkpoint::{Checkpoint, ProcessorSettings, Rearranged, Weights};
use crate::models::vision::{Running, Tower};
use crate::program::{Capacity, Encoder, Picture, Pixels};
use crate::server::{Fetcher, Room, Vision};

/// A tower's scratch is set aside for an image of up to so many tokens.
const MOST_TOKENS_EACH: usize = 4096;

#[derive(clap::Args)]
#[command(next_help_heading = "Images")]
pub struct VisionArgs {
    /// Load the model's vision tower, and read images that are sent inline
    #[arg(long)]
    vision: bool,
    /// The same, and fetch images from public https URLs too
    #[arg(long)]
    vision_urls: bool,
    /// The images that a request shows the model; older ones in its history become notes
    #[arg(long, value_name = "N", default_value_t = 4)]
    #[arg(value_parser = within(1..=Picture::MOST as u64))]
    vision_max_images: usize,
    /// The tokens that a request's images share, of which one takes at most 4096
    #[arg(long, value_name = "N", default_value_t = MOST_TOKENS_EACH)]
    #[arg(value_parser = within(Picture::MOST as u64..=65_536))]
    vision_image_tokens: usize,
    /// Leave the tower out of the memory budget, and load it only while there are images to read
    #[arg(long)]
    vision_offload: bool,
}

/// A tower that is compiled for its weights.
#[derive(Clone)]
pub struct Sight {
    pub tower: Tower,
    pub is_offloaded: bool,
    compiled: Compiled,
    capacity: Capacity,
}

/// A tower that is on the device only while it is needed.
struct Offloaded {
    backend: Arc<dyn Backend>,
    sight: Sight,
    /// With its stamp when the model loaded.
    checkpoint: (Checkpoint, String),
    running: Option<Running>,
}

impl VisionArgs {
    pub fn is_on(&self) -> bool {
        self.vision || self.vision_urls
    }

    /// None unless it is on. Without the weights, it is good for its sizes only.
    pub fn sight(&self, described: &Described) -> Result<Option<Sight>> {
        let sight = || -> Result<Sight> {
            Ok(Sight { is_offloaded: self.vision_offload, ..Sight::new(described, self.most_tokens_each(), false)? })
        };
        self.is_on().then(sight).transpose().with_context(|| format!("--vision cannot be used with {}", described.name))
    }

    pub fn for_server(&self, &Tower { framing, markers, mean, deviation, .. }: &Tower) -> Vision {
        let (most_images, tokens) = (self.vision_max_images, self.vision_image_tokens);
        let (most_tokens_each, fetcher) = (self.most_tokens_each(), self.vision_urls.then(Fetcher::public));
        let (colours, room) = ([mean, deviation], Room::default());
        Vision { framing, colours, markers, most_images, tokens, most_tokens_each, fetcher, room }
    }

    fn most_tokens_each(&self) -> usize {
        self.vision_image_tokens.min(MOST_TOKENS_EACH)
    }
}

impl Sight {
    /// For images of up to so many `tokens`. Its weights are made up if they are to be `random`, or are not here.
    pub fn new(described: &Described, tokens: usize, random: bool) -> Result<Self> {
        let (checkpoint, family) = (&described.checkpoint, described.model()?.0);
        let stored = (!random && checkpoint.has_weights()?).then(|| checkpoint.weights()).transpose()?;
        let processor = ProcessorSettings::read(&checkpoint.dir)?;
        let tower = family.tower(&checkpoint.config, processor, &|name| stored.as_ref()?.shape(name))?;
        let source: Arc<dyn Weights> = match stored {
            Some(stored) => Arc::new(stored),
            None => Arc::new(checkpoint.outline()?),
        };
        let weights = Rearranged { source, arrangements: tower.arrangements.clone() };
        Ok(Self {
            compiled: Compiled::new(tower.program.clone(), weights, None)?,
            tower,
            is_offloaded: false,
            capacity: Tower::capacity(tokens),
        })
    }

    /// All that it takes on the device.
    pub fn bytes(&self, backend: &dyn Backend) -> Result<usize> {
        let pages = self.capacity.pages * self.compiled.program.page_bytes();
        let patches = self.capacity.rows * self.compiled.program.given_width() * size_of::<f32>();
        let on_host = if backend.shares_host_memory() { patches } else { 0 };
        Ok(self.compiled.fixed_bytes(backend, self.capacity)? + pages + on_host)
    }

    pub fn budgeted_bytes(&self, backend: &dyn Backend) -> Result<usize> {
        if self.is_offloaded { Ok(0) } else { self.bytes(backend) }
    }

    /// An offloaded tower is loaded here too, and let go, so that one that cannot load stops the start.
    pub fn encoder(&self, backend: &Arc<dyn Backend>, checkpoint: &Checkpoint) -> Result<Box<dyn Encoder>> {
        let running = self.load(backend.as_ref())?;
        if !self.is_offloaded {
            return Ok(Box::new(running));
        }
        let checkpoint = (Checkpoint::open(&checkpoint.dir)?, checkpoint.stamp()?);
        Ok(Box::new(Offloaded { backend: backend.clone(), sight: self.clone(), checkpoint, running: None }))
    }

    pub fn load(&self, backend: &dyn Backend) -> Result<Running> {
        let runner = self.compiled.load(backend, self.capacity).context("cannot load the vision tower")?;
        Running::new(self.tower.clone(), runner, self.compiled.weights.as_ref())
    }
}

impl Encoder for Offloaded {
    fn set_needed(&mut self, needed: bool) -> Result<()> {
        if !needed {
            self.running = None;
        } else if self.running.is_none() {
            let (checkpoint, stamp) = &self.checkpoint;
            let is_same = checkpoint.stamp().is_ok_and(|now| now == *stamp);
            ensure!(is_same, "the file that holds the vision tower has changed since the model loaded");
            self.running = Some(self.sight.load(self.backend.as_ref())?);
        }
        Ok(())
    }

    fn encode(&mut self, pixels: &Pixels) -> Result<Vec<f32>> {
        self.running.as_mut().context("the vision tower is not loaded")?.encode(pixels)
    }
}

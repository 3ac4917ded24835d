//! Drafters that read a target's layers and borrow its embedding table, and most its head. Each turns a config into a
//! program, and knows no more of the target than its sizes.

pub(super) mod deepseek;
mod dflash;
pub(super) mod flash_mtp;
mod gemma4_assistant;
pub(super) mod glm_mtp;
pub(super) mod mtp;
pub(super) mod nemotron_mtp;

use anyhow::{Context, Result, ensure};

use super::Tensors;
use crate::checkpoint::{Config, Shape};
use crate::program::{Braid, BufferId, Builder, Loan, Part, Program, Role, STREAMS, Stream};

/// A kind of drafter that is published in a repository of its own.
pub struct Kind {
    pub name: &'static str,
    recognises: fn(&Config) -> bool,
    build: fn(&Config, Tensors) -> Result<Attached>,
}

const KINDS: &[Kind] = &[
    Kind { name: "DFlash", recognises: dflash::recognises, build: dflash::build },
    Kind { name: "Qwen3.5 MTP", recognises: mtp::recognises, build: mtp::apart },
    Kind { name: "Nemotron MTP", recognises: nemotron_mtp::recognises, build: nemotron_mtp::apart },
    Kind { name: "Gemma 4 assistant", recognises: gemma4_assistant::recognises, build: gemma4_assistant::build },
    Kind { name: "DeepSeek MTP", recognises: deepseek::recognises_head, build: deepseek::head_apart },
    Kind { name: "DSpark", recognises: deepseek::recognises_dspark, build: deepseek::dspark_apart },
];

/// The MTP head that a family's checkpoints may come with.
pub(super) struct Head {
    pub among: fn(&Config, Tensors) -> Result<Option<Attached>>,
    pub apart: fn(&Config, Tensors) -> Result<Attached>,
}

pub struct Attached {
    /// Not yet compiled for any weights.
    pub program: Program,
    /// The layers of the target that it was made for, if its config says.
    target_layers: Option<usize>,
    /// Those whose outputs it reads, in the order in which it wants them, if not just the last.
    taps: Option<Vec<usize>>,
    /// None for one that drafts a token a pass.
    pub block: Option<Block>,
    pub codebooks: Option<CodebookSpec>,
}

/// Two tables with a row for every token, whose product rescores a block's candidate by the token before it. If the
/// program has a readout, each term is multiplied by the row's.
#[derive(Clone, Debug)]
pub struct CodebookSpec {
    /// For that token, and for the candidate.
    pub modules: [String; 2],
    pub shape: Shape,
    /// The share of the product that is added to a logit.
    pub share: f32,
}

/// How a drafter proposes several tokens in one pass.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// Its rows: the pending token, and then masks.
    pub size: usize,
    /// Whether each row predicts the token after its own position. Otherwise each mask stands for the one there.
    pub predicts_next: bool,
    pub mask: u32,
    /// How far back it reads, if not to the start.
    pub window: Option<usize>,
    /// Tokens considered at each position.
    pub candidates: usize,
}

impl Block {
    /// Its first rows, which give no draft.
    pub fn silent_rows(self) -> usize {
        usize::from(!self.predicts_next)
    }
}

impl Kind {
    pub fn of(config: &Config) -> Option<&'static Self> {
        KINDS.iter().find(|kind| (kind.recognises)(config))
    }

    /// A drafter's config, with any sizes that it leaves to its `target`'s.
    pub fn config_beside(own: &Config, target: &Config) -> Config {
        deepseek::config_beside(own, target).unwrap_or_else(|| own.clone())
    }

    /// Without tensors, it assumes the usual names.
    pub fn build_for(&self, config: &Config, tensors: Tensors) -> Result<Attached> {
        (self.build)(config, tensors).with_context(|| format!("this {} config cannot be used", self.name))
    }
}

/// An MTP head's stream: a projection of the token's embedding and the state before it, each normalised. `modules` are
/// those two norms and the projection.
fn start_head(b: &mut Builder, vocabulary: usize, width: usize, epsilon: f32, modules: &[String; 3]) -> Stream {
    let (mut token, mut state) = (b.embed_as_target(vocabulary, width), b.feed_stream(width));
    let pair = [b.norm(&mut token, &modules[0], epsilon), b.norm(&mut state, &modules[1], epsilon)];
    let pair = b.concatenate(&pair);
    let joined = b.linear(pair, &modules[2], width);
    b.start_stream(joined)
}

/// The same for a head on several streams: a projection of the token's normalised embedding is added to one of each
/// stream of the normalised `state`. `modules` are that norm and those two projections.
fn start_braid(b: &mut Builder, state: BufferId, vocabulary: usize, epsilon: f32, modules: &[String; 3]) -> Braid {
    let width = b.width(state) / STREAMS;
    let each = Part::new(&modules[2], Shape { outputs: width, inputs: width });
    let mut braid = Builder::braid_in(b.grouped(b.whole(state), vec![each; STREAMS], STREAMS, Role::Stream));
    let mut token = b.embed_as_target(vocabulary, width);
    let token = b.norm(&mut token, &modules[0], epsilon);
    braid.add(b.linear(token, &modules[1], width));
    braid
}

impl Attached {
    /// Ends an MTP head, whose normalised output `x` is also the state that its next step takes.
    fn head(mut b: Builder, x: BufferId, vocabulary: usize, target_layers: usize) -> Self {
        b.tap_outputs(x);
        Self::tapped_head(b, x, vocabulary, target_layers)
    }

    /// The same for one that has tapped another state.
    fn tapped_head(mut b: Builder, x: BufferId, vocabulary: usize, target_layers: usize) -> Self {
        let (logits, target_layers) = (b.target_head(x, vocabulary), Some(target_layers));
        Self { program: b.finish(logits), target_layers, taps: None, block: None, codebooks: None }
    }

    /// The layers of the uncompiled `target` whose outputs it reads.
    pub fn taps(&self, target: &Program) -> Vec<usize> {
        self.taps.clone().unwrap_or_else(|| vec![target.layer_outputs.len() - usize::from(target.last_state.is_none())])
    }

    /// Fails, with the reason, unless the uncompiled `target` has the sizes that the drafter was made for.
    pub fn check_fit(&self, target: &Program) -> Result<()> {
        let [own, its] = [&self.program, target].map(|program| program.matrices[program.lend(Loan::Table).0].shape());
        let layers = target.layer_outputs.len();
        for (what, own, its) in [
            ("hidden size", own.inputs, its.inputs),
            ("layer count", self.target_layers.unwrap_or(layers), layers),
            ("vocabulary", own.outputs, its.outputs),
        ] {
            ensure!(own == its, "it was made for a model whose {what} is {own}, and this one's is {its}");
        }
        self.program.check_shelf(target.clone().with_taps(&self.taps(target))?.shelf_width())?;
        self.program.clone().borrowing_from(target).map(drop)
    }
}

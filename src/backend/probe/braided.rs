//! The probes with several streams and sparse attention: one layer of each family that has them.

use super::Probe;
use crate::checkpoint::Shape;
use crate::program::{
    AttentionSpec, Braid, BufferId, Builder, Curve, ExpertsSpec, Gating, HeadNorm, Index, KimiSpec, LatentSpec,
    NotesId, Pairs, Part, PoolSpec, Program, Role, Rope, Sight, Source, TableSpec, Turn, View, WeighingSpec,
};

const EPSILON: f32 = 1e-6;
const INDEX_HEADS: usize = 3;
const CHOSEN_GROUPS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Braiding {
    /// Gated streams, n-grams, and paged attention to chosen groups.
    Gated,
    /// Weighed streams, Kimi's rule if it is a hybrid, and latent attention to chosen groups.
    Latent,
    /// Weighed streams, attention to a window and to pools, and experts that a table or their roots choose.
    Pooled,
}

impl Probe {
    pub(super) fn braided(&self, braiding: Braiding, group: usize) -> Program {
        let mut b = Builder::default();
        let stream = b.embed("table", self.vocabulary, self.width);
        let mut braid = b.braid(&stream);
        let x = match braiding {
            Braiding::Gated => self.gated(&mut b, &mut braid, group),
            Braiding::Latent => self.latent(&mut b, &mut braid, group),
            Braiding::Pooled => self.pooled(&mut b, &mut braid, group),
        };
        let logits = b.linear(x, "table", self.vocabulary);
        b.finish(logits).with_kv_type(self.stored)
    }

    fn gated(&self, b: &mut Builder, braid: &mut Braid, group: usize) -> BufferId {
        let table = TableSpec {
            shards: vec!["shard.0".into(), "shard.1".into()],
            shape: Shape { outputs: 64, inputs: 64 },
            module: "hash".into(),
            sizes: vec![53, 59],
            boundary: 1,
        };
        let query = b.inject(braid, "query", EPSILON);
        b.ngrams(braid, query, "ngrams", table, EPSILON);

        let normalised = b.inject(braid, "first", EPSILON);
        let (x, turn) = (b.gated_mean(normalised, "first", 64, Some(braid)), turn(b, Pairs::Apart));
        let (query, gate) = b.queries(x, "q", self.heads, self.head_dim, true);
        let [key, value] = ["k", "v"].map(|module| b.linear(x, module, self.kv_heads * self.head_dim));
        let (values, norm) =
            (b.linear(x, "index.k", self.index_dim()), Some(b.gain("index.kn", self.index_dim(), EPSILON)));
        let keys =
            b.pool(PoolSpec { values, value_norm: None, scores: None, group, overlaps: false, norm, turn: Some(turn) });
        let index = Some(Index { weights: None, ..self.index(b, x, keys, Some(turn)) });
        let mixed = b.attention(
            [query, key, value],
            &AttentionSpec { gate, index, ..AttentionSpec::plain(self.head_dim, turn.rope) },
        );
        braid.add(b.linear(mixed, "o", self.width));
        let normalised = b.inject(braid, "last", EPSILON);
        b.gated_mean(normalised, "last", 64, None)
    }

    fn latent(&self, b: &mut Builder, braid: &mut Braid, group: usize) -> BufferId {
        if let Some(shape) = self.hybrid {
            let (x, heads, head_dim) = (self.weigh(b, braid, "recurrent", 3), shape.key_heads, shape.key_dim);
            braid.add(b.kimi(
                x,
                "kimi",
                &KimiSpec { heads, head_dim, taps: 4, floor: -0.5, epsilon: EPSILON, is_regrouped: false },
            ));
        }
        let (x, dim) = (self.weigh(b, braid, "first", 20), self.index_dim());
        let (latent, norm) = (b.linear(x, "latent", self.head_dim), b.gain("latent.norm", self.head_dim, EPSILON));
        let latents = b.note(latent, norm, None, None);
        let [gain, bias] = ["index.gain", "index.correction_bias"].map(|name| Some(b.vector(name.into(), dim, 0.0)));
        let spec = PoolSpec {
            value_norm: Some(HeadNorm { gain, bias, epsilon: EPSILON }),
            ..scored(b, x, "index", dim, group, false)
        };
        let keys = b.pool(spec);
        let index = Some(self.index(b, x, keys, None));
        let narrow = b.linear(x, "q", self.heads * 64);
        let query = b.grouped(
            narrow,
            vec![Part::new("into", Shape { outputs: self.heads * self.head_dim, inputs: 64 })],
            self.heads,
            Role::Query,
        );
        let mixed =
            b.latent_attention(query, latents, LatentSpec { index, scale: self.scale(), ..LatentSpec::default() });
        let part = Part::new("out", Shape { outputs: self.heads * 64, inputs: self.head_dim });
        let mixed = b.grouped(b.whole(mixed), vec![part], self.heads, Role::Activation);
        braid.add(b.linear(mixed, "o", self.width));
        b.remix(braid);
        let mut mean = b.mean(braid);
        b.norm(&mut mean, "last", EPSILON)
    }

    /// The first attention chooses among short pools that overlap, and the second takes all of its own.
    fn pooled(&self, b: &mut Builder, braid: &mut Braid, group: usize) -> BufferId {
        let (dim, turn) = (self.head_dim, turn(b, Pairs::Trailing));
        for (layer, group) in [4, group].into_iter().enumerate() {
            let (name, is_indexed) = (|part: &str| format!("{layer}.{part}"), layer == 0);
            let x = self.weigh(b, braid, &name("first"), 20);
            let spec = |b: &mut Builder, module: &str, width| {
                let norm = Some(b.gain(&name(module), width, EPSILON));
                PoolSpec { norm, turn: Some(turn), ..scored(b, x, &name(module), width, group, is_indexed) }
            };
            let specs = [Some(spec(b, "pools", dim)), is_indexed.then(|| spec(b, "keys", self.index_dim()))];
            let [pools, keys] = b.pools(specs);
            let index = keys.map(|keys| self.index(b, x, keys, Some(turn)));
            let (latent, norm) = (b.linear(x, &name("latent"), dim), b.gain(&name("latent.norm"), dim, EPSILON));
            let sight = Sight { window: Some(20), ahead: false };
            let (latents, query) =
                (b.note(latent, norm, Some(turn), sight.window), b.linear(x, &name("q"), self.heads * dim));
            let query = b.prepare(
                query,
                dim,
                Some(HeadNorm { gain: None, bias: None, epsilon: EPSILON }),
                Some(turn),
                Role::Query,
            );
            let sinks = Some(b.vector(name("sinks"), self.heads, 1.0));
            let mixed =
                b.latent_attention(query, latents, LatentSpec { sight, pools, index, sinks, scale: self.scale() });
            let mixed = b.prepare(
                b.whole(mixed),
                dim,
                None,
                Some(Turn { pairs: Pairs::TrailingBack, ..turn }),
                Role::Activation,
            );
            braid.add(b.linear(mixed, &name("o"), self.width));
            if let Some(experts) = self.experts {
                let x = self.weigh(b, braid, &name("second"), 1);
                braid.add(self.clamped_experts(b, x, layer, experts));
            }
        }
        self.weigh(b, braid, "last", 0)
    }

    fn clamped_experts(&self, b: &mut Builder, x: BufferId, layer: usize, [count, chosen]: [usize; 2]) -> View {
        let (name, total) = (|part: &str| format!("{layer}.{part}"), 1.5);
        let gating = match layer {
            0 => Gating::Hashed {
                table: b.declare(self.vocabulary * chosen, Source::Choices { name: name("choices"), experts: count }),
                total,
            },
            _ => Gating::Root { biases: b.vector(name("correction_bias"), count, 0.0), total },
        };
        let spec = ExpertsSpec {
            first: vec![name("gates"), name("ups")],
            down: vec![name("downs")],
            inner: self.inner,
            chosen,
            gating,
            scales: None,
            curve: Some(Curve { limit: 1.0, ..Curve::SILU }),
            shared: None,
            shared_gate: None,
        };
        let scores = b.linear(x, &name("scores"), count);
        b.experts(x, scores, spec)
    }

    fn weigh(&self, b: &mut Builder, braid: &mut Braid, module: &str, rounds: usize) -> BufferId {
        let (copy, norm) = (b.remix(braid), b.gain(module, self.width, EPSILON));
        b.collapse(braid, copy, &format!("{module}."), WeighingSpec { floor: 1e-3, rounds }, norm)
    }

    fn index(&self, b: &mut Builder, x: BufferId, keys: NotesId, turn: Option<Turn>) -> Index {
        let (queries, weights) =
            (b.linear(x, "index.q", INDEX_HEADS * self.index_dim()), b.linear(x, "index.weights", INDEX_HEADS));
        let queries = b.prepare(queries, self.index_dim(), None, turn, Role::Plain);
        Index { queries, weights: Some(weights), keys, most: CHOSEN_GROUPS }
    }

    fn index_dim(&self) -> usize {
        self.head_dim.min(Index::WIDEST)
    }

    fn scale(&self) -> f32 {
        1.0 / (self.head_dim as f32).sqrt()
    }
}

fn turn(b: &mut Builder, pairs: Pairs) -> Turn {
    Turn { rope: b.rope(Rope::leading((0..8).map(|pair| libm::powf(0.4, pair as f32)).collect())), pairs }
}

/// For pools of this `width`, in which each channel weighs its positions.
fn scored(b: &mut Builder, x: BufferId, module: &str, width: usize, group: usize, overlaps: bool) -> PoolSpec {
    let [values, scores] =
        ["values", "scores"].map(|part| b.linear(x, &format!("{module}.{part}"), width << usize::from(overlaps)));
    let scores = Some((scores, b.vector(format!("{module}.biases"), group * scores.width, 0.0)));
    PoolSpec { values, value_norm: None, scores, group, overlaps, norm: None, turn: None }
}

//! A small model on which backends are checked.

mod braided;
mod pictures;

pub use self::braided::Braiding;
pub use self::pictures::check_tower;
use crate::checkpoint::{Format, RandomWeights};
use crate::program::{
    Addition, AttentionSpec, BufferId, Builder, Curve, DeltaShape, Experts, ExpertsSpec, Gating, KvType, Opening,
    Program, Rope, View,
};

/// A small model with random weights, whose fields choose its ops.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub format: Format,
    pub width: usize,
    pub inner: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub stored: KvType,
    pub vocabulary: usize,
    /// Adds recurrent layers, a gate on attention, and dimensions that RoPE leaves alone.
    pub hybrid: Option<DeltaShape>,
    /// Adds routed experts: how many, and how many the last layer chooses. The first chooses as many as it can, so that
    /// a choice which rounding changes is rare there, or of little weight.
    pub experts: Option<[usize; 2]>,
    /// Stores the table and the gate and up projections in a basis rotated in blocks of this size.
    pub rotation: Option<usize>,
    /// Makes any recurrent layers Mamba-2, the MLPs squared ReLUs and any routing a sigmoid's, and turns off RoPE.
    pub mamba: bool,
    /// Makes it the model of [`Self::sliding`].
    pub window: Option<usize>,
    /// Makes it one with several streams, whose pools have so many positions.
    pub braided: Option<(Braiding, usize)>,
}

impl Probe {
    pub fn small(format: Format) -> Self {
        Self {
            format,
            width: 256,
            inner: 384,
            heads: 4,
            kv_heads: 2,
            head_dim: 64,
            stored: KvType::Bf16,
            vocabulary: 500,
            hybrid: None,
            experts: None,
            rotation: None,
            mamba: false,
            window: None,
            braided: None,
        }
    }

    /// For checks whose subject needs no width.
    pub fn least(format: Format) -> Self {
        Self { width: 64, inner: 64, heads: 2, kv_heads: 1, head_dim: 32, vocabulary: 40, ..Self::small(format) }
    }

    #[cfg(test)]
    pub fn hybrid(format: Format) -> Self {
        Self {
            hybrid: Some(DeltaShape { key_heads: 2, value_heads: 4, key_dim: 64, value_dim: 32 }),
            ..Self::small(format)
        }
    }

    /// Two layers, the second with norms on its query and key heads, and a tied head.
    pub fn program(&self) -> Program {
        if let Some((braiding, group)) = self.braided {
            return self.braided(braiding, group);
        }
        if self.window.is_some() {
            return self.sliding();
        }
        let mut b = Builder::default();
        let rotated = ["table", "0.gate", "0.up", "1.gate", "1.up"];
        b.rotations = rotated.into_iter().filter_map(|module| Some((module.to_owned(), self.rotation?))).collect();
        let pairs = self.head_dim / if self.hybrid.is_some() { 8 } else { 2 };
        let frequencies = (0..if self.mamba { 0 } else { pairs })
            .map(|pair| libm::powf(1e4, -(pair as f32) / pairs as f32))
            .collect();
        let rope = b.rope(Rope::leading(frequencies));
        let mut stream = b.embed("table", self.vocabulary, self.width);
        for layer in 0..2 {
            let name = |part: &str| format!("{layer}.{part}");
            let x = b.norm(&mut stream, &name("first"), 1e-5);
            let (query, gate) = b.queries(x, &name("q"), self.heads, self.head_dim, self.hybrid.is_some());
            let [key, value] = ["k", "v"].map(|part| b.linear(x, &name(part), self.kv_heads * self.head_dim));
            let [query_norm, key_norm] =
                ["qn", "kn"].map(|part| (layer == 1).then(|| b.gain(&name(part), self.head_dim, 1e-6)));
            let mixed = b.attention(
                [query, key, value],
                &AttentionSpec { query_norm, key_norm, gate, ..AttentionSpec::plain(self.head_dim, rope) },
            );
            stream.add(b.linear(mixed, &name("o"), self.width));
            if let Some(shape) = self.hybrid {
                let x = b.norm(&mut stream, &name("recurrent"), 1e-5);
                stream.add(match self.mamba {
                    true => b.mamba(x, &name("mamba"), shape, 4, true, 1e-6),
                    false => b.delta_net(x, &name("delta"), shape, 4, Opening::Silu, 1e-6),
                });
            }
            let x = b.norm(&mut stream, &name("second"), 1e-5);
            stream.add(self.mlp(&mut b, x, layer));
        }
        let x = b.norm(&mut stream, "last", 1e-5);
        let logits = b.linear(x, "table", self.vocabulary);
        b.finish(logits).with_kv_type(self.stored)
    }

    fn mlp(&self, b: &mut Builder, x: BufferId, layer: usize) -> View {
        let (name, swiglu, inner) = (|part: &str| format!("{layer}.{part}"), !self.mamba, self.inner);
        let (gate, up) = (swiglu.then(|| b.linear(x, &name("gate"), inner)), b.linear(x, &name("up"), inner));
        let hidden = if let Some(gate) = gate { b.glu(gate, up, Curve::SILU) } else { b.squared_relu(up) };
        let shared = b.linear(hidden, &name("down"), self.width);
        let Some([count, chosen]) = self.experts else { return shared };

        let (scores, gate) = (b.linear(x, &name("scores"), count), swiglu.then(|| b.linear(x, &name("share"), 1)));
        let gating = match swiglu {
            true => Gating::Softmax,
            false => Gating::Sigmoid { biases: b.vector(name("correction_bias"), count, 0.0), total: 1.5 },
        };
        let first = ["gates", "ups"].map(name)[..if swiglu { layer + 1 } else { 1 }].to_vec();
        let chosen = if layer == 0 { count.min(Experts::MOST_CHOSEN) } else { chosen };
        let (down, curve, shared) = (vec![name("downs")], swiglu.then_some(Curve::SILU), Some(shared));
        let spec = ExpertsSpec { first, down, inner, chosen, gating, scales: None, curve, shared, shared_gate: gate };
        b.experts(x, scores, spec)
    }

    /// Two layers with norms on both sides of each sublayer, between a scaled table and capped logits. The first sees
    /// a window. The second has one key head, twice as wide, of which a quarter turns and which gives its values too.
    fn sliding(&self) -> Program {
        let (mut b, width, inner) = (Builder::default(), self.width, self.inner);
        let mut stream = b.embed("table", self.vocabulary, width);
        b.scale(&stream, (width as f32).sqrt());
        let mut x = b.norm(&mut stream, "first", 1e-6);
        for (layer, window) in [self.window, None].into_iter().enumerate() {
            let name = |part: &str| format!("{layer}.{part}");
            let gain = |b: &mut Builder, part: &str| b.vector(name(part), width, 0.0);
            let (head_dim, kv_heads) = (self.head_dim << layer, if layer == 0 { self.kv_heads } else { 1 });
            let frequencies =
                (0..head_dim >> (1 + 2 * layer)).map(|pair| libm::powf(1e4, -2.0 * pair as f32 / head_dim as f32));
            let rope = b.rope(Rope { reach: head_dim / 2, ..Rope::leading(frequencies.collect()) });
            let [query, key] =
                [("q", self.heads), ("k", kv_heads)].map(|(part, heads)| b.linear(x, &name(part), heads * head_dim));
            let value = if layer == 0 { b.linear(x, &name("v"), key.width) } else { key };
            let [query_norm, key_norm] = ["qn", "kn"].map(|part| Some(b.gain(&name(part), head_dim, 1e-6)));
            let plain = AttentionSpec::plain(head_dim, rope);
            let spec = AttentionSpec { query_norm, key_norm, value_epsilon: Some(1e-6), window, ..plain };
            let mixed = b.attention([query, key, value], &spec);
            let branches = vec![(b.linear(mixed, &name("o"), width), None)];
            let addition = Addition { branches, gain: gain(&mut b, "attended"), scalar: None };
            let gains = ["mlp", "router", "experts"].map(|part| gain(&mut b, part));
            let inputs = b.sandwich(&stream, addition, &gains, 1e-6);

            let [gate, up] = ["gate", "up"].map(|part| b.linear(inputs[0], &name(part), inner));
            let hidden = b.glu(gate, up, Curve::GELU);
            let mut branches = vec![(b.linear(hidden, &name("down"), width), Some(gain(&mut b, "dense")))];
            if let Some([count, chosen]) = self.experts {
                let scores = b.linear(inputs[1], &name("scores"), count);
                let spec = ExpertsSpec {
                    first: vec![name("gates")],
                    down: vec![name("downs")],
                    inner,
                    chosen: if layer == 0 { count.min(Experts::MOST_CHOSEN) } else { chosen },
                    gating: Gating::Softmax,
                    scales: Some(b.vector(name("scales"), count, 0.0)),
                    curve: Some(Curve::GELU),
                    shared: None,
                    shared_gate: None,
                };
                branches.push((b.experts(inputs[2], scores, spec), Some(gain(&mut b, "routed"))));
            }
            let scalar = Some(b.vector(name("scalar"), 1, -0.5));
            let (addition, next) = (Addition { branches, gain: gain(&mut b, "mixed"), scalar }, gain(&mut b, "next"));
            x = b.sandwich(&stream, addition, &[next], 1e-6)[0];
        }
        let logits = b.linear(x, "table", self.vocabulary);
        b.cap(logits, Some(2.0));
        b.finish(logits).with_kv_type(self.stored)
    }

    pub fn weights(&self) -> RandomWeights {
        RandomWeights { format: self.format }
    }
}

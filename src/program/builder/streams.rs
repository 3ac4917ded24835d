//! The calls for a residual of several streams, under either kind of hyper-connection.

use super::{Builder, Stream};
use crate::program::{BufferId, Collapse, Norm, Op, Role, STREAMS, Streams, View};

/// The streams, with what their next connection will deal out to them.
pub struct Braid {
    pub(super) buffer: BufferId,
    delta: Option<View>,
    /// How it will be dealt out. With neither, each stream gets all of it.
    gates: Option<View>,
    mixes: Option<BufferId>,
}

impl Braid {
    pub fn add(&mut self, delta: View) {
        assert!(self.delta.replace(delta).is_none(), "a connection must come between two additions");
    }

    /// Its values, once nothing is left to add.
    pub fn buffer(&self) -> BufferId {
        assert!(self.delta.is_none(), "a connection must bring it up to date first");
        self.buffer
    }
}

/// The settings of [`Collapse`].
#[derive(Clone, Copy)]
pub struct WeighingSpec {
    pub floor: f32,
    pub rounds: usize,
}

impl Builder {
    /// Each stream starts as a copy of this one.
    pub fn braid(&mut self, stream: &Stream) -> Braid {
        let from = self.whole(stream.buffer());
        let buffer = self.buffer(STREAMS * from.width, Role::Stream);
        let copies = (0..STREAMS).map(|at| Op::Copy { from, to: View { buffer, offset: at * from.width, ..from } });
        self.program.body.extend(copies);
        Self::braid_in(buffer)
    }

    /// For a buffer that holds the streams already.
    pub fn braid_in(buffer: BufferId) -> Braid {
        Braid { buffer, delta: None, gates: None, mixes: None }
    }

    /// Brings the streams up to date, and normalises each.
    pub fn inject(&mut self, braid: &mut Braid, module: &str, epsilon: f32) -> BufferId {
        let (streams, delta, gates) = (braid.buffer, braid.delta.take(), braid.gates.take());
        let norm = self.gain(module, self.width(streams), epsilon);
        let out = self.buffer(self.width(streams), Role::Activation);
        self.program.body.push(Op::Streams(Streams::Inject { streams, delta, gates, norm, out }));
        out
    }

    /// Qwen's connection, after its [`Self::inject`]: the mean of the `normalised` streams, under gates that pass through
    /// `rank` values. With a `braid`, that will take the sublayer's result under gates too.
    pub fn gated_mean(
        &mut self,
        normalised: BufferId,
        module: &str,
        rank: usize,
        braid: Option<&mut Braid>,
    ) -> BufferId {
        let (width, name) = (self.width(normalised), |part: &str| format!("{module}.{part}"));
        let input = self.linear(normalised, &name("input_mix_weight_down"), rank);
        if let Some(braid) = braid {
            braid.gates = Some(self.linear(normalised, &name("block_inject_weight"), STREAMS));
        }
        let [squeezed, out] = [rank, width / STREAMS].map(|width| self.buffer(width, Role::Activation));
        self.program.body.push(Op::Streams(Streams::Squeeze { input, out: squeezed }));
        let gates = Some(self.linear(squeezed, &name("input_mix_weight_up"), width));
        self.program.body.push(Op::Streams(Streams::Average { input: normalised, gates, out }));
        out
    }

    /// Brings the streams up to date, and returns a copy.
    pub fn remix(&mut self, braid: &mut Braid) -> BufferId {
        let (streams, delta, mixes) = (braid.buffer, braid.delta.take(), braid.mixes.take());
        let out = self.buffer(self.width(streams), Role::Activation);
        self.program.body.push(Op::Streams(Streams::Remix { streams, delta, mixes, out }));
        out
    }

    /// GLM's and DeepSeek's connection, given the `copy` from its [`Self::remix`]. Its tensors' names start with
    /// `prefix`. Unless it has no `rounds`, the braid will take the sublayer's result under a mix.
    pub fn collapse(
        &mut self,
        braid: &mut Braid,
        copy: BufferId,
        prefix: &str,
        spec: WeighingSpec,
        norm: Norm,
    ) -> BufferId {
        let (WeighingSpec { floor, rounds }, streams) = (spec, braid.buffer);
        let (logits, kinds) = if rounds > 0 { (Collapse::LOGITS, 3) } else { (STREAMS, 1) };
        let raw = self.linear(copy, &format!("{prefix}fn"), logits);
        let [scales, bases] =
            [("scale", kinds), ("base", logits)].map(|(part, len)| self.vector(format!("{prefix}{part}"), len, 0.0));
        braid.mixes = (rounds > 0).then(|| self.buffer(Collapse::MIXES_WIDTH, Role::Plain));
        let out = self.buffer(self.width(streams) / STREAMS, Role::Activation);
        let op = Collapse { streams, raw, scales, bases, floor, rounds, mixes: braid.mixes, norm, out };
        self.program.body.push(Op::Streams(Streams::Collapse(op)));
        out
    }

    /// Of streams that are up to date.
    pub fn mean(&mut self, braid: &Braid) -> Stream {
        let out = self.buffer(self.width(braid.buffer) / STREAMS, Role::Stream);
        self.program.body.push(Op::Streams(Streams::Average { input: braid.buffer(), gates: None, out }));
        Stream { buffer: out, delta: None }
    }

    /// Marks what an MTP head takes, in a model whose layers each leave several streams.
    pub fn end_layers_with(&mut self, state: BufferId) {
        self.program.last_state = Some((self.program.body.len(), state));
    }
}

//! The launches of the ops that store keys and values, and attend to them.

use anyhow::Result;

use super::Launcher;
use crate::backend::gpu::args::{self, LANES};
use crate::backend::gpu::kinds::{Keying, Kind};
use crate::backend::gpu::{Address, Gpu, Grid, Memory, Stream};
use crate::program::{BufferId, Keys, KvType, Op, Sight, Sparse};

/// The partials over one source of keys, for a GPU to launch.
pub struct Attention<'a, Kernel> {
    pub kernel: &'a Kernel,
    pub grid: Grid,
    /// Whether its keys are notes or pools.
    #[cfg_attr(target_os = "macos", expect(dead_code, reason = "only CUDA has another kernel for them"))]
    pub is_latent: bool,
    pub args: args::Attend,
}

impl<Kernel> Attention<'_, Kernel> {
    pub fn launch(&self, stream: &impl Stream<Kernel = Kernel>) -> Result<()> {
        stream.launch(self.kernel, self.grid, self.args)
    }
}

impl<G: Gpu> Launcher<'_, G> {
    pub(super) fn paged(&self, op: &Op) -> Result<()> {
        let (resident, kernels) = (self.resident, self.gpu.paged(self.resident.program.kv_type()));
        match *op {
            Op::RopeStore { query, key, value, query_norm, key_norm, value_epsilon, rope, state, out } => {
                let layer = resident.program.states[state.0];
                let (pass, heads) = (self.pass_in(layer.store()), (query.width + key.width) / layer.head_dim);
                let [query, key, value] = [query, key, value].map(|view| self.projection(view));
                let [(query_gain, query_epsilon), (key_gain, key_epsilon)] =
                    [query_norm, key_norm].map(|norm| self.norm(norm));
                let args = args::RopeStore {
                    pass,
                    query,
                    key,
                    value,
                    query_gain,
                    key_gain,
                    turns: self.turns(rope),
                    out: self.address(out),
                    state: resident.paged.states[state.0],
                    query_epsilon,
                    key_epsilon,
                    value_epsilon: value_epsilon.unwrap_or(0.0),
                    pairs: resident.program.ropes[rope.0].frequencies.len() as u32,
                    reach: resident.program.ropes[rope.0].reach as u32,
                };
                self.stream.launch(kernels.rope_store(layer.head_dim), self.each_row(heads * LANES, 128), args)
            }
            Op::Attend { query, state, sight, scale, gate, out } => {
                let (keys, pools, index, sinks) = (Keys::Paged(state), None, None, None);
                self.attend(op, &Sparse { query, keys, sight, pools, index, sinks, scale, gate, out })
            }
            Op::Sparse(ref sparse) => self.attend(op, sparse),
            _ => unreachable!("{op:?} touches no page"),
        }
    }

    /// `operands` are those of `op`.
    fn attend(&self, op: &Op, operands: &Sparse) -> Result<()> {
        let (resident, &Sparse { query, keys, sight, pools, sinks, scale, gate, out, .. }) = (self.resident, operands);
        let kinds = Kind::of(op, &resident.program, |head_dim| self.gpu.breadth(head_dim));
        let sources = [keys].into_iter().chain(pools.map(Keys::Latent));
        let regions = [0, resident.later_partials as u64].map(|offset| resident.partials.address() + offset);
        let (mut passes, mut works) = ([0; 2], Vec::new());
        for (at, (&kind, keys)) in kinds.iter().zip(sources).enumerate() {
            passes[at] =
                resident.passes.iter().find(|(it, _)| it.kind == kind).expect("each kind has an upload").1.address();
            // The upload has moved the rows of a list or a block to where they see just what they should.
            let sight = match kind.keying {
                Keying::Listed(listing) => self.list(operands, listing, passes[at]).map(|()| Sight::default())?,
                Keying::Block => Sight { ahead: false, ..sight },
                _ => sight,
            };
            works.push(self.attention((passes[at], kind), (query, scale), (keys, sight), regions[at]));
        }
        G::attend(self, &works)?;

        let geometry = kinds[0].geometry;
        let args = args::Merge {
            pass: passes[0],
            partials: regions[0],
            later_pass: passes[1],
            later_partials: regions[1],
            sinks: self.any_vector(sinks),
            gate: self.any_projection(gate),
            out: self.activation(out),
            heads: (geometry.kv_heads * geometry.group) as u32,
            head_shift: geometry.head_dim.ilog2(),
        };
        let stored = if matches!(keys, Keys::Paged(_)) { resident.program.kv_type() } else { KvType::Bf16 };
        self.stream.launch(&self.gpu.paged(stored).merge_attention, self.each_row(self.width(out) / 4, 128), args)
    }

    fn attention(
        &self,
        (pass, Kind { geometry, .. }): (Address, Kind),
        (query, scale): (BufferId, f32),
        (keys, sight): (Keys, Sight),
        partials: Address,
    ) -> Attention<'_, G::Kernel> {
        let (paged, stored) = (&self.resident.paged, self.resident.program.kv_type());
        let (kernel, state) = match keys {
            Keys::Paged(id) => (self.gpu.paged(stored).attend(geometry.head_dim), paged.states[id.0]),
            Keys::Latent(id) => (self.gpu.braided().attend(geometry.head_dim), paged.notes[id.0].into()),
        };
        let args = args::Attend {
            pass,
            query: self.address(query),
            partials,
            state,
            group: geometry.group as u32,
            scale,
            window: sight.window.unwrap_or(i32::MAX as usize) as u32,
            ahead: sight.ahead.into(),
            longest_split: geometry.longest_split() as u32,
        };
        Attention {
            kernel,
            grid: G::attention_grid(geometry, self.spans),
            is_latent: matches!(keys, Keys::Latent(_)),
            args,
        }
    }
}

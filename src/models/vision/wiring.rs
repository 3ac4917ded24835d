//! What the towers share: their settings, and matrices padded to what the kernels take.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::{CHANNELS, FRAMES, MERGED};
use crate::checkpoint::{Arrangement, Config, Shape};
use crate::models::Tensors;
use crate::models::checks::check_size;
use crate::program::{AttentionSpec, BufferId, Builder, Role, RopeId, Stream};

/// Every backend takes widths in multiples of this.
const UNIT: usize = 32;
const PREFIXES: [&str; 4] = ["model.visual", "vision_tower", "vision_model", "visual"];

pub type Places = Vec<Option<usize>>;

#[derive(Clone, Copy, Deserialize)]
pub struct Sizes {
    pub depth: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_heads: usize,
    pub out_hidden_size: usize,
    pub patch_size: usize,
    #[serde(default)]
    rope_parameters: Axial,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct Axial {
    rope_theta: Option<f32>,
}

pub struct Wiring<'a> {
    pub b: Builder,
    pub sizes: Sizes,
    pub arrangements: HashMap<String, Arrangement>,
    prefix: &'static str,
    /// Whether the weights are here, so that their shapes can be checked.
    is_stored: bool,
    tensors: Tensors<'a>,
    rope: RopeId,
}

impl<'a> Wiring<'a> {
    pub fn new(config: &Config, tensors: Tensors<'a>) -> Result<Self> {
        let vision = config.section("vision_config").context("this checkpoint has no vision_config")?;
        vision.expect(&[
            ("spatial_merge_size", json!(MERGED)),
            ("temporal_patch_size", json!(FRAMES)),
            ("in_channels", json!(CHANNELS)),
            ("deepstack_visual_indexes", json!([])),
        ])?;
        let sizes: Sizes = vision.parse()?;
        check_size("the tower's depth", sizes.depth, 1, 256)?;
        check_size("the tower's hidden_size", sizes.hidden_size, UNIT, 4096)?;
        check_size("the tower's intermediate_size", sizes.intermediate_size, 1, 1 << 16)?;
        check_size("the tower's out_hidden_size", sizes.out_hidden_size, UNIT, 1 << 14)?;
        check_size("the tower's patch_size", sizes.patch_size, 1, 64)?;
        check_size("the tower's num_heads", sizes.num_heads, 1, 256)?;
        ensure!(sizes.hidden_size.is_multiple_of(sizes.num_heads), "the tower's num_heads does not divide its width");
        check_size("the width of the tower's heads", sizes.hidden_size / sizes.num_heads, 8, 128)?;
        let theta = sizes.rope_parameters.rope_theta.unwrap_or(1e4);
        ensure!(theta >= 1.0, "the tower's rope_theta is {theta}, under 1");
        let found = PREFIXES.into_iter().find(|prefix| tensors(&format!("{prefix}.patch_embed.proj.weight")).is_some());
        let mut b = Builder::default();
        let rope = b.axial_rope(theta, sizes.hidden_size / sizes.num_heads);
        let (prefix, is_stored) = (found.unwrap_or(PREFIXES[0]), found.is_some());
        Ok(Self { b, sizes, arrangements: HashMap::new(), prefix, is_stored, tensors, rope })
    }

    pub fn name(&self, part: &str) -> String {
        format!("{}.{part}", self.prefix)
    }

    pub fn head_dim(&self) -> usize {
        self.sizes.hidden_size / self.sizes.num_heads
    }

    /// Declares the matrix that stacks these `parts`, and returns its name.
    pub fn matrix(&mut self, parts: &[&str], outputs: Places, inputs: Places) -> Result<String> {
        let [stacked, stored_inputs] = [&outputs, &inputs].map(|places| places.iter().flatten().count());
        let stored = Shape { outputs: stacked / parts.len(), inputs: stored_inputs };
        let modules = Vec::from_iter(parts.iter().map(|part| self.name(part)));
        for name in modules.iter().map(|module| format!("{module}.weight")).filter(|_| self.is_stored) {
            let shape = (self.tensors)(&name).with_context(|| format!("the tensor {name} is missing"))?;
            ensure!(
                shape.first() == Some(&stored.outputs) && shape[1..].iter().product::<usize>() == stored.inputs,
                "{name} is {shape:?} and not {} by {}. A tower must be stored unquantised",
                stored.outputs,
                stored.inputs
            );
        }
        let name = modules[0].clone();
        self.arrangements.insert(name.clone(), Arrangement { modules, stored, outputs, inputs });
        Ok(name)
    }

    /// The same for one that needs only padding.
    pub fn plain(&mut self, part: &str, outputs: usize, inputs: usize) -> Result<String> {
        self.matrix(&[part], padded(outputs), padded(inputs))
    }

    /// Whether a convolution's weights have their channels last, as MLX stores them.
    pub fn has_channels_last(&self, part: &str, channels: usize) -> bool {
        (self.tensors)(&self.name(&format!("{part}.weight"))).is_some_and(|shape| shape.get(1) != Some(&channels))
    }

    /// Starts the stream from each row's patch, which is given by channel first. With `positions`, a value to add to
    /// each column follows.
    pub fn embed(&mut self, positions: bool) -> Result<Stream> {
        let (width, each) = (self.sizes.hidden_size, FRAMES * self.sizes.patch_size.pow(2));
        let mut inputs = padded(CHANNELS * each);
        if self.has_channels_last("patch_embed.proj", CHANNELS) {
            inputs.iter_mut().flatten().for_each(|at| *at = *at % each * CHANNELS + *at / each);
        }
        let patch = self.b.given(0, inputs.len(), Role::Activation);
        let placed = positions.then(|| self.b.given(inputs.len(), width, Role::Plain));
        let module = self.matrix(&["patch_embed.proj"], padded(width), inputs)?;
        Ok(self.b.biased_stream(patch, &module, width, placed))
    }

    /// Adds a block's attention to the stream. Its heads are padded with zeros to a power of two.
    pub fn attend(&mut self, stream: &Stream, x: BufferId, block: &str, norms: Option<f32>) -> Result<()> {
        let (width, dim) = (self.sizes.hidden_size, self.head_dim());
        let wide = dim.next_power_of_two().max(UNIT);
        ensure!(norms.is_none() || dim == wide, "the tower's heads are {dim} wide, and normalised ones must be {wide}");
        let heads = |count: usize| {
            Places::from_iter((0..count * wide).map(|at| (at % wide < dim).then_some(at / wide * dim + at % wide)))
        };
        let (all, mixed) = (heads(3 * self.sizes.num_heads), heads(self.sizes.num_heads));
        let (outputs, module) = (all.len(), self.matrix(&[&format!("{block}.attn.qkv")], all, padded(width))?);
        let projected = self.b.biased(x, &module, outputs);
        let [query_norm, key_norm] = ["q_norm", "k_norm"].map(|part| {
            let module = self.name(&format!("{block}.attn.{part}"));
            norms.map(|epsilon| self.b.gain(&module, dim, epsilon))
        });
        let spec = AttentionSpec { head_dim: wide, query_norm, key_norm, ..AttentionSpec::plain(dim, self.rope) };
        let module = self.matrix(&[&format!("{block}.attn.proj")], padded(width), mixed)?;
        let attended = self.b.block_attention(projected, &spec);
        self.b.add_biased(stream, attended, &module);
        Ok(())
    }
}

/// So many places in order, and then zeros up to a width that can be run.
pub fn padded(count: usize) -> Places {
    (0..count.next_multiple_of(UNIT)).map(|at| (at < count).then_some(at)).collect()
}

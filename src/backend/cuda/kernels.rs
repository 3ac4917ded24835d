//! The generated PTX, and its kernels compiled for one card.

use std::sync::{Arc, OnceLock};

use anyhow::Result;
use rayon::prelude::*;

use super::driver::{Context, Function, Module};
use super::pack::Unpacker;
use crate::backend::gpu::{BraidedKernels, PagedKernels, PortableKernels, sizes};
use crate::program::KvType;

/// The rows in each matmul kernel's tile.
pub const TILE_ROWS: [usize; 5] = [8, 16, 32, 64, 128];
/// And in each of those for experts.
pub const ROUTED_ROWS: [usize; 2] = [8, 64];
/// The modules that come before those of the formats.
const SHARED_MODULES: usize = 2;
/// And the four after them, counted from the end.
const PACKED: usize = 4;
const BRAIDED: usize = 3;
const FLOAT16_INPUTS: usize = 2;
const FLOAT8_INPUTS: usize = 1;

/// The two sets give the same bits, but for FP8 activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelSet {
    /// Compute capability 8.0 and up.
    Base,
    /// Exactly 9.0: `wgmma`, bulk copies, and kernels that start before the one ahead ends.
    Hopper,
}

macro_rules! ptx {
    ($architecture:literal, $with_fp8:literal) => {
        ptx!($architecture, $with_fp8: "portable", "attention", "matmul_bf16", "matmul_f16", "matmul_f32", "matmul_affine4",
            "matmul_affine8", "matmul_affine4wide", "matmul_affine8wide", "matmul_planes4", "matmul_planes8",
            "matmul_planes4wide", "matmul_planes8wide", "matmul_float4", "matmul_float8",
            "matmul_trellishalves", "matmul_trellisbytes", "packed", "braided", "float16_inputs")
    };
    ($architecture:literal, $with_fp8:literal: $($module:literal),*) => {
        &[
            $(include_str!(concat!("../../../kernels/ptx/", $architecture, "/", $module, ".ptx")),)*
            include_str!(concat!("../../../kernels/ptx/", $with_fp8, "/float8_inputs.ptx")),
        ]
    };
}

impl KernelSet {
    /// The portable kernels, attention, a module for each [`Unpacker`] in its order, that for packed keys and values,
    /// that of [`BraidedKernels`], and the [`InputKernels`] for f16 and for FP8.
    pub fn modules(self) -> &'static [&'static str] {
        match self {
            Self::Base => ptx!("sm_80", "sm_89"),
            Self::Hopper => ptx!("sm_90a", "sm_90a"),
        }
    }
}

pub struct Kernels {
    pub portable: PortableKernels<Function>,
    bf16: PagedKernels<Function>,
    packed: OnceLock<PagedKernels<Function>>,
    /// With attention abreast, which only Hopper's set has.
    braided: OnceLock<(BraidedKernels<Function>, Option<Function>)>,
    float16: OnceLock<InputKernels>,
    float8: OnceLock<InputKernels>,
    formats: Vec<OnceLock<FormatKernels>>,
    set: KernelSet,
}

struct FormatKernels {
    embed: Function,
    matmul: Vec<Function>,
    routed: Vec<Function>,
}

/// For activations that are not bf16.
pub struct InputKernels {
    /// Writes them.
    pub convert: Function,
    matmul: Vec<Function>,
}

impl InputKernels {
    fn of(module: &Arc<Module>, convert: &str) -> Result<Self> {
        let matmul = sizes("matmul", &TILE_ROWS, |name| module.function(name))?;
        Ok(Self { convert: module.function(convert)?, matmul })
    }

    pub fn matmul(&self, tile_rows: usize) -> &Function {
        &self.matmul[tile_index(tile_rows)]
    }
}

fn tile_index(tile_rows: usize) -> usize {
    (tile_rows / TILE_ROWS[0]).ilog2() as usize
}

fn paged(portable: &Arc<Module>, attention: &Arc<Module>) -> Result<PagedKernels<Function>> {
    PagedKernels::find(|name| portable.function(name), |name| attention.function(name))
}

impl FormatKernels {
    fn of(module: &Arc<Module>) -> Result<Self> {
        let named = |name: &str| module.function(name);
        let (matmul, routed) = (sizes("matmul", &TILE_ROWS, named)?, sizes("routed", &ROUTED_ROWS, named)?);
        Ok(Self { embed: module.function("embed")?, matmul, routed })
    }
}

impl Kernels {
    /// Leaves the rarer modules for [`Self::add`] and its like.
    pub fn compile(context: &Arc<Context>, set: KernelSet) -> Result<Self> {
        let (usual, rare) =
            set.modules()[..set.modules().len() - PACKED].split_at(SHARED_MODULES + Unpacker::Planes4 as usize);
        let modules: Vec<_> = usual.par_iter().map(|ptx| Module::compile(context, ptx)).collect::<Result<_>>()?;
        let (portable, attention) = (&modules[0], &modules[1]);
        let formats = modules[SHARED_MODULES..].iter().map(|module| Ok(FormatKernels::of(module)?.into()));
        Ok(Self {
            portable: PortableKernels::find(|name| portable.function(name))?,
            bf16: paged(portable, attention)?,
            packed: OnceLock::new(),
            braided: OnceLock::new(),
            float16: OnceLock::new(),
            float8: OnceLock::new(),
            formats: formats.chain(rare.iter().map(|_| Ok(OnceLock::new()))).collect::<Result<_>>()?,
            set,
        })
    }

    /// Compiles an unpacking step's kernels, and returns whether they are new.
    pub fn add(&self, context: &Arc<Context>, unpacker: Unpacker) -> Result<bool> {
        self.add_module(
            context,
            SHARED_MODULES + unpacker as usize,
            &self.formats[unpacker as usize],
            FormatKernels::of,
        )
    }

    /// The same for the kernels of packed keys and values.
    pub fn add_packed(&self, context: &Arc<Context>) -> Result<bool> {
        let find = |module: &_| paged(module, module);
        self.add_module(context, self.set.modules().len() - PACKED, &self.packed, find)
    }

    pub fn add_braided(&self, context: &Arc<Context>) -> Result<bool> {
        self.add_module(context, self.set.modules().len() - BRAIDED, &self.braided, |module| {
            let abreast = (self.set == KernelSet::Hopper).then(|| module.function("attend_abreast")).transpose()?;
            Ok((BraidedKernels::find(|name| module.function(name))?, abreast))
        })
    }

    pub fn add_float16(&self, context: &Arc<Context>) -> Result<bool> {
        let find = |module: &_| InputKernels::of(module, "rotate_to_float16");
        self.add_module(context, self.set.modules().len() - FLOAT16_INPUTS, &self.float16, find)
    }

    pub fn add_float8(&self, context: &Arc<Context>) -> Result<bool> {
        let find = |module: &_| InputKernels::of(module, "narrow_inputs");
        self.add_module(context, self.set.modules().len() - FLOAT8_INPUTS, &self.float8, find)
    }

    fn add_module<T>(
        &self,
        context: &Arc<Context>,
        index: usize,
        kernels: &OnceLock<T>,
        find: impl FnOnce(&Arc<Module>) -> Result<T>,
    ) -> Result<bool> {
        Ok(kernels.get().is_none() && kernels.set(find(&Module::compile(context, self.set.modules()[index])?)?).is_ok())
    }

    pub fn braided(&self) -> &BraidedKernels<Function> {
        &self.braided.get().expect("a runner adds them when it loads").0
    }

    pub fn abreast(&self) -> Option<&Function> {
        self.braided.get()?.1.as_ref()
    }

    pub fn float16(&self) -> &InputKernels {
        self.float16.get().expect("a runner adds them when it loads")
    }

    pub fn float8(&self) -> &InputKernels {
        self.float8.get().expect("a runner adds them when it loads")
    }

    pub fn paged(&self, stored: KvType) -> &PagedKernels<Function> {
        if stored.is_packed() { self.packed.get().expect("a runner adds them when it loads") } else { &self.bf16 }
    }

    pub fn embed(&self, unpacker: Unpacker) -> &Function {
        &self.format(unpacker).embed
    }

    pub fn matmul(&self, unpacker: Unpacker, tile_rows: usize) -> &Function {
        &self.format(unpacker).matmul[tile_index(tile_rows)]
    }

    pub fn routed(&self, unpacker: Unpacker, tile: usize) -> &Function {
        &self.format(unpacker).routed[tile]
    }

    fn format(&self, unpacker: Unpacker) -> &FormatKernels {
        self.formats[unpacker as usize].get().expect("a runner's formats are added when it loads")
    }
}

#[cfg(test)]
mod tests {
    use super::super::args::{Abreast, Embed, Matmul, Narrow, Routed};
    use super::*;
    use crate::backend::gpu::args;

    #[test]
    fn every_kernel_takes_a_struct_of_the_size_declared_here() {
        let size = |kernel: &str| match kernel.trim_end_matches(|c: char| c.is_ascii_digit()) {
            "add_norm" | "add_norm_lean" => size_of::<args::AddNorm>(),
            "sandwich" => size_of::<args::Sandwich>(),
            "map_values" => size_of::<args::Map>(),
            "sum_values" => size_of::<args::Sum>(),
            "glu" | "square_relu" => size_of::<args::Glu>(),
            "rope_store" | "rope_store_wide" => size_of::<args::RopeStore>(),
            "merge_attention" => size_of::<args::Merge>(),
            "ready_steps" | "delta_rule_" | "kimi_" | "mamba_" => size_of::<args::Recur>(),
            "gated_norm" | "group_norm" => size_of::<args::GatedNorm>(),
            "rotate_runs" | "rotate_to_float" => size_of::<args::Rotate>(),
            "activate_seats" => size_of::<args::Activate>(),
            "route" | "route_by_token" => size_of::<args::Route>(),
            "seat_pairs" => size_of::<args::Seat>(),
            "spread_rows" => size_of::<args::Spread>(),
            "parcel_results" => size_of::<args::Parcel>(),
            "mix_experts" => size_of::<args::Mix>(),
            "routed_" => size_of::<Routed>(),
            "copy_columns" => size_of::<args::CopyColumns>(),
            "blend" => size_of::<args::Blend>(),
            "gather_stream" => size_of::<args::GatherStream>(),
            "gather_activation" => size_of::<args::GatherActivation>(),
            "relocate" | "relocate_notes" => size_of::<args::Relocate>(),
            "segment_maxima" | "draw" => size_of::<args::Draw>(),
            "steer" => size_of::<args::Steer>(),
            "add_masses" | "score" => size_of::<args::Score>(),
            "read_memory" => size_of::<args::Read>(),
            "attend_" => size_of::<args::Attend>(),
            "attend_abreast" => size_of::<Abreast>(),
            "scatter_runs" => size_of::<args::Scatter>(),
            "prepare_heads" => size_of::<args::Prepare>(),
            "weigh_members" | "store_pools" => size_of::<args::Pool>(),
            "score_groups" | "list_keys" => size_of::<args::ListKeys>(),
            "inject_streams" => size_of::<args::Inject>(),
            "squeeze_gates" | "average_streams" => size_of::<args::Average>(),
            "remix_streams" => size_of::<args::Remix>(),
            "collapse_streams" => size_of::<args::Collapse>(),
            "recall_ngrams" => size_of::<args::Recall>(),
            "echo_ngrams" => size_of::<args::Echo>(),
            "spread_groups" | "collect_groups" => size_of::<args::Group>(),
            "narrow_inputs" => size_of::<Narrow>(),
            "embed" => size_of::<Embed>(),
            "matmul_" => size_of::<Matmul>(),
            other => panic!("no struct is known for {other}"),
        };
        for ptx in [KernelSet::Base, KernelSet::Hopper].iter().flat_map(|set| set.modules()) {
            let entries: Vec<&str> = ptx.split(".entry ").skip(1).collect();
            assert!(!entries.is_empty());
            for entry in entries {
                let (kernel, rest) = entry.split_once('(').unwrap();
                let parameters = rest.split_once(')').unwrap().0.trim();
                assert_eq!(parameters, format!(".param .align 8 .b8 {kernel}_param_0[{}]", size(kernel)));
            }
        }
    }

    #[test]
    fn no_kernel_uses_approximate_arithmetic() {
        for ptx in [KernelSet::Base, KernelSet::Hopper].iter().flat_map(|set| set.modules()) {
            // Without `.rn`, the driver's compiler may also fuse a product into a sum.
            for loose in [".approx", ".ftz", "div.full", "mul.f32", "add.f32", "sub.f32"] {
                assert!(!ptx.contains(loose), "{loose} in {}", ptx.lines().next().unwrap());
            }
        }
    }
}

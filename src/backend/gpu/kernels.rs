//! The kernels that every GPU has, by their names in kernels/.

use anyhow::Result;

use crate::program::{Op, Program, Rule};

pub const HEAD_DIMS: [usize; 5] = [32, 64, 128, 256, 512];
/// Of recurrent layers.
pub const KEY_DIMS: [usize; 3] = [32, 64, 128];

pub struct PortableKernels<Kernel> {
    pub sandwich: Kernel,
    pub map_values: Kernel,
    pub sum_values: Kernel,
    pub glu: Kernel,
    pub ready_steps: Kernel,
    pub gated_norm: Kernel,
    pub rotate_runs: Kernel,
    pub route: Kernel,
    pub route_by_token: Kernel,
    pub seat_pairs: Kernel,
    pub spread_rows: Kernel,
    pub parcel_results: Kernel,
    pub mix_experts: Kernel,
    pub square_relu: Kernel,
    pub group_norm: Kernel,
    pub activate_seats: Kernel,
    pub copy_columns: Kernel,
    pub blend: Kernel,
    pub gather_stream: Kernel,
    pub gather_activation: Kernel,
    pub scatter_runs: Kernel,
    pub segment_maxima: Kernel,
    pub draw: Kernel,
    pub steer: Kernel,
    pub add_masses: Kernel,
    pub score: Kernel,
    pub read_memory: Kernel,
    add_norm: [Kernel; 2],
    delta_rule: Vec<Kernel>,
    kimi: Vec<Kernel>,
    mamba: Vec<Kernel>,
}

impl<Kernel> PortableKernels<Kernel> {
    pub fn find(named: impl Fn(&str) -> Result<Kernel>) -> Result<Self> {
        Ok(Self {
            add_norm: [named("add_norm")?, named("add_norm_lean")?],
            sandwich: named("sandwich")?,
            map_values: named("map_values")?,
            sum_values: named("sum_values")?,
            glu: named("glu")?,
            ready_steps: named("ready_steps")?,
            gated_norm: named("gated_norm")?,
            rotate_runs: named("rotate_runs")?,
            route: named("route")?,
            route_by_token: named("route_by_token")?,
            seat_pairs: named("seat_pairs")?,
            spread_rows: named("spread_rows")?,
            parcel_results: named("parcel_results")?,
            mix_experts: named("mix_experts")?,
            square_relu: named("square_relu")?,
            group_norm: named("group_norm")?,
            activate_seats: named("activate_seats")?,
            copy_columns: named("copy_columns")?,
            blend: named("blend")?,
            gather_stream: named("gather_stream")?,
            gather_activation: named("gather_activation")?,
            scatter_runs: named("scatter_runs")?,
            segment_maxima: named("segment_maxima")?,
            draw: named("draw")?,
            steer: named("steer")?,
            add_masses: named("add_masses")?,
            score: named("score")?,
            read_memory: named("read_memory")?,
            delta_rule: sizes("delta_rule", &KEY_DIMS, &named)?,
            kimi: sizes("kimi", &KEY_DIMS, &named)?,
            mamba: sizes("mamba", &KEY_DIMS, &named)?,
        })
    }

    /// Up to 16 rows, a lean block starts beside the matmul before it. Past 128, there are more blocks than
    /// multiprocessors.
    pub fn add_norm(&self, rows: usize) -> &Kernel {
        &self.add_norm[usize::from(!(17..=128).contains(&rows))]
    }

    pub fn recur(&self, rule: Rule, key_dim: usize) -> &Kernel {
        let sizes = match rule {
            Rule::Delta { .. } => &self.delta_rule,
            Rule::Kimi { .. } => &self.kimi,
            Rule::Mamba { .. } => &self.mamba,
        };
        &sizes[(key_dim / KEY_DIMS[0]).ilog2() as usize]
    }
}

/// Those that depend on how keys and values are stored.
pub struct PagedKernels<Kernel> {
    pub merge_attention: Kernel,
    pub relocate: Kernel,
    attend: Vec<Kernel>,
    rope_store: [Kernel; 2],
}

impl<Kernel> PagedKernels<Kernel> {
    pub fn find(portable: impl Fn(&str) -> Result<Kernel>, attention: impl Fn(&str) -> Result<Kernel>) -> Result<Self> {
        Ok(Self {
            rope_store: [portable("rope_store")?, portable("rope_store_wide")?],
            merge_attention: portable("merge_attention")?,
            relocate: portable("relocate")?,
            attend: sizes("attend", &HEAD_DIMS, attention)?,
        })
    }

    pub fn rope_store(&self, head_dim: usize) -> &Kernel {
        &self.rope_store[usize::from(head_dim > 256)]
    }

    pub fn attend(&self, head_dim: usize) -> &Kernel {
        &self.attend[(head_dim / HEAD_DIMS[0]).ilog2() as usize]
    }
}

/// Those of models with several streams and sparse attention.
pub struct BraidedKernels<Kernel> {
    pub relocate_notes: Kernel,
    pub prepare_heads: Kernel,
    pub weigh_members: Kernel,
    pub store_pools: Kernel,
    pub score_groups: Kernel,
    pub list_keys: Kernel,
    pub inject_streams: Kernel,
    pub squeeze_gates: Kernel,
    pub average_streams: Kernel,
    pub remix_streams: Kernel,
    pub collapse_streams: Kernel,
    pub recall_ngrams: Kernel,
    pub echo_ngrams: Kernel,
    pub spread_groups: Kernel,
    pub collect_groups: Kernel,
    attend: Vec<Kernel>,
}

impl<Kernel> BraidedKernels<Kernel> {
    pub fn find(named: impl Fn(&str) -> Result<Kernel>) -> Result<Self> {
        Ok(Self {
            relocate_notes: named("relocate_notes")?,
            prepare_heads: named("prepare_heads")?,
            weigh_members: named("weigh_members")?,
            store_pools: named("store_pools")?,
            score_groups: named("score_groups")?,
            list_keys: named("list_keys")?,
            inject_streams: named("inject_streams")?,
            squeeze_gates: named("squeeze_gates")?,
            average_streams: named("average_streams")?,
            remix_streams: named("remix_streams")?,
            collapse_streams: named("collapse_streams")?,
            recall_ngrams: named("recall_ngrams")?,
            echo_ngrams: named("echo_ngrams")?,
            spread_groups: named("spread_groups")?,
            collect_groups: named("collect_groups")?,
            attend: sizes("attend", &HEAD_DIMS, named)?,
        })
    }

    #[cfg_attr(target_os = "macos", expect(dead_code, reason = "only CUDA compiles them on demand"))]
    pub fn are_needed_by(program: &Program) -> bool {
        !program.notes.is_empty()
            || program.ops().any(|op| matches!(op, Op::Grouped { .. } | Op::Prepare(_) | Op::Streams(_)))
    }

    /// To notes or pools of this width.
    pub fn attend(&self, width: usize) -> &Kernel {
        &self.attend[(width / HEAD_DIMS[0]).ilog2() as usize]
    }
}

/// A kernel of each size, which ends its name.
pub fn sizes<Kernel>(name: &str, sizes: &[usize], named: impl Fn(&str) -> Result<Kernel>) -> Result<Vec<Kernel>> {
    sizes.iter().map(|size| named(&format!("{name}_{size}"))).collect()
}

//! The flags that leave weights on disk, for models larger than memory.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::compiled::Compiled;
use super::sharing::bytes;
use crate::backend::allowance::GIB;
use crate::checkpoint::OnDisk;
use crate::program::{Op, Program};

#[derive(clap::Args, Clone, Copy, Debug, Default, PartialEq)]
pub struct Placement {
    /// Keep only this much of the model's routed experts on the device, and read the rest as needed; changes no reply
    #[arg(long, value_name = "GIB", value_parser = bytes)]
    pub ssd_experts: Option<u64>,
    /// Read the rows of n-gram tables from disk as they are needed; changes no reply
    #[arg(long)]
    pub ple_on_ssd: bool,
}

impl Placement {
    /// The same model, with its weights placed so, wherever they were.
    pub fn apply(self, model: &Compiled) -> Result<Compiled> {
        let source = model.weights.on_disk().map_or(&model.weights, |disk| &disk.source).clone();
        let (expert_pool, least) = (
            self.ssd_experts.map(|bytes| bytes as usize),
            self.ssd_experts.map_or(Ok(0..0), |_| model.program.expert_bytes(source.as_ref()))?.start,
        );
        ensure!(
            expert_pool.is_none_or(|pool| pool >= least),
            "--ssd-experts must be at least {}, which holds one expert of each layer",
            gib(Self::round_up(least))
        );
        let mut placed = model.clone();
        placed.weights = Arc::new(OnDisk { source, tables: self.ple_on_ssd, expert_pool });
        Ok(placed)
    }

    /// A sentence for each flag that was given to a model which has no use for it.
    pub fn idle_flags(self, program: &Program) -> impl Iterator<Item = &'static str> {
        let has_experts = program.ops().any(|op| matches!(op, Op::Experts(_)));
        let experts = (self.ssd_experts.is_some() && !has_experts)
            .then_some("--ssd-experts changes nothing: this model has no routed experts");
        let tables = (self.ple_on_ssd && program.table.is_none())
            .then_some("--ple-on-ssd changes nothing: this model has no n-gram tables");
        experts.into_iter().chain(tables)
    }

    /// Those in which it differs from the `given`.
    pub fn flags_beyond(self, given: Self) -> Vec<String> {
        let tables = (self.ple_on_ssd && !given.ple_on_ssd).then(|| "--ple-on-ssd".to_owned());
        let pool = self.ssd_experts.filter(|_| self.ssd_experts != given.ssd_experts);
        tables.into_iter().chain(pool.map(|bytes| format!("--ssd-experts {}", gib(bytes)))).collect()
    }

    /// To a size that the flag gives in three digits.
    pub fn round_down(bytes: usize) -> u64 {
        rounded(bytes, f64::floor)
    }

    pub fn round_up(bytes: usize) -> u64 {
        rounded(bytes, f64::ceil)
    }
}

fn rounded(bytes: usize, round: fn(f64) -> f64) -> u64 {
    let exact = bytes.max(1) as f64 / GIB as f64;
    let scale = 10f64.powi(decimals(exact));
    (round(exact * scale) / scale * GIB as f64) as u64
}

fn gib(bytes: u64) -> String {
    let exact = bytes as f64 / GIB as f64;
    format!("{exact:.*}", decimals(exact).max(0) as usize)
}

/// Those of three significant digits.
fn decimals(value: f64) -> i32 {
    2 - value.log10().floor() as i32
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn a_rounded_size_reads_back_from_its_flag_on_its_own_side(digits in 4000..40_000usize, power in 0..8u32) {
            let size = digits * 10usize.pow(power);
            let [down, up] = [Placement::round_down(size), Placement::round_up(size)];
            prop_assert!(down <= size as u64 && size as u64 <= up && up - down <= size as u64 / 99 + 1);
            prop_assert_eq!([down, up].map(|size| bytes(&gib(size)).unwrap()), [down, up]);
        }
    }
}

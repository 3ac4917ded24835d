//! Flags of the original TensorFold that tune parts which this one does not have. Its command lines still start.

use crate::cli::sharing::bytes;

#[derive(clap::Args)]
pub struct LegacyArgs {
    #[arg(long, hide = true)]
    max_snapshots: Option<usize>,
    #[arg(long, hide = true)]
    prefill_pass: Option<usize>,
    #[arg(long, hide = true, value_parser = bytes)]
    pass_cache_gib: Option<u64>,
    #[arg(long, hide = true, value_parser = bytes)]
    mlx_cache_gib: Option<u64>,
    #[arg(long, hide = true, value_parser = ["auto", "on", "off"])]
    lane_kernels: Option<String>,
    #[arg(long, hide = true)]
    prompt_cache_over_cap: bool,
    #[arg(long, hide = true)]
    prefill_fp8: bool,
    #[arg(long, hide = true)]
    no_prefill_fp8: bool,
    #[arg(long, hide = true)]
    no_update_check: bool,
    #[arg(long, hide = true)]
    dashboard: bool,
}

impl LegacyArgs {
    /// A line for each that was given.
    pub fn notices(&self) -> impl Iterator<Item = String> {
        let flags = [
            (self.max_snapshots.is_some(), "max-snapshots", "prefixes are read from disk when a request needs them"),
            (self.prefill_pass.is_some(), "prefill-pass", "a prompt that fills alone takes the whole pass"),
            (self.pass_cache_gib.is_some(), "pass-cache-gib", "workspace is set aside once, at start-up"),
            (self.mlx_cache_gib.is_some(), "mlx-cache-gib", "workspace is set aside once, at start-up"),
            (self.lane_kernels.is_some(), "lane-kernels", "each backend chooses its kernels"),
            (self.prompt_cache_over_cap, "prompt-cache-over-cap", "the prefix cache stays within the memory budget"),
            (self.prefill_fp8, "prefill-fp8", "a prompt has a reply's arithmetic, which `--precision checkpoint` sets"),
            (self.no_prefill_fp8, "no-prefill-fp8", "a prompt always has a reply's arithmetic"),
            (self.no_update_check, "no-update-check", "the server never checks for updates"),
            (self.dashboard, "dashboard", "/dashboard is always served"),
        ];
        flags.into_iter().filter(|flag| flag.0).map(|(_, flag, why)| format!("--{flag} changes nothing: {why}."))
    }
}

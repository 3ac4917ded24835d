//! What the unit tests of several modules share.

pub mod http;
mod scripted;
#[path = "../../tests/with_tower.rs"]
mod with_tower;

use proptest::test_runner::{Config, RngSeed};

pub use scripted::{Scripted, scripted_engine};
pub use with_tower::with_tower;

/// Settings for a property test that tries the same `cases` on every run.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0x7f), failure_persistence: None, ..Config::default() }
}

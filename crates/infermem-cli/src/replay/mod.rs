//! Running a trace through the real manager, with no model behind it.
//!
//! The flags become a `Setup`. A `Replayer` joins that to a trace, and builds a manager for each
//! `Cache` that is to be tried. `engine` then plays the scheduler.

mod assumptions;
mod command;
mod engine;
mod groups;
mod host;
mod memory;
mod replayer;
mod report;
mod setup;

use anyhow::Result;
use infermem::kv::{self, KvManager, KvManagerBuilder};

use self::engine::Schedule;
pub(crate) use self::{
    assumptions::Assumptions,
    replayer::{Cache, Replayer},
    setup::{Capacity, Place, Setup, Size, Traffic},
};
pub use self::{
    command::{Command, run},
    report::{Misses, Outcome, Report},
};
use crate::request_trace::Request;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    /// The least recently used blocks go first
    Lru,
    /// Learns from the traffic which blocks come back
    Adaptive,
}

impl Policy {
    fn apply(self, builder: KvManagerBuilder) -> KvManagerBuilder {
        match self {
            Self::Lru => builder.policy(kv::Lru),
            Self::Adaptive => builder.policy(kv::Adaptive::new()),
        }
    }
}

/// A replay with full attention and no host memory, for the benchmarks.
#[derive(Clone, Debug)]
pub struct Options {
    pub capacity_tokens: usize,
    pub block_size: usize,
    pub policy: Policy,
    pub concurrency: usize,
    pub prompts_only: bool,
}

impl Options {
    pub fn manager(&self) -> Result<KvManager> {
        let builder = KvManager::builder(self.capacity_tokens / self.block_size, self.block_size);
        Ok(self.policy.apply(builder).build()?)
    }

    fn schedule(&self) -> Schedule {
        let Self { concurrency, prompts_only, .. } = *self;
        Schedule { concurrency, prompts_only, step_tokens: usize::MAX, copy_steps: 0 }
    }
}

/// Replays `requests` in order on a new manager, with up to `options.concurrency` in flight.
pub fn replay(kv: &mut KvManager, requests: &[Request], options: &Options) -> Result<Outcome> {
    engine::run(kv, requests, options.schedule(), None)
}

/// As [`replay`], and each prompt's table and slots are written too.
pub fn replay_prepared(
    kv: &mut KvManager,
    requests: &[Request],
    options: &Options,
) -> Result<Outcome> {
    let longest = requests.iter().map(|r| r.input_tokens + r.output_tokens).max().unwrap_or(0);
    engine::run(kv, requests, options.schedule(), Some((vec![-1; longest], vec![-1; longest])))
}

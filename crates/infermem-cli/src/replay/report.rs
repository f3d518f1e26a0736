//! What a replay found, for a person or for a program.

use std::{fmt, ops::Deref};

use serde::Serialize;

use super::{Cache, Policy};
use crate::size::Bytes;

/// A cache, and its [`Outcome`].
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub policy: Policy,
    pub capacity_tokens: usize,
    pub capacity_bytes: Option<u64>,
    pub host_capacity_tokens: usize,
    pub host_capacity_bytes: Option<u64>,
    #[serde(flatten)]
    pub outcome: Outcome,
}

/// Tokens are counted once a request, at its first admission. Rejected requests add none.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Outcome {
    pub requests: usize,
    pub input_tokens: u64,
    /// The sum of the next two.
    pub hit_tokens: u64,
    pub device_hit_tokens: u64,
    pub host_hit_tokens: u64,
    pub hit_rate: f64,
    pub miss_tokens: Misses,
    /// Requests that had a place among those in flight, and no room in the pool yet.
    pub waits: u64,
    pub preemptions: u64,
    pub rejected: u64,
    pub ns_per_block: f64,
    /// The most blocks that the requests in flight needed at once.
    #[serde(skip)]
    pub peak_blocks: usize,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Misses {
    pub cold: u64,
    pub evicted: u64,
    pub unaligned: u64,
    /// Only hybrid models have any.
    #[serde(skip_serializing_if = "is_zero")]
    pub outside_window: u64,
}

fn is_zero(tokens: &u64) -> bool {
    *tokens == 0
}

impl Report {
    pub(crate) fn new(Cache { policy, pool, host }: Cache, outcome: Outcome) -> Self {
        Self {
            policy,
            capacity_tokens: pool.tokens,
            capacity_bytes: pool.bytes,
            host_capacity_tokens: host.tokens,
            host_capacity_bytes: pool.bytes.map(|_| host.bytes.unwrap_or(0)),
            outcome,
        }
    }
}

impl Deref for Report {
    type Target = Outcome;

    fn deref(&self) -> &Outcome {
        &self.outcome
    }
}

impl Outcome {
    pub fn percent_of_input(&self, tokens: u64) -> f64 {
        100.0 * tokens as f64 / self.input_tokens.max(1) as f64
    }

    /// Whether the pool always had room for the requests in flight.
    pub fn had_room(&self) -> bool {
        self.rejected + self.waits + self.preemptions == 0
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = |bytes: Option<u64>| bytes.map_or(String::new(), |n| format!("  {}", Bytes(n)));
        writeln!(f, "capacity tokens {:>12}{}", self.capacity_tokens, bytes(self.capacity_bytes))?;
        let mut rows = vec![("hit", self.hit_tokens)];
        if self.host_capacity_tokens > 0 {
            let (tokens, bytes) = (self.host_capacity_tokens, bytes(self.host_capacity_bytes));
            writeln!(f, "host tokens     {tokens:>12}{bytes}")?;
            rows.extend([("  device", self.device_hit_tokens), ("  host", self.host_hit_tokens)]);
        }
        writeln!(f, "requests        {:>12}", self.requests)?;
        writeln!(f, "  rejected      {:>12}  (larger than the pool)", self.rejected)?;
        writeln!(f, "  waited        {:>12}  (for room in the pool)", self.waits)?;
        writeln!(f, "preemptions     {:>12}", self.preemptions)?;
        writeln!(f, "input tokens    {:>12}", self.input_tokens)?;
        let Misses { cold, evicted, unaligned, outside_window } = self.miss_tokens;
        rows.extend([("cold", cold), ("evicted", evicted), ("unaligned", unaligned)]);
        rows.extend((outside_window > 0).then_some(("outside window", outside_window)));
        for (name, tokens) in rows {
            let percent = self.percent_of_input(tokens);
            writeln!(f, "  {name:<14}{tokens:>12}  {percent:6.2}%")?;
        }
        write!(f, "manager time    {:>12.1}  ns a prompt block", self.ns_per_block)
    }
}

//! The answer in a few words, and every figure as JSON.

use std::fmt;

use anyhow::Result;
use serde_json::{Value, json};

use super::{
    Findings,
    host_tier::HostTier,
    runner::POLICIES,
    sweep::{ENOUGH_PERCENT, Sweep},
    words::{self, Count, counted, grouped, name, percent},
};
use crate::{
    replay::{Policy, Report, Setup, Size},
    size::Bytes,
};

pub struct Summary<'a>(pub &'a Findings<'a>);

impl Summary<'_> {
    pub fn headline(&self) -> String {
        match self.0.sweep.enough() {
            _ if self.0.sweep.ceiling.hit_tokens == 0 => {
                "This traffic gains nothing from a cache".to_owned()
            }
            Some(run) => format!("About {} of cache is enough", self.pool_of(run)),
            None => "None of the capacities tried is enough".to_owned(),
        }
    }

    /// The sentences that go with the headline.
    pub fn reasons(&self) -> Vec<String> {
        let Findings { sweep, setup, .. } = self.0;
        let limit = percent(sweep.ceiling.hit_rate);
        let mut reasons = match sweep.enough() {
            _ if sweep.ceiling.hit_tokens == 0 => vec![
                "No prompt can go on from a whole block of an earlier one, so the pool needs room \
                 only for the requests in flight."
                    .to_owned(),
            ],
            Some(run) => vec![
                format!(
                    "With {} eviction it serves {} of prompt tokens, and an infinite cache would \
                     serve {limit}.",
                    name(run.policy),
                    percent(run.hit_rate),
                ),
                format!(
                    "It is the smallest size tried that gets {ENOUGH_PERCENT}% of those hits and \
                     keeps no request waiting for room."
                ),
                self.other_policy(run),
            ],
            None => vec![
                format!("An infinite cache would serve {limit} of prompt tokens."),
                format!(
                    "No size tried both gets {ENOUGH_PERCENT}% of those hits and keeps no request \
                     waiting for room."
                ),
            ],
        };
        reasons.push(format!(
            "With {} in flight, the running requests alone need up to {}.",
            grouped(setup.schedule.concurrency as u64),
            pool(setup, sweep.in_flight.tokens, sweep.in_flight.bytes),
        ));
        reasons
    }

    /// The answer under the policy that `enough` does not have.
    fn other_policy(&self, enough: &Report) -> String {
        let (policy, subject) = match enough.policy {
            Policy::Adaptive => (Policy::Lru, "LRU, which stock engines run,"),
            Policy::Lru => (Policy::Adaptive, "Adaptive eviction"),
        };
        match self.0.sweep.smallest_with(ENOUGH_PERCENT, policy) {
            Some(run) if run.capacity_tokens == enough.capacity_tokens => {
                format!("{subject} needs the same, and serves {}.", percent(run.hit_rate))
            }
            Some(run) => format!(
                "{subject} needs {}, and serves {} there.",
                self.pool_of(run),
                percent(run.hit_rate)
            ),
            None => format!("{subject} needs more than any size tried."),
        }
    }

    fn pool_of(&self, run: &Report) -> String {
        pool(self.0.setup, run.capacity_tokens, run.capacity_bytes)
    }

    /// The sentences that lead to the table of host memory.
    pub fn budget(&self) -> Vec<String> {
        let Findings { setup, host_tier, .. } = self.0;
        let Size { tokens, bytes, .. } = host_tier.budget.size;
        let size = bytes.map_or(format!("{} tokens", Count(tokens)), |bytes| memory(setup, bytes));
        let chosen = if host_tier.budget.rule.is_some() { ", since none was given" } else { "" };
        let mut sentences = vec![format!("The device budget is {size}{chosen}.")];
        let alone = &host_tier.runs[0];
        if !alone.had_room() {
            sentences.push(format!(
                "That is too little for the requests in flight, and host memory does not change \
                 that: {} rejected, {} kept waiting for room, and {}. A rejected request counts as a \
                 miss.",
                counted(alone.rejected as usize, "request"),
                grouped(alone.waits),
                counted(alone.preemptions as usize, "preemption"),
            ));
        }
        let total = "Host memory is the total for all the GPUs.";
        sentences.extend((setup.num_gpus() > 1).then(|| total.to_owned()));
        sentences
    }

    pub fn json(&self) -> Result<Value> {
        let Findings { sweep, host_tier, assumptions, .. } = self.0;
        let json_of = |run: &Report| -> Result<Value> {
            let mut fields = serde_json::to_value(run)?;
            // Replays that share the machine do not time the manager.
            fields.as_object_mut().and_then(|fields| fields.remove("ns_per_block"));
            Ok(fields)
        };
        let all = |runs: &[Report]| runs.iter().map(json_of).collect::<Result<Vec<_>>>();
        let enough = |policy| sweep.smallest_with(ENOUGH_PERCENT, policy).map(json_of).transpose();
        Ok(assumptions.join(json!({
            "enough": sweep.enough().map(json_of).transpose()?,
            "enough_adaptive": enough(Policy::Adaptive)?,
            "enough_lru": enough(Policy::Lru)?,
            "in_flight_tokens": sweep.in_flight.tokens,
            "in_flight_bytes": sweep.in_flight.bytes,
            "ceiling": json_of(&sweep.ceiling)?,
            "runs": all(&sweep.runs)?,
            "host_runs": all(&host_tier.runs)?,
        })))
    }
}

impl fmt::Display for Summary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}.\n{}\n", self.headline(), self.reasons().join("\n"))?;
        writeln!(f, "{}", self.budget().join("\n"))?;
        write!(f, "{:>13}", "Host memory")?;
        for policy in POLICIES {
            write!(f, "{:>15}{:>7}", format!("{} hits", name(policy)), "Adds")?;
        }
        for row in self.0.host_tier.rows() {
            let mut line = format!("{:>13}", words::host_memory(row[0].0));
            for (run, points) in row {
                line += &format!("{:>15}{:>7}", percent(run.hit_rate), words::added(run, points));
            }
            write!(f, "\n{}", line.trim_end())?;
        }
        write!(f, "\n\n{}", self.0.assumptions)
    }
}

/// What the report chose or left out, as sentences among the assumptions.
pub fn choices(setup: &Setup, sweep: &Sweep, host_tier: &HostTier) -> Vec<String> {
    let budget = host_tier.budget.rule;
    let budget =
        budget.map(|rule| format!("The device budget is {rule}. Give yours as --device-budget."));
    let copies = "Copies between the device and host memory take no time.".to_owned();
    let is_hybrid = setup.groups.iter().any(|group| !group.keeps_every_block());
    let sparse = is_hybrid.then(|| {
        "Host memory keeps windows and states only where prompts end or part, so even a vast one \
         may stay under the infinite cache."
            .to_owned()
    });
    let limits = [("A pool", sweep.limit), ("Host memory", host_tier.limit)];
    let limits = limits.into_iter().filter_map(|(subject, size)| {
        Some(format!(
            "{subject} of over {} tokens was not tried, since its replay would pass the \
             --memory-limit of {}.",
            Count(size?.tokens),
            Bytes(setup.memory_limit.usual_bytes as u64)
        ))
    });
    let ceiling = (setup.is_recurrent() && sweep.limit.is_some()).then(|| {
        "So the infinite cache is an estimate: it misses the checkpoints that the largest pool missed."
            .to_owned()
    });
    budget.into_iter().chain([copies]).chain(sparse).chain(limits).chain(ceiling).collect()
}

/// Such as "3M tokens (45.8 GiB per GPU)".
fn pool(setup: &Setup, tokens: usize, bytes: Option<u64>) -> String {
    let memory = bytes.map(|bytes| format!(" ({})", memory(setup, bytes)));
    format!("{} tokens{}", Count(tokens), memory.unwrap_or_default())
}

fn memory(setup: &Setup, bytes: u64) -> String {
    format!("{}{}", words::gib(bytes), words::per_gpu(setup))
}

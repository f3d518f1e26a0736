//! A tier's statistics, as the `metrics` crate's counters and gauges.

use metrics::{Counter, Gauge, counter, describe_counter, describe_gauge, gauge};

use crate::{Medium, TierStats};

/// Registered once, with the recorder of the thread that builds the manager.
pub(super) struct TierMetrics {
    counters: Vec<Counter>,
    healthy: Gauge,
    /// Absent for a remote store until it tells: most do not know, which 0 would misreport.
    used_bytes: Option<Gauge>,
    labels: [(&'static str, String); 2],
    last: TierStats,
}

impl TierMetrics {
    /// `index` is the tier's place among all, which tells two of a kind apart.
    pub(super) fn new((index, stats): (usize, TierStats)) -> Self {
        let labels = [("tier", stats.medium.to_string()), ("index", index.to_string())];
        let counter = |&(field, description): &(&str, &'static str)| {
            let name = format!("infermem_tier_{field}_total");
            describe_counter!(name.clone(), description.trim());
            counter!(name, &labels)
        };
        describe_gauge!("infermem_tier_healthy", "0 while the tier is left alone, else 1.");
        describe_gauge!("infermem_tier_used_bytes", "The bytes that the tier takes.");
        let mut meters = Self {
            counters: TierStats::DESCRIPTIONS.iter().map(counter).collect(),
            healthy: gauge!("infermem_tier_healthy", &labels),
            used_bytes: (stats.medium != Medium::Remote)
                .then(|| gauge!("infermem_tier_used_bytes", &labels)),
            labels,
            last: TierStats::new(stats.medium),
        };
        meters.record(stats);
        meters
    }

    pub(super) fn record(&mut self, stats: TierStats) {
        for ((counter, now), before) in
            self.counters.iter().zip(stats.counts()).zip(self.last.counts())
        {
            counter.increment(now.saturating_sub(before));
        }
        self.healthy.set(u8::from(stats.is_healthy));
        if let Some(bytes) = stats.used_bytes {
            let register = || gauge!("infermem_tier_used_bytes", &self.labels);
            self.used_bytes.get_or_insert_with(register).set(bytes as f64);
        }
        self.last = stats;
    }
}

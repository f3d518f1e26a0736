//! A tier's statistics, as the `metrics` crate's counters and gauges.

use std::fmt;

use metrics::{Counter, Gauge, counter, describe_counter, describe_gauge, gauge};

use super::stats::Count;
use crate::Store;

/// Registered once, on the thread that builds the tiers. Its workers thus report to that thread's
/// recorder, and look nothing up.
pub(super) struct Meters {
    /// By [`Count`].
    counters: Vec<Counter>,
    healthy: Gauge,
    /// Absent for a store that does not know, which 0 would misreport.
    used_bytes: Option<Gauge>,
}

impl Meters {
    /// `index` is the tier's place among all, which tells two of a kind apart.
    pub(super) fn new(index: usize, store: &dyn Store) -> Self {
        let labels = [("tier", store.medium().to_string()), ("index", index.to_string())];
        let counter = |&(field, description): &(&str, &'static str)| {
            let name = format!("infermem_tier_{field}_total");
            describe_counter!(name.clone(), description.trim());
            counter!(name, &labels)
        };
        let gauge = |name: &'static str, description: &'static str, value: f64| {
            describe_gauge!(name, description);
            let gauge = gauge!(name, &labels);
            gauge.set(value);
            gauge
        };
        Self {
            counters: Count::DESCRIPTIONS.iter().map(counter).collect(),
            healthy: gauge("infermem_tier_healthy", "0 while the tier is left alone, else 1.", 1.0),
            used_bytes: store.used_bytes().map(|bytes| {
                gauge("infermem_tier_used_bytes", "The bytes that the tier takes.", bytes as f64)
            }),
        }
    }

    pub(super) fn add(&self, what: Count, amount: usize) {
        self.counters[what as usize].increment(amount as u64);
    }

    pub(super) fn set_healthy(&self, is_healthy: bool) {
        self.healthy.set(u8::from(is_healthy));
    }

    pub(super) fn measure(&self, store: &dyn Store) {
        if let Some((gauge, bytes)) = self.used_bytes.as_ref().zip(store.used_bytes()) {
            gauge.set(bytes as f64);
        }
    }
}

impl fmt::Debug for Meters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Meters").finish_non_exhaustive()
    }
}

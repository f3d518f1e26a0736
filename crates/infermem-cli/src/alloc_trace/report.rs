//! What one process's log adds up to. `infermem-preload` describes the log.

use std::{
    collections::{BTreeMap, HashMap},
    io::{self, Write},
};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Clone, Copy, Serialize)]
pub struct Event<'a> {
    kind: &'a str,
    pub address: u64,
    pub size: u64,
    memory_type: &'a str,
    reserved_bytes: u64,
    /// The true type, where `memory_type` follows UCX in freeing managed memory as `cuda`.
    pub allocated_as: &'a str,
    pub allocated_by: &'a str,
}

/// An allocation, live from event `lower` until event `upper`.
pub struct Lifetime {
    pub lower: usize,
    upper: usize,
    pub is_leaked: bool,
}

#[derive(Default, Serialize)]
pub struct Report<'a> {
    pub peak_bytes: u64,
    pub leaked_bytes: u64,
    pub peak_bytes_by_type: BTreeMap<&'a str, u64>,
    pub warnings: Vec<String>,
    pub events: Vec<Event<'a>>,
    #[serde(skip)]
    pub lifetimes: Vec<Lifetime>,
}

/// What is allocated at one point in the log.
#[derive(Default)]
struct Live<'a> {
    lifetime_by_address: HashMap<u64, usize>,
    bytes_by_type: BTreeMap<&'a str, u64>,
}

impl<'a> Report<'a> {
    pub fn parse(log: &'a str) -> Result<Self> {
        let (mut report, mut live) = (Self::default(), Live::default());
        // A process that is killed may leave half a line.
        for line in log.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
            match line.split_once(' ') {
                Some(("start", version)) => {
                    ensure!(
                        version == VERSION,
                        "the preloaded library is version {version} and this command is \
                         {VERSION}: `cargo xtask install` installs both"
                    );
                    // After an `exec`, whatever the last program held is gone.
                    report.leak(std::mem::take(&mut live));
                }
                Some(("error", message)) => report.warnings.push(format!("not traced: {message}")),
                _ => {
                    let event = Event::parse(line);
                    report.add(event.with_context(|| format!("bad log line {line:?}"))?, &mut live);
                }
            }
        }
        report.leak(live);
        if log.is_empty() {
            report.warnings.push(
                "not traced: the program did not load infermem-preload (is it static or setuid?)"
                    .into(),
            );
        }
        Ok(report)
    }

    fn add(&mut self, event: Event<'a>, live: &mut Live<'a>) {
        let now = self.events.len();
        self.events.push(event);
        if let Some(ended) = live.lifetime_by_address.remove(&event.address) {
            let lifetime = &mut self.lifetimes[ended];
            lifetime.upper = now;
            let Event { size, allocated_as, .. } = self.events[lifetime.lower];
            *live.bytes_by_type.entry(allocated_as).or_default() -= size;
        }
        if event.kind == "alloc" {
            live.lifetime_by_address.insert(event.address, self.lifetimes.len());
            self.lifetimes.push(Lifetime { lower: now, upper: now, is_leaked: false });
            let bytes = live.bytes_by_type.entry(event.allocated_as).or_default();
            *bytes += event.size;
            let peak = self.peak_bytes_by_type.entry(event.allocated_as).or_default();
            *peak = (*peak).max(*bytes);
            self.peak_bytes = self.peak_bytes.max(live.bytes_by_type.values().sum());
        }
    }

    fn leak(&mut self, live: Live<'_>) {
        self.leaked_bytes += live.bytes_by_type.values().sum::<u64>();
        for leaked in live.lifetime_by_address.into_values() {
            self.lifetimes[leaked].upper = self.events.len();
            self.lifetimes[leaked].is_leaked = true;
        }
    }

    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        serde_json::to_writer(&mut *out, self)?;
        writeln!(out)
    }

    pub fn write_csv(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "id,lower,upper,size")?;
        for (id, Lifetime { lower, upper, .. }) in self.lifetimes.iter().enumerate() {
            writeln!(out, "{id},{lower},{upper},{}", self.events[*lower].size)?;
        }
        Ok(())
    }
}

impl<'a> Event<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut words = line.split(' ');
        Some(Self {
            kind: words.next().filter(|kind| matches!(*kind, "alloc" | "free"))?,
            address: words.next()?.parse().ok()?,
            size: words.next()?.parse().ok()?,
            reserved_bytes: words.next()?.parse().ok()?,
            memory_type: words.next()?,
            allocated_as: words.next()?,
            allocated_by: words.next()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_a_last_line_is_left_out() {
        let log = format!("start {VERSION}\nalloc 16 8 8 cuda cuda cuMemAlloc\nalloc 32 1");
        assert_eq!(Report::parse(&log).unwrap().leaked_bytes, 8);
    }

    #[test]
    fn a_library_of_another_version_is_refused() {
        let error = Report::parse("start 0.0.0\n").err().unwrap().to_string();
        assert!(error.contains("0.0.0") && error.contains("cargo xtask install"), "{error}");
    }

    #[test]
    fn a_failure_to_hook_is_a_warning() {
        let log = format!("start {VERSION}\nerror no way\n");
        assert_eq!(Report::parse(&log).unwrap().warnings, ["not traced: no way"]);
    }
}

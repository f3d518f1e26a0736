//! A report as people read it.

use std::{cmp::Reverse, fmt};

use super::report::{Event, Report};
use crate::size::Bytes;

const NUM_LISTED: usize = 5;

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.lifetimes.is_empty() {
            writeln!(f, "infermem trace: no CUDA allocations")?;
        } else {
            let all = Vec::from_iter(self.lifetimes.iter().map(|life| &self.events[life.lower]));
            let leaks = self.lifetimes.iter().filter(|life| life.is_leaked);
            let leaks = Vec::from_iter(leaks.map(|life| &self.events[life.lower]));
            let peaks = self.peak_bytes_by_type.iter();
            let peaks =
                Vec::from_iter(peaks.map(|(name, &peak)| format!("{name} {}", Bytes(peak))));

            writeln!(f, "infermem trace: {}", allocations(all.len()))?;
            writeln!(f, "peak: {} ({})", Bytes(self.peak_bytes), peaks.join(", "))?;
            writeln!(f, "largest:")?;
            list_largest(f, all)?;
            writeln!(f, "leaked: {} in {}", Bytes(self.leaked_bytes), allocations(leaks.len()))?;
            list_largest(f, leaks)?;
        }
        self.warnings.iter().try_for_each(|warning| writeln!(f, "warning: {warning}"))
    }
}

fn allocations(count: usize) -> String {
    format!("{count} allocation{}", if count == 1 { "" } else { "s" })
}

fn list_largest(f: &mut fmt::Formatter<'_>, mut events: Vec<&Event<'_>>) -> fmt::Result {
    events.sort_by_key(|event| Reverse(event.size));
    for Event { size, address, allocated_as, allocated_by, .. } in events.iter().take(NUM_LISTED) {
        writeln!(f, "{:>12}  {allocated_as:<12}  {address:#014x}  {allocated_by}", Bytes(*size))?;
    }
    Ok(())
}

//! Giving memory back to the device.

use std::ops::Range;

use infermem_device::Reservation;

use super::State;
use crate::caching::{Result, Stats};

/// The heap may grow this far past the peak of live bytes, and two pages more, before idle pages
/// are unmapped.
const SLACK_PERCENT: usize = 5;

impl State {
    pub(in crate::caching) fn trim(&mut self) -> Result<usize> {
        self.order.poll()?;
        self.drain_quarantine()?;
        let before_bytes = self.heap.reserved_bytes;
        let mut unused = self.heap.free_segments();
        unused.retain(|segment| self.order.pending_use(segment).is_none());
        if let Some(idle) = &mut self.idle {
            for page in idle.restart(self.heap.backed()) {
                match unused.last_mut() {
                    _ if self.order.pending_use(&page).is_some() => {}
                    Some(run) if run.end == page.start => run.end = page.end,
                    _ => unused.push(page),
                }
            }
        }
        for range in unused {
            let whole = self.heap.large.whole_within(&range);
            if !whole.is_empty() {
                self.release(&whole)?;
            }
        }
        Ok(before_bytes - self.heap.reserved_bytes)
    }

    /// Before the heap grows to a wasteful new peak for `wanted`, unmaps pages in holes too small
    /// for it. No page is unmapped twice, so a loop that needs them all soon stops calling the
    /// driver.
    pub(super) fn unmap_idle_pages(&mut self, wanted: &Range<usize>) -> Result<()> {
        let Some(page_bytes) = self.heap.pages().map(Reservation::page_bytes) else {
            return Ok(());
        };
        let Stats { live_bytes, padding_bytes, peak_live_bytes, peak_reserved_bytes, .. } =
            self.stats;
        let needed_bytes = peak_live_bytes.max(live_bytes + padding_bytes + wanted.len());
        let fair_bytes = needed_bytes + needed_bytes / 100 * SLACK_PERCENT + 2 * page_bytes;
        let keep_bytes =
            fair_bytes.max(peak_reserved_bytes).saturating_sub(self.heap.missing_bytes(wanted));
        if self.heap.reserved_bytes <= keep_bytes {
            return Ok(());
        }
        self.order.poll()?;
        self.idle.iter_mut().for_each(|idle| idle.wake(self.order.progress()));
        while self.heap.reserved_bytes > keep_bytes
            && let Some(idle) = &mut self.idle
            && let Some(page) = idle.pick(self.heap.backed(), |page| self.order.pending_use(page))
        {
            let mapping = self.heap.large.around(page.start).unwrap_or(page);
            if idle.is_idle(&mapping) && self.order.pending_use(&mapping).is_none() {
                self.release(&mapping)?;
            }
        }
        Ok(())
    }

    /// Frees pages or a segment that nothing uses.
    fn release(&mut self, range: &Range<usize>) -> Result<()> {
        if let Some(checker) = &mut self.checker {
            checker.inspect_poison(&self.heap, range)?;
        }
        self.heap.release(range)?;
        self.checker.iter_mut().for_each(|checker| checker.forget(range));
        self.order.remove_uses(range);
        Ok(())
    }
}

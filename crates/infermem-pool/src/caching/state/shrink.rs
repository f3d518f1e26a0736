//! Giving memory back to the device.

use std::ops::Range;

use super::State;
use crate::caching::ranges::Ranges;
use crate::caching::{Result, Stats};

/// It may grow this far past its peak of live bytes, and two pages more, before it sheds pages.
const SLACK_PERCENT: usize = 5;

impl State {
    pub(in crate::caching) fn trim(&mut self) -> Result<usize> {
        self.order.poll()?;
        self.drain_quarantine()?;
        self.shed = Ranges::default();
        let before_bytes = self.heap.reserved_bytes;
        for range in self.heap.unused(self.taken().chain(self.order.in_use())) {
            self.release(&range)?;
        }
        Ok(before_bytes - self.heap.reserved_bytes)
    }

    /// Before it grows to a wasteful new peak for `wanted`, unmaps pages in holes too small for it.
    /// No page is shed twice, so a loop that needs them all soon stops calling the driver.
    pub(super) fn shed(&mut self, wanted: &Range<usize>) -> Result<()> {
        let Some(page_bytes) = self.heap.page_bytes() else { return Ok(()) };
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
        let kept = self.taken().chain(self.order.in_use()).chain(self.shed.iter());
        for hole in self.heap.unused(kept.chain([wanted.clone()])) {
            let first = hole.start.next_multiple_of(page_bytes);
            let pages = (first..).step_by(page_bytes).map(|start| start..start + page_bytes);
            for page in pages.take_while(|page| page.end <= hole.end) {
                if self.heap.reserved_bytes <= keep_bytes {
                    return Ok(());
                }
                self.release(&page)?;
                self.shed.insert(page);
            }
        }
        Ok(())
    }

    fn release(&mut self, range: &Range<usize>) -> Result<()> {
        let Some(checker) = &mut self.checker else { return Ok(self.heap.release(range)?) };
        checker.inspect_poison(&self.heap, range)?;
        self.heap.release(range)?;
        checker.forget_released(&self.heap, range);
        Ok(())
    }
}

//! Finds the pages that no block is in, without looking at the blocks or the holes between them.
//!
//! Each page counts the blocks in it. When a block goes, its pages become *candidates* for
//! unmapping. A candidate is only a hint, which is checked when its turn comes, so reusing a page
//! costs nothing here. A page that a stream may still be using is *parked* until that stream has
//! got far enough.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::ops::Range;

use infermem_device::Reservation;

use super::ranges::Ranges;
use super::uses::StreamUse;

pub(super) struct IdlePages {
    base: usize,
    page_bytes: usize,
    /// By page, up to the highest that has been used.
    num_blocks: Vec<u32>,
    /// By page: true unless it is a candidate already, or has been unmapped before.
    can_list: Vec<bool>,
    /// The lowest comes first.
    candidates: BinaryHeap<Reverse<usize>>,
    /// Each with a stream use that the page waits for.
    parked: BTreeSet<(StreamUse, usize)>,
}

impl IdlePages {
    pub(super) fn new(pages: &Reservation) -> Self {
        let (base, page_bytes) = (pages.address(), pages.page_bytes());
        let (num_blocks, can_list, candidates, parked) = Default::default();
        Self { base, page_bytes, num_blocks, can_list, candidates, parked }
    }

    /// Counts a block in the pages that `range` touches.
    pub(super) fn occupy(&mut self, range: &Range<usize>) {
        let pages = self.pages_around(range);
        if pages.end > self.num_blocks.len() {
            self.num_blocks.resize(pages.end, 0);
            self.can_list.resize(pages.end, true);
        }
        self.num_blocks[pages].iter_mut().for_each(|count| *count += 1);
    }

    /// Undoes `occupy`.
    pub(super) fn vacate(&mut self, range: &Range<usize>) {
        let pages = self.pages_around(range);
        self.num_blocks[pages.clone()].iter_mut().for_each(|count| *count -= 1);
        // Usually all are candidates already. A fold has no early exit, and so is vectorised.
        if self.can_list[pages.clone()].iter().fold(false, |any, &can_list| any | can_list) {
            pages.for_each(|page| self.list(page));
        }
    }

    /// Makes candidates of the parked pages whose uses are done, given each timeline's latest
    /// finished use.
    pub(super) fn wake(&mut self, progress: impl Iterator<Item = StreamUse>) {
        for done in progress {
            let over = (StreamUse { epoch: 0, ..done }, 0)..=(done, usize::MAX);
            for (_, page) in Vec::from_iter(self.parked.extract_if(over, |_| true)) {
                self.list(page);
            }
        }
    }

    /// The lowest page that has memory, no block and no pending use, and that was not picked
    /// before.
    pub(super) fn pick(
        &mut self,
        backed: &Ranges,
        pending_use: impl Fn(&Range<usize>) -> Option<StreamUse>,
    ) -> Option<Range<usize>> {
        while let Some(Reverse(page)) = self.candidates.pop() {
            let range = self.addresses(page);
            if self.num_blocks[page] == 0 && backed.covers(&range) {
                let Some(stream_use) = pending_use(&range) else { return Some(range) };
                self.parked.insert((stream_use, page));
            }
            self.can_list[page] = true;
        }
        None
    }

    /// Whether no block is in any page of `range`.
    pub(super) fn is_idle(&self, range: &Range<usize>) -> bool {
        self.num_blocks[self.pages_around(range)].iter().all(|&count| count == 0)
    }

    /// Forgets which pages were picked, and gives all that have memory and no block, in order.
    pub(super) fn restart(&mut self, backed: &Ranges) -> Vec<Range<usize>> {
        let pages = backed.iter().flat_map(|range| self.pages_around(&range));
        let idle = Vec::from_iter(pages.filter(|&page| self.num_blocks[page] == 0));
        self.can_list.fill(true);
        self.candidates.clear();
        self.parked.clear();
        idle.iter().for_each(|&page| self.list(page));
        idle.into_iter().map(|page| self.addresses(page)).collect()
    }

    fn list(&mut self, page: usize) {
        if std::mem::take(&mut self.can_list[page]) {
            self.candidates.push(Reverse(page));
        }
    }

    fn pages_around(&self, range: &Range<usize>) -> Range<usize> {
        (range.start - self.base) / self.page_bytes
            ..(range.end - self.base).div_ceil(self.page_bytes)
    }

    fn addresses(&self, page: usize) -> Range<usize> {
        let start = self.base + page * self.page_bytes;
        start..start + self.page_bytes
    }
}

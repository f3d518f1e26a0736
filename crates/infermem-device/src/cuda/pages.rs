//! Pages of virtual memory, mapped in few calls.
//!
//! The driver takes about as long to map a large allocation as a small one, but can unmap only the
//! whole of it. So a run of pages may be covered by a few large *mappings*. Each page is still
//! handed out and freed by itself, and a mapping goes back to the driver with its last page. Until
//! then its freed pages stay mapped, and allocating one of them again only zeroes it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::abi::{page_access, page_properties};
use super::driver::{Driver, call, retry_once};
use super::memory::Memory;
use crate::backend::deferred;
use crate::{Result, lock};

#[derive(Default)]
pub(super) struct Pages {
    state: Mutex<State>,
    /// Locked while the driver maps or unmaps, so that `state` agrees with it. A host function never
    /// takes this lock, since unmapping may wait for that function.
    remapping: Mutex<()>,
}

#[derive(Default)]
struct State {
    /// By their first address.
    mappings: BTreeMap<usize, Mapping>,
    /// The runs that are zeroed, and whose pages are being handed out.
    ready: Vec<Range<usize>>,
}

struct Mapping {
    end: usize,
    /// Its live pages, and one more for each run that is using it.
    ref_count: usize,
}

impl State {
    fn mapping_at(&mut self, address: usize) -> Option<(usize, &mut Mapping)> {
        let (&start, mapping) = self.mappings.range_mut(..=address).next_back()?;
        (address < mapping.end).then_some((start, mapping))
    }
}

/// A run of pages that have memory. Dropping it frees the mappings of which no page was taken.
pub(super) struct MappedRun<'a> {
    memory: &'a Arc<Memory>,
    range: Range<usize>,
    /// The first address of each mapping under it.
    mappings: Vec<usize>,
}

impl Drop for MappedRun<'_> {
    fn drop(&mut self) {
        lock(&self.memory.pages.state).ready.retain(|range| *range != self.range);
        self.mappings.iter().for_each(|&start| self.memory.free_page(start));
    }
}

impl Memory {
    /// Gives zeroed memory to whole pages that are reserved and not in use.
    pub(super) fn map_run(
        self: &Arc<Self>,
        range: Range<usize>,
        mapping_bytes: usize,
    ) -> Result<MappedRun<'_>> {
        let mut run = MappedRun { memory: self, range: range.clone(), mappings: Vec::new() };
        let mapped = self.context.raw.enter(|driver| {
            self.cover(driver, &mut run, mapping_bytes)?;
            self.zero(driver, range.start, range.len())
        });
        mapped.map_err(|error| self.explain_shortage(error, range.len()))?;
        lock(&self.pages.state).ready.push(range);
        Ok(run)
    }

    /// Takes a page of a [`MappedRun`], with no call of the driver. False if no run has it.
    pub(super) fn take_page(&self, address: usize) -> bool {
        let state = &mut *lock(&self.pages.state);
        state.ready.iter().any(|range| range.contains(&address))
            && state.mapping_at(address).map(|(_, mapping)| mapping.ref_count += 1).is_some()
    }

    pub(super) fn free_page(self: &Arc<Self>, address: usize) {
        let unused = lock(&self.pages.state).mapping_at(address).and_then(|(start, mapping)| {
            mapping.ref_count -= 1;
            (mapping.ref_count == 0).then_some(start..mapping.end)
        });
        if let Some(range) = unused {
            let memory = Arc::clone(self);
            deferred::release(move || memory.unmap_unused(range));
        }
    }

    /// Unmaps the mappings that start in `range`, except any that is in use again.
    pub(super) fn unmap_unused(&self, range: Range<usize>) {
        let _remapping = lock(&self.pages.remapping);
        let is_unused = |_: &usize, mapping: &mut Mapping| mapping.ref_count == 0;
        let unused = Vec::from_iter(lock(&self.pages.state).mappings.extract_if(range, is_unused));
        for (start, Mapping { end, .. }) in unused {
            self.unmap(start..end);
        }
    }

    /// Makes `run` a user of the mappings under it, and maps new ones in the gaps between those.
    fn cover(&self, driver: &Driver, run: &mut MappedRun<'_>, mapping_bytes: usize) -> Result<()> {
        let (_remapping, Range { start: mut at, end }) =
            (lock(&self.pages.remapping), run.range.clone());
        while at < end {
            let mut state = lock(&self.pages.state);
            if let Some((start, mapping)) = state.mapping_at(at) {
                mapping.ref_count += 1;
                run.mappings.push(start);
                at = mapping.end;
                continue;
            }
            let gap = at..state.mappings.range(at..end).next().map_or(end, |(&start, _)| start);
            drop(state);
            at = gap.end;
            for Range { start, end } in self.map_gap(driver, gap, mapping_bytes)? {
                lock(&self.pages.state).mappings.insert(start, Mapping { end, ref_count: 1 });
                run.mappings.push(start);
            }
        }
        Ok(())
    }

    /// Maps all of `gap` and lets the GPU use it, or else maps none of it.
    fn map_gap(
        &self,
        driver: &Driver,
        gap: Range<usize>,
        mapping_bytes: usize,
    ) -> Result<Vec<Range<usize>>> {
        let (properties, access) = (page_properties(self.device), page_access(self.device));
        let mut mappings = Vec::new();
        // SAFETY: the gap is reserved and not mapped. A mapping keeps its memory alive, so each
        // handle can be released at once.
        let mut map_all = || unsafe {
            for start in gap.clone().step_by(mapping_bytes) {
                let (len_bytes, mut handle) = (mapping_bytes.min(gap.end - start), 0);
                call!(driver, cuMemCreate(&mut handle, len_bytes, &properties, 0))?;
                let mapped = call!(driver, cuMemMap(start as u64, len_bytes, 0, handle, 0));
                retry_once(|| call!(driver, cuMemRelease(handle)));
                mapped.map(|()| mappings.push(start..start + len_bytes))?;
            }
            call!(driver, cuMemSetAccess(gap.start as u64, gap.len(), &access, 1))
        };
        map_all().inspect_err(|_| mappings.drain(..).for_each(|mapping| self.unmap(mapping)))?;
        Ok(mappings)
    }

    fn unmap(&self, mapping: Range<usize>) {
        // SAFETY: the range is one whole mapping, and nothing uses it any more.
        let unmap = |driver: &Driver| unsafe {
            call!(driver, cuMemUnmap(mapping.start as u64, mapping.len()))
        };
        self.context.raw.clean_up(unmap);
    }
}

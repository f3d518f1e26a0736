//! Lists of buffers that are checked once and borrowed many times.

#![allow(unsafe_code)]

use std::{hint::black_box, ptr};

use crate::claim;
use crate::views::{self, MAX_BUFFERS, Span};
use crate::{Access, Buffer, Error, Result, Views};

/// How many lists are prefetched into the CPU's cache together.
const PREFETCHED_LISTS: usize = 16;

/// What a run of [`with_views`](crate::with_views) calls would borrow, worked out ahead.
///
/// It is for a host executor that runs the same kernels on the same buffers every step.
/// Replaying it claims each allocation once for the whole run and reads one flat array, which
/// matters when the work between views pushes everything else out of the CPU's caches. It keeps its
/// buffers alive.
///
/// ```
/// use infermem_device::{Access, Device, ViewPlan};
///
/// let x = Device::host().alloc(4, "x")?;
/// let mut plan = ViewPlan::new();
/// plan.push([(&x, Access::Write)])?;
/// plan.push([(&x, Access::Write)])?;
/// plan.for_each(|index, views| views.write::<u32>(0).map(|x| x[0] += 1 + index as u32))??;
/// assert_eq!(x.map(|x: &[u32]| x[0])?, 3);
/// # Ok::<_, infermem_device::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct ViewPlan {
    spans: Vec<Span>,
    /// How many of the spans each list has.
    lens: Vec<u8>,
    /// A buffer of each allocation, and whether any list writes to it, sorted by the
    /// address of its `Claims`.
    allocations: Vec<(Buffer, bool)>,
    /// A reservation is claimed as one allocation, but each of its buffers keeps only its own pages
    /// mapped. These are the buffers that `allocations` leaves out.
    page_owners: Vec<Buffer>,
}

impl ViewPlan {
    /// A plan with no lists.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a list, unless [`with_views`](crate::with_views) would refuse it.
    pub fn push<'a>(
        &mut self,
        buffers: impl IntoIterator<Item = (&'a Buffer, Access)>,
    ) -> Result<()> {
        let (mut listed, mut buffers) = ([None; MAX_BUFFERS], buffers.into_iter());
        listed.iter_mut().zip(buffers.by_ref()).for_each(|(cell, buffer)| *cell = Some(buffer));
        if let excess @ 1.. = buffers.count() {
            return Err(Error::TooManyViews { count: MAX_BUFFERS + excess, max: MAX_BUFFERS });
        }
        let buffers = listed.iter().map_while(|buffer| *buffer);
        views::check(buffers.clone())?;

        self.lens.push(buffers.clone().count() as u8);
        self.spans.extend(buffers.clone().map(Span::new));
        // With room for every span, planning as many again never allocates.
        self.allocations.reserve(self.spans.len() - self.allocations.len());
        for (buffer, access) in buffers {
            let (identity, writes) = (ptr::from_ref(buffer.claims()), access == Access::Write);
            match self.allocations.binary_search_by_key(&identity, |(known, _)| known.claims()) {
                Ok(index) => {
                    self.allocations[index].1 |= writes;
                    if !self.allocations[index].0.shares_allocation(buffer) {
                        self.page_owners.push(buffer.clone());
                    }
                }
                Err(index) => self.allocations.insert(index, (buffer.clone(), writes)),
            }
        }
        Ok(())
    }

    /// Whether it has no lists.
    pub fn is_empty(&self) -> bool {
        self.lens.is_empty()
    }

    /// Drops the lists, and keeps the room that they took.
    pub fn clear(&mut self) {
        self.lens.clear();
        self.spans.clear();
        self.allocations.clear();
        self.page_owners.clear();
    }

    /// Lends each list to `work` in turn, with its index, until `work` fails. The rules of
    /// [`with_views`](crate::with_views) hold for the whole run.
    ///
    /// As there, the outer error is a failure to borrow, after which no list has been lent, and the
    /// inner one is `work`'s.
    pub fn for_each<E>(
        &self,
        mut work: impl FnMut(usize, &Views<'_>) -> Result<(), E>,
    ) -> Result<Result<(), E>> {
        let allocations =
            self.allocations.iter().map(|(buffer, writes)| (buffer.claims(), *writes));
        claim::with_distinct(allocations, || {
            let mut rest = &self.spans[..];
            self.lens.iter().enumerate().try_for_each(|(index, &len)| {
                if index.is_multiple_of(PREFETCHED_LISTS) {
                    // Read in one go, so that the cache misses overlap.
                    let count = self.lens[index..]
                        .iter()
                        .take(PREFETCHED_LISTS)
                        .map(|&len| usize::from(len))
                        .sum();
                    black_box(
                        rest[..count].iter().step_by(2).fold(0, |all, span| all ^ span.address),
                    );
                }
                let spans;
                (spans, rest) = rest.split_at(len.into());
                // SAFETY: `push` checked this list. Its allocations are claimed until the run ends,
                // and the plan keeps its buffers alive.
                work(index, &unsafe { Views::of_spans(spans) })
            })
        })
    }
}

//! Views: borrowing buffers as slices.
//!
//! A view is sound because of two checks. Its claim keeps other threads and queued device work away
//! from the allocations, and [`check`] keeps a written buffer from overlapping another of the view.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::{ptr, slice};

use infermem_dtype::Element;

use crate::buffer::len_as;
use crate::claim::{self, Claims};
use crate::{Access, Buffer, Error, Result};

/// The most buffers in one view: the width of the bit masks that track them.
pub(crate) const MAX_BUFFERS: usize = u64::BITS as usize;

impl Buffer {
    /// Lends it to `work` as a slice, now and without a copy. See [`with_views`].
    pub fn map<T: Element, R>(&self, work: impl FnOnce(&[T]) -> R) -> Result<R> {
        with_views(&[(self, Access::Read)], |views| views.read(0).map(work))?
    }

    /// Lends it to `work` as a mutable slice, now and without a copy. See [`with_views`].
    pub fn map_mut<T: Element, R>(&self, work: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        with_views(&[(self, Access::Write)], |views| views.write(0).map(work))?
    }
}

/// Lends several buffers to `work` as slices. This is how a host kernel reaches its memory.
///
/// It runs now, on this thread: call it from a [host function](crate::Stream::enqueue) to order it
/// with a stream's work. It allocates nothing, and waits only while another thread is using one of
/// the same allocations in a way that conflicts.
///
/// Inside `work` nothing here waits, since that could deadlock. These fail with
/// [`Error::WouldDeadlock`]: a view or an inline operation that meets a conflict, synchronising or
/// downloading on a queued stream, and waiting for an event that has not completed. `work` may hand
/// its slices to other threads, but must not wait for one that asks for the same allocations.
///
/// It fails if a written buffer overlaps another, if a buffer is not
/// [mappable](Buffer::is_mappable), or if there are more than 64.
///
/// ```
/// use infermem_device::{Access, Device, with_views};
///
/// let device = Device::host();
/// let (x, y) = (device.alloc(8, "x")?, device.alloc(8, "y")?);
/// with_views(&[(&x, Access::Read), (&y, Access::Write)], |views| {
///     let (x, y) = (views.read::<f32>(0)?, views.write::<f32>(1)?);
///     y[1] = x[0] + 1.0;
///     Ok::<_, infermem_device::Error>(())
/// })??;
/// assert_eq!(y.map(|y: &[f32]| y[1])?, 1.0);
/// # Ok::<_, infermem_device::Error>(())
/// ```
pub fn with_views<R>(
    buffers: &[(&Buffer, Access)],
    work: impl FnOnce(&Views<'_>) -> R,
) -> Result<R> {
    claim_buffers(buffers, || {
        check(buffers.iter().copied())?;
        Ok(work(&Views { source: Source::Buffers(buffers), taken: Cell::new(0) }))
    })?
}

/// Runs `work` while no operation or view on another thread uses these buffers' allocations in a way
/// that conflicts. It is for [adopted](crate::Device::adopt) memory, whose owner uses its own
/// pointer.
///
/// It waits as [`with_views`] does, and the same holds inside `work`. But it makes no slices, which
/// would alias the owner's, and it takes any number of buffers. It skips those that are not
/// [mappable](Buffer::is_mappable): only streams order the work on a GPU's memory.
///
/// ```
/// use infermem_device::{Access, Device, with_claims};
///
/// let buffer = Device::host().alloc(8, "x")?;
/// // SAFETY: the buffer is host memory, and the claim keeps every other user out.
/// with_claims([(&buffer, Access::Write)], || unsafe { buffer.as_ptr().write(7) })?;
/// assert_eq!(buffer.map(|bytes: &[u8]| bytes[0])?, 7);
/// # Ok::<_, infermem_device::Error>(())
/// ```
pub fn with_claims<'a, R>(
    buffers: impl IntoIterator<Item = (&'a Buffer, Access)>,
    work: impl FnOnce() -> R,
) -> Result<R> {
    let mappable = buffers.into_iter().filter(|(buffer, _)| buffer.is_mappable());
    let allocations = distinct(mappable.map(|(buffer, access)| (buffer, access == Access::Write)));
    claim::with_distinct(allocations.iter().copied(), work)
}

/// The allocations of any number of buffers, once each: as written, if any of their buffers is.
pub(crate) fn distinct<'a>(
    touched: impl Iterator<Item = (&'a Buffer, bool)>,
) -> Vec<(&'a Claims, bool)> {
    let mut all = Vec::from_iter(touched.map(|(buffer, writes)| (buffer.claims(), writes)));
    all.sort_unstable_by_key(|&(claims, writes)| (ptr::from_ref(claims), !writes));
    all.dedup_by_key(|(claims, _)| ptr::from_ref(*claims));
    all
}

/// Runs `work` with a claim on the allocations of a few buffers. This makes no heap allocation.
pub(crate) fn claim_buffers<R>(
    buffers: &[(&Buffer, Access)],
    work: impl FnOnce() -> R,
) -> Result<R> {
    if buffers.len() > MAX_BUFFERS {
        return Err(Error::TooManyViews { count: buffers.len(), max: MAX_BUFFERS });
    }
    // An allocation's bit is the index of the first buffer that is in it.
    let (mut distinct, mut written) = (0u64, 0u64);
    for (index, (buffer, access)) in buffers.iter().enumerate() {
        let same = |(other, _): &(&Buffer, _)| ptr::eq(other.claims(), buffer.claims());
        let first = buffers[..index].iter().position(same).unwrap_or(index);
        distinct |= 1 << first;
        written |= u64::from(*access == Access::Write) << first;
    }
    let firsts = (0..buffers.len()).filter(|index| distinct >> index & 1 == 1);
    let allocations = firsts.map(|index| (buffers[index].0.claims(), written >> index & 1 == 1));
    claim::with_distinct(allocations, work)
}

/// Fails unless all these can be borrowed at once.
pub(crate) fn check<'a>(buffers: impl Iterator<Item = (&'a Buffer, Access)> + Clone) -> Result<()> {
    for (second, (buffer, access)) in buffers.clone().enumerate() {
        if !buffer.is_mappable() {
            return Err(Error::NotMappable { memory_type: buffer.memory_type() });
        }
        let conflicts = |(other, other_access): (&Buffer, Access)| {
            (access == Access::Write || other_access == Access::Write) && buffer.overlaps(other)
        };
        if let Some(first) = buffers.clone().take(second).position(conflicts) {
            return Err(Error::Aliased { first, second });
        }
    }
    Ok(())
}

/// All that a view needs to know of a buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub(crate) address: usize,
    len_bytes: usize,
    access: Access,
}

impl Span {
    #[inline]
    pub(crate) fn new((buffer, access): (&Buffer, Access)) -> Self {
        Self { address: buffer.address(), len_bytes: buffer.len_bytes(), access }
    }
}

#[derive(Debug)]
enum Source<'a> {
    Buffers(&'a [(&'a Buffer, Access)]),
    Spans(&'a [Span]),
}

/// The buffers that [`with_views`] has borrowed, by their place in its list.
#[derive(Debug)]
pub struct Views<'a> {
    source: Source<'a>,
    /// A bit for each buffer that `write` has handed out.
    taken: Cell<u64>,
}

impl<'a> Views<'a> {
    /// # Safety
    ///
    /// The spans are of at most 64 buffers that passed [`check`] together, and that stay alive and
    /// claimed for as long as the result exists.
    #[inline]
    pub(crate) unsafe fn of_spans(spans: &'a [Span]) -> Self {
        Self { source: Source::Spans(spans), taken: Cell::new(0) }
    }

    /// A buffer that was listed with [`Access::Read`].
    #[inline]
    pub fn read<T: Element>(&self, index: usize) -> Result<&[T]> {
        let (start, len) = self.parts::<T>(index, Access::Read)?;
        // SAFETY: `parts` checked alignment and length. The memory is mappable, initialised and
        // kept alive by the buffer, and any bytes are a valid `T`. The claim keeps other writers
        // out while `self` exists, and no written buffer of this list overlaps this one.
        Ok(unsafe { slice::from_raw_parts(start, len) })
    }

    /// A buffer that was listed with [`Access::Write`]. Each can be taken once.
    #[expect(clippy::mut_from_ref, reason = "`taken` hands each buffer out once")]
    #[inline]
    pub fn write<T: Element>(&self, index: usize) -> Result<&mut [T]> {
        let (start, len) = self.parts::<T>(index, Access::Write)?;
        if self.taken.replace(self.taken.get() | 1 << index) >> index & 1 == 1 {
            return Err(Error::NoSuchView { index, access: Access::Write });
        }
        // SAFETY: as in `read`. Besides, the claim on this allocation is exclusive, no other buffer
        // of the list overlaps this one, and it has not been handed out before.
        Ok(unsafe { slice::from_raw_parts_mut(start, len) })
    }

    #[inline]
    fn parts<T: Element>(&self, index: usize, access: Access) -> Result<(*mut T, usize)> {
        let span = match self.source {
            Source::Buffers(buffers) => buffers.get(index).copied().map(Span::new),
            Source::Spans(spans) => spans.get(index).copied(),
        };
        match span {
            Some(Span { address, len_bytes, access: listed }) if listed == access => {
                Ok((ptr::with_exposed_provenance_mut(address), len_as::<T>(address, len_bytes)?))
            }
            _ => Err(Error::NoSuchView { index, access }),
        }
    }
}

//! Shared handles to untyped memory.

#![allow(unsafe_code)]

use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::{fmt, mem, ptr};

use infermem_dtype::Element;
use smallvec::SmallVec;

use crate::backend::deferred;
use crate::claim::Claims;
use crate::{Allocation, Device, Error, MemoryType, Result};

/// Who releases a region when its last buffer is dropped.
pub(crate) enum Owner {
    /// The back end allocated the region, and frees it.
    Backend,
    /// The region was adopted. Dropping this value releases it.
    Other { _keep_alive: Box<dyn Send + Sync> },
    /// The region is part of a reservation, and keeps the pages under it mapped. They are dropped
    /// before the addresses.
    Pages { _pages: SmallVec<[Buffer; 1]>, addresses: Arc<AddressRange> },
}

/// The addresses of a reservation, which are given back once it and all its buffers are gone.
pub(crate) struct AddressRange {
    pub(crate) device: Device,
    pub(crate) start: usize,
    pub(crate) len_bytes: usize,
    pub(crate) claims: Claims,
}

impl Drop for AddressRange {
    fn drop(&mut self) {
        if self.len_bytes > 0 {
            // SAFETY: this back end reserved the range. Its pages have been freed, because every
            // owner of a page also owns this range, and drops the page first.
            unsafe { self.device.backend().unreserve(self.start, self.len_bytes) };
        }
    }
}

/// The memory that a buffer shares with its clones and slices.
struct Region {
    // Dropped before the device, because an adopted region is freed in the device's context.
    owner: Owner,
    device: Device,
    allocation: Allocation,
    is_mappable: bool,
    claims: Claims,
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Owner::Backend = self.owner {
            self.device.alloc_events().emit_free(&self.allocation);
            // SAFETY: this device's back end made the allocation, and its last buffer is gone,
            // including the clones that queued work had.
            unsafe { self.device.backend().free(&self.allocation) };
        } else if deferred::is_in_host_function()
            && let Owner::Other { _keep_alive } = mem::replace(&mut self.owner, Owner::Backend)
        {
            // The owner's destructor may call the driver, which a host function must not do.
            let owner_then_device = (_keep_alive, self.device.clone());
            deferred::release(move || drop(owner_then_device));
        }
    }
}

// The owner is only ever dropped, and a panic cannot leave plain bytes invalid.
impl std::panic::RefUnwindSafe for Region {}

/// A range of a device's memory.
///
/// Clones and slices share the allocation, which is freed when the last of them is dropped and the
/// work queued on them is done. New memory is zeroed.
///
/// ```
/// let buffer = infermem_device::Device::host().alloc(1024, "scratch")?;
/// let tail = buffer.slice(256..)?;
/// assert_eq!((tail.address(), tail.len_bytes()), (buffer.address() + 256, 768));
/// # Ok::<_, infermem_device::Error>(())
/// ```
#[derive(Clone)]
pub struct Buffer {
    region: Arc<Region>,
    address: usize,
    len_bytes: usize,
}

impl Buffer {
    pub(crate) fn new(
        device: &Device,
        allocation: Allocation,
        len_bytes: usize,
        owner: Owner,
    ) -> Self {
        let (address, claims) = (allocation.address, Claims::default());
        let is_mappable = device.backend().is_mappable(allocation.memory_type);
        let region = Region { device: device.clone(), allocation, owner, is_mappable, claims };
        Self { region: Arc::new(region), address, len_bytes }
    }

    /// The device that it belongs to.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.region.device
    }

    /// Its length.
    #[inline]
    pub fn len_bytes(&self) -> usize {
        self.len_bytes
    }

    /// The address of its first byte, for kernels.
    #[inline]
    pub fn address(&self) -> usize {
        self.address
    }

    /// Its [`address`](Self::address) as a pointer. Nothing orders or guards access through it.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }

    /// The label of its allocation.
    pub fn label(&self) -> &str {
        &self.region.allocation.label
    }

    /// Where it lives.
    pub fn memory_type(&self) -> MemoryType {
        self.region.allocation.memory_type
    }

    /// The record of the whole allocation that it is part of.
    pub fn allocation(&self) -> &Allocation {
        &self.region.allocation
    }

    /// Whether the host can borrow it as a slice. All memory of the host device can be, and the
    /// pinned memory of a GPU.
    #[inline]
    pub fn is_mappable(&self) -> bool {
        self.region.is_mappable
    }

    /// Whether no clone, slice, graph or queued work shares its allocation.
    #[inline]
    pub fn is_unique(&self) -> bool {
        let is_unique = Arc::strong_count(&self.region) == 1;
        // Pairs with the release in `Arc::drop`, so that the last user's writes come first.
        fence(Ordering::Acquire);
        is_unique
    }

    /// Whether the two are clones or slices of one buffer, so that each keeps the other's memory
    /// alive.
    #[inline]
    pub fn shares_allocation(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.region, &other.region)
    }

    /// Whether the two have a byte in common.
    #[inline]
    pub fn overlaps(&self, other: &Self) -> bool {
        self.address.max(other.address)
            < (self.address + self.len_bytes).min(other.address + other.len_bytes)
    }

    /// A part of it. This allocates nothing.
    pub fn slice(&self, range_bytes: impl RangeBounds<usize>) -> Result<Self> {
        let range = resolve(range_bytes, self.len_bytes)?;
        let region = Arc::clone(&self.region);
        Ok(Self { region, address: self.address + range.start, len_bytes: range.len() })
    }

    #[inline]
    pub(crate) fn check_span(&self, start: usize, len_bytes: usize) -> Result<()> {
        // No buffer is `usize::MAX` long, so saturating cannot let a bad span through.
        let end = start.saturating_add(len_bytes);
        if end > self.len_bytes {
            return Err(Error::OutOfBounds { start, end, len: self.len_bytes });
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn claims(&self) -> &Claims {
        match &self.region.owner {
            // Buffers of one reservation may overlap, so they are claimed as one allocation.
            Owner::Pages { addresses, .. } => &addresses.claims,
            _ => &self.region.claims,
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("label", &self.label())
            .field("address", &format_args!("{:#x}", self.address))
            .field("len_bytes", &self.len_bytes)
            .field("memory_type", &self.memory_type())
            .finish()
    }
}

/// How many `T` a range holds, if it is aligned and holds a whole number.
#[inline]
pub(crate) fn len_as<T: Element>(address: usize, len_bytes: usize) -> Result<usize> {
    const { assert!(size_of::<T>() == T::DTYPE.size_in_bytes()) };
    if address.is_multiple_of(align_of::<T>()) && len_bytes.is_multiple_of(size_of::<T>()) {
        Ok(len_bytes / size_of::<T>())
    } else {
        Err(Error::BadCast { address, len_bytes, dtype: T::DTYPE })
    }
}

pub(crate) fn resolve(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start > end || end > len {
        return Err(Error::OutOfBounds { start, end, len });
    }
    Ok(start..end)
}

/// Rows of equal width, each of which starts at an aligned address.
///
/// ```
/// let image = infermem_device::Device::host().alloc_pitched(100, 8, "image")?;
/// assert_eq!(image.row(1)?.address(), image.buffer().address() + image.pitch_bytes());
/// # Ok::<_, infermem_device::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct PitchedBuffer {
    pub(crate) buffer: Buffer,
    pub(crate) width_bytes: usize,
    pub(crate) height: usize,
}

impl PitchedBuffer {
    /// All the rows with their padding: pitch × height bytes.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// The useful bytes of a row.
    pub fn width_bytes(&self) -> usize {
        self.width_bytes
    }

    /// The number of rows.
    pub fn height(&self) -> usize {
        self.height
    }

    /// The distance from the start of one row to the start of the next.
    pub fn pitch_bytes(&self) -> usize {
        self.buffer.allocation().pitch_bytes.unwrap_or(self.width_bytes)
    }

    /// One row, without its padding.
    pub fn row(&self, index: usize) -> Result<Buffer> {
        let start = resolve(index..=index, self.height)?.start * self.pitch_bytes();
        self.buffer.slice(start..start + self.width_bytes)
    }
}

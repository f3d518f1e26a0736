//! Virtual memory: addresses first, and pages when they are needed.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;
use std::{fmt, mem};

use crate::backend::AllocKind;
use crate::buffer::{AddressRange, Owner, resolve};
use crate::claim::Claims;
use crate::error::checked_size;
use crate::{Allocation, Buffer, Device, Error, Result};

/// By default a long range is split into this many mappings. Each costs a GPU's driver a few calls.
const NUM_MAPPINGS: usize = 8;
const MAX_MAPPING_BYTES: usize = 128 << 20;

impl Device {
    /// Reserves addresses, rounded up to whole pages, for memory to be mapped into later.
    pub fn reserve(&self, len_bytes: usize, label: &str) -> Result<Reservation> {
        Reservation::new(self, len_bytes, label)
    }

    /// The size of a [`Reservation`]'s pages, or [`Error::Unsupported`] without virtual memory.
    pub fn page_bytes(&self) -> Result<usize> {
        self.backend().page_bytes()
    }
}

/// A range of addresses, from [`Device::reserve`], whose memory can grow and shrink without moving.
///
/// Memory is reached through [`buffer`](Self::buffer), which covers only mapped pages and keeps
/// them mapped, even after the reservation is dropped. To limits, statistics and allocation events,
/// each mapped page is one allocation.
///
/// ```
/// # #[cfg(unix)] {
/// let device = infermem_device::Device::host();
/// let mut arena = device.reserve(1 << 30, "arena")?;
/// let page = arena.page_bytes();
/// arena.map(..2 * page)?;
/// let across = arena.buffer(page - 100..page + 100)?;
/// assert!(arena.unmap(page..).is_err());
/// drop(across);
/// arena.unmap(page..)?;
/// assert_eq!(arena.mapped_bytes(), page);
/// # }
/// # Ok::<_, infermem_device::Error>(())
/// ```
pub struct Reservation {
    /// The mapped pages, by their index. They are dropped before the addresses.
    pages: BTreeMap<usize, Buffer>,
    addresses: Arc<AddressRange>,
    page_bytes: usize,
    /// All the memory that the device has.
    capacity_bytes: usize,
    label: Box<str>,
}

impl Reservation {
    fn new(device: &Device, len_bytes: usize, label: &str) -> Result<Self> {
        let page_bytes = device.page_bytes()?;
        let len_bytes = checked_size(len_bytes.div_ceil(page_bytes), page_bytes)?;
        let capacity_bytes = isize::MAX as usize;
        let start = match len_bytes {
            0 => page_bytes,
            _ if len_bytes <= capacity_bytes => device.backend().reserve(len_bytes)?,
            _ => return Err(Error::TooLarge { requested_bytes: len_bytes, capacity_bytes }),
        };
        let (device, claims) = (device.clone(), Claims::default());
        let addresses = Arc::new(AddressRange { device, start, len_bytes, claims });
        let capacity_bytes = match addresses.device.memory_info() {
            Err(Error::Unsupported { .. }) => usize::MAX,
            info => info?.total_bytes,
        };
        Ok(Self {
            pages: BTreeMap::new(),
            addresses,
            page_bytes,
            capacity_bytes,
            label: label.into(),
        })
    }

    /// Its first address.
    pub fn address(&self) -> usize {
        self.addresses.start
    }

    /// Its length, a whole number of pages.
    pub fn len_bytes(&self) -> usize {
        self.addresses.len_bytes
    }

    /// The unit of mapping and unmapping.
    pub fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    /// How much of it has memory.
    pub fn mapped_bytes(&self) -> usize {
        self.pages.len() * self.page_bytes
    }

    /// Gives zeroed memory to the pages of a range that have none: to all of them, or to none.
    ///
    /// It is [`map_with`](Self::map_with) for mappings of an eighth of the new memory, or of 128 MiB
    /// if that is less. So up to eight new pages each go back to the device by themselves.
    pub fn map(&mut self, range_bytes: impl RangeBounds<usize>) -> Result<()> {
        let indices = self.whole_pages(range_bytes)?;
        let num_new = indices.len() - self.pages.range(indices.clone()).count();
        let mapping_bytes =
            (num_new.div_ceil(NUM_MAPPINGS) * self.page_bytes).min(MAX_MAPPING_BYTES);
        self.map_with(indices.start * self.page_bytes..indices.end * self.page_bytes, mapping_bytes)
    }

    /// As [`map`](Self::map), with each run of new pages cut from its start into mappings of
    /// `mapping_bytes`, rounded up to whole pages.
    ///
    /// Large mappings take a GPU's driver less time. But **the GPU gets a mapping's memory back only
    /// when all its pages are unmapped**, though limits and statistics count each page as freed. The
    /// host frees each page by itself, whatever the size.
    pub fn map_with(
        &mut self,
        range_bytes: impl RangeBounds<usize>,
        mapping_bytes: usize,
    ) -> Result<()> {
        let (indices, device) = (self.whole_pages(range_bytes)?, &self.addresses.device);
        let Self { page_bytes, capacity_bytes, .. } = *self;
        let requested_bytes = indices.len() * page_bytes;
        if indices.len() > 1 && requested_bytes > capacity_bytes {
            return Err(Error::TooLarge { requested_bytes, capacity_bytes });
        }
        let mapping_bytes = mapping_bytes.min(requested_bytes).max(1).next_multiple_of(page_bytes);
        let address_of = |index: usize| self.address() + index * page_bytes;
        let (mut new, mut first) = (Vec::new(), indices.start);
        // Each page that has memory ends a run of those that have none.
        for end in self.pages.range(indices.clone()).map(|(&index, _)| index).chain([indices.end]) {
            let run = mem::replace(&mut first, end + 1)..end;
            if run.is_empty() {
                continue;
            }
            let (address, len_bytes) = (address_of(run.start), run.len() * page_bytes);
            let mut allocate_each = || {
                run.clone().try_for_each(|index| {
                    let kind = AllocKind::Page { address: address_of(index) };
                    device.allocate(kind, page_bytes, &self.label).map(|it| new.push((index, it)))
                })
            };
            // SAFETY: the run consists of whole pages of this reservation, and none is mapped.
            unsafe {
                device.backend().map_pages(address, len_bytes, mapping_bytes, &mut allocate_each)
            }?;
        }
        self.pages.extend(new);
        Ok(())
    }

    /// Frees the memory of the pages of a range that have some. If a buffer or queued work still
    /// uses one, it frees none.
    pub fn unmap(&mut self, range_bytes: impl RangeBounds<usize>) -> Result<()> {
        let indices = self.whole_pages(range_bytes)?;
        if let Some((index, _)) =
            self.pages.range(indices.clone()).find(|(_, page)| !page.is_unique())
        {
            return Err(Error::PageInUse { offset_bytes: index * self.page_bytes });
        }
        self.pages.extract_if(indices, |_, _| true).for_each(drop);
        Ok(())
    }

    /// A buffer over any bytes whose pages are mapped. It and its slices keep all those pages so.
    ///
    /// Buffers may overlap. On the host, all those of a reservation take turns as one allocation.
    pub fn buffer(&self, range_bytes: impl RangeBounds<usize>) -> Result<Buffer> {
        let range = resolve(range_bytes, self.len_bytes())?;
        let page = |index| {
            let offset_bytes = index * self.page_bytes;
            self.pages.get(&index).cloned().ok_or(Error::NotMapped { offset_bytes })
        };
        let end = if range.is_empty() { 0 } else { range.end.div_ceil(self.page_bytes) };
        let _pages = (range.start / self.page_bytes..end).map(page).collect::<Result<_>>()?;
        let owner = Owner::Pages { _pages, addresses: Arc::clone(&self.addresses) };
        let (device, address) = (&self.addresses.device, self.address() + range.start);
        let memory_type = device.kind().memory_type(AllocKind::Ordinary);
        let allocation = Allocation::new(address, range.len(), memory_type, &self.label);
        Ok(Buffer::new(device, allocation, range.len(), owner))
    }

    fn whole_pages(&self, range_bytes: impl RangeBounds<usize>) -> Result<Range<usize>> {
        let (Range { start, end }, page_bytes) =
            (resolve(range_bytes, self.len_bytes())?, self.page_bytes);
        if !start.is_multiple_of(page_bytes) || !end.is_multiple_of(page_bytes) {
            return Err(Error::NotWholePages { start, end, page_bytes });
        }
        Ok(start / page_bytes..end / page_bytes)
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation")
            .field("label", &self.label)
            .field("address", &format_args!("{:#x}", self.address()))
            .field("len_bytes", &self.len_bytes())
            .field("mapped_bytes", &self.mapped_bytes())
            .finish()
    }
}

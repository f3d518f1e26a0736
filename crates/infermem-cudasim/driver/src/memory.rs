//! Allocating and freeing device, managed and pinned memory.

use std::collections::BTreeMap;

use crate::call::Call;
use crate::error::{
    HOST_MEMORY_ALREADY_REGISTERED, INVALID_VALUE, OUT_OF_MEMORY, Result, failure, misuse, require,
};
use crate::pages::{self, GARBAGE_VARIANTS, Pages};
use crate::schedule::{SyncPoint, Work};
use crate::state::{State, new_handle};
use crate::types::*;

/// All that `cuMemAlloc` promises. Device addresses are never aligned any better.
const ALIGNMENT: usize = 256;
pub const PITCH_ALIGNMENT: usize = 512;
/// How many freed ranges are kept from reuse.
const QUARANTINE: usize = 64;
/// The most that one pinned or managed allocation may take.
const HOST_BYTES: usize = 64 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Device,
    Pooled,
    GraphMemory,
    Managed,
    Pinned,
    Registered,
    Mapping,
}

impl Kind {
    pub fn is_host(self) -> bool {
        matches!(self, Self::Pinned | Self::Registered)
    }

    pub fn host_can_read(self) -> bool {
        self.is_host() || self == Self::Managed
    }
}

/// A range of addresses that the driver knows.
pub struct Region {
    /// Tells it from a later region at the same address.
    pub id: usize,
    pub kind: Kind,
    pub bytes: usize,
    pub device: CUdevice,
    /// Pooled memory and mappings belong to no context, and outlive them.
    pub context: Option<CUcontext>,
    /// Where the bytes really are.
    pub data: usize,
    pub flags: u32,
    /// False until its stream reaches a stream-ordered allocation.
    pub usable: bool,
    pub free_is_queued: bool,
    /// The count of the last operation on each stream that touches it.
    pub uses: BTreeMap<CUstream, u64>,
    /// A mapping's physical memory, and the access that each device has to it.
    pub physical: Option<usize>,
    pub access: BTreeMap<CUdevice, u32>,
    addresses: Option<Pages>,
    hidden: Option<Pages>,
}

impl Region {
    pub fn new(kind: Kind, bytes: usize, device: CUdevice, data: usize) -> Self {
        Self {
            id: new_handle(),
            kind,
            bytes,
            device,
            context: None,
            data,
            flags: 0,
            usable: true,
            free_is_queued: false,
            uses: BTreeMap::new(),
            physical: None,
            access: BTreeMap::new(),
            addresses: None,
            hidden: None,
        }
    }

    /// Whether `cuMemSetAccess` has given a device this access.
    pub fn grants(&self, device: CUdevice, needed: u32) -> bool {
        self.access.get(&device).is_some_and(|flags| flags & needed == needed)
    }

    /// Fills device memory with fresh garbage.
    pub fn spoil(&mut self, variant: usize) -> Result {
        self.hidden.as_mut().map_or(Ok(()), |pages| pages.fill_with_garbage(self.bytes, variant))
    }

    fn last_uses(&self) -> Vec<SyncPoint> {
        self.uses.iter().map(|(&stream, &count)| SyncPoint { stream, count }).collect()
    }
}

impl State {
    /// The region that holds an address, with its start.
    pub fn region_at(&self, address: usize) -> Option<(usize, &Region)> {
        let (&start, region) = self.regions.range(..=address).next_back()?;
        (address - start < region.bytes).then_some((start, region))
    }

    /// Whether any part of a range is in a region.
    pub fn touches_region(&self, address: usize, bytes: usize) -> bool {
        self.region_at(address).is_some()
            || self.regions.range(address..address.saturating_add(bytes)).next().is_some()
    }

    /// Checks that a range is the program's own pageable memory.
    pub fn check_pageable(&self, address: usize, bytes: usize) -> Result {
        let mut dead =
            self.quarantine.iter().chain(self.reservations.values().map(|(_, pages)| pages));
        let neighbours =
            [self.regions.range(..address).next_back(), self.regions.range(address..).next()];
        let mut margins =
            neighbours.into_iter().flatten().filter_map(|(_, r)| r.addresses.as_ref());
        let pageable = address.checked_add(bytes).is_some()
            && !self.touches_region(address, bytes)
            && !dead.any(|pages| pages.overlaps(address, bytes))
            && !margins.any(|pages| pages.overlaps(address, bytes))
            && pages::is_mapped(address, bytes);
        require!(
            pageable,
            INVALID_VALUE,
            "{bytes} bytes at {address:#x} are freed, unmapped or out of bounds"
        );
        Ok(())
    }

    pub fn is_in_use(&self, region: &Region) -> bool {
        !region.last_uses().into_iter().all(|point| self.reached(point))
    }

    pub fn remove_region(&mut self, address: usize) {
        let Some(region) = self.regions.remove(&address) else { return };
        if matches!(region.kind, Kind::Device | Kind::Pooled) {
            *self.used_bytes.entry(region.device).or_default() -= region.bytes;
        }
        if let Some(handle) = region.physical {
            self.drop_physical_reference(handle);
        }
        if let Some(addresses) = region.addresses {
            self.retire(addresses);
        }
    }

    pub fn retire(&mut self, mut addresses: Pages) {
        addresses.forbid();
        self.quarantine.push_back(addresses);
        if self.quarantine.len() > QUARANTINE {
            self.quarantine.pop_front();
        }
    }

    pub fn free_in_stream_order(&mut self, address: usize, id: usize) -> Result {
        let Some(region) = self.regions.get(&address).filter(|region| region.id == id) else {
            return Ok(());
        };
        let ordered = region.usable && !self.is_in_use(region);
        self.remove_region(address);
        require!(
            ordered,
            ILLEGAL_ADDRESS,
            "{address:#x} was freed while another stream had work pending on it"
        );
        Ok(())
    }
}

impl Call {
    pub fn add_region(
        &mut self,
        kind: Kind,
        bytes: usize,
        device: CUdevice,
        flags: u32,
    ) -> Result<usize> {
        let context = self.current()?;
        require!(bytes > 0, INVALID_VALUE, "an allocation of 0 bytes");
        let charged = matches!(kind, Kind::Device | Kind::Pooled);
        if charged {
            self.find_room(device, bytes)?;
        } else if bytes > HOST_BYTES {
            return Err(failure(OUT_OF_MEMORY));
        }
        let memory = Pages::garbage(bytes, self.pick(GARBAGE_VARIANTS))?;
        let mut region = Region::new(kind, bytes, device, memory.start());
        region.usable = !matches!(kind, Kind::Pooled | Kind::GraphMemory);
        region.context = region.usable.then_some(context);
        region.free_is_queued = kind == Kind::GraphMemory;
        region.flags = flags;
        let mut address = memory.start();
        if kind.host_can_read() {
            region.addresses = Some(memory);
        } else {
            address =
                region.addresses.insert(Pages::forbidden(ALIGNMENT + bytes)?).start() + ALIGNMENT;
            region.hidden = Some(memory);
        }
        if charged {
            *self.used_bytes.entry(device).or_default() += bytes;
        }
        self.regions.insert(address, region);
        Ok(address)
    }

    pub fn allocate(&mut self, bytes: usize) -> Result<usize> {
        self.add_region(Kind::Device, bytes, self.device_of(0)?, 0)
    }

    pub fn allocate_managed(&mut self, bytes: usize, flags: u32) -> Result<usize> {
        self.require_feature(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY)?;
        let attached = matches!(flags, CU_MEM_ATTACH_GLOBAL | CU_MEM_ATTACH_HOST);
        require!(
            attached,
            INVALID_VALUE,
            "flags {flags:#x} attach to neither streams nor the host"
        );
        self.add_region(Kind::Managed, bytes, self.device_of(0)?, flags)
    }

    /// The address and the pitch.
    pub fn allocate_pitched(
        &mut self,
        width: usize,
        height: usize,
        element: u32,
    ) -> Result<(usize, usize)> {
        require!(
            matches!(element, 4 | 8 | 16),
            INVALID_VALUE,
            "an element size of {element}, not 4, 8 or 16"
        );
        let pitch =
            width.checked_next_multiple_of(PITCH_ALIGNMENT).ok_or(failure(OUT_OF_MEMORY))?;
        Ok((self.allocate(pitch.saturating_mul(height))?, pitch))
    }

    pub fn allocate_pinned(&mut self, bytes: usize, flags: u32) -> Result<usize> {
        let known =
            CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED;
        require!(flags & !known == 0, INVALID_VALUE, "unknown flags {flags:#x}");
        let device = self.device_of(0)?;
        if bytes == 0 { Ok(0) } else { self.add_region(Kind::Pinned, bytes, device, flags) }
    }

    pub fn allocate_async(
        &mut self,
        bytes: usize,
        pool: Option<CUmemoryPool>,
        stream: CUstream,
    ) -> Result<usize> {
        self.require_feature(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)?;
        let stream = self.stream_for_work(stream)?;
        let device = pool.map_or_else(|| self.device_of(0), |pool| self.pool_device(pool))?;
        if bytes == 0 {
            return Ok(0);
        }
        if self.capture.is_some() {
            return self.capture_allocation(stream, bytes, device);
        }
        self.refuse_if_unsafe()?;
        let address = self.add_region(Kind::Pooled, bytes, device, 0)?;
        let id = self.regions[&address].id;
        self.enqueue(stream, Work::Allocate { address, id }, None)?;
        Ok(address)
    }

    /// The live allocation of one of these kinds that starts at `address`.
    fn allocation(&mut self, address: usize, kinds: &[Kind]) -> Result<&mut Region> {
        let region = self.regions.get_mut(&address).filter(|region| !region.free_is_queued);
        let region = region.ok_or_else(|| {
            misuse(
                INVALID_VALUE,
                format!("{address:#x} is freed already, or is not the start of an allocation"),
            )
        })?;
        require!(
            kinds.contains(&region.kind),
            INVALID_VALUE,
            "{address:#x} is {:?} memory",
            region.kind
        );
        Ok(region)
    }

    pub fn free(&mut self, address: usize, kinds: &[Kind]) -> Result {
        if address == 0 {
            return Ok(());
        }
        let context = self.current()?;
        let region = self.allocation(address, kinds)?;
        if region.kind == Kind::GraphMemory {
            self.free_graph_memory(address);
            return Ok(());
        }
        if region.kind == Kind::Pooled {
            self.remove_idle_region(address);
            return Ok(());
        }
        // The real driver may wait for the whole context. Waiting for less exposes a program that
        // counts on it, and waiting for host functions exposes one that would hang in it.
        let mut points = region.last_uses();
        points.extend(self.host_functions(Some(context)));
        self.wait(&points)?;
        self.allocation(address, kinds)?;
        self.remove_idle_region(address);
        Ok(())
    }

    /// Removes a region for a call that does not wait for the work on it.
    pub fn remove_idle_region(&mut self, address: usize) {
        self.check_idle(address);
        self.remove_region(address);
    }

    pub fn check_idle(&mut self, address: usize) {
        if self.regions.get(&address).is_some_and(|region| self.is_in_use(region)) {
            self.violate(&format!("work is still pending on {address:#x}"));
        }
    }

    pub fn free_async(&mut self, address: usize, stream: CUstream) -> Result {
        self.require_feature(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)?;
        let stream = self.stream_for_work(stream)?;
        if address == 0 {
            return Ok(());
        }
        if let Some(graph) = self.capture {
            return self.capture_free(graph, stream, address);
        }
        self.refuse_if_unsafe()?;
        let region = self.allocation(address, &[Kind::Pooled, Kind::Device, Kind::GraphMemory])?;
        region.free_is_queued = true;
        let id = region.id;
        self.enqueue(stream, Work::Free { address, id }, None).map(drop)
    }

    pub fn register(&mut self, address: usize, bytes: usize, flags: u32) -> Result {
        let context = self.current()?;
        self.require_feature(CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED)?;
        let known = CU_MEMHOSTREGISTER_PORTABLE
            | CU_MEMHOSTREGISTER_DEVICEMAP
            | CU_MEMHOSTREGISTER_READ_ONLY;
        require!(flags & !known == 0, INVALID_VALUE, "flags {flags:#x} are not simulated");
        require!(bytes > 0, INVALID_VALUE, "a range of 0 bytes");
        if self.touches_region(address, bytes) {
            return Err(misuse(
                HOST_MEMORY_ALREADY_REGISTERED,
                format!("the driver already knows a part of {bytes} bytes at {address:#x}"),
            ));
        }
        self.check_pageable(address, bytes)?;
        let mut region = Region::new(Kind::Registered, bytes, self.device_of(0)?, address);
        (region.context, region.flags) = (Some(context), flags);
        self.regions.insert(address, region);
        Ok(())
    }

    pub fn unregister(&mut self, address: usize) -> Result {
        self.current()?;
        let registered = self.regions.get(&address).is_some_and(|r| r.kind == Kind::Registered);
        require!(
            registered,
            HOST_MEMORY_NOT_REGISTERED,
            "no registered range starts at {address:#x}"
        );
        self.remove_idle_region(address);
        Ok(())
    }
}

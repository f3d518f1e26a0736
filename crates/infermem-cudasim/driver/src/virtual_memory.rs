//! Reserved addresses, physical memory, and the mappings between them.

use crate::call::Call;
use crate::error::{INVALID_VALUE, Result, misuse, require};
use crate::memory::{Kind, Region};
use crate::pages::{GARBAGE_VARIANTS, Pages};
use crate::state::{State, new_handle};
use crate::types::*;

pub const GRANULARITY: usize = 2 << 20;

pub struct Physical {
    pub bytes: usize,
    pub released: bool,
    device: CUdevice,
    memory: Pages,
    /// One for the handle and one for each mapping.
    references: usize,
}

fn check_granular(what: &str, value: usize) -> Result {
    let granular = value > 0 && value.is_multiple_of(GRANULARITY);
    require!(
        granular,
        INVALID_VALUE,
        "{what} {value:#x} is not a positive multiple of {GRANULARITY:#x}"
    );
    Ok(())
}

impl State {
    /// The start and size of the reservation that holds an address.
    pub fn reservation_at(&self, address: usize) -> Option<(usize, usize)> {
        let (&start, &(bytes, _)) = self.reservations.range(..=address).next_back()?;
        (address - start < bytes).then_some((start, bytes))
    }

    pub fn drop_physical_reference(&mut self, handle: usize) {
        let Some(physical) = self.physical.get_mut(&handle) else { return };
        physical.references -= 1;
        if physical.references == 0 {
            *self.used_bytes.entry(physical.device).or_default() -= physical.bytes;
            self.physical.remove(&handle);
        }
    }
}

impl Call {
    fn location(&self, location: CUmemLocation) -> Result<CUdevice> {
        self.require_feature(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)?;
        let kind = location.r#type;
        require!(
            kind == CU_MEM_LOCATION_TYPE_DEVICE,
            INVALID_VALUE,
            "location type {kind} is not a device"
        );
        self.device(location.id)
    }

    fn placement(&self, properties: &CUmemAllocationProp) -> Result<CUdevice> {
        let kind = properties.r#type;
        require!(
            kind == CU_MEM_ALLOCATION_TYPE_PINNED,
            INVALID_VALUE,
            "allocation type {kind} is not pinned"
        );
        self.location(properties.location)
    }

    pub fn granularity(&self, properties: &CUmemAllocationProp, option: u32) -> Result<usize> {
        require!(
            option <= CU_MEM_ALLOC_GRANULARITY_RECOMMENDED,
            INVALID_VALUE,
            "unknown option {option}"
        );
        self.placement(properties).map(|_| GRANULARITY)
    }

    pub fn reserve(&mut self, bytes: usize, alignment: usize, flags: u64) -> Result<usize> {
        self.require_feature(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)?;
        require!(flags == 0, INVALID_VALUE, "flags must be 0, not {flags:#x}");
        check_granular("size", bytes)?;
        require!(
            alignment.count_ones() <= 1,
            INVALID_VALUE,
            "alignment {alignment} is not a power of two"
        );
        let alignment = alignment.max(GRANULARITY);
        let pages = Pages::forbidden(bytes.saturating_add(alignment))?;
        let address = pages.start().next_multiple_of(alignment);
        self.reservations.insert(address, (bytes, pages));
        Ok(address)
    }

    pub fn free_reservation(&mut self, address: usize, bytes: usize) -> Result {
        let whole = self.reservation_at(address) == Some((address, bytes));
        require!(whole, INVALID_VALUE, "{bytes} bytes at {address:#x} are not a whole reservation");
        require!(
            !self.touches_region(address, bytes),
            INVALID_VALUE,
            "a part of {address:#x} is still mapped"
        );
        if let Some((_, pages)) = self.reservations.remove(&address) {
            self.retire(pages);
        }
        Ok(())
    }

    pub fn create_physical(
        &mut self,
        bytes: usize,
        properties: &CUmemAllocationProp,
        flags: u64,
    ) -> Result<usize> {
        let device = self.placement(properties)?;
        require!(flags == 0, INVALID_VALUE, "flags must be 0, not {flags:#x}");
        check_granular("size", bytes)?;
        self.find_room(device, bytes)?;
        let memory = Pages::garbage(bytes, self.pick(GARBAGE_VARIANTS))?;
        *self.used_bytes.entry(device).or_default() += bytes;
        let handle = new_handle();
        self.physical
            .insert(handle, Physical { bytes, released: false, device, memory, references: 1 });
        Ok(handle)
    }

    fn live_physical(&mut self, handle: usize) -> Result<&mut Physical> {
        let physical = self.physical.get_mut(&handle).filter(|physical| !physical.released);
        physical.ok_or_else(|| {
            misuse(INVALID_VALUE, format!("{handle:#x} is not a live memory handle"))
        })
    }

    pub fn release_physical(&mut self, handle: usize) -> Result {
        self.live_physical(handle)?.released = true;
        self.drop_physical_reference(handle);
        Ok(())
    }

    pub fn map(
        &mut self,
        address: usize,
        bytes: usize,
        offset: usize,
        handle: usize,
        flags: u64,
    ) -> Result {
        require!(
            flags == 0 && offset == 0,
            INVALID_VALUE,
            "offset {offset} and flags {flags:#x} must be 0"
        );
        check_granular("address", address)?;
        check_granular("size", bytes)?;
        let reserved = self
            .reservation_at(address)
            .is_some_and(|(start, size)| bytes <= start + size - address);
        require!(
            reserved,
            INVALID_VALUE,
            "{bytes} bytes at {address:#x} are not in one reservation"
        );
        require!(
            !self.touches_region(address, bytes),
            INVALID_VALUE,
            "a part of {address:#x} is mapped already"
        );
        let physical = self.live_physical(handle)?;
        require!(
            bytes == physical.bytes,
            NOT_SUPPORTED,
            "maps {bytes} bytes of a handle with {}",
            physical.bytes
        );
        physical.references += 1;
        let mut region =
            Region::new(Kind::Mapping, bytes, physical.device, physical.memory.start());
        region.physical = Some(handle);
        self.regions.insert(address, region);
        Ok(())
    }

    /// The starts of the whole mappings that cover a range exactly.
    fn mappings(&self, address: usize, bytes: usize) -> Result<Vec<usize>> {
        let (mut starts, mut covered) = (Vec::new(), 0);
        while covered < bytes
            && let Some(region) =
                self.regions.get(&(address + covered)).filter(|r| r.kind == Kind::Mapping)
        {
            starts.push(address + covered);
            covered += region.bytes;
        }
        require!(
            bytes > 0 && covered == bytes,
            INVALID_VALUE,
            "{bytes} bytes at {address:#x} are not whole mappings"
        );
        Ok(starts)
    }

    pub fn unmap(&mut self, address: usize, bytes: usize) -> Result {
        for start in self.mappings(address, bytes)? {
            self.remove_idle_region(start);
        }
        Ok(())
    }

    pub fn set_access(
        &mut self,
        address: usize,
        bytes: usize,
        grants: &[CUmemAccessDesc],
    ) -> Result {
        let known = [
            CU_MEM_ACCESS_FLAGS_PROT_NONE,
            CU_MEM_ACCESS_FLAGS_PROT_READ,
            CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        ];
        for grant in grants {
            self.location(grant.location)?;
            require!(known.contains(&grant.flags), INVALID_VALUE, "unknown access {}", grant.flags);
        }
        for start in self.mappings(address, bytes)? {
            if let Some(region) = self.regions.get_mut(&start) {
                region.access.extend(grants.iter().map(|grant| (grant.location.id, grant.flags)));
            }
        }
        Ok(())
    }
}

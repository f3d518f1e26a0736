//! Allocating and freeing every kind of memory.

use std::sync::Arc;
use std::{mem, ptr};

use cudarc::driver::sys::CU_MEMHOSTALLOC_PORTABLE;
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING,
    CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED,
};
use cudarc::driver::sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
use cudarc::driver::sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL;

use super::abi::page_properties;
use super::context::{Context, Waiter};
use super::driver::{self, Driver, Handle, call, code_of, retry_once};
use super::pages::Pages;
use crate::backend::{AllocKind, AllocRequest, deferred, host_memory};
use crate::{ALIGNMENT_BYTES, Allocation, DeviceKind, Error, MemoryInfo, MemoryType, Result};

/// The widest access that kernels may make to pitched rows.
const PITCH_ELEMENT_BYTES: u32 = 16;
/// From this size on, the thread sleeps while the GPU zeroes, and the GPU zeroes pinned memory too.
/// Below it the thread spins, and the CPU is quicker for pinned memory.
const MIN_LONG_ZERO_BYTES: usize = 64 << 20;

pub(super) struct Memory {
    pub(super) context: Arc<Context>,
    pub(super) device: i32,
    total_bytes: usize,
    page_bytes: Option<usize>,
    /// Zeroes new memory, so that allocating waits for none of the engine's work.
    stream: Handle,
    pub(super) pages: Pages,
}

impl Memory {
    pub(super) fn new(context: Arc<Context>) -> Result<Arc<Self>> {
        let (mut device, mut total_bytes, mut page_bytes) = (0, 0, 0);
        // SAFETY: the context is current, and the pointers are to locals.
        context.raw.enter(|driver| unsafe {
            call!(driver, cuCtxGetDevice(&mut device))?;
            call!(driver, cuMemGetInfo_v2(&mut 0, &mut total_bytes))?;
            let has = |attribute| {
                let mut value = 0;
                call!(driver, cuDeviceGetAttribute(&mut value, attribute, device))
                    .map(|()| value != 0)
            };
            if !has(CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING)? {
                return Err(Error::Unsupported { operation: "a GPU without unified addressing" });
            }
            if has(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)? {
                let (page, which) = (page_properties(device), CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
                call!(driver, cuMemGetAllocationGranularity(&mut page_bytes, &page, which))?;
            }
            Ok(())
        })?;
        let (stream, page_bytes) =
            (context.create_stream()?, (page_bytes > 0).then_some(page_bytes));
        let pages = Pages::default();
        Ok(Arc::new(Self { context, device, total_bytes, page_bytes, stream, pages }))
    }

    pub(super) fn info(&self) -> Result<MemoryInfo> {
        let mut info = MemoryInfo::new(0, 0);
        // SAFETY: the context is current.
        self.context.raw.enter(|driver| unsafe {
            call!(driver, cuMemGetInfo_v2(&mut info.free_bytes, &mut info.total_bytes))
        })?;
        Ok(info)
    }

    pub(super) fn allocate(self: &Arc<Self>, request: &AllocRequest<'_>) -> Result<Allocation> {
        let requested_bytes = request.padded_bytes()?;
        let capacity_bytes = match request.kind {
            AllocKind::Pinned => host_memory::capacity_bytes(),
            AllocKind::Managed => host_memory::capacity_bytes().saturating_add(self.total_bytes),
            _ => self.total_bytes,
        };
        if requested_bytes > capacity_bytes {
            return Err(Error::TooLarge { requested_bytes, capacity_bytes });
        }
        if let AllocKind::Page { address } = request.kind {
            if !self.take_page(address) {
                let _run = self.map_run(address..address + requested_bytes, requested_bytes)?;
                self.take_page(address);
            }
            let page = Allocation::new(address, requested_bytes, MemoryType::Cuda, request.label);
            return Ok(Allocation { is_page: true, ..page });
        }
        let allocate = |driver: &Driver| {
            let allocation = self.allocate_raw(driver, request)?;
            self.check_and_zero(driver, &allocation).inspect_err(|_| self.free(&allocation))?;
            Ok(allocation)
        };
        self.context.raw.enter(allocate).map_err(|error| match (code_of(&error), request.kind) {
            (Some(driver::OUT_OF_MEMORY), AllocKind::Pinned) => {
                host_memory::out_of_memory(requested_bytes)
            }
            _ => self.explain_shortage(error, requested_bytes),
        })
    }

    /// Turns the driver's "out of memory" into an error with sizes. Any other error stays as it is.
    pub(super) fn explain_shortage(&self, error: Error, requested_bytes: usize) -> Error {
        if code_of(&error) != Some(driver::OUT_OF_MEMORY) {
            return error;
        }
        let free_bytes = self.info().map_or(0, |info| info.free_bytes);
        Error::OutOfMemory { requested_bytes, free_bytes }
    }

    fn allocate_raw(&self, driver: &Driver, request: &AllocRequest<'_>) -> Result<Allocation> {
        let &AllocRequest { kind, size_bytes, label } = request;
        let mut allocation =
            Allocation::new(0, size_bytes, DeviceKind::Cuda.memory_type(kind), label);
        let (mut address, mut pitch) = (0, 0);
        // SAFETY: the context is current, and the pointers are to locals.
        unsafe {
            match kind {
                AllocKind::Ordinary => call!(driver, cuMemAlloc_v2(&mut address, size_bytes))?,
                AllocKind::Managed => {
                    let flags = CU_MEM_ATTACH_GLOBAL as u32;
                    call!(driver, cuMemAllocManaged(&mut address, size_bytes, flags))?
                }
                AllocKind::Pinned => address = allocate_pinned(driver, size_bytes)? as u64,
                AllocKind::Pitched { width_bytes: width, height } => {
                    let element = PITCH_ELEMENT_BYTES;
                    call!(
                        driver,
                        cuMemAllocPitch_v2(&mut address, &mut pitch, width, height, element)
                    )?;
                    (allocation.pitch_bytes, allocation.reserved_bytes) =
                        (Some(pitch), pitch * height);
                }
                AllocKind::Page { .. } => unreachable!("a page comes from its run"),
            }
        }
        Ok(Allocation { address: address as usize, ..allocation })
    }

    /// Checks new memory's alignment, and zeroes it.
    fn check_and_zero(&self, driver: &Driver, allocation: &Allocation) -> Result<()> {
        let &Allocation { address, reserved_bytes: len_bytes, .. } = allocation;
        if !address.is_multiple_of(ALIGNMENT_BYTES) {
            return Err(Error::BadRegion { address, len_bytes });
        }
        if allocation.memory_type == MemoryType::HostPinned && len_bytes < MIN_LONG_ZERO_BYTES {
            // SAFETY: the memory is new, and nothing else has seen it.
            unsafe { ptr::with_exposed_provenance_mut::<u8>(address).write_bytes(0, len_bytes) };
            return Ok(());
        }
        self.zero(driver, address, len_bytes)
    }

    /// Zeroes memory that nothing else uses yet, and waits so that every stream sees the zeros.
    pub(super) fn zero(&self, driver: &Driver, address: usize, len_bytes: usize) -> Result<()> {
        // SAFETY: the context is current, and the stream and the memory are ours.
        unsafe {
            call!(driver, cuMemsetD8Async(address as u64, 0, len_bytes, self.stream))?;
            let synchronize = || {
                if len_bytes >= MIN_LONG_ZERO_BYTES {
                    return self.context.record(self.stream, Waiter::Thread)?.poll(true).map(drop);
                }
                call!(driver, cuStreamSynchronize(self.stream))
            };
            // The memory is freed after an error, so the memset must be over even then.
            synchronize().inspect_err(|_| retry_once(synchronize))
        }
    }

    pub(super) fn free(self: &Arc<Self>, allocation: &Allocation) {
        let address = allocation.address;
        if allocation.is_page {
            self.free_page(address);
        } else if allocation.memory_type == MemoryType::HostPinned {
            free_pinned(&self.context, address);
        } else {
            let memory = Arc::clone(self);
            deferred::release(move || {
                // SAFETY: the driver allocated it, and nothing uses it any more.
                memory
                    .context
                    .raw
                    .clean_up(|driver| unsafe { call!(driver, cuMemFree_v2(address as u64)) });
            });
        }
    }

    pub(super) fn page_bytes(&self) -> Result<usize> {
        self.page_bytes.ok_or(Error::Unsupported { operation: "virtual memory on this GPU" })
    }

    pub(super) fn reserve(&self, len_bytes: usize) -> Result<usize> {
        let (mut address, alignment) = (0, self.page_bytes()?);
        // SAFETY: the context is current.
        self.context.raw.enter(|driver| unsafe {
            call!(driver, cuMemAddressReserve(&mut address, len_bytes, alignment, 0, 0))
        })?;
        Ok(address as usize)
    }

    pub(super) fn unreserve(self: &Arc<Self>, address: usize, len_bytes: usize) {
        let memory = Arc::clone(self);
        deferred::release(move || {
            memory.unmap_unused(address..address + len_bytes);
            // SAFETY: the range was reserved, and none of it is mapped now.
            memory.context.raw.clean_up(|driver| unsafe {
                call!(driver, cuMemAddressFree(address as u64, len_bytes))
            });
        });
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        deferred::catch_up();
        let (context, stream) = (Arc::clone(&self.context), mem::take(&mut self.stream));
        deferred::release(move || {
            // SAFETY: the stream is ours, and idle.
            context.raw.clean_up(|driver| unsafe { call!(driver, cuStreamDestroy_v2(stream)) });
        });
    }
}

/// Pins exactly `len_bytes`. They are not write-combined, so the host reads them fast. A context
/// must be current.
pub(super) fn allocate_pinned(driver: &Driver, len_bytes: usize) -> Result<usize> {
    let (mut start, _relaxed) = (ptr::null_mut(), driver.relax()?);
    // SAFETY: the pointer is to a local.
    unsafe { call!(driver, cuMemHostAlloc(&mut start, len_bytes, CU_MEMHOSTALLOC_PORTABLE)) }?;
    Ok(start.expose_provenance())
}

/// `address` is from `allocate_pinned`, and nothing uses it any more.
pub(super) fn free_pinned(context: &Arc<Context>, address: usize) {
    let context = Arc::clone(context);
    deferred::release(move || {
        let start = ptr::with_exposed_provenance_mut(address);
        // SAFETY: the caller passes pinned memory of ours that nothing uses any more.
        context.raw.clean_up(|driver| unsafe { call!(driver, cuMemFreeHost(start)) });
    });
}

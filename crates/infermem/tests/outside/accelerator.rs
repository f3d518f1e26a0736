//! A back end that behaves as a GPU does. The host cannot view its own memory, and its copies land
//! later, on another thread, through raw pointers.

use std::alloc::{self, Layout};
use std::ptr;
use std::sync::{Arc, Mutex};

use infermem::device::Access::{Read, Write};
use infermem::device::backend::{
    AllocKind, AllocRequest, Backend, Native, Op, RawEvent, RawStream, run_host_task,
    start_transfer,
};
use infermem::device::{
    ALIGNMENT_BYTES, Access, Allocation, Buffer, CopyPiece, DeviceKind, Error, MemoryInfo,
    MemoryType, Result, StreamMode,
};

use crate::queue::{Queue, Signal};

/// The most that one allocation or reservation may have.
const CAPACITY_BYTES: usize = 1 << 30;
const PAGE_BYTES: usize = 2 << 20;

/// Streams take turns at copying, so that two which race leave either's bytes and nothing worse.
static COPY_ENGINE: Mutex<()> = Mutex::new(());

#[derive(Clone, Debug)]
pub struct Accelerator {
    announces_transfers: bool,
}

impl Accelerator {
    pub fn new() -> Self {
        Self { announces_transfers: true }
    }

    /// One that never calls `start_transfer`, for showing that the checks notice.
    ///
    /// # Safety
    ///
    /// No view has bytes that a copy is writing.
    pub unsafe fn forgetful() -> Self {
        Self { announces_transfers: false }
    }

    /// Queues `work`, which reaches the `touched` buffers through pointers.
    fn transfer(
        &self,
        queue: &Arc<Queue>,
        touched: &[(&Buffer, Access)],
        work: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let announced = touched.iter().copied().filter(|_| self.announces_transfers);
        let state = start_transfer(announced, queue, || Ok(queue.lock()))?;
        let held = Vec::from_iter(touched.iter().map(|&(buffer, _)| buffer.clone()));
        let job = move || {
            let engine = COPY_ENGINE.lock().unwrap();
            work();
            drop((engine, held));
            Ok(())
        };
        queue.push(state, Box::new(job))
    }

    /// # Safety
    ///
    /// The pieces are in bounds.
    unsafe fn copy(&self, queue: &Arc<Queue>, pieces: &[CopyPiece<'_>]) -> Result<()> {
        let touched = pieces.iter().flat_map(|piece| [(piece.src, Read), (piece.dst, Write)]);
        let spans = Vec::from_iter(pieces.iter().map(|&CopyPiece { src, dst, range, .. }| {
            let from = src.address() + range.src_offset_bytes;
            (from, dst.address() + range.dst_offset_bytes, range.len_bytes)
        }));
        self.transfer(queue, &Vec::from_iter(touched), move || {
            for (from, to, len_bytes) in spans {
                // SAFETY: both spans are inside buffers that the job holds and has announced.
                unsafe { pointer(to).copy_from(pointer(from), len_bytes) };
            }
        })
    }
}

// SAFETY: memory is zeroed and aligned. Every job holds its buffers, and drops them before it is
// done. Only pinned memory is mappable, and `transfer` announces whatever touches it.
unsafe impl Backend for Accelerator {
    fn kind(&self) -> DeviceKind {
        DeviceKind::Other
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        Ok(MemoryInfo::new(CAPACITY_BYTES, CAPACITY_BYTES))
    }

    fn is_mappable(&self, memory_type: MemoryType) -> bool {
        memory_type == MemoryType::HostPinned
    }

    fn allocate(&self, request: &AllocRequest<'_>) -> Result<Allocation> {
        let memory_type = self.kind().memory_type(request.kind);
        let mut allocation = Allocation::new(0, request.size_bytes, memory_type, request.label);
        if let AllocKind::Page { address } = request.kind {
            // SAFETY: the page is part of a reservation, and nothing uses it.
            unsafe { pointer(address).write_bytes(0, PAGE_BYTES) };
            (allocation.address, allocation.is_page) = (address, true);
            return Ok(allocation);
        }
        if let AllocKind::Pitched { width_bytes, .. } = request.kind {
            allocation.reserved_bytes = request.padded_bytes()?;
            allocation.pitch_bytes = Some(width_bytes.next_multiple_of(ALIGNMENT_BYTES));
        }
        let requested_bytes = allocation.reserved_bytes;
        if requested_bytes > CAPACITY_BYTES {
            return Err(Error::TooLarge { requested_bytes, capacity_bytes: CAPACITY_BYTES });
        }
        // SAFETY: no request is for zero bytes.
        allocation.address =
            unsafe { alloc::alloc_zeroed(layout(&allocation)) }.expose_provenance();
        if allocation.address == 0 {
            return Err(Error::OutOfMemory { requested_bytes, free_bytes: 0 });
        }
        Ok(allocation)
    }

    unsafe fn free(&self, allocation: &Allocation) {
        if !allocation.is_page {
            // SAFETY: `allocate` made it with this layout.
            unsafe { alloc::dealloc(pointer(allocation.address), layout(allocation)) };
        }
    }

    fn page_bytes(&self) -> Result<usize> {
        Ok(PAGE_BYTES)
    }

    fn reserve(&self, len_bytes: usize) -> Result<usize> {
        if len_bytes > CAPACITY_BYTES {
            return Err(Error::TooLarge {
                requested_bytes: len_bytes,
                capacity_bytes: CAPACITY_BYTES,
            });
        }
        // SAFETY: no reservation is empty. The system gives it memory only as pages are zeroed.
        match unsafe { alloc::alloc(reservation_layout(len_bytes)) }.expose_provenance() {
            0 => Err(Error::OutOfMemory { requested_bytes: len_bytes, free_bytes: 0 }),
            address => Ok(address),
        }
    }

    unsafe fn unreserve(&self, address: usize, len_bytes: usize) {
        // SAFETY: `reserve` made it with this layout.
        unsafe { alloc::dealloc(pointer(address), reservation_layout(len_bytes)) };
    }

    unsafe fn native_handle(&self, of: Native) -> Option<usize> {
        match of {
            Native::Stream(stream) => Some(stream.0),
            _ => None,
        }
    }

    fn create_stream(&self, mode: StreamMode) -> Result<RawStream> {
        Ok(RawStream(into_handle(Queue::start(mode))))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) {
        // SAFETY: the caller passes a live stream for the last time.
        unsafe { release::<Queue>(stream.0) }.close();
    }

    unsafe fn submit(&self, stream: RawStream, op: Op<'_>) -> Result<()> {
        // SAFETY: the caller passes a live stream, live events, and lengths that are in bounds.
        // `transfer` keeps the buffers alive and views away.
        unsafe {
            let queue = borrow::<Queue>(stream.0);
            let is_inline = queue.mode == StreamMode::Inline;
            match op {
                Op::Upload { src, dst } => {
                    let (bytes, to) = (src.to_vec(), dst.address());
                    let work = move || pointer(to).copy_from(bytes.as_ptr(), bytes.len());
                    self.transfer(queue, &[(dst, Write)], work)
                }
                Op::Download { src, dst } => {
                    queue.synchronize()?;
                    if src.is_mappable() {
                        return src.map(|src: &[u8]| dst.copy_from_slice(&src[..dst.len()]));
                    }
                    let _engine = COPY_ENGINE.lock().unwrap();
                    dst.as_mut_ptr().copy_from(src.as_ptr(), dst.len());
                    Ok(())
                }
                Op::Copy { src, dst, ranges } => {
                    let pieces = ranges.map(|range| CopyPiece::new(src, dst, range));
                    self.copy(queue, &Vec::from_iter(pieces))
                }
                Op::CopyPieces(pieces) => self.copy(queue, pieces),
                Op::Memset { dst, value } => {
                    let (to, len_bytes) = (dst.address(), dst.len_bytes());
                    let work = move || pointer(to).write_bytes(value, len_bytes);
                    self.transfer(queue, &[(dst, Write)], work)
                }
                Op::Call(task) if is_inline => run_host_task(task),
                Op::Call(task) => queue.push(queue.lock().0, Box::new(move || run_host_task(task))),
                Op::Wait(event) if is_inline => self.poll_event(event, true).map(drop),
                Op::Wait(event) => queue.push_wait(Arc::clone(borrow(event.0))),
                _ => Err(Error::Unsupported { operation: "this operation on the accelerator" }),
            }
        }
    }

    unsafe fn synchronize(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller passes a live stream.
        unsafe { borrow::<Queue>(stream.0) }.synchronize()
    }

    unsafe fn record_event(&self, stream: RawStream) -> Result<RawEvent> {
        // SAFETY: the caller passes a live stream.
        let signal = unsafe { borrow::<Queue>(stream.0) }.record()?;
        Ok(RawEvent(into_handle(Arc::new(signal))))
    }

    unsafe fn poll_event(&self, event: RawEvent, block: bool) -> Result<bool> {
        // SAFETY: the caller passes a live event.
        unsafe { borrow::<Signal>(event.0) }.poll(block)
    }

    unsafe fn destroy_event(&self, event: RawEvent) {
        // SAFETY: the caller passes a live event for the last time.
        drop(unsafe { release::<Signal>(event.0) });
    }
}

fn layout(allocation: &Allocation) -> Layout {
    Layout::from_size_align(allocation.reserved_bytes, ALIGNMENT_BYTES).unwrap()
}

fn reservation_layout(len_bytes: usize) -> Layout {
    Layout::from_size_align(len_bytes, PAGE_BYTES).unwrap()
}

fn pointer(address: usize) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address)
}

fn into_handle<T>(shared: Arc<T>) -> usize {
    Box::into_raw(Box::new(shared)).expose_provenance()
}

/// # Safety
///
/// `handle` came from `into_handle::<T>`, and is not released during `'a`.
pub unsafe fn borrow<'a, T>(handle: usize) -> &'a Arc<T> {
    // SAFETY: the caller passes a live handle of a `T`, which points to a boxed `Arc<T>`.
    unsafe { &*pointer(handle).cast() }
}

/// # Safety
///
/// `handle` came from `into_handle::<T>`, and is never used again.
unsafe fn release<T>(handle: usize) -> Arc<T> {
    // SAFETY: the caller passes a live handle of a `T` for the last time, so the box is ours.
    *unsafe { Box::from_raw(pointer(handle).cast()) }
}

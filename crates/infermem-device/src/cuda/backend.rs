//! [`CudaBackend`], which implements the `Backend` trait with a `Memory` and its `GpuStream`s.

use std::ffi::CStr;
use std::sync::{Arc, Mutex, Weak};
use std::{fmt, ptr};

use super::batch::CopyOptions;
use super::closing;
use super::context::{Context, ContextOwner};
use super::driver::{Driver, Handle, call};
use super::memory::Memory;
use super::raw_context::refuse_host_function;
use super::stream::GpuStream;
use super::submit::GpuEvent;
use crate::backend::deferred::{self, is_in_host_function};
use crate::backend::{AllocRequest, Backend, Native, Op, RawEvent, RawStream};
use crate::{Allocation, DeviceKind, Error, MemoryInfo, MemoryType, Result, StreamMode, lock};

/// How many GPUs the driver sees. Having no driver, or too old a one, is an error.
pub fn device_count() -> Result<usize> {
    refuse_host_function()?;
    Ok(Driver::load()?.1)
}

/// The back end for one CUDA context, to pass to a wrapper or to [`Device::new`](crate::Device::new).
///
/// ```no_run
/// use infermem_device::{Device, Limited, cuda::CudaBackend};
///
/// let device = Device::new(Limited::new(CudaBackend::new(0)?, 8 << 30));
/// # Ok::<_, infermem_device::Error>(())
/// ```
#[derive(Clone)]
pub struct CudaBackend {
    pub(super) memory: Arc<Memory>,
    streams: Arc<Mutex<Vec<Weak<GpuStream>>>>,
    copy_options: CopyOptions,
}

impl CudaBackend {
    /// On the primary context of a GPU, which the runtime API and cudarc use too.
    pub fn new(ordinal: usize) -> Result<Self> {
        refuse_host_function()?;
        let (driver, num_devices) = Driver::load()?;
        if ordinal >= num_devices {
            return Err(Error::NoDevice { ordinal, num_devices });
        }
        let (mut device, mut context) = (0, 0);
        // SAFETY: the driver is started, and the pointers are to locals.
        unsafe {
            let _relaxed = driver.relax()?;
            call!(driver, cuDeviceGet(&mut device, ordinal as i32))?;
            call!(driver, cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        Self::on(Context::new(driver, context, ContextOwner::Primary(device)))
    }

    pub(super) fn on(context: Arc<Context>) -> Result<Self> {
        Ok(Self {
            memory: Memory::new(context)?,
            streams: Arc::default(),
            copy_options: CopyOptions::from_env(),
        })
    }

    /// Has a kernel copy the pieces of a batch that are smaller than this, in place of the GPU's copy
    /// engine. The default is 64 KiB, and 0 turns the kernel off.
    #[must_use]
    pub fn with_copy_kernel_below_bytes(mut self, len_bytes: usize) -> Self {
        self.copy_options.kernel_below_bytes = len_bytes;
        self
    }

    /// Whether to use `cuMemcpyBatchAsync`, which is reported to hang on some drivers. Without it,
    /// each piece that the kernel leaves takes a call. The default is to use it, unless the
    /// environment has `INFERMEM_CUDA_BATCH_COPIES=0`.
    #[must_use]
    pub fn with_batch_copies(mut self, is_used: bool) -> Self {
        self.copy_options.has_batch_call = is_used;
        self
    }

    /// The GPU's name, such as `NVIDIA H100 80GB HBM3`.
    pub fn name(&self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the buffer is longer than the length given.
        self.memory.context.raw.enter(|driver| unsafe {
            call!(driver, cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.memory.device))
        })?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// Whether this thread is capturing the driver's stream that `stream` gives.
    pub(crate) fn is_capturing(&self, stream: impl FnOnce() -> Option<Handle>) -> bool {
        let captures = &self.memory.context.captures;
        captures.is_any() && stream().is_some_and(|stream| captures.with(stream, |_| ()).is_some())
    }

    fn add_stream(
        &self,
        handle: Handle,
        mode: StreamMode,
        owner: Option<Box<dyn Send + Sync>>,
    ) -> RawStream {
        let stream = GpuStream::new(&self.memory.context, handle, mode, self.copy_options, owner);
        let mut streams = lock(&self.streams);
        streams.retain(|stream| stream.strong_count() > 0);
        streams.push(Arc::downgrade(&stream));
        RawStream(into_handle(stream))
    }

    /// If `allocate` finds no room, reclaims what it can and tries again.
    fn with_room<T>(&self, allocate: impl Fn() -> Result<T>) -> Result<T> {
        deferred::catch_up();
        match allocate() {
            Err(Error::OutOfMemory { .. }) => {
                self.reclaim();
                allocate()
            }
            outcome => outcome,
        }
    }

    /// Frees the buffers that only finished work still keeps alive.
    pub(super) fn reclaim(&self) {
        if !is_in_host_function() {
            self.live_streams().iter().for_each(|stream| stream.reclaim());
        }
    }

    pub(super) fn live_streams(&self) -> Vec<Arc<GpuStream>> {
        lock(&self.streams).iter().filter_map(Weak::upgrade).collect()
    }
}

impl fmt::Debug for CudaBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CudaBackend").field("device", &self.memory.device).finish_non_exhaustive()
    }
}

fn into_handle<T>(shared: Arc<T>) -> usize {
    Arc::into_raw(shared).expose_provenance()
}

/// # Safety
///
/// `handle` came from `into_handle::<T>`, and is never used again.
unsafe fn release_handle<T>(handle: usize) -> Arc<T> {
    // SAFETY: this takes over the strong reference that the handle owned.
    unsafe { Arc::from_raw(ptr::with_exposed_provenance(handle)) }
}

/// # Safety
///
/// `handle` came from `into_handle::<T>`, and is not released during `'a`.
unsafe fn borrow<'a, T>(handle: usize) -> &'a T {
    // SAFETY: the handle owns a strong reference to a `T`, which the caller keeps during `'a`.
    unsafe { &*ptr::with_exposed_provenance(handle) }
}

// SAFETY: `Memory` zeroes what it allocates and checks its alignment. A `GpuStream` keeps the
// buffers of an operation alive until it is known to be done. Only pinned memory is mappable, and a
// transfer that touches it goes through `start_transfer`, with the stream's `Progress` as its
// timeline.
unsafe impl Backend for CudaBackend {
    fn kind(&self) -> DeviceKind {
        DeviceKind::Cuda
    }

    fn as_cuda(&self) -> Option<&CudaBackend> {
        Some(self)
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        self.memory.info()
    }

    fn is_mappable(&self, memory_type: MemoryType) -> bool {
        memory_type == MemoryType::HostPinned
    }

    fn allocate(&self, request: &AllocRequest<'_>) -> Result<Allocation> {
        self.with_room(|| self.memory.allocate(request))
    }

    unsafe fn free(&self, allocation: &Allocation) {
        self.memory.free(allocation);
        deferred::catch_up();
    }

    fn page_bytes(&self) -> Result<usize> {
        self.memory.page_bytes()
    }

    fn reserve(&self, len_bytes: usize) -> Result<usize> {
        self.memory.reserve(len_bytes)
    }

    unsafe fn map_pages(
        &self,
        address: usize,
        len_bytes: usize,
        mapping_bytes: usize,
        allocate_each: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let _run =
            self.with_room(|| self.memory.map_run(address..address + len_bytes, mapping_bytes))?;
        allocate_each()
    }

    unsafe fn unreserve(&self, address: usize, len_bytes: usize) {
        self.memory.unreserve(address, len_bytes);
    }

    unsafe fn native_handle(&self, of: Native) -> Option<usize> {
        // SAFETY: the caller passes a live stream or event.
        Some(unsafe {
            match of {
                Native::Context => self.memory.context.raw.handle,
                Native::Stream(stream) => borrow::<GpuStream>(stream.0).handle,
                Native::Event(event) => borrow::<GpuEvent>(event.0).raw.handle,
            }
        })
    }

    unsafe fn adopt_stream(
        &self,
        handle: usize,
        mode: StreamMode,
        owner: Box<dyn Send + Sync>,
    ) -> Result<RawStream> {
        Ok(self.add_stream(handle, mode, Some(owner)))
    }

    fn create_stream(&self, mode: StreamMode) -> Result<RawStream> {
        Ok(self.add_stream(self.memory.context.create_stream()?, mode, None))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) {
        // SAFETY: the caller passes a live stream for the last time.
        closing::close(unsafe { release_handle(stream.0) });
    }

    unsafe fn submit(&self, stream: RawStream, op: Op<'_>) -> Result<()> {
        // SAFETY: the caller passes a live stream.
        let stream = unsafe { borrow::<GpuStream>(stream.0) };
        match op {
            Op::Upload { src, dst } => stream.upload(src, dst),
            Op::Download { src, dst } => stream.download(src, dst),
            Op::Copy { src, dst, ranges } => stream.copy(src, dst, ranges),
            Op::CopyPieces(pieces) => stream.copy_pieces(pieces),
            Op::Memset { dst, value } => stream.memset(dst, value),
            Op::Call(task) => stream.call(task),
            Op::Cuda(command) => (command.0)(stream),
            // SAFETY: the caller passes a live event.
            Op::Wait(event) => stream.wait(unsafe { borrow(event.0) }),
        }
    }

    unsafe fn synchronize(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller passes a live stream.
        unsafe { borrow::<GpuStream>(stream.0) }.synchronize()
    }

    unsafe fn record_event(&self, stream: RawStream) -> Result<RawEvent> {
        // SAFETY: the caller passes a live stream.
        Ok(RawEvent(into_handle(Arc::new(unsafe { borrow::<GpuStream>(stream.0) }.record()?))))
    }

    unsafe fn poll_event(&self, event: RawEvent, block: bool) -> Result<bool> {
        // SAFETY: the caller passes a live event.
        unsafe { borrow::<GpuEvent>(event.0) }.poll(block)
    }

    unsafe fn destroy_event(&self, event: RawEvent) {
        // SAFETY: the caller passes a live event for the last time.
        drop(unsafe { release_handle::<GpuEvent>(event.0) });
    }
}

/// Work that only the CUDA back end understands, for a wrapper to pass on.
pub struct Command<'a>(pub(super) &'a mut dyn FnMut(&GpuStream) -> Result<()>);

impl fmt::Debug for Command<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Command")
    }
}

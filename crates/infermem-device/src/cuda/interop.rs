//! Borrowing an engine's context, streams and memory, and lending ours to its kernels.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtrMut};

use super::backend::CudaBackend;
use super::context::{Context, ContextOwner};
use super::driver::{Driver, call};
use super::raw_context::{EngineOwned, RawContext, refuse_host_function};
use crate::{
    Device, DeviceKind, Element, Error, Event, MemoryType, Result, Stream, StreamMode, TypedBuffer,
};

impl CudaBackend {
    /// On an engine's context, which it keeps alive.
    pub fn from_cudarc(context: &Arc<CudaContext>) -> Result<Self> {
        // SAFETY: the context lives as long as its owner.
        unsafe { Self::from_raw(context.cu_ctx().cast(), Arc::clone(context)) }
    }

    /// On an engine's `CUcontext`, which is never destroyed here. `owner` is dropped once nothing
    /// uses the context, which may be on another thread if a stream was dropped with work queued.
    ///
    /// # Safety
    ///
    /// `context` is null, which is an error, or stays a live context until `owner` is dropped.
    pub unsafe fn from_raw(
        context: *mut c_void,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        refuse_host_function()?;
        if context.is_null() {
            return Err(Error::Unsupported { operation: "borrowing a null context" });
        }
        let owner = ContextOwner::Engine(Box::new(owner));
        Self::on(Context::new(Driver::load()?.0, context.expose_provenance(), owner))
    }
}

impl Device {
    /// A new device on the primary context of a GPU. [`CudaBackend`] offers more.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        CudaBackend::new(ordinal).map(Self::new)
    }

    /// Its `CUcontext`, if it is a GPU. The handle lives as long as the device.
    pub fn cuda_context(&self) -> Option<*mut c_void> {
        self.if_cuda(self.native_handle())
    }

    /// A stream that queues its work on an engine's, in order with the engine's kernels.
    ///
    /// On the per-thread stream, work goes to that of the calling thread, behind whatever went
    /// through the returned stream before.
    pub fn adopt_cuda_stream(&self, stream: &Arc<CudaStream>, mode: StreamMode) -> Result<Stream> {
        self.check_context(stream.context())?;
        // SAFETY: the stream is of this context, and lives as long as its owner.
        unsafe { self.adopt_raw_cuda_stream(stream.cu_stream().cast(), mode, Arc::clone(stream)) }
    }

    /// As [`adopt_cuda_stream`](Self::adopt_cuda_stream), for a `CUstream`, which is never destroyed
    /// here. `owner` is dropped once the returned stream has been, and its work is done.
    ///
    /// # Safety
    ///
    /// `stream` is a default stream, or a stream of this device's context until `owner` is dropped.
    pub unsafe fn adopt_raw_cuda_stream(
        &self,
        stream: *mut c_void,
        mode: StreamMode,
        owner: impl Send + Sync + 'static,
    ) -> Result<Stream> {
        self.cuda_context().ok_or(Error::ForeignContext)?;
        // SAFETY: the caller passes a stream of this context, which `owner` keeps alive.
        unsafe { self.adopt_stream(stream.expose_provenance(), mode, owner) }
    }

    /// Takes over cudarc's memory, after waiting for the work on it. It is dropped with the last
    /// buffer, or at once on an error. To lend memory instead, use [`adopt`](Self::adopt).
    pub fn adopt_cuda_slice<T: Element>(
        &self,
        mut slice: CudaSlice<T>,
        label: &str,
    ) -> Result<TypedBuffer<T>> {
        refuse_host_function()?;
        let raw_context = RawContext {
            driver: Driver::load()?.0,
            handle: slice.context().cu_ctx().expose_provenance(),
        };
        let (len_bytes, mut address) = (slice.num_bytes(), 0);
        let ready = self.check_context(slice.context()).and_then(|()| {
            let captures = &self.driver_context()?.captures;
            captures.refuse(slice.stream().cu_stream().addr(), "adopting the stream's memory")?;
            raw_context.enter(|driver| {
                let stream = Arc::clone(slice.stream());
                address = slice.device_ptr_mut(&stream).0 as usize;
                // SAFETY: the stream is live.
                unsafe {
                    call!(driver, cuStreamSynchronize(stream.cu_stream().expose_provenance()))
                }
            })
        });
        let owner = EngineOwned(raw_context, Some(slice));
        ready?;
        if len_bytes == 0 {
            return self.alloc_typed(0, label);
        }
        // SAFETY: the slice is idle memory of this context, and nothing else can reach it now.
        unsafe { self.adopt(address, len_bytes, MemoryType::Cuda, label, owner) }?.typed()
    }

    fn check_context(&self, context: &CudaContext) -> Result<()> {
        if self.cuda_context() != Some(context.cu_ctx().cast()) {
            return Err(Error::ForeignContext);
        }
        Ok(())
    }

    fn if_cuda(&self, handle: Option<usize>) -> Option<*mut c_void> {
        handle.filter(|_| self.kind() == DeviceKind::Cuda).map(ptr::with_exposed_provenance_mut)
    }
}

impl Stream {
    /// Its `CUstream`, if it is a GPU's. The handle lives as long as the stream.
    ///
    /// Kernels launched on it are in order with its other work, but do not keep buffers alive.
    pub fn cuda_stream(&self) -> Option<*mut c_void> {
        self.device().if_cuda(self.native_handle())
    }
}

impl Event {
    /// Its `CUevent`, if it is a GPU's, to wait for or query. The handle lives as long as the event.
    pub fn cuda_event(&self) -> Option<*mut c_void> {
        self.device().if_cuda(self.native_handle())
    }
}

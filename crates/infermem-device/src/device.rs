//! The handle that owns a back end, and allocates its memory.

#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use crate::backend::{AllocKind, AllocRequest, Backend, Native};
use crate::buffer::Owner;
use crate::error::checked_size;
use crate::{
    ALIGNMENT_BYTES, AllocEvents, Allocation, Buffer, DeviceKind, Error, MemoryInfo, MemoryType,
    PitchedBuffer, Result,
};

struct Shared {
    backend: Box<dyn Backend>,
    events: AllocEvents,
}

/// A device: a source of buffers and streams.
///
/// Clones are cheap and equal. Two devices made separately are different even on the same
/// hardware, and a stream of one refuses the buffers of the other.
///
/// Every allocation is zeroed, is aligned to [`ALIGNMENT_BYTES`], and has a label for leak reports
/// and errors. An allocation of zero bytes takes no memory and gives no event.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

impl Device {
    /// A new device on any back end or wrapper.
    pub fn new(backend: impl Backend) -> Self {
        Self(Arc::new(Shared { backend: Box::new(backend), events: AllocEvents::new() }))
    }

    /// What kind of hardware it is.
    pub fn kind(&self) -> DeviceKind {
        self.backend().kind()
    }

    /// How much memory it has, and how much is free.
    pub fn memory_info(&self) -> Result<MemoryInfo> {
        self.backend().memory_info()
    }

    /// The driver's handle to its context, if it has a driver. [`kind`](Self::kind) tells which. The
    /// handle lives as long as the device.
    pub fn native_handle(&self) -> Option<usize> {
        // SAFETY: this names no stream or event.
        unsafe { self.backend().native_handle(Native::Context) }
    }

    /// Where handlers register to see this device's allocations and frees.
    pub fn alloc_events(&self) -> &AllocEvents {
        &self.0.events
    }

    /// Allocates the device's own memory.
    pub fn alloc(&self, len_bytes: usize, label: &str) -> Result<Buffer> {
        self.allocate(AllocKind::Ordinary, len_bytes, label)
    }

    /// Allocates host memory that the device copies to and from directly.
    pub fn alloc_pinned(&self, len_bytes: usize, label: &str) -> Result<Buffer> {
        self.allocate(AllocKind::Pinned, len_bytes, label)
    }

    /// Allocates memory that migrates between the device and the host.
    pub fn alloc_managed(&self, len_bytes: usize, label: &str) -> Result<Buffer> {
        self.allocate(AllocKind::Managed, len_bytes, label)
    }

    /// Allocates `height` rows of the device's own memory, padded so that each is aligned.
    pub fn alloc_pitched(
        &self,
        width_bytes: usize,
        height: usize,
        label: &str,
    ) -> Result<PitchedBuffer> {
        let kind = AllocKind::Pitched { width_bytes, height };
        let buffer = self.allocate(kind, checked_size(height, width_bytes)?, label)?;
        Ok(PitchedBuffer { buffer, width_bytes, height })
    }

    /// Wraps memory that something else allocated. It gives no events and is never freed here:
    /// `owner` is dropped once no buffer or queued work uses the region, or at once on an error.
    ///
    /// # Safety
    ///
    /// - The region is initialised, readable and writable memory of this device and of that type,
    ///   and stays so until `owner` is dropped.
    /// - While an operation or a view uses the returned buffer, no other pointer is used to reach
    ///   the same bytes, unless both only read. That includes a second adoption of them, and a buffer
    ///   from `alloc`. On the host, the owner can ensure this with
    ///   [`with_claims`](crate::with_claims).
    pub unsafe fn adopt(
        &self,
        address: usize,
        len_bytes: usize,
        memory_type: MemoryType,
        label: &str,
        owner: impl Send + Sync + 'static,
    ) -> Result<Buffer> {
        let wraps = address.checked_add(len_bytes).is_none() || len_bytes > isize::MAX as usize;
        if address == 0 || wraps {
            return Err(Error::BadRegion { address, len_bytes });
        }
        let allocation = Allocation::new(address, len_bytes, memory_type, label);
        Ok(Buffer::new(self, allocation, len_bytes, Owner::Other { _keep_alive: Box::new(owner) }))
    }

    pub(crate) fn allocate(
        &self,
        kind: AllocKind,
        size_bytes: usize,
        label: &str,
    ) -> Result<Buffer> {
        if size_bytes == 0 {
            let nothing = Allocation::new(ALIGNMENT_BYTES, 0, self.kind().memory_type(kind), label);
            return Ok(Buffer::new(self, nothing, 0, Owner::Other { _keep_alive: Box::new(()) }));
        }
        let allocation = self.backend().allocate(&AllocRequest { kind, size_bytes, label })?;
        tracing::debug!(label, size_bytes, ?kind, "allocated memory");
        let len_bytes = match (kind, allocation.pitch_bytes) {
            (AllocKind::Pitched { height, .. }, Some(pitch_bytes)) => pitch_bytes * height,
            _ => size_bytes,
        };
        let buffer = Buffer::new(self, allocation, len_bytes, Owner::Backend);
        self.0.events.emit_alloc(buffer.allocation());
        Ok(buffer)
    }

    pub(crate) fn check_buffer(&self, buffer: &Buffer) -> Result<()> {
        if buffer.device() != self {
            return Err(Error::ForeignBuffer { label: buffer.allocation().label.clone() });
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.0.backend
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.0.backend).finish()
    }
}

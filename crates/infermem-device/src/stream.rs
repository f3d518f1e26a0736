//! Ordered work on a device.

#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, mpsc};

use infermem_dtype::Element;

use crate::backend::{self, MergedRanges, Native, Op, RawStream, deferred};
use crate::{
    BoxError, Buffer, CopyPiece, CopyRange, Device, Error, Event, HostTask, Result, StreamMode,
    lock,
};

impl Device {
    /// Creates a stream.
    pub fn stream(&self, mode: StreamMode) -> Result<Stream> {
        Ok(Stream::owning(self, self.backend().create_stream(mode)?, mode))
    }

    /// A stream that queues its work on one of the driver's, which is never destroyed here. `owner`
    /// is dropped once the returned stream has been, and its work is done.
    ///
    /// # Safety
    ///
    /// `handle` is a stream of this device's context until `owner` is dropped.
    pub unsafe fn adopt_stream(
        &self,
        handle: usize,
        mode: StreamMode,
        owner: impl Send + Sync + 'static,
    ) -> Result<Stream> {
        // SAFETY: the caller passes a stream of this context, which `owner` keeps alive.
        let raw = unsafe { self.backend().adopt_stream(handle, mode, Box::new(owner)) }?;
        Ok(Stream::owning(self, raw, mode))
    }
}

struct OnceTask<F>(Mutex<Option<F>>);

impl<F: FnOnce() -> Result<(), BoxError> + Send + 'static> HostTask for OnceTask<F> {
    fn run(&self) -> Result<(), BoxError> {
        let function = lock(&self.0).take();
        function.map_or(Ok(()), |function| function())
    }
}

#[derive(Debug)]
struct OwnedStream {
    device: Device,
    raw: RawStream,
    mode: StreamMode,
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        // SAFETY: this back end created the stream, and this is its only owner.
        unsafe { self.device.backend().destroy_stream(self.raw) };
    }
}

/// A sequence of work on one device. Clones are the same stream.
///
/// Bad arguments are refused by the call, which then does nothing. If queued work fails, later
/// work still runs, and the first failure is returned by the next [`synchronize`](Self::synchronize)
/// or [`download`](Self::download). Dropping a stream does not wait for its work or cancel it.
///
/// ```
/// use infermem_device::{Device, StreamMode};
///
/// let device = Device::host();
/// let (side, main) = (device.stream(StreamMode::Queued)?, device.stream(StreamMode::Inline)?);
/// let weights = device.alloc_typed::<f32>(2, "weights")?;
/// side.upload(&[1.0f32, 2.0], &weights)?;
/// main.wait(&side.record()?)?;
/// assert_eq!(weights.to_vec(&main)?, [1.0, 2.0]);
/// # Ok::<_, infermem_device::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Stream(Arc<OwnedStream>);

impl Stream {
    /// `raw` is a new stream of the device's back end.
    fn owning(device: &Device, raw: RawStream, mode: StreamMode) -> Self {
        Self(Arc::new(OwnedStream { device: device.clone(), raw, mode }))
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// When its work runs.
    pub fn mode(&self) -> StreamMode {
        self.0.mode
    }

    /// The driver's handle to it, if there is a driver. The handle lives as long as the stream.
    pub fn native_handle(&self) -> Option<usize> {
        // SAFETY: the stream is live and is this back end's.
        unsafe { self.device().backend().native_handle(Native::Stream(self.0.raw)) }
    }

    /// Whether work put on it by this thread is now recorded as a graph, and not run. Only a GPU's
    /// stream can be, through `begin_capture`. This calls no driver.
    #[inline]
    pub fn is_capturing(&self) -> bool {
        // SAFETY: the stream is live and is this back end's.
        unsafe { backend::is_capturing(self.device().backend(), self.0.raw) }
    }

    /// Copies `src` to the start of `dst`, which may be longer. `src` can be reused at once.
    pub fn upload<T: Element>(&self, src: &[T], dst: &Buffer) -> Result<()> {
        let src = bytemuck::cast_slice(src);
        self.check_buffer(dst)?;
        dst.check_span(0, src.len())?;
        self.submit(Op::Upload { src, dst })
    }

    /// Waits for the stream, then fills `dst` from the start of `src`, which may be longer.
    pub fn download<T: Element>(&self, src: &Buffer, dst: &mut [T]) -> Result<()> {
        let dst = bytemuck::cast_slice_mut(dst);
        self.check_buffer(src)?;
        src.check_span(0, dst.len())?;
        self.submit(Op::Download { src, dst })
    }

    /// Copies `src` to the start of `dst`, which may be longer. The bytes must not overlap.
    pub fn copy(&self, src: &Buffer, dst: &Buffer) -> Result<()> {
        self.copy_ranges(src, dst, &[CopyRange::new(0, 0, src.len_bytes())])
    }

    /// Copies many ranges as one operation, as if one after another. Adjacent ranges are merged.
    ///
    /// `src` and `dst` may be the same buffer, but no range may overlap its own source. If one
    /// range is bad, none is copied.
    pub fn copy_ranges(&self, src: &Buffer, dst: &Buffer, ranges: &[CopyRange]) -> Result<()> {
        self.check_buffer(src)?;
        self.check_buffer(dst)?;
        self.submit(Op::Copy { src, dst, ranges: MergedRanges::checked(src, dst, ranges)? })
    }

    /// Copies pieces between any number of buffers as one operation, as if one after another.
    ///
    /// No piece may overlap its own source. If one is bad, none is copied. The host claims only
    /// the buffers of a few pieces at a time, so other work on them can run in between.
    ///
    /// ```
    /// use infermem_device::{CopyPiece, CopyRange, Device, StreamMode};
    ///
    /// let device = Device::host();
    /// let stream = device.stream(StreamMode::Queued)?;
    /// let (k, v) = (device.alloc(8, "K")?, device.alloc(8, "V")?);
    /// let block = device.alloc_pinned(4, "block")?;
    /// stream.memset(&v, 1)?;
    /// stream.copy_pieces(&[
    ///     CopyPiece::new(&k, &block, CopyRange::new(6, 0, 2)),
    ///     CopyPiece::new(&v, &block, CopyRange::new(6, 2, 2)),
    /// ])?;
    /// assert_eq!(block.typed::<u8>()?.to_vec(&stream)?, [0, 0, 1, 1]);
    /// # Ok::<_, infermem_device::Error>(())
    /// ```
    pub fn copy_pieces(&self, pieces: &[CopyPiece<'_>]) -> Result<()> {
        for (index, piece) in pieces.iter().enumerate() {
            self.check_buffer(piece.src)?;
            self.check_buffer(piece.dst)?;
            piece.check(index)?;
        }
        self.submit(Op::CopyPieces(pieces))
    }

    /// Sets every byte of `dst` to `value`.
    pub fn memset(&self, dst: &Buffer, value: u8) -> Result<()> {
        self.check_buffer(dst)?;
        self.submit(Op::Memset { dst, value })
    }

    /// Runs `function` on the host in its turn. Its error or panic is a failure of the stream.
    ///
    /// It reaches buffers through [`Buffer::map`] or [`with_views`](crate::with_views).
    pub fn enqueue(
        &self,
        function: impl FnOnce() -> Result<(), BoxError> + Send + 'static,
    ) -> Result<()> {
        self.enqueue_task(Arc::new(OnceTask(Mutex::new(Some(function)))))
    }

    /// Like [`enqueue`](Self::enqueue), but allocates nothing.
    pub fn enqueue_task(&self, task: Arc<dyn HostTask>) -> Result<()> {
        self.submit(Op::Call(task))
    }

    /// Stops a queued stream at this point until the guard is dropped, so that a test can see
    /// work in flight without sleeping. Drop the guard before waiting for the stream.
    pub fn hold(&self) -> Result<Hold> {
        if self.mode() == StreamMode::Inline {
            return Err(Error::Unsupported { operation: "holding an inline stream" });
        }
        // Pause first: a free that began behind the held stream would wait for the hold.
        let (pause, (sender, receiver)) = (deferred::pause(), mpsc::channel());
        self.enqueue(move || {
            // Nothing is ever sent: this returns when the sender is dropped.
            let _ = receiver.recv();
            Ok(())
        })?;
        Ok(Hold { _sender: sender, _pause: pause })
    }

    /// An event that completes with the work submitted so far.
    pub fn record(&self) -> Result<Event> {
        let device = self.device().clone();
        // SAFETY: the stream is live and is this back end's.
        let raw = unsafe { device.backend().record_event(self.0.raw) }?;
        Ok(Event::owning(device, raw))
    }

    /// Holds up later work until `event` completes. A failure before the event becomes a failure
    /// of this stream too.
    pub fn wait(&self, event: &Event) -> Result<()> {
        if event.device() != self.device() {
            return Err(Error::ForeignEvent);
        }
        self.submit(Op::Wait(event.raw()))
    }

    /// Waits for the work submitted so far, and returns its first failure not yet returned.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live and is this back end's.
        unsafe { self.device().backend().synchronize(self.0.raw) }
    }

    /// Fails unless `buffer` belongs to this stream's device.
    pub fn check_buffer(&self, buffer: &Buffer) -> Result<()> {
        self.device().check_buffer(buffer)
    }

    pub(crate) fn submit(&self, op: Op<'_>) -> Result<()> {
        // SAFETY: the stream is live and is this back end's. Every caller has checked the device
        // and the bounds of what `op` names, and borrows it for the call.
        unsafe { self.device().backend().submit(self.0.raw, op) }
    }
}

impl PartialEq for Stream {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Stream {}

/// Keeps a stream [held](Stream::hold) until it is dropped.
#[derive(Debug)]
#[must_use = "the stream goes on as soon as this is dropped"]
pub struct Hold {
    _sender: mpsc::Sender<()>,
    // Dropped after the sender: the deferred releases that then run may wait for the stream.
    _pause: deferred::Pause,
}

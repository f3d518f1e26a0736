//! The raw operations that a back end implements. Users of a [`Device`](crate::Device) need none
//! of this.
//!
//! A back end implements [`Backend`]. If its device copies to and from memory that the host can
//! view, it also gives each stream a [`Timeline`], and announces those copies with
//! [`start_transfer`]. If its driver cannot free at every moment, it frees through [`deferred`].
//! The feature `conformance` has the checks that it must pass.

#![allow(unsafe_code)]

pub mod deferred;
pub mod host_memory;

use std::fmt::{self, Debug};
use std::sync::Arc;

use smallvec::SmallVec;

pub use crate::copy::MergedRanges;
use crate::error::{catch_panic, checked_size};
pub use crate::memory::AllocKind;
pub use crate::transfer::Timeline;
use crate::{
    ALIGNMENT_BYTES, Access, Allocation, BoxError, Buffer, CopyPiece, DeviceKind, Error,
    MemoryInfo, MemoryType, Result, claim,
};

/// Whether this thread is inside [`with_views`](crate::with_views). A back end then answers
/// [`Error::WouldDeadlock`] rather than wait for queued work, which may need the viewed memory.
pub fn is_in_view() -> bool {
    claim::is_inside_claim()
}

/// A back end's handle to a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawStream(pub usize);

/// A back end's handle to an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawEvent(pub usize);

/// Something that the hardware's own driver has a handle for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Native {
    /// The device's context.
    Context,
    /// A stream.
    Stream(RawStream),
    /// An event.
    Event(RawEvent),
}

/// An allocation to make.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AllocRequest<'a> {
    /// Which allocator serves it.
    pub kind: AllocKind,
    /// Its size, never zero: width × height if it is pitched.
    pub size_bytes: usize,
    /// What it is for.
    pub label: &'a str,
}

impl AllocRequest<'_> {
    /// Its size, once each row of a pitched request is padded to [`ALIGNMENT_BYTES`].
    pub fn padded_bytes(&self) -> Result<usize> {
        let AllocKind::Pitched { width_bytes, height } = self.kind else {
            return Ok(self.size_bytes);
        };
        checked_size(height, checked_size(width_bytes.div_ceil(ALIGNMENT_BYTES), ALIGNMENT_BYTES)?)
    }
}

/// Work for a stream. A back end answers a variant that it does not know with
/// [`Error::Unsupported`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Op<'a> {
    /// Copies `src` to the start of `dst`. `src` is only borrowed for the call.
    Upload {
        /// The bytes, no more than `dst` holds.
        src: &'a [u8],
        /// Where they go.
        dst: &'a Buffer,
    },
    /// Synchronises the stream, then fills `dst` from the start of `src` before the call returns.
    Download {
        /// Where the bytes are.
        src: &'a Buffer,
        /// Where they go, no longer than `src`.
        dst: &'a mut [u8],
    },
    /// Copies ranges as if one after another: a later one may read what an earlier one wrote.
    Copy {
        /// The buffer that source offsets refer to.
        src: &'a Buffer,
        /// The buffer that destination offsets refer to.
        dst: &'a Buffer,
        /// The ranges: in bounds, not empty, and none overlapping its own source.
        ranges: MergedRanges<'a>,
    },
    /// Copies pieces as if one after another. They are in bounds, and none overlaps its own source.
    /// Some may be empty.
    CopyPieces(&'a [CopyPiece<'a>]),
    /// Sets every byte of `dst`.
    Memset {
        /// The buffer.
        dst: &'a Buffer,
        /// The byte.
        value: u8,
    },
    /// Runs a function on the host. An error from [`run_host_task`] is a failure of the stream.
    Call(Arc<dyn HostTask>),
    /// Holds up later work until the event completes.
    Wait(RawEvent),
    /// Launches a kernel or a graph, or begins a capture.
    #[cfg(feature = "cuda")]
    Cuda(crate::cuda::Command<'a>),
}

/// The raw operations of a device.
///
/// [`Device`](crate::Device) checks bounds and ownership before it calls these, and emits the
/// allocation events. Further abilities arrive as defaulted methods and as variants of [`Op`].
///
/// # Safety
///
/// An implementation promises that:
///
/// - `allocate` returns zeroed memory, aligned to [`ALIGNMENT_BYTES`],
///   which nothing else uses until it is freed. It covers `size_bytes`, or pitch × height.
/// - An [`Op`] touches only the bytes that it names. The back end keeps a clone of each of its
///   buffers until it is done, and drops them before the stream or a later event reports that.
/// - Operations that race on different streams may leave either's bytes, but nothing worse.
/// - Memory for which [`is_mappable`](Self::is_mappable) is true is valid on the host, and
///   operations touch it only through [`with_views`](crate::with_views), or after
///   [`start_transfer`] on a [`Timeline`] that never reports them done early, or by handing them to a
///   back end that makes the same promise.
/// - `reserve` returns addresses that nothing else uses until they are given back, and a page
///   is allocated at the address that it asks for.
pub unsafe trait Backend: Debug + Send + Sync + 'static {
    /// What kind of hardware this is.
    fn kind(&self) -> DeviceKind;

    /// The CUDA back end that this is, or that it passes its work to.
    #[cfg(feature = "cuda")]
    fn as_cuda(&self) -> Option<&crate::cuda::CudaBackend> {
        None
    }

    /// How much memory there is.
    fn memory_info(&self) -> Result<MemoryInfo>;

    /// Whether the host may borrow memory of this type as a slice.
    fn is_mappable(&self, _memory_type: MemoryType) -> bool {
        false
    }

    /// Allocates zeroed memory.
    fn allocate(&self, request: &AllocRequest<'_>) -> Result<Allocation>;

    /// Frees memory.
    ///
    /// # Safety
    ///
    /// `allocation` is as this back end's `allocate` returned it, and is never used again.
    unsafe fn free(&self, allocation: &Allocation);

    /// The size of a page of virtual memory, if the device has any.
    fn page_bytes(&self) -> Result<usize> {
        Err(Error::Unsupported { operation: "virtual memory" })
    }

    /// Reserves addresses for a whole number of pages, never zero, and returns the first.
    fn reserve(&self, _len_bytes: usize) -> Result<usize> {
        Err(Error::Unsupported { operation: "virtual memory" })
    }

    /// Calls `allocate_each`, which allocates every page of a run in turn, or stops at an error.
    ///
    /// A back end whose driver is slow to map one page can map the whole run first, in parts of
    /// `mapping_bytes`. It may keep such a part until none of the part's pages is allocated.
    ///
    /// # Safety
    ///
    /// The run is of whole pages that are reserved and not allocated. `mapping_bytes` is a whole
    /// number of pages, and not zero.
    unsafe fn map_pages(
        &self,
        _address: usize,
        _len_bytes: usize,
        _mapping_bytes: usize,
        allocate_each: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        allocate_each()
    }

    /// Gives reserved addresses back.
    ///
    /// # Safety
    ///
    /// The range is one that this back end's `reserve` gave. Its pages have been freed, and it is
    /// never used again.
    unsafe fn unreserve(&self, _address: usize, _len_bytes: usize) {}

    /// The driver's own handle, if there is a driver.
    ///
    /// # Safety
    ///
    /// A stream or event in `of` is live and belongs to this back end.
    unsafe fn native_handle(&self, _of: Native) -> Option<usize> {
        None
    }

    /// Makes a stream of the driver's own handle, which is never destroyed here.
    ///
    /// # Safety
    ///
    /// `handle` is a stream of this device's context until `owner` is dropped.
    unsafe fn adopt_stream(
        &self,
        _handle: usize,
        _mode: StreamMode,
        _owner: Box<dyn Send + Sync>,
    ) -> Result<RawStream> {
        Err(Error::Unsupported { operation: "adopting a stream on this device" })
    }

    /// Creates a stream.
    fn create_stream(&self, mode: StreamMode) -> Result<RawStream>;

    /// Releases a stream without waiting. Work that is queued on it still runs.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of this back end, and is never used again.
    unsafe fn destroy_stream(&self, stream: RawStream);

    /// Puts work on a stream.
    ///
    /// # Safety
    ///
    /// `stream` and every buffer and event in `op` are live and belong to this back end, and the
    /// lengths are as [`Op`] describes them.
    unsafe fn submit(&self, stream: RawStream, op: Op<'_>) -> Result<()>;

    /// Waits for the work submitted so far, and returns its first failure not yet returned.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of this back end.
    unsafe fn synchronize(&self, stream: RawStream) -> Result<()>;

    /// Creates an event that completes with the work submitted so far.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of this back end.
    unsafe fn record_event(&self, stream: RawStream) -> Result<RawEvent>;

    /// Whether an event has completed. With `block`, waits until it has.
    ///
    /// # Safety
    ///
    /// `event` is a live event of this back end.
    unsafe fn poll_event(&self, event: RawEvent, block: bool) -> Result<bool>;

    /// Releases an event. Streams that wait for it go on waiting.
    ///
    /// # Safety
    ///
    /// `event` is a live event of this back end, and is never used again.
    unsafe fn destroy_event(&self, event: RawEvent);
}

/// When a stream's work runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StreamMode {
    /// Each operation is done, and has reported its error, when its call returns. The host runs it
    /// on the calling thread.
    Inline,
    /// Operations are queued and run in order. The host gives the stream a thread of its own.
    Queued,
}

/// A host function that can be [enqueued](crate::Stream::enqueue_task) many times without allocating.
pub trait HostTask: Send + Sync + 'static {
    /// Does the work.
    fn run(&self) -> Result<(), BoxError>;
}

impl fmt::Debug for dyn HostTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("HostTask")
    }
}

/// Runs and drops the function of an [`Op::Call`]. Its error becomes [`Error::HostFunction`], and
/// its panic [`Error::Panicked`].
pub fn run_host_task(task: Arc<dyn HostTask>) -> Result<()> {
    catch_panic(move || task.run().map_err(|error| Error::HostFunction(error.into())))
}

/// Announces an operation that will touch `buffers` without [`with_views`](crate::with_views), such
/// as an asynchronous copy or a kernel. Call it before the device is given the operation.
///
/// From then until `timeline` says that the operation is done, conflicting views of the buffers'
/// allocations wait. Buffers may repeat, and those that are not mappable are ignored. Up to 64
/// mappable ones cost no heap allocation in steady state.
///
/// `lock_queue` locks the stream's queue, and gives the guard and the number that the operation
/// will have. The guard is returned, so that the operation is queued under it. If a conflicting view
/// exists now, the guard is dropped until that view has ended and `lock_queue` is called again.
/// Inside a view, such a conflict is [`Error::WouldDeadlock`].
///
/// After an error nothing has been announced. After success the number must become done, even if
/// the device refuses the operation.
pub fn start_transfer<'a, G>(
    buffers: impl IntoIterator<Item = (&'a Buffer, Access)>,
    timeline: &Arc<impl Timeline>,
    lock_queue: impl FnMut() -> Result<(G, u64)>,
) -> Result<G> {
    let mut allocations = SmallVec::<[_; 64]>::new();
    for (buffer, access) in buffers.into_iter().filter(|(buffer, _)| buffer.is_mappable()) {
        allocations.push((buffer.claims(), access == Access::Write));
    }
    claim::record_transfer(&allocations, timeline, lock_queue)
}

/// Answers [`Stream::is_capturing`](crate::Stream::is_capturing). Only CUDA has capture.
///
/// # Safety
///
/// `stream` is a live stream of `backend`.
#[inline]
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub(crate) unsafe fn is_capturing(backend: &dyn Backend, stream: RawStream) -> bool {
    #[cfg(feature = "cuda")]
    if let Some(cuda) = backend.as_cuda() {
        // SAFETY: the caller passes a live stream of this back end.
        return cuda.is_capturing(|| unsafe { backend.native_handle(Native::Stream(stream)) });
    }
    false
}

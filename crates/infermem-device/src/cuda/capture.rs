//! Recording a stream's work as a graph.
//!
//! The driver's relaxed mode is used, so allocating and the work of other streams go on as usual.
//! What would still break a capture is refused or put off: events and waits on the captured
//! stream, the legacy stream, and freeing, which may wait for the whole GPU.

use std::fmt;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use super::context::{Lent, refuse_host_function};
use super::deferred::Pause;
use super::driver::{Driver, Handle, LEGACY_STREAMS, PER_THREAD, call};
use super::graph::{Graph, Parts};
use super::graph_memory::leftovers;
use super::held::Held;
use super::kernel::Kernel;
use super::lane::{Lane, Order};
use super::submit::Touched;
use crate::{Access, Buffer, Error, Result, Stream, lock};

const MODE_RELAXED: u32 = 2;
const STATUS_NONE: u32 = 0;
const AUTO_FREE_ON_LAUNCH: u64 = 1;

/// A stream of the driver, as this thread names it.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Key(Handle, Option<ThreadId>);

impl Key {
    fn new(stream: Handle) -> Self {
        Self(stream, (stream == PER_THREAD).then(|| thread::current().id()))
    }
}

struct Recording {
    key: Key,
    /// An engine's stream may be one that the legacy stream waits for.
    blocks_legacy: bool,
    parts: Parts,
}

/// The captures under way in a context. Several [`Stream`]s may adopt one stream of the driver.
#[derive(Default)]
pub(super) struct Captures {
    /// Spares all other work the lock.
    is_any: AtomicBool,
    list: Mutex<Vec<Recording>>,
}

impl Captures {
    #[inline]
    pub(super) fn is_any(&self) -> bool {
        self.is_any.load(SeqCst)
    }

    /// Runs `work` on the graph that `stream` is being captured into, if there is one.
    #[inline]
    pub(super) fn with<R>(&self, stream: Handle, work: impl FnOnce(&mut Parts) -> R) -> Option<R> {
        let key = self.is_any().then(|| Key::new(stream))?;
        lock(&self.list).iter_mut().find(|one| one.key == key).map(|one| work(&mut one.parts))
    }

    /// Fails if work on `stream` now would be captured, or would break a capture.
    #[inline]
    pub(super) fn refuse(&self, stream: Handle, operation: &'static str) -> Result<()> {
        let forbids = |one: &Recording| {
            one.key == Key::new(stream) || (one.blocks_legacy && LEGACY_STREAMS.contains(&stream))
        };
        if self.is_any() && lock(&self.list).iter().any(forbids) {
            return Err(Error::Capturing { operation });
        }
        Ok(())
    }

    fn add(&self, recording: Recording) {
        let mut list = lock(&self.list);
        list.push(recording);
        self.is_any.store(true, SeqCst);
    }

    fn take(&self, stream: Handle) -> Option<Parts> {
        let (key, mut list) = (Key::new(stream), lock(&self.list));
        let recording = list.extract_if(.., |one| one.key == key).next();
        self.is_any.store(!list.is_empty(), SeqCst);
        recording.map(|recording| recording.parts)
    }
}

impl Parts {
    fn keep_buffer(&mut self, buffer: &Buffer, writes: bool) {
        self.viewable.add(buffer, writes);
        self.held.push(buffer.clone().into());
    }
}

impl Lane {
    #[inline]
    pub(super) fn refuse_capture(&self, operation: &'static str) -> Result<()> {
        self.context.captures.refuse(self.handle, operation)
    }

    /// Runs `queue`, which is one operation that a graph can hold. It gets the stream's order
    /// unless it is being captured.
    pub(super) fn run_or_capture(
        &self,
        touched: &Touched<'_>,
        kernel: Option<&Kernel>,
        queue: impl FnOnce(&Driver, Option<&mut Order>) -> Result<()>,
    ) -> Result<()> {
        if self.context.captures.is_any() {
            refuse_host_function()?;
            // The capture cannot end while this is held.
            let _order = lock(&self.order);
            let kept = self.context.captures.with(self.handle, |parts| {
                touched.iter().for_each(|(buffer, writes)| parts.keep_buffer(buffer, *writes));
                parts.held.extend(kernel.map(Kernel::held));
            });
            if kept.is_some() {
                return self.context.api.enter(|driver| queue(driver, None));
            }
        }
        self.run(touched, kernel, 1, false, |driver, order| queue(driver, Some(order)))
    }

    /// `lanes` are all those of the context, in an order that never changes.
    fn begin_capture(&self, lanes: &[Arc<Lane>]) -> Result<()> {
        refuse_host_function()?;
        if LEGACY_STREAMS.contains(&self.handle) {
            return Err(Error::Unsupported { operation: "capturing the legacy default stream" });
        }
        let blocks_legacy = self.is_adopted();
        let is_affected = |lane: &&Arc<Lane>| {
            lane.handle == self.handle || (blocks_legacy && LEGACY_STREAMS.contains(&lane.handle))
        };
        let affected = lanes.iter().filter(is_affected);
        let mut orders = Vec::from_iter(affected.map(|lane| (lane, lock(&lane.order))));
        self.refuse_capture("beginning another capture")?;
        // Their earlier work can then be waited for without recording an event.
        orders.iter_mut().try_for_each(|(lane, order)| lane.mark(order))?;
        // SAFETY: the stream is live.
        self.context.api.enter(|driver| unsafe {
            call!(driver, cuStreamBeginCapture_v2?(self.handle, MODE_RELAXED))
        })?;
        let (key, parts) = (Key::new(self.handle), Parts::new(&self.context));
        self.context.captures.add(Recording { key, blocks_legacy, parts });
        Ok(())
    }

    /// Leaves the stream out of capture whatever happens. With no capture, this gives `None`.
    fn end_capture(&self) -> Option<Result<Parts>> {
        let (api, mut graph, order) = (&self.context.api, 0, lock(&self.order));
        self.context.captures.with(self.handle, |_| ())?;
        // SAFETY: the stream is live, and the pointers are to locals.
        let mut end = |driver: &Driver| unsafe {
            call!(driver, cuStreamEndCapture?(self.handle, &mut graph))
        };
        let ended = api.enter(&mut end).inspect_err(|_| {
            _ = api.enter(|driver| {
                let mut status = STATUS_NONE;
                // SAFETY: as above.
                unsafe { call!(driver, cuStreamIsCapturing?(self.handle, &mut status)) }?;
                if status == STATUS_NONE { Ok(()) } else { end(driver) }
            });
        });
        let mut parts = self.context.captures.take(self.handle)?;
        drop(order);
        parts.graph = graph;
        Some(ended.map(|()| parts))
    }
}

impl Stream {
    /// Starts recording the stream's work as a graph. None of it runs until that is launched.
    ///
    /// An engine's kernels and stream-ordered allocations are recorded, and so are our copies,
    /// memsets and kernel launches, whose buffers the graph keeps alive. The stream's other calls
    /// fail with [`Error::Capturing`], which does the capture no harm. Allocating works, and all
    /// freeing is put off until the end. The legacy default stream cannot be captured.
    ///
    /// ```no_run
    /// # let device = infermem_device::Device::cuda(0)?;
    /// # let stream = device.stream(infermem_device::StreamMode::Queued)?;
    /// let scratch = device.alloc(64, "scratch")?;
    /// // SAFETY: only our own work is captured.
    /// let capture = unsafe { stream.begin_capture() }?;
    /// stream.memset(&scratch, 0)?;
    /// capture.end()?.launch(&stream)?;
    /// # Ok::<_, infermem_device::Error>(())
    /// ```
    ///
    /// # Safety
    ///
    /// - Whatever is put on the stream by other means than this device's `Stream`s is safe to run
    ///   at every launch of the graph. The memory and modules that it uses are
    ///   [kept](Capture::keep), or outlive those launches.
    /// - Pinned buffers that such work touches are passed to [`Capture::keep_buffer`], or are not
    ///   viewed while a launch is queued.
    /// - Nothing else frees the graph's [leftovers](Graph::leftover_addresses), unless they are
    ///   [disowned](Graph::disown_leftovers).
    /// - The owner of [adopted](crate::Device::adopt) memory, which is dropped with its last buffer
    ///   even now, does not free it in this stream's order.
    /// - Nothing but the guard ends the capture.
    pub unsafe fn begin_capture(&self) -> Result<Capture> {
        let (lanes, pause) = (self.device().cuda_backend()?.live_lanes(), Pause::new());
        let lane = self.on_lane(|lane| {
            let shared = lane.progress.lane.upgrade().ok_or(Error::ForeignContext)?;
            lane.begin_capture(&lanes).map(|()| shared)
        })?;
        Ok(Capture { lane, stream: self.clone(), _pause: pause, _on_one_thread: PhantomData })
    }
}

/// A capture that is [under way](Stream::begin_capture). Dropping it ends and discards the capture.
#[must_use = "the capture is discarded as soon as this is dropped"]
pub struct Capture {
    lane: Arc<Lane>,
    stream: Stream,
    _pause: Pause,
    /// On another thread, the per-thread stream is another stream.
    _on_one_thread: PhantomData<*const ()>,
}

impl Capture {
    /// Hands the graph something to keep alive until it and its launches are gone.
    ///
    /// If that owns a clone of the [`Stream`], wait for the stream before letting go of both: a
    /// graph in flight belongs to its stream, and the two would keep each other.
    pub fn keep(&self, owner: impl Send + Sync + 'static) {
        let held = Held::other(Lent(self.lane.context.api, Some(owner)));
        self.lane.context.captures.with(self.lane.handle, |parts| parts.held.push(held));
    }

    /// Keeps alive a buffer that an engine's captured work uses. If it is pinned, its views wait
    /// for the graph's launches.
    pub fn keep_buffer(&self, buffer: &Buffer, access: Access) -> Result<()> {
        self.stream.check_buffer(buffer)?;
        let keep = |parts: &mut Parts| parts.keep_buffer(buffer, access == Access::Write);
        self.lane.context.captures.with(self.lane.handle, keep);
        Ok(())
    }

    /// Ends the capture, and gives its graph. After an error too, the stream works as before.
    pub fn end(self) -> Result<Graph> {
        let ended = self.lane.end_capture();
        let mut parts =
            ended.unwrap_or(Err(Error::Unsupported { operation: "ending no capture" }))?;
        // SAFETY: the graph is live.
        parts.leftovers =
            self.lane.context.api.enter(|driver| unsafe { leftovers(driver, parts.graph) })?;
        let flags = if parts.leftovers.is_empty() { 0 } else { AUTO_FREE_ON_LAUNCH };
        parts.instantiate(self.stream.device().clone(), flags)
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        drop(self.lane.end_capture());
    }
}

impl fmt::Debug for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Capture").field("stream", &self.stream).finish_non_exhaustive()
    }
}

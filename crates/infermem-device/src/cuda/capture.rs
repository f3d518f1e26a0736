//! Recording a stream's work as a graph.
//!
//! The driver's relaxed mode is used, so allocating and the work of other streams go on as usual.
//! What would still break a capture is refused or deferred: events and waits on the captured
//! stream, work on the legacy stream, and freeing, which may wait for the whole GPU.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureStatus};

use super::driver::{Driver, LEGACY_STREAMS, call, log_failure};
use super::graph::{Graph, GraphResources};
use super::graph_nodes::leftovers;
use super::keep_alive::KeepAlive;
use super::raw_context::{EngineOwned, refuse_host_function};
use super::recording::Recording;
use super::stream::GpuStream;
use crate::backend::deferred::{self, Pause};
use crate::{Access, Buffer, Error, Result, Stream, lock};

const STATUS_NONE: u32 = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as u32;
const AUTO_FREE_ON_LAUNCH: u64 =
    CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH.0 as u64;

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
    /// - Nothing else frees the graph's [leftovers](Graph::leftover_addresses), unless it is the
    ///   owner given to [`Capture::end_and_launch`].
    /// - The owner of [adopted](crate::Device::adopt) memory, which is dropped with its last buffer
    ///   even now, does not free it in this stream's order.
    /// - Nothing but the guard ends the capture.
    pub unsafe fn begin_capture(&self) -> Result<Capture> {
        let (all, pause) = (self.device().cuda_backend()?.live_streams(), deferred::pause());
        let gpu_stream = self.with_gpu_stream(|gpu_stream| {
            let shared = gpu_stream.progress.stream.upgrade().ok_or(Error::ForeignContext)?;
            gpu_stream.begin_capture(&all).map(|()| shared)
        })?;
        let stream = self.clone();
        Ok(Capture {
            gpu_stream,
            stream,
            is_open: true,
            _pause: pause,
            _on_one_thread: PhantomData,
        })
    }
}

/// A capture that is [under way](Stream::begin_capture). Dropping it ends and discards the capture.
#[must_use = "the capture is discarded as soon as this is dropped"]
pub struct Capture {
    gpu_stream: Arc<GpuStream>,
    stream: Stream,
    /// Cleared when this capture ends, so that dropping the guard cannot end a later one.
    is_open: bool,
    _pause: Pause,
    /// Not `Send`: on another thread, the per-thread stream's handle would mean another stream.
    _on_one_thread: PhantomData<*const ()>,
}

impl Capture {
    /// Hands the graph something to keep alive until it and its launches are gone.
    ///
    /// If that owns a clone of the [`Stream`], wait for the stream before letting go of both: a
    /// graph in flight belongs to its stream, and the two would keep each other.
    pub fn keep(&self, owner: impl Send + Sync + 'static) {
        let keep_alive = KeepAlive::other(EngineOwned(self.gpu_stream.context.raw, Some(owner)));
        self.with_recording(|recording| recording.keep_alive.push(keep_alive));
    }

    /// Keeps alive a buffer that an engine's captured work uses. If it is pinned, its views wait
    /// for the graph's launches.
    pub fn keep_buffer(&self, buffer: &Buffer, access: Access) -> Result<()> {
        self.stream.check_buffer(buffer)?;
        self.with_recording(|recording| recording.keep_buffer(buffer, access == Access::Write));
        Ok(())
    }

    /// From now on, the graph does not keep the device buffers that `picks` is true of when they are
    /// given to the stream's operations. An allocator can then reuse their bytes later in the graph.
    ///
    /// `picks` runs inside those operations, so it must not use the stream.
    ///
    /// # Safety
    ///
    /// Their memory stays in place until the graph and its launches are gone, and nothing else uses
    /// it while a launch does.
    pub unsafe fn leave_out(&self, picks: impl Fn(&Buffer) -> bool + Send + Sync + 'static) {
        drop(self.with_recording(|recording| recording.left_out.replace(Arc::new(picks))));
    }

    /// Ends the capture, and gives its graph. After an error too, the stream works as before.
    pub fn end(mut self) -> Result<Graph> {
        self.finish()
    }

    /// Ends the capture and launches its graph once, for an `owner`, such as an engine's tensors,
    /// that frees the [leftovers](Graph::leftover_addresses) when it is dropped. The graph
    /// [keeps](Self::keep) the owner, and does not free them itself.
    ///
    /// They exist only once the graph has been launched. If it cannot be, `owner` is dropped in a
    /// second capture, which is discarded along with its frees.
    pub fn end_and_launch<T: Send + Sync + 'static>(self, owner: T) -> Result<(Graph, Arc<T>)> {
        self.end_check_and_launch(owner, |_| Ok(()))
    }

    /// Like [`end_and_launch`](Self::end_and_launch), but `check` sees the graph first. If `check`
    /// fails, the graph is never launched.
    pub fn end_check_and_launch<T: Send + Sync + 'static, E: From<Error>>(
        mut self,
        owner: T,
        check: impl FnOnce(&Graph) -> Result<(), E>,
    ) -> Result<(Graph, Arc<T>), E> {
        let (stream, raw_context) = (self.stream.clone(), self.gpu_stream.context.raw);
        let discard = |owner: T, error| {
            // SAFETY: the second capture is discarded, so nothing that it records ever runs.
            let _discarded = unsafe { stream.begin_capture() };
            raw_context.drop_engine_owned(owner);
            Err(error)
        };
        let mut graph = match self.finish() {
            Ok(graph) => graph,
            // Freeing is still put off, so the driver still knows the addresses.
            Err(error) => return discard(owner, error.into()),
        };
        if let Err(error) = check(&graph) {
            return discard(owner, error);
        }
        // The launch may need the memory whose freeing was put off.
        drop(self);
        graph.resources.leftovers.clear();
        match graph.launch(&stream) {
            Err(error) if !graph.resources.is_launched => discard(owner, error.into()),
            outcome => {
                let owner = Arc::new(owner);
                let kept = EngineOwned(raw_context, Some(Arc::clone(&owner)));
                graph.resources.keep_alive.push(KeepAlive::other(kept));
                Ok(outcome.map(|()| (graph, owner))?)
            }
        }
    }

    fn with_recording<R>(&self, work: impl FnOnce(&mut Recording) -> R) -> Option<R> {
        self.gpu_stream.context.captures.with(self.gpu_stream.handle, work)
    }

    fn finish(&mut self) -> Result<Graph> {
        self.is_open = false;
        let ended = self.gpu_stream.end_capture();
        let mut resources =
            ended.unwrap_or(Err(Error::Unsupported { operation: "ending no capture" }))?;
        let (context, graph) = (&self.gpu_stream.context, resources.graph);
        // SAFETY: the graph is live.
        resources.leftovers = context.raw.enter(|driver| unsafe { leftovers(driver, graph) })?;
        let flags = if resources.leftovers.is_empty() { 0 } else { AUTO_FREE_ON_LAUNCH };
        resources.instantiate(self.stream.device().clone(), flags)
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        if self.is_open {
            log_failure("ending a dropped capture", self.gpu_stream.end_capture().transpose());
        }
    }
}

impl fmt::Debug for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Capture").field("stream", &self.stream).finish_non_exhaustive()
    }
}

impl GpuStream {
    /// `all` are the back end's streams, oldest first, which is the order in which they are locked.
    fn begin_capture(&self, all: &[Arc<GpuStream>]) -> Result<()> {
        refuse_host_function()?;
        if LEGACY_STREAMS.contains(&self.handle) {
            return Err(Error::Unsupported { operation: "capturing the legacy default stream" });
        }
        let blocks_legacy = self.is_adopted();
        let is_affected = |stream: &&Arc<GpuStream>| {
            stream.handle == self.handle
                || (blocks_legacy && LEGACY_STREAMS.contains(&stream.handle))
        };
        let affected = all.iter().filter(is_affected);
        let mut queues = Vec::from_iter(affected.map(|stream| (stream, lock(&stream.queue))));
        self.refuse_capture("beginning another capture")?;
        // No event can be recorded on these streams during the capture, so cover their earlier work
        // now.
        queues.iter_mut().try_for_each(|(stream, queue)| stream.record_marker(queue))?;
        // SAFETY: the stream is live.
        self.context.raw.enter(|driver| unsafe {
            call!(driver, cuStreamBeginCapture_v2?(self.handle, CU_STREAM_CAPTURE_MODE_RELAXED))
        })?;
        self.context.captures.add(self.handle, blocks_legacy);
        Ok(())
    }

    /// Ends the capture, even if the driver reports an error. With no capture, this gives `None`.
    fn end_capture(&self) -> Option<Result<GraphResources>> {
        let (raw_context, mut graph, queue) = (&self.context.raw, 0, lock(&self.queue));
        self.context.captures.with(self.handle, |_| ())?;
        // SAFETY: the stream is live, and the pointers are to locals.
        let mut end = |driver: &Driver| unsafe {
            call!(driver, cuStreamEndCapture?(self.handle, &mut graph))
        };
        let ended = raw_context.enter(&mut end).inspect_err(|_| {
            let retried = raw_context.enter(|driver| {
                let mut status = STATUS_NONE;
                // SAFETY: the stream is live, and `status` is a local.
                unsafe { call!(driver, cuStreamIsCapturing?(self.handle, &mut status)) }?;
                if status == STATUS_NONE { Ok(()) } else { end(driver) }
            });
            log_failure("ending a capture again", retried);
        });
        let Recording { mappable, keep_alive, left_out } =
            self.context.captures.take(self.handle)?;
        drop(queue);
        drop(left_out);
        let mut resources = GraphResources::new(&self.context);
        (resources.graph, resources.mappable, resources.keep_alive) = (graph, mappable, keep_alive);
        Some(ended.map(|()| resources))
    }
}

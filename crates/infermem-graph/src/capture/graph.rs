//! One captured graph. Only this file knows the driver.

#![allow(unsafe_code)]

use std::sync::Arc;

use infermem_device::{BoxError, DeviceKind, Stream};
use infermem_pool::caching::{Arena, Footprint, Routing};

pub(super) use self::driver::driver_bytes;
use super::{Pass, Result};

/// True of a GPU even without the feature `cuda`, where capturing is an error and not just slow.
pub(super) fn is_supported(stream: &Stream) -> bool {
    stream.device().kind() == DeviceKind::Cuda
}

/// What a capture leaves behind.
pub(super) struct CaptureResult<T> {
    pub(super) output: T,
    _pass: Pass,
    pub(super) footprint: Option<Arc<Footprint>>,
}

pub(super) struct Graph<T> {
    // `inner` shares this value, and keeps it alive while a launch is queued.
    pub(super) kept: Arc<CaptureResult<T>>,
    inner: driver::Graph,
    pub(super) num_rows: usize,
    pub(super) last_use: u64,
}

impl<T: Send + Sync + 'static> Graph<T> {
    /// Captures `forward`, and launches the graph once.
    ///
    /// # Safety
    ///
    /// As for [`GraphCache::capture`](super::GraphCache::capture). All the graphs of `arena` are
    /// launched on `stream`.
    pub(super) unsafe fn capture(
        stream: &Stream,
        arena: Option<&Arc<Arena>>,
        num_rows: usize,
        is_strict: bool,
        forward: impl FnOnce(&mut Pass) -> Result<T, BoxError>,
    ) -> Result<Self> {
        // SAFETY: the captured work runs only through the graph, which keeps the footprint. All the
        // arena's graphs are launched on one stream, so no two use their buffers at the same time.
        let mut routing = arena.map(|arena| unsafe { arena.open(stream) }).transpose()?;
        let record = || {
            // What a failed pass holds is dropped in the capture, where its frees are discarded too.
            let (output, _pass) = Pass::run(num_rows, forward)?;
            // After a failure the arena stays open until the capture has ended.
            let footprint = routing.take().map(Routing::close).map(Arc::new);
            Ok(CaptureResult { output, _pass, footprint })
        };
        let check = |graph: &driver::Graph| driver::check(graph, num_rows, is_strict);
        // SAFETY: the caller upholds the contract of `GraphCache::capture` for `forward`. The
        // result of `record` owns the footprint, which keeps the arena alive.
        let (inner, kept) = unsafe { driver::capture(stream, arena.cloned(), record, check) }?;
        Ok(Self { kept, inner, num_rows, last_use: 0 })
    }

    pub(super) fn launch(&mut self, stream: &Stream) -> Result<()> {
        Ok(self.inner.launch(stream)?)
    }
}

#[cfg(feature = "cuda")]
mod driver {
    use infermem_device::Stream;
    pub(super) use infermem_device::cuda::Graph;

    use super::{Arc, Arena, Result, is_supported};
    use crate::capture::Error;

    pub fn driver_bytes(stream: &Stream) -> Result<usize> {
        let memory = is_supported(stream).then(|| stream.device().cuda_graph_memory());
        Ok(memory.transpose()?.map_or(0, |memory| memory.reserved_bytes))
    }

    /// Looks for what makes a graph risky to replay.
    ///
    /// A pageable source cannot be saved instead: it may have been freed before the capture ended.
    pub(super) fn check(graph: &Graph, num_rows: usize, is_strict: bool) -> Result<()> {
        if let Some(range) = graph.pageable_copies()?.first() {
            let error = Error::PageableCopy { num_rows, len_bytes: range.len() };
            if is_strict {
                return Err(error);
            }
            tracing::warn!(%error, "a captured graph relies on pageable host memory");
        }
        match graph.leftover_addresses().len() {
            num_allocations @ 1.. if is_strict => Err(Error::Unfreed { num_rows, num_allocations }),
            _ => Ok(()),
        }
    }

    /// Captures `record`, whose result the graph keeps, and launches the graph once if `check`
    /// accepts it.
    ///
    /// # Safety
    ///
    /// As for [`Stream::begin_capture`]. The result owns the graph's leftovers and a footprint of
    /// `arena`, whose graphs never run at the same time.
    pub(super) unsafe fn capture<R: Send + Sync + 'static>(
        stream: &Stream,
        arena: Option<Arc<Arena>>,
        record: impl FnOnce() -> Result<R>,
        check: impl FnOnce(&Graph) -> Result<()>,
    ) -> Result<(Graph, Arc<R>)> {
        // SAFETY: this function's contract includes that of `begin_capture`.
        let capture = unsafe { stream.begin_capture() }?;
        if let Some(arena) = arena {
            // SAFETY: the footprint in `record`'s result keeps the arena's memory alive, so the
            // capture need not hold the arena's buffers. If it held them, no freed range could be
            // reused within the graph.
            unsafe { capture.leave_out(move |buffer| arena.contains(buffer)) };
        }
        let kept = record()?;
        capture.end_check_and_launch(kept, check)
    }
}

#[cfg(not(feature = "cuda"))]
mod driver {
    use infermem_device::{Error, Stream};

    use super::{Arc, Arena, Result};

    pub(super) enum Graph {}

    impl Graph {
        pub(super) fn launch(&mut self, _: &Stream) -> Result<(), Error> {
            match *self {}
        }
    }

    pub fn driver_bytes(_: &Stream) -> Result<usize> {
        Ok(0)
    }

    pub(super) fn check(graph: &Graph, _: usize, _: bool) -> Result<()> {
        match *graph {}
    }

    /// # Safety
    ///
    /// There is no requirement: without the feature, this only returns an error.
    pub(super) unsafe fn capture<R>(
        _: &Stream,
        _: Option<Arc<Arena>>,
        _: impl FnOnce() -> Result<R>,
        _: impl FnOnce(&Graph) -> Result<()>,
    ) -> Result<(Graph, Arc<R>)> {
        Err(Error::Unsupported { operation: "capturing without the feature `cuda`" }.into())
    }
}

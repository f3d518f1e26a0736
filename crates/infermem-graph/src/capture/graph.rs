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

pub(super) struct Graph<T> {
    // The driver's graph shares these two, and outlives this one while a launch is queued.
    pub(super) output: Arc<T>,
    pub(super) footprint: Option<Arc<Footprint>>,
    inner: driver::Graph,
    pub(super) num_rows: usize,
    pub(super) last_use: u64,
}

impl<T: Send + Sync + 'static> Graph<T> {
    /// # Safety
    ///
    /// As for [`GraphCache::capture`](super::GraphCache::capture). All the graphs of `arena` are
    /// launched on `stream`.
    pub(super) unsafe fn capture(
        stream: &Stream,
        arena: Option<&Arena>,
        num_rows: usize,
        forward: impl FnOnce(&mut Pass) -> Result<T, BoxError>,
    ) -> Result<Self> {
        // SAFETY: the graph keeps the footprint, and the stream keeps the graphs apart in time.
        let mut routing = arena.map(|arena| unsafe { arena.open(stream) }).transpose()?;
        let record = || {
            // What a failed pass holds is dropped in the capture, where its frees are discarded too.
            let (output, pass) = Pass::run(num_rows, forward)?;
            // After a failure the arena stays open until the capture has ended.
            let footprint = routing.take().map(Routing::close).map(Arc::new);
            let output = Arc::new(output);
            let kept: Box<dyn Send + Sync> =
                Box::new((Arc::clone(&output), pass, footprint.clone()));
            Ok(((output, footprint), kept))
        };
        // SAFETY: as the caller promises.
        let (inner, (output, footprint)) = unsafe { driver::capture(stream, record) }?;
        Ok(Self { output, footprint, inner, num_rows, last_use: 0 })
    }

    pub(super) fn launch(&mut self, stream: &Stream) -> Result<()> {
        Ok(self.inner.launch(stream)?)
    }
}

#[cfg(feature = "cuda")]
mod driver {
    use infermem_device::Stream;
    pub(super) use infermem_device::cuda::Graph;

    use super::{Result, is_supported};

    pub fn driver_bytes(stream: &Stream) -> Result<usize> {
        let memory = is_supported(stream).then(|| stream.device().cuda_graph_memory());
        Ok(memory.transpose()?.map_or(0, |memory| memory.reserved_bytes))
    }

    /// Captures `record`, which gives a value to return and another for the graph to keep.
    ///
    /// # Safety
    ///
    /// As for [`Stream::begin_capture`]. The kept value owns the graph's leftovers.
    pub(super) unsafe fn capture<R>(
        stream: &Stream,
        record: impl FnOnce() -> Result<(R, Box<dyn Send + Sync>)>,
    ) -> Result<(Graph, R)> {
        // SAFETY: as the caller promises.
        let capture = unsafe { stream.begin_capture() }?;
        let (returned, kept) = record()?;
        capture.keep(kept);
        let mut graph = capture.end()?;
        // An engine's tensors free their memory when they are dropped.
        graph.disown_leftovers();
        Ok((graph, returned))
    }
}

#[cfg(not(feature = "cuda"))]
mod driver {
    use infermem_device::{Error, Stream};

    use super::Result;

    pub(super) enum Graph {}

    impl Graph {
        pub(super) fn launch(&mut self, _: &Stream) -> Result<(), Error> {
            match *self {}
        }
    }

    pub fn driver_bytes(_: &Stream) -> Result<usize> {
        Ok(0)
    }

    /// # Safety
    ///
    /// It does nothing.
    pub(super) unsafe fn capture<R>(
        _: &Stream,
        _: impl FnOnce() -> Result<(R, Box<dyn Send + Sync>)>,
    ) -> Result<(Graph, R)> {
        Err(Error::Unsupported { operation: "capturing without the feature `cuda`" }.into())
    }
}

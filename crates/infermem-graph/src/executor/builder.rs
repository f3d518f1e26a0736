//! The executor's options, and the making of its graphs.

use infermem_device::Error::Unsupported;

use super::{GraphBatchExecutor, Record, Step};
use crate::plan::Effort;
use crate::{ArenaPlan, Edges, Error, GraphBackend, Launch, Partition, Result};

/// The options of a [`GraphBatchExecutor`].
///
/// ```
/// use infermem_device::{Device, StreamMode};
/// use infermem_graph::{GraphBatchExecutor, HostGraphs, Launch, Partition};
///
/// let stream = Device::host().stream(StreamMode::Inline)?;
/// let clear = Launch::memset(&stream.device().alloc(64, "x")?, 0);
/// let step = GraphBatchExecutor::builder(HostGraphs::new(&stream))
///     .partition(Partition::Capped { first: 2, max: 8 })
///     .build(vec![clear; 30])?;
/// assert!(step.graphs().map(|graph| graph.len()).eq([2, 4, 8, 8, 8]));
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct ExecutorBuilder<B> {
    backend: B,
    partition: Partition,
    in_order: bool,
    is_checking: bool,
}

impl<B: GraphBackend> ExecutorBuilder<B> {
    pub(super) fn new(backend: B) -> Self {
        Self { backend, partition: Partition::default(), in_order: false, is_checking: false }
    }

    /// Sets the lengths of the graphs.
    pub fn partition(self, partition: Partition) -> Self {
        Self { partition, ..self }
    }

    /// Makes each launch wait for the one before it, whatever bytes they share.
    ///
    /// That suits kernels that reach memory other than through their buffers, and updates that
    /// make launches share bytes that they did not share when they were recorded.
    pub fn in_order(self, in_order: bool) -> Self {
        Self { in_order, ..self }
    }

    /// Makes every `execute` run the launches eagerly too, from the same bytes, and fail with
    /// [`Error::Mismatch`] unless replay writes exactly the same.
    ///
    /// It is for debugging: it waits for the stream, and copies every written buffer to the host.
    pub fn checking(self, is_checking: bool) -> Self {
        Self { is_checking, ..self }
    }

    /// Places the intermediates, checks the launches and captures them. Nothing runs yet.
    pub fn build(self, mut launches: Vec<Launch<B::Kernel>>) -> Result<GraphBatchExecutor<B>> {
        let Self { mut backend, partition, in_order, is_checking } = self;
        if partition.len_of(0) == 0 {
            return Err(Error::EmptyPartition);
        }
        let arena_bytes = place_intermediates(&backend, &mut launches)?;
        let mut record = Record::new(&backend, launches)?;

        let (mut steps, mut start, mut num_graphs) = (Vec::new(), 0, 0);
        while start < record.launches().len() {
            let rest = &record.launches()[start..];
            let is_node = |launch: &&Launch<_>| !launch.is_eager && backend.can_capture(launch);
            let len = rest.iter().take(partition.len_of(num_graphs)).take_while(is_node).count();
            let mut step = Step { launches: start..start + len.max(1), graph: None };
            if len > 0 {
                let (edges, unordered) = Edges::new(start, &rest[..len], in_order);
                let instance = backend.create_graph(start, &rest[..len], &edges);
                let failed = |cause| Error::Create { launches: step.launches.clone(), cause };
                step.graph = Some((instance.map_err(failed)?, edges));
                record.add_graph(start, unordered);
                num_graphs += 1;
            }
            start = step.launches.end;
            steps.push(step);
        }
        tracing::debug!(num_launches = start, num_graphs, arena_bytes, "recorded graphs");
        Ok(GraphBatchExecutor { steps, record, arena_bytes, is_checking, backend })
    }
}

/// Binds the intermediates to a new arena, and returns its size.
fn place_intermediates<B: GraphBackend>(
    backend: &B,
    launches: &mut [Launch<B::Kernel>],
) -> Result<usize> {
    let plan = ArenaPlan::new(&*launches, Effort::Fast)?;
    let arena_bytes = plan.arena_bytes();
    if !plan.is_empty() {
        let stream = backend.stream().ok_or(Unsupported { operation: "allocating with no stream" });
        let arena = stream.and_then(|stream| stream.device().alloc(arena_bytes, "intermediates"));
        plan.bind(launches, &arena.map_err(|cause| Error::Arena { arena_bytes, cause })?)?;
    }
    Ok(arena_bytes)
}

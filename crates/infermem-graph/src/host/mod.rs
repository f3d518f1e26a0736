//! Graphs of Rust functions, run on a stream.

mod args;
mod graph;
mod kernel;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use infermem_device::{BoxError, Buffer, Error, HostTask, Result, Stream, StreamMode};

pub(crate) use self::args::Slot;
pub use self::args::{ArgError, Args, FromArg, FromArgs};
use self::graph::{Edit, Graph};
pub use self::kernel::{HostKernel, KernelError};
use crate::{Arg, Changes, Edges, GraphBackend, Launch};

/// The back end that runs [`HostKernel`]s on a stream, each graph as one host function that
/// takes its nodes in order.
///
/// A kernel that fails ends its graph. On an inline stream, the failure is returned by
/// [`execute`](crate::GraphBatchExecutor::execute), and no later graph runs. On a queued stream,
/// the later graphs are already queued, and [`Stream::synchronize`] returns the failure.
#[derive(Clone, Debug)]
pub struct HostGraphs {
    stream: Stream,
}

impl HostGraphs {
    /// A back end that launches its graphs on `stream`.
    pub fn new(stream: &Stream) -> Self {
        Self { stream: stream.clone() }
    }
}

/// A graph of [`HostGraphs`].
#[derive(Debug)]
pub struct HostInstance(Instance);

#[derive(Debug)]
enum Instance {
    /// Never in flight between calls, so it is updated in place and needs no lock.
    Inline(Arc<Graph>),
    Queued {
        shared: Arc<QueuedGraph>,
        num_launched: u64,
    },
}

/// A graph whose earlier launches may still be waiting. Its edits wait in line with them, so an
/// update neither reaches those launches nor copies the graph.
#[derive(Debug)]
struct QueuedGraph {
    /// The graph, and how many times it has run. Only the stream's thread locks this.
    graph: Mutex<(Graph, u64)>,
    /// Each edit, after the number of the first run to see it and its node.
    edits: Mutex<VecDeque<(u64, usize, Edit)>>,
}

impl HostTask for QueuedGraph {
    fn run(&self) -> Result<(), BoxError> {
        let (graph, num_runs) = &mut *lock(&self.graph);
        let run = std::mem::replace(num_runs, *num_runs + 1);
        // The lock is not held across an edit: dropping an old buffer can run any handler.
        let next_due = || lock(&self.edits).pop_front_if(|(first_run, ..)| *first_run <= run);
        while let Some((_, node, edit)) = next_due() {
            graph.edit(node, edit);
        }
        graph.plan()?;
        graph.run()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl GraphBackend for HostGraphs {
    type Kernel = HostKernel;
    type Instance = HostInstance;

    fn create_graph(
        &mut self,
        first_launch: usize,
        launches: &[Launch],
        _: &Edges,
    ) -> Result<HostInstance> {
        let graph = Graph::new(first_launch, launches)?;
        Ok(HostInstance(if self.stream.mode() == StreamMode::Inline {
            Instance::Inline(Arc::new(graph))
        } else {
            let shared = QueuedGraph { graph: Mutex::new((graph, 0)), edits: Mutex::default() };
            Instance::Queued { shared: Arc::new(shared), num_launched: 0 }
        }))
    }

    fn update_node(
        &mut self,
        instance: &mut HostInstance,
        node: usize,
        launch: &Launch,
        changes: Changes,
    ) -> Result<()> {
        let args =
            changes.positions().map(|position| Edit::Arg(position, launch.args[position].clone()));
        let edits = args.chain(changes.has_dims().then_some(Edit::Dims(launch.dims)));
        match &mut instance.0 {
            Instance::Inline(graph) => {
                let graph = Arc::make_mut(graph);
                edits.for_each(|edit| graph.edit(node, edit));
            }
            Instance::Queued { shared, num_launched } => {
                lock(&shared.edits).extend(edits.map(|edit| (*num_launched, node, edit)));
            }
        }
        Ok(())
    }

    fn exec_instance(&mut self, instance: &mut HostInstance) -> Result<()> {
        match &mut instance.0 {
            Instance::Inline(graph) => {
                Arc::make_mut(graph).plan()?;
                self.stream.enqueue_task(graph.clone())
            }
            Instance::Queued { shared, num_launched } => {
                self.stream.enqueue_task(shared.clone())?;
                *num_launched += 1;
                Ok(())
            }
        }
    }

    fn exec_launch(&mut self, index: usize, launch: &Launch) -> Result<()> {
        self.stream.enqueue_task(Arc::new(Graph::new(index, std::slice::from_ref(launch))?))
    }

    fn stream(&self) -> Option<&Stream> {
        Some(&self.stream)
    }

    fn check_launch(&self, launch: &Launch) -> Result<()> {
        if launch.args.iter().any(|arg| matches!(arg, Arg::Bytes(_))) {
            return Err(Error::Unsupported { operation: "passing a struct to a host kernel" });
        }
        Ok(())
    }

    fn check_buffer(&self, buffer: &Buffer) -> Result<()> {
        self.stream.check_buffer(buffer)?;
        if !buffer.is_mappable() {
            return Err(Error::NotMappable { memory_type: buffer.memory_type() });
        }
        Ok(())
    }
}

//! Splits launches into graphs and replays them, after tinygrad's `GraphBatchExecutor`.

mod builder;
mod check;
mod record;

use std::fmt;
use std::ops::Range;

pub use self::builder::ExecutorBuilder;
use self::record::Record;
use crate::{Edges, Error, GraphBackend, HostGraphs, Launch, Result, Update};

/// A graph, or one launch that runs eagerly.
struct Step<I> {
    launches: Range<usize>,
    graph: Option<(I, Edges)>,
}

/// A recorded list of launches, captured as graphs, by default of 4, 4, 8, 16, 32, … launches.
///
/// Replay gives the result of running the launches one after another. Within a graph, those that
/// share no written byte may overlap. The [crate page](crate) has an example.
pub struct GraphBatchExecutor<B: GraphBackend = HostGraphs> {
    steps: Vec<Step<B::Instance>>,
    record: Record<B::Kernel>,
    arena_bytes: usize,
    is_checking: bool,
    // Last, so that it outlives its instances.
    backend: B,
}

impl<B: GraphBackend> GraphBatchExecutor<B> {
    /// Checks the launches and captures each of them exactly once. Nothing runs yet.
    pub fn new(backend: B, launches: Vec<Launch<B::Kernel>>) -> Result<Self> {
        Self::builder(backend).build(launches)
    }

    /// Like [`new`](Self::new), with options.
    pub fn builder(backend: B) -> ExecutorBuilder<B> {
        ExecutorBuilder::new(backend)
    }

    /// Applies `updates` and runs every launch once.
    ///
    /// For each graph in turn it updates the nodes whose values changed, each once, and then
    /// launches the graph. The updates may come in any order, and the last for an argument wins.
    /// This allocates nothing, and its cost follows the number of graphs and of updates, unless an
    /// update [needs a new graph](GraphBackend::needs_new_graph).
    ///
    /// If an update is bad, none is applied and nothing runs. If the back end fails, later graphs
    /// are not launched, but the updates stand for the next call.
    pub fn execute(&mut self, updates: impl IntoIterator<Item = Update>) -> Result<()> {
        self.record.accept(&self.backend, updates)?;
        if self.is_checking { self.replay_and_check() } else { self.replay() }
    }

    /// The launches, with the values that they have now.
    pub fn launches(&self) -> &[Launch<B::Kernel>] {
        self.record.launches()
    }

    /// The launches of each graph, in order. The rest run eagerly.
    pub fn graphs(&self) -> impl Iterator<Item = Range<usize>> {
        self.steps.iter().filter(|step| step.graph.is_some()).map(|step| step.launches.clone())
    }

    /// The memory that it allocated for [intermediates](crate::Intermediate).
    pub fn arena_bytes(&self) -> usize {
        self.arena_bytes
    }

    /// The back end.
    pub fn backend(&self) -> &B {
        &self.backend
    }

    fn replay(&mut self) -> Result<()> {
        let Self { steps, record, backend, .. } = self;
        for Step { launches, graph } in steps {
            record.send_changes(launches.end, |index, all, changes| {
                let Some((instance, edges)) = graph else { return Ok(()) };
                match backend.update_node(instance, index - launches.start, &all[index], changes) {
                    Err(refusal) if backend.needs_new_graph(&all[index], &refusal) => backend
                        .create_graph(launches.start, &all[launches.clone()], edges)
                        .map(|new| *instance = new)
                        .map_err(|cause| Error::Create { launches: launches.clone(), cause }),
                    outcome => outcome.map_err(|cause| Error::Update { launch: index, cause }),
                }
            })?;
            let outcome = match graph {
                Some((instance, _)) => backend.exec_instance(instance),
                None => backend.exec_launch(launches.start, &record.launches()[launches.start]),
            };
            outcome.map_err(|cause| Error::Execute { launches: launches.clone(), cause })?;
        }
        Ok(())
    }
}

impl<B: GraphBackend> fmt::Debug for GraphBatchExecutor<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphBatchExecutor")
            .field("num_launches", &self.launches().len())
            .field("num_graphs", &self.graphs().count())
            .finish_non_exhaustive()
    }
}

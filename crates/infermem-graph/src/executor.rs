//! Splits launches into graphs and replays them, after tinygrad's `GraphBatchExecutor`.

use std::fmt;
use std::ops::Range;

use crate::update::Value;
use crate::{Arg, Changes, Error, GraphBackend, HostGraphs, Launch, MAX_ARGS, Result, Update};

/// The size of the first two graphs.
const FIRST_GRAPH_LEN: usize = 4;

/// Graphs of 4, 4, 8, 16, … launches: from the second on, each is as long as all before it.
fn partition(num_launches: usize) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    std::iter::from_fn(move || {
        let run = start..start + start.max(FIRST_GRAPH_LEN).min(num_launches - start);
        start = run.end;
        (!run.is_empty()).then_some(run)
    })
}

struct Node {
    /// The recorded length of each argument that is a buffer.
    min_bytes: Box<[usize]>,
    /// What the back end has not been told yet.
    unsent: Changes,
}

/// A recorded list of launches, captured as graphs of 4, 4, 8, 16, 32, … launches.
///
/// Small graphs come first, so that the device starts while the host updates the later ones. The
/// [crate page](crate) has an example.
pub struct GraphBatchExecutor<B: GraphBackend = HostGraphs> {
    graphs: Vec<(Range<usize>, B::Instance)>,
    launches: Vec<Launch<B::Kernel>>,
    nodes: Vec<Node>,
    /// The launches that have unsent changes.
    stale: Vec<usize>,
    /// The values that the current call has replaced, until all its updates have proved good.
    replaced: Vec<Update>,
    // Last, so that it outlives its instances.
    backend: B,
}

impl<B: GraphBackend> GraphBatchExecutor<B> {
    /// Checks the launches and captures each of them exactly once. Nothing runs yet.
    pub fn new(mut backend: B, launches: Vec<Launch<B::Kernel>>) -> Result<Self> {
        let mut nodes = Vec::with_capacity(launches.len());
        for (index, launch) in launches.iter().enumerate() {
            let num_args = launch.args.len();
            if num_args > MAX_ARGS {
                return Err(Error::TooManyArgs { launch: index, num_args });
            }
            (0..num_args)
                .try_for_each(|position| check_arg(&backend, index, launch, position, 0))?;
            let len_bytes = |arg: &Arg| arg.as_buffer().map_or(0, |(buffer, _)| buffer.len_bytes());
            let min_bytes = launch.args.iter().map(len_bytes).collect();
            nodes.push(Node { min_bytes, unsent: Changes::default() });
        }
        let create =
            |run: Range<usize>| match backend.create_graph(run.start, &launches[run.clone()]) {
                Ok(instance) => Ok((run, instance)),
                Err(cause) => Err(Error::Create { launches: run, cause }),
            };
        let graphs = partition(launches.len()).map(create).collect::<Result<_>>()?;
        // Room to update everything once, so that not even the first replay allocates.
        let stale = Vec::with_capacity(launches.len());
        let replaced =
            Vec::with_capacity(launches.iter().map(|launch| launch.args.len() + 1).sum());
        Ok(Self { graphs, launches, nodes, stale, replaced, backend })
    }

    /// Applies `updates` and runs every launch once, in order.
    ///
    /// For each graph in turn it updates the nodes that changed, each once, and then launches the
    /// graph. The updates may come in any order, and the last for an argument wins. This allocates
    /// nothing, and its cost follows the number of graphs and of updates.
    ///
    /// If an update is bad, none is applied and nothing runs. If the back end fails, later graphs
    /// are not launched, but the updates stand for the next call.
    pub fn execute(&mut self, updates: impl IntoIterator<Item = Update>) -> Result<()> {
        self.accept(updates)?;
        self.stale.sort_unstable();
        let mut num_sent = 0;
        let outcome = self.graphs.iter_mut().try_for_each(|(run, instance)| {
            while let Some(&launch) = self.stale.get(num_sent).filter(|&&launch| launch < run.end) {
                let unsent = &mut self.nodes[launch].unsent;
                self.backend
                    .update_node(instance, launch - run.start, &self.launches[launch], *unsent)
                    .map_err(|cause| Error::Update { launch, cause })?;
                *unsent = Changes::default();
                num_sent += 1;
            }
            let outcome = self.backend.exec_instance(instance);
            outcome.map_err(|cause| Error::Execute { launches: run.clone(), cause })
        });
        self.stale.drain(..num_sent);
        outcome
    }

    /// The launches, with the values that they have now.
    pub fn launches(&self) -> &[Launch<B::Kernel>] {
        &self.launches
    }

    /// The launches of each graph, in order.
    pub fn graphs(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        self.graphs.iter().map(|(run, _)| run.clone())
    }

    /// The back end.
    pub fn backend(&self) -> &B {
        &self.backend
    }

    /// Applies all of `updates` to the launches, or none.
    fn accept(&mut self, updates: impl IntoIterator<Item = Update>) -> Result<()> {
        // There is something to undo here only if the caller's iterator panicked last time.
        self.undo();
        if let Err(error) = self.apply(updates) {
            self.undo();
            return Err(error);
        }
        for Update { launch, value } in self.replaced.drain(..) {
            let unsent = &mut self.nodes[launch].unsent;
            if *unsent == Changes::default() {
                self.stale.push(launch);
            }
            unsent.add(&value);
        }
        Ok(())
    }

    fn apply(&mut self, updates: impl IntoIterator<Item = Update>) -> Result<()> {
        let num_launches = self.launches.len();
        for mut update in updates {
            let Some(target) = self.launches.get_mut(update.launch) else {
                return Err(Error::NoSuchLaunch { launch: update.launch, num_launches });
            };
            update.swap(target)?;
            self.replaced.push(update);
        }
        // Only the end state is checked, so that one call can exchange an input and an output.
        self.replaced.iter().try_for_each(|&Update { launch, ref value }| match *value {
            Value::Buffer { position, .. } => {
                let min_bytes = self.nodes[launch].min_bytes[position];
                check_arg(&self.backend, launch, &self.launches[launch], position, min_bytes)
            }
            _ => Ok(()),
        })
    }

    fn undo(&mut self) {
        while let Some(mut old) = self.replaced.pop() {
            let outcome = old.swap(&mut self.launches[old.launch]);
            debug_assert!(outcome.is_ok(), "a value fits the place that it came from");
        }
    }
}

fn check_arg<B: GraphBackend>(
    backend: &B,
    launch: usize,
    recorded: &Launch<B::Kernel>,
    position: usize,
    min_bytes: usize,
) -> Result<()> {
    let Some((buffer, _)) = recorded.args[position].as_buffer() else { return Ok(()) };
    backend.check_buffer(buffer).map_err(|cause| Error::BadBuffer { launch, position, cause })?;
    let len_bytes = buffer.len_bytes();
    if len_bytes < min_bytes {
        return Err(Error::BufferTooSmall { launch, position, min_bytes, len_bytes });
    }
    match recorded.alias_of(position) {
        Some((first, second)) => Err(Error::Aliased { launch, first, second }),
        None => Ok(()),
    }
}

impl<B: GraphBackend> fmt::Debug for GraphBatchExecutor<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphBatchExecutor")
            .field("num_launches", &self.launches.len())
            .field("num_graphs", &self.graphs.len())
            .finish_non_exhaustive()
    }
}

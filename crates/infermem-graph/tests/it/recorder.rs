//! A back end that only takes notes.

use infermem_device::Error::Injected;
use infermem_device::Result;
use infermem_graph::{Changes, Dims, Edges, GraphBackend, Launch};

/// Launches with these dimensions cannot be nodes.
pub const UNCAPTURABLE: Dims = Dims::new([7; 3], [7; 3]);

#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    Create(Vec<usize>),
    Update { graph: usize, node: usize, kernel: usize, positions: Vec<usize>, has_dims: bool },
    Exec(usize),
    Eager(usize),
}

/// Logs every call. A kernel is its launch's index, and an instance is its graph's index.
#[derive(Default)]
pub struct Recorder {
    pub calls: Vec<Call>,
    /// For each node of each graph, the launches that it waits for.
    pub waits: Vec<Vec<usize>>,
    pub failing_call: Option<usize>,
}

impl Recorder {
    fn log(&mut self, call: Call) -> Result<()> {
        if self.failing_call.take_if(|index| *index == self.calls.len()).is_some() {
            return Err(Injected { operation: "a graph call" });
        }
        self.calls.push(call);
        Ok(())
    }
}

impl GraphBackend for Recorder {
    type Kernel = usize;
    type Instance = usize;

    fn create_graph(
        &mut self,
        first_launch: usize,
        launches: &[Launch<usize>],
        edges: &Edges,
    ) -> Result<usize> {
        assert_eq!(*launches[0].kernel().unwrap(), first_launch);
        self.log(Call::Create(launches.iter().map(|launch| *launch.kernel().unwrap()).collect()))?;
        let waits = |node| edges.before(node).iter().map(|node| first_launch + node).collect();
        self.waits.extend((0..launches.len()).map(waits));
        Ok(self.calls.len() - 1)
    }

    fn update_node(
        &mut self,
        graph: &mut usize,
        node: usize,
        launch: &Launch<usize>,
        changes: Changes,
    ) -> Result<()> {
        let (positions, has_dims) = (changes.positions().collect(), changes.has_dims());
        self.log(Call::Update {
            graph: *graph,
            node,
            kernel: *launch.kernel().unwrap(),
            positions,
            has_dims,
        })
    }

    fn exec_instance(&mut self, graph: &mut usize) -> Result<()> {
        self.log(Call::Exec(*graph))
    }

    fn exec_launch(&mut self, index: usize, launch: &Launch<usize>) -> Result<()> {
        assert_eq!(launch.kernel(), Some(&index));
        self.log(Call::Eager(index))
    }

    fn can_capture(&self, launch: &Launch<usize>) -> bool {
        launch.dims() != UNCAPTURABLE
    }
}

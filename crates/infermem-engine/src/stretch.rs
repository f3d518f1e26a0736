//! Launches that are replayed together, with no fetch of weights between them.

use anyhow::Result;
use infermem::device::{Access, Buffer, Stream};
use infermem::graph::{
    Arg, GraphBatchExecutor, HostGraphs, HostKernel, Intermediate, Launch, Update,
};
use infermem::pool::chunk::{Fetcher, TensorId};

use crate::streaming::Homes;
use crate::weights::Matrix;

/// An argument that changes from step to step.
#[derive(Clone, Copy, Debug)]
pub enum Variable {
    Tokens,
    Sequences,
    TableWidth,
}

#[derive(Debug)]
pub struct Stretch {
    graphs: GraphBatchExecutor,
    /// For each variable, its value in the graphs.
    values: [usize; 3],
    /// For each variable, the launches that take it, and at which position.
    uses: [Vec<(usize, usize)>; 3],
    /// The launch and position of each weight that is in a chunk.
    weights: Vec<(usize, usize, TensorId)>,
}

impl Stretch {
    pub fn num_launches(&self) -> usize {
        self.graphs.launches().len()
    }

    /// Binds each weight to where it is now. The executor skips those that have not moved.
    pub fn fetched_weights(&self, fetcher: &Fetcher) -> Result<Vec<Update>> {
        let bind = |&(launch, arg, id)| Ok(Update::buffer(launch, arg, &fetcher.tensor(id)?));
        self.weights.iter().map(bind).collect()
    }

    /// Replays it, updating `weights` and the variables that differ from the last time.
    pub fn run(&mut self, values: [usize; 3], weights: Vec<Update>) -> Result<()> {
        let changed = (0..values.len()).filter(|&i| values[i] != self.values[i]).flat_map(|i| {
            self.uses[i].iter().map(move |&(launch, arg)| Update::scalar(launch, arg, values[i]))
        });
        self.graphs.execute(changed.chain(weights))?;
        self.values = values;
        Ok(())
    }
}

/// A buffer or an activation.
pub trait Operand {
    fn arg(&self, access: Access) -> Arg;
}

impl Operand for Buffer {
    fn arg(&self, access: Access) -> Arg {
        Arg::Buffer(self.clone(), access)
    }
}

impl Operand for Intermediate {
    fn arg(&self, access: Access) -> Arg {
        Arg::Intermediate(self.clone(), access)
    }
}

#[derive(Default)]
pub struct Recording {
    pub launches: Vec<Launch>,
    uses: [Vec<(usize, usize)>; 3],
}

impl Recording {
    pub fn launch(
        &mut self,
        kernel: &HostKernel,
        variables: &[Variable],
        reads: &[&dyn Operand],
        writes: &[&dyn Operand],
    ) {
        let reads = reads.iter().map(|operand| operand.arg(Access::Read));
        let args = reads.chain(writes.iter().map(|operand| operand.arg(Access::Write)));
        let launch = args.fold(self.begin(kernel, variables), Launch::arg);
        self.launches.push(launch);
    }

    pub fn matmul(
        &mut self,
        kernel: &HostKernel,
        rows: Variable,
        x: &Intermediate,
        matrix: &Matrix,
        out: &dyn Operand,
        add: bool,
    ) {
        let launch = self.begin(kernel, &[rows]).read_intermediate(x).read(&matrix.packed);
        let launch = launch.arg(out.arg(Access::Write));
        self.launches.push(launch.scalar(matrix.num_inputs).scalar(matrix.num_outputs).scalar(add));
    }

    pub fn finish(self, homes: &Homes, stream: &Stream) -> Result<Stretch> {
        let mut weights = Vec::new();
        for (index, launch) in self.launches.iter().enumerate() {
            let args = launch.args().iter().enumerate();
            weights.extend(
                args.filter_map(|(at, arg)| Some((index, at, homes.find(arg.as_buffer()?.0)?))),
            );
        }
        let graphs = GraphBatchExecutor::new(HostGraphs::new(stream), self.launches)?;
        Ok(Stretch { graphs, values: [0; 3], uses: self.uses, weights })
    }

    /// The next launch, with `variables` as its first arguments.
    fn begin(&mut self, kernel: &HostKernel, variables: &[Variable]) -> Launch {
        variables.iter().fold(Launch::new(kernel), |launch, &variable| {
            self.uses[variable as usize].push((self.launches.len(), launch.args().len()));
            launch.scalar(0usize)
        })
    }
}

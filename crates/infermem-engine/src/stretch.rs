//! Launches that are replayed together, with no fetch of weights between them.

use anyhow::Result;
use infermem::device::{Buffer, Stream};
use infermem::graph::{GraphBatchExecutor, HostGraphs, HostKernel, Launch, Update};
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

    /// The updates for the weights that are not where they were last time.
    pub fn moved_weights(&self, fetcher: &Fetcher) -> Result<Vec<Update>> {
        let mut updates = Vec::new();
        for &(launch, arg, id) in &self.weights {
            let (now, bound) = (fetcher.tensor(id)?, &self.graphs.launches()[launch].args()[arg]);
            if bound.as_buffer().is_some_and(|(before, _)| before.address() != now.address()) {
                updates.push(Update::buffer(launch, arg, &now));
            }
        }
        Ok(updates)
    }

    /// Replays it, updating only `moved` and the variables that differ from the last time.
    pub fn run(&mut self, values: [usize; 3], moved: Vec<Update>) -> Result<()> {
        let changed = (0..values.len()).filter(|&i| values[i] != self.values[i]).flat_map(|i| {
            self.uses[i].iter().map(move |&(launch, arg)| Update::scalar(launch, arg, values[i]))
        });
        self.graphs.execute(changed.chain(moved))?;
        self.values = values;
        Ok(())
    }
}

#[derive(Default)]
pub struct Recording {
    launches: Vec<Launch>,
    uses: [Vec<(usize, usize)>; 3],
}

impl Recording {
    pub fn launch(
        &mut self,
        kernel: &HostKernel,
        variables: &[Variable],
        reads: &[&Buffer],
        writes: &[&Buffer],
    ) {
        let launch = self.begin(kernel, variables);
        let launch = reads.iter().copied().fold(launch, Launch::read);
        self.launches.push(writes.iter().copied().fold(launch, Launch::write));
    }

    pub fn matmul(
        &mut self,
        kernel: &HostKernel,
        rows: Variable,
        x: &Buffer,
        matrix: &Matrix,
        out: &Buffer,
        add: bool,
    ) {
        let launch = self.begin(kernel, &[rows]).read(x).read(&matrix.packed).write(out);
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

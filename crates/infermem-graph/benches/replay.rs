//! The cost of replaying graphs, apart from the kernels' own work.

use std::hint::black_box;

use criterion::Criterion;
use infermem_device::{Device, Result, StreamMode};
use infermem_graph::{
    Changes, GraphBackend, GraphBatchExecutor, HostGraphs, HostKernel, Launch, Update,
};

/// A back end that does nothing, which leaves the executor's own cost.
struct Idle;

impl GraphBackend for Idle {
    type Kernel = ();
    type Instance = usize;

    fn create_graph(&mut self, first_launch: usize, _: &[Launch<()>]) -> Result<usize> {
        Ok(first_launch)
    }

    fn update_node(
        &mut self,
        graph: &mut usize,
        node: usize,
        _: &Launch<()>,
        changes: Changes,
    ) -> Result<()> {
        black_box((graph, node, changes));
        Ok(())
    }

    fn exec_instance(&mut self, graph: &mut usize) -> Result<()> {
        black_box(graph);
        Ok(())
    }
}

fn executor_alone(criterion: &mut Criterion) {
    for num_launches in [1_000, 10_000] {
        let launches = vec![Launch::new(&()).scalar(0usize); num_launches];
        let mut executor = GraphBatchExecutor::new(Idle, launches).unwrap();
        let updates = || (0..10).map(|index| Update::scalar(index * num_launches / 10, 0, index));
        criterion.bench_function(&format!("graph/idle/10_of_{num_launches}_changed"), |bencher| {
            bencher.iter(|| executor.execute(black_box(updates())).unwrap());
        });
    }
}

fn decode_step(criterion: &mut Criterion) {
    let kernel = HostKernel::new("empty", |args| {
        black_box(args.unpack::<(&[u16], &[f32], &mut [f32], usize)>()?);
        Ok(())
    });
    let device = Device::host();
    let [weight, x, y] = ["weight", "x", "y"].map(|label| device.alloc(1024, label).unwrap());
    let launch = Launch::new(&kernel).read(&weight).read(&x).write(&y).scalar(0usize);
    let backend = HostGraphs::new(&device.stream(StreamMode::Inline).unwrap());
    let mut executor = GraphBatchExecutor::new(backend, vec![launch; 300]).unwrap();
    for num_changed in [0, 300] {
        let updates =
            || (0..num_changed).map(|launch| Update::scalar(launch, 3, black_box(1usize)));
        criterion.bench_function(&format!("graph/host/{num_changed}_of_300_changed"), |bencher| {
            bencher.iter(|| executor.execute(updates()).unwrap());
        });
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    executor_alone(&mut criterion);
    decode_step(&mut criterion);
    criterion.final_summary();
}

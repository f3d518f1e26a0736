//! The cost of replaying graphs, apart from the kernels' own work.

use std::hint::black_box;

use std::time::Instant;

use criterion::Criterion;
use infermem_device::{Device, Result, StreamMode};
use infermem_graph::{
    Changes, Edges, GraphBackend, GraphBatchExecutor, HostGraphs, HostKernel, Launch, Update,
};

/// A back end that does nothing, which leaves the executor's own cost.
struct Idle;

impl GraphBackend for Idle {
    type Kernel = ();
    type Instance = usize;

    fn create_graph(&mut self, first_launch: usize, _: &[Launch<()>], _: &Edges) -> Result<usize> {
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

    fn exec_launch(&mut self, index: usize, _: &Launch<()>) -> Result<()> {
        black_box(index);
        Ok(())
    }
}

/// Nanoseconds for a replay in which 10 launches change, at 1,000 and at 10,000 launches: the
/// medians of rounds that take turns.
fn idle_replay_ns(is_chain: bool, rebinds: bool) -> [f64; 2] {
    const REPLAYS: u32 = 2_000;
    let memory = Device::host().alloc(20_000, "memory").unwrap();
    let byte = |index: usize| memory.slice(index..index + 1).unwrap();
    let inputs = [byte(19_998), byte(19_999)];
    let mut runs = [1_000, 10_000].map(|num_launches| {
        let output = |index| byte(if is_chain { 0 } else { index });
        let launch = |index| Launch::new(&()).scalar(0u32).read(&inputs[0]).write(&output(index));
        let launches = (0..num_launches).map(launch).collect();
        (num_launches, GraphBatchExecutor::new(Idle, launches).unwrap(), Vec::new())
    });
    for _ in 0..21 {
        for (num_launches, executor, times) in &mut runs {
            let start = Instant::now();
            for replay in 0..REPLAYS {
                let update = |launch| match rebinds {
                    true => Update::buffer(launch, 1, &inputs[replay as usize % 2]),
                    false => Update::scalar(launch, 0, replay),
                };
                let changed = (0..10).map(|tenth| (2 * tenth + 1) * *num_launches / 20);
                executor.execute(black_box(changed.map(update))).unwrap();
            }
            times.push(start.elapsed());
        }
    }
    runs.map(|(.., mut times)| {
        times.sort();
        times[times.len() / 2].as_nanos() as f64 / f64::from(REPLAYS)
    })
}

#[expect(clippy::print_stdout, reason = "criterion gives no ratios")]
fn executor_alone() {
    for (name, is_chain, rebinds) in [
        ("scalars", true, false),
        ("buffers-in-a-chain", true, true),
        ("buffers-side-by-side", false, true),
    ] {
        let [small, large] = idle_replay_ns(is_chain, rebinds);
        let ratio = large / small;
        println!(
            "graph/idle/{name}: {small:.0} ns for 1,000, {large:.0} ns for 10,000: {ratio:.2}×"
        );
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
        let mut step = 0usize;
        let mut updates = || {
            step += 1;
            (0..num_changed).map(move |launch| Update::scalar(launch, 3, step))
        };
        criterion.bench_function(&format!("graph/host/{num_changed}_of_300_changed"), |bencher| {
            bencher.iter(|| executor.execute(updates()).unwrap());
        });
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    executor_alone();
    decode_step(&mut criterion);
    criterion.final_summary();
}

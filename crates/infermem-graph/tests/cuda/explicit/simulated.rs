//! What only the simulator can show.

use std::sync::OnceLock;

use infermem_device::cuda::{Graph, Kernel};
use infermem_device::{Result, Stream};
use infermem_graph::{Changes, CudaGraphs, Edges, Error, GraphBackend, GraphBatchExecutor};
use infermem_graph::{Launch, Partition, Update};

use super::random::{NUM_LAUNCHES, trial};
use super::{Executor, Rig, WARP};
use crate::{failing_each_call, on_sim};

/// Gives every graph the edges of launches that share nothing.
struct Edgeless(CudaGraphs);

static NO_EDGES: OnceLock<Edges> = OnceLock::new();

impl Edgeless {
    fn new(rig: &Rig) -> Self {
        if NO_EDGES.get().is_none() {
            let unrelated = vec![Launch::memset(&rig.words(0).unwrap(), 0); NUM_LAUNCHES];
            let builder = GraphBatchExecutor::builder(Self(rig.backend()));
            builder.partition(Partition::Single).build(unrelated).unwrap();
        }
        Self(rig.backend())
    }
}

impl GraphBackend for Edgeless {
    type Kernel = Kernel;
    type Instance = Graph;

    fn create_graph(&mut self, at: usize, all: &[Launch<Kernel>], edges: &Edges) -> Result<Graph> {
        self.0.create_graph(at, all, NO_EDGES.get_or_init(|| edges.clone()))
    }

    fn update_node(
        &mut self,
        graph: &mut Graph,
        node: usize,
        launch: &Launch<Kernel>,
        changes: Changes,
    ) -> Result<()> {
        self.0.update_node(graph, node, launch, changes)
    }

    fn exec_instance(&mut self, graph: &mut Graph) -> Result<()> {
        self.0.exec_instance(graph)
    }

    fn exec_launch(&mut self, index: usize, launch: &Launch<Kernel>) -> Result<()> {
        self.0.exec_launch(index, launch)
    }

    fn stream(&self) -> Option<&Stream> {
        self.0.stream()
    }
}

#[test]
fn without_the_edges_replay_gives_wrong_bytes() {
    for seed in 0..6 {
        on_sim(seed, |_| {
            let rig = Rig::new()?;
            let [replayed, eager, modelled] = trial(&rig, Edgeless::new(&rig), seed)?.memories;
            assert!(eager == modelled && replayed != modelled);
            Ok(())
        });
    }
}

#[test]
fn the_checking_mode_finds_missing_edges() {
    on_sim(0, |_| {
        let rig = Rig::new()?;
        let (x, y) = (rig.words(1)?, rig.words(1)?);
        rig.stream.upload(&[1u32], &x)?;
        let builder = GraphBatchExecutor::builder(Edgeless::new(&rig)).partition(Partition::Single);
        let mut step =
            builder.checking(true).build((0..12).map(|a| rig.mix(&x, &y, a)).collect())?;
        assert!(matches!(step.execute([]), Err(Error::Mismatch { launch: 11, position: 1, .. })));
        Ok(())
    });
}

#[test]
fn a_thousand_launches_with_ten_changed_cost_nine_graph_launches_and_ten_updates() {
    on_sim(0, |sim| {
        let rig = Rig::new()?;
        let all = rig.words(1000)?;
        let fill = |at: usize| Ok(rig.fill(&all.slice(4 * at..4 * at + 4)?, 1));
        let mut step = rig.executor((0..1000).map(fill).collect::<Result<_>>()?)?;
        step.execute([])?;
        let names = ["cuGraphLaunch", "cuGraphExecKernelNodeSetParams", "cuLaunchKernel"];
        let before = names.map(|name| sim.calls(name));
        // Each changed launch is updated twice over, and ten more are given the value they have.
        let updates = |at| {
            let dims = Update::dims(at, Default::default());
            [Update::scalar(at, 1, 2u32), dims, Update::scalar(at + 1, 1, 1u32)]
        };
        step.execute((0..1000).step_by(100).flat_map(updates))?;
        assert_eq!([0, 1, 2].map(|at| sim.calls(names[at]) - before[at]), [9, 10, 0]);
        let wanted = (0..1000).map(|at| if at % 100 == 0 { 2 } else { 1 });
        assert!(rig.read(&all)?.into_iter().eq(wanted));
        Ok(())
    });
}

#[test]
fn arguments_are_checked_against_the_kernel_before_anything_runs() {
    on_sim(0, |sim| {
        let rig = Rig::new()?;
        let start = Launch::new(&rig.kernels.fill).write(&rig.words(1)?).scalar(0u32);
        for (launch, message) in [
            (start.clone(), "kernel `fill` takes 3 arguments, and was given 2"),
            (start.scalar(1usize).eager(), "argument 2 of kernel `fill` has 8 bytes, and needs 4"),
        ] {
            let error = rig.executor(vec![launch]).unwrap_err();
            assert_eq!(error.to_string(), format!("launch 0 cannot be recorded: {message}"));
        }
        assert_eq!(sim.calls("cuGraphCreate") + sim.calls("cuLaunchKernel"), 0);
        Ok(())
    });
}

#[test]
fn more_shared_memory_than_the_driver_allows_is_refused_before_anything_runs() {
    on_sim(0, |sim| {
        let rig = Rig::new()?;
        let (x, y) = (rig.words(1)?, rig.words(1)?);
        let mut step = rig.executor(vec![rig.fill(&x, 3).eager(), rig.fill(&y, 0)])?;
        let shared = |bytes| [Update::dims(1, WARP.with_shared_memory_bytes(bytes))];
        assert!(step.execute(shared(1 << 20)).is_err());
        assert_eq!((rig.read(&x)?, sim.take_violations().len()), (vec![0], 1));

        // The driver is asked only about more than it has allowed before.
        let num_graphs = sim.calls("cuGraphCreate");
        [64, 32, 64].into_iter().try_for_each(|bytes| step.execute(shared(bytes)))?;
        assert_eq!((rig.read(&y)?, sim.calls("cuGraphCreate")), (vec![64], num_graphs + 1));
        Ok(())
    });
}

#[test]
fn every_supported_driver_replays() {
    for version in [11_040, 12_000, 12_040, 13_000] {
        on_sim(version.into(), |sim| {
            sim.set_driver_version(version);
            let rig = Rig::new()?;
            let [replayed, eager, modelled] = trial(&rig, rig.backend(), 0)?.memories;
            assert!(replayed == modelled && eager == modelled);
            Ok(())
        });
    }
}

/// One failure at most is planned, so the second try must work.
macro_rules! retry {
    ($call:expr) => {
        retry!($call, $call)
    };
    ($call:expr, $again:expr) => {
        match $call {
            Ok(value) => value,
            Err(_) => $again?,
        }
    };
}

#[test]
fn whichever_call_fails_nothing_leaks_and_no_launch_or_update_is_lost() {
    let failed_calls = failing_each_call(|sim, failure| {
        sim.fail(failure);
        let rig = retry!(Rig::new());
        let (x, y, z) = (retry!(rig.words(1)), retry!(rig.words(1)), retry!(rig.words(1)));
        let pinned = retry!(rig.stream.device().alloc_pinned(4, "pinned"));
        // Running the first two again is harmless, but the graph must run exactly once.
        let launches = vec![
            Launch::memset(&z, 0),
            rig.fill(&x, 1).eager(),
            rig.mix(&x, &y, 1),
            Launch::copy(&y, &z),
            Launch::copy(&y, &pinned),
        ];
        let mut step: Executor = retry!(rig.executor(launches.clone()));
        retry!(step.execute([]));
        let (new_x, new_z) = (retry!(rig.words(1)), retry!(rig.words(1)));
        let rebinds = [(0, 0, &new_z), (1, 0, &new_x), (2, 0, &new_x), (3, 1, &new_z)];
        let rebinds = rebinds.map(|(launch, at, to)| Update::buffer(launch, at, to));
        let updates = rebinds.into_iter().chain([Update::scalar(2, 2, 5u32)]);
        drop((launches, x, new_x));
        retry!(step.execute(updates), step.execute([]));
        drop(step);
        assert_eq!(retry!(pinned.map(<[u32]>::to_vec)), [36]);
        assert_eq!([retry!(rig.read(&z)), retry!(rig.read(&new_z))], [[1], [36]]);
        Ok(())
    });
    assert!(failed_calls.len() >= 100, "only {failed_calls:?}");
}

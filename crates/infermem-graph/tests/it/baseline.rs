//! The calls that the executor makes to its back end.

use infermem_device::Error::Injected;
use infermem_device::Result;
use infermem_graph::{Changes, Dims, Error, GraphBackend, GraphBatchExecutor, Launch, Update};
use rstest::rstest;

#[derive(Clone, Debug, PartialEq)]
enum Call {
    Create(Vec<usize>),
    Update { graph: usize, node: usize, kernel: usize, positions: Vec<usize>, has_dims: bool },
    Exec(usize),
}

/// Logs every call. A kernel is its launch's index, and an instance is its graph's index.
#[derive(Default)]
struct Recorder {
    calls: Vec<Call>,
    failing_call: Option<usize>,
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

    fn create_graph(&mut self, first_launch: usize, launches: &[Launch<usize>]) -> Result<usize> {
        assert_eq!(*launches[0].kernel(), first_launch);
        self.log(Call::Create(launches.iter().map(|launch| *launch.kernel()).collect()))?;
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
            kernel: *launch.kernel(),
            positions,
            has_dims,
        })
    }

    fn exec_instance(&mut self, graph: &mut usize) -> Result<()> {
        self.log(Call::Exec(*graph))
    }
}

fn record(
    num_launches: usize,
    failing_call: Option<usize>,
) -> Result<GraphBatchExecutor<Recorder>, Error> {
    let launch = |index| Launch::new(&index).scalar(0).scalar(0).scalar(0);
    let backend = Recorder { calls: Vec::new(), failing_call };
    GraphBatchExecutor::new(backend, (0..num_launches).map(launch).collect())
}

fn update(graph: usize, node: usize, kernel: usize, positions: &[usize]) -> Call {
    Call::Update { graph, node, kernel, positions: positions.to_vec(), has_dims: false }
}

#[rstest]
#[case(512, 512, &[4, 4, 8, 16, 32, 64, 128, 256])]
#[case(334, 13, &[4, 4, 8, 16, 32, 64, 128, 78])]
#[case(812, 111, &[4, 4, 8, 16, 32, 64, 128, 256, 300])]
#[case(2, 0, &[2])]
#[case(1, 1, &[1])]
#[case(4, 3, &[4])]
#[case(7, 2, &[4, 3])]
#[case(8, 8, &[4, 4])]
#[case(0, 0, &[])]
fn each_graph_is_updated_and_then_launched_in_turn(
    #[case] num_launches: usize,
    #[case] num_updatable: usize,
    #[case] graph_lens: &[usize],
) {
    let (mut wanted, mut replay, mut start) = (Vec::new(), Vec::new(), 0);
    for (graph, len) in graph_lens.iter().enumerate() {
        wanted.push(Call::Create((start..start + len).collect()));
        let updated = start..num_updatable.min(start + len);
        replay.extend(updated.map(|launch| update(graph, launch - start, launch, &[0, 2])));
        replay.push(Call::Exec(graph));
        start += len;
    }

    let mut executor = record(num_launches, None).unwrap();
    assert!(executor.graphs().map(|run| run.len()).eq(graph_lens.iter().copied()));
    for value in [1, 2] {
        let entry = |launch| [2, 0].map(|position| Update::scalar(launch, position, value));
        executor.execute((0..num_updatable).rev().flat_map(entry)).unwrap();
        wanted.extend(replay.clone());
    }
    executor.execute([]).unwrap();
    wanted.extend((0..graph_lens.len()).map(Call::Exec));
    assert_eq!(executor.backend().calls, wanted);
}

#[test]
fn repeated_updates_of_one_launch_reach_the_back_end_once() {
    let mut executor = record(1, None).unwrap();
    let dims = Update::dims(0, Dims::new([2; 3], [1; 3]));
    executor.execute([Update::scalar(0, 1, 5), dims, Update::scalar(0, 1, 6)]).unwrap();
    let both = Call::Update { graph: 0, node: 0, kernel: 0, positions: vec![1], has_dims: true };
    assert_eq!(executor.backend().calls[1..], [both, Call::Exec(0)]);
}

#[rstest]
#[case(0, 0..4)]
#[case(2, 8..10)]
fn a_graph_that_cannot_be_created_is_an_error(
    #[case] failing: usize,
    #[case] run: std::ops::Range<usize>,
) {
    assert!(
        matches!(record(10, Some(failing)), Err(Error::Create { launches, .. }) if launches == run)
    );
}

#[test]
fn an_update_out_of_range_is_an_error_and_nothing_is_launched() {
    let mut executor = record(4, None).unwrap();
    let outcome = executor.execute([Update::scalar(0, 0, 1), Update::scalar(4, 0, 1)]);
    assert!(matches!(outcome, Err(Error::NoSuchLaunch { launch: 4, num_launches: 4 })));
    executor.execute([]).unwrap();
    assert_eq!(executor.backend().calls[1..], [Call::Exec(0)]);
}

#[test]
fn updates_that_the_back_end_missed_are_sent_by_the_next_call() {
    let mut executor = record(8, Some(4)).unwrap();
    let outcome = executor.execute([1, 5, 6].map(|launch| Update::scalar(launch, 0, 1)));
    assert!(matches!(outcome, Err(Error::Update { launch: 5, .. })));
    executor.execute([Update::scalar(6, 1, 1)]).unwrap();
    let first_call = [update(0, 1, 1, &[0]), Call::Exec(0)];
    let second_call =
        [Call::Exec(0), update(1, 1, 5, &[0]), update(1, 2, 6, &[0, 1]), Call::Exec(1)];
    assert_eq!(executor.backend().calls[2..], [&first_call[..], &second_call].concat());
}

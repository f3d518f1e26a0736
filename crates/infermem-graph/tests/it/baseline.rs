//! The calls that the executor makes to its back end.

use infermem_graph::{Dims, Error, GraphBatchExecutor, Launch, Partition, Update};
use rstest::rstest;

use crate::recorder::{Call, Recorder, UNCAPTURABLE};

fn record(
    num_launches: usize,
    failing_call: Option<usize>,
) -> Result<GraphBatchExecutor<Recorder>, Error> {
    let launch = |index| Launch::new(&index).scalar(0).scalar(0).scalar(0);
    let backend = Recorder { failing_call, ..Recorder::default() };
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
    assert!(matches!(outcome, Err(Error::NoSuchLaunch { launch: 4, num_launches: 4, .. })));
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

#[test]
fn only_values_that_changed_reach_the_back_end() {
    let launch =
        Launch::new(&0).scalar(1).scalar(f32::NAN).scalar(0.0f64).bytes(&[1, 2]).bytes(&[3]);
    let mut executor = GraphBatchExecutor::new(Recorder::default(), vec![launch]).unwrap();
    let there_and_back = [Update::scalar(0, 0, 2), Update::scalar(0, 0, 1)];
    let same = [
        Update::scalar(0, 1, f32::NAN),
        Update::bytes(0, 3, [1, 2]),
        Update::dims(0, Dims::default()),
    ];
    executor.execute(there_and_back.into_iter().chain(same)).unwrap();
    executor.execute([Update::scalar(0, 2, -0.0f64), Update::bytes(0, 4, [4])]).unwrap();
    let wanted = [Call::Exec(0), update(0, 0, 0, &[2, 4]), Call::Exec(0)];
    assert_eq!(executor.backend().calls[1..], wanted);

    let error = executor.execute([Update::bytes(0, 3, [1])]).unwrap_err().to_string();
    assert!(
        error.ends_with("a struct of 2 bytes, but the update is a struct of 1 bytes"),
        "{error}"
    );
}

#[rstest]
#[case(Partition::Doubling, &[4, 4, 8, 16, 32, 36])]
#[case(Partition::Capped { first: 3, max: 30 }, &[3, 6, 12, 24, 30, 25])]
#[case(Partition::Capped { first: 64, max: 40 }, &[40, 40, 20])]
#[case(Partition::Capped { first: 1, max: 1 }, &[1; 100])]
#[case(Partition::Capped { first: usize::MAX, max: usize::MAX }, &[100])]
#[case(Partition::Single, &[100])]
fn the_partition_sets_the_lengths(#[case] partition: Partition, #[case] graph_lens: &[usize]) {
    let launches = (0..100).map(|index| Launch::new(&index)).collect();
    let builder = GraphBatchExecutor::builder(Recorder::default()).partition(partition);
    let executor = builder.build(launches).unwrap();
    assert_eq!(Vec::from_iter(executor.graphs().map(|run| run.len())), graph_lens);
    assert!(executor.graphs().flatten().eq(0..100));
}

#[rstest]
fn a_partition_into_empty_graphs_is_an_error(#[values((0, 4), (4, 0))] lens: (usize, usize)) {
    let partition = Partition::Capped { first: lens.0, max: lens.1 };
    let builder = GraphBatchExecutor::builder(Recorder::default()).partition(partition);
    assert!(matches!(builder.build(vec![Launch::new(&0)]), Err(Error::EmptyPartition)));
}

#[test]
fn what_cannot_be_captured_runs_between_the_graphs() {
    let launch = |index| match (index, Launch::new(&index).scalar(0)) {
        (0 | 3, launch) => launch.eager(),
        (4 | 11, launch) => launch.with_dims(UNCAPTURABLE),
        (_, launch) => launch,
    };
    let mut executor =
        GraphBatchExecutor::new(Recorder::default(), (0..12).map(launch).collect()).unwrap();
    assert!(executor.graphs().eq([1..3, 5..9, 9..11]));
    executor.execute([3, 6].map(|launch| Update::scalar(launch, 0, 1))).unwrap();
    use Call::{Eager, Exec};
    let wanted =
        [Eager(0), Exec(0), Eager(3), Eager(4), update(1, 1, 6, &[0]), Exec(1), Exec(2), Eager(11)];
    assert_eq!(executor.backend().calls[3..], wanted);
}

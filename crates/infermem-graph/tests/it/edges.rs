//! The order among a graph's nodes, and the rebindings that it allows.

use infermem_device::{Access, Buffer, Device};
use infermem_graph::{Error, GraphBatchExecutor, Launch, Partition, Update};

use crate::recorder::{Recorder, UNCAPTURABLE};

fn one_graph(launches: Vec<Launch<usize>>, in_order: bool) -> GraphBatchExecutor<Recorder> {
    let builder = GraphBatchExecutor::builder(Recorder::default()).partition(Partition::Single);
    builder.in_order(in_order).build(launches).unwrap()
}

/// Launch 0 writes the whole of `x`, 1 and 2 each read a half, and 3 reads what those wrote.
fn diamond(in_order: bool) -> ([Buffer; 3], GraphBatchExecutor<Recorder>) {
    let device = Device::host();
    let [x, y, spare] = ["x", "y", "spare"].map(|label| device.alloc(8, label).unwrap());
    let half = |buffer: &Buffer, start| buffer.slice(start..start + 4).unwrap();
    let launches = vec![
        Launch::new(&0).write(&x),
        Launch::new(&1).read(&half(&x, 0)).write(&half(&y, 0)),
        Launch::new(&2).read(&half(&x, 4)).write(&half(&y, 4)),
        Launch::new(&3).read(&y).write(&x),
    ];
    ([x, y, spare], one_graph(launches, in_order))
}

#[test]
fn launches_that_share_no_written_byte_have_no_edge() {
    assert_eq!(diamond(false).1.backend().waits, [vec![], vec![0], vec![0], vec![2, 1]]);
    assert_eq!(diamond(true).1.backend().waits, [vec![], vec![0], vec![1], vec![2]]);
}

#[test]
fn a_rebinding_that_needs_a_missing_edge_is_refused() {
    let ([x, y, spare], mut executor) = diamond(false);
    let feed_forward = Update::buffer(2, 0, &y.slice(..4).unwrap());
    assert!(matches!(
        executor.execute([feed_forward.clone()]),
        Err(Error::Unordered { launch: 2, position: 0, other_launch: 1, other_position: 1, .. })
    ));
    assert_eq!(executor.backend().calls.len(), 1);
    // It is fine once the writer has moved away in the same call, as is any sharing of reads.
    executor.execute([feed_forward, Update::buffer(1, 1, &spare)]).unwrap();
    executor.execute([1, 2].map(|launch| Update::buffer(launch, 0, &x))).unwrap();

    let ([_, y, _], mut executor) = diamond(true);
    executor.execute([Update::buffer(2, 0, &y.slice(..4).unwrap())]).unwrap();
}

#[test]
fn a_node_is_not_updated_to_what_its_back_end_cannot_capture() {
    let (_, mut executor) = diamond(false);
    let error = executor.execute([Update::dims(2, UNCAPTURABLE)]).unwrap_err();
    assert!(error.to_string().starts_with("launch 2 cannot take its update"), "{error}");
    assert_eq!(executor.backend().calls.len(), 1);
    assert_ne!(executor.launches()[2].dims(), UNCAPTURABLE);
}

fn share_a_written_byte(a: &Launch<usize>, b: &Launch<usize>) -> bool {
    let spans = |launch: &Launch<usize>| {
        Vec::from_iter(launch.args().iter().filter_map(|arg| arg.as_buffer()).map(
            |(buffer, access)| {
                (buffer.address()..buffer.address() + buffer.len_bytes(), access == Access::Write)
            },
        ))
    };
    spans(a).iter().any(|(a, a_writes)| {
        spans(b)
            .iter()
            .any(|(b, b_writes)| (*a_writes || *b_writes) && a.clone().any(|at| b.contains(&at)))
    })
}

#[test]
fn random_programs_get_exactly_the_order_and_the_rebindings_that_their_bytes_allow() {
    let (mut num_allowed, mut num_refused) = (0, 0);
    for (seed, len, memory_bytes) in [(0, 40, 16), (1, 100, 64), (2, 256, 900), (3, 530, 300)] {
        let mut rng = fastrand::Rng::with_seed(seed);
        let memory = Device::host().alloc(memory_bytes + 3, "memory").unwrap();
        let piece = |rng: &mut fastrand::Rng| {
            let start = rng.usize(..memory_bytes);
            memory.slice(start..start + 3).unwrap()
        };
        let launches = Vec::from_iter((0..len).map(|index| match rng.bool() {
            true => Launch::new(&index).read(&piece(&mut rng)),
            false => Launch::new(&index).write(&piece(&mut rng)),
        }));
        let mut executor = one_graph(launches.clone(), false);

        // `follows[b][a]` says that there is a path from `a` to `b`.
        let mut follows: Vec<Vec<bool>> = Vec::new();
        for (b, waits) in executor.backend().waits.iter().enumerate() {
            let row =
                Vec::from_iter((0..len).map(|a| waits.iter().any(|&w| w == a || follows[w][a])));
            for a in 0..b {
                assert!(row[a] || !share_a_written_byte(&launches[a], &launches[b]), "{a} {b}");
            }
            for &a in waits {
                let is_barrier = a == 256 || a == 512 || b == 256 || b == 512;
                assert!(is_barrier || share_a_written_byte(&launches[a], &launches[b]), "{a} {b}");
                assert!(!waits.iter().any(|&w| follows[w][a]), "{a} to {b} is implied");
            }
            follows.push(row);
        }

        for _ in 0..60 {
            let (index, buffer) = (rng.usize(..len), piece(&mut rng));
            let rebound = match launches[index].args()[0].as_buffer() {
                Some((_, Access::Read)) => Launch::new(&index).read(&buffer),
                _ => Launch::new(&index).write(&buffer),
            };
            let races = executor.launches().iter().enumerate().any(|(other, launch)| {
                let is_ordered = other == index || follows[index][other] || follows[other][index];
                !is_ordered && share_a_written_byte(&rebound, launch)
            });
            let outcome = executor.execute([Update::buffer(index, 0, &buffer)]);
            assert_eq!(outcome.is_err(), races, "seed {seed}: {outcome:?}");
            *if races { &mut num_refused } else { &mut num_allowed } += 1;
        }
    }
    assert!(num_allowed > 30 && num_refused > 30, "{num_allowed} and {num_refused}");
}

use std::panic::{AssertUnwindSafe, catch_unwind};

use infermem_device::{Device, Stream, StreamMode, TypedBuffer};
use infermem_graph::{Error, GraphBatchExecutor, HostGraphs, Launch, MAX_ARGS, Update};

use crate::{Outcome, mix};

/// One launch of `mix`, with `x` = [1, 2], a bias of 10, and `y` = [0, 0].
fn setup() -> (Stream, TypedBuffer<u32>, TypedBuffer<u32>, GraphBatchExecutor) {
    let stream = Device::host().stream(StreamMode::Inline).unwrap();
    let [x, y] = ["x", "y"].map(|label| stream.device().alloc_typed(2, label).unwrap());
    x.upload(&stream, &[1, 2]).unwrap();
    let launch = Launch::new(&mix()).read(&x).scalar(10u32).write(&y);
    let executor = GraphBatchExecutor::new(HostGraphs::new(&stream), vec![launch]).unwrap();
    (stream, x, y, executor)
}

#[test]
fn a_bad_update_names_its_cause_and_undoes_the_good_ones() -> Outcome {
    let (stream, x, y, mut executor) = setup();
    let (other, foreign) = (stream.device().alloc(8, "other")?, Device::host().alloc(8, "far")?);
    for (bad, message) in [
        (Update::scalar(1, 1, 0u32), "launch 1 is out of range: 1 were recorded"),
        (Update::scalar(0, 3, 0u32), "launch 0 has no argument 3: it has 3"),
        (Update::buffer(0, usize::MAX, &x), "launch 0 has no argument"),
        (
            Update::scalar(0, 1, 0i32),
            "is a scalar of type u32, but the update is a scalar of type i32",
        ),
        (Update::scalar(0, 0, 0u32), "is a buffer, but the update is a scalar"),
        (Update::buffer(0, 1, &x), "but the update is a buffer"),
        (Update::buffer(0, 0, &*x.slice(..1)?), "argument 0 of launch 0 needs 8 bytes, but got 4"),
        (Update::buffer(0, 2, &x), "arguments 0 and 2 of launch 0 overlap"),
        (Update::buffer(0, 0, &foreign), "buffer `far` belongs to another device"),
    ] {
        let good = [
            Update::scalar(0, 1, 98u32),
            Update::scalar(0, 1, 99u32),
            Update::buffer(0, 2, &other),
        ];
        let error = executor.execute(good.into_iter().chain([bad])).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
    assert!(other.is_unique());
    // The executor and the back end each hold the arguments, so both copies are run.
    let restored = executor.launches()[0].clone();
    GraphBatchExecutor::new(HostGraphs::new(&stream), vec![restored])?.execute([])?;
    assert_eq!(y.to_vec(&stream)?, [11, 12]);
    executor.execute([])?;
    assert_eq!(y.to_vec(&stream)?, [44, 48]);
    Ok(())
}

#[test]
fn one_call_can_exchange_an_input_and_an_output() -> Outcome {
    let (stream, x, y, mut executor) = setup();
    executor.execute([Update::buffer(0, 0, &y), Update::buffer(0, 2, &x)])?;
    assert_eq!((x.to_vec(&stream)?, y.to_vec(&stream)?), (vec![13, 16], vec![0, 0]));
    Ok(())
}

#[test]
fn the_recorded_length_stays_the_minimum_after_a_longer_buffer() -> Outcome {
    let (stream, _x, y, mut executor) = setup();
    let long = stream.device().alloc(64, "long")?;
    executor.execute([Update::buffer(0, 2, &long)])?;
    assert!(y.is_unique() && !long.is_unique());
    executor.execute([Update::buffer(0, 2, &y)])?;
    assert_eq!(y.to_vec(&stream)?, [11, 12]);
    Ok(())
}

#[test]
fn updates_from_an_iterator_that_panics_are_not_applied() -> Outcome {
    let (stream, _x, y, mut executor) = setup();
    let updates = (0..2).map(|index| Update::scalar(0, 1, [99u32][index..][0]));
    assert!(catch_unwind(AssertUnwindSafe(|| executor.execute(updates))).is_err());
    executor.execute([])?;
    assert_eq!(y.to_vec(&stream)?, [11, 12]);
    Ok(())
}

#[test]
fn a_bad_launch_is_refused_when_it_is_recorded() -> Outcome {
    let (stream, x, y, _) = setup();
    let fine = Launch::new(&mix()).read(&x).read(&x).write(&y);
    let record = |bad| GraphBatchExecutor::new(HostGraphs::new(&stream), vec![fine.clone(), bad]);
    let aliased = record(fine.clone().scalar(0).read(&*y.slice(1..)?));
    assert!(matches!(aliased, Err(Error::Aliased { launch: 1, first: 2, second: 4, .. })));
    let foreign = record(fine.clone().read(&Device::host().alloc(8, "far")?));
    assert!(matches!(foreign, Err(Error::BadBuffer { launch: 1, position: 3, .. })));
    let longest = (3..MAX_ARGS).fold(fine.clone(), |launch, _| launch.scalar(0));
    record(longest.clone())?;
    assert!(matches!(
        record(longest.scalar(0)),
        Err(Error::TooManyArgs { launch: 1, num_args: 65, .. })
    ));
    Ok(())
}

//! The mode that compares replay with eager execution.

use std::sync::atomic::{AtomicU32, Ordering};

use infermem_device::{Device, StreamMode};
use infermem_graph::{Error, GraphBatchExecutor, HostGraphs, HostKernel, Launch, Update};
use rstest::rstest;

use crate::recorder::Recorder;
use crate::{Outcome, mix};

#[rstest]
fn a_checked_step_has_its_effect_once(
    #[values(StreamMode::Inline, StreamMode::Queued)] mode: StreamMode,
) -> Outcome {
    let stream = Device::host().stream(mode)?;
    let [x, y] = ["x", "y"].map(|label| stream.device().alloc_typed::<u32>(2, label).unwrap());
    let launches = vec![
        Launch::new(&mix()).read(&x).scalar(1u32).write(&y),
        Launch::copy(&*y.slice(1..)?, &x).eager(),
        Launch::memset(&*y.slice(..1)?, 0),
    ];
    let builder = GraphBatchExecutor::builder(HostGraphs::new(&stream)).checking(true);
    let mut executor = builder.build(launches)?;
    executor.execute([])?;
    assert_eq!((x.to_vec(&stream)?, y.to_vec(&stream)?), (vec![1, 0], vec![0, 1]));
    executor.execute([Update::scalar(0, 1, 5u32), Update::scalar(2, 1, 1u8)])?;
    assert_eq!((x.to_vec(&stream)?, y.to_vec(&stream)?), (vec![8, 0], vec![0x0101_0101, 8]));
    Ok(())
}

#[test]
fn a_difference_names_the_launch_that_wrote_it() -> Outcome {
    let count = AtomicU32::new(0);
    let stateful = HostKernel::new("stateful", move |args| {
        args.get::<&mut [u32]>(0)?[1] = count.fetch_add(1, Ordering::Relaxed);
        Ok(())
    });
    let stream = Device::host().stream(StreamMode::Inline)?;
    let x = stream.device().alloc(16, "x")?;
    let launches = vec![Launch::memset(&x, 9), Launch::new(&stateful).write(&x.slice(8..)?)];
    let builder = GraphBatchExecutor::builder(HostGraphs::new(&stream)).checking(true);
    let outcome = builder.build(launches)?.execute([]);
    assert!(matches!(
        outcome,
        Err(Error::Mismatch { launch: 1, position: 0, offset_bytes: 4, .. })
    ));
    Ok(())
}

#[rstest]
fn a_kernel_that_fails_in_a_checked_step_is_named(
    #[values(StreamMode::Inline, StreamMode::Queued)] mode: StreamMode,
) -> Outcome {
    let stream = Device::host().stream(mode)?;
    let failing = HostKernel::new("failing", |_| Err("no such layer".into()));
    let launches = vec![Launch::new(&failing).write(&stream.device().alloc(4, "x")?)];
    let builder = GraphBatchExecutor::builder(HostGraphs::new(&stream)).checking(true);
    let error = builder.build(launches)?.execute([]).unwrap_err();
    assert!(error.kernel_error().is_some_and(|kernel| kernel.to_string().contains("failing")));
    Ok(())
}

#[test]
fn checking_with_no_stream_is_an_error() -> Outcome {
    let builder = GraphBatchExecutor::builder(Recorder::default()).checking(true);
    assert!(matches!(builder.build(vec![Launch::new(&0)])?.execute([]), Err(Error::Check(_))));
    Ok(())
}

use std::thread;

use infermem_device::StreamMode::{self, Inline, Queued};
use infermem_device::{Device, FaultSite, Faulty, HostBackend, Tracked};
use infermem_graph::{
    Dims, GraphBatchExecutor, HostGraphs, HostKernel, KernelError, Launch, Update,
};
use rstest::rstest;

use crate::{Outcome, mix, mixed};

/// The queued stream is held throughout, so every update is made with all earlier launches waiting.
#[rstest]
fn replay_equals_a_plain_loop_for_random_programs(
    #[values(Inline, Queued)] mode: StreamMode,
) -> Outcome {
    for seed in 0..20 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let stream = Device::host().stream(mode)?;
        let mut model = [1, 2, 3, 4, 5, 6];
        let memory = stream.device().alloc_typed::<u32>(6, "cells")?;
        memory.upload(&stream, &model)?;
        let cell = |index| memory.slice(index..=index).unwrap();
        let random_step = |rng: &mut fastrand::Rng| {
            let x = rng.usize(..6);
            (x, rng.u32(..), (x + rng.usize(1..6)) % 6)
        };

        let mut steps = Vec::from_iter((0..rng.usize(1..70)).map(|_| random_step(&mut rng)));
        let launch = |&(x, bias, y): &(usize, u32, usize)| {
            Launch::new(&mix()).read(&cell(x)).scalar(bias).write(&cell(y))
        };
        let launches = steps.iter().map(launch).collect();
        let mut executor =
            GraphBatchExecutor::builder(HostGraphs::new(&stream)).in_order(true).build(launches)?;
        let hold = (mode == Queued).then(|| stream.hold()).transpose()?;
        for _ in 0..10 {
            let mut updates = Vec::new();
            for _ in 0..rng.usize(..8) {
                let (launch, step @ (x, bias, y)) =
                    (rng.usize(..steps.len()), random_step(&mut rng));
                steps[launch] = step;
                updates.push(Update::buffer(launch, 0, &cell(x)));
                updates.push(Update::scalar(launch, 1, bias));
                updates.push(Update::buffer(launch, 2, &cell(y)));
            }
            executor.execute(updates)?;
            steps.iter().for_each(|&(x, bias, y)| model[y] = mixed(model[x], bias, model[y]));
        }
        drop(hold);
        assert_eq!(memory.to_vec(&stream)?, model, "seed {seed}");
    }
    Ok(())
}

#[test]
fn queued_launches_keep_their_buffers_alive_after_a_rebind_and_a_drop() -> Outcome {
    let tracked = Tracked::new(HostBackend::new());
    let device = Device::new(tracked.clone());
    let (stream, y) = (device.stream(Queued)?, device.alloc_typed::<u32>(1, "y")?);
    let launch = Launch::new(&mix()).read(&device.alloc(4, "old")?).scalar(1u32).write(&y);
    let mut executor = GraphBatchExecutor::new(HostGraphs::new(&stream), vec![launch])?;
    let hold = stream.hold()?;
    executor.execute([])?;
    executor.execute([Update::buffer(0, 0, &device.alloc(4, "new")?)])?;
    drop(executor);
    assert_eq!(tracked.stats().num_live, 3);
    drop(hold);
    assert_eq!((y.to_vec(&stream)?, tracked.stats().num_live), (vec![4], 1));
    Ok(())
}

#[rstest]
fn an_update_survives_a_launch_that_the_stream_refused(
    #[values(Inline, Queued)] mode: StreamMode,
) -> Outcome {
    let faulty = Faulty::new(HostBackend::new());
    let device = Device::new(faulty.clone());
    let (stream, y) = (device.stream(mode)?, device.alloc_typed::<u32>(1, "y")?);
    let launch = Launch::new(&mix()).read(&device.alloc(4, "x")?).scalar(1u32).write(&y);
    let mut executor = GraphBatchExecutor::new(HostGraphs::new(&stream), vec![launch])?;
    faulty.fail_nth(FaultSite::Submit, 0);
    assert!(executor.execute([Update::scalar(0, 1, 2u32)]).is_err());
    executor.execute([])?;
    executor.execute([Update::scalar(0, 1, 1u32)])?;
    assert_eq!(y.to_vec(&stream)?, [7]);
    Ok(())
}

#[rstest]
#[case::error(1, "refused")]
#[case::panic(2, "out of luck")]
fn a_failed_kernel_is_named_and_the_graph_can_run_again(
    #[case] trouble: i32,
    #[case] message: &str,
    #[values(Inline, Queued)] mode: StreamMode,
) -> Outcome {
    let count = HostKernel::new("count", |args| match args.unpack::<(&mut [u32], i32)>()? {
        (_, 1) => Err("refused".into()),
        (_, 2) => panic!("out of luck"),
        (count, _) => {
            count[0] += 1;
            Ok(())
        }
    });
    let stream = Device::host().stream(mode)?;
    let total = stream.device().alloc_typed::<u32>(1, "total")?;
    let launches = vec![Launch::new(&count).write(&total).scalar(0); 8];
    let mut executor = GraphBatchExecutor::new(HostGraphs::new(&stream), launches)?;

    let outcomes = (executor.execute([Update::scalar(5, 1, trouble)]), stream.synchronize());
    let failure = match (mode, &outcomes) {
        (Inline, (Err(error), Ok(()))) => error.kernel_error(),
        (Queued, (Ok(()), Err(error))) => KernelError::find(error),
        _ => None,
    };
    let failure = failure.unwrap_or_else(|| panic!("{outcomes:?}"));
    assert_eq!((failure.launch, &*failure.kernel), (5, "count"));
    assert!(failure.to_string().contains(message), "{failure}");
    executor.execute([Update::scalar(5, 1, 0)])?;
    assert_eq!(total.to_vec(&stream)?, [5 + 8]);
    Ok(())
}

#[test]
fn a_kernel_that_misreads_its_arguments_gets_an_error() -> Outcome {
    let probe = HostKernel::new("probe", |args| {
        args.get::<&mut [u16]>(2)?;
        for (error, message) in [
            (
                args.get::<u32>(0).err(),
                "is a scalar of type i32, but the kernel takes a scalar of type u32",
            ),
            (args.get::<&[u8]>(0).err(), "but the kernel takes a buffer"),
            (args.get::<&mut [u8]>(1).err(), "argument 1: no write view"),
            (args.get::<&[u32]>(1).err(), "not whole, aligned uint32"),
            (args.get::<&mut [u16]>(2).err(), "argument 2: no write view"),
            (args.get::<i32>(3).err(), "takes 4 arguments, but the launch has 3"),
            (args.unpack::<(i32, &[u8])>().err(), "takes 2 arguments, but the launch has 3"),
        ] {
            assert!(
                error.as_ref().is_some_and(|error| error.to_string().contains(message)),
                "{error:?}"
            );
        }
        Ok(())
    });
    let device = Device::host();
    let launch =
        Launch::new(&probe).scalar(1).read(&device.alloc(6, "x")?).write(&device.alloc(6, "y")?);
    Ok(GraphBatchExecutor::new(HostGraphs::new(&device.stream(Inline)?), vec![launch])?
        .execute([])?)
}

#[rstest]
fn a_kernel_can_read_its_dimensions_and_share_its_slices_among_threads(
    #[values(Inline, Queued)] mode: StreamMode,
) -> Outcome {
    let fill = HostKernel::new("fill", |args| {
        let ((out,), width) = (args.unpack::<(&mut [u32],)>()?, args.dims().grid[0]);
        thread::scope(|scope| {
            for cell in out {
                scope.spawn(move || *cell += width);
            }
        });
        Ok(())
    });
    let stream = Device::host().stream(mode)?;
    let out = stream.device().alloc_typed::<u32>(2, "out")?;
    let launch = Launch::new(&fill).write(&out).with_dims(Dims::new([3, 1, 1], [1; 3]));
    let mut executor = GraphBatchExecutor::new(HostGraphs::new(&stream), vec![launch])?;
    executor.execute([])?;
    executor.execute([Update::dims(0, Dims::new([40, 1, 1], [1; 3]))])?;
    assert_eq!(out.to_vec(&stream)?, [43, 43]);
    Ok(())
}

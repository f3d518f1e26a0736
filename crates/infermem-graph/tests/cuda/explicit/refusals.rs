//! Bad launches and updates.

use infermem_device::{Device, Error as Cause, StreamMode};
use infermem_graph::{CudaGraphs, Dims, Error, Launch, Update};
use rstest::rstest;

use super::{Executor, Rig};

#[test]
fn dimensions_that_no_gpu_takes_are_refused_when_recorded() {
    Rig::on_gpu(1, |rig| {
        let fill = rig.fill(&rig.words(1)?, 0);
        for (grid, block) in [
            ([0, 1, 1], [1; 3]),
            ([1, 65_536, 1], [1; 3]),
            ([1; 3], [33, 32, 1]),
            ([1; 3], [!0; 3]),
        ] {
            let bad = fill.clone().with_dims(Dims::new(grid, block));
            let error = rig.executor(vec![fill.clone(), bad]).unwrap_err();
            assert!(matches!(
                error,
                Error::BadLaunch { launch: 1, cause: Cause::BadDims { .. }, .. }
            ));
        }
        Ok(())
    });
}

#[rstest]
fn an_update_that_a_launch_cannot_take_changes_nothing(#[values(false, true)] is_eager: bool) {
    Rig::on_gpu(2, |rig| {
        let (x, y) = (rig.words(1)?, rig.words(1)?);
        let pinned = rig.stream.device().alloc_pinned(4, "pinned")?;
        let last = if is_eager { rig.fill(&y, 0).eager() } else { rig.fill(&y, 0) };
        // Running the first launch would show that a later one was refused too late.
        let first = rig.fill(&x, 3).eager();
        let mut step =
            rig.executor(vec![first, Launch::memset(&y, 1), Launch::copy(&x, &y), last])?;
        for (update, cause) in [
            (Update::dims(3, Dims::new([0; 3], [1; 3])), "cannot be launched as [0, 0, 0] blocks"),
            (Update::buffer(1, 0, &pinned), "type of memory"),
            (Update::buffer(2, 0, &pinned), "type of memory"),
            (Update::buffer(2, 1, &pinned), "type of memory"),
        ] {
            let error = step.execute([Update::scalar(0, 1, 4u32), update]).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
            assert_eq!(rig.read(&x)?, [0]);
        }
        step.execute([Update::buffer(3, 0, &pinned)])?;
        assert_eq!(rig.read(&y)?, [3]);
        Ok(())
    });
}

#[test]
fn an_eager_copy_may_change_its_type_of_memory() {
    Rig::on_gpu(2, |rig| {
        let (x, pinned) = (rig.words(1)?, rig.stream.device().alloc_pinned(4, "pinned")?);
        let copy = Launch::copy(&x, &rig.words(1)?).eager();
        rig.executor(vec![rig.fill(&x, 3), copy])?.execute([Update::buffer(1, 1, &pinned)])?;
        assert_eq!(rig.read(&pinned)?, [3]);
        Ok(())
    });
}

#[test]
fn what_belongs_to_another_device_is_refused() {
    Rig::on_gpu(1, |rig| {
        let other = Rig::new()?;
        let (own, foreign) = (rig.words(1)?, other.words(1)?);
        let error = rig.executor(vec![other.fill(&own, 0)]).unwrap_err();
        assert!(matches!(error, Error::BadLaunch { cause: Cause::ForeignKernel { .. }, .. }));
        let mut step = rig.executor(vec![rig.fill(&own, 0)])?;
        let error = step.execute([Update::buffer(0, 0, &foreign)]).unwrap_err();
        assert!(matches!(error, Error::BadBuffer { cause: Cause::ForeignBuffer { .. }, .. }));
        Ok(())
    });
}

#[test]
fn a_stream_of_the_host_is_refused() {
    let stream = Device::host().stream(StreamMode::Inline).unwrap();
    let clear = Launch::memset(&stream.device().alloc(4, "x").unwrap(), 0);
    // SAFETY: the only launch is a memset, and the contract is about kernels.
    let error = Executor::new(unsafe { CudaGraphs::new(&stream) }, vec![clear]).unwrap_err();
    assert!(error.to_string().ends_with("CUDA on this device is not supported"), "{error}");
}

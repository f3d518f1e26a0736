//! Bad launches and updates.

use infermem_device::{Device, Error as Cause, StreamMode};
use infermem_graph::{CudaGraphs, Dims, Error, Launch, Update};

use super::{Executor, Rig};
use crate::on_gpu;

#[test]
fn dimensions_that_no_gpu_takes_are_refused_when_recorded() {
    on_gpu(1, || {
        let rig = Rig::new()?;
        let fill = rig.fill(&rig.words(1)?, 0);
        for (grid, block) in [
            ([0, 1, 1], [1; 3]),
            ([1, 65_536, 1], [1; 3]),
            ([1; 3], [33, 32, 1]),
            ([1; 3], [!0; 3]),
        ] {
            let bad = fill.clone().with_dims(Dims::new(grid, block));
            let error = rig.executor(vec![fill.clone(), bad]).unwrap_err();
            assert!(matches!(error, Error::BadLaunch { launch: 1, cause: Cause::BadDims { .. } }));
        }
        Ok(())
    });
}

#[test]
fn an_update_that_a_node_cannot_take_can_be_put_right() {
    on_gpu(2, || {
        let rig = Rig::new()?;
        let (x, y) = (rig.words(1)?, rig.words(1)?);
        let pinned = rig.stream.device().alloc_pinned(4, "pinned")?;
        let mut step = rig.executor(vec![rig.fill(&x, 3), Launch::copy(&x, &y)])?;
        let error = step.execute([Update::dims(0, Dims::new([0; 3], [1; 3]))]).unwrap_err();
        assert!(error.to_string().contains("`fill` cannot be launched as [0, 0, 0] blocks"));
        let updates = [Update::dims(0, Dims::default()), Update::buffer(1, 1, &pinned)];
        assert!(step.execute(updates).unwrap_err().to_string().contains("type of memory"));
        assert_eq!(rig.read(&x)?, [0]);
        step.execute([Update::dims(0, Dims::default()), Update::buffer(1, 1, &y)])?;
        assert_eq!(rig.read(&y)?, [3]);
        Ok(())
    });
}

#[test]
fn what_belongs_to_another_device_is_refused() {
    on_gpu(1, || {
        let (rig, other) = (Rig::new()?, Rig::new()?);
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
    // SAFETY: there is no kernel.
    let error = Executor::new(unsafe { CudaGraphs::new(&stream) }, vec![clear]).unwrap_err();
    assert!(error.to_string().ends_with("CUDA on this device is not supported"), "{error}");
}

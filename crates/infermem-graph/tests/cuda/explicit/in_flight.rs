//! What happens to launches that are still queued.

use std::ffi::CString;
use std::sync::Arc;

use infermem_device::cuda::Kernel;
use infermem_device::cuda::cudarc::driver::result::{ctx, module};
use infermem_graph::{Launch, Update};

use super::{Rig, WARP};
use crate::kernels::PTX;

#[test]
fn an_update_does_not_reach_a_queued_launch() {
    Rig::on_gpu(4, |rig| {
        let (x, first, second) = (rig.words(1)?, rig.words(1)?, rig.words(1)?);
        let mut step = rig.executor(vec![rig.fill(&x, 1), Launch::copy(&x, &first)])?;
        let hold = rig.stream.hold()?;
        step.execute([])?;
        step.execute([Update::scalar(0, 1, 2u32), Update::buffer(1, 1, &second)])?;
        drop(hold);
        assert_eq!([rig.read(&first)?, rig.read(&second)?], [[1], [2]]);
        Ok(())
    });
}

#[test]
fn a_replaced_buffer_lives_until_the_earlier_launches_are_done_and_no_longer() {
    Rig::on_gpu(4, |rig| {
        let (old, new, y) = (rig.words(1)?, rig.words(1)?, rig.words(1)?);
        rig.stream.upload(&[5u32], &old)?;
        rig.stream.synchronize()?;
        let mut step = rig.executor(vec![rig.mix(&old, &y, 1)])?;
        let hold = rig.stream.hold()?;
        step.execute([])?;
        let first_is_done = rig.stream.record()?;
        let second_hold = rig.stream.hold()?;
        step.execute([Update::buffer(0, 0, &new)])?;
        drop((old, new));
        assert_eq!(rig.tracked.stats().num_live, 3);
        drop(hold);
        first_is_done.synchronize()?;
        assert_eq!(rig.tracked.stats().num_live, 2);
        drop(second_hold);
        assert_eq!(rig.read(&y)?, [5 * 31]);
        Ok(())
    });
}

#[test]
fn a_dropped_executor_keeps_its_buffers_and_module_until_its_launches_are_done() {
    for (is_held, is_eager) in [(true, false), (true, true), (false, false), (false, true)] {
        Rig::on_gpu(8, |rig| {
            let (x, y) = (rig.words(1)?, rig.words(1)?);
            let launches = [rig.fill(&x, 3), rig.mix(&x, &y, 2)];
            let launches = launches.map(|one| if is_eager { one.eager() } else { one });
            let mut step = rig.executor(launches.into())?;
            let hold = is_held.then(|| rig.stream.hold()).transpose()?;
            step.execute([])?;
            let Rig { stream, kernels, tracked } = rig;
            drop((step, kernels, x));
            assert!(!is_held || tracked.stats().num_live == 2);
            drop(hold);
            assert_eq!(y.typed::<u32>()?.to_vec(&stream)?, [6]);
            assert_eq!(tracked.stats().num_live, 1);
            Ok(())
        });
    }
}

#[test]
fn everything_can_be_dropped_in_flight() {
    Rig::on_gpu(16, |rig| {
        let pinned = rig.stream.device().alloc_pinned(4, "pinned")?;
        let x = rig.words(1)?;
        rig.executor(vec![rig.fill(&x, 3), Launch::copy(&x, &pinned)])?.execute([])?;
        drop((rig, x));
        assert_eq!(pinned.map(<[u32]>::to_vec)?, [3]);
        Ok(())
    });
}

#[test]
fn views_of_pinned_memory_wait_for_the_launches_that_touch_it() {
    for is_eager in [false, true] {
        Rig::on_gpu(16, |rig| {
            let pinned = || rig.stream.device().alloc_pinned(4, "pinned");
            let (input, outputs) = (pinned()?, [pinned()?, pinned()?]);
            let mix = rig.mix(&input, &outputs[0], 1);
            let mut step = rig.executor(vec![if is_eager { mix.eager() } else { mix }])?;
            for (value, output) in [7, 8].into_iter().zip(&outputs) {
                input.map_mut(|words: &mut [u32]| words[0] = value)?;
                step.execute([Update::buffer(0, 1, output)])?;
            }
            assert_eq!(outputs[1].map(<[u32]>::to_vec)?, [8]);
            assert_eq!(outputs[0].map(<[u32]>::to_vec)?, [7]);
            Ok(())
        });
    }
}

#[test]
fn an_engines_function_keeps_its_owner_until_the_launch_is_done() {
    Rig::on_gpu(4, |rig| {
        let (device, x, owner) = (rig.stream.device(), rig.words(2)?, Arc::new(()));
        // SAFETY: the module is loaded in the device's context, and unloaded after the launch.
        unsafe {
            ctx::set_current(device.cuda_context().ok_or("no context")?.cast())?;
            let loaded = module::load_data(CString::new(PTX)?.as_ptr().cast())?;
            let function = module::get_function(loaded, c"fill".into())?;
            let fill = Kernel::from_raw(device, "fill", function.cast(), Arc::clone(&owner))?;
            let launch = Launch::new(&fill).write(&x).scalar(4u32).scalar(2u32).with_dims(WARP);
            let mut step = rig.executor(vec![launch])?;
            let hold = rig.stream.hold()?;
            step.execute([])?;
            drop((step, fill));
            assert_eq!(Arc::strong_count(&owner), 2);
            drop(hold);
            assert_eq!((rig.read(&x)?, Arc::strong_count(&owner)), (vec![4, 5], 1));
            module::unload(loaded)?;
            Ok(ctx::set_current(std::ptr::null_mut())?)
        }
    });
}

//! Captures that end badly.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use infermem_device::cuda::cudarc::driver::result;
use infermem_graph::capture::Error;
use rstest::rstest;

use super::{PADDING, Rig, capture};

#[rstest]
fn an_error_or_a_panic_leaves_the_stream_the_cache_and_the_allocator_working(
    #[values(false, true)] panics: bool,
    #[values(false, true)] is_in_the_capture: bool,
) {
    Rig::on_gpu(4, |rig| {
        let state = rig.device.alloc_typed::<u32>(2, "state")?;
        let mut graphs = rig.builder(&[1, 2]).state(&state).build()?;
        let failing = || {
            capture(&mut graphs, 0, |pass| {
                let y = rig.scale(2)(pass)?;
                rig.stream.memset(&state, 1)?;
                match pass.num_rows() == 1 && rig.stream.is_capturing() == is_in_the_capture {
                    true if panics => resume_unwind(Box::new(())),
                    true => Err("no such layer".into()),
                    false => Ok(y),
                }
            })
        };
        let error = catch_unwind(AssertUnwindSafe(failing)).ok().map(|e| e.unwrap_err());
        // The message has the cause, so a source would be printed twice.
        assert!(error.as_ref().and_then(std::error::Error::source).is_none());
        let message = error.map(|error| error.to_string());
        assert_eq!(
            message.as_deref(),
            (!panics).then_some("the forward pass failed: no such layer")
        );
        assert_eq!((rig.stream.is_capturing(), graphs.num_graphs()), (false, 1));
        assert_eq!(state.to_vec(&rig.stream)?, [0, 0]);
        let eager = rig.tensor(1)?;
        assert_eq!(rig.allocator.snapshot().live[0].address, eager.address());

        capture(&mut graphs, 0, rig.scale(3))?;
        assert_eq!(rig.replay(&mut graphs, 0, &[1, 2])?, [3, 5]);
        assert_eq!(rig.replay(&mut graphs, 0, &[1])?, [4]);
        Ok(())
    });
}

#[test]
fn a_pass_that_reads_the_device_is_told_that_it_cannot() {
    Rig::on_gpu(1, |rig| {
        let mut graphs = rig.builder(&[1]).build()?;
        let outcome = capture(&mut graphs, 0, |pass| {
            let y = rig.scale(2)(pass)?;
            assert_eq!(y.to_vec(&rig.stream)?, [2 * PADDING + 1]);
            Ok(y)
        });
        let Err(Error::Forward(cause)) = outcome else { panic!("{outcome:?}") };
        assert!(matches!(cause.downcast_ref(), Some(infermem_device::Error::Capturing { .. })));
        Ok(())
    });
}

mod simulated {

    use super::{Error, PADDING, Rig, capture, result};
    use crate::{failing_each_call, on_sim};

    #[test]
    fn a_capture_that_foreign_code_broke_is_an_error_and_can_be_repeated() {
        on_sim(0, |sim| {
            let rig = Rig::new()?;
            let mut graphs = rig.builder(&[1]).build()?;
            let outcome = capture(&mut graphs, 0, |pass| {
                // SAFETY: the stream is live.
                _ = unsafe {
                    result::stream::synchronize(rig.stream.cuda_stream().unwrap().cast())
                };
                rig.tensor(pass.num_rows())
            });
            assert!(matches!(outcome, Err(Error::Device(_))), "{outcome:?}");
            assert!(!sim.take_violations().is_empty());
            capture(&mut graphs, 0, rig.scale(2))?;
            assert_eq!(rig.replay(&mut graphs, 0, &[1])?, [3]);
            Ok(())
        });
    }

    #[test]
    fn after_any_failed_driver_call_a_second_attempt_works() {
        let failed_calls = failing_each_call(|sim, failure| {
            let rig = Rig::new()?;
            let mut graphs = rig.builder(&[2]).build()?;
            let mut attempt = || {
                capture(&mut graphs, 0, rig.scale(2))?;
                rig.replay(&mut graphs, 0, &[1])
            };
            sim.fail(failure);
            let first = attempt();
            sim.stop_failing();
            for output in first.into_iter().chain([attempt()?]) {
                assert_eq!(output, [3, 2 * PADDING + 1]);
            }
            Ok(())
        });
        assert!(failed_calls.len() >= 20, "only {failed_calls:?}");
    }
}

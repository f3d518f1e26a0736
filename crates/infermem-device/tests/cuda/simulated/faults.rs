//! Each driver call failed in turn.

use infermem_cudasim::Failure;
use infermem_device::StreamMode::Queued;
use infermem_device::cuda::wait_for_dropped_streams;
use infermem_device::{CopyRange, Device, Error, conformance};

use super::is_large;
use crate::{bytes_of, failing_each_call};

#[test]
fn no_failed_call_makes_a_check_leak_break_a_rule_or_see_a_wrong_value() {
    conformance::for_each(|name, check| {
        // Fifty host functions in a row are the same calls fifty times.
        if is_large(name) || name.starts_with("host_functions_run_in_order") {
            return;
        }
        failing_each_call(|sim, failure| {
            let device = Device::cuda(0)?;
            sim.fail(failure);
            let outcome = check(&device);
            wait_for_dropped_streams();
            let failed_calls = sim.failed_calls();
            let is_reached = !failed_calls.is_empty();
            sim.stop_failing();
            match outcome {
                Ok(()) => {}
                Err(Error::Backend { .. } | Error::OutOfMemory { .. }) if is_reached => {}
                // The check expected another error than the driver's.
                Err(Error::Panicked { message, .. })
                    if is_reached && !message.contains("left == right") => {}
                Err(error) => panic!("{name}, failing {failed_calls:?}: {error}"),
            }
            Ok(())
        });
    });
}

/// One failure at most is planned, so the second try must work.
macro_rules! retry {
    ($call:expr) => {
        match $call {
            Err(Error::Backend { .. } | Error::OutOfMemory { .. }) => $call?,
            outcome => outcome?,
        }
    };
}

#[test]
fn whichever_call_fails_trying_again_gives_the_right_bytes() {
    let failed_calls = failing_each_call(|sim, failure| {
        sim.fail(failure);
        let device = retry!(Device::cuda(1));
        let (side, main) = (retry!(device.stream(Queued)), retry!(device.stream(Queued)));
        let mut pages = retry!(device.reserve(4 << 20, "pages"));
        retry!(pages.map(..));
        let across = pages.buffer((2 << 20) - 2..(2 << 20) + 2)?;
        let (pinned, managed) =
            (retry!(device.alloc_pinned(4, "x")), retry!(device.alloc_managed(4, "x")));
        let swap = [CopyRange::new(0, 2, 2), CopyRange::new(2, 0, 2)];
        retry!(side.upload(&[1u8, 2, 3, 4], &across));
        retry!(side.enqueue(|| Ok(())));
        retry!(side.copy_ranges(&across, &managed, &swap));
        let event = retry!(side.record());
        drop((side, across, pages));
        retry!(main.wait(&event));
        retry!(main.copy(&managed, &pinned));
        assert_eq!(retry!(pinned.map(<[u8]>::to_vec)), [3, 4, 1, 2]);
        assert_eq!(retry!(bytes_of(&main, &managed)), [3, 4, 1, 2]);
        Ok(())
    });
    assert!(failed_calls.len() >= 100, "only {failed_calls:?} were made");
}

#[test]
fn a_lost_context_gives_errors_and_nothing_hangs() {
    let sim = infermem_cudasim::Sim::start(0);
    let device = Device::cuda(0).unwrap();
    let (stream, buffer) = (device.stream(Queued).unwrap(), device.alloc(4, "x").unwrap());
    stream.upload(&[1u8], &buffer).unwrap();
    sim.fail(Failure::nth(1).with_code(700).onwards());
    assert!(stream.synchronize().unwrap_err().to_string().contains("ILLEGAL_ADDRESS (700)"));
    assert!(device.alloc(4, "x").is_err() && stream.memset(&buffer, 0).is_err());
    drop(stream);
    wait_for_dropped_streams();
    assert!(buffer.is_unique());
}

use infermem_device::StreamMode::{Inline, Queued};
use infermem_device::{
    CopyRange, Device, Error, FaultSite, Faulty, HostBackend, Limited, Tracked, conformance,
};

use crate::Outcome;

#[test]
fn the_host_conforms() {
    conformance::run(Device::host);
}

#[test]
fn a_limited_host_conforms() {
    conformance::run(|| Device::new(Limited::new(HostBackend::new(), 300 << 20)));
}

#[test]
fn a_faulty_host_conforms_while_no_fault_is_planned() {
    conformance::run(|| Device::new(Faulty::new(HostBackend::new())));
}

#[test]
fn a_tracked_host_conforms_and_leaks_nothing() {
    let tracked = Tracked::new(HostBackend::new());
    conformance::run(|| Device::new(tracked.clone()));
    assert!(tracked.leak_report().is_empty(), "{}", tracked.leak_report());
    assert_eq!(tracked.stats().peak_live_bytes, 256 << 20);
}

#[test]
fn stacked_wrappers_conform() {
    let stack = || Faulty::new(Tracked::new(Limited::new(HostBackend::new(), 300 << 20)));
    conformance::run(|| Device::new(stack()));
}

#[test]
#[should_panic(expected = "operations_stay_inside_their_slices (Queued): injected failure")]
fn the_suite_names_the_checks_that_a_broken_back_end_fails() {
    conformance::run(|| {
        let faulty = Faulty::new(HostBackend::new());
        faulty.fail_nth(FaultSite::Submit, 0);
        Device::new(faulty)
    });
}

#[test]
fn a_limit_separates_not_now_from_never_and_counts_padding() -> Outcome {
    let tracked = Tracked::new(HostBackend::new());
    let device = Device::new(Limited::new(tracked.clone(), 1000));
    let first = device.alloc(600, "first")?;
    assert_eq!(device.memory_info()?.free_bytes, 232);
    assert_eq!(device.memory_info()?.total_bytes, 1000);
    let padded = device.alloc(1, "padded");
    assert!(matches!(padded, Err(Error::OutOfMemory { requested_bytes: 256, free_bytes: 232 })));
    let never = device.alloc(1001, "never");
    assert!(matches!(never, Err(Error::TooLarge { requested_bytes: 1001, capacity_bytes: 1000 })));
    assert_eq!(tracked.stats().num_live, 1);
    drop(first);
    device.alloc(768, "fits again")?;
    Ok(())
}

#[test]
fn a_leak_report_lists_labels_with_used_and_reserved_bytes() -> Outcome {
    let tracked = Tracked::new(HostBackend::new());
    let device = Device::new(tracked.clone());
    let _kept = (device.alloc_pitched(4, 8, "rows")?, device.alloc_pinned(100, "staging")?);
    drop(device.alloc(1000, "gone")?);
    let stats = tracked.stats();
    assert_eq!((stats.num_live, stats.num_allocations), (2, 3));
    assert_eq!((stats.live_bytes, stats.reserved_bytes), (132, 2304));
    assert_eq!((stats.peak_live_bytes, stats.peak_reserved_bytes), (1132, 3328));
    assert_eq!(
        tracked.leak_report().to_string(),
        "live allocations: 2\n  staging: 100 bytes (256 reserved), host_pinned\n  \
         rows: 32 bytes (2048 reserved), host"
    );
    Ok(())
}

#[test]
fn adjacent_ranges_reach_the_back_end_as_one() -> Outcome {
    let tracked = Tracked::new(HostBackend::new());
    let device = Device::new(tracked.clone());
    let (src, dst) = (device.alloc(64, "src")?, device.alloc(64, "dst")?);
    let ranges = [(0, 8, 4), (9, 9, 0), (4, 12, 4), (8, 16, 4), (12, 32, 4), (20, 36, 4)];
    let ranges = ranges.map(|(src, dst, len)| CopyRange::new(src, dst, len));
    device.stream(Inline)?.copy_ranges(&src, &dst, &ranges)?;
    assert_eq!((tracked.stats().num_copies, tracked.stats().copied_bytes), (3, 20));
    Ok(())
}

#[test]
fn failing_each_operation_in_turn_is_an_error_and_leaks_nothing() {
    let tracked = Tracked::new(HostBackend::new());
    let faulty = Faulty::new(tracked.clone());
    let device = Device::new(faulty.clone());
    let stream = device.stream(Queued).unwrap();
    let work = || {
        device.memory_info()?;
        let (src, dst) = (device.alloc_pinned(4, "src")?, device.alloc_typed::<u8>(4, "dst")?);
        stream.memset(&src, 3)?;
        stream.copy(&src, &dst)?;
        let (event, inline) = (stream.record()?, device.stream(Inline)?);
        event.synchronize()?;
        inline.synchronize()?;
        dst.to_vec(&inline)
    };
    for n in 0..=10 {
        faulty.fail_nth(FaultSite::Any, n);
        match work() {
            Ok(bytes) => assert_eq!((n, bytes), (10, vec![3; 4])),
            Err(error) => assert!(n < 10 && matches!(error, Error::Injected { .. })),
        }
        faulty.disarm();
        stream.synchronize().unwrap();
        assert!(tracked.leak_report().is_empty());
    }
    assert_eq!(faulty.num_injected(), 10);
}

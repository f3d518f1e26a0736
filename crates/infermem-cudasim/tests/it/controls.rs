//! What a test can make the driver do.

use std::collections::BTreeSet;
use std::ffi::CStr;

use infermem_cudasim::{Failure, Sim, describe_driver};

use crate::support::*;

fn allocate() -> u32 {
    cu!(cuMemAlloc_v2([0_usize].as_mut_ptr(), 1))
}

/// The address and the status.
fn look_up(name: &CStr, version: usize, flags: usize) -> (usize, u32) {
    let (mut address, mut status) = (1_usize, 9_u32);
    ok!(cuGetProcAddress_v2(name.as_ptr(), &raw mut address, version, flags, &raw mut status));
    (address, status)
}

#[test]
fn the_nth_call_fails_and_has_no_effect() {
    let sim = start(0);
    sim.fail(Failure::nth(2));
    assert_eq!([allocate(), allocate(), allocate()], [0, OUT_OF_MEMORY, 0]);
    assert_eq!(sim.failed_calls(), ["cuMemAlloc_v2"]);
    assert_eq!((sim.calls("cuMemAlloc"), sim.total_calls(), sim.live().len()), (3, 5, 3));
    assert_eq!(sim.violations(), [""; 0]);
}

#[test]
fn a_failure_can_be_aimed() {
    let sim = start(0);
    sim.fail(Failure::nth(1).of("cuMemAlloc").with_code(719).onwards());
    assert_eq!([cu!(cuCtxSynchronize()), allocate(), allocate()], [0, 719, 719]);
    sim.stop_failing();
    let memory = get!(cuMemAlloc_v2(1));
    sim.fail(Failure::nth(1).sparing_releases());
    assert_eq!([cu!(cuMemFree_v2(memory)), cu!(cuCtxSynchronize())], [0, 999]);
}

#[test]
#[should_panic(expected = "refused")]
fn a_misspelt_name_is_not_counted_as_zero() {
    Sim::start(0).calls("cuMemAloc");
}

#[test]
#[should_panic(expected = "kind: Context")]
fn a_leak_is_not_clean() {
    start(0).assert_clean();
}

#[test]
#[should_panic(expected = "cuInit has not succeeded")]
fn a_violation_is_not_clean() {
    let sim = Sim::start(0);
    allocate();
    sim.assert_clean();
}

#[test]
fn with_no_device_init_fails() {
    let sim = Sim::start(0);
    sim.set_device_count(0);
    assert_eq!(cu!(cuInit(0)), 100);
    let mut name = std::ptr::null::<std::ffi::c_char>();
    ok!(cuGetErrorName(100, &raw mut name));
    // SAFETY: the driver gives a static C string.
    assert_eq!(unsafe { CStr::from_ptr(name) }, c"CUDA_ERROR_NO_DEVICE");
    sim.assert_clean();
}

#[test]
fn a_lookup_gives_the_form_for_its_version_and_stream() {
    let _sim = Sim::start(0);
    let batch = c"cuMemcpyBatchAsync";
    assert_eq!(look_up(batch, 13_000, 0), (symbol("cuMemcpyBatchAsync_v2"), 0));
    assert_eq!(look_up(batch, 12_090, 2), (symbol("cuMemcpyBatchAsync_ptsz"), 0));
    assert_eq!(look_up(batch, 12_000, 0), (0, 2));
    assert_eq!(look_up(c"cuMemAlloc", 12_000, 2), (symbol("cuMemAlloc_v2"), 0));
    assert_eq!(look_up(c"cuMemAlloc_v2", 12_000, 0), (0, 1));
}

#[test]
fn an_older_driver_lacks_newer_entry_points() {
    let sim = start(0);
    sim.set_driver_version(12_040);
    assert_eq!(look_up(c"cuMemcpyBatchAsync", 12_040, 0), (0, 1));
    assert_eq!(
        cu!(cuGetProcAddress_v2(c"cuInit".as_ptr(), [0_usize].as_mut_ptr(), 12_080, 0, 0)),
        INVALID_VALUE
    );
    broke(&sim, cu!(cuMemcpyBatchAsync()), NOT_SUPPORTED, "needs driver 12080");
}

#[test]
fn a_feature_can_be_taken_away() {
    const MEMORY_POOLS_SUPPORTED: u32 = 115;
    let sim = start(0);
    assert_eq!(get!(cuDeviceGetAttribute(MEMORY_POOLS_SUPPORTED, 0)), 1);
    sim.set_device_attribute(MEMORY_POOLS_SUPPORTED, 0);
    assert_eq!(get!(cuDeviceGetAttribute(MEMORY_POOLS_SUPPORTED, 0)), 0);
    broke(&sim, cu!(cuMemAllocAsync([0_usize].as_mut_ptr(), 1, 0)), NOT_SUPPORTED, "115");
}

#[test]
fn every_entry_point_has_sixteen_bytes_of_its_own_to_patch() {
    let _sim = Sim::start(0);
    let description = describe_driver();
    let names =
        description.lines().filter_map(|line| line.strip_prefix("function ")?.split(' ').next());
    let addresses = Vec::from_iter(names.clone().map(symbol).collect::<BTreeSet<_>>());
    assert_eq!(addresses.len(), names.count());
    assert!(addresses.len() > 50 && addresses.windows(2).all(|pair| pair[1] - pair[0] > 16));
}

//! Allocations, frees and virtual memory.

use std::collections::BTreeSet;

use crate::support::*;

const GRANULE: usize = 2 << 20;
/// A `CUmemAllocationProp` for the first device.
const ON_DEVICE: [u64; 4] = [1, 1, 0, 0];

fn allow(address: usize, bytes: usize, flags: u32) {
    ok!(cuMemSetAccess(address, bytes, [1, 0, flags].as_ptr(), 1));
}

/// Maps a new granule and lets go of its handle.
fn map(address: usize) {
    let handle = get!(cuMemCreate(GRANULE, ON_DEVICE.as_ptr(), 0));
    ok!(cuMemMap(address, GRANULE, 0, handle, 0));
    ok!(cuMemRelease(handle));
}

#[test]
fn fresh_memory_holds_garbage_to_its_end() {
    let _sim = start(0);
    let bytes = 256 << 20;
    for memory in [
        get!(cuMemAlloc_v2(bytes)),
        get!(cuMemAllocManaged(bytes, 1)),
        get!(cuMemAllocHost_v2(bytes)),
    ] {
        let end = download(memory + bytes - 64, 64, 0);
        assert!(!end.contains(&0) && end.iter().collect::<BTreeSet<_>>().len() > 16);
    }
}

#[test]
fn the_host_cannot_read_device_or_freed_memory() {
    let _sim = start(0);
    let (pinned, reserved) =
        (get!(cuMemAllocHost_v2(1)), get!(cuMemAddressReserve(GRANULE, 0, 0, 0)));
    map(reserved);
    allow(reserved, GRANULE, 3);
    assert!(host_can_read(pinned) && host_can_read(get!(cuMemAllocManaged(1, 1))));
    ok!(cuMemFreeHost(pinned));
    for address in [get!(cuMemAlloc_v2(1)), get!(cuMemAllocAsync(1, 0)), reserved, pinned] {
        assert!(!host_can_read(address));
    }
}

#[test]
fn bad_frees_are_refused() {
    let sim = start(0);
    let (memory, pinned) = (get!(cuMemAlloc_v2(512)), get!(cuMemAllocHost_v2(1)));
    broke(&sim, cu!(cuMemFree_v2(memory + 256)), INVALID_VALUE, "not the start");
    broke(&sim, cu!(cuMemFree_v2(pinned)), INVALID_VALUE, "Pinned");
    broke(&sim, cu!(cuMemFreeHost(memory)), INVALID_VALUE, "Device");
    ok!(cuMemFree_v2(memory));
    get!(cuMemAlloc_v2(512));
    broke(&sim, cu!(cuMemFree_v2(memory)), INVALID_VALUE, "freed already");
    let pooled = get!(cuMemAllocAsync(1, 0));
    ok!(cuMemFreeAsync(pooled, 0));
    broke(&sim, cu!(cuMemFreeAsync(pooled, 0)), INVALID_VALUE, "freed already");
    broke(&sim, cu!(cuMemsetD8Async(pooled, 0, 1, 0)), INVALID_VALUE, "after its free");
}

#[test]
fn an_ordinary_free_waits_for_the_work_on_it() {
    let sim = start(0);
    let (memory, pinned, stream) = (get!(cuMemAlloc_v2(1)), get!(cuMemAllocHost_v2(1)), stream());
    ok!(cuMemsetD8Async(memory, 0, 1, stream));
    ok!(cuMemcpyDtoHAsync_v2(pinned, memory, 1, stream));
    ok!(cuMemFree_v2(memory));
    assert_eq!((peek(pinned), sim.violations()), (0, vec![]));
}

#[test]
fn other_frees_do_not_wait_and_pending_work_is_reported() {
    let sim = start(0);
    let (stream, mut host) = (stream(), [0_u8; 8]);
    let (pooled, mapped) =
        (get!(cuMemAllocAsync(8, stream)), get!(cuMemAddressReserve(GRANULE, 0, 0, 0)));
    let registered = host.as_mut_ptr() as usize;
    map(mapped);
    allow(mapped, GRANULE, 3);
    ok!(cuMemHostRegister_v2(registered, 8, 0));
    for (free, address) in
        [("cuMemFree_v2", pooled), ("cuMemUnmap", mapped), ("cuMemHostUnregister", registered)]
    {
        ok!(cuMemsetD8Async(address, 1, 8, stream));
        broke(&sim, call(free, &[address, GRANULE]), 0, "still pending");
        broke(&sim, cu!(cuStreamSynchronize(stream)), 0, "ran after");
    }
    assert_eq!(host, [0; 8]);
}

#[test]
fn pooled_memory_on_a_second_stream_needs_both_waits() {
    let violations = |wait_for_allocation: bool, wait_for_use: bool| {
        let run = |seed| {
            let sim = start(seed);
            let (owner, user) = (stream(), stream());
            let memory =
                get!(cuMemAllocFromPoolAsync(1, get!(cuDeviceGetDefaultMemPool(0)), owner));
            if wait_for_allocation {
                ok!(cuStreamWaitEvent(user, record(owner), 0));
            }
            ok!(cuMemsetD8Async(memory, 0, 1, user));
            if wait_for_use {
                ok!(cuStreamWaitEvent(owner, record(user), 0));
            }
            ok!(cuMemFreeAsync(memory, owner));
            ok!(cuCtxSynchronize());
            sim.violations().concat()
        };
        SEEDS.map(run).collect::<String>()
    };
    assert_eq!(violations(true, true), "");
    assert!(violations(false, true).contains("before another stream had allocated"));
    assert!(violations(true, false).contains("another stream had work pending"));
}

#[test]
fn each_device_runs_out_alone_and_queued_frees_make_room() {
    let sim = start(0);
    sim.set_device_memory_bytes(1000);
    let memory = get!(cuMemAllocAsync(600, 0));
    assert_eq!(get!(cuMemGetInfo_v2(0)), 400);
    for bytes in [401, usize::MAX] {
        assert_eq!(cu!(cuMemAlloc_v2([0_usize].as_mut_ptr(), bytes)), OUT_OF_MEMORY);
    }
    ok!(cuMemFreeAsync(memory, 0));
    get!(cuMemAlloc_v2(1000));
    get!(cuCtxCreate_v2(0, 1));
    assert_eq!((get!(cuMemGetInfo_v2(0)), sim.violations()), (1000, vec![]));
}

#[test]
fn pointer_attributes_describe_the_allocation_around_an_address() {
    let sim = start(0);
    get!(cuCtxCreate_v2(0, 1));
    let mut pitch = 0_usize;
    let pitched = get!(cuMemAllocPitch_v2(&raw mut pitch, 4, 8, 4));
    // Memory type, whether it is managed, device, start and size.
    let describe = |address| [2, 8, 9, 11, 12].map(|id| get!(cuPointerGetAttribute(id, address)));
    assert_eq!((pitch, describe(pitched + 100)), (512, [2, 0, 1, pitched, 4096]));
    let (managed, pinned) = (get!(cuMemAllocManaged(5, 1)), get!(cuMemHostAlloc(6, 1)));
    assert_eq!(
        [describe(managed), describe(pinned)],
        [[2, 1, 1, managed, 5], [1, 0, 1, pinned, 6]]
    );
    assert_eq!(cu!(cuPointerGetAttribute(&raw mut pitch, 2, pinned + 6)), INVALID_VALUE);
    assert_eq!(sim.violations(), [""; 0]);
}

#[test]
fn copies_cross_mappings_and_memory_keeps_its_bytes_when_moved() {
    let sim = start(0);
    assert_eq!(get!(cuMemGetAllocationGranularity(ON_DEVICE.as_ptr(), 0)), GRANULE);
    let (start, handle) = (
        get!(cuMemAddressReserve(3 * GRANULE, 0, 0, 0)),
        get!(cuMemCreate(GRANULE, ON_DEVICE.as_ptr(), 0)),
    );
    map(start);
    ok!(cuMemMap(start + GRANULE, GRANULE, 0, handle, 0));
    allow(start, 2 * GRANULE, 3);
    ok!(cuMemcpyHtoD_v2(start + GRANULE - 2, [1_u8, 2, 3, 4].as_ptr(), 4));
    assert_eq!(download(start + GRANULE - 2, 4, 0), [1, 2, 3, 4]);
    ok!(cuMemUnmap(start, 2 * GRANULE));
    ok!(cuMemMap(start, GRANULE, 0, handle, 0));
    ok!(cuMemRelease(handle));
    allow(start, GRANULE, 1);
    assert_eq!(download(start, 2, 0), [3, 4]);
    assert_eq!(get!(cuMemGetInfo_v2(0)), (8 << 30) - GRANULE);
    ok!(cuMemUnmap(start, GRANULE));
    ok!(cuMemAddressFree(start, 3 * GRANULE));
    assert_eq!(get!(cuMemGetInfo_v2(0)), 8 << 30);
    ok!(cuCtxDestroy_v2(get!(cuCtxGetCurrent())));
    sim.assert_clean();
}

#[test]
fn the_rules_of_virtual_memory_are_enforced() {
    let sim = start(0);
    let (start, handle) = (
        get!(cuMemAddressReserve(2 * GRANULE, 0, 0, 0)),
        get!(cuMemCreate(GRANULE, ON_DEVICE.as_ptr(), 0)),
    );
    let refused = |code, words| broke(&sim, code, INVALID_VALUE, words);
    map(start);
    refused(cu!(cuMemsetD8_v2(start, 0, 1)), "cuMemSetAccess");
    allow(start, GRANULE, 1);
    refused(cu!(cuMemsetD8_v2(start, 0, 1)), "cuMemSetAccess");
    allow(start, GRANULE, 3);
    refused(cu!(cuMemsetD8_v2(start, 0, GRANULE + 1)), "past the end");
    refused(cu!(cuMemMap(start, GRANULE, 0, handle, 0)), "mapped already");
    refused(cu!(cuMemMap(start + 4096, GRANULE, 0, handle, 0)), "multiple");
    refused(cu!(cuMemMap(start + 2 * GRANULE, GRANULE, 0, handle, 0)), "not in one reservation");
    refused(cu!(cuMemUnmap(start, GRANULE / 2)), "not whole mappings");
    refused(cu!(cuMemAddressFree(start, GRANULE)), "not a whole reservation");
    refused(cu!(cuMemAddressFree(start, 2 * GRANULE)), "still mapped");
    ok!(cuMemRelease(handle));
    refused(cu!(cuMemRelease(handle)), "not a live memory handle");
}

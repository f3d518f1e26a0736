//! The asynchronous, pool, host and mapped families.

use infermem_hooks::AllocEventKind::{Alloc, Free};
use infermem_hooks::MemoryType::{Cuda, HostPinned};
use rstest::rstest;

use crate::rig::{MIB, Rig};

#[rstest]
fn stream_ordered_memory_is_seen(
    #[values("", "_ptsz")] suffix: &str,
    #[values(false, true)] is_from_pool: bool,
) {
    let rig = Rig::new();
    let (mut address, mut pool) = (0usize, 0usize);
    if is_from_pool {
        ok!(rig.driver, "cuDeviceGetDefaultMemPool", &mut pool, 0);
        ok!(rig.driver, &format!("cuMemAllocFromPoolAsync{suffix}"), &mut address, 96, pool, 0);
    } else {
        ok!(rig.driver, &format!("cuMemAllocAsync{suffix}"), &mut address, 96, 0);
    }
    assert_eq!(rig.seen(), [(Alloc, address, 96, Cuda)]);
    ok!(rig.driver, &format!("cuMemFreeAsync{suffix}"), address, 0);
    assert_eq!(rig.seen(), [(Free, address, 96, Cuda)]);
    ok!(rig.driver, "cuCtxSynchronize");
    assert_eq!(rig.seen(), []);
}

#[rstest]
fn pinned_memory_is_seen(#[values("cuMemAllocHost_v2", "cuMemHostAlloc")] name: &str) {
    let rig = Rig::new();
    let mut address = 0usize;
    ok!(rig.driver, name, &mut address, 100, 0);
    ok!(rig.driver, "cuMemFreeHost", address);
    assert_eq!(rig.seen(), [Alloc, Free].map(|kind| (kind, address, 100, HostPinned)));
}

#[test]
fn registered_memory_is_seen_as_pinned() {
    let rig = Rig::new();
    let mut memory = vec![0u8; 8192];
    let address = (memory.as_mut_ptr() as usize).next_multiple_of(4096);
    ok!(rig.driver, "cuMemHostRegister_v2", address, 4096, 0);
    ok!(rig.driver, "cuMemHostUnregister", address);
    assert_eq!(rig.seen(), [Alloc, Free].map(|kind| (kind, address, 4096, HostPinned)));
}

#[test]
fn one_unmap_frees_each_mapping_in_its_range() {
    const SIZE: usize = 2 * MIB;
    let rig = Rig::new();
    // A `CUmemAllocationProp` for pinned memory on device 0.
    let mut properties = [1u64, 1, 0, 0];
    let (mut base, mut handle) = (0usize, 0usize);
    ok!(rig.driver, "cuMemAddressReserve", &mut base, 2 * SIZE, 0, 0, 0);
    for address in [base, base + SIZE] {
        ok!(rig.driver, "cuMemCreate", &mut handle, SIZE, &mut properties, 0);
        ok!(rig.driver, "cuMemMap", address, SIZE, 0, handle, 0);
        ok!(rig.driver, "cuMemRelease", handle);
        assert_eq!(rig.seen(), [(Alloc, address, SIZE, Cuda)]);
    }
    ok!(rig.driver, "cuMemUnmap", base, 2 * SIZE);
    ok!(rig.driver, "cuMemAddressFree", base, 2 * SIZE);
    assert_eq!(rig.seen(), [base, base + SIZE].map(|address| (Free, address, SIZE, Cuda)));
}

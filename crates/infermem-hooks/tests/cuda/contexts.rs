//! Memory that goes with its context.

use infermem_hooks::AllocEventKind::Free;
use infermem_hooks::MemoryType::{Cuda, HostPinned};

use crate::rig::{Rig, create_context};

fn enter_primary(rig: &Rig) {
    let mut primary = 0usize;
    ok!(rig.driver, "cuDevicePrimaryCtxRetain", &mut primary, 0);
    ok!(rig.driver, "cuCtxSetCurrent", primary);
}

#[test]
fn destroying_a_context_frees_its_memory_and_no_other() {
    let rig = Rig::new();
    let kept = rig.alloc(64);
    let doomed = create_context(&rig.driver);
    let (device, mut pinned, mut pooled) = (rig.alloc(128), 0usize, 0usize);
    ok!(rig.driver, "cuMemAllocHost_v2", &mut pinned, 256);
    ok!(rig.driver, "cuMemAllocAsync", &mut pooled, 512, 0);
    ok!(rig.driver, "cuCtxSynchronize");
    rig.events();

    ok!(rig.driver, "cuCtxDestroy_v2", doomed);
    let mut seen = rig.seen();
    seen.sort_by_key(|event| event.2);
    assert_eq!(seen, [(Free, device, 128, Cuda), (Free, pinned, 256, HostPinned)]);
    let is_live = [kept, device, pinned, pooled].map(|address| rig.hooks.lookup(address).is_some());
    assert_eq!(is_live, [true, false, false, true]);
    ok!(rig.driver, "cuCtxSetCurrent", rig.context);
    rig.free(pooled);
}

#[test]
fn only_the_last_release_of_a_primary_context_frees_its_memory() {
    let rig = Rig::new();
    enter_primary(&rig);
    enter_primary(&rig);
    let address = rig.alloc(64);
    rig.events();
    ok!(rig.driver, "cuDevicePrimaryCtxRelease_v2", 0);
    assert_eq!(rig.seen(), []);
    ok!(rig.driver, "cuDevicePrimaryCtxRelease_v2", 0);
    assert_eq!(rig.seen(), [(Free, address, 64, Cuda)]);
    assert_eq!(rig.hooks.lookup(address), None);
}

//! UCX's table of calls and events.

use infermem_hooks::AllocEventKind::{Alloc, Free};
use infermem_hooks::MemoryType::{Cuda, CudaManaged};
use libloading::Library;

use crate::rig::{MIB, Rig};

/// The runtime's pitched call has no element size, and ignores the one that it is passed.
fn check_table(rig: &Rig, api: &Library, [alloc, managed, pitched, free]: [&str; 4]) {
    let (mut a, mut b, mut pitch) = (0usize, 0usize, 0usize);
    for size in [64, 256 * MIB] {
        ok!(api, alloc, &mut a, size);
        assert_eq!(rig.seen(), [(Alloc, a, size, Cuda)]);
        ok!(api, free, a);
        assert_eq!(rig.seen(), [(Free, a, size, Cuda)]);
    }

    ok!(api, alloc, &mut a, MIB);
    ok!(api, alloc, &mut b, MIB);
    ok!(api, free, b);
    ok!(api, free, a);
    let expected = [(Alloc, a), (Alloc, b), (Free, b), (Free, a)];
    assert_eq!(rig.seen(), expected.map(|(kind, address)| (kind, address, MIB, Cuda)));

    ok!(api, managed, &mut a, 64, 1);
    assert_eq!(rig.seen(), [(Alloc, a, 64, CudaManaged)]);
    assert_eq!(rig.hooks.lookup(a + 63).unwrap().memory_type, CudaManaged);
    ok!(api, free, a);
    let [freed] = &rig.events()[..] else { panic!("not one event") };
    assert_eq!((freed.kind, freed.address, freed.memory_type), (Free, a, Cuda));
    assert_eq!(freed.allocation.memory_type, CudaManaged);

    ok!(api, pitched, &mut a, &mut pitch, 4, 8, 4);
    assert_eq!(rig.seen(), [(Alloc, a, 32, Cuda)]);
    let found = rig.hooks.lookup(a + 8 * pitch - 1).unwrap();
    assert_eq!((found.address, found.pitch_bytes), (a, Some(pitch)));
    assert_eq!(found.reserved_bytes, 8 * pitch);
    ok!(api, free, a);
    assert_eq!(rig.seen(), [(Free, a, 32, Cuda)]);

    assert_ne!(status!(api, alloc, &mut a, 1 << 60), 0);
    assert_eq!(rig.seen(), []);
}

#[test]
fn the_driver_api_gives_the_table() {
    let rig = Rig::new();
    let names = ["cuMemAlloc_v2", "cuMemAllocManaged", "cuMemAllocPitch_v2", "cuMemFree_v2"];
    check_table(&rig, &rig.driver, names);
}

#[test]
fn lookup_covers_exactly_the_live_bytes() {
    let rig = Rig::new();
    let address = rig.alloc(100);
    let found = |address| rig.hooks.lookup(address).map(|allocation| allocation.address);
    assert_eq!(
        [address - 1, address, address + 99, address + 100, 0, usize::MAX].map(found),
        [None, Some(address), Some(address), None, None, None]
    );
    assert_eq!(&*rig.hooks.lookup(address).unwrap().label, "cuMemAlloc");
    rig.free(address);
    assert_eq!(found(address), None);
}

#[test]
fn null_and_unknown_pointers_give_no_event() {
    let rig = Rig::new();
    let address = rig.alloc(1024);
    rig.events();
    status!(rig.driver, "cuMemFree_v2", 0);
    assert_ne!(status!(rig.driver, "cuMemFreeHost", address), 0);
    assert_ne!(status!(rig.driver, "cuMemFree_v2", 0x1000), 0);
    assert_eq!(rig.seen(), []);
    rig.free(address);
    assert_ne!(status!(rig.driver, "cuMemFree_v2", address), 0);
    assert_eq!(rig.seen(), [(Free, address, 1024, Cuda)]);
}

#[test]
fn installing_again_doubles_nothing() {
    let rig = Rig::new();
    infermem_hooks::install().unwrap();
    infermem_hooks::install_if_loaded().unwrap().unwrap();
    let address = rig.alloc(64);
    assert_eq!(rig.seen(), [(Alloc, address, 64, Cuda)]);
}

mod simulated {
    use infermem_cudasim::Failure;

    use super::*;

    #[test]
    fn a_refused_free_is_taken_back() {
        let rig = Rig::new();
        let address = rig.alloc(64);
        rig.sim.as_ref().unwrap().fail(Failure::nth(1).of("cuMemFree"));
        assert_ne!(status!(rig.driver, "cuMemFree_v2", address), 0);
        assert_eq!(rig.hooks.lookup(address).unwrap().size_bytes, 64);
        rig.free(address);
        assert_eq!(rig.seen(), [Alloc, Free, Alloc, Free].map(|kind| (kind, address, 64, Cuda)));
    }

    #[test]
    fn a_free_after_the_driver_has_shut_down_counts() {
        let rig = Rig::new();
        let address = rig.alloc(64);
        rig.sim.as_ref().unwrap().fail(Failure::nth(1).of("cuMemFree").with_code(4));
        assert_eq!(status!(rig.driver, "cuMemFree_v2", address), 4);
        assert_eq!(rig.seen(), [Alloc, Free].map(|kind| (kind, address, 64, Cuda)));
    }

    #[test]
    fn the_runtime_api_gives_the_table() {
        let rig = Rig::new();
        let path = infermem_cudasim::folder().join("libcudart.so");
        // SAFETY: the simulator's initialisers are harmless.
        let runtime = unsafe { Library::new(path) }.unwrap();
        ok!(runtime, "cudaSetDevice", 0);
        let names = ["cudaMalloc", "cudaMallocManaged", "cudaMallocPitch", "cudaFree"];
        check_table(&rig, &runtime, names);
        ok!(runtime, "cudaFree", 0);
        assert_eq!(rig.seen(), []);
    }
}

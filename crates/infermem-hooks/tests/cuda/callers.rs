//! However a caller reaches the driver, it is seen once.

use infermem_device::Device;
use infermem_hooks::AllocEventKind::{Alloc, Free};
use infermem_hooks::MemoryType::{Cuda, CudaManaged, HostPinned};

use crate::rig::{EARLY_ALLOC, Rig};

#[test]
fn a_pointer_taken_before_installing_is_seen() {
    let (rig, mut address) = (Rig::new(), 0);
    // SAFETY: it writes one address.
    assert_eq!(unsafe { EARLY_ALLOC.get().unwrap()(&mut address, 64) }, 0);
    assert_eq!(rig.seen(), [(Alloc, address, 64, Cuda)]);
}

#[test]
fn cudarc_is_seen() {
    let rig = Rig::new();
    let stream = cudarc::driver::CudaContext::new(0).unwrap().default_stream();
    let slice = stream.alloc_zeros::<f32>(100).unwrap();
    let address = cudarc::driver::DevicePtr::device_ptr(&slice, &stream).0 as usize;
    assert_eq!(rig.seen(), [(Alloc, address, 400, Cuda)]);
    drop(slice);
    assert_eq!(rig.seen(), [(Free, address, 400, Cuda)]);
    stream.synchronize().unwrap();
}

#[test]
fn our_own_back_end_is_seen_once() {
    let rig = Rig::new();
    let device = Device::cuda(0).unwrap();
    type Allocate = fn(&Device, usize, &str) -> infermem_device::Result<infermem_device::Buffer>;
    let cases: [(Allocate, _, _); 3] = [
        (Device::alloc, Cuda, Cuda),
        (Device::alloc_pinned, HostPinned, HostPinned),
        (Device::alloc_managed, CudaManaged, Cuda),
    ];
    for (allocate, allocated_as, freed_as) in cases {
        let buffer = allocate(&device, 4096, "ours").unwrap();
        let address = buffer.allocation().address;
        assert_eq!(rig.seen(), [(Alloc, address, 4096, allocated_as)]);
        drop(buffer);
        assert_eq!(rig.seen(), [(Free, address, 4096, freed_as)]);
    }
}

//! Fills in the driver's structures.
//!
//! The definitions are cudarc's. The application picks which toolkit's bindings cudarc compiles, so
//! only what is the same in all of them, from 11.4 on, can be named. The rest is defined here.

use std::{mem, ptr};

use cudarc::driver::sys::{
    self, CUmemAccess_flags, CUmemAllocationHandleType, CUmemAllocationType, CUmemLocationType,
    CUmemorytype,
};

use crate::{Buffer, MemoryType};

/// A context, stream, event or other object of the driver. cudarc's are pointers, and not `Send`.
pub(super) type Handle = usize;

/// `CUDA_KERNEL_NODE_PARAMS_v2`, which bindings before 12.0 lack. It serves as the first version too.
#[repr(C)]
pub(super) struct KernelParams {
    pub(super) v1: sys::CUDA_KERNEL_NODE_PARAMS_v1,
    /// `kern` and `ctx`, which are read only if there is no function.
    pub(super) unused: [Handle; 2],
}

/// `CUmemcpyAttributes`, which bindings before 12.8 lack.
#[repr(C)]
pub(super) struct CopyAttributes {
    src_access_order: u32,
    hints: [sys::CUmemLocation; 2],
    flags: u32,
}

impl CopyAttributes {
    /// For copies that read their sources in stream order.
    pub(super) fn in_stream_order() -> Self {
        const CU_MEMCPY_SRC_ACCESS_ORDER_STREAM: u32 = 1;
        let hints = [location(CUmemLocationType::CU_MEM_LOCATION_TYPE_INVALID, 0); 2];
        Self { src_access_order: CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, hints, flags: 0 }
    }
}

const _: () = assert!(size_of::<KernelParams>() == 72 && size_of::<CopyAttributes>() == 24);

/// The field `id` cannot be named, since bindings from 13.2 have it inside a union.
fn location(kind: CUmemLocationType, id: i32) -> sys::CUmemLocation {
    // SAFETY: in every version of CUDA the structure consists of this enum and a 32-bit id.
    unsafe { mem::transmute([kind as i32, id]) }
}

/// Describes a page of a GPU's own memory.
pub(super) fn page_properties(device: i32) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
        location: location(CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, device),
        win32HandleMetaData: ptr::null_mut(),
        // SAFETY: the flags are plain integers, for which zero is valid.
        allocFlags: unsafe { mem::zeroed() },
    }
}

/// Lets a GPU read and write its pages.
pub(super) fn page_access(device: i32) -> sys::CUmemAccessDesc {
    let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    sys::CUmemAccessDesc { location: page_properties(device).location, flags }
}

/// Copies all of `src`, as one row.
pub(super) fn copy_params(src: &Buffer, dst: &Buffer) -> sys::CUDA_MEMCPY3D {
    // The unified type is not allowed for managed memory on every system.
    let side = |buffer: &Buffer| match buffer.memory_type() {
        MemoryType::Host | MemoryType::HostPinned => {
            (CUmemorytype::CU_MEMORYTYPE_HOST, buffer.as_ptr(), 0)
        }
        _ => (CUmemorytype::CU_MEMORYTYPE_DEVICE, ptr::null_mut(), buffer.address() as u64),
    };
    let ((src_type, src_host, src_device), (dst_type, dst_host, dst_device)) =
        (side(src), side(dst));
    sys::CUDA_MEMCPY3D {
        srcXInBytes: 0,
        srcY: 0,
        srcZ: 0,
        srcLOD: 0,
        srcMemoryType: src_type,
        srcHost: src_host.cast(),
        srcDevice: src_device,
        srcArray: ptr::null_mut(),
        reserved0: ptr::null_mut(),
        srcPitch: 0,
        srcHeight: 0,
        dstXInBytes: 0,
        dstY: 0,
        dstZ: 0,
        dstLOD: 0,
        dstMemoryType: dst_type,
        dstHost: dst_host.cast(),
        dstDevice: dst_device,
        dstArray: ptr::null_mut(),
        reserved1: ptr::null_mut(),
        dstPitch: 0,
        dstHeight: 0,
        WidthInBytes: src.len_bytes(),
        Height: 1,
        Depth: 1,
    }
}

/// Sets every byte of `dst`, as one row.
pub(super) fn memset_params(dst: &Buffer, value: u8) -> sys::CUDA_MEMSET_NODE_PARAMS {
    let (dst, width, value) = (dst.address() as u64, dst.len_bytes(), value.into());
    sys::CUDA_MEMSET_NODE_PARAMS { dst, pitch: 0, value, elementSize: 1, width, height: 1 }
}

//! The driver's structures for the nodes of a graph, as `cuda.h` lays them out.

use super::driver::Handle;
use crate::{Buffer, MemoryType};

const MEMORY_HOST: u32 = 1;
const MEMORY_DEVICE: u32 = 2;

/// `CUDA_KERNEL_NODE_PARAMS_v2`. The first version ends before `unused`.
#[repr(C)]
pub(super) struct KernelParams {
    pub(super) function: Handle,
    pub(super) grid: [u32; 3],
    pub(super) block: [u32; 3],
    pub(super) shared_memory_bytes: u32,
    pub(super) args: *const *const u8,
    pub(super) extra: usize,
    /// `kern` and `ctx`, which are read only if there is no function.
    pub(super) unused: [Handle; 2],
}

/// The fields that `CUDA_MEMCPY3D` has for each of its two sides.
#[derive(Default)]
#[repr(C)]
struct CopySide {
    origin: [usize; 4],
    memory_type: u32,
    host: usize,
    device: u64,
    array: Handle,
    reserved: usize,
    pitch_bytes: usize,
    height: usize,
}

/// `CUDA_MEMCPY3D`.
#[repr(C)]
pub(super) struct CopyParams {
    sides: [CopySide; 2],
    extent: [usize; 3],
}

impl CopyParams {
    /// All of `src`, as one row.
    pub(super) fn new(src: &Buffer, dst: &Buffer) -> Self {
        // The unified type is not allowed for managed memory on every system.
        let side = |buffer: &Buffer| {
            let (address, row) = (buffer.address(), CopySide::default());
            match buffer.memory_type() {
                MemoryType::Host | MemoryType::HostPinned => {
                    CopySide { memory_type: MEMORY_HOST, host: address, ..row }
                }
                _ => CopySide { memory_type: MEMORY_DEVICE, device: address as u64, ..row },
            }
        };
        Self { sides: [side(src), side(dst)], extent: [src.len_bytes(), 1, 1] }
    }
}

/// `CUDA_MEMSET_NODE_PARAMS`.
#[repr(C)]
pub(super) struct MemsetParams {
    dst: u64,
    pitch_bytes: usize,
    value: u32,
    element_bytes: u32,
    width: usize,
    height: usize,
}

impl MemsetParams {
    pub(super) fn new(dst: &Buffer, value: u8) -> Self {
        let (dst, width, value) = (dst.address() as u64, dst.len_bytes(), value.into());
        Self { dst, pitch_bytes: 0, value, element_bytes: 1, width, height: 1 }
    }
}

/// `CUDA_MEM_ALLOC_NODE_PARAMS`.
#[derive(Default)]
#[repr(C)]
pub(super) struct AllocParams {
    pool_properties: [u64; 11],
    access: [usize; 2],
    len_bytes: usize,
    pub(super) address: u64,
}

const _: () = assert!(
    size_of::<KernelParams>() == 72
        && size_of::<CopyParams>() == 200
        && size_of::<MemsetParams>() == 40
        && size_of::<AllocParams>() == 120
);

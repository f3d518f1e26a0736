//! The kernel that copies many small pieces in one launch. Its source is `gather.cu`.
//!
//! The table of pieces is staged in pinned memory, and the kernel reads it from there.

use std::ffi::c_void;

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM as REACHES_REGISTERED_MEMORY;

use super::driver::{Driver, Handle, call};
use super::raw_context::RawContext;
use crate::{CopyPiece, Error, Result};

const PTX: &str = concat!(include_str!("gather.ptx"), "\0");
/// Enough to keep the bus full. The GPU's other multiprocessors stay free for the model.
const MAX_BLOCKS: usize = 16;
const MAX_WARPS_PER_BLOCK: usize = 32;
const WARP: usize = 32;

/// `Piece` in `gather.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Piece {
    pub(super) src: u64,
    pub(super) dst: u64,
    pub(super) len_bytes: u64,
}

impl Piece {
    pub(super) fn new(piece: &CopyPiece<'_>) -> Self {
        let (src, dst) = piece.addresses();
        Self { src: src as u64, dst: dst as u64, len_bytes: piece.range.len_bytes as u64 }
    }
}

#[derive(Clone, Copy)]
pub(super) struct GatherKernel {
    module: Handle,
    function: Handle,
}

impl GatherKernel {
    pub(super) fn load(raw_context: RawContext) -> Result<Self> {
        let mut kernel = Self { module: 0, function: 0 };
        // SAFETY: the context is current, the pointers are to locals, and both texts end with a NUL.
        raw_context.enter(|driver| unsafe {
            let (mut device, mut is_reached) = (0, 0);
            call!(driver, cuCtxGetDevice(&mut device))?;
            call!(
                driver,
                cuDeviceGetAttribute(&mut is_reached, REACHES_REGISTERED_MEMORY, device)
            )?;
            if is_reached == 0 {
                // An engine may have pinned its memory by registering it, which a buffer does not
                // show.
                return Err(Error::Unsupported { operation: "registered memory in a kernel" });
            }
            call!(driver, cuModuleLoadData?(&mut kernel.module, PTX.as_ptr().cast()))?;
            let name = c"gather_and_scatter".as_ptr();
            call!(driver, cuModuleGetFunction?(&mut kernel.function, kernel.module, name))
                .inspect_err(|_| kernel.unload(raw_context))
        })?;
        Ok(kernel)
    }

    /// Queues a copy of the `num_pieces` pieces in the table at the address `table`.
    ///
    /// # Safety
    ///
    /// The kernel's context is current, and `stream` is live. No piece writes bytes that another
    /// touches. The GPU can reach the table and the pieces, which outlive the launch, as does the
    /// kernel.
    pub(super) unsafe fn launch(
        self,
        driver: &Driver,
        stream: Handle,
        table: usize,
        num_pieces: usize,
    ) -> Result<()> {
        let mut values = [table as u64, num_pieces as u64];
        let mut args = values.each_mut().map(|value| (&raw mut *value).cast::<c_void>());
        let blocks = num_pieces.min(MAX_BLOCKS);
        let threads = WARP * num_pieces.div_ceil(blocks).min(MAX_WARPS_PER_BLOCK);
        let (x, i, args) = (blocks as u32, threads as u32, args.as_mut_ptr());
        // SAFETY: the arguments match the parameters in `gather.cu`. The caller vouches for the rest.
        unsafe {
            call!(driver, cuLaunchKernel?(self.function, x, 1, 1, i, 1, 1, 0, stream, args, 0))
        }
    }

    /// # Safety
    ///
    /// The kernel's launches are done, and it is never used again.
    pub(super) unsafe fn unload(self, raw_context: RawContext) {
        // SAFETY: the caller promises that nothing uses the module any more.
        raw_context.clean_up(|driver| unsafe { call!(driver, cuModuleUnload?(self.module)) });
    }
}

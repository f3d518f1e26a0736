//! How the driver calls a registered kernel. The driver shares this file.

use std::ffi::c_void;

/// Runs the kernel that was registered under a number. False if it panicked.
pub type RunKernel = unsafe extern "C" fn(usize, &RawLaunch) -> bool;

/// Moves so many bytes between a device address and a buffer. A bad address moves nothing.
pub type Access = unsafe extern "C" fn(*mut c_void, usize, *mut u8, usize);

/// The shape of a launch.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Dims {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_memory_bytes: u32,
}

/// A launch in progress. Its pointers last until the kernel returns.
#[repr(C)]
#[derive(Debug)]
pub struct RawLaunch {
    pub dims: Dims,
    /// The parameters, end to end with no padding.
    pub parameters: *const u8,
    /// The first argument of `read` and `write`.
    pub memory: *mut c_void,
    pub read: Access,
    pub write: Access,
}

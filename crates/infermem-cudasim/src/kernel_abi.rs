//! How the driver calls a kernel. The driver shares this file, and its `cuda_on_host.h` declares
//! the same structures in C++.

use std::ffi::{c_char, c_void};

/// Runs the kernel that was registered under a number. False if it panicked.
pub type RunKernel = unsafe extern "C" fn(usize, &RawLaunch) -> bool;

/// Moves so many bytes between a device address and a buffer. A bad address moves nothing.
pub type Access = unsafe extern "C" fn(*mut c_void, usize, *mut u8, usize);

/// Device addresses whose bytes lie together on the host.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Window {
    pub address: usize,
    /// Zero if the device may not reach the address that was asked for.
    pub len_bytes: usize,
    pub host_address: usize,
}

/// Checks a read of so many bytes at an address, or a write, and gives the window around them.
pub type Locate = unsafe extern "C" fn(*mut c_void, usize, usize, bool) -> Window;

/// Records a rule, given as a C string, that the kernel has broken.
pub type ReportViolation = unsafe extern "C" fn(*mut c_void, *const c_char);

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
    /// Settles the order of its blocks and threads.
    pub seed: usize,
    /// The first argument of the functions below.
    pub memory: *mut c_void,
    pub read: Access,
    pub write: Access,
    pub locate: Locate,
    pub report_violation: ReportViolation,
}

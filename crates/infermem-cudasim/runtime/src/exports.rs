//! The entry points. A body is told whether it was called by its per-thread name.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;

use crate::driver::{Result, bind, init, set_device};
use crate::types::{self, *};

type Address = *mut c_void;

fn enter(name: &str, _since: i32, body: impl FnOnce(bool) -> Result) -> cudaError_t {
    body(name.ends_with("_ptsz")).err().unwrap_or(0)
}

entry_points! {
    cudaError_t;

    0 [cudaGetDeviceCount] (count: *mut c_int) => |_| {
        *count.as_mut().ok_or(cudaErrorInvalidValue)? = 0;
        init()?;
        driver!(c"cuDeviceGetCount", count => *mut c_int)
    };
    0 [cudaSetDevice] (ordinal: c_int) => |_| set_device(ordinal);
    0 [cudaGetDevice] (ordinal: *mut c_int) => |_| {
        bind()?;
        driver!(c"cuCtxGetDevice", ordinal => *mut c_int)
    };
    0 [cudaDeviceSynchronize] () => |_| {
        bind()?;
        driver!(c"cuCtxSynchronize",)
    };
    0 [cudaStreamSynchronize cudaStreamSynchronize_ptsz] (stream: cudaStream_t) => |per_thread| {
        bind()?;
        driver!(c"cuStreamSynchronize" if per_thread, stream => usize)
    };

    0 [cudaMalloc] (address: *mut *mut c_void, bytes: usize) => |_| {
        allocate(address, bytes, || driver!(c"cuMemAlloc", address => *mut Address, bytes => usize))
    };
    0 [cudaMallocManaged] (address: *mut *mut c_void, bytes: usize, flags: c_uint) => |_| {
        allocate(address, bytes, || {
            driver!(c"cuMemAllocManaged", address => *mut Address, bytes => usize, flags => c_uint)
        })
    };
    0 [cudaMallocPitch] (address: *mut *mut c_void, pitch: *mut usize, width: usize, height: usize) => |_| {
        *pitch.as_mut().ok_or(cudaErrorInvalidValue)? = 0;
        allocate(address, width.min(height), || driver!(
            c"cuMemAllocPitch",
            address => *mut Address, pitch => *mut usize, width => usize, height => usize, 4 => c_uint
        ))
    };
    0 [cudaFree] (address: *mut c_void) => |_| {
        free(address, || driver!(c"cuMemFree", address => Address))
    };

    0 [cudaMallocAsync cudaMallocAsync_ptsz] (address: *mut *mut c_void, bytes: usize, stream: cudaStream_t)
        => |per_thread| allocate(address, bytes, || {
            driver!(c"cuMemAllocAsync" if per_thread, address => *mut Address, bytes => usize, stream => usize)
        });
    0 [cudaFreeAsync cudaFreeAsync_ptsz] (address: *mut c_void, stream: cudaStream_t) => |per_thread| {
        free(address, || driver!(c"cuMemFreeAsync" if per_thread, address => Address, stream => usize))
    };

    0 [cudaMallocHost] (address: *mut *mut c_void, bytes: usize) => |_| {
        allocate(address, bytes, || driver!(c"cuMemHostAlloc", address => *mut Address, bytes => usize, 0 => c_uint))
    };
    0 [cudaHostAlloc] (address: *mut *mut c_void, bytes: usize, flags: c_uint) => |_| {
        allocate(address, bytes, || {
            driver!(c"cuMemHostAlloc", address => *mut Address, bytes => usize, flags => c_uint)
        })
    };
    0 [cudaFreeHost] (address: *mut c_void) => |_| {
        free(address, || driver!(c"cuMemFreeHost", address => Address))
    };
}

/// An empty allocation is null, and never reaches the driver.
///
/// # Safety
///
/// `address` is null or can be written.
unsafe fn allocate(address: *mut Address, bytes: usize, call: impl FnOnce() -> Result) -> Result {
    // SAFETY: the caller passes null or a writable pointer.
    *unsafe { address.as_mut() }.ok_or(cudaErrorInvalidValue)? = null_mut();
    bind()?;
    if bytes == 0 { Ok(()) } else { call() }
}

/// Freeing null only sets up the context, and programs call it for that.
fn free(address: Address, call: impl FnOnce() -> Result) -> Result {
    bind()?;
    if address.is_null() { Ok(()) } else { call() }
}

/// Answers as the driver's `cudasim_control` does. Its only answer is the signatures.
///
/// # Safety
///
/// `reply` can be called with `data`.
#[unsafe(no_mangle)]
unsafe extern "C" fn cudasim_describe_runtime(
    _request: *const c_char,
    reply: unsafe extern "C" fn(*mut c_void, *const u8, usize),
    data: *mut c_void,
) -> bool {
    let answer =
        ENTRIES.iter().map(|entry| entry.describe()).collect::<String>() + &types::describe();
    // SAFETY: the caller passes a `reply` that expects this `data` and a text.
    unsafe { reply(data, answer.as_ptr(), answer.len()) };
    true
}

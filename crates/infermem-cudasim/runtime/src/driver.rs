//! Finding the driver's functions, and giving a thread its context.
//!
//! Nothing but the library is cached, since a test may restart the driver as another version. The
//! driver's error codes are passed on as they are: the runtime's have the same numbers.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

use crate::types::*;

pub type Result<T = ()> = std::result::Result<T, cudaError_t>;

/// The version whose signatures are asked for, and so the oldest driver that will do.
const VERSION: c_int = 11_030;

type GetProcAddress = unsafe extern "C" fn(*const c_char, *mut *mut c_void, c_int, u64) -> c_uint;

static GET_PROC_ADDRESS: LazyLock<Option<GetProcAddress>> = LazyLock::new(|| {
    // SAFETY: the names are C strings, and `cuda.h` gives the function this type.
    unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
        if library.is_null() {
            return None;
        }
        std::mem::transmute::<*mut c_void, Option<GetProcAddress>>(libc::dlsym(
            library,
            c"cuGetProcAddress".as_ptr(),
        ))
    }
});

pub fn check(code: c_uint) -> Result {
    if code == 0 { Ok(()) } else { Err(code) }
}

pub fn resolve(name: &CStr, per_thread: bool) -> Result<*mut c_void> {
    const NOT_FOUND: c_uint = 500;
    const NOT_SUPPORTED: c_uint = 801;
    let get = GET_PROC_ADDRESS.ok_or(cudaErrorInsufficientDriver)?;
    let mut function = std::ptr::null_mut();
    // SAFETY: both pointers are valid.
    match unsafe { get(name.as_ptr(), &mut function, VERSION, if per_thread { 2 } else { 1 }) } {
        0 => Ok(function),
        NOT_FOUND => Err(cudaErrorCallRequiresNewerDriver),
        NOT_SUPPORTED => Err(cudaErrorInsufficientDriver),
        code => Err(code),
    }
}

/// Calls a driver function. It is unsafe: the arguments must have the types in `cuda.h`.
macro_rules! driver {
    ($name:literal $(if $per_thread:expr)?, $($argument:expr => $type:ty),*) => {
        crate::driver::resolve($name, false $(|| $per_thread)?).and_then(|function| {
            type Function = unsafe extern "C" fn($($type),*) -> std::ffi::c_uint;
            crate::driver::check(std::mem::transmute::<*mut std::ffi::c_void, Function>(function)($($argument),*))
        })
    };
}

pub fn init() -> Result {
    // SAFETY: the types are those of `cuda.h`.
    unsafe { driver!(c"cuInit", 0 => c_uint) }
}

/// Makes a device's primary context current. As in NVIDIA's runtime, it is never released.
pub fn set_device(ordinal: c_int) -> Result {
    init()?;
    let (mut device, mut context) = (0, 0);
    // SAFETY: the types are those of `cuda.h`, and the pointers are to locals.
    unsafe {
        driver!(c"cuDeviceGet", &mut device => *mut c_int, ordinal => c_int)?;
        driver!(c"cuDevicePrimaryCtxRetain", &mut context => *mut usize, device => c_int)?;
        driver!(c"cuCtxSetCurrent", context => usize)
    }
}

/// Keeps the thread's context if it has one, and otherwise gives it the first device's.
#[allow(non_upper_case_globals)]
pub fn bind() -> Result {
    let mut context = 0;
    // SAFETY: the types are those of `cuda.h`, and the pointer is to a local.
    match unsafe { driver!(c"cuCtxGetCurrent", &mut context => *mut usize) } {
        Ok(()) if context != 0 => Ok(()),
        Ok(()) | Err(cudaErrorInitializationError) => set_device(0),
        Err(code) => Err(code),
    }
}

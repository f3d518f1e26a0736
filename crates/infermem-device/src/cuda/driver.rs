//! The driver's functions, resolved here because cudarc panics on a missing library or symbol.
//!
//! What we pass has cudarc's types. What the driver writes or returns is a plain integer: a newer
//! driver may give a value that cudarc's enum lacks, and such an enum is undefined behaviour.

use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;
use std::{mem, ptr};

use cudarc::driver::sys::{self, CUresult};
use libloading::Library;

pub(super) use super::abi::Handle;
use super::abi::{CopyAttributes, KernelParams};
use crate::{Error, Result};

/// The null stream and `CU_STREAM_LEGACY`. cudarc has neither that macro nor the next.
pub(super) const LEGACY_STREAMS: [Handle; 2] = [0, 1];
/// `CU_STREAM_PER_THREAD`, which names a different stream on each thread.
pub(super) const PER_THREAD: Handle = 2;

const SUCCESS: u32 = CUresult::CUDA_SUCCESS as u32;
pub(super) const INVALID_VALUE: u32 = CUresult::CUDA_ERROR_INVALID_VALUE as u32;
pub(super) const OUT_OF_MEMORY: u32 = CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32;
const NO_DEVICE: u32 = CUresult::CUDA_ERROR_NO_DEVICE as u32;
const NOT_READY: u32 = CUresult::CUDA_ERROR_NOT_READY as u32;
pub(super) const NOT_SUPPORTED: u32 = CUresult::CUDA_ERROR_NOT_SUPPORTED as u32;
/// `CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER`, which the older bindings lack.
pub(super) const NEEDS_NEWER_DRIVER: u32 = 36;

/// The oldest that cudarc supports.
const MIN_VERSION: u32 = 11_040;

macro_rules! functions {
    (
        required { $($name:ident($($arg:ty),*);)* }
        optional { $($optional:ident($($optional_arg:ty),*) since $version:literal;)* }
    ) => {
        /// Every symbol of the driver that the back end calls, for checking that a driver or a
        /// stand-in for one is complete. The back end does without some of them. The list may change.
        pub const SYMBOLS: &[&str] = &[$(stringify!($name),)* $(stringify!($optional),)*];

        #[derive(Clone, Copy)]
        #[allow(non_snake_case, clippy::type_complexity)]
        #[allow(dead_code, reason = "the version is read before the table is built")]
        pub(super) struct Driver {
            $(pub(super) $name: unsafe extern "C" fn($($arg),*) -> u32,)*
            $(pub(super) $optional: Option<unsafe extern "C" fn($($optional_arg),*) -> u32>,)*
        }

        impl Driver {
            fn resolve(library: &Library, version: u32) -> Result<Self> {
                // SAFETY: each type is that of the symbol in `cuda.h`.
                unsafe {
                    Ok(Self {
                        $($name: symbol(library, stringify!($name))?,)*
                        $($optional: symbol(library, stringify!($optional))
                            .ok()
                            .filter(|_| version >= $version),)*
                    })
                }
            }
        }
    };
}

functions! {
    required {
        cuInit(u32);
        cuDriverGetVersion(*mut i32);
        cuGetErrorName(u32, *mut *const c_char);
        cuDeviceGetCount(*mut i32);
        cuDeviceGet(*mut i32, i32);
        cuDeviceGetName(*mut c_char, i32, i32);
        cuDeviceGetAttribute(*mut i32, sys::CUdevice_attribute, i32);
        cuDevicePrimaryCtxRetain(*mut Handle, i32);
        cuDevicePrimaryCtxRelease_v2(i32);
        cuCtxGetCurrent(*mut Handle);
        cuCtxSetCurrent(Handle);
        cuCtxPushCurrent_v2(Handle);
        cuCtxPopCurrent_v2(*mut Handle);
        cuCtxSynchronize();
        cuCtxGetDevice(*mut i32);
        cuThreadExchangeStreamCaptureMode(*mut u32);
        cuMemGetInfo_v2(*mut usize, *mut usize);
        cuMemAlloc_v2(*mut u64, usize);
        cuMemAllocManaged(*mut u64, usize, u32);
        cuMemAllocPitch_v2(*mut u64, *mut usize, usize, usize, u32);
        cuMemFree_v2(u64);
        cuMemHostAlloc(*mut *mut c_void, usize, u32);
        cuMemFreeHost(*mut c_void);
        cuMemGetAllocationGranularity(
            *mut usize, *const sys::CUmemAllocationProp, sys::CUmemAllocationGranularity_flags
        );
        cuMemAddressReserve(*mut u64, usize, usize, u64, u64);
        cuMemAddressFree(u64, usize);
        cuMemCreate(*mut u64, usize, *const sys::CUmemAllocationProp, u64);
        cuMemRelease(u64);
        cuMemMap(u64, usize, usize, u64, u64);
        cuMemUnmap(u64, usize);
        cuMemSetAccess(u64, usize, *const sys::CUmemAccessDesc, usize);
        cuMemcpyAsync(u64, u64, usize, Handle);
        cuMemsetD8Async(u64, u8, usize, Handle);
        cuStreamCreate(*mut Handle, u32);
        cuStreamDestroy_v2(Handle);
        cuStreamSynchronize(Handle);
        cuStreamWaitEvent(Handle, Handle, u32);
        cuLaunchHostFunc(Handle, unsafe extern "C" fn(*mut c_void), *mut c_void);
        cuEventCreate(*mut Handle, u32);
        cuEventDestroy_v2(Handle);
        cuEventRecord(Handle, Handle);
        cuEventQuery(Handle);
        cuEventSynchronize(Handle);
    }
    optional {
        cuMemcpyBatchAsync(
            *mut u64, *mut u64, *mut usize, usize,
            *mut CopyAttributes, *mut usize, usize, *mut usize, Handle
        ) since 12_080;
        cuMemcpyBatchAsync_v2(
            *mut u64, *mut u64, *mut usize, usize,
            *mut CopyAttributes, *mut usize, usize, Handle
        ) since 13_000;
        cuModuleLoadData(*mut Handle, *const c_void) since 11_040;
        cuModuleGetFunction(*mut Handle, Handle, *const c_char) since 11_040;
        cuModuleUnload(Handle) since 11_040;
        cuFuncGetParamInfo(Handle, usize, *mut usize, *mut usize) since 12_040;
        cuLaunchKernel(
            Handle, u32, u32, u32, u32, u32, u32, u32, Handle, *mut *mut c_void, usize
        ) since 11_040;
        cuStreamBeginCapture_v2(Handle, sys::CUstreamCaptureMode) since 11_040;
        cuStreamEndCapture(Handle, *mut Handle) since 11_040;
        cuStreamIsCapturing(Handle, *mut u32) since 11_040;
        cuGraphCreate(*mut Handle, u32) since 11_040;
        cuGraphDestroy(Handle) since 11_040;
        cuGraphAddEmptyNode(*mut Handle, Handle, *const Handle, usize) since 11_040;
        cuGraphAddKernelNode(
            *mut Handle, Handle, *const Handle, usize, *const KernelParams
        ) since 11_040;
        cuGraphAddKernelNode_v2(
            *mut Handle, Handle, *const Handle, usize, *const KernelParams
        ) since 12_000;
        cuGraphAddMemcpyNode(
            *mut Handle, Handle, *const Handle, usize, *const sys::CUDA_MEMCPY3D, Handle
        ) since 11_040;
        cuGraphAddMemsetNode(
            *mut Handle, Handle, *const Handle, usize, *const sys::CUDA_MEMSET_NODE_PARAMS, Handle
        ) since 11_040;
        cuGraphGetNodes(Handle, *mut Handle, *mut usize) since 11_040;
        cuGraphNodeGetType(Handle, *mut u32) since 11_040;
        cuGraphMemAllocNodeGetParams(Handle, *mut sys::CUDA_MEM_ALLOC_NODE_PARAMS) since 11_040;
        cuGraphMemFreeNodeGetParams(Handle, *mut u64) since 11_040;
        cuGraphMemcpyNodeGetParams(Handle, *mut sys::CUDA_MEMCPY3D) since 11_040;
        cuPointerGetAttributes(
            u32, *mut sys::CUpointer_attribute, *mut *mut c_void, u64
        ) since 11_040;
        cuGraphInstantiateWithFlags(*mut Handle, Handle, u64) since 11_040;
        cuGraphExecDestroy(Handle) since 11_040;
        cuGraphExecKernelNodeSetParams(Handle, Handle, *const KernelParams) since 11_040;
        cuGraphExecKernelNodeSetParams_v2(Handle, Handle, *const KernelParams) since 12_000;
        cuGraphExecMemcpyNodeSetParams(
            Handle, Handle, *const sys::CUDA_MEMCPY3D, Handle
        ) since 11_040;
        cuGraphExecMemsetNodeSetParams(
            Handle, Handle, *const sys::CUDA_MEMSET_NODE_PARAMS, Handle
        ) since 11_040;
        cuGraphLaunch(Handle, Handle) since 11_040;
        cuDeviceGetGraphMemAttribute(i32, sys::CUgraphMem_attribute, *mut u64) since 11_040;
        cuDeviceGraphMemTrim(i32) since 11_040;
    }
}

/// Calls a function of the driver, and names it in the error. Use it in an `unsafe` block.
/// A `?` follows the name of an optional one.
macro_rules! call {
    ($driver:expr, $name:ident?($($arg:expr),*)) => {
        match $driver.$name {
            Some(function) => $driver.check(stringify!($name), function($($arg),*)),
            None => Err($crate::Error::Unsupported {
                operation: concat!("with this driver, ", stringify!($name)),
            }),
        }
    };
    ($driver:expr, $name:ident($($arg:expr),*)) => {
        $driver.check(stringify!($name), ($driver.$name)($($arg),*))
    };
}
pub(super) use call;

/// # Safety
///
/// `T` is the type of the function `name`.
unsafe fn symbol<T: Copy>(library: &Library, name: &str) -> Result<T> {
    // SAFETY: the caller vouches for the type. The pointer stays valid, as the driver is never
    // unloaded.
    unsafe { library.get::<T>(name) }.map(|symbol| *symbol).map_err(no_driver)
}

fn no_driver(error: libloading::Error) -> Error {
    let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
    Error::NoDriver { cause }
}

impl Driver {
    /// Loads and starts the driver, and counts its devices.
    pub(super) fn load() -> Result<(Self, usize)> {
        // The versioned name comes first: where a toolkit is installed, the other may be a stub.
        let [first, second] =
            if cfg!(windows) { ["nvcuda.dll"; 2] } else { ["libcuda.so.1", "libcuda.so"] };
        // SAFETY: loading runs the driver's initialisers, which have no preconditions.
        let library =
            unsafe { Library::new(first).or_else(|error| Library::new(second).or(Err(error))) };
        let library = mem::ManuallyDrop::new(library.map_err(no_driver)?);

        // An old driver lacks other symbols, so its version is read first.
        let mut version = 0;
        // SAFETY: this is the type of `cuDriverGetVersion`, which may be called before `cuInit`.
        let code = unsafe {
            symbol::<unsafe extern "C" fn(*mut i32) -> u32>(&library, "cuDriverGetVersion")?(
                &mut version,
            )
        };
        let version = version.unsigned_abs();
        if code == SUCCESS && version < MIN_VERSION {
            return Err(Error::OldDriver { version, min_version: MIN_VERSION });
        }
        let driver = Self::resolve(&library, version)?;
        driver.check("cuDriverGetVersion", code)?;

        let mut count = 0;
        // SAFETY: these calls need no context, and `count` is a local.
        let started = unsafe {
            call!(driver, cuInit(0)).and_then(|()| call!(driver, cuDeviceGetCount(&mut count)))
        };
        match started {
            Err(error) if code_of(&error) != Some(NO_DEVICE) => Err(error),
            _ => Ok((driver, count.unsigned_abs() as usize)),
        }
    }

    #[inline]
    pub(super) fn check(&self, operation: &'static str, code: u32) -> Result<()> {
        if code == SUCCESS { Ok(()) } else { Err(self.error(operation, code)) }
    }

    /// As `check`, for a call that may answer "not yet".
    pub(super) fn is_ready(&self, operation: &'static str, code: u32) -> Result<bool> {
        if code == NOT_READY { Ok(false) } else { self.check(operation, code).map(|()| true) }
    }

    #[cold]
    fn error(&self, operation: &'static str, code: u32) -> Error {
        let mut name = ptr::null();
        // SAFETY: on success the driver gives a static C string.
        let name = unsafe {
            ((self.cuGetErrorName)(code, &mut name) == SUCCESS && !name.is_null())
                .then(|| CStr::from_ptr(name))
        };
        let name = name.and_then(|name| name.to_str().ok()).unwrap_or("CUDA error");
        Error::Backend { operation, cause: Arc::new(DriverError { code, name }) }
    }
}

/// Runs a clean-up call whose failure no caller can be told of, and tries once more if it fails. A
/// second failure means that the context is lost, and with it whatever was to be cleaned up.
pub(super) fn retry_once(mut work: impl FnMut() -> Result<()>) {
    if let Err(error) = work().or_else(|_| work()) {
        tracing::warn!(%error, "the CUDA driver refused to clean up");
    }
}

/// Logs the failure of a call that the caller can do without. If it lasts, a later wait returns it.
#[inline]
pub(super) fn log_failure<T>(what: &'static str, outcome: Result<T>) {
    if let Err(error) = outcome {
        tracing::debug!(%error, "{what} failed");
    }
}

pub(super) fn code_of(error: &Error) -> Option<u32> {
    match error {
        Error::Backend { cause, .. } => cause.downcast_ref().map(DriverError::code),
        _ => None,
    }
}

/// What the driver answered: the cause of an [`Error::Backend`] on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name} ({code})")]
pub struct DriverError {
    code: u32,
    name: &'static str,
}

impl DriverError {
    /// The `CUresult`.
    pub fn code(&self) -> u32 {
        self.code
    }
}

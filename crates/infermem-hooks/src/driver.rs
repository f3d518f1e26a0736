//! The questions that the detours ask of the driver.

#![allow(unsafe_code)]

use std::{cell::Cell, ffi::c_int, sync::OnceLock};

/// A `CUresult`, as an integer: the detours pass on whatever code the driver gives.
///
/// The two codes are all that this crate takes from `cuda.h`. They do not come from cudarc, whose
/// features could link the driver into the preloaded library, which must load without one.
pub(crate) type Status = c_int;
pub(crate) const SUCCESS: Status = 0;
pub(crate) const ERROR_DEINITIALIZED: Status = 4;

#[cfg(test)]
const _: () = {
    use cudarc::driver::sys::CUresult;
    assert!(SUCCESS == CUresult::CUDA_SUCCESS as Status);
    assert!(ERROR_DEINITIALIZED == CUresult::CUDA_ERROR_DEINITIALIZED as Status);
};

/// The driver's functions, each absent if this driver lacks it. Handles are `usize`.
pub(crate) struct Queries {
    pub get_current: Option<unsafe extern "C" fn(*mut usize) -> Status>,
    pub primary_state: Option<unsafe extern "C" fn(c_int, *mut u32, *mut c_int) -> Status>,
    pub primary_retain: Option<unsafe extern "C" fn(*mut usize, c_int) -> Status>,
    pub primary_release: Option<unsafe extern "C" fn(c_int) -> Status>,
}

pub(crate) static QUERIES: OnceLock<Queries> = OnceLock::new();

thread_local! {
    static IS_IN_DRIVER: Cell<bool> = const { Cell::new(false) };
}

/// Whether this call comes from the driver itself, on behalf of one that is already being watched.
pub(crate) fn is_nested() -> bool {
    IS_IN_DRIVER.get()
}

/// Calls the driver. Any hooked function that it calls in turn gives no event.
pub(crate) fn enter<T>(call: impl FnOnce() -> T) -> T {
    let was_in_driver = IS_IN_DRIVER.replace(true);
    let result = call();
    IS_IN_DRIVER.set(was_in_driver);
    result
}

pub(crate) fn current_context() -> Option<usize> {
    let (get_current, mut context) = (QUERIES.get()?.get_current?, 0);
    // SAFETY: `cuCtxGetCurrent` writes one handle, to a local.
    let status = unsafe { get_current(&mut context) };
    (status == SUCCESS && context != 0).then_some(context)
}

pub(crate) fn is_primary_active(device: c_int) -> Option<bool> {
    let (state, mut flags, mut active) = (QUERIES.get()?.primary_state?, 0, 0);
    // SAFETY: the driver validates `device`, and writes two integers, to locals.
    (unsafe { state(device, &mut flags, &mut active) } == SUCCESS).then_some(active != 0)
}

/// The device's primary context, if it is active. Only retaining it reveals its handle.
pub(crate) fn primary_context(device: c_int) -> Option<usize> {
    let queries = QUERIES.get()?;
    let (retain, release, mut context) = (queries.primary_retain?, queries.primary_release?, 0);
    if !is_primary_active(device)? {
        return None;
    }
    // SAFETY: the retain writes one handle to a local, and the release balances that retain.
    enter(|| unsafe {
        (retain(&mut context, device) == SUCCESS).then(|| {
            release(device);
            context
        })
    })
}

//! Redirects the driver's entry points to the detours, once.

#![allow(unsafe_code)]

mod library;
mod patch;

use std::ffi::c_int;
use std::sync::{OnceLock, atomic::Ordering::Release};

use self::{library::Library, patch::Patch};
use crate::detours::{self, Detour};
use crate::driver::{QUERIES, Queries};
use crate::{InstallError, tracker};

/// A failure to patch is final. The lack of a driver is not, and is never stored here.
static OUTCOME: OnceLock<Result<(), InstallError>> = OnceLock::new();

struct Target {
    detour: Detour,
    address: usize,
    len_bytes: Option<usize>,
}

pub(crate) fn is_driver_loaded() -> bool {
    OUTCOME.get().is_some() || library::loaded_path().is_some()
}

pub(crate) fn install() -> Result<(), InstallError> {
    if let Some(outcome) = OUTCOME.get() {
        return outcome.clone();
    }
    // A library's initialiser may call this with the loader's lock held, so everything that needs
    // that lock is done before ours is taken.
    let library = Library::open()?;
    let targets = targets(&library)?;
    // SAFETY: the fields have the types that `cuda.h` gives these functions.
    let queries = unsafe {
        Queries {
            get_current: library.function("cuCtxGetCurrent"),
            primary_state: library.function("cuDevicePrimaryCtxGetState"),
            primary_retain: library.function("cuDevicePrimaryCtxRetain"),
            primary_release: library.function("cuDevicePrimaryCtxRelease_v2"),
        }
    };
    QUERIES.get_or_init(|| queries);
    OUTCOME.get_or_init(|| redirect(&targets)).clone()
}

/// The functions to patch. An older driver lacks some, and two names may share one.
fn targets(library: &Library) -> Result<Vec<Target>, InstallError> {
    if library.symbol("cuMemAlloc_v2").is_none() {
        return Err(InstallError::NoDriver { cause: "libcuda has no cuMemAlloc_v2".into() });
    }
    let mut targets: Vec<Target> = Vec::new();
    for detour in detours::all() {
        if let Some(address) = library.symbol(detour.symbol)
            && targets.iter().all(|target| target.address != address as usize)
        {
            let len_bytes = library::function_len_bytes(address);
            targets.push(Target { detour, address: address as usize, len_bytes });
        }
    }
    Ok(targets)
}

/// Prepares every patch before applying any, so that one awkward function leaves all untouched.
fn redirect(targets: &[Target]) -> Result<(), InstallError> {
    let mut patches = Vec::new();
    for Target { detour, address, len_bytes } in targets {
        let failed = |cause| InstallError::Patch { symbol: detour.symbol, cause };
        let len_bytes = len_bytes.ok_or_else(|| failed("its length is unknown".into()))?;
        // SAFETY: the loader gave this function's extent, and its library is never unloaded.
        let patch = unsafe { Patch::prepare(*address, len_bytes, detour.function as usize) };
        let patch = patch.map_err(failed)?;
        detour.original.store(patch.trampoline(), Release);
        patches.push((patch, failed));
    }
    // SAFETY: the handler touches only atomics.
    unsafe { libc::pthread_atfork(None, None, Some(tracker::stop_after_fork)) };
    // SAFETY: each detour has its function's signature, and now knows its trampoline.
    // `crate::install` states when another thread could be caught among displaced instructions.
    patches.into_iter().try_for_each(|(patch, failed)| unsafe { patch.apply() }.map_err(failed))?;
    tracker::start();
    Ok(())
}

/// Holds off `pthread_cancel`, which would act at a handler's first I/O and abort the process.
pub(crate) fn without_cancellation(run: impl FnOnce()) {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    unsafe extern "C" {
        fn pthread_setcancelstate(state: c_int, previous: *mut c_int) -> c_int;
    }
    let mut previous = 0;
    // SAFETY: the call writes one integer, to a local.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut previous) };
    run();
    // SAFETY: this restores the state that the first call returned.
    unsafe { pthread_setcancelstate(previous, &mut 0) };
}

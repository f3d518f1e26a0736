//! Sees the CUDA allocations made by any code in the process, after UCX's memory hooks.
//!
//! ```
//! use infermem_hooks::AllocEventFilter;
//!
//! match infermem_hooks::install() {
//!     Ok(hooks) => {
//!         let handler = hooks.register(AllocEventFilter::Both, 0, |event| {
//!             println!("{:?}: {} bytes of {}", event.kind, event.size_bytes, event.memory_type);
//!         });
//!         // Allocate through cudarc, the runtime API, cuBLAS or anything else.
//!         assert_eq!(hooks.lookup(0x1000), None);
//!         handler.unregister();
//!     }
//!     Err(error) => println!("no hooks here: {error}"),
//! }
//! ```
//!
//! [`install()`] patches the driver's entry points, so it does not matter how a caller found them.
//! That is supported on x86-64 Linux with glibc.
//!
//! | Allocated by | Memory type | Freed by |
//! |---|---|---|
//! | `cuMemAlloc`, `cuMemAllocPitch` | `Cuda` | `cuMemFree`, `cuMemFreeAsync`, its context's end |
//! | `cuMemAllocManaged` | `CudaManaged` | the same |
//! | `cuMemAllocAsync`, `cuMemAllocFromPoolAsync` | `Cuda` | `cuMemFree`, `cuMemFreeAsync` |
//! | `cuMemAllocHost`, `cuMemHostAlloc` | `HostPinned` | `cuMemFreeHost`, its context's end |
//! | `cuMemHostRegister` | `HostPinned` | `cuMemHostUnregister`, its context's end |
//! | `cuMemMap` | `Cuda` | `cuMemUnmap` |
//!
//! An [`Allocation`]'s label is the name of the call that made it.

#![cfg_attr(
    not(all(target_os = "linux", target_env = "gnu", target_arch = "x86_64")),
    allow(dead_code, reason = "nothing leads to the detours where they cannot be installed")
)]

mod detours;
mod driver;
mod error;
mod table;
mod tracker;

#[cfg(all(target_os = "linux", target_env = "gnu", target_arch = "x86_64"))]
mod install;
#[cfg(not(all(target_os = "linux", target_env = "gnu", target_arch = "x86_64")))]
#[path = "unsupported.rs"]
mod install;

pub use infermem_device::{
    AllocEvent, AllocEventFilter, AllocEventKind, Allocation, MemoryType, Registration,
};

pub use crate::{detours::SYMBOLS, error::InstallError};

/// Loads the CUDA driver if need be, and hooks it for the rest of the process's life.
///
/// It needs no GPU and no context, and calling it again is harmless. Call it early: earlier
/// allocations stay unknown.
///
/// Other threads may be using the driver. Each function is patched by one aligned store that
/// changes only its first instruction, which is always possible if that has five bytes or more, as
/// in NVIDIA's driver 595. A shorter one needs a free page at an address that the next bytes
/// dictate. If there is none they change too, and a thread that is about to run them at that
/// moment can crash. Installing before other threads use CUDA rules that out.
pub fn install() -> Result<Hooks, InstallError> {
    install::install().map(|()| Hooks(()))
}

/// As [`install()`], but gives `None` rather than load a driver that the process has not loaded.
pub fn install_if_loaded() -> Result<Option<Hooks>, InstallError> {
    install::is_driver_loaded().then(install).transpose()
}

/// The hooks of this process, from [`install()`]. Dropping this changes nothing.
#[derive(Clone, Copy, Debug)]
pub struct Hooks(());

impl Hooks {
    /// Adds a handler. Lower priorities run first, and ties run in the order of registration.
    ///
    /// It runs on the thread that called the driver, after an allocation and before a free. It may
    /// register, unregister, look up and panic. It may allocate and free too, which gives no
    /// events, though [`lookup`](Self::lookup) stays right.
    ///
    /// Two cases cannot be known in advance. If the driver refuses a free, the allocation is
    /// announced again. If the last release of a primary context takes memory with it, the free
    /// events follow the release.
    pub fn register(
        &self,
        filter: AllocEventFilter,
        priority: i32,
        function: impl Fn(&AllocEvent) + Send + Sync + 'static,
    ) -> Registration {
        tracker::EVENTS.register(filter, priority, function)
    }

    /// The live allocation that contains `address`, the padding of its rows included.
    pub fn lookup(&self, address: usize) -> Option<Allocation> {
        tracker::lookup(address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_without_the_driver_is_left_alone_or_told_why() {
        let outcome = install_if_loaded();
        if cfg!(all(target_os = "linux", target_env = "gnu", target_arch = "x86_64")) {
            assert!(matches!(outcome, Ok(None)));
        } else {
            assert!(matches!(outcome, Err(InstallError::Unsupported { .. })));
        }
    }
}

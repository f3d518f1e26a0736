//! The functions that stand in for the driver's.
//!
//! `install` makes each of the driver's entry points jump to its detour. The detour runs the
//! original code through a trampoline, and tells `tracker` after an allocation or before a free.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};
use std::sync::atomic::{AtomicUsize, Ordering::Acquire};

use crate::MemoryType::{self, Cuda, CudaManaged, HostPinned};
use crate::driver::{self, ERROR_DEINITIALIZED, SUCCESS, Status};
use crate::table::{Family, Selection};
use crate::{Allocation, tracker};

pub(crate) struct Detour {
    pub symbol: &'static str,
    pub function: *const (),
    /// Where to call the driver's own code. Set before anything leads to `function`.
    pub original: &'static AtomicUsize,
}

/// Declares a detour for each symbol, whose body sees the arguments and a `Call`.
macro_rules! detours {
    ($($($symbol:ident)|+: fn $parameters:tt => |$call:ident| $body:expr;)+) => {
        /// Every symbol that is patched, where the driver has it. Memory that comes from any
        /// other is not seen. The list may grow.
        pub const SYMBOLS: &[&str] = &[$($(stringify!($symbol)),+),+];

        pub(crate) fn all() -> Vec<Detour> {
            vec![$($(detours!(@one $symbol $parameters $call $body)),+),+]
        }
    };
    (@one $symbol:ident ($($name:ident: $type:ty),+) $call:ident $body:expr) => {{
        static ORIGINAL: AtomicUsize = AtomicUsize::new(0);
        unsafe extern "C" fn detour($($name: $type),+) -> Status {
            type Original = unsafe extern "C" fn($($type),+) -> Status;
            // SAFETY: this is the trampoline of the function with this signature, and it gets the
            // arguments that our caller meant for it.
            let original = || unsafe {
                std::mem::transmute::<usize, Original>(ORIGINAL.load(Acquire))($($name),+)
            };
            if driver::is_nested() || !tracker::is_recording() {
                return original();
            }
            let $call = Call { symbol: stringify!($symbol), original: &original };
            $body
        }
        Detour { symbol: stringify!($symbol), function: detour as *const (), original: &ORIGINAL }
    }};
}

// The allocation functions without `_v2` take 32-bit addresses, and cannot serve a 64-bit process.
detours! {
    cuMemAlloc_v2: fn(out: Out, size: usize)
        => |call| call.allocate(Family::Device, Cuda, || (out.get(), size));
    cuMemAllocManaged: fn(out: Out, size: usize, flags: c_uint)
        => |call| call.allocate(Family::Device, CudaManaged, || (out.get(), size));
    cuMemAllocPitch_v2: fn(out: Out, pitch: Out, width: usize, height: usize, element: c_uint)
        => |call| call.allocate_pitched(out, pitch, width, height);
    cuMemAllocAsync | cuMemAllocAsync_ptsz: fn(out: Out, size: usize, stream: usize)
        => |call| call.allocate_without_context(Family::Device, || (out.get(), size));
    cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz:
        fn(out: Out, size: usize, pool: usize, stream: usize)
        => |call| call.allocate_without_context(Family::Device, || (out.get(), size));
    cuMemFree_v2: fn(address: usize)
        => |call| call.free(&Selection::At(address, Family::Device));
    cuMemFreeAsync | cuMemFreeAsync_ptsz: fn(address: usize, stream: usize)
        => |call| call.free(&Selection::At(address, Family::Device));

    cuMemAllocHost_v2: fn(out: Out, size: usize)
        => |call| call.allocate(Family::Host, HostPinned, || (out.get(), size));
    cuMemHostAlloc: fn(out: Out, size: usize, flags: c_uint)
        => |call| call.allocate(Family::Host, HostPinned, || (out.get(), size));
    cuMemFreeHost: fn(address: usize)
        => |call| call.free(&Selection::At(address, Family::Host));
    cuMemHostRegister | cuMemHostRegister_v2: fn(address: usize, size: usize, flags: c_uint)
        => |call| call.allocate(Family::Registered, HostPinned, || (address, size));
    cuMemHostUnregister: fn(address: usize)
        => |call| call.free(&Selection::At(address, Family::Registered));

    cuMemMap: fn(address: usize, size: usize, offset: usize, handle: u64, flags: u64)
        => |call| call.allocate_without_context(Family::Mapped, || (address, size));
    cuMemUnmap: fn(address: usize, size: usize)
        => |call| call.free(&Selection::MappedWithin(address..address.saturating_add(size)));

    cuCtxDestroy | cuCtxDestroy_v2: fn(context: usize)
        => |call| call.destroy(Some(context));
    cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2: fn(device: c_int)
        => |call| call.destroy(driver::primary_context(device));
    cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2: fn(device: c_int)
        => |call| call.release_primary(device);
}

/// Where the driver writes an address or a size.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Out(*const usize);

impl Out {
    /// Only for after the call has succeeded.
    fn get(self) -> usize {
        // SAFETY: the driver has just written there, unless it is null.
        if self.0.is_null() { 0 } else { unsafe { self.0.read_unaligned() } }
    }
}

/// A call to the driver that is yet to be made.
struct Call<'a> {
    symbol: &'static str,
    original: &'a dyn Fn() -> Status,
}

impl Call<'_> {
    fn allocate(
        self,
        family: Family,
        memory_type: MemoryType,
        extent: impl FnOnce() -> (usize, usize),
    ) -> Status {
        self.record(family, |label| {
            let (address, size_bytes) = extent();
            (Allocation::new(address, size_bytes, memory_type, label), driver::current_context())
        })
    }

    fn allocate_without_context(
        self,
        family: Family,
        extent: impl FnOnce() -> (usize, usize),
    ) -> Status {
        self.record(family, |label| {
            let (address, size_bytes) = extent();
            (Allocation::new(address, size_bytes, Cuda, label), None)
        })
    }

    fn allocate_pitched(self, out: Out, pitch: Out, width: usize, height: usize) -> Status {
        self.record(Family::Device, |label| {
            let mut pitched = Allocation::new(out.get(), width.saturating_mul(height), Cuda, label);
            pitched.reserved_bytes = pitch.get().saturating_mul(height);
            pitched.pitch_bytes = Some(pitch.get());
            (pitched, driver::current_context())
        })
    }

    /// Makes the call and, if it succeeds, records the allocation and the context that owns it.
    fn record(
        self,
        family: Family,
        describe: impl FnOnce(&str) -> (Allocation, Option<usize>),
    ) -> Status {
        let status = driver::enter(self.original);
        if status == SUCCESS {
            let label = self.symbol.split_once('_').map_or(self.symbol, |(name, _)| name);
            let (allocation, context) = describe(label);
            // Some calls answer a request for no bytes with success and a null address.
            if allocation.address != 0 && allocation.size_bytes != 0 {
                tracker::add(allocation, family, context);
            }
        }
        status
    }

    fn free(self, selection: &Selection) -> Status {
        let records = tracker::remove(selection);
        let status = driver::enter(self.original);
        // A driver that has shut down, as static destructors often find it, has freed everything.
        if status != SUCCESS && status != ERROR_DEINITIALIZED {
            for record in records {
                tracker::add(record.allocation, record.family, record.context);
            }
        }
        status
    }

    fn destroy(self, context: Option<usize>) -> Status {
        match context {
            Some(context) => self.free(&Selection::OwnedBy { context, before_serial: u64::MAX }),
            None => driver::enter(self.original),
        }
    }

    /// The driver does not tell its reference count, so only afterwards is a release known to
    /// have been the last.
    fn release_primary(self, device: c_int) -> Status {
        let context = driver::primary_context(device);
        let before_serial = tracker::next_serial();
        let status = driver::enter(self.original);
        if let Some(context) = context
            && driver::is_primary_active(device) == Some(false)
        {
            tracker::remove(&Selection::OwnedBy { context, before_serial });
        }
        status
    }
}

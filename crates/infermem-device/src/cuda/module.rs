//! Code that is loaded onto a GPU.

use std::ffi::CString;
use std::sync::Arc;

use super::context::Context;
use super::driver::{Handle, call};
use super::kernel::Kernel;
use crate::backend::deferred;
use crate::{Device, Error, Result};

struct Loaded {
    context: Arc<Context>,
    handle: Handle,
}

impl Drop for Loaded {
    fn drop(&mut self) {
        let (context, module) = (Arc::clone(&self.context), self.handle);
        deferred::release(move || {
            // SAFETY: the module is ours, and its kernels and their launches are gone.
            context.raw.clean_up(|driver| unsafe { call!(driver, cuModuleUnload?(module)) });
        });
    }
}

/// Kernels on a GPU. It stays loaded while a clone, a kernel, a graph or queued work uses it.
#[derive(Clone)]
pub struct Module {
    loaded: Arc<Loaded>,
    device: Device,
}

impl Module {
    /// Has the driver compile PTX for `device`.
    pub fn from_ptx(device: &Device, ptx: &str) -> Result<Self> {
        let (context, ptx, mut handle) = (device.driver_context()?, c_string(ptx)?, 0);
        // SAFETY: the context is current, and the text ends with a NUL.
        context.raw.enter(|driver| unsafe {
            call!(driver, cuModuleLoadData?(&mut handle, ptx.as_ptr().cast()))
        })?;
        let loaded = Arc::new(Loaded { context: Arc::clone(context), handle });
        Ok(Self { loaded, device: device.clone() })
    }

    /// The kernel of this name.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let (c_name, mut function) = (c_string(name)?, 0);
        // SAFETY: the module is live, and the name ends with a NUL.
        self.loaded.context.raw.enter(|driver| unsafe {
            call!(driver, cuModuleGetFunction?(&mut function, self.loaded.handle, c_name.as_ptr()))
        })?;
        // SAFETY: the function is of this device's context while its module is loaded.
        unsafe { Kernel::new(&self.device, name, function, Box::new(Arc::clone(&self.loaded))) }
    }
}

impl std::fmt::Debug for Module {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Module").field("device", &self.device).finish_non_exhaustive()
    }
}

fn c_string(text: &str) -> Result<CString> {
    // The compiler's own output ends with one.
    CString::new(text.trim_end_matches('\0'))
        .map_err(|_| Error::Unsupported { operation: "a NUL inside PTX or a kernel's name" })
}

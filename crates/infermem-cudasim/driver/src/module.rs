//! Modules, and the host code that runs their kernels: compiled from the source, or registered.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::ops::Range;

use crate::call::Call;
use crate::compiled;
use crate::error::{
    INVALID_HANDLE, INVALID_PTX, INVALID_VALUE, NOT_FOUND, Result, UNSUPPORTED_PTX_VERSION,
    failure, misuse, require,
};
use crate::kernel_abi::RunKernel;
use crate::ptx::{self, Layout, Ptx};
use crate::state::{State, new_handle};
use crate::types::*;

/// How a cubin and a fat binary start.
const BINARY_MAGICS: [&[u8]; 2] = [b"\x7fELF", b"\x50\xed\x55\xba"];

#[derive(Clone)]
pub struct Registration {
    pub run: RunKernel,
    pub number: usize,
    pub parameter_bytes: Vec<usize>,
}

pub struct Module {
    pub context: CUcontext,
    /// `None` for a binary image, which is taken to hold every registered kernel.
    entries: Option<BTreeMap<String, Layout>>,
}

pub struct Function {
    module: CUmodule,
    pub context: CUcontext,
    pub name: String,
    pub layout: Layout,
    pub registration: Registration,
}

impl State {
    pub fn function(&self, handle: CUfunction) -> Result<&Function> {
        self.functions.get(&handle).ok_or_else(|| {
            let rule = format!("{handle:#x} is not a function, or its module was unloaded");
            misuse(INVALID_HANDLE, rule)
        })
    }

    /// Going past the last parameter is how a program counts them.
    pub fn parameter(&self, function: CUfunction, index: usize) -> Result<Range<usize>> {
        self.function(function)?.layout.get(index).cloned().ok_or(failure(INVALID_VALUE))
    }
}

impl Call {
    /// # Safety
    ///
    /// `image` is null or has a zero byte, as text and both binary formats do.
    pub unsafe fn load_module(&mut self, image: *const c_void) -> Result<CUmodule> {
        let context = self.current()?;
        require!(!image.is_null(), INVALID_VALUE, "the image is null");
        // SAFETY: the caller passes an image that has a NUL, and it is not null.
        let image = unsafe { CStr::from_ptr(image.cast()) };
        let entries = if BINARY_MAGICS.iter().any(|magic| image.to_bytes().starts_with(magic)) {
            None
        } else {
            let ptx = Ptx::parse(&image.to_string_lossy()).ok_or(failure(INVALID_PTX))?;
            if ptx.least_driver > self.version {
                return Err(failure(UNSUPPORTED_PTX_VERSION));
            }
            Some(ptx.entries)
        };
        let handle = new_handle();
        self.modules.insert(handle, Module { context, entries });
        Ok(handle)
    }

    fn module(&self, handle: CUmodule) -> Result<&Module> {
        let current = self.current()?;
        let module = self.modules.get(&handle);
        let module = module
            .ok_or_else(|| misuse(INVALID_HANDLE, format!("{handle:#x} is not a live module")))?;
        require!(module.context == current, INVALID_CONTEXT, "the module's context is not current");
        Ok(module)
    }

    pub fn unload_module(&mut self, handle: CUmodule) -> Result {
        self.module(handle)?;
        self.modules.remove(&handle);
        self.functions.retain(|_, function| function.module != handle);
        Ok(())
    }

    pub fn find_function(&mut self, module: CUmodule, name: &[u8]) -> Result<CUfunction> {
        let name = String::from_utf8_lossy(name).into_owned();
        let Module { context, entries } = self.module(module)?;
        let mut known = self.functions.iter();
        if let Some((&handle, _)) = known.find(|(_, f)| f.module == module && f.name == name) {
            return Ok(handle);
        }
        let declared = entries.as_ref().map(|entries| entries.get(&name).ok_or(failure(NOT_FOUND)));
        let declared = declared.transpose()?.cloned();
        let registration = self.kernels.get(&name).cloned().or_else(|| compiled::find(&name));
        let registration = registration
            .ok_or_else(|| misuse(NOT_FOUND, format!("no kernel is registered as `{name}`")))?;
        let registered = &registration.parameter_bytes;
        let natural = |&bytes: &usize| (bytes, 1 << bytes.trailing_zeros().min(3));
        let layout = declared.unwrap_or_else(|| ptx::lay_out(registered.iter().map(natural)));
        let sizes: Vec<_> = layout.iter().map(Range::len).collect();
        require!(
            sizes == *registered,
            INVALID_VALUE,
            "`{name}` has parameters of {sizes:?} bytes, and is registered with {registered:?}"
        );
        let function = Function { module, context: *context, name, layout, registration };
        let handle = new_handle();
        self.functions.insert(handle, function);
        Ok(handle)
    }
}

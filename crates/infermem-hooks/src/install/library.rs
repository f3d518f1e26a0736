//! Finds the driver and its functions through the dynamic loader.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_int, c_void};
use std::{mem::MaybeUninit, ptr};

use crate::InstallError;

/// From `dlfcn.h`: asks `dladdr1` for the symbol's table entry.
const RTLD_DL_SYMENT: c_int = 1;

/// The driver, which is never unloaded once it has been opened here.
pub(crate) struct Library(*mut c_void);

impl Library {
    /// The driver that the process has loaded, wherever from, or else the system's.
    pub fn open() -> Result<Self, InstallError> {
        let open = |name: &CStr| {
            // SAFETY: this runs the initialisers of the CUDA driver, as any use of CUDA does.
            let handle =
                unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NODELETE) };
            if handle.is_null() { Err(no_driver()) } else { Ok(Self(handle)) }
        };
        match loaded_path() {
            Some(path) => open(&path),
            None => open(c"libcuda.so.1").or_else(|error| open(c"libcuda.so").map_err(|_| error)),
        }
    }

    pub fn symbol(&self, name: &str) -> Option<*mut c_void> {
        let name = CString::new(name).ok()?;
        // SAFETY: the handle is open and the name is a C string.
        let address = unsafe { libc::dlsym(self.0, name.as_ptr()) };
        if address.is_null() {
            // The program should not find our error when it next asks for its own.
            loader_error();
            return None;
        }
        Some(address)
    }

    /// # Safety
    ///
    /// `F` must be the type of a pointer to that function.
    pub unsafe fn function<F>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller vouches for the type.
        self.symbol(name).map(|address| unsafe { std::mem::transmute_copy(&address) })
    }
}

/// The length of the exported function at `address`, if its symbol gives one.
pub(crate) fn function_len_bytes(address: *mut c_void) -> Option<usize> {
    let (mut info, mut symbol) = (MaybeUninit::uninit(), ptr::null_mut());
    // SAFETY: `dladdr1` writes only to the two locals. The symbol lies in a library that stays
    // loaded.
    let symbol = unsafe {
        libc::dladdr1(address, info.as_mut_ptr(), &mut symbol, RTLD_DL_SYMENT);
        symbol.cast::<libc::Elf64_Sym>().as_ref()?
    };
    (symbol.st_size > 0).then_some(symbol.st_size as usize)
}

/// The path of the first loaded library whose name is `libcuda.so`, with any version.
pub(crate) fn loaded_path() -> Option<CString> {
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, out: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record, whose name is a C string.
        let path = unsafe { CStr::from_ptr((*info).dlpi_name) };
        let name = path.to_bytes().rsplit(|&byte| byte == b'/').next();
        let is_driver = name.is_some_and(|name| name.starts_with(b"libcuda.so"));
        if is_driver {
            // SAFETY: `out` points to `found` below, which outlives the iteration.
            unsafe { *out.cast() = Some(path.to_owned()) };
        }
        is_driver.into()
    }
    let mut found: Option<CString> = None;
    // SAFETY: `visit` expects this pointer, and is not called after the return.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    found
}

fn no_driver() -> InstallError {
    InstallError::NoDriver { cause: loader_error().unwrap_or_else(|| "it did not load".into()) }
}

fn loader_error() -> Option<String> {
    // SAFETY: `dlerror` gives null, or a C string that lasts until this thread next calls the loader.
    unsafe {
        let message = libc::dlerror();
        (!message.is_null()).then(|| CStr::from_ptr(message).to_string_lossy().into_owned())
    }
}

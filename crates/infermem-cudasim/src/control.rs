//! Loading the driver, and sending it requests as text.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_void};
use std::mem::ManuallyDrop;
use std::sync::OnceLock;

use libloading::Library;

use crate::folder;

type Reply = unsafe extern "C" fn(*mut c_void, *const u8, usize);
type Control = unsafe extern "C" fn(*const c_char, Reply, *mut c_void) -> bool;

/// Loads one of the libraries for good, and finds its control function.
fn load(file: &str, symbol: &str) -> Control {
    let path = folder().join(file);
    // SAFETY: the simulator runs no code when loaded, and gives its control functions this type.
    let control = unsafe {
        Library::new(&path)
            .and_then(|library| ManuallyDrop::new(library).get(symbol).map(|found| *found))
    };
    control.unwrap_or_else(|error| panic!("cannot load {}: {error:?}", path.display()))
}

fn send(control: Control, request: &str) -> String {
    unsafe extern "C" fn reply(answer: *mut c_void, text: *const u8, bytes: usize) {
        // SAFETY: `answer` is the vector below, and the simulator passes `bytes` bytes of text.
        unsafe { (*answer.cast::<Vec<u8>>()).extend(std::slice::from_raw_parts(text, bytes)) };
    }
    let text = CString::new(request).expect("a request has no zero byte");
    let mut answer = Vec::<u8>::new();
    // SAFETY: the request is a C string, and `reply` is given the vector that it expects.
    let understood = unsafe { control(text.as_ptr(), reply, (&raw mut answer).cast()) };
    assert!(understood, "the simulated driver refused `{request}`: does it have that entry point?");
    String::from_utf8_lossy(&answer).into_owned()
}

pub(crate) fn ask(request: &str) -> String {
    static DRIVER: OnceLock<Control> = OnceLock::new();
    let driver = DRIVER.get_or_init(|| {
        let driver = load("libcuda.so.1", "cudasim_control");
        assert!(
            send(driver, "take-library-names") == "true",
            "another libcuda is loaded already, or libcuda.so in {} is not a link to libcuda.so.1",
            folder().display()
        );
        driver
    });
    send(*driver, request)
}

/// The driver's functions, types and constants, one on each line.
pub fn describe_driver() -> String {
    ask("describe")
}

/// The runtime's functions, types and constants, one on each line.
pub fn describe_runtime() -> String {
    send(load("libcudart.so", "cudasim_describe_runtime"), "describe")
}

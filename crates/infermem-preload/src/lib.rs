//! The library that `infermem trace` preloads into a program. It has no API.
//!
//! ```text
//! infermem trace --json report.json -- python3 serve.py
//! ```
//!
//! It never loads the CUDA driver, and replaces no function of the C library. It waits for the
//! program to load the driver, hooks it, and logs the events.

#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

mod log;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use infermem_hooks::AllocEventFilter;

/// Whether the driver has been hooked, or the failure logged.
static IS_HOOK_ATTEMPTED: AtomicBool = AtomicBool::new(false);

/// This symbol is meant for profilers. If anything defines it, every library's `_init` calls it,
/// after relocation and before the library's constructors. So we hear of the driver however it is
/// loaded, before anything can call it. Wrapping `dlopen` would be later, and would change its
/// search, which takes `RUNPATH` and `$ORIGIN` from its caller.
#[unsafe(no_mangle)]
extern "C" fn __gmon_start__() {
    hook_driver();
}

/// A program built for gprof defines `__gmon_start__` itself. In such a program, `at_start` hooks a
/// driver that it links, and `at_exit` reports a driver that it loaded later and we missed.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = at_start;
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn at_start() {
    hook_driver();
}

extern "C" fn at_exit() {
    if hook_driver() {
        log::error(&"the CUDA driver was loaded unnoticed, as in a program built for gprof");
    }
}

/// Hooks the driver if it is loaded, and says whether this call was the one that did so.
fn hook_driver() -> bool {
    if IS_HOOK_ATTEMPTED.load(SeqCst) || !log::start() {
        return false;
    }
    // Opening the driver can run its `_init`, which calls this function again before we go on.
    match infermem_hooks::install_if_loaded().transpose() {
        Some(outcome) if !IS_HOOK_ATTEMPTED.swap(true, SeqCst) => {
            match &outcome {
                Ok(hooks) => {
                    std::mem::forget(hooks.register(AllocEventFilter::Both, 0, log::event))
                }
                Err(error) => log::error(error),
            }
            outcome.is_ok()
        }
        _ => false,
    }
}

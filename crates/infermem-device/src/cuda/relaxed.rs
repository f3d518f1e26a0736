//! Keeps our calls from breaking a capture that somebody else has begun.
//!
//! While any thread captures in the driver's global mode, as PyTorch does by default, a thread in
//! the default mode that waits, polls, allocates or frees gets an error and ruins that capture.
//! A thread in the relaxed mode may do all of these. The thread is often the engine's own, so its
//! mode is put back after each call of ours.

use std::cell::Cell;
use std::marker::PhantomData;

use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;

use super::driver::{Driver, call, retry_once};
use crate::Result;

thread_local! {
    /// Lets a nested guard skip the driver.
    static IS_RELAXED: Cell<bool> = const { Cell::new(false) };
}

/// Keeps this thread in the relaxed capture mode until it is dropped.
#[must_use = "the thread's own mode comes back as soon as this is dropped"]
pub(super) struct Relaxed<'a> {
    driver: &'a Driver,
    /// The thread's own mode. Only the outermost guard has it.
    previous: Option<u32>,
    _on_one_thread: PhantomData<*const ()>,
}

impl Driver {
    /// Lets this thread wait, poll, allocate and free whatever other threads are capturing.
    pub(super) fn relax(&self) -> Result<Relaxed<'_>> {
        let mut previous = None;
        if !IS_RELAXED.get() {
            previous = Some(self.exchange_mode(CU_STREAM_CAPTURE_MODE_RELAXED as u32)?);
            IS_RELAXED.set(true);
        }
        Ok(Relaxed { driver: self, previous, _on_one_thread: PhantomData })
    }

    fn exchange_mode(&self, mut mode: u32) -> Result<u32> {
        // SAFETY: the pointer is to a local.
        unsafe { call!(self, cuThreadExchangeStreamCaptureMode(&mut mode)) }.map(|()| mode)
    }
}

impl Drop for Relaxed<'_> {
    fn drop(&mut self) {
        if let Some(previous) = self.previous {
            IS_RELAXED.set(false);
            retry_once(|| self.driver.exchange_mode(previous).map(drop));
        }
    }
}

//! Calling the driver with a context current.
//!
//! CUDA keeps a current context for each thread, and our callers' threads often belong to an engine
//! with a context of its own. So each call of ours pushes our context, and pops it afterwards.

use super::driver::{Driver, Handle, call, retry_once};
use crate::backend::deferred::{self, is_in_host_function};
use crate::{Error, Result};

/// A context's handle, and the functions to call in it. This does not keep the context alive.
#[derive(Clone, Copy)]
pub(super) struct RawContext {
    pub(super) driver: Driver,
    pub(super) handle: Handle,
}

impl RawContext {
    /// Runs `work` with the context current and the thread [relaxed](Driver::relax), and then
    /// restores the thread's own context and mode.
    pub(super) fn enter<R>(&self, work: impl FnOnce(&Driver) -> Result<R>) -> Result<R> {
        self.enter_to_queue(|driver| {
            let _relaxed = driver.relax()?;
            work(driver)
        })
    }

    /// As `enter`, for the hot paths. It saves two calls by leaving the capture mode alone, so `work`
    /// may queue, record and update, but must relax before it waits, polls, allocates or frees.
    pub(super) fn enter_to_queue<R>(&self, work: impl FnOnce(&Driver) -> Result<R>) -> Result<R> {
        struct Pop<'a>(&'a Driver);

        impl Drop for Pop<'_> {
            fn drop(&mut self) {
                // SAFETY: this guard exists only after a push on this thread, so it pops our context.
                retry_once(|| unsafe { call!(self.0, cuCtxPopCurrent_v2(&mut 0)) });
            }
        }

        refuse_host_function()?;
        let (driver, mut current) = (&self.driver, 0);
        // SAFETY: whoever calls this keeps the context alive, and `current` is a local.
        let _pop = unsafe {
            call!(driver, cuCtxGetCurrent(&mut current))?;
            if current == self.handle {
                None
            } else {
                call!(driver, cuCtxPushCurrent_v2(self.handle))?;
                Some(Pop(driver))
            }
        };
        work(driver)
    }

    /// Gives something back to the driver. A failure is retried and then logged.
    pub(super) fn clean_up(&self, work: impl Fn(&Driver) -> Result<()>) {
        retry_once(|| self.enter(&work));
    }

    /// Drops a value that an engine gave us, and then restores the thread's current context, which
    /// cudarc's destructors change.
    pub(super) fn drop_engine_owned(&self, value: impl Sized) {
        let (driver, mut before, mut after) = (&self.driver, 0, 0);
        // SAFETY: this only reads the thread's context.
        retry_once(|| unsafe { call!(driver, cuCtxGetCurrent(&mut before)) });
        // The destructor may wait or free. It must run even if the mode cannot be set.
        let relaxed = driver.relax();
        drop(value);
        drop(relaxed);
        // SAFETY: `before` was current, and is not the context that `value` may have destroyed.
        retry_once(|| unsafe {
            call!(driver, cuCtxGetCurrent(&mut after))?;
            if after == before || before == self.handle {
                return Ok(());
            }
            call!(driver, cuCtxSetCurrent(before))
        });
    }
}

/// CUDA forbids driver calls from a host function.
pub(super) fn refuse_host_function() -> Result<()> {
    if is_in_host_function() {
        return Err(Error::Unsupported {
            operation: "calling the CUDA driver from a host function",
        });
    }
    Ok(())
}

/// A value that an engine gave us. Its destructor may call the driver, so dropping it is deferred
/// like any release.
pub(super) struct EngineOwned<T: Send + 'static>(pub(super) RawContext, pub(super) Option<T>);

impl<T: Send + 'static> Drop for EngineOwned<T> {
    fn drop(&mut self) {
        let (raw_context, value) = (self.0, self.1.take());
        deferred::release(move || raw_context.drop_engine_owned(value));
    }
}

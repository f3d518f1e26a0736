//! The driver's events, which each context keeps for reuse.

use std::sync::Arc;

use cudarc::driver::sys::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};

use super::context::{Context, MAX_SPARE_EVENTS, Waiter};
use super::driver::{Handle, call};
use crate::backend::deferred;
use crate::{Result, lock};

impl Context {
    /// Records an event on `stream`. The context must be current.
    pub(super) fn record(self: &Arc<Self>, stream: Handle, waiter: Waiter) -> Result<DriverEvent> {
        let (driver, spare) = (&self.raw.driver, lock(self.spare_events.of(waiter)).pop());
        let mut handle = spare.unwrap_or(0);
        if spare.is_none() {
            let flags = match waiter {
                Waiter::Thread => CU_EVENT_DISABLE_TIMING as u32 | CU_EVENT_BLOCKING_SYNC as u32,
                Waiter::Stream => CU_EVENT_DISABLE_TIMING as u32,
            };
            // SAFETY: the caller has made the context current.
            unsafe { call!(driver, cuEventCreate(&mut handle, flags)) }?;
        }
        let event = DriverEvent { context: Arc::clone(self), handle, waiter };
        // SAFETY: the event and the stream are live. Recording a reused event does not affect the
        // waits that are already queued for it.
        unsafe { call!(driver, cuEventRecord(handle, stream)) }?;
        Ok(event)
    }
}

/// A recorded event. Dropping it returns it to its context for reuse.
pub(super) struct DriverEvent {
    context: Arc<Context>,
    pub(super) handle: Handle,
    waiter: Waiter,
}

impl DriverEvent {
    pub(super) fn poll(&self, block: bool) -> Result<bool> {
        // SAFETY: the event is live.
        self.context.raw.enter(|driver| unsafe {
            if block {
                call!(driver, cuEventSynchronize(self.handle)).map(|()| true)
            } else {
                driver.is_ready("cuEventQuery", (driver.cuEventQuery)(self.handle))
            }
        })
    }
}

impl Drop for DriverEvent {
    fn drop(&mut self) {
        let mut spares = lock(self.context.spare_events.of(self.waiter));
        if spares.len() < MAX_SPARE_EVENTS {
            return spares.push(self.handle);
        }
        drop(spares);
        let (context, event) = (Arc::clone(&self.context), self.handle);
        deferred::release(move || {
            // SAFETY: the event is ours, and nothing else has it.
            context.raw.clean_up(|driver| unsafe { call!(driver, cuEventDestroy_v2(event)) });
        });
    }
}

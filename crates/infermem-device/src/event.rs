//! Events, which order work across streams.

#![allow(unsafe_code)]

use std::sync::Arc;

use crate::backend::{Native, RawEvent};
use crate::{Device, Result};

#[derive(Debug)]
struct OwnedEvent {
    device: Device,
    raw: RawEvent,
}

impl Drop for OwnedEvent {
    fn drop(&mut self) {
        // SAFETY: this back end created the event, and this is its only owner.
        unsafe { self.device.backend().destroy_event(self.raw) };
    }
}

/// A point in a stream's work, from [`Stream::record`](crate::Stream::record).
///
/// If work before it failed, and the stream had not yet returned that failure, so does the event.
#[derive(Clone, Debug)]
pub struct Event(Arc<OwnedEvent>);

impl Event {
    /// `raw` is a new event of the device's back end.
    pub(crate) fn owning(device: Device, raw: RawEvent) -> Self {
        Self(Arc::new(OwnedEvent { device, raw }))
    }

    /// Whether the work before it is done. This never waits for that work, but may free its buffers.
    pub fn is_complete(&self) -> Result<bool> {
        self.poll(false)
    }

    /// Waits until the work before it is done.
    pub fn synchronize(&self) -> Result<()> {
        self.poll(true).map(drop)
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The driver's handle to it, if there is a driver. The handle lives as long as the event.
    pub fn native_handle(&self) -> Option<usize> {
        // SAFETY: the event is live and is this back end's.
        unsafe { self.0.device.backend().native_handle(Native::Event(self.0.raw)) }
    }

    pub(crate) fn raw(&self) -> RawEvent {
        self.0.raw
    }

    fn poll(&self, block: bool) -> Result<bool> {
        // SAFETY: the event is live and is this back end's.
        unsafe { self.0.device.backend().poll_event(self.0.raw, block) }
    }
}

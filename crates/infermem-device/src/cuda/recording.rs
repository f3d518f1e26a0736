//! Which streams of a context are being captured, and what each capture has collected so far.
//!
//! Every operation asks here first whether it is to be recorded, refused or run. `capture` begins
//! and ends the captures.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use super::driver::{Handle, LEGACY_STREAMS, PER_THREAD};
use super::keep_alive::{KeepAlive, MappableBuffers};
use crate::{Buffer, Error, Result, lock};

/// Picks the buffers that a capture need not keep.
pub(super) type Filter = Arc<dyn Fn(&Buffer) -> bool + Send + Sync>;

/// Identifies a stream of the driver. The per-thread stream's handle needs its thread too.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Key(Handle, Option<ThreadId>);

impl Key {
    fn new(stream: Handle) -> Self {
        Self(stream, (stream == PER_THREAD).then(|| thread::current().id()))
    }
}

/// What the graph will need of the work that has been captured.
#[derive(Default)]
pub(super) struct Recording {
    pub(super) mappable: MappableBuffers,
    pub(super) keep_alive: Vec<KeepAlive>,
    pub(super) left_out: Option<Filter>,
}

struct Entry {
    key: Key,
    /// Whether work on the legacy stream would break the capture. An engine's stream may be a
    /// blocking one, which the legacy stream waits for.
    blocks_legacy: bool,
    recording: Recording,
}

/// The captures under way in a context. Several `Stream`s may adopt one stream of the driver.
#[derive(Default)]
pub(super) struct Captures {
    /// Whether `list` has entries. With no capture, no operation takes the lock.
    is_any: AtomicBool,
    list: Mutex<Vec<Entry>>,
}

impl Captures {
    #[inline]
    pub(super) fn is_any(&self) -> bool {
        self.is_any.load(SeqCst)
    }

    /// Runs `work` on the recording of `stream`, if it is being captured.
    #[inline]
    pub(super) fn with<R>(
        &self,
        stream: Handle,
        work: impl FnOnce(&mut Recording) -> R,
    ) -> Option<R> {
        let key = self.is_any().then(|| Key::new(stream))?;
        lock(&self.list).iter_mut().find(|one| one.key == key).map(|one| work(&mut one.recording))
    }

    /// Fails if work on `stream` now would be captured, or would break a capture.
    #[inline]
    pub(super) fn refuse(&self, stream: Handle, operation: &'static str) -> Result<()> {
        let forbids = |one: &Entry| {
            one.key == Key::new(stream) || (one.blocks_legacy && LEGACY_STREAMS.contains(&stream))
        };
        if self.is_any() && lock(&self.list).iter().any(forbids) {
            return Err(Error::Capturing { operation });
        }
        Ok(())
    }

    pub(super) fn add(&self, stream: Handle, blocks_legacy: bool) {
        let mut list = lock(&self.list);
        list.push(Entry { key: Key::new(stream), blocks_legacy, recording: Recording::default() });
        self.is_any.store(true, SeqCst);
    }

    pub(super) fn take(&self, stream: Handle) -> Option<Recording> {
        let (key, mut list) = (Key::new(stream), lock(&self.list));
        let entry = list.extract_if(.., |one| one.key == key).next();
        self.is_any.store(!list.is_empty(), SeqCst);
        entry.map(|entry| entry.recording)
    }
}

impl Recording {
    pub(super) fn keep_buffer(&mut self, buffer: &Buffer, writes: bool) {
        self.mappable.add(buffer, writes);
        self.keep_alive.push(buffer.clone().into());
    }
}

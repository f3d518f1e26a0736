//! The latest batches, kept for replay.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use infermem_wire::Bytes;

/// A handle on the log. The lock is never held while a socket is used.
#[derive(Clone)]
pub(super) struct Log(Arc<Mutex<State>>);

struct State {
    payloads: VecDeque<Bytes>,
    first_sequence: u64,
    len_bytes: usize,
    max_batches: usize,
    max_bytes: usize,
}

impl Log {
    pub(super) fn new(max_batches: usize, max_bytes: usize) -> Self {
        let payloads = VecDeque::new();
        let state = State { payloads, first_sequence: 0, len_bytes: 0, max_batches, max_bytes };
        Self(Arc::new(Mutex::new(state)))
    }

    pub(super) fn push(&self, payload: Bytes) {
        let mut log = self.lock();
        log.len_bytes += payload.len();
        log.payloads.push_back(payload);
        while (log.payloads.len() > log.max_batches || log.len_bytes > log.max_bytes)
            && let Some(oldest) = log.payloads.pop_front()
        {
            log.len_bytes -= oldest.len();
            log.first_sequence += 1;
        }
    }

    /// The number that the next batch will have.
    pub(super) fn end(&self) -> u64 {
        let log = self.lock();
        log.first_sequence + log.payloads.len() as u64
    }

    /// The oldest batch whose number is `start` or more.
    pub(super) fn first_from(&self, start: u64) -> Option<(u64, Bytes)> {
        let log = self.lock();
        let sequence = start.max(log.first_sequence);
        let payload = log.payloads.get(usize::try_from(sequence - log.first_sequence).ok()?)?;
        Some((sequence, payload.clone()))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

//! From a step's events to numbered batches, in the replay log and on their way to subscribers.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use infermem_wire::Bytes;

use super::{MAX_BATCH_BYTES, PublishError, live::SendQueue, log::Log, step_queue::Step};
use crate::{Batch, Form, KvEvent, Translator};

/// Lives on the step queue's thread, which touches no socket: no peer can slow it, or the engine
/// behind it.
pub(super) struct Batcher {
    pub(super) translator: Translator,
    pub(super) form: Form,
    pub(super) data_parallel_rank: u32,
    pub(super) log: Option<Log>,
    pub(super) send_queue: SendQueue,
    pub(super) num_batches: Arc<AtomicU64>,
}

impl Batcher {
    pub(super) fn publish(&mut self, step: Step) -> Result<(), PublishError> {
        let events = self.translator.translate(step.events);
        if events.is_empty() { Ok(()) } else { self.send_batches(events, step.time) }
    }

    fn send_batches(&self, events: Vec<KvEvent>, now: Duration) -> Result<(), PublishError> {
        let data_parallel_rank = Some(self.data_parallel_rank);
        let batch = Batch { timestamp_s: now.as_secs_f64(), events, data_parallel_rank };
        let (payload, mut events) = (batch.encode(self.form), batch.events);
        let share = match payload {
            // Equal shares of half the limit, so that few need splitting again.
            Ok(payload) if payload.len() > MAX_BATCH_BYTES && events.len() > 1 => {
                (events.len() * (MAX_BATCH_BYTES / 2) / payload.len()).max(1)
            }
            Err(_) if events.len() > 1 => events.len() / 2,
            payload => {
                self.send_payload(&payload?);
                return Ok(());
            }
        };
        let (mut rest, mut outcome) = (events.drain(..), Ok(()));
        while rest.len() > 0 {
            // The translator has moved on, so an event that fails must not take the others with it.
            outcome = outcome.and(self.send_batches(rest.by_ref().take(share).collect(), now));
        }
        outcome
    }

    fn send_payload(&self, payload: &[u8]) {
        // A copy has no spare capacity, so the counts of bytes are true.
        let payload = Bytes::copy_from_slice(payload);
        if let Some(log) = &self.log {
            log.push(payload.clone());
        }
        self.send_queue.offer(self.num_batches.fetch_add(1, Relaxed), payload);
    }
}

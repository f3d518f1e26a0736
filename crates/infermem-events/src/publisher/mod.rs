//! Publishing over ZeroMQ.

mod builder;
mod live;
mod log;
mod replay;

use std::time::{Duration, SystemTime};
use std::{fmt, io};

use infermem_kv::{Event, KvManager};
use infermem_wire::Bytes;

pub use self::builder::PublisherBuilder;
use crate::{Batch, Form, KvEvent, Translator};

/// ZeroMQ bounds a queue in messages, so a bound in bytes takes a bound on each batch.
const MAX_BATCH_BYTES: usize = 32 << 10;

/// Why events could not be published.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PublishError {
    /// The manager does not [record events](KvManager::records_events).
    #[error("the cache records no events to publish: build it with `.events(true)`")]
    EventsOff,
    /// An endpoint is malformed, in use or not this machine's.
    #[error("cannot open the endpoint {endpoint:?}: {cause}")]
    #[non_exhaustive]
    Endpoint {
        /// The endpoint, as given.
        endpoint: String,
        /// What is wrong with it.
        cause: String,
    },
    /// ZeroMQ failed, as when the process is out of file descriptors.
    #[error("ZeroMQ failed: {0}")]
    Socket(String),
    /// A thread could not be started.
    #[error("cannot start the publisher's thread")]
    Thread(#[source] io::Error),
    /// An event is past the wire's limits.
    #[error("cannot encode a batch of events")]
    Encode(#[from] infermem_wire::Error),
}

/// Not `From`, which would put the bindings in the public API.
fn socket_error(error: zmq::Error) -> PublishError {
    PublishError::Socket(error.to_string())
}

/// Publishes a KV manager's events as vLLM does, for routers such as NVIDIA Dynamo and llm-d.
///
/// ```
/// use infermem_events::Publisher;
/// use infermem_kv::KvManager;
///
/// let mut kv = KvManager::builder(1024, 16).events(true).build()?;
/// let mut publisher = Publisher::bind(&kv, "tcp://127.0.0.1:0")?;
/// publisher.publish(kv.drain_events())?; // after each step
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Events hold the tokens and salts of prompts, and anyone who can reach an endpoint can read them.
pub struct Publisher {
    translator: Translator,
    replay: Option<replay::Replay>,
    /// After `replay`, so that its thread is the last to use the context, and does the lingering.
    live: live::Live,
    topic: String,
    form: Form,
    data_parallel_rank: u32,
    num_batches: u64,
}

impl Publisher {
    /// vLLM's port, on loopback only.
    pub const DEFAULT_ENDPOINT: &str = "tcp://127.0.0.1:5557";

    /// A publisher for `kv` that listens at `endpoint`, with every option at its default.
    pub fn bind(kv: &KvManager, endpoint: &str) -> Result<Self, PublishError> {
        Self::builder(Translator::new(kv)).bind(endpoint).build()
    }

    /// A publisher with options, such as [replay](PublisherBuilder::replay).
    pub fn builder(translator: Translator) -> PublisherBuilder {
        PublisherBuilder::new(translator)
    }

    /// Where subscribers connect, with the real port if 0 was asked for.
    pub fn endpoint(&self) -> &str {
        &self.live.endpoint
    }

    /// Where replay is served, if it is.
    pub fn replay_endpoint(&self) -> Option<&str> {
        self.replay.as_ref().map(|replay| &*replay.endpoint)
    }

    /// How many batches have been published, which is the sequence number of the next.
    pub fn num_batches(&self) -> u64 {
        self.num_batches
    }

    /// Publishes what [`drain_events`](KvManager::drain_events) gave: as one batch, as several if
    /// it is large, or as none if it changes nothing.
    ///
    /// It never waits. A subscriber whose queue is full misses the batch, and can tell from the
    /// sequence numbers. The batch is in the replay log by then.
    ///
    /// # Errors
    ///
    /// If ZeroMQ has failed, or one event is too large to encode. That one is lost, and the others
    /// are published.
    pub fn publish(&mut self, events: impl IntoIterator<Item = Event>) -> Result<(), PublishError> {
        let events = self.translator.translate(events);
        if events.is_empty() {
            return Ok(());
        }
        self.send_batches(events, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
    }

    /// Waits until someone is subscribed to the topic, and tells whether that happened in time.
    /// What is published before then reaches them only by replay.
    pub fn wait_for_subscriber(&mut self, timeout: Duration) -> Result<bool, PublishError> {
        self.live.wait_for_subscriber(timeout)
    }

    fn send_batches(&mut self, events: Vec<KvEvent>, now: Duration) -> Result<(), PublishError> {
        let data_parallel_rank = Some(self.data_parallel_rank);
        let batch = Batch { timestamp_s: now.as_secs_f64(), events, data_parallel_rank };
        let (payload, mut events) = (batch.encode(self.form), batch.events);
        let share = match payload {
            // Equal shares of half the limit, so that few need splitting again.
            Ok(payload) if payload.len() > MAX_BATCH_BYTES && events.len() > 1 => {
                (events.len() * (MAX_BATCH_BYTES / 2) / payload.len()).max(1)
            }
            Err(_) if events.len() > 1 => events.len() / 2,
            payload => return self.send_payload(&payload?),
        };
        let (mut rest, mut outcome) = (events.drain(..), Ok(()));
        while rest.len() > 0 {
            // The translator has moved on, so an event that fails must not take the others with it.
            outcome = outcome.and(self.send_batches(rest.by_ref().take(share).collect(), now));
        }
        outcome
    }

    fn send_payload(&mut self, payload: &[u8]) -> Result<(), PublishError> {
        // A copy has no spare capacity, so the counts of bytes are true.
        let payload = Bytes::copy_from_slice(payload);
        if let Some(replay) = &self.replay {
            replay.log.push(payload.clone());
        }
        self.num_batches += 1;
        self.live.offer(self.num_batches - 1, payload)
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publisher")
            .field("endpoint", &self.endpoint())
            .field("replay_endpoint", &self.replay_endpoint())
            .field("topic", &self.topic)
            .field("num_batches", &self.num_batches)
            .finish_non_exhaustive()
    }
}

/// Sends one message without waiting. A socket that takes the first frame takes them all.
fn send(socket: &zmq::Socket, frames: &[&[u8]]) -> zmq::Result<()> {
    frames.iter().enumerate().try_for_each(|(index, &frame)| {
        let more = if index + 1 < frames.len() { zmq::SNDMORE } else { 0 };
        uninterrupted(|| socket.send(frame, zmq::DONTWAIT | more))
    })
}

/// A signal, such as a profiler's, can interrupt any call on a socket.
fn uninterrupted<T>(mut call: impl FnMut() -> zmq::Result<T>) -> zmq::Result<T> {
    loop {
        match call() {
            Err(zmq::Error::EINTR) => {}
            outcome => return outcome,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::BlockStored;

    #[test]
    fn a_step_past_the_wires_limit_is_split_like_any_other() {
        let kv = KvManager::builder(1, 1).events(true).build().unwrap();
        let mut publisher = Publisher::bind(&kv, "tcp://127.0.0.1:0").unwrap();
        let event = BlockStored { lora_name: Some("a".repeat(43 << 20)), ..BlockStored::default() };
        publisher.send_batches(vec![KvEvent::BlockStored(event); 3], Duration::ZERO).unwrap();
        assert_eq!(publisher.num_batches(), 3);
    }
}

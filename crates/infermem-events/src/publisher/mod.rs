//! Publishing over ZeroMQ.
//!
//! ```text
//! the engine --steps--> step queue's thread --batches--> live sender's thread --> subscribers
//!                       (the batcher)       `--> log --> replay's thread -------> clients that ask
//! ```
//!
//! Nothing is lost before the batcher, which gives the sequence numbers. So whatever is lost after
//! it shows as a gap.

mod batcher;
mod builder;
mod live;
mod log;
mod replay;
mod step_queue;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{fmt, io};

use infermem_kv::{Event, KvManager};

pub use self::builder::PublisherBuilder;
use self::step_queue::{Step, StepQueue};
use crate::Translator;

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
    /// The thread that translates has panicked, which is a bug. Nothing more will be published.
    #[error("the publisher's thread has stopped")]
    Stopped,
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
    /// First, so that dropping finishes its steps while the sockets are still open.
    step_queue: StepQueue,
    replay: Option<replay::Replay>,
    /// After `replay`, so that its thread is the last to use the context, and does the lingering.
    live: live::LiveSender,
    topic: String,
    num_batches: Arc<AtomicU64>,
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
    ///
    /// To know that, it waits as [`flush`](Self::flush) does.
    pub fn num_batches(&self) -> u64 {
        self.step_queue.progress.catch_up();
        self.num_batches.load(Relaxed)
    }

    /// Publishes what [`drain_events`](KvManager::drain_events) gave: as one batch, as several if
    /// it is large, or as none if it changes nothing.
    ///
    /// It hands the events to another thread, which hashes and encodes them. It waits only while
    /// that thread is more than 16 MiB of events behind, or [`buffer_bytes`] if that is less.
    ///
    /// It never waits for a subscriber. One whose queue is full misses the batch, and can tell from
    /// the sequence numbers. Any replay that is asked for after this call has the batch.
    ///
    /// # Errors
    ///
    /// If ZeroMQ has failed, or one event is too large to encode. That one is lost, and the others
    /// are published. An error that arises after this call has returned is given by the next, or
    /// by [`flush`](Self::flush).
    ///
    /// [`buffer_bytes`]: PublisherBuilder::buffer_bytes
    pub fn publish(&mut self, events: impl IntoIterator<Item = Event>) -> Result<(), PublishError> {
        let events = Vec::from_iter(events);
        if !events.is_empty() {
            self.step_queue.push(Step::new(events));
        }
        self.check()
    }

    /// Waits until all that was [published](Self::publish) is in the replay log and queued for
    /// subscribers, and gives any error that has not been given yet. Dropping waits for the same.
    pub fn flush(&mut self) -> Result<(), PublishError> {
        self.step_queue.progress.catch_up();
        self.check()
    }

    /// Waits until someone is subscribed to the topic, and tells whether that happened in time.
    /// What is published before then reaches them only by replay.
    pub fn wait_for_subscriber(&mut self, timeout: Duration) -> Result<bool, PublishError> {
        self.live.wait_for_subscriber(timeout)
    }

    fn check(&self) -> Result<(), PublishError> {
        self.step_queue.check().and_then(|()| self.live.check())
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

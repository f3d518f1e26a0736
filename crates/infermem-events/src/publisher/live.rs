//! The thread that sends batches to subscribers.
//!
//! ZeroMQ handles subscriptions inside any call on the socket, for as long as a peer keeps sending
//! them. So neither the engine's thread nor the one that it may wait for ever touches the socket.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use infermem_wire::Bytes;

use super::{PublishError, send, socket_error, uninterrupted};

/// A thread cannot wait on a channel and a socket at once, so an idle one looks this often.
const NOTICE_INTERVAL: Duration = Duration::from_millis(20);
/// A flood of subscriptions takes turns with the batches.
const MAX_NOTICES_PER_TURN: usize = 1024;
/// How much longer than the socket's linger the thread may take to end, before it is left to itself.
const GRACE: Duration = Duration::from_secs(1);

/// When dropped, which must be after its [`SendQueue`], it waits for what is queued to be sent.
pub(super) struct LiveSender {
    pub(super) endpoint: String,
    shared: Arc<Shared>,
    /// Disconnects once the thread has closed the socket. The mutex only makes it `Sync`.
    ended: Mutex<Receiver<()>>,
    linger: Duration,
}

/// The thread's queue. The thread stops once this is dropped and the queue is empty.
pub(super) struct SendQueue {
    /// Sequence numbers and payloads.
    queue: Sender<(u64, Bytes)>,
    max_queued_bytes: usize,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    queued_bytes: AtomicUsize,
    /// The lock is never held while the socket is used.
    status: Mutex<Status>,
    changed: Condvar,
}

#[derive(Default)]
struct Status {
    /// How many prefixes of the topic are subscribed to.
    num_subscriptions: usize,
    failure: Option<zmq::Error>,
}

impl Shared {
    fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn update(&self, change: impl FnOnce(&mut Status)) {
        change(&mut self.status());
        self.changed.notify_all();
    }
}

impl Status {
    fn check(&self) -> Result<(), PublishError> {
        self.failure.map_or(Ok(()), |error| Err(socket_error(error)))
    }
}

impl LiveSender {
    pub(super) fn start(
        socket: zmq::Socket,
        endpoint: String,
        topic: String,
        max_queued_bytes: usize,
        linger: Duration,
    ) -> Result<(Self, SendQueue), PublishError> {
        let ((queue, batches), (running, ended)) = (mpsc::channel(), mpsc::channel());
        let shared = Arc::<Shared>::default();
        let server = Server { socket, topic, shared: shared.clone() };
        let run = move || {
            if let Err(error) = server.run(&batches) {
                tracing::warn!(%error, "the socket for KV events has failed");
                server.shared.update(|status| status.failure = Some(error));
            }
            drop((server, running));
        };
        thread::Builder::new().name("kv-events".into()).spawn(run).map_err(PublishError::Thread)?;
        let send_queue = SendQueue { queue, max_queued_bytes, shared: shared.clone() };
        Ok((Self { endpoint, shared, ended: Mutex::new(ended), linger }, send_queue))
    }

    pub(super) fn check(&self) -> Result<(), PublishError> {
        self.shared.status().check()
    }

    pub(super) fn wait_for_subscriber(&self, timeout: Duration) -> Result<bool, PublishError> {
        let is_alone = |it: &mut Status| it.num_subscriptions == 0 && it.failure.is_none();
        let waited =
            self.shared.changed.wait_timeout_while(self.shared.status(), timeout, is_alone);
        let (status, _) = waited.unwrap_or_else(PoisonError::into_inner);
        status.check().map(|()| status.num_subscriptions > 0)
    }
}

impl Drop for LiveSender {
    fn drop(&mut self) {
        let ended = self.ended.get_mut().unwrap_or_else(PoisonError::into_inner);
        if ended.recv_timeout(self.linger.saturating_add(GRACE)) == Err(RecvTimeoutError::Timeout) {
            tracing::warn!("the publisher was dropped before it had sent all KV events");
        }
    }
}

impl SendQueue {
    /// Queues a batch, unless the thread is too far behind: then every subscriber sees a gap.
    pub(super) fn offer(&self, sequence: u64, payload: Bytes) {
        if self.shared.queued_bytes.load(Relaxed) <= self.max_queued_bytes {
            self.shared.queued_bytes.fetch_add(payload.len(), Relaxed);
            // This fails only after a failure, which the status has.
            let _ = self.queue.send((sequence, payload));
        } else {
            tracing::warn!(sequence, "dropped a batch of KV events: the socket is too far behind");
        }
    }
}

struct Server {
    socket: zmq::Socket,
    topic: String,
    shared: Arc<Shared>,
}

impl Server {
    fn run(&self, batches: &Receiver<(u64, Bytes)>) -> zmq::Result<()> {
        loop {
            let wait = if self.read_notices()? { NOTICE_INTERVAL } else { Duration::ZERO };
            match batches.recv_timeout(wait) {
                Ok((sequence, payload)) => {
                    self.shared.queued_bytes.fetch_sub(payload.len(), Relaxed);
                    send(
                        &self.socket,
                        &[self.topic.as_bytes(), &sequence.to_be_bytes(), &payload],
                    )?;
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
        }
    }

    /// The socket reports the first subscriber to each prefix with a 1, and the last with a 0.
    /// Tells whether it has no more to report.
    fn read_notices(&self) -> zmq::Result<bool> {
        for _ in 0..MAX_NOTICES_PER_TURN {
            let notice = match uninterrupted(|| self.socket.recv_msg(zmq::DONTWAIT)) {
                Err(zmq::Error::EAGAIN) => return Ok(true),
                notice => notice?,
            };
            if let Some((&kind @ (0 | 1), prefix)) = notice.split_first()
                && self.topic.as_bytes().starts_with(prefix)
            {
                self.shared.update(|Status { num_subscriptions: count, .. }| {
                    *count = if kind == 1 { *count + 1 } else { count.saturating_sub(1) };
                });
            }
        }
        Ok(false)
    }
}

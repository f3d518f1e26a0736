//! A publisher's options, and its sockets.

use std::sync::{Arc, atomic::AtomicU64};
use std::time::Duration;

use super::step_queue::{Progress, StepQueue};
use super::{
    MAX_BATCH_BYTES, PublishError, Publisher, batcher::Batcher, live::LiveSender, log::Log, replay,
    socket_error,
};
use crate::{Form, Translator};

/// Peers send only subscriptions and requests for replay. One that sends more is disconnected.
const MAX_INCOMING_FRAME_BYTES: usize = 4096;
const MAX_INCOMING_MESSAGES: i32 = 64;
/// Over three million tokens, and yet so few that dropping or a replay soon has them translated.
const MAX_STEP_QUEUE_BYTES: usize = 16 << 20;

/// The options of a [`Publisher`].
#[derive(Debug)]
#[must_use]
pub struct PublisherBuilder {
    translator: Translator,
    endpoint: String,
    connects: bool,
    replay_endpoint: Option<String>,
    topic: String,
    form: Form,
    data_parallel_rank: u32,
    replay_batches: usize,
    buffer_bytes: usize,
    linger: Duration,
}

impl PublisherBuilder {
    pub(super) fn new(translator: Translator) -> Self {
        Self {
            translator,
            endpoint: Publisher::DEFAULT_ENDPOINT.into(),
            connects: false,
            replay_endpoint: None,
            topic: String::new(),
            form: Form::default(),
            data_parallel_rank: 0,
            replay_batches: 10_000,
            buffer_bytes: 128 << 20,
            linger: Duration::from_secs(1),
        }
    }

    /// Listens for subscribers here, in place of [`Publisher::DEFAULT_ENDPOINT`]. With a port of 0
    /// the system [picks one](Publisher::endpoint).
    pub fn bind(self, endpoint: &str) -> Self {
        Self { endpoint: endpoint.into(), connects: false, ..self }
    }

    /// Connects to a subscriber that listens, as llm-d's may, and reconnects as needed.
    pub fn connect(self, endpoint: &str) -> Self {
        Self { endpoint: endpoint.into(), connects: true, ..self }
    }

    /// Listens here for requests to send missed batches again. By default there is no replay.
    pub fn replay(self, endpoint: &str) -> Self {
        Self { replay_endpoint: Some(endpoint.into()), ..self }
    }

    /// The first frame of every message; empty by default. llm-d expects `kv@POD@MODEL`.
    pub fn topic(self, topic: &str) -> Self {
        Self { topic: topic.into(), ..self }
    }

    /// Which vLLM to look like; 0.35.0 by default.
    pub fn form(self, form: Form) -> Self {
        Self { form, ..self }
    }

    /// The replica's rank; 0 by default. It is not added to the ports, as vLLM's is.
    pub fn data_parallel_rank(self, data_parallel_rank: u32) -> Self {
        Self { data_parallel_rank, ..self }
    }

    /// The most batches kept for replay; 10,000 by default.
    pub fn replay_batches(self, replay_batches: usize) -> Self {
        Self { replay_batches, ..self }
    }

    /// The most bytes kept for replay, waiting to be sent, or queued for one subscriber; 128 MiB by default.
    /// It also bounds the events that [wait to be translated](Publisher::publish).
    pub fn buffer_bytes(self, buffer_bytes: usize) -> Self {
        Self { buffer_bytes, ..self }
    }

    /// How long dropping the publisher waits for subscribers to take what is queued; a second by default.
    pub fn linger(self, linger: Duration) -> Self {
        Self { linger, ..self }
    }

    /// Opens the sockets. It fails if the translator's manager records no events.
    pub fn build(self) -> Result<Publisher, PublishError> {
        if !self.translator.has_events {
            return Err(PublishError::EventsOff);
        }
        let context = zmq::Context::new();
        let queue_batches = (self.buffer_bytes / MAX_BATCH_BYTES).max(1);
        // To subscribers XPUB is PUB, but it also tells us when one has joined.
        let socket = self.socket(&context, zmq::XPUB, queue_batches).map_err(socket_error)?;
        let endpoint = open(&socket, &self.endpoint, self.connects)?;

        let (mut replay, progress) = (None, Arc::<Progress>::default());
        if let Some(endpoint) = &self.replay_endpoint {
            let socket =
                self.socket(&context, zmq::ROUTER, replay::QUEUE_BATCHES).map_err(socket_error)?;
            // Without this option the socket would drop what a slow client has no room for.
            socket.set_router_mandatory(true).map_err(socket_error)?;
            let endpoint = open(&socket, endpoint, false)?;
            let topic = (self.form == Form::Maps).then(|| self.topic.clone());
            let log = Log::new(self.replay_batches, self.buffer_bytes);
            replay = Some(replay::Replay::start(
                &context,
                socket,
                endpoint,
                topic,
                log,
                progress.clone(),
            )?);
        }
        let Self { translator, topic, form, data_parallel_rank, buffer_bytes, linger, .. } = self;
        // From here on, only the sockets keep the context alive.
        drop(context);
        let (live, send_queue) =
            LiveSender::start(socket, endpoint, topic.clone(), buffer_bytes, linger)?;

        let log = replay.as_ref().map(|replay| replay.log.clone());
        let num_batches = Arc::<AtomicU64>::default();
        let mut batcher = Batcher {
            translator,
            form,
            data_parallel_rank,
            log,
            send_queue,
            num_batches: num_batches.clone(),
        };
        let max_bytes = buffer_bytes.min(MAX_STEP_QUEUE_BYTES);
        let step_queue = StepQueue::start(progress, max_bytes, move |step| batcher.publish(step))?;
        Ok(Publisher { step_queue, replay, live, topic, num_batches })
    }

    fn socket(
        &self,
        context: &zmq::Context,
        kind: zmq::SocketType,
        queue_batches: usize,
    ) -> zmq::Result<zmq::Socket> {
        let socket = context.socket(kind)?;
        socket.set_sndhwm(queue_batches.try_into().unwrap_or(i32::MAX))?;
        socket.set_linger(self.linger.as_millis().try_into().unwrap_or(i32::MAX))?;
        socket.set_maxmsgsize((MAX_INCOMING_FRAME_BYTES + self.topic.len()) as i64)?;
        socket.set_rcvhwm(MAX_INCOMING_MESSAGES)?;
        Ok(socket)
    }
}

/// Returns the endpoint with its port filled in.
fn open(socket: &zmq::Socket, endpoint: &str, connects: bool) -> Result<String, PublishError> {
    let refuse = |cause| PublishError::Endpoint { endpoint: endpoint.into(), cause };
    if let Some(cause) = flaw(endpoint) {
        return Err(refuse(cause.into()));
    }
    let attempt = || {
        socket.set_ipv6(endpoint.starts_with("tcp://["))?;
        if connects {
            return socket.connect(endpoint).map(|()| endpoint.into());
        }
        socket.bind(endpoint)?;
        Ok(socket.get_last_endpoint()?.unwrap_or_else(|_| endpoint.into()))
    };
    attempt().map_err(|error| {
        refuse(match error {
            zmq::Error::EINVAL => format!("expected one like {}", Publisher::DEFAULT_ENDPOINT),
            zmq::Error::ENODEV => "listening takes an IP address, an interface or *".into(),
            error => error.to_string(),
        })
    })
}

/// What ZeroMQ would not refuse by itself.
fn flaw(endpoint: &str) -> Option<&'static str> {
    // It would wrap a port that is too large, and ignore what follows the digits.
    let port = endpoint.strip_prefix("tcp://").and_then(|address| address.rsplit(':').next());
    if endpoint.contains('\0') {
        // The bindings panic on this.
        Some("it has a NUL character")
    } else if endpoint.starts_with("inproc://") {
        Some("no socket but the publisher's own could reach an inproc endpoint")
    } else if port.is_some_and(|port| port != "*" && port.parse::<u16>().is_err()) {
        Some("it must end in a port from 0 to 65535")
    } else {
        None
    }
}

//! The thread that sends missed batches again.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::{PublishError, log::Log, socket_error, step_queue::Progress};

/// The most batches that the socket queues for a client. The rest wait in the log.
pub(super) const QUEUE_BATCHES: usize = 64;
const MAX_CLIENTS: usize = 256;
const MAX_REQUESTS_PER_CLIENT: usize = 16;
/// A client that takes nothing for this long is forgotten.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(60);
/// A ROUTER socket cannot signal that one client has room again, so it is tried this often.
const RETRY_MS: i64 = 2;
const END_SEQUENCE: [u8; 8] = [0xff; 8];
const STOP_ENDPOINT: &str = "inproc://stop";

/// Stops the thread when dropped.
pub(super) struct Replay {
    pub(super) endpoint: String,
    pub(super) log: Log,
    /// The mutex only makes it `Sync`.
    stop: Mutex<zmq::Socket>,
    thread: Option<JoinHandle<()>>,
}

impl Replay {
    /// `topic` is `None` in the form that replays without one.
    pub(super) fn start(
        context: &zmq::Context,
        socket: zmq::Socket,
        endpoint: String,
        topic: Option<String>,
        log: Log,
        progress: Arc<Progress>,
    ) -> Result<Self, PublishError> {
        let (stop, stopped) = stop_pair(context).map_err(socket_error)?;
        let server = Server { socket, topic, log: log.clone(), progress };
        let thread = thread::Builder::new()
            .name("kv-events-replay".into())
            .spawn(move || server.run(&stopped))
            .map_err(PublishError::Thread)?;
        Ok(Self { endpoint, log, stop: Mutex::new(stop), thread: Some(thread) })
    }
}

/// The first socket connects, so it can send at once.
fn stop_pair(context: &zmq::Context) -> zmq::Result<(zmq::Socket, zmq::Socket)> {
    let (stop, stopped) = (context.socket(zmq::PAIR)?, context.socket(zmq::PAIR)?);
    stop.set_linger(0)?;
    stopped.bind(STOP_ENDPOINT)?;
    stop.connect(STOP_ENDPOINT)?;
    Ok((stop, stopped))
}

impl Drop for Replay {
    fn drop(&mut self) {
        let stop = self.stop.get_mut().unwrap_or_else(PoisonError::into_inner);
        // This fails only if the thread has ended already.
        let _ = super::uninterrupted(|| stop.send("", zmq::DONTWAIT));
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Client {
    /// The sequence numbers that each of its requests has yet to get.
    requests: VecDeque<Range<u64>>,
    last_served: Instant,
}

type Clients = HashMap<Vec<u8>, Client>;

struct Server {
    socket: zmq::Socket,
    topic: Option<String>,
    log: Log,
    progress: Arc<Progress>,
}

impl Server {
    fn run(&self, stopped: &zmq::Socket) {
        let (mut clients, mut timeout_ms) = (Clients::new(), -1);
        loop {
            let mut items = [stopped, &self.socket].map(|socket| socket.as_poll_item(zmq::POLLIN));
            let polled = super::uninterrupted(|| zmq::poll(&mut items, timeout_ms));
            if let Err(error) = polled {
                return tracing::warn!(%error, "the socket for replaying KV events has failed");
            }
            if items[0].is_readable() {
                return;
            }
            match self.socket.recv_multipart(zmq::DONTWAIT) {
                Ok(frames) => self.accept(&mut clients, &frames),
                Err(zmq::Error::EAGAIN) => {}
                Err(error) => tracing::debug!(%error, "cannot read a request for replay"),
            }
            let round = Instant::now();
            timeout_ms = -1;
            clients.retain(|id, client| {
                let stays = self.serve(id, client) && client.last_served.elapsed() < CLIENT_TIMEOUT;
                if stays && timeout_ms != 0 {
                    timeout_ms = if client.last_served >= round { 0 } else { RETRY_MS };
                }
                stays
            });
        }
    }

    fn accept(&self, clients: &mut Clients, frames: &[Vec<u8>]) {
        let malformed = || tracing::debug!("ignored a malformed request for replay");
        let [id, delimiter, start] = frames else { return malformed() };
        let (true, Ok(start)) = (delimiter.is_empty(), start[..].try_into()) else {
            return malformed();
        };
        // The reply must have all that was published before the request.
        self.progress.catch_up();
        if clients.len() >= MAX_CLIENTS && !clients.contains_key(id) {
            let stalest = clients.iter().min_by_key(|(_, client)| client.last_served);
            stalest.map(|(id, _)| id.clone()).and_then(|id| clients.remove(&id));
        }
        let client = clients
            .entry(id.clone())
            .or_insert_with(|| Client { requests: VecDeque::new(), last_served: Instant::now() });
        if client.requests.len() < MAX_REQUESTS_PER_CLIENT {
            client.requests.push_back(u64::from_be_bytes(start)..self.log.end());
        }
    }

    /// Gives a client one turn, and tells whether it needs another.
    fn serve(&self, id: &[u8], client: &mut Client) -> bool {
        for _ in 0..QUEUE_BATCHES {
            let Some(wanted) = client.requests.front_mut() else { break };
            let next = self.log.first_from(wanted.start).filter(|(at, _)| *at < wanted.end);
            let topic = self.topic.as_deref();
            let sent = match &next {
                Some((sequence, payload)) => self.send(id, topic, sequence.to_be_bytes(), payload),
                None => self.send(id, topic.and(Some("")), END_SEQUENCE, &[]),
            };
            match (sent, next) {
                (Err(zmq::Error::EAGAIN), _) => return true,
                (Err(error), _) => {
                    tracing::debug!(%error, "gave up on a client of replay");
                    return false;
                }
                (Ok(()), Some((sequence, _))) => wanted.start = sequence + 1,
                (Ok(()), None) => drop(client.requests.pop_front()),
            }
            client.last_served = Instant::now();
        }
        !client.requests.is_empty()
    }

    fn send(
        &self,
        id: &[u8],
        topic: Option<&str>,
        sequence: [u8; 8],
        payload: &[u8],
    ) -> zmq::Result<()> {
        match topic {
            Some(topic) => {
                super::send(&self.socket, &[id, &[], topic.as_bytes(), &sequence, payload])
            }
            None => super::send(&self.socket, &[id, &[], &sequence, payload]),
        }
    }
}

//! An engine that publishes on loopback, and its peers.

use std::time::Duration;

use infermem_events::{Algorithm, BlockHasher, Publisher, PublisherBuilder, Translator};
use infermem_kv::{KvManager, Prompt};

use crate::compute;

pub const ANY_PORT: &str = "tcp://127.0.0.1:0";
/// Only a failing test waits this long.
pub const TIMEOUT: Duration = Duration::from_secs(20);

pub struct Engine {
    pub kv: KvManager,
    pub publisher: Publisher,
}

impl Engine {
    pub fn new(options: impl FnOnce(PublisherBuilder) -> PublisherBuilder) -> Self {
        let kv = KvManager::builder(1024, 16).events(true).build().unwrap();
        let builder = Publisher::builder(Translator::new(&kv)).bind(ANY_PORT).replay(ANY_PORT);
        Self { publisher: options(builder).build().unwrap(), kv }
    }

    /// For keys so large that SHA-256 would take seconds in a test's build.
    pub fn cheaply_hashed() -> Self {
        let kv = KvManager::builder(1024, 16).events(true).build().unwrap();
        let translator =
            Translator::new(&kv).with_hasher(BlockHasher::new(Algorithm::XxhashCbor, ""));
        Self { publisher: Publisher::builder(translator).bind(ANY_PORT).build().unwrap(), kv }
    }

    /// Publishes one small batch.
    pub fn step(&mut self) {
        self.step_with(&[self.publisher.num_batches() as u32; 16], "");
    }

    /// Publishes one batch of about 30 KB, cheaply.
    pub fn large_step(&mut self) {
        self.kv.reset().unwrap();
        self.step_with(&[1; 16], &"s".repeat(30_000));
    }

    pub fn step_with(&mut self, tokens: &[u32], salt: &str) {
        compute(&mut self.kv, Prompt::new(tokens).salt(salt.as_bytes()));
        self.publisher.publish(self.kv.drain_events()).unwrap();
    }

    pub fn subscribe(&mut self) -> zmq::Socket {
        let subscriber = socket(zmq::SUB);
        subscriber.set_subscribe(b"").unwrap();
        subscriber.connect(self.publisher.endpoint()).unwrap();
        assert!(self.publisher.wait_for_subscriber(TIMEOUT).unwrap());
        subscriber
    }

    pub fn replay_client(&self) -> zmq::Socket {
        let client = socket(zmq::DEALER);
        client.connect(self.publisher.replay_endpoint().unwrap()).unwrap();
        client
    }
}

/// A socket that takes in little more than is read from it.
pub fn socket(kind: zmq::SocketType) -> zmq::Socket {
    let socket = zmq::Context::new().socket(kind).unwrap();
    socket.set_rcvtimeo(TIMEOUT.as_millis() as i32).unwrap();
    socket.set_rcvhwm(4).unwrap();
    socket.set_rcvbuf(128 << 10).unwrap();
    socket.set_linger(0).unwrap();
    socket
}

pub fn request(client: &zmq::Socket, start: u64) {
    client.send_multipart([&[][..], &start.to_be_bytes()], 0).unwrap();
}

/// The sequence numbers and payloads of one reply.
pub fn reply(client: &zmq::Socket) -> Vec<(u64, Vec<u8>)> {
    let batches = std::iter::repeat_with(|| numbered(client.recv_multipart(0).unwrap()));
    batches.take_while(|(sequence, _)| *sequence != u64::MAX).collect()
}

/// The last two frames of any message.
pub fn numbered(mut frames: Vec<Vec<u8>>) -> (u64, Vec<u8>) {
    let payload = frames.pop().unwrap();
    (u64::from_be_bytes(frames.pop().unwrap().try_into().unwrap()), payload)
}

pub fn numbers(batches: &[(u64, Vec<u8>)]) -> Vec<u64> {
    batches.iter().map(|batch| batch.0).collect()
}

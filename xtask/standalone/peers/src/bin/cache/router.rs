//! A subscriber on loopback.

use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow, ensure};
use infermem::events::{Batch, KvEvent, Publisher};

use crate::engine::PATIENCE;

/// Reads every batch until the cache is reset.
pub struct Router(JoinHandle<Result<usize>>);

impl Router {
    pub fn subscribe(publisher: &mut Publisher) -> Result<Self> {
        let socket = zmq::Context::new().socket(zmq::SUB)?;
        socket.set_rcvtimeo(PATIENCE.as_millis() as i32)?;
        socket.set_subscribe(b"")?;
        socket.connect(publisher.endpoint())?;
        ensure!(publisher.wait_for_subscriber(PATIENCE)?, "the subscriber did not arrive");
        Ok(Self(thread::spawn(move || count_blocks(&socket))))
    }

    /// How many blocks it believed the cache to have, just before the reset.
    pub fn num_blocks(self) -> Result<usize> {
        self.0.join().map_err(|_| anyhow!("the subscriber panicked"))?
    }
}

fn count_blocks(socket: &zmq::Socket) -> Result<usize> {
    let (mut num_blocks, mut num_batches) = (0, 0u64);
    loop {
        let mut frames = socket.recv_multipart(0)?;
        ensure!(frames[1] == num_batches.to_be_bytes(), "batch {num_batches} was lost");
        num_batches += 1;
        for event in Batch::decode(frames.swap_remove(2))?.events {
            match event {
                KvEvent::BlockStored(event) => num_blocks += event.block_hashes.len(),
                KvEvent::BlockRemoved(event) => num_blocks -= event.block_hashes.len(),
                _ => return Ok(num_blocks),
            }
        }
    }
}

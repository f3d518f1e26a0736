//! Events from real managers, as a subscriber sees them.

mod auto_traits;
mod codec;
mod dynamo;
#[cfg(feature = "zmq")]
mod publisher;
mod random;
#[cfg(feature = "zmq")]
mod replay;
#[cfg(feature = "zmq")]
mod sockets;
mod subscriber;
mod tiers;
mod translation;

use infermem_kv::{KvManager, Prompt};

const BLOCK_SIZE: usize = 4;

fn manager(num_blocks: usize) -> KvManager {
    KvManager::builder(num_blocks, BLOCK_SIZE).events(true).build().unwrap()
}

/// Computes a prompt in one step, and leaves it cached.
fn compute(kv: &mut KvManager, prompt: Prompt<'_>) {
    let seq = kv.admit(prompt).unwrap();
    let new = &prompt.tokens()[kv.num_committed(&seq).unwrap()..];
    kv.reserve(&seq, new.len()).unwrap();
    kv.commit(&seq, new).unwrap();
    kv.release(seq).unwrap();
}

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

use infermem_kv::{KvManager, Medium, Prompt};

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

/// Says that `media` have stored the next blocks that are due, with a tag for each position.
fn save(kv: &mut KvManager, max_blocks: usize, media: &[Medium], tag: impl Fn(usize) -> u64) {
    if let Some(save) = kv.begin_save(0, max_blocks) {
        media.iter().for_each(|&medium| kv.log_saved(medium, &save, |at| Some(tag(at))));
        kv.finish_save(save, |_| false, None).unwrap();
    }
}

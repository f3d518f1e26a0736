//! Batches of a save, on queued streams.

use std::sync::Arc;

use infermem_device::{Device, FaultSite, Faulty, HostBackend};
use infermem_tier::{HostStore, Store};

use crate::engine::{BLOCK_SIZE, Engine, prompt};

const BLOCK_BYTES: usize = 1 << 20;
/// A batch is 8 MiB.
const BATCH_BLOCKS: usize = 8;
const NUM_BLOCKS: usize = 3 * BATCH_BLOCKS;

#[test]
fn a_batch_is_queued_before_the_last_has_ended_and_a_refused_one_is_lost_alone() {
    let faulty = Faulty::new(HostBackend::new());
    let devices = [Device::new(faulty.clone()), Device::host()];
    let stores: [Arc<dyn Store>; 1] = [Arc::new(HostStore::new(2 * NUM_BLOCKS * BLOCK_BYTES))];
    let start = || Engine::new(&devices, BLOCK_BYTES, NUM_BLOCKS + 1, &stores);
    let (mut engine, tokens) = (start(), prompt(1, NUM_BLOCKS));
    let _running = engine.prefill(&tokens);
    let hold = engine.ranks[0].0.hold().unwrap();

    // A batch is a wait and a copy, so this is the copy of the second.
    faulty.fail_nth(FaultSite::Submit, 3);
    engine.until(|_| faulty.num_injected() == 1);
    assert_eq!((engine.kv.num_transfers(), stores[0].used_bytes()), (1, Some(0)));

    drop(hold);
    let batch_parts = 2 * BATCH_BLOCKS as u64;
    engine
        .until(|kv| kv.num_transfers() == 0 && kv.tier_stats()[0].saved_blocks >= 2 * batch_parts);
    let stats = engine.kv.tier_stats()[0];
    assert_eq!((stats.saved_blocks, stats.unsaved_blocks), (2 * batch_parts, batch_parts));
    assert_eq!(start().prefill(&tokens).1, BATCH_BLOCKS * BLOCK_SIZE);
}

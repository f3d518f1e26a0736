//! How many allocations a large host tier takes. The host maps them, and nothing touches them.

use infermem_device::{Device, HostBackend, StreamMode, Tracked};
use infermem_tier::{HostStore, Medium, StridedBuffer, Worker};
use rstest::rstest;

use crate::engine::Rows;

const TIER_BYTES: usize = 128 << 30;
/// A pool larger than the machine's memory is refused, so each shard has only 2 GiB. That is also
/// the hardest case, since each shard ends with a slab that is not full.
const NUM_SHARDS: usize = 64;

#[rstest]
fn a_host_tier_of_128_gib_takes_at_most_256_allocations(#[values(false, true)] is_store: bool) {
    for block_bytes in [360 << 10, 1098 << 10, 2 << 20, 5 << 20, 32 << 20] {
        let config = Rows { num_shards: NUM_SHARDS, block_bytes }.config();
        let mut builder = match is_store {
            true => Worker::builder(&config.store(Medium::Host)).store(HostStore::new(TIER_BYTES)),
            false => Worker::builder(&config.host_bytes(TIER_BYTES / NUM_SHARDS)),
        };
        let tracked = Tracked::new(HostBackend::new());
        for rank in 0..NUM_SHARDS {
            let device = Device::new(tracked.clone());
            let buffer = device.alloc(block_bytes, "a block").unwrap();
            let buffers = [StridedBuffer::new(buffer, block_bytes, block_bytes)];
            builder = builder.rank(rank, &device.stream(StreamMode::Inline).unwrap(), buffers);
        }
        let before = tracked.stats();
        let _worker = builder.build().unwrap();
        let stats = tracked.stats();
        assert!(stats.live_bytes - before.live_bytes >= TIER_BYTES, "{stats:?}");
        let num_allocations = stats.num_allocations - before.num_allocations;
        assert!(num_allocations <= 256, "blocks of {block_bytes} bytes: {stats:?}");
    }
}

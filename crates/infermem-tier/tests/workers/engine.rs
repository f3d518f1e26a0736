//! An engine with a [`BlockLayout`] of its own, and one worker for all its ranks.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use infermem_device::{Buffer, Device, Stream, StreamMode};
use infermem_kv::transfer::BlockLayout;
use infermem_kv::{Group, Prompt, Sequence};
use infermem_tier::{Store, StridedBuffer, TierConfig, TieredManager, Worker};

pub const PATIENCE: Duration = Duration::from_secs(60);
pub const BLOCK_SIZE: usize = 4;

/// A block is a row for each token, and then as much padding as one more row.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    pub num_shards: usize,
    pub block_bytes: usize,
}

impl Rows {
    pub fn config(self) -> TierConfig {
        TierConfig::new(self).fingerprint(b"weights")
    }
}

impl BlockLayout for Rows {
    fn num_shards(&self) -> usize {
        self.num_shards
    }

    fn block_size(&self) -> usize {
        BLOCK_SIZE
    }

    fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    fn groups(&self) -> &[Group] {
        &[Group::Full]
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        vec![("num_shards", self.num_shards.to_string()), ("bytes", self.block_bytes.to_string())]
    }

    fn unwritten(&self, _group: usize, num_tokens: usize) -> Vec<Range<usize>> {
        let row_bytes = self.block_bytes / (BLOCK_SIZE + 1);
        std::iter::once(row_bytes * num_tokens..self.block_bytes).collect()
    }
}

/// A prompt whose warm hit is `num_blocks` blocks.
pub fn prompt(token: u32, num_blocks: usize) -> Vec<u32> {
    vec![token; num_blocks * BLOCK_SIZE + 1]
}

pub struct Engine {
    pub kv: TieredManager,
    pub worker: Worker,
    pub ranks: Vec<(Stream, Buffer)>,
    pub now: Duration,
}

impl Engine {
    /// With a rank on each of the `devices`.
    pub fn new(
        devices: &[Device],
        block_bytes: usize,
        num_blocks: usize,
        stores: &[Arc<dyn Store>],
    ) -> Self {
        let config = Rows { num_shards: devices.len(), block_bytes }.config();
        let config = stores.iter().fold(config, |config, store| config.store(store.medium()));
        let kv = config.manager(num_blocks).unwrap().build().unwrap();
        let (mut builder, mut ranks) = (Worker::builder(&config), Vec::new());
        for (rank, device) in devices.iter().enumerate() {
            let stream = device.stream(StreamMode::Queued).unwrap();
            let buffer = device.alloc(kv.num_storage_blocks() * block_bytes, "blocks").unwrap();
            let strided = StridedBuffer::new(buffer.clone(), block_bytes, block_bytes);
            builder = builder.rank(rank, &stream, [strided]);
            ranks.push((stream, buffer));
        }
        let worker = stores.iter().fold(builder, |with, store| with.store(store.clone())).build();
        let kv = TieredManager::new(kv, &config).unwrap();
        Self { kv, worker: worker.unwrap(), ranks, now: Duration::ZERO }
    }

    pub fn exchange(&mut self) {
        self.kv.advance(self.now);
        self.worker.start(&self.kv.take_transfers()).unwrap();
        self.kv.finish_transfers([self.worker.poll()]).unwrap();
    }

    pub fn until(&mut self, mut is_over: impl FnMut(&mut TieredManager) -> bool) {
        let start = Instant::now();
        self.exchange();
        while !is_over(&mut self.kv) {
            assert!(start.elapsed() < PATIENCE, "it never came to that");
            self.worker.wait(Duration::from_millis(1));
            self.exchange();
        }
    }

    /// Waits for a sequence's blocks, and tells how many tokens they hold.
    pub fn loaded(&mut self, seq: &Sequence) -> usize {
        self.until(|kv| kv.poll_load(seq).unwrap().is_ready());
        self.kv.num_committed(seq).unwrap()
    }

    /// Gives a prompt's sequence and its hit. The rest is committed with the bytes that its blocks have.
    pub fn prefill(&mut self, tokens: &[u32]) -> (Sequence, usize) {
        let seq = self.kv.admit(Prompt::new(tokens)).unwrap();
        let hit = self.loaded(&seq);
        self.kv.reserve(&seq, tokens.len() - hit).unwrap();
        self.kv.commit(&seq, &tokens[hit..]).unwrap();
        (seq, hit)
    }
}

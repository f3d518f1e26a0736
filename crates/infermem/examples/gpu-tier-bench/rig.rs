//! A cache with one tier, whose saves and loads are timed and checked. `cargo xtask bench tier`
//! uses this too.

use std::task::Poll;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use infermem::device::{Buffer, Stream};
use infermem::tier::Store;
use infermem::{DType, Device, KvCache, KvLayout, Prompt, Sequence};

const NUM_LAYERS: usize = 32;
const BLOCK_TOKENS: usize = 16;
pub const PIECE_BYTES: usize = 32 << 10;
pub const BLOCK_BYTES: usize = 2 * NUM_LAYERS * PIECE_BYTES;
const FINGERPRINT: &[u8] = b"benchmark";
const PATIENCE: Duration = Duration::from_secs(120);

/// The words of a piece. They differ from those of every other piece, and of every other `round`.
pub fn pattern(round: u32, piece: usize) -> impl Iterator<Item = u64> {
    let first = u64::from(round) << 40 | (piece * PIECE_BYTES) as u64;
    (0..PIECE_BYTES as u64 / 8).map(move |at| (first + at).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

pub fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

pub struct Rig {
    cache: KvCache,
    stream: Stream,
    num_blocks: usize,
    /// How many prompts have been saved.
    round: u32,
}

impl Rig {
    /// Llama 3 8B's layout, with room for one prompt of `num_blocks` and its next token.
    pub fn new(device: &Device, store: impl Store, num_blocks: usize) -> Result<Self> {
        let layout = KvLayout::new(NUM_LAYERS, 8, 128, DType::BF16).with_block_size(BLOCK_TOKENS);
        ensure!(layout.buffer_block_bytes()? == [PIECE_BYTES; 2 * NUM_LAYERS]);
        let builder = KvCache::builder(device, layout).num_blocks(num_blocks + 1);
        let cache = builder.fingerprint(FINGERPRINT).tier(store).build()?;
        let stream = cache.stream(0).context("no stream")?.clone();
        Ok(Self { cache, stream, num_blocks, round: 0 })
    }

    /// Caches a new prompt on the device, and gives the seconds that `flush` takes to save it.
    pub fn save(&mut self) -> Result<f64> {
        self.round += 1;
        let tokens = vec![self.round; self.num_blocks * BLOCK_TOKENS];
        self.cache.reset_to(FINGERPRINT)?;
        let sequence = self.cache.admit(Prompt::new(&tokens))?;
        self.cache.cancel_load(&sequence)?;
        self.cache.reserve(&sequence, tokens.len())?;
        for (index, piece) in self.pieces(&sequence)?.iter().enumerate() {
            self.stream.upload(&Vec::from_iter(pattern(self.round, index)), piece)?;
        }
        self.cache.commit(&sequence, &tokens)?;
        self.cache.release(sequence)?;

        let saved_bytes = |cache: &KvCache| cache.tier_stats()[0].saved_bytes as usize;
        let before = saved_bytes(&self.cache);
        let seconds = seconds(|| Ok(self.cache.flush(PATIENCE)?))?;
        ensure!(saved_bytes(&self.cache) - before == self.num_blocks * BLOCK_BYTES);
        Ok(seconds)
    }

    /// Wipes the device, and gives the seconds from admitting the last prompt to having it back.
    pub fn load(&mut self) -> Result<f64> {
        let tokens = vec![self.round; self.num_blocks * BLOCK_TOKENS + 1];
        self.cache.reset_to(FINGERPRINT)?;
        for tensor in (0..NUM_LAYERS).flat_map(|layer| self.cache.tensors(0, layer)) {
            self.stream.memset(tensor.buffer(), 0)?;
        }

        let start = Instant::now();
        let sequence = self.cache.admit(Prompt::new(&tokens))?;
        let num_cached = loop {
            self.cache.advance(Duration::ZERO);
            match self.cache.poll_load(&sequence)? {
                Poll::Ready(num_cached) => break num_cached,
                Poll::Pending => ensure!(self.cache.wait(PATIENCE), "the load is stuck"),
            }
        };
        let seconds = start.elapsed().as_secs_f64();

        ensure!(num_cached + 1 == tokens.len(), "only {num_cached} tokens were loaded");
        let mut words = vec![0u64; PIECE_BYTES / 8];
        for (index, piece) in self.pieces(&sequence)?.iter().enumerate() {
            self.stream.download(piece, &mut words)?;
            ensure!(words.iter().copied().eq(pattern(self.round, index)), "piece {index} is wrong");
        }
        self.cache.release(sequence)?;
        Ok(seconds)
    }

    fn pieces(&self, sequence: &Sequence) -> Result<Vec<Buffer>> {
        let mut pieces = Vec::new();
        for block in self.cache.block_table(sequence, 0)? {
            for tensor in (0..NUM_LAYERS).flat_map(|layer| self.cache.tensors(0, layer)) {
                let start = block.index() * PIECE_BYTES;
                pieces.push(tensor.buffer().slice(start..start + PIECE_BYTES)?);
            }
        }
        ensure!(pieces.len() * PIECE_BYTES == self.num_blocks * BLOCK_BYTES);
        Ok(pieces)
    }
}

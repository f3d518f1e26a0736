//! An engine whose K and V are bytes that follow from the tokens, and which checks every hit.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use infermem::tier::{RemoteStore, TierStats};
use infermem::{DType, Device, FlushError, KvCache, KvLayout, Metadata, Prompt, Sequence};

const NUM_LAYERS: usize = 2;
pub const BLOCK_TOKENS: usize = 16;
/// The whole blocks of a short prompt.
pub const NUM_BLOCKS: usize = 4;

/// So many whole blocks, and one token more. Two blocks have the same tokens only if they are at the
/// same place in the same prompt.
fn tokens(prompt: u32, num_blocks: usize) -> Vec<u32> {
    (0..=(num_blocks * BLOCK_TOKENS) as u32)
        .map(|at| if at % 2 == 0 { prompt } else { at })
        .collect()
}

pub struct Engine {
    cache: KvCache,
    epoch: Instant,
    /// The longest that a call which promises not to wait has taken.
    pub slowest_call: Duration,
}

impl Engine {
    /// Its device has room for two short prompts.
    pub fn new(store: RemoteStore, tier_timeout: Duration) -> Result<Self> {
        Self::with_room(store, tier_timeout, NUM_BLOCKS)
    }

    /// Its device has room for two prompts of `num_blocks`, which are 8 KiB each.
    pub fn with_room(
        store: RemoteStore,
        tier_timeout: Duration,
        num_blocks: usize,
    ) -> Result<Self> {
        let layout = KvLayout::new(NUM_LAYERS, 1, 64, DType::BF16);
        let builder = KvCache::builder(&Device::host(), layout).num_blocks(2 * (num_blocks + 1));
        let cache =
            builder.fingerprint(b"weights").tier(store).tier_timeout(tier_timeout).build()?;
        Ok(Self { cache, epoch: Instant::now(), slowest_call: Duration::ZERO })
    }

    /// Runs the short prompt with this number, and tells how many of its blocks were cached.
    pub fn serve(&mut self, prompt: u32) -> Result<usize> {
        self.serve_blocks(prompt, NUM_BLOCKS)
    }

    /// As `serve`, for so many blocks of the prompt.
    pub fn serve_blocks(&mut self, prompt: u32, num_blocks: usize) -> Result<usize> {
        let tokens = tokens(prompt, num_blocks);
        let (sequence, num_cached) = self.load(&tokens)?;
        self.until(|cache| match cache.reserve(&sequence, tokens.len() - num_cached) {
            Err(error) if error.is_retryable() => Ok(false),
            outcome => Ok(outcome.map(|()| true)?),
        })?;
        let mut table = vec![0; num_blocks + 1];
        let mut step = Metadata::new().block_tables(&mut table, num_blocks + 1);
        self.timed(|cache| cache.prepare([&sequence], &mut step).map(drop))?;
        for (index, &block) in table[..num_blocks].iter().enumerate() {
            let end = (index + 1) * BLOCK_TOKENS;
            self.compute(block as usize, &tokens[end - BLOCK_TOKENS..end], end <= num_cached)?;
        }
        self.timed(|cache| cache.commit(&sequence, &tokens[num_cached..]))?;
        self.timed(|cache| cache.release(sequence)).expect("it is this cache's");
        self.advance();
        Ok(num_cached / BLOCK_TOKENS)
    }

    /// Tells how many blocks of a prompt are cached, and computes none of the rest.
    pub fn probe(&mut self, prompt: u32, num_blocks: usize) -> Result<usize> {
        let tokens = tokens(prompt, num_blocks);
        let (sequence, num_cached) = self.load(&tokens)?;
        let table = self.cache.block_table(&sequence, 0)?;
        for (block, tokens) in table.iter().zip(tokens[..num_cached].chunks(BLOCK_TOKENS)) {
            self.compute(block.index(), tokens, true)?;
        }
        self.timed(|cache| cache.release(sequence)).expect("it is this cache's");
        Ok(num_cached / BLOCK_TOKENS)
    }

    /// Runs each prompt and flushes after it, whether or not the tier takes its blocks.
    pub fn serve_all(&mut self, prompts: Range<u32>) -> Result<Vec<usize>> {
        prompts.map(|prompt| self.serve(prompt).inspect(|_| _ = self.flush())).collect()
    }

    /// Steps until no block is on its way, as an idle engine does.
    pub fn settle(&mut self) -> Result<()> {
        self.until(|cache| Ok(!cache.is_transferring()))
    }

    pub fn flush(&mut self) -> Result<(), FlushError> {
        self.cache.flush(Duration::from_secs(30))
    }

    pub fn stats(&self) -> TierStats {
        self.cache.tier_stats()[0]
    }

    pub fn describe(&self) -> String {
        format!("{:?}", self.cache)
    }

    /// Admits a prompt, and gives the number of its tokens that were cached.
    fn load(&mut self, tokens: &[u32]) -> Result<(Sequence, usize)> {
        self.advance();
        let sequence = self.timed(|cache| cache.admit(Prompt::new(tokens)))?;
        self.until(|cache| match cache.poll_load(&sequence) {
            Err(error) if error.is_retryable() => Ok(false),
            outcome => Ok(outcome?.is_ready()),
        })?;
        let num_cached = self.cache.num_committed(&sequence)?;
        Ok((sequence, num_cached))
    }

    fn compute(&self, block: usize, tokens: &[u32], is_cached: bool) -> Result<()> {
        let tensors = (0..NUM_LAYERS).flat_map(|layer| self.cache.tensors(0, layer));
        for (index, tensor) in tensors.enumerate() {
            let (stride, mut hasher) = (tensor.block_stride_bytes(), DefaultHasher::new());
            (tokens, index).hash(&mut hasher);
            let mut expected = hasher.finish().to_le_bytes()[..7].repeat(stride.div_ceil(7));
            expected.truncate(stride);
            let buffer = tensor.buffer().slice(block * stride..(block + 1) * stride)?;
            if is_cached {
                assert!(buffer.map(|bytes: &[u8]| bytes == expected)?, "a wrong byte was served");
            } else {
                buffer.map_mut(|bytes: &mut [u8]| bytes.copy_from_slice(&expected))?;
            }
        }
        Ok(())
    }

    fn until(&mut self, is_done: impl Fn(&mut KvCache) -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        while !self.timed(&is_done)? {
            assert!(start.elapsed() < Duration::from_secs(20), "a request is stuck");
            self.cache.wait(Duration::from_millis(10));
            self.advance();
        }
        Ok(())
    }

    fn advance(&mut self) {
        let now = self.epoch.elapsed();
        self.timed(|cache| cache.advance(now));
    }

    fn timed<T>(&mut self, call: impl FnOnce(&mut KvCache) -> T) -> T {
        let start = Instant::now();
        let outcome = call(&mut self.cache);
        self.slowest_call = self.slowest_call.max(start.elapsed());
        outcome
    }
}

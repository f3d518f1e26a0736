//! A small engine. Its K and V are a hash of all that they depend on, so a wrong byte shows.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use infermem::device::{Buffer, Stream, StreamMode};
use infermem::kv::Lru;
use infermem::tier::{Key, Store};
use infermem::wire::Message;
use infermem::{
    DType, Device, KvCache, KvCacheBuilder, KvError, KvLayout, Layer, Metadata, Prompt, Sequence,
};

use super::store::{Call, TestStore};
use crate::device;

/// Nothing takes this long unless a wake-up is lost.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// The default `tier_timeout`.
pub const TIMEOUT: Duration = Duration::from_secs(2);
pub const BLOCK_SIZE: usize = 4;
/// Of [`layout`], on one device.
pub const BLOCK_BYTES: usize = 128;
/// Nine tokens, so that a warm hit is eight.
pub const P: &[u32] = &[1, 2, 3, 4, 5, 6, 7, 8, 9];

pub const FULL: [Layer; 2] = [Layer::Full; 2];
pub const WINDOW: [Layer; 2] = [Layer::Full, Layer::Window { window_tokens: 6 }];
pub const RECURRENT: [Layer; 2] = [Layer::Recurrent { state_bytes: 48 }, Layer::Full];

pub fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

pub fn tokens(first: u32, len: u32) -> Vec<u32> {
    (first..first + len).collect()
}

/// A prompt whose warm hit is `num_blocks` blocks, and which shares no token with one of another `number`.
pub fn prompt_of(number: usize, num_blocks: usize) -> Vec<u32> {
    tokens(1 + (number << 16) as u32, (num_blocks * BLOCK_SIZE + 1) as u32)
}

pub fn layout() -> KvLayout {
    KvLayout::new(2, 2, 2, DType::F16).with_block_size(BLOCK_SIZE).with_checkpoint_tokens(8)
}

/// A cache with queued streams, so that kernels really are under way when transfers start.
pub fn builder_on(devices: &[Device], layout: KvLayout, num_blocks: usize) -> KvCacheBuilder {
    KvCache::sharded(devices, layout)
        .streams(devices.iter().map(|device| device.stream(StreamMode::Queued).unwrap()))
        .num_blocks(num_blocks)
        .policy(Lru)
        .fingerprint(b"weights")
}

pub fn builder(num_blocks: usize) -> KvCacheBuilder {
    builder_on(&[device()], layout(), num_blocks)
}

/// A store that another cache has saved `tokens` to.
pub fn store_with(tokens: &[u32]) -> Arc<TestStore> {
    let store = TestStore::disk();
    Rig::over(&store, 16).persist(tokens);
    store
}

pub struct Rig {
    pub cache: KvCache,
    /// Of the requests from now on.
    pub salt: &'static [u8],
    now: Duration,
    is_dry: bool,
}

impl Deref for Rig {
    type Target = KvCache;

    fn deref(&self) -> &KvCache {
        &self.cache
    }
}

impl DerefMut for Rig {
    fn deref_mut(&mut self) -> &mut KvCache {
        &mut self.cache
    }
}

impl Rig {
    pub fn new(builder: KvCacheBuilder) -> Self {
        Self { cache: builder.build().unwrap(), salt: b"", now: Duration::ZERO, is_dry: false }
    }

    /// An engine that neither writes nor checks bytes, which takes long for long prompts. Its layout
    /// can be any.
    pub fn dry(builder: KvCacheBuilder) -> Self {
        Self { is_dry: true, ..Self::new(builder) }
    }

    pub fn over(store: &Arc<impl Store>, num_blocks: usize) -> Self {
        Self::new(builder(num_blocks).tier(Arc::clone(store)))
    }

    pub fn main_stream(&self) -> Stream {
        self.stream(0).unwrap().clone()
    }

    /// Has the cache look at its tiers now, and again after `time`.
    pub fn pass(&mut self, time: Duration) {
        self.cache.advance(self.now);
        self.now += time;
        self.cache.advance(self.now);
    }

    /// The loop of an engine with nothing to compute. The clock stands still.
    pub fn until<T>(&mut self, mut poll: impl FnMut(&mut KvCache) -> Option<T>) -> T {
        loop {
            self.cache.advance(self.now);
            if let Some(outcome) = poll(&mut self.cache) {
                return outcome;
            }
            assert!(self.wait(PATIENCE), "nothing woke the engine");
        }
    }

    /// The loop of an engine whose store is stepped by hand. It ends with the keys of a call that the
    /// store holds, or else once `is_over`. The clock stands still.
    pub fn until_held(
        &mut self,
        store: &TestStore,
        call: Call,
        mut is_over: impl FnMut(&mut KvCache) -> bool,
    ) -> Option<Vec<Key>> {
        let start = Instant::now();
        loop {
            self.cache.advance(self.now);
            let held = store.held(call);
            if held.is_some() || is_over(&mut self.cache) {
                return held;
            }
            assert!(start.elapsed() < PATIENCE, "no {call:?} came");
            // The start of a call wakes nobody.
            self.wait(Duration::from_millis(1));
        }
    }

    pub fn settle(&mut self) {
        self.until(|cache| (!cache.is_transferring()).then_some(()));
    }

    pub fn ask(&mut self, tokens: &[u32]) -> Sequence {
        self.cache.admit(Prompt::new(tokens).salt(self.salt)).unwrap()
    }

    /// Admits a prompt, and polls it until its load has taken blocks and cannot end yet.
    pub fn start_load(&mut self, tokens: &[u32]) -> Sequence {
        let (seq, held) = (self.ask(tokens), self.block_counts().held);
        self.until(|cache| {
            assert_eq!(cache.poll_load(&seq), Ok(Poll::Pending));
            (cache.block_counts().held > held).then_some(())
        });
        seq
    }

    /// Waits for a sequence, checks the bytes that it gets, and tells how many tokens that is.
    pub fn loaded(&mut self, seq: &Sequence, tokens: &[u32]) -> usize {
        let hit = self.until(|cache| match cache.poll_load(seq) {
            Err(error) if error.is_retryable() && cache.num_transfers() > 0 => None,
            outcome => ready(outcome.unwrap()),
        });
        self.check(seq, tokens);
        hit
    }

    /// The hit that a prompt gets, which is not computed further.
    pub fn hit(&mut self, tokens: &[u32]) -> usize {
        let seq = self.ask(tokens);
        let hit = self.loaded(&seq, tokens);
        self.release(seq).unwrap();
        hit
    }

    pub fn prefill(&mut self, tokens: &[u32]) -> Sequence {
        let seq = self.ask(tokens);
        self.loaded(&seq, tokens);
        self.compute(&seq, tokens);
        seq
    }

    pub fn run(&mut self, tokens: &[u32]) {
        let seq = self.prefill(tokens);
        self.release(seq).unwrap();
    }

    pub fn persist(&mut self, tokens: &[u32]) {
        self.run(tokens);
        self.flush(PATIENCE).unwrap();
    }

    /// Overwrites every block that nobody holds, without committing anything.
    pub fn scribble(&mut self) {
        self.settle();
        let num_tokens = self.num_available_blocks() / self.groups().len() * BLOCK_SIZE;
        let seq = self.ask(&[0]);
        self.reserve(&seq, num_tokens).unwrap();
        self.launch(&seq, &vec![0; num_tokens], 0);
        self.release(seq).unwrap();
    }

    /// As [`scribble`](Self::scribble), even where some groups take fewer blocks than others. The pool
    /// must be a multiple of the groups.
    pub fn displace(&mut self) {
        self.settle();
        let mut others = Vec::new();
        while self.num_available_blocks() > 0 {
            // A sequence of one block takes one of every group.
            let num_blocks = if self.groups().len() == 1 { self.num_available_blocks() } else { 1 };
            let (seq, zeros) = (self.ask(&[0]), vec![0; num_blocks * self.layout().block_size()]);
            self.reserve(&seq, zeros.len()).unwrap();
            self.launch(&seq, &zeros, 0);
            others.push(seq);
        }
        others.into_iter().for_each(|seq| self.release(seq).unwrap());
        assert_eq!(self.block_counts().free, self.num_blocks());
    }

    /// Writes this byte to every tensor, whoever holds its blocks.
    pub fn fill(&self, byte: u8) {
        for shard in 0..self.num_shards() {
            let layers = 0..self.layout().layers().len();
            for tensor in layers.flat_map(|layer| self.tensors(shard, layer)) {
                self.stream(shard).unwrap().memset(tensor.buffer(), byte).unwrap();
            }
        }
    }

    /// Runs a prompt in steps of `step_tokens`, and calls `after_step` after each.
    pub fn run_in_steps(
        &mut self,
        tokens: &[u32],
        step_tokens: usize,
        mut after_step: impl FnMut(&mut Self),
    ) {
        let seq = self.ask(tokens);
        let mut end = self.loaded(&seq, tokens);
        while end < tokens.len() {
            end = tokens.len().min(end + step_tokens);
            self.compute(&seq, &tokens[..end]);
            after_step(self);
        }
        self.release(seq).unwrap();
    }

    /// Computes the rest of `tokens`, waiting for transfers if they are in the way.
    pub fn compute(&mut self, seq: &Sequence, tokens: &[u32]) {
        while let Err(error) = self.try_compute(seq, tokens) {
            assert!(self.num_transfers() > 0, "{error}");
            self.wait(PATIENCE);
        }
    }

    pub fn try_compute(&mut self, seq: &Sequence, tokens: &[u32]) -> Result<(), KvError> {
        while let start = self.num_committed(seq)?
            && start < tokens.len()
        {
            let end = self.next_checkpoint(seq)?.unwrap_or(usize::MAX).min(tokens.len());
            self.reserve(seq, end - start)?;
            self.launch(seq, &tokens[..end], start);
            self.commit(seq, &tokens[start..end])?;
        }
        Ok(())
    }

    fn launch(&mut self, seq: &Sequence, tokens: &[u32], start: usize) {
        let mut metadata = Vec::from_iter(self.groups().iter().map(|_| Metadata::new()));
        self.prepare([seq], &mut metadata).unwrap();
        self.each_tensor(seq, tokens, start, |stream, buffer, parts| {
            for (offset, bytes) in parts {
                stream.upload(&bytes, &buffer.slice(offset..).unwrap()).unwrap();
            }
        });
    }

    /// Checks every byte that the sequence's next step would read.
    pub fn check(&self, seq: &Sequence, tokens: &[u32]) {
        let tokens = &tokens[..self.num_committed(seq).unwrap()];
        self.each_tensor(seq, tokens, 0, |stream, buffer, parts| {
            for (offset, expected) in parts {
                // Only its own bytes, since a load may be writing the others.
                let mut actual = vec![0u8; expected.len()];
                stream.download(&buffer.slice(offset..).unwrap(), &mut actual).unwrap();
                assert_eq!(actual, expected, "wrong bytes for {tokens:?}");
            }
        });
    }

    /// Gives `visit` each tensor, with the offsets and bytes of `tokens` from `start` on.
    fn each_tensor(
        &self,
        seq: &Sequence,
        tokens: &[u32],
        start: usize,
        visit: impl Fn(&Stream, &Buffer, Vec<(usize, Vec<u8>)>),
    ) {
        if self.is_dry {
            return;
        }
        let layers = self.layout().layers().iter().enumerate();
        for (shard, (layer, kind)) in
            (0..self.num_shards()).flat_map(|shard| layers.clone().map(move |layer| (shard, layer)))
        {
            let table = self.block_table(seq, self.layer_groups()[layer]).unwrap();
            for (index, tensor) in self.tensors(shard, layer).iter().enumerate() {
                let len =
                    tensor.shape()[1..].iter().product::<usize>() * tensor.dtype().size_in_bytes();
                let at = |position: usize| table[position].index() * tensor.block_stride_bytes();
                let bytes = |end: usize, len: usize| {
                    let word = hash((self.salt, &tokens[..end], shard, layer, index));
                    word.to_le_bytes().into_iter().cycle().take(len)
                };
                let mut parts: Vec<(usize, Vec<u8>)> = Vec::new();
                let first = match *kind {
                    Layer::Recurrent { .. } => {
                        parts.extend(
                            tokens.last().map(|_| (at(0), bytes(tokens.len(), len).collect())),
                        );
                        tokens.len()
                    }
                    Layer::Window { window_tokens }
                        if table.first().is_some_and(|b| b.is_null()) =>
                    {
                        // A step writes all its tokens, and the next reads only the window.
                        if start > 0 {
                            start
                        } else {
                            (tokens.len() + 1).saturating_sub(window_tokens)
                        }
                    }
                    _ => start,
                };
                for token in first..tokens.len() {
                    let (slot, slot_bytes) = (token % BLOCK_SIZE, len / BLOCK_SIZE);
                    if token == first || slot == 0 {
                        parts.push((at(token / BLOCK_SIZE) + slot * slot_bytes, Vec::new()));
                    }
                    parts.last_mut().unwrap().1.extend(bytes(token + 1, slot_bytes));
                }
                visit(self.stream(shard).unwrap(), tensor.buffer(), parts);
            }
        }
    }

    pub fn message_of(&mut self, seq: &Sequence) -> Message {
        let export = self.export(seq, PATIENCE).unwrap();
        self.until(|cache| ready(cache.poll_export(&export).unwrap()))
    }

    /// Checks that nothing is held once the transfers have ended.
    pub fn assert_at_rest(&mut self) {
        self.settle();
        assert_eq!((self.block_counts().held, self.num_transfers()), (0, 0));
    }
}

pub fn ready<T>(poll: Poll<T>) -> Option<T> {
    match poll {
        Poll::Ready(value) => Some(value),
        Poll::Pending => None,
    }
}

//! A seeded workload on a small cache, which publishes its events.

use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use infermem_events::{Algorithm, BlockHasher, Publisher, Translator};
use infermem_kv::{Adapter, KvManager, Media, Prompt};
use serde::{Deserialize, Serialize};

const NUM_BLOCKS: usize = 256;
const BLOCK_SIZE: usize = 16;
const IMAGE_TOKENS: usize = 40;
const ANY_PORT: &str = "tcp://127.0.0.1:0";

#[derive(Deserialize)]
pub struct Options {
    topic: String,
    xxhash: bool,
    whole_digests: bool,
    hash_seed: Option<String>,
    /// Each adapter's name and path.
    adapters: Vec<(String, String)>,
}

/// A prompt and its output.
#[derive(Clone, Serialize)]
struct Request {
    tokens: Vec<u32>,
    adapter: Option<String>,
    salt: Option<String>,
    /// Each one's id, offset and length.
    images: Vec<(String, usize, usize)>,
}

/// What the cache itself says that it holds. Events have no part in it.
#[derive(Serialize)]
pub struct Contents {
    block_size: usize,
    num_cached_blocks: usize,
    num_evicted_blocks: u64,
    /// Every request so far, and how many of its blocks are cached.
    requests: Vec<(Request, usize)>,
}

pub struct Workload {
    kv: KvManager,
    publisher: Publisher,
    rng: Rng,
    adapters: Vec<String>,
    history: Vec<Request>,
}

impl Workload {
    pub fn new(options: Options) -> Result<Self> {
        let kv = KvManager::builder(NUM_BLOCKS, BLOCK_SIZE).events(true).build()?;
        let algorithm = if options.xxhash { Algorithm::XxhashCbor } else { Algorithm::Sha256Cbor };
        let seed = options.hash_seed.as_deref().unwrap_or(BlockHasher::DEFAULT_SEED);
        let mut translator = Translator::new(&kv)
            .with_hasher(BlockHasher::new(algorithm, seed))
            .with_whole_digests(options.whole_digests);
        for (name, path) in &options.adapters {
            translator = translator.with_adapter_path(name, path);
        }
        let publisher = Publisher::builder(translator)
            .bind(ANY_PORT)
            .replay(ANY_PORT)
            .topic(&options.topic)
            .build()?;
        let adapters = options.adapters.into_iter().map(|(name, _)| name).collect();
        Ok(Self { kv, publisher, rng: Rng::with_seed(7), adapters, history: Vec::new() })
    }

    pub fn endpoints(&self) -> (&str, Option<&str>) {
        (self.publisher.endpoint(), self.publisher.replay_endpoint())
    }

    /// Returns how many batches have been published so far.
    pub fn run(&mut self, num_requests: usize) -> Result<u64> {
        let is_heard = self.publisher.wait_for_subscriber(Duration::from_secs(20))?;
        ensure!(is_heard, "no one has subscribed");
        for _ in 0..num_requests {
            let mut request = self.next_request();
            self.serve(&mut request)?;
            self.history.push(request);
        }
        Ok(self.publisher.num_batches())
    }

    /// Returns how many batches have been published so far.
    pub fn reset(&mut self) -> Result<u64> {
        self.kv.reset()?;
        self.publisher.publish(self.kv.drain_events())?;
        Ok(self.publisher.num_batches())
    }

    pub fn contents(&self) -> Result<Contents> {
        let probe = |request: &Request| {
            // A hit never includes the last token.
            let mut longer = request.clone();
            longer.tokens.push(0);
            let num_tokens = longer.with_prompt(|prompt| self.kv.probe(prompt))?;
            Ok((request.clone(), num_tokens / BLOCK_SIZE))
        };
        Ok(Contents {
            block_size: BLOCK_SIZE,
            num_cached_blocks: NUM_BLOCKS - self.kv.block_counts().free,
            num_evicted_blocks: self.kv.stats().evicted_blocks,
            requests: self.history.iter().map(probe).collect::<Result<_>>()?,
        })
    }

    /// Most requests start as a recent one did, and some of those under other keys.
    fn next_request(&mut self) -> Request {
        let rng = &mut self.rng;
        let recent = &self.history[self.history.len().saturating_sub(30)..];
        let mut request = match rng.choice(recent) {
            Some(earlier) if rng.u8(..4) > 0 => earlier.clone(),
            _ => Request { tokens: Vec::new(), adapter: None, salt: None, images: Vec::new() },
        };
        let num_shared = rng.usize(..=request.tokens.len());
        request.tokens.truncate(num_shared);
        request.images.retain(|(_, offset, len)| offset + len <= num_shared);
        if rng.u8(..3) == 0 {
            request.adapter = rng.choice(&self.adapters).filter(|_| rng.bool()).cloned();
            request.salt = rng.bool().then(|| format!("tenant-{}", rng.u8(..3)));
        }
        if rng.u8(..4) == 0 {
            request.images.push((format!("image-{}", rng.u8(..4)), num_shared, IMAGE_TOKENS));
            request.tokens.extend([9; IMAGE_TOKENS]);
        }
        request.tokens.extend((0..rng.usize(1..150)).map(|_| rng.u32(..150_000)));
        request
    }

    /// Prefills in chunks, then decodes, and publishes after each step.
    fn serve(&mut self, request: &mut Request) -> Result<()> {
        let sequence = request.with_prompt(|prompt| self.kv.admit(prompt))?;
        let num_prompt_tokens = request.tokens.len();
        request.tokens.extend((0..self.rng.usize(..24)).map(|_| self.rng.u32(..150_000)));
        let (prompt, output) = request.tokens.split_at(num_prompt_tokens);
        let uncached = &prompt[self.kv.num_committed(&sequence)?..];
        for step in uncached.chunks(100).chain(output.chunks(1)) {
            self.kv.reserve(&sequence, step.len())?;
            self.kv.commit(&sequence, step)?;
            self.publisher.publish(self.kv.drain_events())?;
        }
        self.kv.release(sequence)?;
        Ok(self.publisher.publish(self.kv.drain_events())?)
    }
}

impl Request {
    fn with_prompt<T>(&self, f: impl FnOnce(Prompt<'_>) -> T) -> T {
        let adapter = self.adapter.as_deref().map(|name| Adapter::new(name, b"weights"));
        let media: Vec<Media> = (self.images.iter())
            .map(|(id, offset, len)| Media::new(*offset..offset + len, id.as_bytes()))
            .collect();
        let mut prompt = Prompt::new(&self.tokens).media(&media);
        if let Some(adapter) = &adapter {
            prompt = prompt.adapter(adapter);
        }
        if let Some(salt) = &self.salt {
            prompt = prompt.salt(salt.as_bytes());
        }
        f(prompt)
    }
}

//! A seeded workload on a small cache, which publishes its events.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use fastrand::Rng;
use infermem::tier::{DiskStore, HostStore};
use infermem::{DType, Device, KvCache, KvLayout};
use infermem_events::{Algorithm, BlockHasher, Form, Publisher, Translator};
use infermem_kv::{Adapter, Media, Prompt};
use serde::{Deserialize, Serialize};

const NUM_BLOCKS: usize = 256;
const BLOCK_SIZE: usize = 16;
const IMAGE_TOKENS: usize = 40;
const TIMEOUT: Duration = Duration::from_secs(20);
const ANY_PORT: &str = "tcp://127.0.0.1:0";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    topic: String,
    arrays: bool,
    draft_depth: usize,
    dynamo_keys: bool,
    xxhash: bool,
    whole_digests: bool,
    hash_seed: Option<String>,
    /// Each adapter's name and path.
    adapters: Vec<(String, String)>,
    salts: Vec<String>,
    image_ids: Vec<String>,
    host_blocks: Option<usize>,
    /// A disk tier's folder, and its size in blocks.
    disk: Option<(PathBuf, usize)>,
}

/// A prompt and its output.
#[derive(Clone, Serialize, Deserialize)]
pub struct Request {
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
    draft_depth: usize,
    num_cached_blocks: usize,
    num_evicted_blocks: u64,
    /// How many blocks each tier has loaded, and how many it has evicted.
    tiers: Vec<(u64, u64)>,
    /// Every request so far, and how many of its blocks are cached.
    requests: Vec<(Request, usize)>,
}

pub struct Workload {
    kv: KvCache,
    publisher: Publisher,
    rng: Rng,
    options: Options,
    history: Vec<Request>,
}

impl Workload {
    pub fn new(options: Options) -> Result<Self> {
        let kv = cache(&options)?;
        let algorithm = if options.xxhash { Algorithm::XxhashCbor } else { Algorithm::Sha256Cbor };
        let seed = options.hash_seed.as_deref().unwrap_or(BlockHasher::DEFAULT_SEED);
        let mut translator = Translator::new(&kv)
            .with_hasher(BlockHasher::new(algorithm, seed))
            .with_whole_digests(options.whole_digests)
            .with_dynamo_keys(options.dynamo_keys);
        for (name, path) in &options.adapters {
            translator = translator.with_adapter_path(name, path);
        }
        let publisher = Publisher::builder(translator)
            .bind(ANY_PORT)
            .replay(ANY_PORT)
            .topic(&options.topic)
            .form(if options.arrays { Form::Arrays } else { Form::Maps })
            .build()?;
        Ok(Self { kv, publisher, rng: Rng::with_seed(7), options, history: Vec::new() })
    }

    pub fn endpoints(&self) -> (&str, Option<&str>) {
        (self.publisher.endpoint(), self.publisher.replay_endpoint())
    }

    pub fn await_subscriber(&mut self) -> Result<()> {
        ensure!(self.publisher.wait_for_subscriber(TIMEOUT)?, "no one has subscribed");
        Ok(())
    }

    /// Returns how many batches have been published so far.
    pub fn run(&mut self, num_requests: usize) -> Result<u64> {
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

    pub fn probe(&self, requests: &[Request]) -> Result<Vec<usize>> {
        let probe = |request: &Request| {
            // A hit never includes the last token.
            let mut longer = request.clone();
            longer.tokens.push(0);
            let num_tokens = longer.with_prompt(|prompt| self.kv.probe(prompt))?;
            Ok(num_tokens / BLOCK_SIZE)
        };
        requests.iter().map(probe).collect()
    }

    pub fn contents(&self) -> Result<Contents> {
        let tiers = self.kv.tier_stats().into_iter();
        Ok(Contents {
            block_size: BLOCK_SIZE,
            draft_depth: self.options.draft_depth,
            num_cached_blocks: NUM_BLOCKS - self.kv.block_counts().free,
            num_evicted_blocks: self.kv.stats().evicted_blocks,
            tiers: tiers.map(|tier| (tier.loaded_blocks, tier.evicted_blocks)).collect(),
            requests: self.history.iter().cloned().zip(self.probe(&self.history)?).collect(),
        })
    }

    /// Most requests start as a recent one did, and some of those under other keys.
    fn next_request(&mut self) -> Request {
        let (rng, Options { adapters, salts, image_ids, .. }) = (&mut self.rng, &self.options);
        let recent = &self.history[self.history.len().saturating_sub(30)..];
        let mut request = match rng.choice(recent) {
            Some(earlier) if rng.u8(..4) > 0 => earlier.clone(),
            _ => Request { tokens: Vec::new(), adapter: None, salt: None, images: Vec::new() },
        };
        let num_shared = rng.usize(..=request.tokens.len());
        request.tokens.truncate(num_shared);
        request.images.retain(|(_, offset, len)| offset + len <= num_shared);
        if rng.u8(..3) == 0 {
            request.adapter = rng.choice(adapters).filter(|_| rng.bool()).map(|it| it.0.clone());
            request.salt = rng.choice(salts).filter(|_| rng.bool()).cloned();
        }
        if let Some(id) = rng.choice(image_ids).filter(|_| rng.u8(..4) == 0) {
            request.images.push((id.clone(), num_shared, IMAGE_TOKENS));
            request.tokens.extend([9; IMAGE_TOKENS]);
        }
        request.tokens.extend((0..rng.usize(1..150)).map(|_| rng.u32(..150_000)));
        request
    }

    /// Prefills in chunks, then decodes, and publishes after each step. Returns the tokens that hit.
    pub fn serve(&mut self, request: &mut Request) -> Result<usize> {
        let sequence = request.with_prompt(|prompt| self.kv.admit(prompt))?;
        while self.kv.poll_load(&sequence)?.is_pending() {
            ensure!(self.kv.wait(TIMEOUT), "the tiers do not answer");
        }
        let num_hit_tokens = self.kv.num_committed(&sequence)?;
        let num_prompt_tokens = request.tokens.len();
        request.tokens.extend((0..self.rng.usize(..24)).map(|_| self.rng.u32(..150_000)));
        let (prompt, output) = request.tokens.split_at(num_prompt_tokens);
        for step in prompt[num_hit_tokens..].chunks(100).chain(output.chunks(1)) {
            self.kv.reserve(&sequence, step.len())?;
            self.kv.commit(&sequence, step)?;
            self.publisher.publish(self.kv.drain_events())?;
        }
        self.kv.release(sequence)?;
        // So that no tier changes between two commands.
        self.kv.flush(TIMEOUT)?;
        self.publisher.publish(self.kv.drain_events())?;
        Ok(num_hit_tokens)
    }
}

fn cache(options: &Options) -> Result<KvCache> {
    let layout = KvLayout::new(1, 1, 32, DType::F32).with_block_size(BLOCK_SIZE);
    let block_bytes = layout.bytes_per_block()?;
    let mut cache = KvCache::builder(&Device::host(), layout).num_blocks(NUM_BLOCKS).events(true);
    if let Some(num_blocks) = options.host_blocks {
        cache = cache.tier(HostStore::new(num_blocks * block_bytes));
    }
    if let Some((folder, num_blocks)) = &options.disk {
        cache = cache.tier(DiskStore::open(folder, (num_blocks * block_bytes) as u64)?);
    }
    Ok(cache.draft_depth(options.draft_depth).fingerprint(b"no weights").build()?)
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

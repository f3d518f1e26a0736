//! The KV manager's comparisons.

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use anyhow::Result;
use infermem_cli::{
    replay::{self, Options, Policy},
    request_trace::Request,
};
use infermem_kv::{KvManager, Metadata, Prompt, Sequence};

use crate::{
    kvbm,
    sample::{Comparison, Sample, medians},
};

pub const BLOCK_SIZE: usize = 16;
const CAPACITY_TOKENS: usize = 3_000_000;
const BATCH: usize = 256;
const KVBM: &str = "kvbm-logical";

pub fn run(requests: &[Request], mut report: impl FnMut(Comparison)) -> Result<()> {
    let [theirs, lru, adaptive, large, prepared] = medians([
        &mut || kvbm::replay(requests, CAPACITY_TOKENS),
        &mut || replay(requests, CAPACITY_TOKENS, Policy::Lru),
        &mut || replay(requests, CAPACITY_TOKENS, Policy::Adaptive),
        &mut || replay(requests, 10 * CAPACITY_TOKENS, Policy::Lru),
        &mut || replay_prepared(requests),
    ])?;
    report(Comparison { name: "kv/replay", peer: KVBM, unit: "block", ours: lru, theirs });
    report(Comparison {
        name: "kv/replay-adaptive",
        peer: KVBM,
        unit: "block",
        ours: adaptive,
        theirs,
    });
    report(Comparison {
        name: "kv/replay-30M",
        peer: "infermem at 3M",
        unit: "block",
        ours: large,
        theirs: lru,
    });
    report(Comparison {
        name: "kv/replay-prepared",
        peer: "infermem without prepare",
        unit: "block",
        ours: prepared,
        theirs: lru,
    });

    let [theirs, ours] = medians([&mut decode::<kvbm::Batch>, &mut decode::<Batch>])?;
    report(Comparison { name: "kv/decode-step", peer: KVBM, unit: "step", ours, theirs });

    let [theirs, by_table, ours] = metadata()?;
    report(Comparison { name: "kv/metadata", peer: "memcpy", unit: "step", ours, theirs });
    report(Comparison {
        name: "kv/metadata-by-table",
        peer: "memcpy of each table",
        unit: "step",
        ours,
        theirs: by_table,
    });
    Ok(())
}

fn options(capacity_tokens: usize, policy: Policy) -> Options {
    Options { capacity_tokens, block_size: BLOCK_SIZE, policy, concurrency: 1, prompts_only: true }
}

/// The very code of `infermem replay --prompts-only`.
fn replay(requests: &[Request], capacity_tokens: usize, policy: Policy) -> Result<Sample> {
    let options = options(capacity_tokens, policy);
    let report = replay::replay(&mut options.manager()?, requests, &options)?;
    Ok(Sample { nanos: report.ns_per_block, hit_rate: Some(report.hit_rate) })
}

/// The same under LRU, and each prompt's table and slots are written too.
fn replay_prepared(requests: &[Request]) -> Result<Sample> {
    let options = options(CAPACITY_TOKENS, Policy::Lru);
    let report = replay::replay_prepared(&mut options.manager()?, requests, &options)?;
    Ok(Sample { nanos: report.ns_per_block, hit_rate: Some(report.hit_rate) })
}

/// A manager with a batch of running sequences.
pub trait Decoder: Sized {
    fn new(num_blocks: usize) -> Result<Self>;
    fn add(&mut self, prompt: &[u32]) -> Result<()>;
    /// Gives each sequence a slot, then commits `token` to it.
    fn step(&mut self, token: u32) -> Result<()>;
    fn release_all(&mut self) -> Result<()>;
}

struct Batch {
    kv: KvManager,
    sequences: Vec<Sequence>,
    now: Duration,
}

impl Decoder for Batch {
    fn new(num_blocks: usize) -> Result<Self> {
        Ok(Self {
            kv: KvManager::new(num_blocks, BLOCK_SIZE)?,
            sequences: Vec::new(),
            now: Duration::ZERO,
        })
    }

    fn add(&mut self, prompt: &[u32]) -> Result<()> {
        let sequence = self.kv.admit(Prompt::new(prompt))?;
        self.kv.reserve(&sequence, prompt.len())?;
        self.kv.commit(&sequence, prompt)?;
        self.sequences.push(sequence);
        Ok(())
    }

    fn step(&mut self, token: u32) -> Result<()> {
        self.now += Duration::from_millis(20);
        self.kv.advance(self.now);
        self.sequences.iter().try_for_each(|sequence| self.kv.reserve(sequence, 1))?;
        Ok(self.sequences.iter().try_for_each(|sequence| self.kv.commit(sequence, &[token]))?)
    }

    fn release_all(&mut self) -> Result<()> {
        Ok(self.sequences.drain(..).try_for_each(|sequence| self.kv.release(sequence))?)
    }
}

/// Batches of 1,000-token prompts decode 1,024 tokens each. Only the batches after the pool has
/// filled are timed, so every new block costs an eviction, as it does in a server.
fn decode<D: Decoder>() -> Result<Sample> {
    const NUM_STEPS: u32 = 1024;
    const WARM_BATCHES: usize = 7;
    const TIMED_BATCHES: usize = 4;
    let (mut decoder, mut nanos) = (D::new(CAPACITY_TOKENS / BLOCK_SIZE)?, 0);
    for batch in 0..WARM_BATCHES + TIMED_BATCHES {
        for row in 0..BATCH {
            decoder.add(&vec![(batch * BATCH + row) as u32; 1000 + row % BLOCK_SIZE])?;
        }
        let start = Instant::now();
        (0..NUM_STEPS).try_for_each(|token| decoder.step(black_box(token)))?;
        if batch >= WARM_BATCHES {
            nanos += start.elapsed().as_nanos();
        }
        decoder.release_all()?;
    }
    Ok(Sample {
        nanos: nanos as f64 / (TIMED_BATCHES as f64 * f64::from(NUM_STEPS)),
        hit_rate: None,
    })
}

/// A decode step's metadata for sequences of 8,000 tokens, beside a copy of the tables alone: first
/// as if they were one array, then a table at a time.
fn metadata() -> Result<[Sample; 3]> {
    const CONTEXT: usize = 8000;
    const WIDTH: usize = CONTEXT / BLOCK_SIZE;
    const REPEATS: u32 = 2000;
    let mut batch = Batch::new(CAPACITY_TOKENS / BLOCK_SIZE)?;
    (0..BATCH).try_for_each(|row| batch.add(&[row as u32; CONTEXT - 1]))?;
    let Batch { mut kv, sequences, .. } = batch;
    let sample = |nanos: u128| Sample { nanos: nanos as f64 / f64::from(REPEATS), hit_rate: None };

    let (source, mut copy, mut tables) =
        (vec![1i32; BATCH * WIDTH], vec![0; BATCH * WIDTH], vec![0; BATCH * WIDTH]);
    let (separate, mut rows) = (vec![vec![1i32; WIDTH]; BATCH], vec![0; BATCH * WIDTH]);
    let (mut slots, mut positions, mut lens, mut cu_seqlens) =
        ([0; BATCH], [0; BATCH], [0; BATCH], [0; BATCH + 1]);
    let mut metadata = Metadata::new()
        .block_tables(&mut tables, WIDTH)
        .slot_mapping(&mut slots)
        .positions(&mut positions)
        .context_lens(&mut lens)
        .cu_seqlens_q(&mut cu_seqlens);
    medians([
        &mut || {
            let start = Instant::now();
            (0..REPEATS).for_each(|_| black_box(&mut copy).copy_from_slice(black_box(&source)));
            Ok(sample(start.elapsed().as_nanos()))
        },
        &mut || {
            let start = Instant::now();
            for _ in 0..REPEATS {
                let rows = black_box(&mut rows).chunks_mut(WIDTH);
                rows.zip(black_box(&separate)).for_each(|(row, table)| row.copy_from_slice(table));
            }
            Ok(sample(start.elapsed().as_nanos()))
        },
        &mut || {
            let mut nanos = 0;
            for _ in 0..REPEATS {
                sequences.iter().try_for_each(|sequence| kv.reserve(sequence, 1))?;
                let start = Instant::now();
                black_box(kv.prepare(&sequences, &mut metadata)?);
                nanos += start.elapsed().as_nanos();
                sequences.iter().try_for_each(|sequence| kv.rollback(sequence))?;
            }
            Ok(sample(nanos))
        },
    ])
}

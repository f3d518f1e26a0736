//! Running a trace through the real manager, with no model behind it.

mod command;
mod groups;
mod host;
mod report;

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use infermem::kv::{self, Group, KvError, KvManager, Metadata, Prompt, Sequence, Slots};

use self::host::HostMemory;
pub use self::{
    command::{Command, Traffic, run},
    report::{Misses, Report},
};
use crate::trace::{self, Request};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    /// The least recently used blocks go first
    Lru,
    /// Learns from the traffic which blocks come back
    Adaptive,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub capacity_tokens: usize,
    pub block_size: usize,
    pub policy: Policy,
    pub concurrency: usize,
    pub prompts_only: bool,
}

const MAX_HOST_BLOCKS: usize = 1 << 30;

impl Options {
    /// Refuses what no manager could be built for, and allocates nothing.
    pub fn check(&self) -> Result<()> {
        let Self { capacity_tokens, block_size, .. } = *self;
        ensure!(self.concurrency > 0, "--concurrency must be at least 1");
        ensure!(
            (1..=kv::MAX_BLOCK_SIZE).contains(&block_size),
            "--block-size must be from 1 to {}",
            kv::MAX_BLOCK_SIZE
        );
        let num_blocks = capacity_tokens / block_size;
        ensure!(
            (1..=kv::MAX_BLOCKS).contains(&num_blocks),
            "--capacity-tokens {capacity_tokens} in blocks of {block_size} is {num_blocks} blocks, \
             and must be from 1 to {}; a size in bytes ends in B, as in 8GiB",
            kv::MAX_BLOCKS
        );
        Ok(())
    }

    pub fn manager(&self) -> Result<KvManager> {
        self.manager_for(&[Group::Full], 0)
    }

    /// A manager for a model with these layer groups, with host memory unless its capacity is 0.
    pub fn manager_for(&self, groups: &[Group], host_capacity_tokens: usize) -> Result<KvManager> {
        self.check()?;
        let Self { capacity_tokens, block_size, .. } = *self;
        let host_blocks = host_capacity_tokens / block_size;
        ensure!(
            host_blocks <= MAX_HOST_BLOCKS,
            "--host-capacity-tokens {host_capacity_tokens} is more than {MAX_HOST_BLOCKS} blocks"
        );
        ensure!(
            host_capacity_tokens == 0 || host_blocks > 0,
            "--host-capacity-tokens {host_capacity_tokens} is less than one block of {block_size}"
        );
        let builder = KvManager::builder(capacity_tokens / block_size, block_size)
            .groups(groups.iter().copied())
            .host_blocks(host_blocks);
        let builder = match self.policy {
            Policy::Lru => builder.policy(kv::Lru),
            Policy::Adaptive => builder.policy(kv::Adaptive::new()),
        };
        Ok(builder.build()?)
    }
}

/// Replays `requests` in order on a new manager, with up to `options.concurrency` in flight.
pub fn replay(kv: &mut KvManager, requests: &[Request], options: &Options) -> Result<Report> {
    replay_delayed(kv, 0, requests, options)
}

/// As [`replay`], but each copy to host memory ends only `copy_steps` steps after it has begun. A
/// step is one prompt's prefill, or a token for each running request.
pub fn replay_delayed(
    kv: &mut KvManager,
    copy_steps: usize,
    requests: &[Request],
    options: &Options,
) -> Result<Report> {
    run_engine(kv, copy_steps, None, requests, options)
}

/// As [`replay`] with full attention, and each prompt's table and slots are written too.
pub fn replay_prepared(
    kv: &mut KvManager,
    requests: &[Request],
    options: &Options,
) -> Result<Report> {
    let longest = requests.iter().map(|r| r.input_tokens + r.output_tokens).max().unwrap_or(0);
    run_engine(kv, 0, Some((vec![-1; longest], vec![-1; longest])), requests, options)
}

fn run_engine(
    kv: &mut KvManager,
    copy_steps: usize,
    metadata: Option<(Vec<i32>, Vec<i64>)>,
    requests: &[Request],
    options: &Options,
) -> Result<Report> {
    let mut engine = Engine {
        is_recurrent: kv.groups().iter().any(|group| matches!(group, Group::Recurrent { .. })),
        metadata,
        host: HostMemory::new(kv, copy_steps),
        kv,
        requests,
        options,
        waiting: (0..requests.len()).map(|index| Job::new(index, None)).collect(),
        running: Vec::new(),
        tokens: Vec::new(),
        host_hit_tokens: 0,
        preemptions: 0,
        rejected: 0,
        prompt_blocks: 0,
        in_manager: Duration::ZERO,
    };
    while !(engine.waiting.is_empty() && engine.running.is_empty()) {
        engine.admit()?;
        let start = Instant::now();
        engine.decode()?;
        engine.in_manager += start.elapsed();
    }
    let stats = engine.kv.stats();
    Ok(Report {
        policy: options.policy,
        capacity_tokens: options.capacity_tokens,
        requests: requests.len(),
        input_tokens: stats.prompt_tokens,
        hit_tokens: stats.hit_tokens,
        device_hit_tokens: stats.hit_tokens - engine.host_hit_tokens,
        host_hit_tokens: engine.host_hit_tokens,
        hit_rate: stats.hit_rate(),
        miss_tokens: Misses {
            cold: stats.cold_tokens,
            evicted: stats.evicted_tokens,
            unaligned: stats.unaligned_tokens,
            outside_window: stats.outside_window_tokens,
        },
        preemptions: engine.preemptions,
        rejected: engine.rejected,
        ns_per_block: engine.in_manager.as_nanos() as f64 / engine.prompt_blocks.max(1) as f64,
        has_host_tier: engine.host.is_some(),
    })
}

#[derive(Clone, Copy)]
struct Job {
    index: usize,
    /// Tokens decoded before it was preempted, if it was.
    num_decoded: Option<usize>,
    /// The first token that the host tier served. A load can succeed where the rest of the prompt
    /// does not fit, and the next attempt then finds those tokens on the device.
    first_loaded: Option<usize>,
}

impl Job {
    fn new(index: usize, num_decoded: Option<usize>) -> Self {
        Self { index, num_decoded, first_loaded: None }
    }
}

struct Running {
    sequence: Sequence,
    index: usize,
    steps_left: usize,
}

struct Engine<'a> {
    kv: &'a mut KvManager,
    host: Option<HostMemory>,
    is_recurrent: bool,
    /// Room for a prompt's table and slots, if prompts are to be prepared.
    metadata: Option<(Vec<i32>, Vec<i64>)>,
    requests: &'a [Request],
    options: &'a Options,
    waiting: VecDeque<Job>,
    running: Vec<Running>,
    tokens: Vec<u32>,
    host_hit_tokens: u64,
    preemptions: u64,
    rejected: u64,
    prompt_blocks: usize,
    in_manager: Duration,
}

impl Engine<'_> {
    fn num_steps(&self, index: usize) -> usize {
        self.requests[index].num_steps(self.options.prompts_only)
    }

    /// Prefills waiting requests until one does not fit.
    fn admit(&mut self) -> Result<()> {
        while self.running.len() < self.options.concurrency
            && let Some(mut job) = self.waiting.pop_front()
        {
            let (request, num_steps) = (&self.requests[job.index], self.num_steps(job.index));
            if groups::most_blocks(self.kv, request.input_tokens + num_steps) > self.kv.num_blocks()
            {
                self.rejected += 1;
                continue;
            }
            let num_decoded = job.num_decoded.unwrap_or(0);
            request.write_prompt(&mut self.tokens);
            self.tokens
                .resize(request.input_tokens + num_decoded, trace::generated_token(job.index));

            let start = Instant::now();
            self.kv.advance(request.arrival);
            self.step()?;
            let prefilled = self.prefill(&mut job)?;
            self.in_manager += start.elapsed();

            let Some(sequence) = prefilled else {
                self.waiting.push_front(job);
                break;
            };
            self.running.push(Running {
                sequence,
                index: job.index,
                steps_left: num_steps - num_decoded,
            });
            if job.num_decoded.is_none() {
                self.prompt_blocks += request.input_tokens.div_ceil(self.kv.block_size());
            }
        }
        Ok(())
    }

    /// Runs the whole of `self.tokens`, or gives `None` if there is no room for it now.
    fn prefill(&mut self, job: &mut Job) -> Result<Option<Sequence>, KvError> {
        let (kv, is_resumed) = (&mut *self.kv, job.num_decoded.is_some());
        let prompt = Prompt::new(&self.tokens).resumed(is_resumed);
        let sequence = kv.admit(prompt)?;
        let on_device = kv.num_committed(&sequence)?;
        let loaded = self.host.as_mut().map_or(Ok(()), |host| host.load(kv, &sequence, prompt));
        let cached = kv.num_committed(&sequence)?;
        if cached > on_device {
            job.first_loaded = Some(on_device.min(job.first_loaded.unwrap_or(usize::MAX)));
        }
        // One step, unless it has to end at checkpoints. The first secures the whole prompt.
        let mut start = cached;
        while start < self.tokens.len() {
            let checkpoint = if self.is_recurrent { kv.next_checkpoint(&sequence)? } else { None };
            let end = checkpoint.unwrap_or(usize::MAX).min(self.tokens.len());
            let slots = Slots::new(end - start).lookahead(self.tokens.len() - end);
            match loaded.clone().and_then(|()| kv.reserve_with(&sequence, slots)) {
                Err(error) if error.is_retryable() => {
                    return Ok(kv.release(sequence).map(|()| None)?);
                }
                reserved => reserved?,
            }
            if let Some((table, slots)) = &mut self.metadata {
                let width = self.tokens.len().div_ceil(kv.block_size());
                let metadata = Metadata::new().block_tables(&mut table[..width], width);
                kv.prepare([&sequence], &mut metadata.slot_mapping(&mut slots[..end - start]))?;
                std::hint::black_box((table, slots));
            } else if self.is_recurrent {
                _ = kv.take_copies();
            }
            kv.commit(&sequence, &self.tokens[start..end])?;
            start = end;
        }
        if let Some(first) = job.first_loaded.filter(|_| !is_resumed) {
            self.host_hit_tokens += cached.saturating_sub(first) as u64;
        }
        Ok(Some(sequence))
    }

    /// What comes before each step.
    fn step(&mut self) -> Result<(), KvError> {
        self.host.as_mut().map_or(Ok(()), |host| host.step(self.kv))
    }

    /// Decodes until a request finishes. When the pool runs out, the newest request is preempted.
    fn decode(&mut self) -> Result<()> {
        while self.running.iter().all(|running| running.steps_left > 0) && !self.running.is_empty()
        {
            self.step()?;
            let mut row = 0;
            while let Some(running) = self.running.get_mut(row) {
                match self.kv.reserve(&running.sequence, 1) {
                    Err(error) if error.is_retryable() && self.kv.num_transfers() > 0 => row += 1,
                    Err(error) if error.is_retryable() => self.preempt()?,
                    reserved => {
                        reserved?;
                        if self.is_recurrent {
                            _ = self.kv.take_copies();
                        }
                        self.kv
                            .commit(&running.sequence, &[trace::generated_token(running.index)])?;
                        running.steps_left -= 1;
                        row += 1;
                    }
                }
            }
        }
        for finished in self.running.extract_if(.., |running| running.steps_left == 0) {
            self.kv.release(finished.sequence)?;
        }
        Ok(())
    }

    fn preempt(&mut self) -> Result<()> {
        if let Some(Running { sequence, index, steps_left }) = self.running.pop() {
            self.kv.release(sequence)?;
            self.waiting.push_front(Job::new(index, Some(self.num_steps(index) - steps_left)));
            self.preemptions += 1;
        }
        Ok(())
    }
}

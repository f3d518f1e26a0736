//! Running a trace through the real manager, with no model behind it.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use infermem::kv::{self, KvError, KvManager, Prompt, Sequence};
use serde::Serialize;

use crate::{
    size::parse_count,
    trace::{self, Request},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Policy {
    /// The least recently used blocks go first
    Lru,
    /// Learns from the traffic which blocks come back
    Adaptive,
}

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// Size of the KV pool, such as 3000000 or 3M
    #[arg(long, default_value = "3M", value_parser = parse_count::<usize>, value_name = "TOKENS")]
    pub capacity_tokens: usize,
    /// Tokens in a block
    #[arg(long, default_value_t = 16, value_name = "TOKENS")]
    pub block_size: usize,
    /// What to evict
    #[arg(long, value_enum, default_value_t = Policy::Adaptive)]
    pub policy: Policy,
    /// Requests in flight
    #[arg(long, default_value_t = 1, value_name = "N")]
    pub concurrency: usize,
    /// Run the prompts and skip decoding
    #[arg(long)]
    pub prompts_only: bool,
}

impl Options {
    pub fn manager(&self) -> Result<KvManager> {
        let Self { capacity_tokens, block_size, .. } = *self;
        ensure!(self.concurrency > 0, "--concurrency must be at least 1");
        ensure!(
            (1..=kv::MAX_BLOCK_SIZE).contains(&block_size),
            "--block-size must be from 1 to {}",
            kv::MAX_BLOCK_SIZE
        );
        let builder = KvManager::builder(capacity_tokens / block_size, block_size);
        let builder = match self.policy {
            Policy::Lru => builder.policy(kv::Lru),
            Policy::Adaptive => builder.policy(kv::Adaptive::new()),
        };
        builder.build().with_context(|| {
            format!("--capacity-tokens {capacity_tokens} in blocks of {block_size}")
        })
    }
}

/// Tokens are counted once a request, at its first admission. Rejected requests add none.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub requests: usize,
    pub input_tokens: u64,
    pub hit_tokens: u64,
    pub hit_rate: f64,
    pub miss_tokens: Misses,
    pub preemptions: u64,
    pub rejected: u64,
    pub ns_per_block: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Misses {
    pub cold: u64,
    pub evicted: u64,
    pub unaligned: u64,
}

/// Replays `requests` in order on a new manager, with up to `options.concurrency` in flight.
pub fn replay(kv: &mut KvManager, requests: &[Request], options: &Options) -> Result<Report> {
    let mut engine = Engine {
        kv,
        requests,
        options,
        waiting: (0..requests.len()).map(|index| Job { index, num_decoded: None }).collect(),
        running: Vec::new(),
        tokens: Vec::new(),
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
        requests: requests.len(),
        input_tokens: stats.prompt_tokens,
        hit_tokens: stats.hit_tokens,
        hit_rate: stats.hit_rate(),
        miss_tokens: Misses {
            cold: stats.cold_tokens,
            evicted: stats.evicted_tokens,
            unaligned: stats.unaligned_tokens,
        },
        preemptions: engine.preemptions,
        rejected: engine.rejected,
        ns_per_block: engine.in_manager.as_nanos() as f64 / engine.prompt_blocks.max(1) as f64,
    })
}

#[derive(Clone, Copy)]
struct Job {
    index: usize,
    /// Tokens decoded before it was preempted, if it was.
    num_decoded: Option<usize>,
}

struct Running {
    sequence: Sequence,
    index: usize,
    steps_left: usize,
}

struct Engine<'a> {
    kv: &'a mut KvManager,
    requests: &'a [Request],
    options: &'a Options,
    waiting: VecDeque<Job>,
    running: Vec<Running>,
    tokens: Vec<u32>,
    preemptions: u64,
    rejected: u64,
    prompt_blocks: usize,
    in_manager: Duration,
}

impl Engine<'_> {
    /// The prefill yields the first token, and the last is never fed back.
    fn num_steps(&self, index: usize) -> usize {
        if self.options.prompts_only {
            0
        } else {
            self.requests[index].output_tokens.saturating_sub(1)
        }
    }

    /// Prefills waiting requests until one does not fit.
    fn admit(&mut self) -> Result<()> {
        while self.running.len() < self.options.concurrency
            && let Some(job) = self.waiting.pop_front()
        {
            let (request, num_steps) = (&self.requests[job.index], self.num_steps(job.index));
            if request.input_tokens + num_steps > self.kv.num_blocks() * self.kv.block_size() {
                self.rejected += 1;
                continue;
            }
            let num_decoded = job.num_decoded.unwrap_or(0);
            request.write_prompt(&mut self.tokens);
            self.tokens
                .resize(request.input_tokens + num_decoded, trace::generated_token(job.index));

            let start = Instant::now();
            self.kv.advance(request.arrival);
            let prefilled =
                prefill(self.kv, Prompt::new(&self.tokens).resumed(job.num_decoded.is_some()))?;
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

    /// Decodes until a request finishes. When the pool runs out, the newest request is preempted.
    fn decode(&mut self) -> Result<()> {
        while self.running.iter().all(|running| running.steps_left > 0) && !self.running.is_empty()
        {
            let mut row = 0;
            while let Some(running) = self.running.get_mut(row) {
                match self.kv.reserve(&running.sequence, 1) {
                    Err(error) if error.is_retryable() => self.preempt()?,
                    reserved => {
                        reserved?;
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
            self.waiting
                .push_front(Job { index, num_decoded: Some(self.num_steps(index) - steps_left) });
            self.preemptions += 1;
        }
        Ok(())
    }
}

/// Runs a whole prompt, or gives `None` if there is no room for it now.
fn prefill(kv: &mut KvManager, prompt: Prompt<'_>) -> Result<Option<Sequence>, KvError> {
    let sequence = kv.admit(prompt)?;
    let new = &prompt.tokens()[kv.num_committed(&sequence)?..];
    match kv.reserve(&sequence, new.len()) {
        Err(error) if error.is_retryable() => Ok(kv.release(sequence).map(|()| None)?),
        reserved => reserved.and_then(|()| kv.commit(&sequence, new)).map(|()| Some(sequence)),
    }
}

impl std::fmt::Display for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        writeln!(f, "requests        {:>12}", self.requests)?;
        writeln!(f, "  rejected      {:>12}  (larger than the pool)", self.rejected)?;
        writeln!(f, "preemptions     {:>12}", self.preemptions)?;
        writeln!(f, "input tokens    {:>12}", self.input_tokens)?;
        let Misses { cold, evicted, unaligned } = self.miss_tokens;
        let rows = [
            ("hit", self.hit_tokens),
            ("cold", cold),
            ("evicted", evicted),
            ("unaligned", unaligned),
        ];
        for (name, tokens) in rows {
            let percent = 100.0 * tokens as f64 / self.input_tokens.max(1) as f64;
            writeln!(f, "  {name:<14}{tokens:>12}  {percent:6.2}%")?;
        }
        write!(f, "manager time    {:>12.1}  ns a prompt block", self.ns_per_block)
    }
}

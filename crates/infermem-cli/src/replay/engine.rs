//! A scheduler that makes an engine's calls on the manager, and runs no model.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use infermem::kv::{KvError, KvManager, Metadata, Prompt, Sequence, Slots};

use super::{Misses, Outcome, groups, host::HostMemory};
use crate::request_trace::{self, Request};

#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub concurrency: usize,
    pub prompts_only: bool,
    /// The most tokens of a prompt that run at once. They are whole blocks, or `usize::MAX`.
    pub step_tokens: usize,
    /// How many steps a copy to host memory takes. A step is one prompt's prefill, or a token for
    /// each running request.
    pub copy_steps: usize,
}

/// Runs `requests` in order on a new manager. With room for `metadata`, prompts are prepared too.
pub(super) fn run(
    kv: &mut KvManager,
    requests: &[Request],
    schedule: Schedule,
    metadata: Option<(Vec<i32>, Vec<i64>)>,
) -> Result<Outcome> {
    let mut engine = Engine {
        is_recurrent: groups::is_any_recurrent(kv.groups()),
        metadata,
        host: HostMemory::new(kv, schedule.copy_steps),
        kv,
        requests,
        schedule,
        waiting: (0..requests.len()).map(|index| Job::new(index, None)).collect(),
        running: Vec::new(),
        tokens: Vec::new(),
        outcome: Outcome::default(),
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
    Ok(Outcome {
        requests: requests.len(),
        input_tokens: stats.prompt_tokens,
        hit_tokens: stats.hit_tokens,
        device_hit_tokens: stats.hit_tokens - engine.outcome.host_hit_tokens,
        hit_rate: stats.hit_rate(),
        miss_tokens: Misses {
            cold: stats.cold_tokens,
            evicted: stats.evicted_tokens,
            unaligned: stats.unaligned_tokens,
            outside_window: stats.outside_window_tokens,
        },
        ns_per_block: engine.in_manager.as_nanos() as f64 / engine.prompt_blocks.max(1) as f64,
        ..engine.outcome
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
    has_waited: bool,
}

impl Job {
    fn new(index: usize, num_decoded: Option<usize>) -> Self {
        Self { index, num_decoded, first_loaded: None, has_waited: false }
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
    schedule: Schedule,
    waiting: VecDeque<Job>,
    running: Vec<Running>,
    tokens: Vec<u32>,
    /// The counts that the manager does not keep.
    outcome: Outcome,
    prompt_blocks: usize,
    in_manager: Duration,
}

impl Engine<'_> {
    fn num_steps(&self, index: usize) -> usize {
        self.requests[index].num_steps(self.schedule.prompts_only)
    }

    /// Whether a sequence or a copy holds any block, and so will give it back in time.
    fn is_busy(&self) -> bool {
        !self.running.is_empty() || self.kv.num_transfers() > 0
    }

    /// Prefills waiting requests until one does not fit.
    fn admit(&mut self) -> Result<()> {
        while self.running.len() < self.schedule.concurrency
            && let Some(mut job) = self.waiting.pop_front()
        {
            let (request, num_steps) = (&self.requests[job.index], self.num_steps(job.index));
            let (block_size, step_tokens) = (self.kv.block_size(), self.schedule.step_tokens);
            let num_tokens = request.input_tokens + num_steps;
            if groups::most_blocks(self.kv.groups(), block_size, step_tokens, num_tokens)
                > self.kv.num_blocks()
            {
                tracing::debug!(num_tokens, "rejected a request that can never fit");
                self.outcome.rejected += 1;
                continue;
            }
            let num_decoded = job.num_decoded.unwrap_or(0);
            request.write_prompt(&mut self.tokens);
            self.tokens.resize(
                request.input_tokens + num_decoded,
                request_trace::generated_token(job.index),
            );

            let start = Instant::now();
            self.kv.advance(request.arrival);
            self.step()?;
            let prefilled = self.prefill(&mut job)?;
            self.in_manager += start.elapsed();

            let Some(sequence) = prefilled else {
                ensure!(self.is_busy(), "request {} cannot start in an idle pool", job.index + 1);
                self.outcome.waits += u64::from(!job.has_waited && job.num_decoded.is_none());
                self.waiting.push_front(Job { has_waited: true, ..job });
                break;
            };
            self.running.push(Running {
                sequence,
                index: job.index,
                steps_left: num_steps - num_decoded,
            });
            if job.num_decoded.is_none() {
                self.prompt_blocks += request.input_tokens.div_ceil(block_size);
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
        let needed_blocks = match loaded {
            Err(error) if error.is_retryable() => usize::MAX,
            loaded => loaded.and_then(|()| self.needed_blocks(&sequence, cached))?,
        };
        if needed_blocks > self.kv.num_available_blocks() {
            return Ok(self.kv.release(sequence).map(|()| None)?);
        }
        self.note_peak(needed_blocks);

        let (kv, mut start) = (&mut *self.kv, cached);
        while start < self.tokens.len() {
            let checkpoint = if self.is_recurrent { kv.next_checkpoint(&sequence)? } else { None };
            let end = start.saturating_add(self.schedule.step_tokens).min(self.tokens.len());
            let end = end.min(checkpoint.unwrap_or(usize::MAX));
            kv.reserve_with(&sequence, Slots::new(end - start))?;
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
            self.outcome.host_hit_tokens += cached.saturating_sub(first) as u64;
        }
        Ok(Some(sequence))
    }

    /// The available blocks with which every step of the prompt after `cached` tokens will fit.
    fn needed_blocks(&self, sequence: &Sequence, cached: usize) -> Result<usize, KvError> {
        let rest = self.tokens.len() - cached;
        let later = rest.saturating_sub(self.schedule.step_tokens);
        let needed =
            self.kv.num_needed_blocks(sequence, Slots::new(rest - later).lookahead(later))?;
        // The manager counts on a window's blocks coming back as it moves on, but those of the hit
        // stay if another sequence holds them too.
        let shared_tokens = if self.is_busy() { cached.min(later) } else { 0 };
        let windows = self.kv.groups().iter().filter_map(|&group| groups::window_tokens(group));
        let shared = windows.map(|tokens| tokens.min(shared_tokens).div_ceil(self.kv.block_size()));
        Ok(needed + shared.sum::<usize>())
    }

    /// Notes that `more_blocks` are needed besides those that are held.
    fn note_peak(&mut self, more_blocks: usize) {
        let held_blocks = self.kv.num_blocks() - self.kv.num_available_blocks();
        self.outcome.peak_blocks = self.outcome.peak_blocks.max(held_blocks + more_blocks);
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
                        self.kv.commit(
                            &running.sequence,
                            &[request_trace::generated_token(running.index)],
                        )?;
                        running.steps_left -= 1;
                        row += 1;
                    }
                }
            }
        }
        self.note_peak(0);
        for finished in self.running.extract_if(.., |running| running.steps_left == 0) {
            self.kv.release(finished.sequence)?;
        }
        Ok(())
    }

    fn preempt(&mut self) -> Result<()> {
        if let Some(Running { sequence, index, steps_left }) = self.running.pop() {
            self.kv.release(sequence)?;
            self.waiting.push_front(Job::new(index, Some(self.num_steps(index) - steps_left)));
            self.outcome.preemptions += 1;
        }
        Ok(())
    }
}

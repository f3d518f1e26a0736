//! Chooses each step's tokens: continuous batching, chunked prefill, forks and preemption.
//!
//! Requests are served oldest first, and only ever lose their blocks to an older one. The oldest
//! can take the whole cache, which is known to be enough, so every step makes progress.
//!
//! A request forks when its prompt is done. From then on each sample is a request of its own.

use std::collections::VecDeque;
use std::ops::Range;
use std::{iter, mem};

use anyhow::Result;
use infermem::KvCache;
use infermem::kv::{Prompt, Sequence, Slots};

use crate::args::Limits;
use crate::protocol::{FinishReason, Progress};
use crate::sampler::Outcome;

#[derive(Clone, Debug)]
pub struct Request {
    pub id: usize,
    /// Which of its prompt's samples this is.
    pub sample: usize,
    /// The other samples, until they have been forked from it.
    pub num_forks: usize,
    /// The prompt, then what has been generated.
    pub tokens: Vec<u32>,
    /// The length at which it stops.
    pub max_len: usize,
    /// The prefix that was cached when it first ran.
    pub cached_tokens: Option<usize>,
}

impl Request {
    fn prompt(&self) -> Prompt<'_> {
        // Having run before, it was preempted: finding its own blocks again is no sign of reuse.
        Prompt::new(&self.tokens).resumed(self.cached_tokens.is_some())
    }
}

/// A request that has a sequence in the cache.
#[derive(Debug)]
pub struct Running {
    pub request: Request,
    pub sequence: Sequence,
    /// The tokens to compute in this step. All before them are committed.
    scheduled: Range<usize>,
    phase: Phase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// It holds only its cached prefix, which may yet grow.
    Admitted,
    Started,
    Finished,
}

impl Running {
    pub fn chunk(&self) -> &[u32] {
        &self.request.tokens[self.scheduled.clone()]
    }

    fn fork(&self, sample: usize, cache: &mut KvCache) -> Result<Self> {
        let request = Request { sample, ..self.request.clone() };
        let sequence = cache.fork(&self.sequence)?;
        Ok(Self { request, sequence, scheduled: self.scheduled.clone(), phase: self.phase })
    }

    /// Appends a generated token, which may be the last.
    fn push(&mut self, token: u32, eos_ids: &[u32]) -> Progress {
        let Request { id, sample, ref mut tokens, max_len, cached_tokens, .. } = self.request;
        tokens.push(token);
        let finish_reason = if eos_ids.contains(&token) {
            Some(FinishReason::Stop)
        } else {
            (tokens.len() == max_len).then_some(FinishReason::Length)
        };
        if finish_reason.is_some() {
            self.phase = Phase::Finished;
        }
        Progress { id, sample, cached_tokens: cached_tokens.unwrap_or(0), finish_reason }
    }
}

#[derive(Debug)]
pub struct Scheduler {
    limits: Limits,
    eos_ids: Vec<u32>,
    /// Oldest first, as is `waiting`, whose requests are all younger. Only the first `max_batch`
    /// run. Any beyond are forks, which hold on to their prompt until their turn.
    running: Vec<Running>,
    waiting: VecDeque<Request>,
}

impl Scheduler {
    pub fn new(limits: Limits, eos_ids: Vec<u32>) -> Self {
        Self { limits, eos_ids, running: Vec::new(), waiting: VecDeque::new() }
    }

    /// Queues a request, which must fit in the cache by itself at its full length.
    pub fn push(&mut self, request: Request) {
        self.waiting.push_back(request);
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// The requests that have tokens in this step.
    pub fn rows(&self) -> impl Iterator<Item = &Running> + Clone {
        self.running.iter().filter(|running| !running.scheduled.is_empty())
    }

    /// Reserves the slots of the next step, and returns how many requests that preempted.
    pub fn schedule(&mut self, cache: &mut KvCache) -> Result<usize> {
        let (mut budget, mut preemptions, mut is_full) = (self.limits.max_step_tokens, 0, false);
        let mut index = 0;
        while budget > 0
            && index < self.limits.max_batch
            && (index < self.running.len() || !is_full && self.admit(cache)?)
        {
            if self.running[index].phase == Phase::Admitted
                && self.should_hold_back(index, cache)?
            {
                index += 1;
                continue;
            }
            let running = &mut self.running[index];
            let start = running.scheduled.start;
            let remaining = running.request.tokens.len() - start;
            let len = remaining.min(budget);
            // Securing the rest of the prompt as well means that no prefill starts in vain.
            match cache.reserve_with(&running.sequence, Slots::new(len).lookahead(remaining - len))
            {
                Ok(()) => {
                    running.request.cached_tokens.get_or_insert(start);
                    (running.scheduled, running.phase) = (start..start + len, Phase::Started);
                    budget -= len;
                    index += 1;
                }
                Err(error) if error.is_retryable() => {
                    // The youngest makes way, even if it is this one. It keeps its tokens, and
                    // later computes again whichever of them the cache has lost.
                    let youngest = self.running.remove(self.running.len() - 1);
                    cache.release(youngest.sequence)?;
                    self.waiting.push_front(youngest.request);
                    preemptions += usize::from(youngest.phase == Phase::Started);
                    is_full = true;
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(preemptions)
    }

    /// Gives the next waiting request a sequence, if there is one.
    fn admit(&mut self, cache: &mut KvCache) -> Result<bool> {
        let Some(request) = self.waiting.pop_front() else { return Ok(false) };
        let sequence = cache.admit(request.prompt())?;
        self.running.push(Running { request, sequence, scheduled: 0..0, phase: Phase::Admitted });
        Ok(true)
    }

    /// Looks again for the cached prefix of a request that has not started, and tells whether an
    /// older request is about to compute its next block.
    fn should_hold_back(&mut self, index: usize, cache: &mut KvCache) -> Result<bool> {
        let (older, younger) = self.running.split_at_mut(index);
        let Running { request, sequence, scheduled, .. } = &mut younger[0];
        let cached = cache.refresh(sequence, request.prompt())?;
        *scheduled = cached..cached;
        let (tokens, end) = (&request.tokens, cached + self.limits.block_size);
        let will_compute = |other: &Running| {
            other.scheduled.start < end && other.request.tokens.starts_with(&tokens[..end])
        };
        // A prompt's last token is never served from the cache, since its logits are needed.
        Ok(!self.limits.no_prefix_cache && end < tokens.len() && older.iter().any(will_compute))
    }

    /// Commits the step, draws the tokens that follow it, and releases what has finished.
    pub fn complete(
        &mut self,
        cache: &mut KvCache,
        outcome: Outcome<'_>,
    ) -> Result<(Vec<Progress>, Vec<u32>)> {
        let (mut progress, mut token_ids, mut forks) = (Vec::new(), Vec::new(), Vec::new());
        let rows = self.running.iter_mut().filter(|running| !running.scheduled.is_empty());
        for (row, running) in rows.enumerate() {
            cache.commit(&running.sequence, running.chunk())?;
            running.scheduled.start = running.scheduled.end;
            if running.scheduled.end < running.request.tokens.len() {
                continue;
            }
            let first_fork = forks.len();
            for sample in 1..=mem::take(&mut running.request.num_forks) {
                forks.push(running.fork(sample, cache)?);
            }
            for sample in iter::once(running).chain(&mut forks[first_fork..]) {
                let token = outcome.token(row, &sample.request);
                progress.push(sample.push(token, &self.eos_ids));
                token_ids.push(token);
            }
        }
        self.running.append(&mut forks);
        for finished in self.running.extract_if(.., |running| running.phase == Phase::Finished) {
            cache.release(finished.sequence)?;
        }
        Ok((progress, token_ids))
    }
}

//! Chooses each step's tokens: continuous batching, chunked prefill, forks and preemption.
//!
//! Requests are served oldest first, and only ever lose their blocks to an older one. The oldest
//! can take the whole cache, which is known to be enough, so every step makes progress, unless
//! it waits for a transfer.
//!
//! A request forks when its prompt is done. From then on each sample is a request of its own.

use std::collections::VecDeque;
use std::ops::Range;
use std::task::Poll;
use std::{iter, mem};

use anyhow::{Context, Result, ensure};
use infermem::KvCache;
use infermem::kv::{KvError, Prompt, Sequence, Slots};
use infermem::wire::Message;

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
    /// Its prompt's K and V from another engine, until they are on the device.
    pub import: Option<Message>,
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
    /// More of its prefix may be on the way, from a tier or an import.
    Loading,
    /// It holds only its cached prefix, which may yet grow.
    Admitted,
    Started,
    Finished,
}

impl Running {
    pub fn chunk(&self) -> &[u32] {
        &self.request.tokens[self.scheduled.clone()]
    }

    /// Tells whether all that could be loaded is in place.
    fn poll_load(&mut self, cache: &mut KvCache) -> Result<bool, KvError> {
        let Poll::Ready(len) = cache.poll_load(&self.sequence)? else { return Ok(false) };
        self.phase = Phase::Admitted;
        if self.request.import.take().is_some() && len == self.request.tokens.len() {
            // Logits are not handed over, so the last token is computed again.
            cache.truncate(&self.sequence, len - 1)?;
            (self.scheduled, self.phase) = (len - 1..len - 1, Phase::Started);
        }
        Ok(true)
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
    /// Times that a started request has lost its blocks, since the engine last took this.
    pub preemptions: usize,
}

impl Scheduler {
    pub fn new(limits: Limits, eos_ids: Vec<u32>) -> Self {
        Self { limits, eos_ids, running: Vec::new(), waiting: VecDeque::new(), preemptions: 0 }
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

    /// Reserves the slots of the next step. There may be none while transfers are under way.
    pub fn schedule(&mut self, cache: &mut KvCache) -> Result<()> {
        let (mut budget, mut index, mut is_full) = (self.limits.max_step_tokens, 0, false);
        while budget > 0
            && index < self.limits.max_batch
            && (index < self.running.len() || !is_full && self.admit(cache)?)
        {
            match self.reserve(index, budget, cache) {
                Ok(len) => (budget, index) = (budget - len, index + 1),
                Err(error) if error.is_retryable() => {
                    let last = self.running.len() - 1;
                    let has_started = self.running[last].phase == Phase::Started;
                    // A transfer's blocks are about to come back, which is cheaper than any work
                    // that would be lost. Only a younger request's load is not worth waiting for.
                    if cache.num_transfers() > 0 && (has_started || last == index) {
                        break;
                    }
                    // The youngest makes way, even if it is this one. It keeps its tokens, and
                    // later computes again whichever of them the cache has lost.
                    let youngest = self.running.remove(last);
                    cache.release(youngest.sequence)?;
                    self.waiting.push_front(youngest.request);
                    self.preemptions += usize::from(has_started);
                    is_full = true;
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// Gives the next waiting request a sequence, if there is one and an import has room.
    fn admit(&mut self, cache: &mut KvCache) -> Result<bool> {
        let Some(request) = self.waiting.front() else { return Ok(false) };
        let sequence = match request.import.as_ref().map(|message| cache.import(message)) {
            None => cache.admit(request.prompt())?,
            Some(Err(error)) if error.is_retryable() => return Ok(false),
            Some(imported) => {
                let (sequence, tokens) = imported.context("cannot use --import-kv")?;
                let number = request.id + 1;
                ensure!(
                    tokens == request.tokens,
                    "--import-kv has another prompt for request {number}"
                );
                sequence
            }
        };
        let running =
            |request| Running { request, sequence, scheduled: 0..0, phase: Phase::Loading };
        self.running.extend(self.waiting.pop_front().map(running));
        Ok(true)
    }

    /// Reserves up to `budget` tokens for one request, and tells how many: none if it must wait.
    fn reserve(
        &mut self,
        index: usize,
        budget: usize,
        cache: &mut KvCache,
    ) -> Result<usize, KvError> {
        if self.running[index].phase == Phase::Loading && !self.running[index].poll_load(cache)?
            || self.running[index].phase == Phase::Admitted
                && self.should_hold_back(index, cache)?
        {
            return Ok(0);
        }
        let running = &mut self.running[index];
        let start = running.scheduled.start;
        let remaining = running.request.tokens.len() - start;
        let len = remaining.min(budget);
        // Securing the rest of the prompt as well means that no prefill starts in vain.
        cache.reserve_with(&running.sequence, Slots::new(len).lookahead(remaining - len))?;
        running.request.cached_tokens.get_or_insert(start);
        (running.scheduled, running.phase) = (start..start + len, Phase::Started);
        Ok(len)
    }

    /// Looks again for the cached prefix of a request that has not started, and tells whether an
    /// older request is about to compute its next block.
    fn should_hold_back(&mut self, index: usize, cache: &mut KvCache) -> Result<bool, KvError> {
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

    /// Commits the step, and draws the tokens that follow it.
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
        Ok((progress, token_ids))
    }

    /// Removes the requests that have finished, whose sequences are then the caller's to release.
    pub fn take_finished(&mut self) -> impl Iterator<Item = Running> {
        self.running.extract_if(.., |running| running.phase == Phase::Finished)
    }
}

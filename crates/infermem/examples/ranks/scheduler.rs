//! The scheduler's process. Its [`TieredManager`] plans every transfer, for all the ranks.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::task::Poll;
use std::time::{Duration, Instant};
use std::{env, mem, thread};

use anyhow::{Context, Result, ensure};
use infermem::kv::Lru;
use infermem::tier::{Report, TieredManager};
use infermem::wire::{FrameReader, FrameWriter};
use infermem::{KvError, Prompt, Sequence};

use crate::protocol::{self, NUM_BLOCKS, NUM_RANKS, Prefill, Step};

const MAX_RUNNING: usize = 2;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Scheduler {
    pub kv: TieredManager,
    pub ranks: Vec<Rank>,
    pub waiting: VecDeque<Vec<u32>>,
    running: Vec<(Sequence, Vec<u32>)>,
    dir: PathBuf,
    epoch: Instant,
}

impl Scheduler {
    /// Starts the ranks, whose disk tiers are in `dir`.
    pub fn start(dir: &Path) -> Result<Self> {
        let config = protocol::config()?;
        // The default policy gets more hits, but with this one it is plain which tier has a prompt.
        let kv = config.manager(NUM_BLOCKS)?.policy(Lru).build()?;
        Ok(Self {
            kv: TieredManager::new(kv, &config)?,
            ranks: (0..NUM_RANKS).map(|rank| Rank::spawn(rank, dir)).collect::<Result<_>>()?,
            waiting: VecDeque::new(),
            running: Vec::new(),
            dir: dir.to_owned(),
            epoch: Instant::now(),
        })
    }

    pub fn is_busy(&self) -> bool {
        !self.waiting.is_empty() || !self.running.is_empty() || self.kv.is_transferring()
    }

    /// Computes the prompts whose cached blocks have arrived, and moves the transfers along.
    pub fn step(&mut self) -> Result<()> {
        self.kv.advance(self.epoch.elapsed());
        while self.running.len() < MAX_RUNNING
            && let Some(tokens) = self.waiting.pop_front()
        {
            self.running.push((self.kv.admit(Prompt::new(&tokens))?, tokens));
        }
        let (mut sequences, mut batch) = (Vec::new(), Vec::new());
        for (sequence, tokens) in mem::take(&mut self.running) {
            match self.schedule(&sequence, &tokens) {
                Ok(Some(prefill)) => {
                    sequences.push(sequence);
                    batch.push(prefill);
                }
                Err(error) if !error.is_retryable() => return Err(error.into()),
                // Its blocks are on their way, or transfers hold the blocks that it needs.
                _ => self.running.push((sequence, tokens)),
            }
        }
        if batch.is_empty() {
            thread::sleep(Duration::from_millis(1));
        }

        // Every rank gets every plan, even an empty one.
        let step = Step { plan: self.kv.take_transfers(), batch };
        ensure!(self.kv.take_copies().is_empty(), "only an engine that forks has blocks to copy");
        let dead_ranks = self.exchange(&step)?;
        for (sequence, Prefill { tokens, num_cached, .. }) in sequences.into_iter().zip(step.batch)
        {
            if dead_ranks.is_empty() {
                self.kv.commit(&sequence, &tokens[num_cached..])?;
                self.kv.release(sequence)?;
            } else {
                self.running.push((sequence, tokens));
            }
        }
        dead_ranks.into_iter().try_for_each(|rank| self.replace(rank))
    }

    fn schedule(
        &mut self,
        sequence: &Sequence,
        tokens: &[u32],
    ) -> Result<Option<Prefill>, KvError> {
        let Poll::Ready(num_cached) = self.kv.poll_load(sequence)? else { return Ok(None) };
        self.kv.reserve(sequence, tokens.len() - num_cached)?;
        let block_table = self.kv.block_table(sequence, 0)?.iter().map(|id| id.index()).collect();
        Ok(Some(Prefill { tokens: tokens.to_vec(), num_cached, block_table }))
    }

    /// Sends a step, takes in the reports, and gives the ranks whose pipes have broken.
    fn exchange(&mut self, step: &Step) -> Result<Vec<usize>> {
        let sent =
            Vec::from_iter(self.ranks.iter_mut().map(|it| protocol::send(&mut it.steps, step)));
        let mut dead_ranks = Vec::new();
        for (rank, sent) in sent.into_iter().enumerate() {
            match sent.and_then(|()| protocol::receive::<Report>(&mut self.ranks[rank].reports)) {
                Ok(Some(report)) => self.kv.finish_transfers([report])?,
                Ok(None) | Err(_) => dead_ranks.push(rank),
            }
        }
        Ok(dead_ranks)
    }

    /// Goes on with a new process. The device and host memory start empty, but the stores do not.
    fn replace(&mut self, rank: usize) -> Result<()> {
        let status = self.ranks.remove(rank).join()?;
        ensure!(status.code().is_none(), "rank {rank} was not killed, but ended with {status}");
        self.ranks.insert(rank, Rank::spawn(rank, &self.dir)?);
        self.kv.replace_worker(rank)?;
        for (sequence, tokens) in self.running.drain(..).rev() {
            self.kv.release(sequence)?;
            self.waiting.push_front(tokens);
        }
        Ok(())
    }

    /// Gives the stores all that is cached.
    fn flush(&mut self) -> Result<()> {
        let start = Instant::now();
        self.kv.start_flush();
        while self.kv.is_flushing() && start.elapsed() < FLUSH_TIMEOUT {
            self.step()?;
        }
        Ok(self.kv.finish_flush(start.elapsed())?)
    }

    pub fn stop(mut self) -> Result<()> {
        self.flush()?;
        for rank in self.ranks {
            let status = rank.join()?;
            ensure!(status.success(), "a rank ended with {status}");
        }
        Ok(())
    }
}

/// A rank's process, and the pipes to and from it. Sockets work the same.
pub struct Rank {
    pub process: Child,
    steps: FrameWriter<ChildStdin>,
    reports: FrameReader<ChildStdout>,
}

impl Rank {
    fn spawn(rank: usize, dir: &Path) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["--rank", &rank.to_string(), "--dir"]).arg(dir).args(env::args_os().skip(1));
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let steps = FrameWriter::new(process.stdin.take().context("no pipe")?);
        let reports = FrameReader::new(process.stdout.take().context("no pipe")?);
        Ok(Self { process, steps, reports })
    }

    /// Closes its pipe, which ends it, and waits for that.
    fn join(mut self) -> Result<ExitStatus> {
        drop(self.steps);
        Ok(self.process.wait()?)
    }
}

//! Moves chunks into public blocks, ahead of the steps that use them.

use std::collections::HashMap;

use infermem_device::{Buffer, Event, Stream};

use super::schedule::Schedule;
use super::{Error, FetcherBuilder, Result, TensorId};
use crate::{PrivateBlock, PublicBlock};

/// What a [`Fetcher`] holds and has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// What the device reserved for its blocks. That never changes, so it is also the peak.
    pub device_bytes: usize,
    /// The blocks that streamed chunks take turns in.
    pub num_public_blocks: usize,
    /// The copies to the device that it has queued, those of resident chunks included.
    pub num_loads: u64,
    /// Their bytes.
    pub loaded_bytes: u64,
}

/// A chunk's index among those of its kind.
#[derive(Clone, Copy, Debug)]
pub(super) enum Place {
    Resident(usize),
    Streamed(usize),
}

#[derive(Debug)]
pub(super) struct Streamed {
    pub home: Buffer,
    pub block: Option<usize>,
}

#[derive(Debug)]
pub(super) struct Block {
    pub memory: PublicBlock,
    pub chunk: Option<usize>,
}

impl Block {
    pub fn payload(&self) -> &Buffer {
        self.memory.payload()
    }
}

/// Runs a cycle of steps whose chunks do not all fit on the device. The [module page](super) has
/// an example.
///
/// It evicts the chunk that is needed furthest ahead, and writes nothing back. Events order the
/// reuse of a block, so a recorded graph may keep a tensor's buffer from one pass to the next, as
/// long as it is rebound before it runs again.
#[derive(Debug)]
pub struct Fetcher {
    pub(super) stream: Stream,
    pub(super) side: Stream,
    pub(super) schedule: Schedule,
    pub(super) prefetch_steps: usize,
    pub(super) places: HashMap<u64, Place>,
    pub(super) resident: Vec<PrivateBlock>,
    pub(super) streamed: Vec<Streamed>,
    pub(super) blocks: Vec<Block>,
    /// The blocks whose load has not yet been seen to succeed, oldest first.
    pub(super) pending_loads: Vec<(usize, Event)>,
    pub(super) pinned_step: Option<usize>,
    pub(super) stats: Stats,
}

impl Fetcher {
    /// Plans a fetcher for work on `stream`, with at most `budget_bytes` of its device's memory.
    pub fn builder<'a>(stream: &Stream, budget_bytes: usize) -> FetcherBuilder<'a> {
        FetcherBuilder::new(stream, budget_bytes)
    }

    /// Pins the chunks of `step` until the next call, and starts to load those of the next steps.
    ///
    /// Work queued on the stream before this call still finds the chunks that were pinned then,
    /// and work queued after it waits for the new ones. Steps may come in any order, though the
    /// order of the cycle loads least.
    ///
    /// After a failure of the device no step is pinned, and the call can be repeated. If queued
    /// work failed, synchronize the stream first, or its failure comes back.
    pub fn fetch(&mut self, step: usize) -> Result<()> {
        let num_steps = self.schedule.num_steps();
        if step >= num_steps {
            return Err(Error::NoSuchStep { step, num_steps });
        }
        self.pinned_step = None;
        self.poll_loads()?;
        self.load_from(step)?;
        // Loads end in order, so the step's last stands for them all.
        let mut pending_loads = self.pending_loads.iter().rev();
        if let Some((_, loaded)) = pending_loads.find(|(block, _)| self.distance(step, *block) == 0)
        {
            self.stream.wait(loaded)?;
        }
        self.pinned_step = Some(step);
        Ok(())
    }

    /// A tensor on the device, to be read by work on the stream.
    ///
    /// Unless its chunk is resident, queue that work before the next [`fetch`](Self::fetch):
    /// afterwards the buffer may hold another chunk's bytes.
    pub fn tensor(&self, tensor: TensorId) -> Result<Buffer> {
        let is_in = |contents: &Buffer| tensor.end_bytes <= contents.len_bytes();
        match self.places.get(&tensor.chunk) {
            Some(&Place::Resident(index)) if is_in(self.resident[index].payload()) => {
                tensor.within(self.resident[index].payload())
            }
            Some(&Place::Streamed(chunk)) if is_in(&self.streamed[chunk].home) => {
                match (self.pinned_step, self.streamed[chunk].block) {
                    (Some(step), Some(block)) if self.distance(step, block) == 0 => {
                        tensor.within(self.blocks[block].payload())
                    }
                    _ => Err(Error::NotPinned { step: self.schedule.distance(0, chunk) }),
                }
            }
            _ => Err(Error::UnknownTensor),
        }
    }

    /// What it holds and has done.
    pub fn stats(&self) -> Stats {
        self.stats
    }

    /// Loads what is missing for `step` and the steps after it, nearest first.
    fn load_from(&mut self, step: usize) -> Result<()> {
        let mut is_ordered = false;
        for ahead in 0..=self.prefetch_steps {
            for position in 0..self.schedule.chunks(step + ahead).len() {
                let chunk = self.schedule.chunks(step + ahead)[position];
                if self.streamed[chunk].block.is_some() {
                    continue;
                }
                // A load never displaces what is needed as soon, and that is also what pins. The
                // budget has room for any one step, so only a prefetch can find no block.
                let furthest = (0..self.blocks.len()).max_by_key(|&b| self.distance(step, b));
                let Some(block) = furthest.filter(|&b| self.distance(step, b) > ahead) else {
                    return Ok(());
                };
                if !is_ordered {
                    // Earlier steps may still be reading the block.
                    self.side.wait(&self.stream.record()?)?;
                    is_ordered = true;
                }
                self.load(chunk, block)?;
            }
        }
        Ok(())
    }

    fn load(&mut self, chunk: usize, block: usize) -> Result<()> {
        // The block counts as empty until all has gone well.
        self.evict(block);
        let home = &self.streamed[chunk].home;
        self.side.copy(home, self.blocks[block].payload())?;
        self.stats.num_loads += 1;
        self.stats.loaded_bytes += home.len_bytes() as u64;
        self.pending_loads.push((block, self.side.record()?));
        (self.streamed[chunk].block, self.blocks[block].chunk) = (Some(block), Some(chunk));
        Ok(())
    }

    fn evict(&mut self, block: usize) {
        self.pending_loads.retain(|&(loading, _)| loading != block);
        if let Some(chunk) = self.blocks[block].chunk.take() {
            self.streamed[chunk].block = None;
        }
    }

    /// Forgets the loads that have ended. If one failed, it empties every block that is in doubt.
    fn poll_loads(&mut self) -> Result<()> {
        while let Some((_, loaded)) = self.pending_loads.first() {
            match loaded.is_complete() {
                Ok(true) => drop(self.pending_loads.remove(0)),
                Ok(false) => break,
                Err(cause) => {
                    while let Some((block, _)) = self.pending_loads.pop() {
                        self.evict(block);
                    }
                    // Until a stream has returned its failure, all its events repeat it.
                    return Err(self.side.synchronize().err().unwrap_or(cause).into());
                }
            }
        }
        Ok(())
    }

    /// How many steps after `step` the block's chunk is needed. An empty block's never is.
    fn distance(&self, step: usize, block: usize) -> usize {
        self.blocks[block].chunk.map_or(usize::MAX, |chunk| self.schedule.distance(step, chunk))
    }
}

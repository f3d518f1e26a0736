//! Divides a budget between resident chunks and public blocks.

use std::collections::HashMap;

use infermem_device::{ALIGNMENT_BYTES, DType, Stream, StreamMode};

use super::fetcher::{Block, Place, Streamed};
use super::schedule::Schedule;
use super::{Chunk, Error, Fetcher, Result, Stats};
use crate::{BlockSpec, MemoryPool, PrivateBlock};

/// The plan of a [`Fetcher`], from [`Fetcher::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct FetcherBuilder<'a> {
    stream: Stream,
    budget_bytes: usize,
    resident: Vec<&'a Chunk>,
    steps: Vec<Vec<&'a Chunk>>,
    prefetch_steps: usize,
    side_stream: Option<Stream>,
}

impl<'a> FetcherBuilder<'a> {
    pub(super) fn new(stream: &Stream, budget_bytes: usize) -> Self {
        let (stream, resident, steps) = (stream.clone(), Vec::new(), Vec::new());
        Self { stream, budget_bytes, resident, steps, prefetch_steps: 1, side_stream: None }
    }

    /// Adds chunks that stay on the device, each in a private block. Any step may use them.
    pub fn resident(mut self, chunks: impl IntoIterator<Item = &'a Chunk>) -> Self {
        self.resident.extend(chunks);
        self
    }

    /// Adds steps to the cycle, each given as the chunks that it uses at once.
    pub fn steps(
        mut self,
        steps: impl IntoIterator<Item = impl IntoIterator<Item = &'a Chunk>>,
    ) -> Self {
        self.steps.extend(steps.into_iter().map(Vec::from_iter));
        self
    }

    /// How many steps ahead to load, as far as the budget allows. The default is 1.
    pub fn prefetch_steps(mut self, num_steps: usize) -> Self {
        self.prefetch_steps = num_steps;
        self
    }

    /// The stream for loads. The default is a new queued one.
    pub fn side_stream(mut self, stream: &Stream) -> Self {
        self.side_stream = Some(stream.clone());
        self
    }

    /// Allocates every block, and loads the resident chunks and waits for them.
    ///
    /// The fetcher shares the home copies that it needs, so the chunks can be dropped afterwards.
    pub fn build(self) -> Result<Fetcher> {
        let (mut places, mut resident, mut streamed) = (HashMap::new(), Vec::new(), Vec::new());
        for chunk in &self.resident {
            places.entry(chunk.number).or_insert_with(|| {
                resident.push(*chunk);
                Place::Resident(resident.len() - 1)
            });
        }
        let mut index_of = |chunk: &&'a Chunk| {
            let place = places.entry(chunk.number).or_insert_with(|| {
                streamed.push(*chunk);
                Place::Streamed(streamed.len() - 1)
            });
            match *place {
                Place::Streamed(index) => Some(index),
                Place::Resident(_) => None,
            }
        };
        let steps = self.steps.iter().map(|step| step.iter().filter_map(&mut index_of).collect());
        let steps = steps.collect();
        let schedule = Schedule::new(steps, streamed.len());
        let (block_bytes, num_blocks) = self.divide(&resident, &streamed, schedule.max_width())?;

        let device = self.stream.device();
        let side = self.side_stream.map_or_else(|| device.stream(StreamMode::Queued), Ok)?;
        for chunk in resident.iter().chain(&streamed) {
            let home = chunk.contents()?;
            self.stream.check_buffer(&home)?;
            side.check_buffer(&home)?;
        }
        let mut pool = MemoryPool::with_public_spec(device, BlockSpec::new(block_bytes, DType::U8));
        pool.allocate_public_blocks(num_blocks)?;
        let pop = |_| Ok(Block { memory: pool.pop_public_block()?, chunk: None });
        let blocks: Vec<_> = (0..num_blocks).map(pop).collect::<Result<_>>()?;

        let load = |chunk: &&Chunk| {
            let block = PrivateBlock::new(device, BlockSpec::new(chunk.len_bytes(), DType::U8))?;
            side.copy(&chunk.contents()?, block.payload())?;
            Ok(block)
        };
        let resident: Vec<_> = resident.iter().map(load).collect::<Result<_>>()?;
        side.synchronize()?;

        let all = resident.iter().map(|b| b.payload()).chain(blocks.iter().map(Block::payload));
        let stats = Stats {
            device_bytes: all.map(|buffer| buffer.allocation().reserved_bytes).sum(),
            num_public_blocks: num_blocks,
            num_loads: resident.len() as u64,
            loaded_bytes: resident.iter().map(|block| block.size_in_bytes() as u64).sum(),
        };
        let share = |chunk: &&Chunk| Ok(Streamed { home: chunk.contents()?, block: None });
        Ok(Fetcher {
            stream: self.stream,
            side,
            prefetch_steps: self.prefetch_steps.min(schedule.num_steps().saturating_sub(1)),
            schedule,
            places,
            resident,
            streamed: streamed.iter().map(share).collect::<Result<_>>()?,
            blocks,
            pending_loads: Vec::with_capacity(num_blocks),
            pinned_step: None,
            stats,
        })
    }

    /// The size and number of the public blocks.
    fn divide(
        &self,
        resident: &[&Chunk],
        streamed: &[&Chunk],
        max_width: usize,
    ) -> Result<(usize, usize)> {
        let resident_bytes: usize = resident.iter().map(|chunk| cost(chunk.len_bytes())).sum();
        let block_bytes = streamed.iter().map(|chunk| chunk.len_bytes()).max().unwrap_or(0);
        let needed_bytes =
            cost(block_bytes).saturating_mul(max_width).saturating_add(resident_bytes);
        let budget_bytes = self.budget_bytes;
        if needed_bytes > budget_bytes {
            return Err(Error::BudgetTooSmall { needed_bytes, budget_bytes });
        }
        let num_fitting = (budget_bytes - resident_bytes) / cost(block_bytes);
        Ok((block_bytes, num_fitting.min(streamed.len())))
    }
}

/// What a block counts for in the budget. The host maps large ones in pages of up to 64 KiB.
fn cost(len_bytes: usize) -> usize {
    let unit_bytes = if len_bytes >= 256 << 10 { 64 << 10 } else { ALIGNMENT_BYTES };
    len_bytes.max(1).next_multiple_of(unit_bytes)
}

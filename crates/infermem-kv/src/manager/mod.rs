//! The manager. Each of its verbs has a file, and a sequence meets them in this order:
//!
//! ```text
//!   admit ──▶ reserve ──▶ prepare ──▶ (kernels run) ──▶ commit ──▶ release
//!                ▲                                        │
//!                └─────────────── next step ──────────────┘
//! ```

pub(crate) mod admit;
mod builder;
pub(crate) mod commit;
pub(crate) mod encoder;
mod fork;
mod invalidate;
mod prepare;
pub(crate) mod release;
mod reserve;
mod truncate;

use std::{fmt, mem, time::Duration};

pub use self::{builder::KvManagerBuilder, prepare::Step, reserve::Slots};
use crate::{
    BlockCopy, BlockCounts, BlockId, ConfigError, Event, Group, HostStats, KvError, Sequence,
    SequenceId, Stats, index::Index, sequence::Sequences, transfer::Transfers,
};

/// Decides which block holds which tokens, and reuses the blocks of any prefix seen before.
///
/// It touches no memory: the engine applies what [`prepare`](Self::prepare) writes. It reads no
/// clock, and the same calls give the same results. The [crate page](crate) shows an engine's loop.
pub struct KvManager {
    pub(crate) index: Index,
    pub(crate) sequences: Sequences,
    pub(crate) transfers: Transfers,
    stats: Stats,
    /// How many of the blocks evicted from the device, and from host memory, the log has reported.
    logged_evictions: [u64; 2],
    num_tiers: usize,
    append_only: bool,
    clear_blocks: bool,
    /// Each pin is made of two sequences.
    num_pin_sequences: usize,
    /// The blocks that the last step was to clear.
    clears: Vec<BlockId>,
    /// The copies that were last taken, and how many times that has happened.
    copies: Vec<BlockCopy>,
    copy_round: u64,
    /// The slots of the last batch, and how many batches there have been.
    batch: Vec<u32>,
    num_batches: u64,
}

impl KvManager {
    /// A manager for `num_blocks` blocks of `block_size` tokens, for a model with full attention.
    ///
    /// Its storage needs room for `num_blocks + 1`: see [`BlockId`].
    pub fn new(num_blocks: usize, block_size: usize) -> Result<Self, ConfigError> {
        Self::builder(num_blocks, block_size).build()
    }

    /// As [`new`](Self::new), with options.
    pub fn builder(num_blocks: usize, block_size: usize) -> KvManagerBuilder {
        KvManagerBuilder::new(num_blocks, block_size)
    }

    /// Blocks in the pool, not counting the null block.
    pub fn num_blocks(&self) -> usize {
        self.index.shape.num_blocks as usize
    }

    /// The blocks that storage must have room for: one more than the highest id.
    pub fn num_storage_blocks(&self) -> usize {
        self.index.blocks.num_ids()
    }

    /// Grows or shrinks the pool to the ids `1..=num_blocks`. No block moves.
    ///
    /// Shrinking evicts what is cached above that. Higher blocks that are held stay in the pool,
    /// and in [`num_storage_blocks`](Self::num_storage_blocks), until a later call finds them
    /// released. A call takes time in proportion to the pool.
    pub fn resize(&mut self, num_blocks: usize) -> Result<(), ConfigError> {
        self.index.resize(ConfigError::check(
            "num_blocks",
            num_blocks,
            1,
            crate::MAX_BLOCKS as u32,
        )?);
        Ok(())
    }

    /// Tokens in a block.
    pub fn block_size(&self) -> usize {
        self.index.shape.block_size as usize
    }

    /// How many [stores](KvManagerBuilder::num_tiers) it was built for.
    pub fn num_tiers(&self) -> usize {
        self.num_tiers
    }

    /// The layer groups.
    pub fn groups(&self) -> &[Group] {
        &self.index.shape.groups
    }

    /// Blocks that a reservation could take: the free and the idle.
    pub fn num_available_blocks(&self) -> usize {
        self.index.num_available()
    }

    /// How many blocks are free, idle and held.
    pub fn block_counts(&self) -> BlockCounts {
        let (free, idle) = (self.index.blocks.free.len(), self.index.num_idle());
        BlockCounts { free, idle, held: self.num_blocks() - free - idle }
    }

    /// Evicts idle blocks, in the usual order, until `max_blocks` more are free or none is idle. It
    /// tells how many it freed, which may be a few more. Sequences, pins and transfers keep theirs.
    pub fn evict_idle(&mut self, max_blocks: usize) -> usize {
        let _span = tracing::debug_span!("evict", max_blocks).entered();
        let before = self.index.blocks.free.len();
        self.index.make_free(before + max_blocks.min(self.index.num_idle()));
        self.log_evictions();
        self.index.blocks.free.len() - before
    }

    /// Logs the evictions since the last call as one line, so that evicting a block costs no more.
    fn log_evictions(&mut self) {
        let totals = [self.index.evicted_blocks, self.index.host.evicted_blocks];
        let before = mem::replace(&mut self.logged_evictions, totals);
        if totals != before {
            let [device, host] = [0, 1].map(|place| totals[place] - before[place]);
            tracing::debug!(device, host, pool = ?self.block_counts(), "evicted blocks");
        }
    }

    /// Whether the sequence with this id is this manager's, and has not been released.
    pub fn contains(&self, sequence: SequenceId) -> bool {
        self.sequences.get(&sequence.handle()).is_ok()
    }

    /// Hits, and the reasons for misses.
    pub fn stats(&self) -> Stats {
        Stats { evicted_blocks: self.index.evicted_blocks, ..self.stats }
    }

    /// What host memory holds, and what it has lost.
    pub fn host_stats(&self) -> HostStats {
        self.index.host.stats()
    }

    /// How many of the sequence's tokens have their K and V in place. Right after admission, that
    /// is its cached prefix.
    #[inline]
    pub fn num_committed(&self, sequence: &Sequence) -> Result<usize, KvError> {
        Ok(self.sequences.get(sequence)?.committed as usize)
    }

    /// The sequence's committed tokens plus the slots reserved after them.
    #[inline]
    pub fn num_reserved(&self, sequence: &Sequence) -> Result<usize, KvError> {
        Ok(self.sequences.get(sequence)?.reserved as usize)
    }

    /// A sequence's blocks in one layer group, for engines that build their own metadata.
    ///
    /// Read it anew for each step: blocks are replaced when they are copied on write, fall behind
    /// a window or turn out to be cached already. A recurrent group's table is its state, then one
    /// state for each [draft](Slots::drafts). An [append-only](KvManagerBuilder::append_only) table
    /// need only be read from its last length on.
    pub fn block_table(&self, sequence: &Sequence, group: usize) -> Result<&[BlockId], KvError> {
        let tables = &self.sequences.get(sequence)?.tables;
        let table =
            tables.get(group).ok_or(KvError::NoSuchGroup { group, num_groups: tables.len() })?;
        Ok(&table.blocks)
    }

    /// Sets the clock, which expiry and eviction go by, to the time since any fixed moment. Call
    /// it once a step. It never moves back.
    ///
    /// It also releases the sequences and pins whose handles were dropped.
    pub fn advance(&mut self, now: Duration) {
        self.release_dropped();
        self.index.advance(now);
        self.log_evictions();
    }

    /// Whether [`events`](KvManagerBuilder::events) are on.
    pub fn records_events(&self) -> bool {
        self.index.events.is_on()
    }

    /// The changes to the index since the last call. There are none unless
    /// [`events`](KvManagerBuilder::events) are on.
    pub fn drain_events(&mut self) -> impl ExactSizeIterator<Item = Event> {
        self.index.events.pending.drain(..)
    }

    /// Forgets everything cached, as is needed when the model's weights change. Every sequence
    /// must have been released, every prefix unpinned, and every [transfer](crate::transfer) ended.
    pub fn reset(&mut self) -> Result<(), KvError> {
        self.clear(false)
    }

    /// As [`reset`](Self::reset), but host memory keeps what it has. Give each set of weights a
    /// number, the first being 0: only what was computed under the present number is found. The
    /// names of stored blocks do not have the number, so keep the stores apart in some other way.
    pub fn switch_weights(&mut self, number: u32) -> Result<(), KvError> {
        self.clear(true)?;
        self.index.tree.weights = number;
        Ok(())
    }

    fn clear(&mut self, keeps_host: bool) -> Result<(), KvError> {
        self.release_dropped();
        let (num_pins, num_transfers) = (self.num_pins(), self.transfers.len());
        if self.sequences.len() + num_transfers > 0 {
            let num_sequences = self.num_sequences();
            return Err(KvError::InUse { num_sequences, num_pins, num_transfers });
        }
        self.index.clear(keeps_host);
        self.transfers.next_generation();
        Ok(())
    }

    /// The engine's sequences that have not been released.
    pub fn num_sequences(&self) -> usize {
        // Each pin is made of two, and some transfers have one.
        self.sequences.len() - self.num_pin_sequences - self.transfers.num_sequences()
    }

    fn num_pins(&self) -> usize {
        self.num_pin_sequences.div_ceil(2)
    }
}

impl fmt::Debug for KvManager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KvManager")
            .field("block_size", &self.block_size())
            .field("groups", &self.groups())
            .field("blocks", &self.block_counts())
            .field("num_sequences", &self.num_sequences())
            .field("num_pins", &self.num_pins())
            .finish_non_exhaustive()
    }
}

//! Sequences: the handle that the engine holds, and the state behind it.

use std::{
    fmt,
    hash::{Hash, Hasher},
    ops::Range,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
};

use smallvec::{SmallVec, smallvec};

use crate::{
    BlockId, KvError,
    index::{NodeId, SequenceUsage},
    prompt::Keys,
    shape::Shape,
};

/// A request's hold on its blocks, until [`release`](crate::KvManager::release) consumes it.
///
/// One that is dropped instead, on any thread, is released by the next
/// [`advance`](crate::KvManager::advance).
#[must_use = "a sequence holds its blocks until it is released"]
pub struct Sequence {
    pub(crate) slot: u32,
    /// The manager's number above the slot's generation.
    serial: u64,
    /// Absent from a second handle, and once the sequence has been released.
    dropped: Option<Arc<Dropped>>,
}

/// The sequences whose handles were dropped, and which the manager has yet to release.
#[derive(Debug, Default)]
struct Dropped {
    /// Lets `advance` skip the lock when `ids` is empty.
    has_any: AtomicBool,
    ids: Mutex<Vec<SequenceId>>,
}

impl Sequence {
    /// A value that no other live sequence of any manager has, to key a map with.
    pub fn id(&self) -> SequenceId {
        SequenceId { slot: self.slot, serial: self.serial }
    }
}

impl Drop for Sequence {
    #[inline]
    fn drop(&mut self) {
        if let Some(dropped) = &self.dropped {
            dropped.ids.lock().unwrap_or_else(PoisonError::into_inner).push(self.id());
            dropped.has_any.store(true, Ordering::Release);
        }
    }
}

impl PartialEq for Sequence {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Sequence {}

impl Hash for Sequence {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.id().hash(hasher);
    }
}

impl fmt::Debug for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sequence").field("slot", &self.slot).field("serial", &self.serial).finish()
    }
}

/// Tells sequences apart. Unlike a [`Sequence`], it can be copied, and holds nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SequenceId {
    slot: u32,
    serial: u64,
}

impl SequenceId {
    /// A second handle. Dropping it releases nothing.
    pub(crate) fn handle(self) -> Sequence {
        Sequence { slot: self.slot, serial: self.serial, dropped: None }
    }
}

/// A cached prefix that stays cached until [`unpin`](crate::KvManager::unpin) consumes this.
///
/// One that is dropped instead is unpinned by the next [`advance`](crate::KvManager::advance).
#[derive(Debug)]
#[must_use = "a prefix stays pinned until it is unpinned"]
pub struct PinnedPrefix {
    pub(crate) sequences: [Sequence; 2],
    pub(crate) num_tokens: usize,
}

impl PinnedPrefix {
    /// How many tokens were cached, and so are pinned.
    pub fn num_tokens(&self) -> usize {
        self.num_tokens
    }
}

/// Tells one manager's or allocator's handles from another's.
pub(crate) fn next_owner() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// One group's blocks for one sequence.
#[derive(Clone, Debug, Default)]
pub(crate) struct Table {
    /// By position. A recurrent group has its state and then one state a draft token, and cross
    /// attention has the encoder's blocks.
    pub(crate) blocks: Vec<BlockId>,
    /// The first position of a window. Those before it are null, sinks aside.
    pub(crate) first: u32,
    /// The entries before this have been cleared or filled by a prepared step.
    pub(crate) num_clean: u32,
}

/// How far a sequence has got with cross attention's K and V.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum EncoderStage {
    /// The next step writes them, if the sequence has any.
    #[default]
    Due,
    Prepared,
    Written,
}

/// A lookahead for which a window does not take all its blocks at once. As the window moves, it
/// reuses the blocks that it gives back.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RollingLookahead {
    /// Where the lookahead ends, in blocks.
    pub(crate) end: u32,
    /// The most blocks that one of the steps on the way touches.
    pub(crate) step_blocks: u32,
}

/// Where other prompts are likely to stop matching a sequence's, in blocks.
#[derive(Clone, Debug)]
pub(crate) struct DivergencePoints {
    /// Where the sequence's prompt diverged from an earlier one.
    pub(crate) earlier_prompt: u32,
    /// From the earliest place at which its next turn is expected to diverge, to its last block.
    pub(crate) next_turn: Range<u32>,
}

/// A copy of a recurrent state, to be indexed once the step that makes it has run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Checkpoint {
    pub(crate) num_tokens: u32,
    pub(crate) group: usize,
    pub(crate) block: BlockId,
}

/// How far a sequence has got with its prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    #[default]
    Waiting,
    Prefill,
    /// The prompt is in the statistics.
    Decode,
}

/// All that the manager knows of one sequence. Lengths are in tokens:
///
/// ```text
///   0 ─────────────── committed ──── prepared ──── reserved ──── writable
///     K and V written     in a step under way   in the next step   blocks are there
/// ```
///
/// The tokens that are committed or published are those on the path to `last`, and then `tail`. The
/// tables name the index's blocks for that path, except where the sequence has kept a duplicate.
/// The sequence has a reference on every block but the full-attention blocks of the index.
#[derive(Debug, Default)]
// A decode step mostly touches only the first fields, which share a cache line.
#[repr(C, align(64))]
pub(crate) struct SequenceState {
    serial: u64,
    pub(crate) committed: u32,
    pub(crate) prepared: u32,
    pub(crate) reserved: u32,
    /// Up to here, reserving is only counting: the blocks are there and nobody shares them.
    pub(crate) writable: u32,
    /// The known tokens after the indexed blocks: fewer than a block and the draft depth.
    pub(crate) tail: Vec<u32>,
    pub(crate) phase: Phase,
    /// Whether committing one token inside a block need only append it to `tail`.
    pub(crate) has_fast_commit: bool,
    /// Whether it has used a block that has since been [invalidated](crate::KvManager::invalidate).
    pub(crate) is_invalid: bool,
    pub(crate) encoder_stage: EncoderStage,
    /// The last batch that listed it.
    pub(crate) batch: u64,
    pub(crate) tables: SmallVec<[Table; 1]>,
    /// Slots from here on belong to a step that may still wait for copies.
    pub(crate) copies_before: Option<CopyFence>,

    pub(crate) last: NodeId,
    /// After a truncation into an indexed block: a held run that keeps that block alive until it
    /// has been copied on write.
    pub(crate) cow_source: Option<NodeId>,
    pub(crate) keys: Keys,
    pub(crate) usage: SequenceUsage,
    pub(crate) is_resumed: bool,
    /// Names the load that it waits for.
    pub(crate) awaited_load: Option<u64>,
    pub(crate) hit_tokens: u32,
    /// The blocks of the prompt that were indexed at admission, served or not.
    pub(crate) matched_blocks: u32,
    /// The run in which the match ended. That run is not held, so its id may have been reused
    /// since.
    pub(crate) matched_run: NodeId,
    /// How many of the last reserved slots are drafts with recurrent states of their own.
    pub(crate) num_drafts: u32,
    pub(crate) checkpoints: Vec<Checkpoint>,
    /// Duplicates of indexed blocks that a step under way may still read, each with the length
    /// at which that step ends.
    pub(crate) deferred_frees: Vec<(BlockId, u32)>,
    /// Its own full-attention blocks that stay in its tables although the index has others for
    /// their positions, each with its position.
    pub(crate) duplicates: Vec<(BlockId, u32)>,
    /// The tokens that are published and not yet committed.
    pub(crate) num_published: u32,
    /// The published tokens up to here belong to steps that `take_copies` has handed out.
    pub(crate) handed_out: u32,
    /// If it is invalid, how many of its tokens are still right.
    pub(crate) valid_tokens: u32,
    /// Whether a worker may have its tables, and so their entries must stay.
    pub(crate) is_append_only: bool,
    pub(crate) is_pin: bool,
    pub(crate) rolling: Option<RollingLookahead>,
    /// How far before the end of its prompt the next turn is expected to diverge from it, at most.
    pub(crate) divergence_tokens: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct CopyFence {
    pub(crate) num_tokens: u32,
    /// How many times the copies had been taken when this was set.
    pub(crate) round: u64,
}

impl SequenceState {
    fn new(serial: u64, num_groups: usize, tail_tokens: usize) -> Self {
        Self {
            serial,
            tail: Vec::with_capacity(tail_tokens),
            tables: smallvec![Table::default(); num_groups],
            ..Self::default()
        }
    }

    pub(crate) fn id(&self, slot: u32) -> SequenceId {
        SequenceId { slot, serial: self.serial }
    }

    #[inline]
    pub(crate) fn num_uncommitted(&self) -> usize {
        (self.reserved - self.committed) as usize
    }

    pub(crate) fn check_loaded(&self) -> Result<(), KvError> {
        self.awaited_load.map_or(Ok(()), |_| Err(KvError::Loading))
    }

    #[inline]
    pub(crate) fn check_valid(&self) -> Result<(), KvError> {
        if self.is_invalid {
            return Err(KvError::Invalidated { valid_tokens: self.valid_tokens as usize });
        }
        Ok(())
    }

    /// The tokens that are committed or published.
    #[inline]
    pub(crate) fn num_known(&self) -> u32 {
        self.committed + self.num_published
    }

    /// Fails unless it holds nothing but a cached prefix, which a longer one can replace.
    pub(crate) fn check_waiting(&self) -> Result<(), KvError> {
        self.check_loaded()?;
        let has_started = self.phase != Phase::Waiting
            || self.writable > 0
            || self.is_append_only
            || self.keys.has_late_media
            || self.num_uncommitted() > 0
            || self.copies_before.is_some();
        if has_started { Err(KvError::AlreadyStarted) } else { Ok(()) }
    }

    /// Sets the length, with no step under way.
    pub(crate) fn rest_at(&mut self, num_tokens: u32) {
        (self.committed, self.prepared, self.reserved) = (num_tokens, num_tokens, num_tokens);
        (self.writable, self.has_fast_commit, self.num_published, self.rolling) =
            (0, false, 0, None);
        self.handed_out = 0;
    }

    pub(crate) fn divergence_points(&self, shape: &Shape) -> DivergencePoints {
        let usable = |end| self.keys.outside_spans(end, shape.block_size);
        let comparable = shape.comparable(self.usage.prompt_tokens as usize) as u32;
        let shared =
            self.usage.prompt_tokens.saturating_sub(self.divergence_tokens).min(comparable);
        let [first, last] = [shared, comparable].map(|tokens| usable(shape.final_blocks(tokens)));
        DivergencePoints { earlier_prompt: usable(self.matched_blocks), next_turn: first..last }
    }
}

/// The states, in slots that keep their buffers from one sequence to the next.
#[derive(Debug)]
pub(crate) struct Sequences {
    owner: u32,
    num_groups: usize,
    tail_tokens: usize,
    pub(crate) states: Vec<SequenceState>,
    vacant: Vec<u32>,
    dropped: Arc<Dropped>,
}

impl Sequences {
    pub(crate) fn new(shape: &Shape) -> Self {
        Self {
            owner: next_owner(),
            num_groups: shape.groups.len(),
            tail_tokens: (shape.block_size + shape.draft_depth) as usize,
            states: Vec::new(),
            vacant: Vec::new(),
            dropped: Arc::default(),
        }
    }

    #[inline]
    pub(crate) fn has_dropped(&self) -> bool {
        self.dropped.has_any.load(Ordering::Relaxed)
    }

    /// The sequences whose handles were dropped, in an order that no race between threads changes.
    pub(crate) fn take_dropped(&mut self) -> Vec<SequenceId> {
        self.dropped.has_any.swap(false, Ordering::Acquire);
        let mut ids =
            std::mem::take(&mut *self.dropped.ids.lock().unwrap_or_else(PoisonError::into_inner));
        ids.sort_unstable();
        ids
    }

    pub(crate) fn len(&self) -> usize {
        self.states.len() - self.vacant.len()
    }

    #[inline]
    pub(crate) fn get(&self, sequence: &Sequence) -> Result<&SequenceState, KvError> {
        let state = self.states.get(sequence.slot as usize);
        state.filter(|state| state.serial == sequence.serial).ok_or(KvError::ForeignHandle)
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, sequence: &Sequence) -> Result<&mut SequenceState, KvError> {
        let state = self.states.get_mut(sequence.slot as usize);
        state.filter(|state| state.serial == sequence.serial).ok_or(KvError::ForeignHandle)
    }

    /// Makes an empty sequence.
    pub(crate) fn insert(&mut self) -> Sequence {
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.states.push(SequenceState::new(
                u64::from(self.owner) << 32,
                self.num_groups,
                self.tail_tokens,
            ));
            self.vacant.reserve(self.states.len());
            self.states.len() as u32 - 1
        });
        let dropped = Some(Arc::clone(&self.dropped));
        Sequence { slot, serial: self.states[slot as usize].serial, dropped }
    }

    /// Vacates the slot of a sequence that has given back its blocks.
    pub(crate) fn remove(&mut self, mut sequence: Sequence) {
        sequence.dropped = None;
        let state = &mut self.states[sequence.slot as usize];
        state.serial =
            u64::from(self.owner) << 32 | u64::from((state.serial as u32).wrapping_add(1));
        state.tail.clear();
        state.awaited_load = None;
        (state.is_invalid, state.is_append_only, state.is_pin) = (false, false, false);
        (state.phase, state.copies_before, state.keys) = (Phase::Waiting, None, Keys::default());
        self.vacant.push(sequence.slot);
    }

    /// The states of two different live sequences.
    pub(crate) fn pair(&mut self, a: &Sequence, b: &Sequence) -> [&mut SequenceState; 2] {
        let slots = [a.slot as usize, b.slot as usize];
        self.states.get_disjoint_mut(slots).expect("live sequences have slots of their own")
    }

    /// Gives each of two live sequences the other's state.
    pub(crate) fn swap(&mut self, a: &Sequence, b: &Sequence) {
        let [a, b] = self.pair(a, b);
        std::mem::swap(a, b);
        std::mem::swap(&mut a.serial, &mut b.serial);
    }

    /// The slots that are in use.
    pub(crate) fn live_slots(&self) -> Vec<usize> {
        let mut is_vacant = vec![false; self.states.len()];
        self.vacant.iter().for_each(|&slot| is_vacant[slot as usize] = true);
        (0..self.states.len()).filter(|&slot| !is_vacant[slot]).collect()
    }

    #[cfg(test)]
    pub(crate) fn live(&self) -> impl Iterator<Item = &SequenceState> {
        self.live_slots().into_iter().map(|slot| &self.states[slot])
    }
}

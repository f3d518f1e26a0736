//! Sequences: the handle that the engine holds, and the state behind it.

use std::sync::atomic::{AtomicU32, Ordering};

use smallvec::{SmallVec, smallvec};

use crate::{
    BlockId, KvError,
    index::{NodeId, Visit},
    prompt::Keys,
};

/// A request's hold on its blocks, until [`release`](crate::KvManager::release) consumes it.
///
/// Dropping it instead leaves the blocks held for good.
#[derive(Debug, PartialEq, Eq, Hash)]
#[must_use = "a sequence holds its blocks until it is released"]
pub struct Sequence {
    pub(crate) slot: u32,
    /// The manager's number above the slot's generation.
    serial: u64,
}

impl Sequence {
    /// A value that no other live sequence of any manager has, to key a map with.
    pub fn id(&self) -> SequenceId {
        SequenceId { slot: self.slot, serial: self.serial }
    }
}

/// Tells sequences apart. Unlike a [`Sequence`], it can be copied, and holds nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SequenceId {
    slot: u32,
    serial: u64,
}

impl SequenceId {
    /// A second handle, which the manager must not close.
    pub(crate) fn handle(self) -> Sequence {
        Sequence { slot: self.slot, serial: self.serial }
    }
}

/// A cached prefix that stays cached until [`unpin`](crate::KvManager::unpin) consumes this.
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
    /// By position; or for a recurrent group, the state and then one state a draft token.
    pub(crate) blocks: Vec<BlockId>,
    /// The first position of a window. Those before it are null.
    pub(crate) first: u32,
}

/// A copy of a recurrent state, to be indexed once the step that makes it has run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Checkpoint {
    pub(crate) num_tokens: u32,
    pub(crate) group: usize,
    pub(crate) block: BlockId,
}

/// How far a sequence has got with its prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Waiting,
    Prefill,
    /// The prompt is in the statistics.
    Decode,
}

/// Lengths are in tokens, and `committed <= prepared <= reserved`.
///
/// Every whole committed block is in the index, on the path to `last`, and the tables name the
/// index's blocks for them. The sequence is a counted owner of all its other blocks, and of its
/// window blocks.
#[derive(Debug)]
// A decode step mostly touches only the first fields, which share a cache line.
#[repr(C, align(64))]
pub(crate) struct State {
    serial: u64,
    pub(crate) committed: u32,
    pub(crate) prepared: u32,
    pub(crate) reserved: u32,
    /// Up to here, reserving is only counting: the blocks are there and nobody shares them.
    pub(crate) writable: u32,
    /// The committed tokens of the block that is not yet full.
    pub(crate) tail: Vec<u32>,
    pub(crate) phase: Phase,
    /// False when a commit has more to do than note the tokens.
    pub(crate) is_plain: bool,
    /// The last batch that listed it.
    pub(crate) batch: u64,
    pub(crate) tables: SmallVec<[Table; 1]>,
    /// Slots from here on belong to a step that may still wait for copies.
    pub(crate) copies_before: Option<CopyFence>,

    pub(crate) last: NodeId,
    /// After truncation into an indexed block, the run that keeps that block alive to be copied.
    pub(crate) lender: Option<NodeId>,
    pub(crate) keys: Keys,
    pub(crate) visit: Visit,
    pub(crate) is_resumed: bool,
    /// Names the load that it waits for.
    pub(crate) awaited_load: Option<u64>,
    pub(crate) hit_tokens: u32,
    /// The blocks of the prompt that were indexed at admission, served or not.
    pub(crate) matched_blocks: u32,
    /// How many of the last reserved slots are drafts with recurrent states of their own.
    pub(crate) num_drafts: u32,
    pub(crate) checkpoints: Vec<Checkpoint>,
    /// Duplicates of indexed blocks that a step under way may still read, each with the length
    /// at which that step ends.
    pub(crate) retired: Vec<(BlockId, u32)>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct CopyFence {
    pub(crate) num_tokens: u32,
    /// How many times the copies had been taken when this was set.
    pub(crate) round: u64,
}

impl State {
    fn new(serial: u64, num_groups: usize, block_size: usize) -> Self {
        Self {
            serial,
            committed: 0,
            prepared: 0,
            reserved: 0,
            writable: 0,
            tail: Vec::with_capacity(block_size),
            phase: Phase::Waiting,
            is_plain: false,
            copies_before: None,
            tables: smallvec![Table::default(); num_groups],
            last: NodeId::ROOT,
            lender: None,
            keys: Keys::default(),
            visit: Visit::default(),
            is_resumed: false,
            awaited_load: None,
            hit_tokens: 0,
            matched_blocks: 0,
            num_drafts: 0,
            checkpoints: Vec::new(),
            retired: Vec::new(),
            batch: 0,
        }
    }

    #[inline]
    pub(crate) fn num_uncommitted(&self) -> usize {
        (self.reserved - self.committed) as usize
    }

    pub(crate) fn check_loaded(&self) -> Result<(), KvError> {
        self.awaited_load.map_or(Ok(()), |_| Err(KvError::Loading))
    }

    /// Fails unless it holds nothing but a cached prefix, which a longer one can replace.
    pub(crate) fn check_waiting(&self) -> Result<(), KvError> {
        self.check_loaded()?;
        let has_started = self.phase != Phase::Waiting
            || self.writable > 0
            || self.num_uncommitted() > 0
            || self.copies_before.is_some();
        if has_started { Err(KvError::AlreadyStarted) } else { Ok(()) }
    }

    /// Sets the length, with no step under way.
    pub(crate) fn rest_at(&mut self, num_tokens: u32) {
        (self.committed, self.prepared, self.reserved) = (num_tokens, num_tokens, num_tokens);
        (self.writable, self.is_plain) = (0, false);
    }

    /// Where other prompts are likely to stop matching this one, in blocks: where this one did,
    /// and at its own end.
    pub(crate) fn landmarks(&self, block_size: u32) -> [u32; 2] {
        [self.matched_blocks, self.visit.prompt_tokens.saturating_sub(1) / block_size]
    }
}

/// The states, in slots that keep their buffers from one sequence to the next.
#[derive(Debug)]
pub(crate) struct Sequences {
    owner: u32,
    num_groups: usize,
    block_size: usize,
    pub(crate) states: Vec<State>,
    vacant: Vec<u32>,
}

impl Sequences {
    pub(crate) fn new(num_groups: usize, block_size: usize) -> Self {
        Self { owner: next_owner(), num_groups, block_size, states: Vec::new(), vacant: Vec::new() }
    }

    pub(crate) fn len(&self) -> usize {
        self.states.len() - self.vacant.len()
    }

    #[inline]
    pub(crate) fn get(&self, sequence: &Sequence) -> Result<&State, KvError> {
        let state = self.states.get(sequence.slot as usize);
        state.filter(|state| state.serial == sequence.serial).ok_or(KvError::ForeignHandle)
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, sequence: &Sequence) -> Result<&mut State, KvError> {
        let state = self.states.get_mut(sequence.slot as usize);
        state.filter(|state| state.serial == sequence.serial).ok_or(KvError::ForeignHandle)
    }

    /// Makes an empty sequence.
    pub(crate) fn insert(&mut self) -> Sequence {
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.states.push(State::new(
                u64::from(self.owner) << 32,
                self.num_groups,
                self.block_size,
            ));
            self.vacant.reserve(self.states.len());
            self.states.len() as u32 - 1
        });
        Sequence { slot, serial: self.states[slot as usize].serial }
    }

    /// Vacates the slot of a sequence that has given back its blocks.
    pub(crate) fn remove(&mut self, sequence: Sequence) {
        let state = &mut self.states[sequence.slot as usize];
        state.serial =
            u64::from(self.owner) << 32 | u64::from((state.serial as u32).wrapping_add(1));
        state.tail.clear();
        state.awaited_load = None;
        (state.phase, state.copies_before, state.keys) = (Phase::Waiting, None, Keys::default());
        self.vacant.push(sequence.slot);
    }

    /// The states of two different live sequences.
    pub(crate) fn pair(&mut self, a: &Sequence, b: &Sequence) -> [&mut State; 2] {
        let slots = [a.slot as usize, b.slot as usize];
        self.states.get_disjoint_mut(slots).expect("live sequences have slots of their own")
    }

    /// Gives each of two live sequences the other's state.
    pub(crate) fn swap(&mut self, a: &Sequence, b: &Sequence) {
        let [a, b] = self.pair(a, b);
        std::mem::swap(a, b);
        std::mem::swap(&mut a.serial, &mut b.serial);
    }

    #[cfg(test)]
    pub(crate) fn live(&self) -> impl Iterator<Item = &State> {
        let is_live = |(slot, _): &(usize, _)| !self.vacant.contains(&(*slot as u32));
        self.states.iter().enumerate().filter(is_live).map(|(_, state)| state)
    }
}

//! What can go wrong. A call that fails changes nothing.

use std::fmt;

use thiserror::Error;

/// A pool or a manager cannot be built as described.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConfigError {
    /// A setting is too small or too large.
    #[error("{name} is {value}, but must be from {min} to {max}")]
    #[non_exhaustive]
    OutOfRange {
        /// The setting.
        name: &'static str,
        /// What it was.
        value: usize,
        /// The least that it may be.
        min: usize,
        /// The most that it may be.
        max: usize,
    },
    /// Checkpoints can be taken only where a block ends.
    #[error("checkpoint interval {interval_tokens} is not a multiple of block size {block_size}")]
    #[non_exhaustive]
    UnalignedCheckpoints {
        /// The interval asked for.
        interval_tokens: usize,
        /// Tokens in a block.
        block_size: usize,
    },
}

impl ConfigError {
    /// Gives `value` if it is from `min` to `max`.
    pub(crate) fn check(name: &'static str, value: usize, min: u32, max: u32) -> Result<u32, Self> {
        u32::try_from(value)
            .ok()
            .filter(|value| (min..=max).contains(value))
            .ok_or(Self::OutOfRange { name, value, min: min as usize, max: max as usize })
    }
}

/// A call on a [`KvManager`](crate::KvManager) was refused, and nothing has changed.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[non_exhaustive]
pub enum KvError {
    /// Not now: other sequences hold the blocks. Wait for one to finish, or preempt one.
    #[error("{needed_blocks} more blocks are needed, but only {available_blocks} are available")]
    #[non_exhaustive]
    OutOfBlocks {
        /// Blocks that the call would take.
        needed_blocks: usize,
        /// Blocks that are free or can be evicted.
        available_blocks: usize,
    },
    /// Never: the sequence would not fit even with the pool to itself.
    #[error("the sequence needs {needed_blocks} blocks, but the whole pool has {num_blocks}")]
    #[non_exhaustive]
    NeverFits {
        /// Blocks that the sequence would hold at once.
        needed_blocks: usize,
        /// Blocks in the pool.
        num_blocks: usize,
    },
    /// Not like this: the reservation would not fit even with the pool to itself, though the
    /// sequence may. A window needs fewer blocks for smaller steps; failing that, release the
    /// sequence and admit it again.
    #[error("the step needs {needed_blocks} blocks at once, but the whole pool has {num_blocks}")]
    #[non_exhaustive]
    StepTooLarge {
        /// Blocks that the sequence would hold during the step.
        needed_blocks: usize,
        /// Blocks in the pool.
        num_blocks: usize,
    },
    /// The sequence would pass [`MAX_SEQUENCE_TOKENS`](crate::MAX_SEQUENCE_TOKENS).
    #[error("{num_tokens} tokens is past the limit of {}", crate::MAX_SEQUENCE_TOKENS)]
    #[non_exhaustive]
    TooLong {
        /// The length that it would have.
        num_tokens: usize,
    },
    /// A prompt has no tokens.
    #[error("the prompt is empty")]
    EmptyPrompt,
    /// A media span is empty or runs past its prompt.
    #[error("media span {start}..{end} is empty or outside the prompt's {num_tokens} tokens")]
    #[non_exhaustive]
    BadMediaSpan {
        /// The span's first token.
        start: usize,
        /// The token after its last.
        end: usize,
        /// The prompt's length.
        num_tokens: usize,
    },
    /// The handle came from another manager.
    #[error("the handle belongs to another manager")]
    ForeignHandle,
    /// More tokens were committed than slots were reserved.
    #[error("cannot commit {num_tokens} tokens into {reserved_slots} reserved slots")]
    #[non_exhaustive]
    NotReserved {
        /// Tokens given.
        num_tokens: usize,
        /// Slots reserved and not yet committed.
        reserved_slots: usize,
    },
    /// Tokens were committed although the copies that must come before their step were never taken.
    #[error(
        "the step cannot have run: its block copies were not taken by `prepare` or `take_copies`"
    )]
    CopiesNotTaken,
    /// The call needs a sequence with no step under way.
    #[error(
        "{reserved_slots} slots are reserved but not committed; commit them or roll back first"
    )]
    #[non_exhaustive]
    Uncommitted {
        /// Slots reserved and not yet committed.
        reserved_slots: usize,
    },
    /// Only a sequence that has not started can repeat its lookup.
    #[error("the sequence has started, so its lookup cannot be repeated")]
    AlreadyStarted,
    /// The sequence waits for blocks from a lower tier or another process.
    #[error("the sequence's prefix is loading: poll until it is ready, or cancel the load")]
    Loading,
    /// What was to be loaded or restored dates from before a reset, or is another manager's.
    #[error("the blocks were described by another manager, or by this one before it was reset")]
    Stale,
    /// A sequence cannot be described to another process before the end of its media, or after
    /// being truncated into them.
    #[error("the sequence has media beyond its {num_tokens} tokens, or was truncated into media")]
    #[non_exhaustive]
    UnfinishedMedia {
        /// Its committed tokens.
        num_tokens: usize,
    },
    /// The sequence cannot continue from this length: it never got there, or the window's blocks
    /// or the recurrent state at that point are gone.
    #[error(
        "cannot truncate to {num_tokens} tokens; the nearest possible length is {possible_tokens}"
    )]
    #[non_exhaustive]
    CannotTruncate {
        /// The length asked for.
        num_tokens: usize,
        /// The greatest shorter length that would succeed.
        possible_tokens: usize,
    },
    /// The sequence has used a block that was [invalidated](crate::KvManager::invalidate), so it
    /// can only be truncated or released.
    #[error(
        "the sequence has used an invalid block; only its first {valid_tokens} tokens are right"
    )]
    #[non_exhaustive]
    Invalidated {
        /// The tokens that owe nothing to the block.
        valid_tokens: usize,
    },
    /// The truncation would replace an entry of an [append-only](crate::KvManagerBuilder::append_only)
    /// table.
    #[error("truncating to {num_tokens} tokens would change an append-only table; admit them anew")]
    #[non_exhaustive]
    AppendOnly {
        /// The length asked for.
        num_tokens: usize,
    },
    /// Not now: a lease still reads the block that an append-only sequence would write to.
    #[error("the sequence's last block is being copied out, and its table is append-only")]
    Leased,
    /// Not now: the call could copy blocks that are [published](crate::KvManager::publish), and whose
    /// step is not prepared yet.
    #[error("some blocks are published but not written; prepare their step first")]
    Unwritten,
    /// A commit has other tokens than were [published](crate::KvManager::publish) for their slots.
    #[error("token {position} differs from the one that was published")]
    #[non_exhaustive]
    NotAsPublished {
        /// The first such token's position in the sequence.
        position: usize,
    },
    /// Media was added too late to be part of the keys.
    #[error(
        "media at token {start} comes too late: the sequence has {num_tokens} tokens, and an \
         encoder's input must be in the prompt"
    )]
    #[non_exhaustive]
    LateMedia {
        /// The span's first token.
        start: usize,
        /// The tokens whose keys are fixed.
        num_tokens: usize,
    },
    /// A kernel's [page](crate::Metadata::page_size) does not divide the block.
    #[error("a page of {page_size} tokens does not divide a block of {block_size}")]
    #[non_exhaustive]
    UnalignedPage {
        /// Tokens in a page.
        page_size: usize,
        /// Tokens in a block.
        block_size: usize,
    },
    /// A batch lists one sequence twice.
    #[error("row {row} of the batch repeats an earlier sequence")]
    #[non_exhaustive]
    RepeatedSequence {
        /// The second row that has it.
        row: usize,
    },
    /// One of the slices in a [`Metadata`](crate::Metadata) cannot hold the batch.
    #[error("`{name}` has room for {len}, but the batch needs {needed}")]
    #[non_exhaustive]
    MetadataTooSmall {
        /// Which slice or dimension.
        name: &'static str,
        /// Its length.
        len: usize,
        /// The length needed.
        needed: usize,
    },
    /// The layer group does not exist.
    #[error("there is no layer group {group}; the manager has {num_groups}")]
    #[non_exhaustive]
    NoSuchGroup {
        /// The group asked for.
        group: usize,
        /// How many there are.
        num_groups: usize,
    },
    /// The cache cannot be reset while it is in use.
    #[error(
        "the cache is in use by {num_sequences} sequences, {num_pins} pins and {num_transfers} transfers"
    )]
    #[non_exhaustive]
    InUse {
        /// Sequences not yet released.
        num_sequences: usize,
        /// Prefixes still pinned.
        num_pins: usize,
        /// Offloads, saves, leases and loads not yet ended.
        num_transfers: usize,
    },
}

impl KvError {
    /// Whether the same call can succeed once other sequences have been released, transfers ended,
    /// or published steps prepared.
    pub fn is_retryable(&self) -> bool {
        matches!(
            self,
            Self::OutOfBlocks { .. } | Self::InUse { .. } | Self::Leased | Self::Unwritten
        )
    }
}

/// A handle was given to a manager that did not make it. Here it is back.
#[derive(Debug, Error)]
#[error("{}", KvError::ForeignHandle)]
pub struct Foreign<T: fmt::Debug>(pub T);

impl<T: fmt::Debug> From<Foreign<T>> for KvError {
    fn from(_: Foreign<T>) -> Self {
        Self::ForeignHandle
    }
}

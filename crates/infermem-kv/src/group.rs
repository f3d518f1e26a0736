//! The kinds of layer group, and what each needs.
//!
//! This is the only file that names the kinds. The rest of the crate asks a group for its
//! [`TableKind`] and how far back it [reads](Group::first_read), so a new kind starts here.

use crate::{ConfigError, MAX_SEQUENCE_TOKENS};

/// A set of layers that keep the same part of a sequence, and so share one block table.
///
/// All groups take their blocks from one pool, so a block must be the same size in bytes for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Group {
    /// Attention over every earlier token.
    Full,
    /// Attention over the latest tokens. Blocks behind the window are given back.
    Window {
        /// How many tokens a token attends to, itself included.
        window_tokens: usize,
    },
    /// A fixed-size state that each step updates in place, as in Mamba. It takes one block, and
    /// a prefix can be reused only up to a checkpoint, which is a copy of that block.
    ///
    /// A new state's block holds stale bytes: kernels must go by
    /// [`has_initial_state`](crate::Metadata::has_initial_state).
    Recurrent {
        /// A step that starts at a multiple of this takes a checkpoint first. It must be a
        /// multiple of the block size. See also
        /// [`next_checkpoint`](crate::KvManager::next_checkpoint).
        checkpoint_tokens: usize,
    },
    /// Attention within fixed chunks of the sequence, as in Llama 4. The blocks of earlier chunks
    /// are given back.
    Chunked {
        /// A token attends back to the last multiple of this.
        chunk_tokens: usize,
    },
    /// A window that also keeps the sequence's first tokens, which are known as attention sinks.
    SinkWindow {
        /// How many of the latest tokens a token attends to, itself included.
        window_tokens: usize,
        /// How many of the first tokens it attends to as well.
        sink_tokens: usize,
    },
    /// Cross attention over an encoder's output, as in Whisper and Llama Vision. Its blocks hold
    /// the [encoder's tokens](crate::Media::encoded) for the prompt's media, and do not grow with
    /// the sequence.
    Cross,
}

/// What a sequence's block table holds for a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TableKind {
    /// A block for every position. Indexed blocks are held through their run, and not counted.
    Prefix,
    /// Blocks for the sinks and the latest positions, each counted. The table is null in between.
    Window,
    /// One block that steps update in place, and one more for each draft.
    Recurrent,
    /// The blocks of the encoder's output, each counted. They have no place in the prefix tree.
    Encoder,
}

impl TableKind {
    /// Whether the table has an entry for each block of the sequence's own tokens.
    #[inline]
    pub(crate) fn is_by_position(self) -> bool {
        match self {
            Self::Prefix | Self::Window => true,
            Self::Recurrent | Self::Encoder => false,
        }
    }

    /// Whether the tree lists such blocks one by one, and so may lack some.
    #[inline]
    pub(crate) fn is_sparse(self) -> bool {
        match self {
            Self::Window | Self::Recurrent => true,
            Self::Prefix | Self::Encoder => false,
        }
    }
}

impl Group {
    /// Whether a sequence, and a hit, need a block of this group for every position.
    #[inline]
    pub fn keeps_every_block(self) -> bool {
        self.table_kind() == TableKind::Prefix
    }

    #[inline]
    pub(crate) fn table_kind(self) -> TableKind {
        match self {
            Self::Full => TableKind::Prefix,
            Self::Window { .. } | Self::Chunked { .. } | Self::SinkWindow { .. } => {
                TableKind::Window
            }
            Self::Recurrent { .. } => TableKind::Recurrent,
            Self::Cross => TableKind::Encoder,
        }
    }

    #[inline]
    pub(crate) fn is_recurrent(self) -> bool {
        self.table_kind() == TableKind::Recurrent
    }

    /// The earliest of the sequence's tokens, sinks aside, that computing `token` reads.
    #[inline]
    pub(crate) fn first_read(self, token: u32) -> u32 {
        match self {
            Self::Full => 0,
            Self::Window { window_tokens } | Self::SinkWindow { window_tokens, .. } => {
                token.saturating_sub(window_tokens as u32 - 1)
            }
            Self::Chunked { chunk_tokens } => token - token % chunk_tokens as u32,
            Self::Recurrent { .. } => token.saturating_sub(1),
            Self::Cross => token,
        }
    }

    /// The most tokens by which [`first_read`](Self::first_read) is behind the start of a block.
    pub(crate) fn reach(self, block_size: u32) -> u32 {
        match self {
            Self::Full => MAX_SEQUENCE_TOKENS as u32,
            Self::Window { window_tokens } | Self::SinkWindow { window_tokens, .. } => {
                window_tokens as u32 - 1
            }
            Self::Chunked { chunk_tokens } => {
                let is_aligned = (chunk_tokens as u32).is_multiple_of(block_size);
                chunk_tokens as u32 - if is_aligned { block_size } else { 1 }
            }
            Self::Recurrent { .. } => 1,
            Self::Cross => 0,
        }
    }

    /// The first tokens of a sequence, which stay however far the window moves.
    #[inline]
    pub(crate) fn sink_tokens(self) -> u32 {
        match self {
            Self::SinkWindow { sink_tokens, .. } => sink_tokens as u32,
            Self::Full
            | Self::Window { .. }
            | Self::Chunked { .. }
            | Self::Recurrent { .. }
            | Self::Cross => 0,
        }
    }

    /// The interval at which it takes checkpoints.
    pub(crate) fn checkpoint_tokens(self) -> Option<u32> {
        match self {
            Self::Recurrent { checkpoint_tokens } => Some(checkpoint_tokens as u32),
            Self::Full
            | Self::Window { .. }
            | Self::Chunked { .. }
            | Self::SinkWindow { .. }
            | Self::Cross => None,
        }
    }

    /// The interval at which it gives back all its blocks at once.
    pub(crate) fn restart_tokens(self) -> Option<u32> {
        match self {
            Self::Chunked { chunk_tokens } => Some(chunk_tokens as u32),
            Self::Full
            | Self::Window { .. }
            | Self::SinkWindow { .. }
            | Self::Recurrent { .. }
            | Self::Cross => None,
        }
    }

    pub(crate) fn check(self, block_size: usize) -> Result<(), ConfigError> {
        let check = |name, value, min| {
            ConfigError::check(name, value, min, MAX_SEQUENCE_TOKENS as u32).map(drop)
        };
        match self {
            Self::Full | Self::Cross => Ok(()),
            Self::Window { window_tokens } => check("window_tokens", window_tokens, 1),
            Self::Chunked { chunk_tokens } => check("chunk_tokens", chunk_tokens, 1),
            Self::SinkWindow { window_tokens, sink_tokens } => {
                check("window_tokens", window_tokens, 1).and(check("sink_tokens", sink_tokens, 0))
            }
            Self::Recurrent { checkpoint_tokens: interval_tokens } => {
                check("checkpoint_tokens", interval_tokens, 1)?;
                if !interval_tokens.is_multiple_of(block_size) {
                    return Err(ConfigError::UnalignedCheckpoints { interval_tokens, block_size });
                }
                Ok(())
            }
        }
    }
}

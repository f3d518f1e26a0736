//! What can go wrong on a stream.

use std::io;

use crate::Error;

/// Why a [`FrameReader`](crate::FrameReader) or a [`FrameWriter`](crate::FrameWriter) stopped, and
/// where.
///
/// ```
/// use infermem_wire::{FrameReader, FramingErrorKind};
///
/// let error = FrameReader::new(&b"IMW1\x01"[..]).read().unwrap_err();
/// assert_eq!(error.offset(), 5);
/// assert!(matches!(error.kind(), FramingErrorKind::Truncated { needed_bytes: 3, .. }));
/// ```
#[derive(Debug, thiserror::Error)]
#[error("at byte {offset} of the stream: {kind}")]
pub struct FramingError {
    offset: u64,
    kind: FramingErrorKind,
}

impl FramingError {
    /// The cause.
    pub fn kind(&self) -> &FramingErrorKind {
        &self.kind
    }

    /// Where a refused field starts, or else how far the stream had got. It counts from the first
    /// byte that this reader or writer handled.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Whether the stream timed out or would block, so that it is worth going on later.
    pub fn is_timeout(&self) -> bool {
        use io::ErrorKind::{TimedOut, WouldBlock};
        matches!(&self.kind, FramingErrorKind::Io(io) if matches!(io.kind(), TimedOut | WouldBlock))
    }
}

/// The cause of a [`FramingError`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FramingErrorKind {
    /// The stream itself failed or timed out.
    #[error(transparent)]
    Io(io::Error),
    /// The stream ends inside a message.
    #[error("truncated: the message needs at least {needed_bytes} more bytes")]
    #[non_exhaustive]
    Truncated {
        /// What is missing of the prefix, the table of lengths or the frame that was being read.
        needed_bytes: usize,
    },
    /// What follows is not a message, or is one of another version of the format.
    #[error("a message starts with \"IMW1\", not \"{}\"", found.escape_ascii())]
    #[non_exhaustive]
    BadMagic {
        /// The first four bytes.
        found: [u8; 4],
    },
    /// The message has no frames, passes one of the [`Limits`](crate::Limits), or does not fit in
    /// memory.
    #[error(transparent)]
    Refused(Error),
    /// An earlier message is only partly written, and must be
    /// [flushed](crate::FrameWriter::flush) first.
    #[error("{pending_bytes} bytes of the last message are still to be flushed")]
    #[non_exhaustive]
    Unfinished {
        /// How much of it is left.
        pending_bytes: u64,
    },
}

impl FramingErrorKind {
    pub(super) fn at(self, offset: u64) -> FramingError {
        FramingError { offset, kind: self }
    }
}

/// Keeps the kind of an I/O error. A truncation is `UnexpectedEof`.
impl From<FramingError> for io::Error {
    fn from(error: FramingError) -> Self {
        let kind = match &error.kind {
            FramingErrorKind::Io(error) => error.kind(),
            FramingErrorKind::Truncated { .. } => io::ErrorKind::UnexpectedEof,
            FramingErrorKind::Unfinished { .. } => io::ErrorKind::InvalidInput,
            _ => io::ErrorKind::InvalidData,
        };
        Self::new(kind, error)
    }
}

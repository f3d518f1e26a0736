//! Bounds on a message.

use std::fmt::{self, Display};

use crate::error::{Error, ErrorKind, Result};

/// The largest message that an encoder writes or a decoder reads.
///
/// ```
/// use infermem_wire::{Decoder, Limits};
///
/// let mut limits = Limits::default();
/// limits.max_header_bytes = 1 << 20;
/// let decoder = Decoder::new().with_limits(limits);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// How deep arrays and maps may nest. A tensor takes two levels. Default: 128.
    ///
    /// Each level uses stack, so raise this only along with the thread's stack size.
    pub max_depth: usize,
    /// How many frames a message may have, frame 0 included. Default: 65,536.
    pub max_frames: usize,
    /// The size of frame 0. Default: 128 MiB.
    pub max_header_bytes: usize,
    /// The size of all frames together. Default: 64 GiB.
    pub max_message_bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_depth: 128,
            max_frames: 1 << 16,
            max_header_bytes: 128 << 20,
            max_message_bytes: 64 << 30,
        }
    }
}

impl Limits {
    #[inline]
    pub(crate) fn check(
        &self,
        num_frames: usize,
        header_bytes: usize,
        tensor_frame_bytes: u64,
    ) -> Result<()> {
        let message_bytes = tensor_frame_bytes.saturating_add(header_bytes as u64);
        Limit::Frames.check(num_frames as u64, self.max_frames as u64)?;
        Limit::HeaderBytes.check(header_bytes as u64, self.max_header_bytes as u64)?;
        Limit::MessageBytes.check(message_bytes, self.max_message_bytes)
    }
}

/// The limit named by [`ErrorKind::LimitExceeded`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// [`Limits::max_depth`].
    Depth,
    /// [`Limits::max_frames`].
    Frames,
    /// [`Limits::max_header_bytes`].
    HeaderBytes,
    /// [`Limits::max_message_bytes`].
    MessageBytes,
    /// [`Tensor::MAX_DIMENSIONS`](crate::Tensor::MAX_DIMENSIONS).
    Dimensions,
    /// msgpack's 32-bit length of a string, binary, ext value, array or map.
    Length,
}

impl Limit {
    #[inline]
    pub(crate) fn check(self, actual: u64, max: u64) -> Result<()> {
        if actual <= max { Ok(()) } else { Err(self.exceeded(actual, max)) }
    }

    #[cold]
    pub(crate) fn exceeded(self, actual: u64, max: u64) -> Error {
        ErrorKind::LimitExceeded { limit: self, max, actual }.into()
    }
}

impl Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Depth => "the depth of nesting",
            Self::Frames => "the number of frames",
            Self::HeaderBytes => "the size of frame 0 in bytes",
            Self::MessageBytes => "the size of the message in bytes",
            Self::Dimensions => "the number of dimensions",
            Self::Length => "a msgpack length",
        })
    }
}

/// The current depth of nesting.
pub(crate) struct Depth {
    left: usize,
    max: usize,
}

impl Depth {
    pub(crate) fn new(max: usize) -> Self {
        Self { left: max, max }
    }

    #[inline]
    pub(crate) fn require(&self, levels: usize) -> Result<()> {
        if self.left < levels {
            return Err(Limit::Depth.exceeded(self.max as u64 + 1, self.max as u64));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn enter(&mut self) -> Result<()> {
        self.require(1)?;
        self.left -= 1;
        Ok(())
    }

    #[inline]
    pub(crate) fn leave(&mut self) {
        self.left += 1;
    }
}

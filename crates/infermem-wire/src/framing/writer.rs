//! Frames to a stream.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, IoSlice, Write};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use smallvec::SmallVec;

use super::FramingErrorKind::{Io, Refused, Unfinished};
use super::{FramingError, LENGTH_BYTES, MAGIC, PREFIX_BYTES, check_count, check_lengths};
use crate::Limits;

/// `IOV_MAX` on Linux.
const MAX_SLICES: usize = 1024;

/// Writes messages to a stream with vectored writes, and copies no frame.
///
/// ```
/// use infermem_wire::{Encoder, FrameWriter};
///
/// let mut writer = FrameWriter::new(Vec::new());
/// writer.write(&Encoder::new().encode("hi")?)?;
/// assert_eq!(writer.into_inner(), b"IMW1\x01\0\0\0\x03\0\0\0\0\0\0\0\xa2hi");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct FrameWriter<W> {
    stream: W,
    limits: Limits,
    offset: u64,
    /// What is left of the message. None of these is empty, so a write of nothing is a failure.
    pending: VecDeque<Bytes>,
    /// For the prefix and the table of lengths.
    head: BytesMut,
}

impl<W: Write> FrameWriter<W> {
    /// A writer with the default [`Limits`].
    pub fn new(stream: W) -> Self {
        let (pending, head) = Default::default();
        Self { stream, limits: Limits::default(), offset: 0, pending, head }
    }

    /// Replaces the limits.
    #[must_use]
    pub fn with_limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Writes the frames of one message, and flushes the stream.
    ///
    /// # Errors
    ///
    /// After [`Io`], which includes a timeout, the writer holds the rest of the message: go on with
    /// [`flush`](Self::flush), and do not write the message again. After any other error, none of it
    /// was taken.
    pub fn write(&mut self, frames: &[Bytes]) -> Result<(), FramingError> {
        if !self.pending.is_empty() {
            let pending_bytes = self.pending.iter().map(|part| part.len() as u64).sum();
            return Err(Unfinished { pending_bytes }.at(self.offset));
        }
        let lengths = frames.iter().map(|frame| frame.len() as u64);
        check_count(&self.limits, frames.len())
            .and_then(|()| check_lengths(&self.limits, lengths.clone()))
            .map_err(|error| Refused(error).at(self.offset))?;

        self.head.reserve(PREFIX_BYTES + frames.len() * LENGTH_BYTES);
        self.head.put_slice(&MAGIC);
        self.head.put_u32_le(frames.len() as u32);
        lengths.for_each(|len| self.head.put_u64_le(len));
        self.pending.push_back(self.head.split().freeze());
        self.pending.extend(frames.iter().filter(|frame| !frame.is_empty()).cloned());
        self.flush()
    }

    /// Writes what an error left of the last message, and flushes the stream.
    ///
    /// # Errors
    ///
    /// If the stream fails or times out. The next call goes on from there.
    pub fn flush(&mut self) -> Result<(), FramingError> {
        while !self.pending.is_empty() {
            let (written_bytes, result) = self.write_batch();
            self.advance(written_bytes);
            result.map_err(|error| Io(error).at(self.offset))?;
        }
        loop {
            match self.stream.flush() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result.map_err(|error| Io(error).at(self.offset)),
            }
        }
    }

    /// Says how many bytes went, even if it then failed.
    fn write_batch(&mut self) -> (usize, io::Result<()>) {
        let mut batch: SmallVec<[IoSlice<'_>; 8]> =
            self.pending.iter().take(MAX_SLICES).map(|part| IoSlice::new(part)).collect();
        let (mut slices, mut written_bytes) = (&mut batch[..], 0);
        while !slices.is_empty() {
            match self.stream.write_vectored(slices) {
                Ok(0) => return (written_bytes, Err(io::ErrorKind::WriteZero.into())),
                Ok(len_bytes) => {
                    IoSlice::advance_slices(&mut slices, len_bytes);
                    written_bytes += len_bytes;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return (written_bytes, Err(error)),
            }
        }
        (written_bytes, Ok(()))
    }

    fn advance(&mut self, mut len_bytes: usize) {
        self.offset += len_bytes as u64;
        while let Some(part) = self.pending.front_mut() {
            if len_bytes < part.len() {
                return part.advance(len_bytes);
            }
            len_bytes -= part.len();
            self.pending.pop_front();
        }
    }

    /// The stream, for example to set its timeout.
    pub fn get_ref(&self) -> &W {
        &self.stream
    }

    /// The stream. Writing to it inside a message corrupts that message.
    pub fn get_mut(&mut self) -> &mut W {
        &mut self.stream
    }

    /// Gives the stream back, and drops what an error left of the last message.
    pub fn into_inner(self) -> W {
        self.stream
    }
}

impl<W> fmt::Debug for FrameWriter<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FrameWriter")
            .field("offset", &self.offset)
            .field("limits", &self.limits)
            .finish_non_exhaustive()
    }
}

//! A stream to frames.

use std::io::{self, Read};
use std::{fmt, mem};

use bytes::Bytes;

use super::FramingErrorKind::{BadMagic, Io, Refused, Truncated};
use super::incoming::Incoming;
use super::{FramingError, LENGTH_BYTES, MAGIC, PREFIX_BYTES, check_count, check_lengths};
use crate::Limits;

/// Reads the messages that a [`FrameWriter`](crate::FrameWriter) wrote, and trusts no input.
///
/// Each frame gets memory of its own, aligned to 16 bytes, so a typed view of it is not a copy. That
/// memory grows as the bytes arrive, whatever length was declared. It never reads past the end of a
/// message; for many small frames, give it a [`BufReader`](io::BufReader).
///
/// ```
/// use infermem_wire::{Decoder, Encoder, FrameReader, FrameWriter, Tensor};
///
/// let sent = Tensor::from_vec(vec![0.5f32; 4096], &[2, 2048])?;
/// let mut stream = Vec::new();
/// FrameWriter::new(&mut stream).write(&Encoder::new().encode(&sent)?)?;
///
/// let mut reader = FrameReader::new(&stream[..]);
/// while let Some(frames) = reader.read()? {
///     assert_eq!(Decoder::new().decode::<Tensor>(&frames)?, sent);
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct FrameReader<R> {
    source: Source<R>,
    limits: Limits,
    // The message so far. With no other state, a call that failed is resumed by repeating it.
    /// The prefix and the table of lengths.
    head: Incoming,
    /// Spares a resumed call from adding up the table again.
    is_head_checked: bool,
    frames: Vec<Bytes>,
    frame: Incoming,
}

struct Source<R> {
    inner: R,
    offset: u64,
    /// The offset of the message that is being read.
    start: u64,
}

impl<R: Read> FrameReader<R> {
    /// A reader with the default [`Limits`].
    pub fn new(stream: R) -> Self {
        Self {
            source: Source { inner: stream, offset: 0, start: 0 },
            limits: Limits::default(),
            head: Incoming::default(),
            is_head_checked: false,
            frames: Vec::new(),
            frame: Incoming::default(),
        }
    }

    /// Replaces the limits. They are checked before any frame of a message is read.
    #[must_use]
    pub fn with_limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// The frames of the next message, or `None` if the stream ends between messages.
    ///
    /// # Errors
    ///
    /// If the stream fails, times out or ends inside a message, what has arrived is kept, and the
    /// next call goes on from there. If the bytes are not a message or pass a limit, every later call
    /// gives the same error.
    pub fn read(&mut self) -> Result<Option<Vec<Bytes>>, FramingError> {
        match self.source.fill(&mut self.head, PREFIX_BYTES) {
            Err(error)
                if self.head.len_bytes() == 0 && matches!(error.kind(), Truncated { .. }) =>
            {
                return Ok(None);
            }
            result => result?,
        }
        if !self.is_head_checked {
            self.read_table()?;
            self.is_head_checked = true;
        }
        for len in lengths(&self.head, self.frames.len()) {
            self.source.fill(&mut self.frame, len.try_into().unwrap_or(usize::MAX))?;
            self.frames.push(Bytes::from_owner(mem::take(&mut self.frame)));
        }
        self.head.clear();
        self.is_head_checked = false;
        self.source.start = self.source.offset;
        Ok(Some(mem::take(&mut self.frames)))
    }

    fn read_table(&mut self) -> Result<(), FramingError> {
        let start = self.source.start;
        let (fields, _) = self.head.as_ref().as_chunks();
        if fields[0] != MAGIC {
            return Err(BadMagic { found: fields[0] }.at(start));
        }
        let num_frames = u32::from_le_bytes(fields[1]) as usize;
        check_count(&self.limits, num_frames)
            .map_err(|error| Refused(error).at(start + MAGIC.len() as u64))?;

        let head_bytes = num_frames.saturating_mul(LENGTH_BYTES).saturating_add(PREFIX_BYTES);
        self.source.fill(&mut self.head, head_bytes)?;
        check_lengths(&self.limits, lengths(&self.head, 0))
            .map_err(|error| Refused(error).at(start + PREFIX_BYTES as u64))
    }

    /// The stream, for example to set its timeout.
    pub fn get_ref(&self) -> &R {
        &self.source.inner
    }

    /// The stream. Reading from it inside a message corrupts that message.
    pub fn get_mut(&mut self) -> &mut R {
        &mut self.source.inner
    }

    /// Gives the stream back, and drops any part of a message that has been read.
    pub fn into_inner(self) -> R {
        self.source.inner
    }
}

/// The lengths of the frames from `first` on.
fn lengths(head: &Incoming, first: usize) -> impl Iterator<Item = u64> {
    let (table, _) = head.as_ref()[PREFIX_BYTES..].as_chunks::<LENGTH_BYTES>();
    table[first..].iter().map(|&entry| u64::from_le_bytes(entry))
}

impl<R: Read> Source<R> {
    /// Reads until `buffer` has `total_bytes`.
    fn fill(&mut self, buffer: &mut Incoming, total_bytes: usize) -> Result<(), FramingError> {
        while buffer.len_bytes() < total_bytes {
            let needed_bytes = total_bytes - buffer.len_bytes();
            let room = buffer
                .room(total_bytes, (self.offset - self.start) as usize)
                .map_err(|error| Refused(error).at(self.offset))?;
            match self.inner.read(room) {
                Ok(0) => return Err(Truncated { needed_bytes }.at(self.offset)),
                Ok(len_bytes) => {
                    buffer.advance(len_bytes);
                    self.offset += len_bytes as u64;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(Io(error).at(self.offset)),
            }
        }
        Ok(())
    }
}

impl<R> fmt::Debug for FrameReader<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FrameReader")
            .field("offset", &self.source.offset)
            .field("limits", &self.limits)
            .finish_non_exhaustive()
    }
}

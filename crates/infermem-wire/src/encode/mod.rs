//! Values to frames.

mod compound;
mod scratch;
mod serializer;
mod write;

use std::mem;

use serde::Serialize;

use self::scratch::Scratch;
use self::serializer::Serializer;
use crate::error::Result;
use crate::{Limits, Message};

/// The vLLM versions that an [`Encoder`] writes for. A [`Decoder`](crate::Decoder) reads them all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dialect {
    /// vLLM 0.8.4: every dtype has NumPy's spelling, and the threshold is 512 bytes.
    V0_8_4,
    /// vLLM 0.8.5 and later: each tensor keeps its spelling, and the threshold is 256 bytes.
    #[default]
    V0_8_5,
}

/// Turns values into [`Message`]s.
///
/// A tensor of at least the threshold becomes a frame of its own, without a copy if it is contiguous.
/// A strided one is gathered into a buffer that the encoder uses again once the frame has been
/// dropped; it keeps at most 16 of those, and 256 MiB.
///
/// ```
/// use infermem_wire::Encoder;
///
/// let mut encoder = Encoder::new();
/// let mut buffer = Vec::with_capacity(4096);
/// for step in 0..3 {
///     let message = encoder.encode_into(&("step", step), &mut buffer)?;
///     // Send the frames, then take the buffer back unless the transport still holds it.
///     buffer = message.into_buffer().unwrap_or_default();
/// }
/// assert_eq!(buffer.capacity(), 4096);
/// # Ok::<(), infermem_wire::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Encoder {
    options: Options,
    scratch: Scratch,
    last_header_bytes: usize,
}

#[derive(Clone, Copy, Debug, Default)]
struct Options {
    dialect: Dialect,
    threshold_bytes: Option<usize>,
    structs_as_arrays: bool,
    limits: Limits,
}

impl Options {
    #[inline]
    fn threshold_bytes(&self) -> usize {
        self.threshold_bytes.unwrap_or(match self.dialect {
            Dialect::V0_8_4 => 512,
            Dialect::V0_8_5 => 256,
        })
    }
}

impl Encoder {
    /// An encoder for vLLM 0.8.5 and later, with the default [`Limits`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Writes for other versions of vLLM.
    #[must_use]
    pub fn with_dialect(mut self, dialect: Dialect) -> Self {
        self.options.dialect = dialect;
        self
    }

    /// Replaces the dialect's threshold: a tensor with fewer bytes than this is inline.
    #[must_use]
    pub fn with_threshold_bytes(mut self, threshold_bytes: usize) -> Self {
        self.options.threshold_bytes = Some(threshold_bytes);
        self
    }

    /// Writes every struct as an array of its fields, and not as a map.
    ///
    /// To do so for one type alone, give it `#[serde(rename = "array_like")]`.
    #[must_use]
    pub fn with_structs_as_arrays(mut self, structs_as_arrays: bool) -> Self {
        self.options.structs_as_arrays = structs_as_arrays;
        self
    }

    /// Replaces the limits.
    #[must_use]
    pub fn with_limits(mut self, limits: Limits) -> Self {
        self.options.limits = limits;
        self
    }

    /// Encodes `value`.
    ///
    /// # Errors
    ///
    /// If the message would pass a limit, the dialect lacks a tensor's dtype, or the value's
    /// `Serialize` fails.
    pub fn encode<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<Message> {
        // Consecutive messages tend to be alike. The cap keeps a large one from inflating the next.
        let guess = self.last_header_bytes.min(1 << 20);
        self.encode_into(value, &mut Vec::with_capacity(guess + guess / 8 + 64))
    }

    /// Encodes `value`, with `buffer` as frame 0.
    ///
    /// The buffer is cleared first. On success its memory has moved into the message, from which
    /// [`Message::into_buffer`] takes it back.
    ///
    /// # Errors
    ///
    /// As for [`encode`](Self::encode). The buffer then keeps its memory, and is empty.
    pub fn encode_into<T: Serialize + ?Sized>(
        &mut self,
        value: &T,
        buffer: &mut Vec<u8>,
    ) -> Result<Message> {
        let mut serializer = Serializer::new(self.options, &mut self.scratch, mem::take(buffer));
        let outcome = value.serialize(&mut serializer).and_then(|()| serializer.check_limits(0));
        let (mut header, mut frames) = serializer.into_parts();
        if let Err(error) = outcome {
            header.clear();
            *buffer = header;
            return Err(error);
        }
        self.last_header_bytes = header.len();
        frames[0] = header.into();
        Ok(Message { frames })
    }
}

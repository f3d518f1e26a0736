//! Frames to values.

mod access;
mod deserializer;
mod native;
mod read;
mod state;

use std::marker::PhantomData;

use bytes::Bytes;
use serde::Deserialize;

use self::state::Deserializer;
use crate::error::{Error, ErrorKind, Result};
use crate::{Limits, Value, recognise};

/// Turns frames into values. It reads every [`Dialect`](crate::Dialect), and trusts no input.
///
/// A struct may come as a map or as an array. Fields that a newer peer has added are skipped, and
/// missing ones are `None` or their `#[serde(default)]`.
///
/// ```
/// use infermem_wire::{Decoder, Encoder};
///
/// #[derive(serde::Deserialize)]
/// struct Abort<'a> {
///     request_id: &'a str,
///     reason: Option<String>,
/// }
///
/// let message = Encoder::new().encode(&["req-7"])?;
/// let abort: Abort = Decoder::new().decode(&message)?;
/// assert_eq!((abort.request_id, abort.reason), ("req-7", None));
/// # Ok::<(), infermem_wire::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Decoder {
    limits: Limits,
}

impl Decoder {
    /// A decoder with the default [`Limits`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces the limits.
    #[must_use]
    pub fn with_limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Decodes a message from its frames. Tensors share the frames' memory.
    ///
    /// # Errors
    ///
    /// If the frames pass a limit, are malformed, or do not hold a `T`.
    pub fn decode<'de, T: Deserialize<'de>>(&self, frames: &'de [Bytes]) -> Result<T> {
        let (header, rest) = frames.split_first().ok_or(ErrorKind::NoFrames)?;
        let rest_bytes =
            rest.iter().fold(0u64, |sum, frame| sum.saturating_add(frame.len() as u64));
        self.limits.check(frames.len(), header.len(), rest_bytes)?;

        let mut deserializer = Deserializer::new(header, rest, self.limits.max_depth);
        let value = deserializer.located(PhantomData)?;
        let kind = match deserializer.reader.remaining() {
            // A struct may skip a field that has a frame, but a `Value` is the whole message.
            0 if recognise::same::<T, Value>() => {
                deserializer.unused_frame().map(|index| ErrorKind::UnusedFrame { index })
            }
            0 => None,
            len_bytes => Some(ErrorKind::TrailingBytes { len_bytes }),
        };
        kind.map_or(Ok(value), |kind| Err(Error::from(kind).at(deserializer.reader.position())))
    }
}

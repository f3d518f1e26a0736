//! An encoded message.

use std::ops::Deref;

use bytes::Bytes;
use smallvec::SmallVec;

pub(crate) type Frames = SmallVec<[Bytes; 4]>;

/// The frames of one message: the msgpack header, then the bytes of each large tensor.
///
/// It dereferences to `[Bytes]`, which is what a [`Decoder`](crate::Decoder) reads. Frames share
/// their memory and never change, so cloning is cheap and a send in flight is never overwritten.
///
/// ```
/// use infermem_wire::{Encoder, Tensor};
///
/// let message = Encoder::new().encode(&Tensor::from_vec(vec![0u32; 100], &[100])?)?;
/// let sizes: Vec<usize> = message.iter().map(|frame| frame.len()).collect();
/// assert_eq!(sizes, [11, 400]);
/// # Ok::<(), infermem_wire::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// Never empty.
    pub(crate) frames: Frames,
}

impl Message {
    /// The size of all frames together.
    pub fn len_bytes(&self) -> usize {
        self.iter().map(Bytes::len).sum()
    }

    /// The frames, for a transport that takes a vector.
    pub fn into_frames(self) -> Vec<Bytes> {
        self.frames.into_vec()
    }

    /// Takes back the buffer of frame 0, for the next
    /// [`encode_into`](crate::Encoder::encode_into).
    ///
    /// # Errors
    ///
    /// Hands the message back while something else shares that frame: a send in flight, or an
    /// inline tensor, binary or ext value decoded from it.
    #[expect(clippy::result_large_err, reason = "boxing would allocate on a path that is polled")]
    pub fn into_buffer(mut self) -> Result<Vec<u8>, Self> {
        if self.frames[0].is_unique() { Ok(self.frames.swap_remove(0).into()) } else { Err(self) }
    }
}

impl Deref for Message {
    type Target = [Bytes];

    fn deref(&self) -> &[Bytes] {
        &self.frames
    }
}

impl AsRef<[Bytes]> for Message {
    fn as_ref(&self) -> &[Bytes] {
        self
    }
}

impl<'a> IntoIterator for &'a Message {
    type Item = &'a Bytes;
    type IntoIter = std::slice::Iter<'a, Bytes>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

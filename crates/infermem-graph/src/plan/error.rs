use super::{MAX_BUFFERS, MAX_TOTAL_BYTES};

/// The result of planning.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why buffers could not be planned. `buffer` is an index into the lifetimes given.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A lifetime ends before it starts.
    #[error("buffer {buffer} ends at {upper}, before it starts at {lower}")]
    #[non_exhaustive]
    Reversed {
        /// The buffer.
        buffer: usize,
        /// When it starts.
        lower: u64,
        /// When it ends.
        upper: u64,
    },
    /// An alignment is not a power of two.
    #[error("buffer {buffer} has an alignment of {align_bytes} bytes, which is not a power of two")]
    #[non_exhaustive]
    BadAlignment {
        /// The buffer.
        buffer: usize,
        /// The alignment given.
        align_bytes: u64,
    },
    /// The sizes and the padding that they may need add up to more than [`MAX_TOTAL_BYTES`].
    #[error("buffer {buffer} takes the sum of sizes and padding past {MAX_TOTAL_BYTES} bytes")]
    #[non_exhaustive]
    Overflow {
        /// The first buffer at which the sum is too large.
        buffer: usize,
    },
    /// There are more than [`MAX_BUFFERS`] buffers.
    #[error("there are {num_buffers} buffers, and the most is {MAX_BUFFERS}")]
    #[non_exhaustive]
    TooManyBuffers {
        /// How many were given.
        num_buffers: usize,
    },
}

impl Error {
    /// The index of the buffer at fault, if one is.
    pub fn buffer(&self) -> Option<usize> {
        match *self {
            Self::Reversed { buffer, .. }
            | Self::BadAlignment { buffer, .. }
            | Self::Overflow { buffer } => Some(buffer),
            Self::TooManyBuffers { .. } => None,
        }
    }
}

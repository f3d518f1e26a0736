use super::Corruption;

/// The result of a call to the caching allocator.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call to the caching allocator failed. Every live buffer is as it was.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no room now, even with the cache given back.
    #[error(
        "out of memory for `{label}`: {requested_bytes} bytes requested, {live_bytes} live, \
         {cached_bytes} cached, and the largest free range is {largest_free_bytes}"
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// The label of the request.
        label: String,
        /// Its length.
        requested_bytes: usize,
        /// What live buffers have.
        live_bytes: usize,
        /// What is free, but shares a page or a segment with memory in use.
        cached_bytes: usize,
        /// The longest run of those bytes.
        largest_free_bytes: usize,
    },
    /// The request can never fit.
    #[error("{requested_bytes} bytes can never fit in an allocator of {capacity_bytes} bytes")]
    #[non_exhaustive]
    TooLarge {
        /// Its length, without padding or canaries.
        requested_bytes: usize,
        /// The limit, or the size of the device if that is less.
        capacity_bytes: usize,
    },
    /// The stream is of another device.
    #[error("the stream belongs to another device than the allocator")]
    ForeignStream,
    /// The buffer came from somewhere else.
    #[error("buffer `{label}` did not come from this allocator")]
    #[non_exhaustive]
    ForeignBuffer {
        /// Its label.
        label: String,
    },
    /// A graph would keep the buffer's address, and the allocator would not know.
    #[error("`{label}` is for a stream that is being captured with no arena of this allocator")]
    #[non_exhaustive]
    NoArena {
        /// The label of the request.
        label: String,
    },
    /// An arena serves one capture at a time, and a stream has one arena at a time.
    #[error("the arena, or another for the same stream, is open already")]
    AlreadyOpen,
    /// A check was asked of an allocator that has no canaries.
    #[error("the allocator was not built in checking mode")]
    NotChecking,
    /// Something wrote where it should not have.
    #[error("{first} ({count} damaged in all)")]
    #[non_exhaustive]
    Corrupted {
        /// The first damage that was found.
        first: Corruption,
        /// How many ranges were damaged.
        count: usize,
    },
    /// The device failed, and not for lack of memory.
    #[error(transparent)]
    Device(#[from] infermem_device::Error),
}

use super::Span;

/// The result of an allocation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why [`allocate`](super::OffsetAllocator::allocate) failed. The allocator is as it was before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No free range was found that holds the request.
    #[error("no room for {size} aligned to {align}: {free_size} of {capacity} are free")]
    #[non_exhaustive]
    NoRoom {
        /// The size asked for.
        size: u64,
        /// The alignment asked for.
        align: u64,
        /// The sum of the free ranges.
        free_size: u64,
        /// The size of the arena. A request above it cannot fit until the arena grows.
        capacity: u64,
    },
    /// The size was zero.
    #[error("cannot allocate a span of size 0")]
    ZeroSize,
    /// The alignment was not a power of two.
    #[error("the alignment {align} is not a power of two")]
    #[non_exhaustive]
    BadAlignment {
        /// The alignment asked for.
        align: u64,
    },
    /// As many spans are live as the allocator can track.
    #[error("the allocator already has its limit of {max_spans} live spans")]
    #[non_exhaustive]
    TooManySpans {
        /// The limit.
        max_spans: u32,
    },
}

/// A span was given to an allocator that it does not belong to. Here it is back.
#[derive(Debug, thiserror::Error)]
#[error("the span {:?} does not belong to this allocator", .0.range())]
pub struct ForeignSpan(pub Span);

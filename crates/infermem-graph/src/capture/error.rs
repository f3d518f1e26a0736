use infermem_device::BoxError;
use infermem_pool::caching;

/// The result of a call to a [`GraphCache`](super::GraphCache).
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a cache could not be built, or a forward pass captured or run. The cache still works.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A bucket has no rows.
    #[error("a bucket must have at least one row")]
    EmptyBucket,
    /// The graphs of one key would evict each other.
    #[error("`max_graphs` is {max_graphs}, which is less than the {num_buckets} buckets")]
    #[non_exhaustive]
    TooFewGraphs {
        /// The bound.
        max_graphs: usize,
        /// How many buckets there are.
        num_buckets: usize,
    },
    /// An input's buffer is too small for a bucket or a step.
    #[error("input `{input}` has {len_bytes} bytes, and {num_rows} rows need {needed_bytes}")]
    #[non_exhaustive]
    InputTooSmall {
        /// The label of its buffer.
        input: String,
        /// That buffer's length.
        len_bytes: usize,
        /// The rows of the bucket or the step.
        num_rows: usize,
        /// What they need.
        needed_bytes: usize,
    },
    /// Writing an input would change another, or the source of one.
    #[error("input `{input}` overlaps `{other}`")]
    #[non_exhaustive]
    Aliased {
        /// The label of the input's buffer.
        input: String,
        /// The label of the other.
        other: String,
    },
    /// A step must give every input once, or the graph would read an earlier step's rows.
    #[error("input `{input}` was given {count} times, and each step must give it once")]
    #[non_exhaustive]
    NotFedOnce {
        /// The label of its buffer.
        input: String,
        /// How often the step has it.
        count: usize,
    },
    /// A step gives an input that the cache was not built with.
    #[error("`{input}` is not an input of this cache")]
    #[non_exhaustive]
    UnknownInput {
        /// The label of its buffer.
        input: String,
    },
    /// An input was given more or fewer rows than the step has, or a ragged one more than fit.
    #[error(
        "input `{input}` was given {given_bytes} bytes, and a step of {num_rows} has {needed_bytes}"
    )]
    #[non_exhaustive]
    WrongLength {
        /// The label of its buffer.
        input: String,
        /// What was given.
        given_bytes: usize,
        /// The rows of the step.
        num_rows: usize,
        /// Their length.
        needed_bytes: usize,
    },
    /// Offsets are padded with their last value, which the host must know.
    #[error("input `{input}` holds offsets, which must be uploaded rather than copied")]
    #[non_exhaustive]
    CopiedOffsets {
        /// The label of its buffer.
        input: String,
    },
    /// An output was fed back after another graph had overwritten it.
    #[error(
        "`{output}` is fed to `{input}`, but another graph has run since the one that wrote it"
    )]
    #[non_exhaustive]
    StaleOutput {
        /// The label of the input's buffer.
        input: String,
        /// The label of the output.
        output: String,
    },
    /// In checking mode, a replay gave other bytes than eager execution. The replay's are in place.
    #[error("the graph of {num_rows} rows and eager execution differ at byte {offset_bytes} of {}",
        state.as_ref().map_or("the output".into(), |label| format!("`{label}`")))]
    #[non_exhaustive]
    Mismatch {
        /// The rows of the bucket.
        num_rows: usize,
        /// The label of the state or input that differs, or `None` if it is the output.
        state: Option<String>,
        /// The first byte that differs.
        offset_bytes: usize,
    },
    /// In strict mode, a graph copies from or to host memory that may be gone by the next replay.
    #[error(
        "the graph of {num_rows} rows copies {len_bytes} bytes of pageable host memory, which may \
         be freed before a replay: use an input or pinned memory, or with candle hold \
         `enable_cuda_graph_htod_cache`"
    )]
    #[non_exhaustive]
    PageableCopy {
        /// The rows of the bucket.
        num_rows: usize,
        /// The length of one such copy.
        len_bytes: usize,
    },
    /// In strict mode, a graph leaves memory of the driver allocated, which no other graph can use.
    #[error(
        "the graph of {num_rows} rows leaves {num_allocations} of the driver's allocations \
         unfreed: copy its result out with `copy_results`"
    )]
    #[non_exhaustive]
    Unfreed {
        /// The rows of the bucket.
        num_rows: usize,
        /// How many allocations are left.
        num_allocations: usize,
    },
    /// The forward pass failed, or the function that reads its output in checking mode.
    #[error("the forward pass failed: {0}")]
    Forward(BoxError),
    /// The allocator failed.
    #[error(transparent)]
    Allocator(#[from] caching::Error),
    /// The device failed, or refused the capture.
    #[error(transparent)]
    Device(#[from] infermem_device::Error),
}

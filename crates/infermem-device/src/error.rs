use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use infermem_dtype::DType;

use crate::{Access, MemoryType};

/// The result of a device operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error, as host functions return it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why a device operation failed.
///
/// A back end builds the variants that are not marked `non_exhaustive`, turns a host function's
/// panic into one with [`from_panic`](Self::from_panic), and reports anything else as
/// [`Backend`](Self::Backend).
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The memory is not there now, but may be once something is freed.
    #[error("out of memory: {requested_bytes} bytes requested, {free_bytes} free")]
    OutOfMemory {
        /// What the allocation needs.
        requested_bytes: usize,
        /// What was left.
        free_bytes: usize,
    },
    /// The allocation can never succeed on this device.
    #[error("{requested_bytes} bytes can never fit in a device of {capacity_bytes} bytes")]
    TooLarge {
        /// What the allocation needs.
        requested_bytes: usize,
        /// What the device has in all.
        capacity_bytes: usize,
    },
    /// A size in bytes does not fit in `usize`.
    #[error("the size of {count} items of {item_bytes} bytes overflows")]
    SizeOverflow {
        /// The number of elements or rows.
        count: usize,
        /// The size of each.
        item_bytes: usize,
    },
    /// A range is reversed or reaches past the end of a buffer. The unit is that of the call.
    #[error("range {start}..{end} is out of bounds for a length of {len}")]
    OutOfBounds {
        /// The start of the range.
        start: usize,
        /// The end of the range, capped at `usize::MAX`.
        end: usize,
        /// The length of the buffer.
        len: usize,
    },
    /// A buffer is misaligned for an element type, or does not hold a whole number of elements.
    #[error("{len_bytes} bytes at {address:#x} are not whole, aligned {dtype} elements")]
    #[non_exhaustive]
    BadCast {
        /// The address of the buffer.
        address: usize,
        /// The length of the buffer.
        len_bytes: usize,
        /// The type asked for.
        dtype: DType,
    },
    /// The source and destination of a copy overlap.
    #[error("copy {index} of {len_bytes} bytes overlaps its own source")]
    #[non_exhaustive]
    OverlappingCopy {
        /// The copy's place in its batch.
        index: usize,
        /// The length of the copy.
        len_bytes: usize,
    },
    /// Two buffers of one operation overlap, and one of them is written.
    #[error("buffers {first} and {second} overlap, and one of them is written")]
    #[non_exhaustive]
    Aliased {
        /// The place of the earlier buffer.
        first: usize,
        /// The place of the later buffer.
        second: usize,
    },
    /// More buffers were given to [`with_views`](crate::with_views) than it takes.
    #[error("{count} buffers were given, and the most is {max}")]
    #[non_exhaustive]
    TooManyViews {
        /// How many were given.
        count: usize,
        /// The limit.
        max: usize,
    },
    /// A view does not exist, was declared with the other access, or is mutable and already taken.
    #[error("no {access} view of buffer {index} is available")]
    #[non_exhaustive]
    NoSuchView {
        /// The place of the buffer.
        index: usize,
        /// The access asked for.
        access: Access,
    },
    /// The back end does not lend this memory to the host as a slice.
    #[error("this device's {memory_type} memory cannot be viewed from the host")]
    NotMappable {
        /// The type of the memory.
        memory_type: MemoryType,
    },
    /// A region to adopt starts at null or runs past the end of the address space.
    #[error("{len_bytes} bytes at {address:#x} are not a valid region")]
    BadRegion {
        /// The address given.
        address: usize,
        /// The length given.
        len_bytes: usize,
    },
    /// A range to map or unmap does not start and end between pages.
    #[error("range {start}..{end} is not whole pages of {page_bytes} bytes")]
    #[non_exhaustive]
    NotWholePages {
        /// The start of the range, in bytes.
        start: usize,
        /// The end of the range, in bytes.
        end: usize,
        /// The size of a page.
        page_bytes: usize,
    },
    /// A buffer was asked for over a page that is not mapped.
    #[error("the page at offset {offset_bytes} is not mapped")]
    #[non_exhaustive]
    NotMapped {
        /// Where the first such page starts in its reservation.
        offset_bytes: usize,
    },
    /// A page cannot be unmapped while a buffer or queued work uses it.
    #[error("the page at offset {offset_bytes} is still in use")]
    #[non_exhaustive]
    PageInUse {
        /// Where the first such page starts in its reservation.
        offset_bytes: usize,
    },
    /// The CUDA driver is not installed, or lacks a function that every version has.
    #[error("no usable CUDA driver: {cause}")]
    #[non_exhaustive]
    NoDriver {
        /// What the system's loader said.
        cause: String,
    },
    /// The CUDA driver is too old. Versions are 1000 × major + 10 × minor.
    #[error(
        "the driver supports CUDA {}.{}, and {}.{} is needed",
        version / 1000, version % 1000 / 10, min_version / 1000, min_version % 1000 / 10
    )]
    #[non_exhaustive]
    OldDriver {
        /// The version of CUDA that the driver supports.
        version: u32,
        /// The oldest that will do.
        min_version: u32,
    },
    /// The driver has no device of this number.
    #[error("there is no CUDA device {ordinal}: the driver sees {num_devices}")]
    #[non_exhaustive]
    NoDevice {
        /// The device asked for.
        ordinal: usize,
        /// How many there are.
        num_devices: usize,
    },
    /// A stream or memory to adopt is of another context than the device.
    #[error("the stream or memory to adopt belongs to another context than the device")]
    ForeignContext,
    /// A buffer belongs to another device than the stream.
    #[error("buffer `{label}` belongs to another device")]
    #[non_exhaustive]
    ForeignBuffer {
        /// The buffer's label.
        label: Arc<str>,
    },
    /// An event belongs to another device than the stream.
    #[error("the event belongs to another device")]
    ForeignEvent,
    /// A kernel belongs to another device than the stream or the graph.
    #[error("kernel `{kernel}` belongs to another device")]
    #[non_exhaustive]
    ForeignKernel {
        /// The kernel's name.
        kernel: Arc<str>,
    },
    /// A graph belongs to another device than the stream.
    #[error("the graph belongs to another device")]
    ForeignGraph,
    /// A kernel was given too few or too many arguments.
    #[error("kernel `{kernel}` takes {num_params} arguments, and was given {num_args}")]
    #[non_exhaustive]
    ArgCount {
        /// The kernel's name.
        kernel: Arc<str>,
        /// How many it takes.
        num_params: usize,
        /// How many it was given.
        num_args: usize,
    },
    /// An argument of a kernel is not the size of its parameter.
    #[error("argument {index} of kernel `{kernel}` has {arg_bytes} bytes, and needs {param_bytes}")]
    #[non_exhaustive]
    ArgSize {
        /// The kernel's name.
        kernel: Arc<str>,
        /// The argument's place.
        index: usize,
        /// The size of the parameter.
        param_bytes: usize,
        /// The size of the argument.
        arg_bytes: usize,
    },
    /// A dimension of a launch is zero, or is more than any GPU takes.
    #[error("kernel `{kernel}` cannot be launched as {grid:?} blocks of {block:?} threads")]
    #[non_exhaustive]
    BadDims {
        /// The kernel's name.
        kernel: Arc<str>,
        /// The blocks asked for.
        grid: [u32; 3],
        /// The threads asked for in each.
        block: [u32; 3],
    },
    /// A graph has no node of this number. Those of a captured graph have none.
    #[error("there is no node {index} in a graph of {num_nodes}")]
    #[non_exhaustive]
    NoSuchNode {
        /// The node asked for.
        index: usize,
        /// How many there are.
        num_nodes: usize,
    },
    /// This cannot be part of a graph, or would break a capture. The capture goes on.
    #[error("{operation} is not possible while a graph is being captured")]
    #[non_exhaustive]
    Capturing {
        /// What was asked.
        operation: &'static str,
    },
    /// A host function or view asked to wait for something that it may itself be holding up.
    #[error("a host function cannot wait for its own stream, nor a view for a stream or a buffer")]
    WouldDeadlock,
    /// A host function returned this error.
    #[error("host function failed: {0}")]
    HostFunction(Arc<dyn std::error::Error + Send + Sync>),
    /// A host function panicked.
    #[error("host function panicked: {message}")]
    #[non_exhaustive]
    Panicked {
        /// The panic's message.
        message: String,
    },
    /// The back end or the stream cannot do this.
    #[error("{operation} is not supported")]
    Unsupported {
        /// What was asked.
        operation: &'static str,
    },
    /// [`Faulty`](crate::Faulty) failed this operation, as it was told to.
    #[error("injected failure in {operation}")]
    Injected {
        /// The operation that was failed.
        operation: &'static str,
    },
    /// The driver or the operating system refused.
    #[error("{operation} failed: {cause}")]
    Backend {
        /// What was asked.
        operation: &'static str,
        /// Its error.
        cause: Arc<dyn std::error::Error + Send + Sync>,
    },
}

impl Error {
    /// Describes a payload caught by [`std::panic::catch_unwind`] as [`Panicked`](Self::Panicked).
    pub fn from_panic(payload: &(dyn std::any::Any + Send)) -> Self {
        let text = payload.downcast_ref::<&str>().copied();
        let text = text.or_else(|| payload.downcast_ref::<String>().map(String::as_str));
        Self::Panicked { message: text.unwrap_or("no message").to_owned() }
    }
}

pub(crate) fn checked_size(count: usize, item_bytes: usize) -> Result<usize> {
    count.checked_mul(item_bytes).ok_or(Error::SizeOverflow { count, item_bytes })
}

/// Turns a panic into an error. What `work` owns is dropped inside, since that can panic too.
pub(crate) fn catch_panic(work: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| Err(Error::from_panic(&*payload)))
}

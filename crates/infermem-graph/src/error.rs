use std::ops::Range;

use crate::{ArgKind, KernelError};

/// The result of recording or executing graphs.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why launches could not be recorded, updated or executed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An update names a launch that was not recorded.
    #[error("launch {launch} is out of range: {num_launches} were recorded")]
    NoSuchLaunch {
        /// The index given.
        launch: usize,
        /// How many there are.
        num_launches: usize,
    },
    /// An update names an argument that the launch does not have.
    #[error("launch {launch} has no argument {position}: it has {num_args}")]
    NoSuchArg {
        /// The launch.
        launch: usize,
        /// The position given.
        position: usize,
        /// How many there are.
        num_args: usize,
    },
    /// An update's value is of another kind than the recorded one.
    #[error("argument {position} of launch {launch} is {recorded}, but the update is {given}")]
    WrongKind {
        /// The launch.
        launch: usize,
        /// The argument.
        position: usize,
        /// What was recorded.
        recorded: ArgKind,
        /// What the update holds.
        given: ArgKind,
    },
    /// An update's buffer is shorter than the recorded one.
    #[error("argument {position} of launch {launch} needs {min_bytes} bytes, but got {len_bytes}")]
    BufferTooSmall {
        /// The launch.
        launch: usize,
        /// The argument.
        position: usize,
        /// The length of the recorded buffer.
        min_bytes: usize,
        /// The length of the new one.
        len_bytes: usize,
    },
    /// Two buffers of one launch overlap, and one of them is written.
    #[error("arguments {first} and {second} of launch {launch} overlap, and one is written")]
    Aliased {
        /// The launch.
        launch: usize,
        /// The earlier argument.
        first: usize,
        /// The later argument.
        second: usize,
    },
    /// The back end cannot use a buffer, such as one of another device.
    #[error("argument {position} of launch {launch} cannot be used: {cause}")]
    BadBuffer {
        /// The launch.
        launch: usize,
        /// The argument.
        position: usize,
        /// The back end's reason.
        cause: infermem_device::Error,
    },
    /// A launch has more than [`MAX_ARGS`](crate::MAX_ARGS) arguments.
    #[error("launch {launch} has {num_args} arguments, and the most is {}", crate::MAX_ARGS)]
    TooManyArgs {
        /// The launch.
        launch: usize,
        /// How many it has.
        num_args: usize,
    },
    /// The back end could not create a graph.
    #[error("cannot create the graph of launches {launches:?}: {cause}")]
    Create {
        /// The graph's launches.
        launches: Range<usize>,
        /// The back end's reason.
        cause: infermem_device::Error,
    },
    /// The back end could not update a node.
    #[error("cannot update launch {launch}: {cause}")]
    Update {
        /// The launch.
        launch: usize,
        /// The back end's reason.
        cause: infermem_device::Error,
    },
    /// A graph could not be launched, or failed on an inline stream.
    #[error("the graph of launches {launches:?} failed: {cause}")]
    Execute {
        /// The graph's launches.
        launches: Range<usize>,
        /// The back end's reason.
        cause: infermem_device::Error,
    },
}

impl Error {
    /// The host kernel's failure behind this error, if that is what it is.
    pub fn kernel_error(&self) -> Option<&KernelError> {
        match self {
            Self::Execute { cause, .. } => KernelError::find(cause),
            _ => None,
        }
    }
}

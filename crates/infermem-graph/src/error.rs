use std::ops::Range;

use crate::plan;
use crate::{ArgKind, KernelError};

/// The result of recording or executing graphs.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why launches could not be recorded, updated or executed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An update names a launch that was not recorded.
    #[error("launch {launch} is out of range: {num_launches} were recorded")]
    #[non_exhaustive]
    NoSuchLaunch {
        /// The index given.
        launch: usize,
        /// How many there are.
        num_launches: usize,
    },
    /// An update names an argument that the launch does not have.
    #[error("launch {launch} has no argument {position}: it has {num_args}")]
    #[non_exhaustive]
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
    #[non_exhaustive]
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
    /// A buffer is shorter than the recorded one, or than its copy or memset.
    #[error("argument {position} of launch {launch} needs {min_bytes} bytes, but got {len_bytes}")]
    #[non_exhaustive]
    BufferTooSmall {
        /// The launch.
        launch: usize,
        /// The argument.
        position: usize,
        /// The length that it needs.
        min_bytes: usize,
        /// The length that it has.
        len_bytes: usize,
    },
    /// Two buffers of one launch overlap, and one of them is written.
    #[error("arguments {first} and {second} of launch {launch} overlap, and one is written")]
    #[non_exhaustive]
    Aliased {
        /// The launch.
        launch: usize,
        /// The earlier argument.
        first: usize,
        /// The later argument.
        second: usize,
    },
    /// After an update, two launches that may run at the same time would share written bytes.
    #[error(
        "argument {position} of launch {launch} would overlap argument {other_position} of launch \
         {other_launch}, and one is written, but no edge orders them: record them with \
         overlapping buffers, or in order"
    )]
    #[non_exhaustive]
    Unordered {
        /// The updated launch.
        launch: usize,
        /// Its argument.
        position: usize,
        /// The launch that it would race with.
        other_launch: usize,
        /// That launch's argument.
        other_position: usize,
    },
    /// A copy or a memset does not have its two arguments, or the back end cannot run a launch.
    #[error("launch {launch} cannot be recorded: {cause}")]
    #[non_exhaustive]
    BadLaunch {
        /// The launch.
        launch: usize,
        /// The reason.
        cause: infermem_device::Error,
    },
    /// The back end cannot run a launch with its new values.
    #[error("launch {launch} cannot take its update: {cause}")]
    #[non_exhaustive]
    BadUpdate {
        /// The launch.
        launch: usize,
        /// The back end's reason.
        cause: infermem_device::Error,
    },
    /// A partition would make graphs of no launches.
    #[error("a partition's graphs cannot have a length of 0")]
    EmptyPartition,
    /// An intermediate is read before any launch has written it.
    #[error(
        "argument {position} of launch {launch} reads an intermediate that nothing has written"
    )]
    #[non_exhaustive]
    Unwritten {
        /// The launch.
        launch: usize,
        /// The argument.
        position: usize,
    },
    /// A launch has an intermediate that the [`ArenaPlan`](crate::ArenaPlan) was not made for.
    #[error("argument {position} of launch {launch} is an intermediate that is not in the plan")]
    #[non_exhaustive]
    Unplanned {
        /// The launch.
        launch: usize,
        /// The argument.
        position: usize,
    },
    /// The intermediates could not be planned.
    #[error("cannot plan the intermediates: {0}")]
    Plan(plan::Error),
    /// The intermediates' arena could not be allocated, or the one given is too small or misaligned.
    #[error("no arena of {arena_bytes} bytes for the intermediates: {cause}")]
    #[non_exhaustive]
    Arena {
        /// The size that they need.
        arena_bytes: usize,
        /// The device's reason.
        cause: infermem_device::Error,
    },
    /// In the checking mode, replay and eager execution gave different bytes.
    #[error(
        "replay differs from eager execution at byte {offset_bytes} of argument {position} of \
         launch {launch}, its last writer"
    )]
    #[non_exhaustive]
    Mismatch {
        /// The last launch that writes the byte.
        launch: usize,
        /// The argument through which it does.
        position: usize,
        /// Where the byte is in that argument.
        offset_bytes: usize,
    },
    /// The checking mode could not save, restore or read the written buffers.
    #[error("cannot compare replay with eager execution: {0}")]
    Check(infermem_device::Error),
    /// The back end cannot use a buffer, such as one of another device.
    #[error("argument {position} of launch {launch} cannot be used: {cause}")]
    #[non_exhaustive]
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
    #[non_exhaustive]
    TooManyArgs {
        /// The launch.
        launch: usize,
        /// How many it has.
        num_args: usize,
    },
    /// The back end could not create a graph.
    #[error("cannot create the graph of launches {launches:?}: {cause}")]
    #[non_exhaustive]
    Create {
        /// The graph's launches.
        launches: Range<usize>,
        /// The back end's reason.
        cause: infermem_device::Error,
    },
    /// The back end could not update a node.
    #[error("cannot update launch {launch}: {cause}")]
    #[non_exhaustive]
    Update {
        /// The launch.
        launch: usize,
        /// The back end's reason.
        cause: infermem_device::Error,
    },
    /// A graph or an eager launch could not be launched, or failed on an inline stream.
    #[error("launches {launches:?} failed: {cause}")]
    #[non_exhaustive]
    Execute {
        /// The graph's launches, or the eager one.
        launches: Range<usize>,
        /// The back end's reason.
        cause: infermem_device::Error,
    },
}

impl Error {
    /// The host kernel's failure behind this error, if that is what it is.
    pub fn kernel_error(&self) -> Option<&KernelError> {
        match self {
            Self::Execute { cause, .. } | Self::Check(cause) => KernelError::find(cause),
            _ => None,
        }
    }
}

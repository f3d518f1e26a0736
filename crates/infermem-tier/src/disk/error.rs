use std::io;
use std::path::PathBuf;

/// Why a [`DiskStore`](crate::DiskStore) could not be opened, or failed. Its calls as a
/// [`Store`](crate::Store) wrap this in [`Error::Store`](crate::Error::Store).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DiskError {
    /// Another store has the folder open.
    #[error("{dir:?} is in use by another disk store, in this process or another")]
    #[non_exhaustive]
    InUse {
        /// The folder.
        dir: PathBuf,
    },
    /// The folder has a file of a format that this version does not know. Nothing was changed.
    #[error("{path:?} is of format {version}, but this version of infermem knows only format 1")]
    #[non_exhaustive]
    UnknownFormat {
        /// The file.
        path: PathBuf,
        /// Its format.
        version: u32,
    },
    /// A block can never be stored, for the budget or for the format's limit of 1 GiB.
    #[error("a block of {block_bytes} bytes is not within the 1 to {max_bytes} that fit on disk")]
    #[non_exhaustive]
    BlockSize {
        /// Its size.
        block_bytes: u64,
        /// The largest that fits.
        max_bytes: u64,
    },
    /// The file system failed.
    #[error("cannot {action} {path:?}: {cause}")]
    #[non_exhaustive]
    Io {
        /// What was tried, as a verb.
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
}

impl DiskError {
    pub(super) fn io(action: &'static str, path: impl Into<PathBuf>, cause: io::Error) -> Self {
        Self::Io { action, path: path.into(), cause }
    }
}

impl From<DiskError> for crate::Error {
    fn from(error: DiskError) -> Self {
        Self::store(error)
    }
}

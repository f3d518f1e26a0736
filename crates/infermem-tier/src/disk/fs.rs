//! All that the store asks of a file system, so that tests can fail each call.

use std::fs::{self, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::DiskError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    /// To read and write a file that exists.
    Write,
    /// As `Write`, but the name must be free.
    Create,
}

pub(super) trait Folder: Send + Sync {
    fn path(&self) -> &Path;
    /// The names of its regular files.
    fn list(&self) -> io::Result<Vec<String>>;
    /// Never follows a symbolic link.
    fn open(&self, name: &str, access: Access) -> io::Result<Box<dyn File>>;
    fn sync(&self) -> io::Result<()>;
}

pub(super) trait File: Send + Sync {
    fn len_bytes(&self) -> io::Result<u64>;
    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;
    /// After an error, any part may have been written.
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    fn truncate(&self, len_bytes: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    /// Takes away every permission of others than its owner.
    fn make_private(&self) -> io::Result<()>;
    /// Whether the name that it was opened by still leads to it.
    fn has_name(&self) -> io::Result<bool>;
    /// Removes that name, unless it has passed to another file.
    fn remove(&self) -> io::Result<()>;
}

/// A real folder, locked. Names are relative to its descriptor, so they outlast a change of the
/// working directory, and cannot lead into another folder that has taken its path.
pub(super) struct LockedFolder {
    path: PathBuf,
    dir: Arc<fs::File>,
}

impl LockedFolder {
    pub(super) fn open(path: &Path) -> Result<Self, DiskError> {
        create_dirs(path).map_err(|cause| DiskError::io("create the folder", path, cause))?;
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let dir = rustix::fs::open(path, flags, Mode::empty())
            .map(fs::File::from)
            .map_err(|cause| DiskError::io("open the folder", path, cause.into()))?;
        // The kernel ends the lock with the process, so none is ever stale.
        match dir.try_lock() {
            Ok(()) => Ok(Self { path: path.into(), dir: dir.into() }),
            Err(TryLockError::WouldBlock) => Err(DiskError::InUse { dir: path.into() }),
            Err(TryLockError::Error(cause)) => Err(DiskError::io("lock", path, cause)),
        }
    }
}

impl Drop for LockedFolder {
    fn drop(&mut self) {
        // Closing is not enough while a child that is being spawned shares the descriptor.
        self.dir
            .unlock()
            .unwrap_or_else(|error| tracing::warn!(%error, "cannot unlock a disk store"));
    }
}

fn create_dirs(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let num_missing = path.ancestors().take_while(|dir| !dir.exists()).count();
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
    let mut parents = path.ancestors().skip(1).take(num_missing);
    parents.try_for_each(|parent| fs::File::open(parent)?.sync_all())
}

impl Folder for LockedFolder {
    fn path(&self) -> &Path {
        &self.path
    }

    fn list(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in rustix::fs::Dir::read_from(&self.dir)? {
            let entry = entry?;
            let Ok(name) = entry.file_name().to_str() else { continue };
            let file_type = match entry.file_type() {
                FileType::Unknown => rustix::fs::statat(&self.dir, name, AtFlags::SYMLINK_NOFOLLOW)
                    .map_or(FileType::Unknown, |stat| FileType::from_raw_mode(stat.st_mode)),
                known => known,
            };
            if file_type == FileType::RegularFile {
                names.push(name.to_owned());
            }
        }
        Ok(names)
    }

    fn open(&self, name: &str, access: Access) -> io::Result<Box<dyn File>> {
        let flags = match access {
            Access::Read => OFlags::RDONLY,
            Access::Write => OFlags::RDWR,
            Access::Create => OFlags::RDWR | OFlags::CREATE | OFlags::EXCL,
        };
        // Without `NONBLOCK`, a pipe that has taken the name would hang this.
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&self.dir, name, flags, Mode::RUSR | Mode::WUSR)?.into();
        Ok(Box::new(NamedFile { dir: Arc::clone(&self.dir), name: name.to_owned(), file }))
    }

    fn sync(&self) -> io::Result<()> {
        self.dir.sync_all()
    }
}

struct NamedFile {
    dir: Arc<fs::File>,
    name: String,
    file: fs::File,
}

impl File for NamedFile {
    fn len_bytes(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(bytes, offset)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    fn truncate(&self, len_bytes: u64) -> io::Result<()> {
        self.file.set_len(len_bytes)
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn make_private(&self) -> io::Result<()> {
        if self.file.metadata()?.mode() & 0o077 == 0 {
            return Ok(());
        }
        self.file.set_permissions(fs::Permissions::from_mode(0o600))
    }

    fn has_name(&self) -> io::Result<bool> {
        // No other file can get this inode while it is open.
        let ours = rustix::fs::fstat(&self.file)?;
        match rustix::fs::statat(&self.dir, &self.name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(named) => Ok((named.st_dev, named.st_ino) == (ours.st_dev, ours.st_ino)),
            Err(Errno::NOENT) => Ok(false),
            Err(cause) => Err(cause.into()),
        }
    }

    fn remove(&self) -> io::Result<()> {
        if self.has_name()? {
            rustix::fs::unlinkat(&self.dir, &self.name, AtFlags::empty())?;
        }
        Ok(())
    }
}

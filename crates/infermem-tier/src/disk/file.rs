//! One file of slots.

use std::io;
use std::path::PathBuf;

use super::format::{CELL_BYTES, Cell, Entry, FileName, GROUP_SLOTS, TABLE_BYTES};
use super::fs::{Access, File, Folder};
use super::{DiskError, DiskResult};

/// Larger reads make the kernel's readahead erratic when two threads read one file.
const MAX_READ_BYTES: usize = 512 << 10;

pub(super) struct SlotFile {
    pub(super) name: FileName,
    path: PathBuf,
    file: Box<dyn File>,
}

impl SlotFile {
    pub(super) fn open(folder: &dyn Folder, name: FileName, access: Access) -> DiskResult<Self> {
        let path = folder.path().join(name.to_string());
        let action = if access == Access::Create { "create" } else { "open" };
        match folder.open(&name.to_string(), access) {
            Ok(file) => Ok(Self { name, path, file }),
            Err(cause) => Err(DiskError::io(action, path, cause)),
        }
    }

    /// Creates a file with the first name that is free. Its header and its name are durable before
    /// it grows, so no crash leaves a large file that cannot be told from a stranger's.
    pub(super) fn create(folder: &dyn Folder, block_bytes: u64) -> DiskResult<Self> {
        let mut name = FileName { block_bytes, number: 0 };
        let file = loop {
            match Self::open(folder, name, Access::Create) {
                Err(DiskError::Io { cause, .. })
                    if cause.kind() == io::ErrorKind::AlreadyExists =>
                {
                    name.number += 1;
                }
                outcome => break outcome?,
            }
        };
        let outcome = file.write(0, &name.header()).and_then(|()| file.sync());
        outcome.and_then(|()| sync_folder(folder)).inspect_err(|_| {
            file.remove()
                .unwrap_or_else(|error| tracing::warn!(%error, "cannot delete a half-made file"));
        })?;
        Ok(file)
    }

    /// Whether a store wrote it under this name. Any one cell of its first two tables proves that.
    pub(super) fn is_ours(&self) -> DiskResult<bool> {
        let len_bytes = self.len_bytes()?;
        let proves = |first_slot| {
            let (header, entries) = self.read_table(first_slot, len_bytes)?;
            Ok(header == self.name.header() || !entries.is_empty())
        };
        match proves(0) {
            Ok(true) => Ok(true),
            first => proves(GROUP_SLOTS).and_then(|second| if second { Ok(true) } else { first }),
        }
    }

    /// The header and the valid entries, with their slots, of the group that starts at `first_slot`.
    pub(super) fn read_table(
        &self,
        first_slot: usize,
        len_bytes: u64,
    ) -> DiskResult<(Cell, Vec<(usize, Entry)>)> {
        let (mut cells, offset) =
            ([[0; CELL_BYTES]; 1 + GROUP_SLOTS], self.name.table_offset(first_slot));
        let present = len_bytes.saturating_sub(offset).min(TABLE_BYTES) as usize;
        self.call("read", |file| file.read(offset, &mut cells.as_flattened_mut()[..present]))?;
        let decode = |(slot, cell)| Some((slot, self.name.decode(slot, cell)?));
        Ok((cells[0], (first_slot..).zip(&cells[1..]).filter_map(decode).collect()))
    }

    /// Fills `bytes` from a slot, and tells whether they are those of `entry`.
    pub(super) fn read_block(
        &self,
        slot: usize,
        entry: &Entry,
        bytes: &mut [u8],
    ) -> DiskResult<bool> {
        let read = |file: &dyn File, bytes: &mut [u8]| {
            let offsets = (self.name.block_offset(slot)..).step_by(MAX_READ_BYTES);
            let mut parts = offsets.zip(bytes.chunks_mut(MAX_READ_BYTES));
            parts.try_for_each(|(offset, part)| file.read(offset, part))
        };
        self.call("read", |file| match read(file, bytes) {
            Ok(()) => Ok(entry.key.checksum(bytes) == entry.checksum),
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
            Err(cause) => Err(cause),
        })
    }

    /// Room to read one block into.
    pub(super) fn new_buffer(&self) -> DiskResult<Vec<u8>> {
        let (mut bytes, len) = (Vec::new(), self.name.block_bytes as usize);
        self.call("read", |_| Ok(bytes.try_reserve_exact(len)?))?;
        bytes.resize(len, 0);
        Ok(bytes)
    }

    /// Replaces a slot's bytes, and leaves it with no entry.
    pub(super) fn write_block(&self, slot: usize, bytes: &[u8]) -> DiskResult<()> {
        if slot.is_multiple_of(GROUP_SLOTS) {
            self.write(self.name.table_offset(slot), &self.name.header())?;
        }
        self.erase_entry(slot)?;
        self.write(self.name.block_offset(slot), bytes)
    }

    pub(super) fn write_entry(&self, slot: usize, entry: &Entry) -> DiskResult<()> {
        self.write(self.name.entry_offset(slot), &self.name.encode(slot, entry))
    }

    pub(super) fn erase_entry(&self, slot: usize) -> DiskResult<()> {
        self.write(self.name.entry_offset(slot), &[0; CELL_BYTES])
    }

    pub(super) fn len_bytes(&self) -> DiskResult<u64> {
        self.call("measure", |file| file.len_bytes())
    }

    pub(super) fn truncate(&self, num_slots: usize) -> DiskResult<()> {
        self.call("truncate", |file| file.truncate(self.name.len_bytes(num_slots)))
    }

    pub(super) fn sync(&self) -> DiskResult<()> {
        self.call("sync", |file| file.sync())
    }

    pub(super) fn make_private(&self) -> DiskResult<()> {
        self.call("restrict the permissions of", |file| file.make_private())
    }

    pub(super) fn has_name(&self) -> DiskResult<bool> {
        self.call("find", |file| file.has_name())
    }

    /// The error for a file that has lost its name.
    pub(super) fn gone(&self) -> DiskError {
        let cause = io::Error::new(io::ErrorKind::NotFound, "it was deleted or replaced");
        DiskError::io("sync", &self.path, cause)
    }

    pub(super) fn remove(&self) -> DiskResult<()> {
        self.call("delete", |file| file.remove())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> DiskResult<()> {
        self.call("write", |file| file.write(offset, bytes))
    }

    fn call<T>(
        &self,
        action: &'static str,
        call: impl FnOnce(&dyn File) -> io::Result<T>,
    ) -> DiskResult<T> {
        call(&*self.file).map_err(|cause| DiskError::io(action, &self.path, cause))
    }
}

pub(super) fn sync_folder(folder: &dyn Folder) -> DiskResult<()> {
    folder.sync().map_err(|cause| DiskError::io("sync", folder.path(), cause))
}

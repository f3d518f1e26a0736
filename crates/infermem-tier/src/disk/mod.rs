//! Blocks in a folder.
//!
//! Each size of block has one file of equal slots (see `format`). An in-memory `Index` maps keys to
//! slots in LRU order, and is rebuilt from the files' tables on opening. One `Writer` at a time
//! changes the folder. Readers hold no lock during I/O: if the writer reuses a slot under them, the
//! checksum fails and they look the key up again.

mod error;
mod file;
mod format;
mod fs;
mod index;
mod open;
mod room;
#[cfg(test)]
mod tests;
mod writer;

use std::fmt;
use std::path::Path;
use std::sync::Mutex;

pub use self::error::DiskError;
use self::fs::{Folder, LockedFolder};
use self::index::Index;
use self::writer::{Writer, WriterState};
use crate::{Block, BlockPool, Key, Medium, Result, Store, lock};

/// Each size of block has one file, which stays open.
const MAX_FILES: usize = 32;

type DiskResult<T> = Result<T, DiskError>;

/// A store in a folder, which outlives its process and evicts the block used longest ago.
///
/// ```
/// use infermem_device::Device;
/// use infermem_tier::{BlockPool, DiskStore, Namespace, Store};
///
/// # let dir = tempfile::tempdir()?;
/// let key = Namespace::new([&b"my model"[..]]).key(&[7; 32], 0, 0);
/// let block = BlockPool::new(&Device::host(), 4096, 1)?.take()?;
///
/// let store = DiskStore::open(&dir, 1 << 30)?;
/// store.put(&[(key, block)], &mut Vec::new())?;
/// store.flush()?;
/// drop(store);
///
/// assert_eq!(DiskStore::open(&dir, 1 << 30)?.contains(&[key])?, [true]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// What was put survives the death of the process, and what was flushed survives a loss of power.
/// Every block is checked as it is read, and a damaged one is a miss. Its files are readable by
/// their owner only, and it changes no file that it did not write.
pub struct DiskStore {
    budget_bytes: u64,
    index: Mutex<Index>,
    state: Mutex<WriterState>,
    folder: Box<dyn Folder>,
}

impl DiskStore {
    /// Opens the store in `dir`, which is created if need be, and keeps others out of it until this
    /// is dropped. It reads the keys, and none of the blocks.
    ///
    /// The lengths of its files never add up to more than `budget_bytes`. If they do now, they are
    /// cut short. Beside the blocks they hold 4 KiB for each 63.
    pub fn open(dir: impl AsRef<Path>, budget_bytes: u64) -> Result<Self, DiskError> {
        Self::open_in(Box::new(LockedFolder::open(dir.as_ref())?), budget_bytes)
    }

    fn open_in(folder: Box<dyn Folder>, budget_bytes: u64) -> DiskResult<Self> {
        let index = Mutex::new(open::recover(&*folder, budget_bytes)?);
        Ok(Self { budget_bytes, index, state: Mutex::default(), folder })
    }

    fn writer(&self) -> Writer<'_> {
        let Self { budget_bytes, index, state, folder } = self;
        Writer { folder: &**folder, index, budget_bytes: *budget_bytes, state: lock(state) }
    }

    /// The writer may reuse a slot while this reads it. The checksum catches that too.
    fn read(&self, key: &Key, pool: &BlockPool) -> Result<Option<Block>> {
        loop {
            let Some((record, file)) = lock(&self.index).find(key, pool.block_bytes()) else {
                return Ok(None);
            };
            let block = pool.take()?;
            let outcome =
                block.write(|bytes| file.read_block(record.slot, &record.entry, bytes))?;
            let is_current = lock(&self.index).record_read(&record, matches!(outcome, Ok(true)));
            if outcome? {
                return Ok(Some(block));
            } else if is_current {
                let (dir, slot) = (self.folder.path(), record.slot);
                tracing::warn!(?dir, slot, "a block on disk is damaged");
                return Ok(None);
            }
        }
    }
}

impl Store for DiskStore {
    fn medium(&self) -> Medium {
        Medium::Disk
    }

    fn contains(&self, keys: &[Key]) -> Result<Vec<bool>> {
        let mut index = lock(&self.index);
        // Backwards, so that a prefix is evicted from its end.
        let mut found = Vec::from_iter(keys.iter().rev().map(|key| index.touch(key)));
        found.reverse();
        Ok(found)
    }

    fn get(&self, keys: &[Key], pool: &BlockPool) -> Result<Vec<Option<Block>>> {
        keys.iter().map(|key| self.read(key, pool)).collect()
    }

    fn put(&self, blocks: &[(Key, Block)], evicted: &mut Vec<Key>) -> Result<()> {
        let mut writer = self.writer();
        let outcome = blocks
            .iter()
            .try_for_each(|(key, block)| block.read(|bytes| writer.put(*key, bytes))?)
            .and_then(|()| writer.record_order_if_cheap());
        let mut dropped = lock(&self.index).take_evicted();
        if !dropped.is_empty() {
            tracing::debug!(count = dropped.len(), "the disk store evicted blocks");
        }
        evicted.append(&mut dropped);
        outcome
    }

    fn flush(&self) -> Result<()> {
        self.writer().flush()
    }

    fn clear(&self) -> Result<()> {
        self.writer().clear()
    }

    fn used_bytes(&self) -> Option<u64> {
        Some(lock(&self.index).used_bytes())
    }
}

impl fmt::Debug for DiskStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DiskStore")
            .field("dir", &self.folder.path())
            .field("budget_bytes", &self.budget_bytes)
            .finish_non_exhaustive()
    }
}

//! Everything that changes the folder. One thread at a time does, and it never holds the index's
//! lock during I/O.

use std::mem::take;
use std::sync::{Arc, Mutex, MutexGuard};

use super::file::SlotFile;
use super::format::{Entry, MAX_BLOCK_BYTES, TABLE_BYTES};
use super::fs::Folder;
use super::index::{Index, Record};
use super::{DiskError, DiskResult};
use crate::{Error, Key, Result, lock};

pub(super) struct Writer<'a> {
    pub(super) folder: &'a dyn Folder,
    pub(super) index: &'a Mutex<Index>,
    pub(super) budget_bytes: u64,
    /// Its lock is the right to write.
    pub(super) debts: MutexGuard<'a, Debts>,
}

/// What a failed call leaves for a later one.
#[derive(Default)]
pub(super) struct Debts {
    /// A failed sync that no flush has reported yet.
    sync_error: Option<Error>,
    /// Whether a file was deleted since the folder was last synced.
    pub(super) has_deleted: bool,
}

impl Writer<'_> {
    pub(super) fn put(&mut self, key: Key, bytes: &[u8]) -> Result<()> {
        let block_bytes = bytes.len() as u64;
        let max_bytes = self.budget_bytes.saturating_sub(TABLE_BYTES).min(MAX_BLOCK_BYTES);
        if !(1..=max_bytes).contains(&block_bytes) {
            return Err(DiskError::BlockSize { block_bytes, max_bytes }.into());
        }
        if self.has(&key, bytes.len())? {
            return Ok(());
        }
        let (file, slot) = self.make_room(block_bytes)?;
        // Block by block, so that the second pass over the bytes finds them in the CPU's cache.
        let checksum = key.checksum(bytes);
        file.write_block(slot, bytes)?;
        let entry = Entry { key, checksum, stamp: lock(self.index).next_stamp() };
        file.write_entry(slot, &entry)?;
        let mut index = lock(self.index);
        index.insert(Record::new(entry, file.name, slot, true));
        index.shelf(file.name).unsynced.insert(slot);
        Ok(())
    }

    /// Whether the block is there already. A loss of power can leave an entry without its bytes,
    /// so one from before this store was opened is not taken at its word.
    fn has(&self, key: &Key, block_bytes: usize) -> DiskResult<bool> {
        let Some((record, file)) = lock(self.index).find(key, block_bytes) else {
            return Ok(false);
        };
        if !record.is_checked {
            let is_whole = file.read_block(record.slot, &record.entry, &mut file.new_buffer()?);
            lock(self.index).judge(&record, is_whole.unwrap_or(false));
        }
        Ok(lock(self.index).renew(&record))
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        let outcome = self.for_each_file(Self::flush_file).and(self.sync_deletions());
        self.debts.sync_error.take().map_or(outcome, Err)
    }

    pub(super) fn clear(&mut self) -> Result<()> {
        let outcome = self.for_each_file(|writer, file| writer.remove(file.name));
        lock(self.index).take_evicted();
        outcome
    }

    /// Goes on after an error, and gives the first.
    fn for_each_file(&mut self, work: impl Fn(&mut Self, &SlotFile) -> Result<()>) -> Result<()> {
        let files =
            Vec::from_iter(lock(self.index).shelves.values().map(|shelf| Arc::clone(&shelf.file)));
        files.iter().map(|file| work(self, file)).fold(Ok(()), Result::and)
    }

    fn flush_file(&mut self, file: &SlotFile) -> Result<()> {
        if !file.has_name()? {
            self.remove(file.name)?;
            return Err(file.gone().into());
        }
        let (used, is_durable) = {
            let mut index = lock(self.index);
            let shelf = index.shelf(file.name);
            let (slots, is_durable) =
                (take(&mut shelf.used), shelf.was_synced && shelf.unsynced.is_empty());
            (index.records(file.name, slots), is_durable)
        };
        // The order of use is worth keeping for the next process, but not worth a sync of its own.
        let stamped = used.iter().try_for_each(|used| file.write_entry(used.slot, &used.entry));
        if !is_durable {
            self.sync(file)?;
        }
        Ok(stamped?)
    }

    /// After a failed sync the kernel may drop what it could not write, and call the next sync a
    /// success. So the blocks in doubt are forgotten, and a later `put` writes them anew.
    pub(super) fn sync(&mut self, file: &SlotFile) -> Result<()> {
        let outcome = file.sync().map_err(Error::from);
        let mut index = lock(self.index);
        let shelf = index.shelf(file.name);
        shelf.was_synced |= outcome.is_ok();
        let slots = take(&mut shelf.unsynced);
        if let Err(error) = &outcome {
            let doubtful = index.records(file.name, slots);
            doubtful.iter().for_each(|record| index.evict(record));
            drop(index);
            // Or the next process would find them in the page cache, and trust them.
            _ = doubtful.iter().try_for_each(|record| file.erase_entry(record.slot));
            self.debts.sync_error.get_or_insert_with(|| error.clone());
        }
        outcome
    }
}

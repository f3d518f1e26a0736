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

/// Between flushes, one stamp is written for at least this many bytes of blocks.
const BYTES_A_STAMP: u64 = 16 << 10;

pub(super) struct Writer<'a> {
    pub(super) folder: &'a dyn Folder,
    pub(super) index: &'a Mutex<Index>,
    pub(super) budget_bytes: u64,
    /// Holding this lock is what makes a thread the one writer.
    pub(super) state: MutexGuard<'a, WriterState>,
}

/// What the writer remembers between calls.
#[derive(Default)]
pub(super) struct WriterState {
    /// A failed sync that no flush has reported yet.
    sync_error: Option<Error>,
    /// Whether a file was deleted since the folder was last synced.
    pub(super) has_deleted: bool,
    /// The bytes of the blocks written since `put` last recorded the order of use.
    written_bytes: u64,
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
        self.state.written_bytes += block_bytes;
        let mut index = lock(self.index);
        index.insert(Record::new(entry, file.name, slot, true));
        index.file_state(file.name).unsynced.insert(slot);
        Ok(())
    }

    /// Whether the block is there already. A loss of power can leave an entry without its bytes, so
    /// one from before this store was opened is read and checked first.
    fn has(&self, key: &Key, block_bytes: usize) -> DiskResult<bool> {
        let Some((record, file)) = lock(self.index).find(key, block_bytes) else {
            return Ok(false);
        };
        if !record.is_checked {
            let is_whole = file.read_block(record.slot, &record.entry, &mut file.new_buffer()?);
            lock(self.index).record_read(&record, is_whole.unwrap_or(false));
        }
        Ok(lock(self.index).renew(&record))
    }

    /// Records the order of use once that is a small part of the work, so that a process which is
    /// killed does not leave its prompts to be evicted as they were written, from their starts.
    pub(super) fn record_order_if_cheap(&mut self) -> Result<()> {
        let num_stamps: usize = lock(self.index).files.values().map(|s| s.used.len()).sum();
        if num_stamps == 0 || self.state.written_bytes < num_stamps as u64 * BYTES_A_STAMP {
            return Ok(());
        }
        tracing::debug!(num_stamps, "recording the order of use");
        self.state.written_bytes = 0;
        self.for_each_file(Self::record_order)
    }

    /// The order of use is worth keeping for the next process, but not worth a sync of its own.
    fn record_order(&mut self, file: &SlotFile) -> Result<()> {
        let used = {
            let mut index = lock(self.index);
            let slots = take(&mut index.file_state(file.name).used);
            index.records(file.name, slots)
        };
        Ok(used.iter().try_for_each(|used| file.write_entry(used.slot, &used.entry))?)
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        let outcome = self.for_each_file(Self::flush_file).and(self.sync_deletions());
        self.state.sync_error.take().map_or(outcome, Err)
    }

    pub(super) fn clear(&mut self) -> Result<()> {
        let outcome = self.for_each_file(|writer, file| writer.remove(file.name));
        lock(self.index).take_evicted();
        outcome
    }

    /// Goes on after an error, and gives the first.
    fn for_each_file(&mut self, work: impl Fn(&mut Self, &SlotFile) -> Result<()>) -> Result<()> {
        let files = Vec::from_iter(
            lock(self.index).files.values().map(|file_state| Arc::clone(&file_state.file)),
        );
        files.iter().map(|file| work(self, file)).fold(Ok(()), Result::and)
    }

    fn flush_file(&mut self, file: &SlotFile) -> Result<()> {
        if !file.has_name()? {
            self.remove(file.name)?;
            return Err(file.gone().into());
        }
        let stamped = self.record_order(file);
        let is_durable = {
            let file_state = &lock(self.index).files[&file.name];
            file_state.was_synced && file_state.unsynced.is_empty()
        };
        if !is_durable {
            self.sync(file)?;
        }
        stamped
    }

    /// After a failed sync the kernel may drop what it could not write, and call the next sync a
    /// success. So the blocks in doubt are forgotten, and a later `put` writes them anew.
    pub(super) fn sync(&mut self, file: &SlotFile) -> Result<()> {
        let outcome = file.sync().map_err(Error::from);
        let mut index = lock(self.index);
        let file_state = index.file_state(file.name);
        file_state.was_synced |= outcome.is_ok();
        let slots = take(&mut file_state.unsynced);
        if let Err(error) = &outcome {
            let doubtful = index.records(file.name, slots);
            doubtful.iter().for_each(|record| index.evict(record));
            drop(index);
            tracing::debug!(count = doubtful.len(), "a sync failed, so its blocks are forgotten");
            // Erase the entries. Otherwise the next process would find the blocks in the page
            // cache, and trust them.
            if let Err(error) = doubtful.iter().try_for_each(|record| file.erase_entry(record.slot))
            {
                tracing::warn!(%error, "cannot erase the blocks whose sync failed");
            }
            self.state.sync_error.get_or_insert_with(|| error.clone());
        }
        outcome
    }
}

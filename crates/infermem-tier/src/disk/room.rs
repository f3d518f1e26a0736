//! Finding a slot within the budget.
//!
//! A block takes the slot of the one that it evicts. Only when that is of another size does one
//! file have to shrink for another to grow.

use std::sync::Arc;

use super::MAX_FILES;
use super::file::{SlotFile, sync_folder};
use super::format::{Entry, FileName};
use super::index::{FileState, Index};
use super::writer::Writer;
use crate::{Result, lock};

/// Shrinking costs three syncs, so it waits until it gains this part of the budget.
const SHRINK_DIVISOR: u64 = 64;
/// The most that shrinking waits to gain, which bounds what one `put` has to move.
const MAX_SHRINK_BYTES: u64 = 256 << 20;

enum Step {
    Use(Arc<SlotFile>, usize),
    Create,
    Shrink(FileName),
    Remove(FileName),
}

impl Writer<'_> {
    /// A free slot for a block that fits the budget.
    pub(super) fn make_room(&mut self, block_bytes: u64) -> Result<(Arc<SlotFile>, usize)> {
        self.sync_deletions()?;
        loop {
            let step = next_step(&mut lock(self.index), block_bytes, self.budget_bytes);
            match step {
                Step::Use(file, slot) => return Ok((file, slot)),
                Step::Create => {
                    let file = SlotFile::create(self.folder, block_bytes)?;
                    tracing::debug!(file = %file.name, "a new size of block has a file");
                    lock(self.index).add_file(file, 1);
                }
                Step::Shrink(name) => self.shrink(name)?,
                Step::Remove(name) => self.remove(name)?,
            }
        }
    }

    /// Moves the blocks at a file's end into its free slots, and cuts the end off.
    fn shrink(&mut self, name: FileName) -> Result<()> {
        let (file, num_blocks, holes, last) = {
            let index = lock(self.index);
            let file_state = &index.files[&name];
            let num_blocks = file_state.num_blocks();
            let holes = Vec::from_iter(file_state.free.range(..num_blocks).copied());
            let last = index.records(name, num_blocks..file_state.num_slots());
            (Arc::clone(&file_state.file), num_blocks, holes, last)
        };
        if num_blocks == 0 {
            return self.remove(name);
        }
        let (mut bytes, mut moved) = (file.new_buffer()?, Vec::new());
        for (record, hole) in last.into_iter().zip(holes) {
            if file.read_block(record.slot, &record.entry, &mut bytes).unwrap_or(false) {
                file.write_block(hole, &bytes)?;
                moved.push((record, hole, lock(self.index).next_stamp()));
            } else {
                lock(self.index).evict(&record);
            }
        }
        // A block that was flushed has a durable copy at every moment: the new entry, which
        // outranks the old, follows its bytes to the disk, and the old slot goes last.
        if !moved.is_empty() {
            self.sync(&file)?;
            for &(record, slot, stamp) in &moved {
                file.write_entry(slot, &Entry { stamp, ..record.entry })?;
            }
            self.sync(&file)?;
            let mut index = lock(self.index);
            moved.iter().for_each(|(record, slot, stamp)| index.relocate(record, *slot, *stamp));
        }
        file.truncate(num_blocks)?;
        // Sync the truncation. Otherwise a loss of power could bring the end back after another
        // file has grown, and opening would have to cut both.
        self.sync(&file)?;
        tracing::debug!(file = %name, num_blocks, num_moved = moved.len(), "a file has shrunk");
        let mut index = lock(self.index);
        let file_state = index.file_state(name);
        file_state.resize(num_blocks);
        // With the old slots gone, the copies can have their stamps back.
        file_state.used.extend(moved.iter().map(|&(_, slot, _)| slot));
        Ok(())
    }

    /// Evicts all of a file's blocks, and deletes it. It counts against the budget until it is gone.
    pub(super) fn remove(&mut self, name: FileName) -> Result<()> {
        let file = {
            let mut index = lock(self.index);
            let records = index.records(name, 0..index.files[&name].num_slots());
            records.iter().for_each(|record| index.evict(record));
            Arc::clone(&index.file_state(name).file)
        };
        file.remove()?;
        tracing::debug!(file = %name, "a file was deleted, with its blocks");
        // `file` outlives the lock, since closing a deleted file frees its space, which is slow.
        lock(self.index).files.remove(&name);
        self.state.has_deleted = true;
        self.sync_deletions()
    }

    /// A deleted file's room is free only once the file cannot come back.
    pub(super) fn sync_deletions(&mut self) -> Result<()> {
        if self.state.has_deleted {
            sync_folder(self.folder)?;
            self.state.has_deleted = false;
        }
        Ok(())
    }
}

/// Evicts until there is a slot, or something to do on disk that leads to one.
fn next_step(index: &mut Index, block_bytes: u64, budget_bytes: u64) -> Step {
    let own = index.files.keys().copied().find(|name| name.block_bytes == block_bytes);
    let spare_bytes = budget_bytes - index.used_bytes();
    let num_slots = own.map_or(0, |name| index.files[&name].num_slots());
    let layout = FileName { block_bytes, number: 0 };
    let growth_bytes = layout.len_bytes(num_slots + 1) - layout.len_bytes(num_slots);
    let worthwhile_bytes = (budget_bytes / SHRINK_DIVISOR).min(MAX_SHRINK_BYTES);
    loop {
        if let Some(file_state) = own.map(|name| index.file_state(name)) {
            if file_state.free.is_empty() && growth_bytes <= spare_bytes {
                file_state.resize(num_slots + 1);
            }
            if let Some(&slot) = file_state.free.first() {
                return Step::Use(Arc::clone(&file_state.file), slot);
            }
        } else if index.files.len() >= MAX_FILES {
            return Step::Remove(stalest(index));
        } else if growth_bytes <= spare_bytes {
            return Step::Create;
        }
        let slack_bytes: u64 = index.files.values().map(FileState::slack_bytes).sum();
        let is_enough = slack_bytes >= worthwhile_bytes.max(growth_bytes - spare_bytes);
        match index.oldest().filter(|_| !is_enough) {
            Some(record) => index.evict(&record),
            None => {
                let slackest =
                    index.files.values().max_by_key(|file_state| file_state.slack_bytes());
                return Step::Shrink(slackest.expect("an empty folder has room").file.name);
            }
        }
    }
}

/// The file whose last use is longest ago.
fn stalest(index: &Index) -> FileName {
    let last_use = |(&name, file_state): (&FileName, &FileState)| {
        let records = index.records(name, 0..file_state.num_slots());
        (records.iter().map(|record| record.entry.stamp).max(), name)
    };
    index.files.iter().map(last_use).min().expect("there are many files").1
}

//! Which slot holds which block, and which block goes next. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZero;
use std::sync::Arc;

use lru::LruCache;

use super::file::SlotFile;
use super::format::{Entry, FileName};
use crate::Key;

/// A stored block.
#[derive(Clone, Copy, Debug)]
pub(super) struct Record {
    pub(super) entry: Entry,
    pub(super) name: FileName,
    pub(super) slot: usize,
    /// Its stamp when it was written or found, which tells it from a later block in the same slot.
    first_stamp: u64,
    /// False if it was found on opening, and its bytes have not been read since.
    pub(super) is_checked: bool,
}

impl Record {
    pub(super) fn new(entry: Entry, name: FileName, slot: usize, is_checked: bool) -> Self {
        Self { entry, name, slot, first_stamp: entry.stamp, is_checked }
    }

    fn is(&self, other: &Self) -> bool {
        (self.name, self.slot, self.first_stamp) == (other.name, other.slot, other.first_stamp)
    }
}

/// Which slots of one file are in use, and which of them still need writing or syncing.
pub(super) struct FileState {
    pub(super) file: Arc<SlotFile>,
    /// By slot. The file is at most as long as these slots make it.
    keys: Vec<Option<Key>>,
    /// Only the writer fills a slot, so one stays here until its block is written.
    pub(super) free: BTreeSet<usize>,
    /// Slots whose blocks are lost if the next sync fails.
    pub(super) unsynced: BTreeSet<usize>,
    /// Slots whose stamps on disk are out of date.
    pub(super) used: BTreeSet<usize>,
    /// False until this store has synced it, since its last writer may have been killed.
    pub(super) was_synced: bool,
}

impl FileState {
    pub(super) fn num_slots(&self) -> usize {
        self.keys.len()
    }

    pub(super) fn num_blocks(&self) -> usize {
        self.keys.len() - self.free.len()
    }

    pub(super) fn len_bytes(&self) -> u64 {
        self.file.name.len_bytes(self.num_slots())
    }

    /// How much shorter the file would be with no free slots.
    pub(super) fn slack_bytes(&self) -> u64 {
        self.len_bytes() - self.file.name.len_bytes(self.num_blocks())
    }

    /// Adds free slots, or takes them from the end.
    pub(super) fn resize(&mut self, num_slots: usize) {
        self.free.split_off(&num_slots);
        self.free.extend(self.keys.len()..num_slots);
        self.keys.resize(num_slots, None);
    }
}

pub(super) struct Index {
    records: LruCache<Key, Record>,
    pub(super) files: BTreeMap<FileName, FileState>,
    /// The highest stamp so far.
    clock: u64,
    /// Keys that were evicted, for `put` to report.
    evicted: Vec<Key>,
}

impl Index {
    pub(super) fn new() -> Self {
        let (records, files) = (LruCache::unbounded(), BTreeMap::new());
        Self { records, files, clock: 0, evicted: Vec::new() }
    }

    pub(super) fn add_file(&mut self, file: SlotFile, num_slots: usize) {
        let (name, file) = (file.name, Arc::new(file));
        let [free, unsynced, used] = Default::default();
        let mut file_state =
            FileState { file, keys: Vec::new(), free, unsynced, used, was_synced: false };
        file_state.resize(num_slots);
        self.files.insert(name, file_state);
    }

    /// Takes in what opening found, and the highest stamp that it saw.
    pub(super) fn restore(&mut self, mut records: Vec<Record>, clock: u64) {
        records.sort_by_cached_key(|record| record.entry.stamp);
        // A bound makes room for all at once, which spares rehashing them as the table grows.
        self.records = LruCache::new(NonZero::<usize>::MIN.saturating_add(records.len()));
        records.into_iter().for_each(|record| self.insert(record));
        self.records.resize(NonZero::<usize>::MAX);
        self.clock = clock;
    }

    pub(super) fn file_state(&mut self, name: FileName) -> &mut FileState {
        self.files.get_mut(&name).expect("only the writer removes a file, after its records")
    }

    pub(super) fn used_bytes(&self) -> u64 {
        self.files.values().map(FileState::len_bytes).sum()
    }

    pub(super) fn next_stamp(&mut self) -> u64 {
        self.clock = self.clock.saturating_add(1);
        self.clock
    }

    /// The block, if it is of this size, and its file.
    pub(super) fn find(&self, key: &Key, block_bytes: usize) -> Option<(Record, Arc<SlotFile>)> {
        let record = self.records.peek(key)?;
        let file = &self.files.get(&record.name)?.file;
        (record.name.block_bytes == block_bytes as u64).then(|| (*record, Arc::clone(file)))
    }

    /// The blocks in those of these slots that have one.
    pub(super) fn records(
        &self,
        name: FileName,
        slots: impl IntoIterator<Item = usize>,
    ) -> Vec<Record> {
        let keys = &self.files[&name].keys;
        slots.into_iter().filter_map(|slot| self.records.peek(&keys[slot]?).copied()).collect()
    }

    /// Notes a use that the writer will record, and tells whether there is such a block.
    pub(super) fn touch(&mut self, key: &Key) -> bool {
        let stamp = self.next_stamp();
        let Some(record) = self.records.get_mut(key) else { return false };
        record.entry.stamp = stamp;
        let (name, slot) = (record.name, record.slot);
        self.file_state(name).used.insert(slot);
        true
    }

    /// Notes that a block was put again, so that the next flush makes it durable.
    pub(super) fn renew(&mut self, record: &Record) -> bool {
        if !self.is_current(record) {
            return false;
        }
        self.touch(&record.entry.key);
        let file_state = self.file_state(record.name);
        if !file_state.was_synced {
            file_state.unsynced.insert(record.slot);
        }
        true
    }

    /// Adds a block in a free slot, as the one used last.
    pub(super) fn insert(&mut self, record: Record) {
        let old = self.records.put(record.entry.key, record);
        old.inspect(|old| self.vacate(old));
        self.occupy(&record);
    }

    /// Notes that a block was copied to a free slot of its file. The block keeps its place in the
    /// LRU order, and so its old stamp, although the copy's entry has `stamp`.
    pub(super) fn relocate(&mut self, old: &Record, slot: usize, stamp: u64) {
        if let Some(record) = self.records.peek_mut(&old.entry.key).filter(|now| now.is(old)) {
            *record = Record { slot, first_stamp: stamp, is_checked: true, ..*record };
            let record = *record;
            self.vacate(old);
            self.occupy(&record);
        }
    }

    /// Notes how reading a block went, and forgets a damaged one. False if it has been moved or
    /// evicted meanwhile, so that the reading says nothing about it.
    pub(super) fn record_read(&mut self, record: &Record, is_whole: bool) -> bool {
        let now = self.records.peek_mut(&record.entry.key).filter(|now| now.is(record));
        let Some(now) = now else { return false };
        now.is_checked = true;
        if !is_whole {
            self.records.pop(&record.entry.key);
            self.vacate(record);
        }
        true
    }

    pub(super) fn evict(&mut self, record: &Record) {
        if self.record_read(record, false) {
            self.evicted.push(record.entry.key);
        }
    }

    /// The block that was used longest ago.
    pub(super) fn oldest(&self) -> Option<Record> {
        self.records.peek_lru().map(|(_, record)| *record)
    }

    /// The keys that were evicted since the last call, and have not come back.
    pub(super) fn take_evicted(&mut self) -> Vec<Key> {
        let mut evicted = std::mem::take(&mut self.evicted);
        evicted.retain(|key| !self.records.contains(key));
        evicted
    }

    fn is_current(&self, record: &Record) -> bool {
        self.records.peek(&record.entry.key).is_some_and(|now| now.is(record))
    }

    fn occupy(&mut self, record: &Record) {
        let file_state = self.file_state(record.name);
        file_state.keys[record.slot] = Some(record.entry.key);
        file_state.free.remove(&record.slot);
    }

    fn vacate(&mut self, record: &Record) {
        let file_state = self.file_state(record.name);
        file_state.keys[record.slot] = None;
        file_state.free.insert(record.slot);
        file_state.unsynced.remove(&record.slot);
        file_state.used.remove(&record.slot);
    }
}

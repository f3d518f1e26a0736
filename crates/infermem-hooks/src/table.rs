//! The live allocations, by address.

use std::{collections::BTreeMap, ops::Range};

use crate::Allocation;

/// Which calls can free an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Device,
    Host,
    Registered,
    Mapped,
}

#[derive(Clone, Debug)]
pub(crate) struct Record {
    pub allocation: Allocation,
    pub family: Family,
    /// The context whose end frees it. Pooled and mapped memory has none.
    pub context: Option<usize>,
    /// Tells it from other allocations that have had its address. Later ones have higher numbers.
    pub serial: u64,
}

impl Record {
    pub fn range(&self) -> Range<usize> {
        let Allocation { address, reserved_bytes, .. } = self.allocation;
        address..address.saturating_add(reserved_bytes)
    }
}

/// The allocations that a call frees.
pub(crate) enum Selection {
    At(usize, Family),
    MappedWithin(Range<usize>),
    Overlapping(Range<usize>),
    OwnedBy { context: usize, before_serial: u64 },
}

struct Entry {
    record: Record,
    /// Some thread is announcing its free, so no other may.
    is_being_freed: bool,
}

pub(crate) struct Table(BTreeMap<usize, Entry>);

impl Table {
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn insert(&mut self, record: Record) {
        self.0.insert(record.allocation.address, Entry { record, is_being_freed: false });
    }

    pub fn lookup(&self, address: usize) -> Option<&Record> {
        let (_, Entry { record, .. }) = self.0.range(..=address).next_back()?;
        record.range().contains(&address).then_some(record)
    }

    /// Marks the selected records as being freed, and returns those that were not marked already.
    /// They can be looked up until they are removed.
    pub fn begin_free(&mut self, selection: &Selection) -> Vec<Record> {
        let starts = match selection {
            Selection::At(address, _) => *address..address.saturating_add(1),
            Selection::MappedWithin(range) => range.clone(),
            Selection::Overlapping(range) => {
                self.lookup(range.start).map_or(range.start, |first| first.range().start)..range.end
            }
            Selection::OwnedBy { .. } => 0..usize::MAX,
        };
        let is_selected = |record: &Record| match selection {
            Selection::At(_, family) => record.family == *family,
            Selection::MappedWithin(range) => {
                record.family == Family::Mapped && record.range().end <= range.end
            }
            Selection::Overlapping(_) => true,
            Selection::OwnedBy { context, before_serial } => {
                record.context == Some(*context) && record.serial < *before_serial
            }
        };
        let mut selected = Vec::new();
        for (_, entry) in self.0.range_mut(starts) {
            if !entry.is_being_freed && is_selected(&entry.record) {
                entry.is_being_freed = true;
                selected.push(entry.record.clone());
            }
        }
        selected
    }

    pub fn remove(&mut self, record: &Record) {
        let address = record.allocation.address;
        if self.0.get(&address).is_some_and(|entry| entry.record.serial == record.serial) {
            self.0.remove(&address);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MemoryType;

    /// Three mappings of 100 bytes, from address 100.
    fn table() -> Table {
        let mut table = Table::new();
        for serial in 1..=3 {
            let allocation = Allocation::new(serial as usize * 100, 100, MemoryType::Cuda, "");
            table.insert(Record { allocation, family: Family::Mapped, context: Some(7), serial });
        }
        table
    }

    fn begin_free(table: &mut Table, selection: Selection) -> Vec<u64> {
        table.begin_free(&selection).iter().map(|record| record.serial).collect()
    }

    #[test]
    fn selections_take_only_what_they_name() {
        assert_eq!(begin_free(&mut table(), Selection::At(200, Family::Mapped)), [2]);
        assert_eq!(begin_free(&mut table(), Selection::At(201, Family::Mapped)), [0; 0]);
        assert_eq!(begin_free(&mut table(), Selection::At(200, Family::Device)), [0; 0]);
        assert_eq!(begin_free(&mut table(), Selection::MappedWithin(100..399)), [1, 2]);
        assert_eq!(begin_free(&mut table(), Selection::Overlapping(199..300)), [1, 2]);
        let owned = Selection::OwnedBy { context: 7, before_serial: 3 };
        assert_eq!(begin_free(&mut table(), owned), [1, 2]);
    }

    #[test]
    fn a_record_is_freed_once_and_stays_visible() {
        let mut table = table();
        assert_eq!(begin_free(&mut table, Selection::At(200, Family::Mapped)), [2]);
        assert_eq!(begin_free(&mut table, Selection::Overlapping(0..1000)), [1, 3]);
        assert_eq!(table.lookup(299).unwrap().serial, 2);
    }
}

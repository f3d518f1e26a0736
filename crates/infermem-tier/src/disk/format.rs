//! Format 1, which `docs/formats.md` specifies. Stored data depends on everything here.
//!
//! A file is a row of groups. Each is a table, of a header and 63 entries, and then 63 slots of one
//! size. So every offset follows from the file's name, and no damage can hide more than it touches.

use std::fmt;

use twox_hash::XxHash3_128;

use crate::{Checksum, Key};

const MAGIC: &[u8; 8] = b"INFERMEM";
pub(super) const VERSION: u32 = 1;
pub(super) const EXTENSION: &str = ".kv";
pub(super) const MAX_BLOCK_BYTES: u64 = 1 << 30;
pub(super) const CELL_BYTES: usize = 64;
/// One page, so that blocks of whole pages stay aligned.
pub(super) const TABLE_BYTES: u64 = 4096;
pub(super) const GROUP_SLOTS: usize = TABLE_BYTES as usize / CELL_BYTES - 1;
const CHECK_AT: usize = CELL_BYTES - 8;

/// A header or an entry.
pub(super) type Cell = [u8; CELL_BYTES];

/// What a slot holds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    pub(super) key: Key,
    pub(super) checksum: Checksum,
    /// Higher for a later use.
    pub(super) stamp: u64,
}

/// A file's name, and with it its layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FileName {
    pub(super) block_bytes: u64,
    /// Steps past names that are taken.
    pub(super) number: u64,
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "blocks-{}-{}{EXTENSION}", self.block_bytes, self.number)
    }
}

impl FileName {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (size, number) =
            text.strip_prefix("blocks-")?.strip_suffix(EXTENSION)?.split_once('-')?;
        let name = Self { block_bytes: size.parse().ok()?, number: number.parse().ok()? };
        let is_valid = (1..=MAX_BLOCK_BYTES).contains(&name.block_bytes);
        (is_valid && name.to_string() == text).then_some(name)
    }

    fn group_bytes(self) -> u64 {
        TABLE_BYTES + GROUP_SLOTS as u64 * self.block_bytes
    }

    /// Where the table of this slot's group starts.
    pub(super) fn table_offset(self, slot: usize) -> u64 {
        (slot / GROUP_SLOTS) as u64 * self.group_bytes()
    }

    pub(super) fn entry_offset(self, slot: usize) -> u64 {
        self.table_offset(slot) + ((1 + slot % GROUP_SLOTS) * CELL_BYTES) as u64
    }

    pub(super) fn block_offset(self, slot: usize) -> u64 {
        self.table_offset(slot) + TABLE_BYTES + (slot % GROUP_SLOTS) as u64 * self.block_bytes
    }

    /// The length of a file of this many slots.
    pub(super) fn len_bytes(self, num_slots: usize) -> u64 {
        num_slots.checked_sub(1).map_or(0, |last| self.block_offset(last) + self.block_bytes)
    }

    /// How many slots lie wholly within a file of this length.
    pub(super) fn num_slots(self, len_bytes: u64) -> usize {
        let (num_groups, rest) = (len_bytes / self.group_bytes(), len_bytes % self.group_bytes());
        let in_last = rest.saturating_sub(TABLE_BYTES) / self.block_bytes;
        usize::try_from(num_groups * GROUP_SLOTS as u64 + in_last).unwrap_or(usize::MAX)
    }

    pub(super) fn header(self) -> Cell {
        let mut cell = [0; CELL_BYTES];
        cell[..8].copy_from_slice(MAGIC);
        cell[8..12].copy_from_slice(&VERSION.to_le_bytes());
        cell[16..24].copy_from_slice(&self.block_bytes.to_le_bytes());
        cell[24..32].copy_from_slice(&self.number.to_le_bytes());
        let check = check(&cell[..CHECK_AT]);
        cell[CHECK_AT..].copy_from_slice(&check);
        cell
    }

    pub(super) fn encode(self, slot: usize, entry: &Entry) -> Cell {
        let mut cell = [0; CELL_BYTES];
        cell[..32].copy_from_slice(entry.key.as_bytes());
        cell[32..48].copy_from_slice(&entry.checksum);
        cell[48..CHECK_AT].copy_from_slice(&entry.stamp.to_le_bytes());
        let check = self.entry_check(slot, &cell);
        cell[CHECK_AT..].copy_from_slice(&check);
        cell
    }

    /// The entry, unless the cell is empty or damaged, or was written for another place.
    pub(super) fn decode(self, slot: usize, cell: &Cell) -> Option<Entry> {
        (cell[CHECK_AT..] == self.entry_check(slot, cell)).then(|| Entry {
            key: Key::from_bytes(field(cell, 0)),
            checksum: field(cell, 32),
            stamp: u64::from_le_bytes(field(cell, 48)),
        })
    }

    fn entry_check(self, slot: usize, cell: &Cell) -> [u8; 8] {
        let place = [self.block_bytes, self.number, slot as u64].map(u64::to_le_bytes);
        let mut bytes = [0; CHECK_AT + 24];
        bytes[..CHECK_AT].copy_from_slice(&cell[..CHECK_AT]);
        bytes[CHECK_AT..].copy_from_slice(place.as_flattened());
        check(&bytes)
    }
}

/// The format that an undamaged header declares. Every format keeps the fields that this reads.
pub(super) fn version_of(header: &Cell) -> Option<u32> {
    let is_valid = header.starts_with(MAGIC) && header[CHECK_AT..] == check(&header[..CHECK_AT]);
    is_valid.then(|| u32::from_le_bytes(field(header, 8)))
}

fn check(bytes: &[u8]) -> [u8; 8] {
    (XxHash3_128::oneshot(bytes) as u64).to_le_bytes()
}

fn field<const N: usize>(cell: &Cell, offset: usize) -> [u8; N] {
    std::array::from_fn(|index| cell[offset + index])
}

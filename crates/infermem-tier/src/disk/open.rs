//! Finding what a folder holds, from its tables alone.

use std::io;

use super::file::{SlotFile, sync_folder};
use super::format::{self, CELL_BYTES, EXTENSION, FileName, GROUP_SLOTS, VERSION};
use super::fs::{Access, Folder};
use super::index::{Index, Record};
use super::{DiskError, DiskResult, MAX_FILES};

/// Reads the folder's tables, after cutting its files down to the budget.
pub(super) fn recover(folder: &dyn Folder, budget_bytes: u64) -> DiskResult<Index> {
    let mut files = Vec::new();
    for name in list_own_files(folder)? {
        let file = SlotFile::open(folder, name, Access::Write)?;
        // The name may have passed to another file since it was listed.
        if !file.is_ours()? {
            continue;
        }
        if files.len() < MAX_FILES {
            files.push((file.len_bytes()?, file));
        } else {
            file.remove()?;
        }
    }

    // Part of a slot, which a crash can leave, is cut off anyway and must cost no other.
    let whole_bytes =
        |len_bytes, name: FileName| u128::from(name.len_bytes(name.num_slots(len_bytes)));
    let total_bytes: u128 = files.iter().map(|(len, file)| whole_bytes(*len, file.name)).sum();
    let (mut index, mut records, mut clock) = (Index::new(), Vec::new(), 0);
    for (len_bytes, file) in files {
        let share =
            whole_bytes(len_bytes, file.name) * u128::from(budget_bytes) / total_bytes.max(1);
        let num_slots = file.name.num_slots(share.min(len_bytes.into()) as u64);
        if num_slots == 0 {
            file.remove()?;
            continue;
        }
        file.make_private()?;
        if len_bytes > file.name.len_bytes(num_slots) {
            tracing::debug!(file = %file.name, len_bytes, num_slots, "cutting a file short");
            file.truncate(num_slots)?;
        }
        for first_slot in (0..num_slots).step_by(GROUP_SLOTS) {
            // One bad sector must not cost the whole store.
            let table = file.read_table(first_slot, len_bytes);
            let table = table.inspect_err(|error| tracing::warn!(%error, "a table is unreadable"));
            for (slot, entry) in table.map_or(Vec::new(), |(_, entries)| entries) {
                clock = entry.stamp.max(clock);
                if slot < num_slots {
                    records.push(Record::new(entry, file.name, slot, false));
                }
            }
        }
        index.add_file(file, num_slots);
    }
    tracing::debug!(dir = ?folder.path(), num_blocks = records.len(), "opened a disk store");
    index.restore(records, clock);
    // The last writer may have been killed before it synced the folder.
    sync_folder(folder)?;
    Ok(index)
}

/// The files that stores wrote. It changes nothing, since one may be of an unknown format.
fn list_own_files(folder: &dyn Folder) -> DiskResult<Vec<FileName>> {
    let listed = folder.list().map_err(|cause| DiskError::io("list", folder.path(), cause))?;
    let mut names = Vec::new();
    for text in listed.iter().filter(|text| text.ends_with(EXTENSION)) {
        let path = folder.path().join(text);
        let file = match folder.open(text, Access::Read) {
            Ok(file) => file,
            Err(error) if is_out_of_reach(&error) => {
                tracing::warn!(%error, ?path, "the disk store skips a file that it cannot open");
                continue;
            }
            Err(cause) => return Err(DiskError::io("open", path, cause)),
        };
        let mut header = [0; CELL_BYTES];
        let version = match file.read(0, &mut header) {
            Ok(()) => format::version_of(&header),
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => None,
            Err(cause) => return Err(DiskError::io("read", path, cause)),
        };
        if let Some(version) = version.filter(|&version| version != VERSION) {
            return Err(DiskError::UnknownFormat { path, version });
        }
        let Some(name) = FileName::parse(text) else { continue };
        if SlotFile::open(folder, name, Access::Read)?.is_ours()? {
            names.push(name);
        } else {
            tracing::warn!(?path, "a file is not the disk store's, or is damaged beyond telling");
        }
    }
    names.sort();
    Ok(names)
}

fn is_out_of_reach(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::NotFound)
}

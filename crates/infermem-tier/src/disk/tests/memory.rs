//! A folder in memory, whose calls can fail or stall, and which can lose power.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};

use crate::disk::fs::{Access, File, Folder};
use crate::{DiskStore, lock};

const SECTOR_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Call {
    Create,
    Read { len_bytes: usize },
    Write,
    Truncate,
    Sync,
    SyncFolder,
    Remove,
}

type Hook = Arc<dyn Fn(Call) -> io::Result<()> + Send + Sync>;

#[derive(Clone, Default)]
struct Inode {
    cached: Vec<u8>,
    durable: Vec<u8>,
    /// The sectors written since the last sync, whether or not that worked.
    dirty: BTreeSet<usize>,
}

impl Inode {
    fn of(bytes: Vec<u8>) -> Self {
        Self { cached: bytes.clone(), durable: bytes, dirty: BTreeSet::new() }
    }

    /// The disk's bytes once those dirty sectors that `is_written` picks have reached it.
    fn written_back(&self, len_bytes: usize, mut is_written: impl FnMut() -> bool) -> Vec<u8> {
        let mut bytes = self.durable.clone();
        bytes.resize(len_bytes, 0);
        let end = len_bytes.min(self.cached.len());
        for start in self.dirty.iter().map(|sector| sector * SECTOR_BYTES) {
            if start < end && is_written() {
                let sector = start..end.min(start + SECTOR_BYTES);
                bytes[sector.clone()].copy_from_slice(&self.cached[sector]);
            }
        }
        bytes
    }
}

#[derive(Default)]
struct State {
    inodes: Vec<Inode>,
    names: BTreeMap<String, usize>,
    durable_names: BTreeMap<String, usize>,
    capacity_bytes: Option<usize>,
    peak_bytes: usize,
    hook: Option<Hook>,
}

impl State {
    fn used_bytes(&self) -> usize {
        self.names.values().map(|&inode| self.inodes[inode].cached.len()).sum()
    }
}

/// Clones are the same folder.
#[derive(Clone, Default)]
pub(super) struct Memory(Arc<Mutex<State>>);

impl Memory {
    pub(super) fn of(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Self {
        let mut state = State::default();
        for (name, bytes) in files {
            state.names.insert(name, state.inodes.len());
            state.inodes.push(Inode::of(bytes));
        }
        state.durable_names = state.names.clone();
        Self(Arc::new(state.into()))
    }

    pub(super) fn store(&self, budget_bytes: u64) -> crate::Result<DiskStore> {
        Ok(DiskStore::open_in(Box::new(self.clone()), budget_bytes)?)
    }

    /// Runs `hook` before each call. A write that it fails is half done.
    pub(super) fn on_call(&self, hook: impl Fn(Call) -> io::Result<()> + Send + Sync + 'static) {
        lock(&self.0).hook = Some(Arc::new(hook));
    }

    pub(super) fn set_capacity(&self, capacity_bytes: Option<usize>) {
        lock(&self.0).capacity_bytes = capacity_bytes;
    }

    pub(super) fn peak_bytes(&self) -> u64 {
        lock(&self.0).peak_bytes as u64
    }

    pub(super) fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let state = lock(&self.0);
        let file =
            |(name, &inode): (&String, &usize)| (name.clone(), state.inodes[inode].cached.clone());
        state.names.iter().map(file).collect()
    }

    /// What a loss of power could leave: any of the sectors and lengths that were not synced.
    pub(super) fn after_power_loss(&self, rng: &mut fastrand::Rng) -> Self {
        let state = lock(&self.0);
        let names = if rng.bool() { &state.names } else { &state.durable_names };
        Self::of(names.iter().map(|(name, &inode)| {
            let inode = &state.inodes[inode];
            let len_bytes = if rng.bool() { inode.cached.len() } else { inode.durable.len() };
            (name.clone(), inode.written_back(len_bytes, || rng.bool()))
        }))
    }

    fn call(&self, call: Call) -> io::Result<()> {
        let hook = lock(&self.0).hook.clone();
        hook.map_or(Ok(()), |hook| hook(call))
    }
}

impl Folder for Memory {
    fn path(&self) -> &Path {
        Path::new("memory")
    }

    fn list(&self) -> io::Result<Vec<String>> {
        Ok(lock(&self.0).names.keys().cloned().collect())
    }

    fn open(&self, name: &str, access: Access) -> io::Result<Box<dyn File>> {
        if access == Access::Create {
            self.call(Call::Create)?;
            let state = &mut *lock(&self.0);
            if state.names.contains_key(name) {
                return Err(io::ErrorKind::AlreadyExists.into());
            }
            state.names.insert(name.to_owned(), state.inodes.len());
            state.inodes.push(Inode::default());
        }
        let inode = *lock(&self.0).names.get(name).ok_or(io::ErrorKind::NotFound)?;
        Ok(Box::new(Handle { folder: self.clone(), name: name.to_owned(), inode }))
    }

    fn sync(&self) -> io::Result<()> {
        self.call(Call::SyncFolder)?;
        let state = &mut *lock(&self.0);
        state.durable_names = state.names.clone();
        Ok(())
    }
}

struct Handle {
    folder: Memory,
    name: String,
    inode: usize,
}

impl Handle {
    fn with<T>(&self, work: impl FnOnce(&mut Inode) -> T) -> T {
        work(&mut lock(&self.folder.0).inodes[self.inode])
    }
}

impl File for Handle {
    fn len_bytes(&self) -> io::Result<u64> {
        Ok(self.with(|inode| inode.cached.len() as u64))
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.folder.call(Call::Read { len_bytes: bytes.len() })?;
        self.with(|inode| {
            io::Read::read_exact(&mut inode.cached.get(offset as usize..).unwrap_or(&[]), bytes)
        })
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let outcome = self.folder.call(Call::Write);
        let (state, start) = (&mut *lock(&self.folder.0), offset as usize);
        let room = state.capacity_bytes.map_or(usize::MAX, |most| most - state.used_bytes());
        let Inode { cached, dirty, .. } = &mut state.inodes[self.inode];
        let wanted = if outcome.is_ok() { bytes.len() } else { bytes.len() / 2 };
        let len = wanted.min(cached.len().saturating_add(room).saturating_sub(start));
        if len > 0 {
            cached.resize(cached.len().max(start + len), 0);
            cached[start..][..len].copy_from_slice(&bytes[..len]);
            dirty.extend(start / SECTOR_BYTES..(start + len).div_ceil(SECTOR_BYTES));
        }
        state.peak_bytes = state.peak_bytes.max(state.used_bytes());
        if len < wanted { Err(io::ErrorKind::StorageFull.into()) } else { outcome }
    }

    fn truncate(&self, len_bytes: u64) -> io::Result<()> {
        self.folder.call(Call::Truncate)?;
        self.with(|inode| inode.cached.resize(len_bytes as usize, 0));
        Ok(())
    }

    /// As on Linux, one that fails leaves the sectors clean, so the next does not write them.
    fn sync(&self) -> io::Result<()> {
        let outcome = self.folder.call(Call::Sync);
        self.with(|inode| {
            if outcome.is_ok() {
                inode.durable = inode.written_back(inode.cached.len(), || true);
            }
            inode.dirty.clear();
        });
        outcome
    }

    fn make_private(&self) -> io::Result<()> {
        Ok(())
    }

    fn has_name(&self) -> io::Result<bool> {
        Ok(lock(&self.folder.0).names.get(&self.name) == Some(&self.inode))
    }

    fn remove(&self) -> io::Result<()> {
        self.folder.call(Call::Remove)?;
        lock(&self.folder.0).names.remove(&self.name);
        Ok(())
    }
}

//! A store that stands in for a disk or a server, and misbehaves when told to.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use infermem::tier::{Block, BlockPool, Checksum, Error, Key, Medium, Result, Store};

use super::rig::PATIENCE;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Call {
    Contains,
    Get,
    Put,
    Flush,
    Clear,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Lets this many calls through, and holds the next until the fault is changed.
    HangAfter(usize),
    /// Answers every call, but only after this long.
    Delay(Duration),
    Fail,
    /// Fails with the error that a flush gives when it has waited too long.
    TimeOut,
    Panic,
    /// Answers with the wrong number of things, claims blocks that it lacks, or discards them.
    Nonsense,
}

pub const HANG: Fault = Fault::HangAfter(0);

#[derive(Debug)]
struct Stored {
    /// How many blocks were stored before it.
    number: usize,
    checksum: Checksum,
    bytes: Vec<u8>,
}

#[derive(Debug, Default)]
struct State {
    blocks: HashMap<Key, Stored>,
    num_stored: usize,
    drops_bytes: bool,
    faults: HashMap<Call, Fault>,
    /// The calls that have yet to get past their fault, with their keys.
    hanging: Vec<(Call, Vec<Key>)>,
    /// The keys that each kind of call has been given, or for a flush the calls.
    counts: HashMap<Call, usize>,
    num_durable: usize,
}

impl State {
    fn held(&self, call: Call) -> Option<&[Key]> {
        let (_, keys) = self.hanging.iter().find(|(other, _)| *other == call)?;
        (self.faults.get(&call) == Some(&HANG)).then_some(keys)
    }
}

#[derive(Debug)]
pub struct TestStore {
    medium: Medium,
    state: Mutex<State>,
    changed: Condvar,
}

impl TestStore {
    pub fn new(medium: Medium) -> Arc<Self> {
        Arc::new(Self { medium, state: Mutex::default(), changed: Condvar::new() })
    }

    pub fn disk() -> Arc<Self> {
        Self::new(Medium::Disk)
    }

    /// A disk that keeps only keys, so that it can be given more than fits in memory.
    pub fn without_bytes() -> Arc<Self> {
        let store = Self::disk();
        store.state().drops_bytes = true;
        store
    }

    pub fn set(&self, call: Call, fault: Fault) {
        self.state().faults.insert(call, fault);
        self.changed.notify_all();
    }

    pub fn recover(&self) {
        self.state().faults.clear();
        self.changed.notify_all();
    }

    /// Waits until a call is held, and is not about to be let through.
    pub fn await_hang(&self, call: Call) {
        let is_moving = |state: &mut State| state.held(call).is_none();
        let waited = self.changed.wait_timeout_while(self.state(), PATIENCE, is_moving).unwrap().1;
        assert!(!waited.timed_out(), "no {call:?} came");
    }

    /// The keys of a call that is held, and is not about to be let through.
    pub fn held(&self, call: Call) -> Option<Vec<Key>> {
        self.state().held(call).map(<[Key]>::to_vec)
    }

    /// Waits until it has this many blocks.
    pub fn await_len(&self, len: usize) {
        let is_short = |state: &mut State| state.blocks.len() < len;
        let state = self.changed.wait_timeout_while(self.state(), PATIENCE, is_short).unwrap().0;
        let num_blocks = state.blocks.len();
        drop(state);
        assert!(num_blocks >= len, "only {num_blocks} of {len} blocks came");
    }

    /// In the order in which they were put.
    pub fn keys(&self) -> Vec<Key> {
        let state = self.state();
        let mut keys = Vec::from_iter(state.blocks.keys().copied());
        keys.sort_by_key(|key| state.blocks[key].number);
        keys
    }

    /// The bytes of all its blocks.
    pub fn bytes(&self) -> Vec<u8> {
        self.state().blocks.values().flat_map(|block| &block.bytes).copied().collect()
    }

    /// Loses blocks, and tells nobody.
    pub fn forget(&self, keys: impl IntoIterator<Item = Key>) {
        keys.into_iter().for_each(|key| _ = self.state().blocks.remove(&key));
    }

    pub fn len(&self) -> usize {
        self.state().blocks.len()
    }

    /// The blocks that it had at its last flush.
    pub fn num_durable(&self) -> usize {
        self.state().num_durable
    }

    pub fn count(&self, call: Call) -> usize {
        self.state().counts.get(&call).copied().unwrap_or(0)
    }

    pub fn damage(&self, index: usize) {
        if let Some(&key) = self.keys().get(index) {
            self.state().blocks.entry(key).and_modify(|block| block.bytes[0] ^= 1);
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Gives the state, or nothing if the call is to answer nonsense.
    fn enter(&self, call: Call, keys: &[Key]) -> Result<Option<MutexGuard<'_, State>>> {
        let mut state = self.state();
        *state.counts.entry(call).or_default() +=
            if matches!(call, Call::Flush | Call::Clear) { 1 } else { keys.len() };
        let entry = (call, keys.to_vec());
        state.hanging.push(entry.clone());
        self.changed.notify_all();
        state = self.changed.wait_while(state, |s| s.faults.get(&call) == Some(&HANG)).unwrap();
        let place = state.hanging.iter().position(|other| *other == entry).unwrap();
        state.hanging.remove(place);
        match state.faults.get_mut(&call) {
            Some(Fault::HangAfter(left)) => *left -= 1,
            Some(&mut Fault::Delay(time)) => {
                drop(state);
                std::thread::sleep(time);
                state = self.state();
            }
            Some(Fault::Fail) => return Err(Error::store("no space left")),
            Some(Fault::TimeOut) => return Err(Error::TimedOut(PATIENCE)),
            Some(Fault::Panic) => {
                drop(state);
                std::panic::resume_unwind(Box::new("a bug in the store"));
            }
            Some(Fault::Nonsense) => return Ok(None),
            None => {}
        }
        Ok(Some(state))
    }
}

impl Store for TestStore {
    fn medium(&self) -> Medium {
        self.medium
    }

    fn contains(&self, keys: &[Key]) -> Result<Vec<bool>> {
        let Some(state) = self.enter(Call::Contains, keys)? else {
            return Ok(vec![true; if keys.len().is_multiple_of(2) { 1000 } else { 1 }]);
        };
        Ok(keys.iter().map(|key| state.blocks.contains_key(key)).collect())
    }

    fn get(&self, keys: &[Key], pool: &BlockPool) -> Result<Vec<Option<Block>>> {
        let Some(mut state) = self.enter(Call::Get, keys)? else {
            let too_large = BlockPool::new(pool.device(), pool.block_bytes() + 1, 1)?;
            return Ok(vec![Some(too_large.take()?)]);
        };
        for key in keys {
            if state
                .blocks
                .get(key)
                .is_some_and(|block| key.checksum(&block.bytes) != block.checksum)
            {
                state.blocks.remove(key);
            }
        }
        let read = |Stored { bytes, .. }: &Stored| {
            let block = pool.take().expect("the pinned pool never runs dry");
            block.write(|block| block.copy_from_slice(bytes)).map(|()| block)
        };
        keys.iter().map(|key| state.blocks.get(key).map(read).transpose()).collect()
    }

    fn put(&self, blocks: &[(Key, Block)], evicted: &mut Vec<Key>) -> Result<()> {
        let keys = Vec::from_iter(blocks.iter().map(|(key, _)| *key));
        let Some(mut state) = self.enter(Call::Put, &keys)? else {
            evicted.push(Key::from_bytes([7; 32]));
            return Ok(());
        };
        for (key, block) in blocks {
            let (checksum, bytes) = match state.drops_bytes {
                true => Default::default(),
                false => block.read(|bytes| (key.checksum(bytes), bytes.to_vec()))?,
            };
            let number = state.num_stored;
            state.blocks.entry(*key).or_insert(Stored { number, checksum, bytes });
            state.num_stored += 1;
        }
        self.changed.notify_all();
        Ok(())
    }

    fn flush(&self) -> Result<()> {
        if let Some(mut state) = self.enter(Call::Flush, &[])? {
            state.num_durable = state.blocks.len();
        }
        Ok(())
    }

    fn clear(&self) -> Result<()> {
        self.enter(Call::Clear, &[])?.into_iter().for_each(|mut state| state.blocks.clear());
        Ok(())
    }
}

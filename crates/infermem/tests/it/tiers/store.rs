//! A store that stands in for a disk or a server, and misbehaves when told to.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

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
    Fail,
    /// Fails with the error that a flush gives when it has waited too long.
    TimeOut,
    Panic,
    /// Answers with the wrong number of things, claims blocks that it lacks, or discards them.
    Nonsense,
}

pub const HANG: Fault = Fault::HangAfter(0);

#[derive(Debug, Default)]
struct State {
    /// In the order in which they were first put.
    blocks: Vec<(Key, Checksum, Vec<u8>)>,
    faults: HashMap<Call, Fault>,
    hanging: Vec<Call>,
    /// The keys that each kind of call has been given, or for a flush the calls.
    counts: HashMap<Call, usize>,
    num_durable: usize,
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
        let is_moving = |state: &mut State| {
            !state.hanging.contains(&call) || state.faults.get(&call) != Some(&HANG)
        };
        let waited = self.changed.wait_timeout_while(self.state(), PATIENCE, is_moving).unwrap().1;
        assert!(!waited.timed_out(), "no {call:?} came");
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
        self.state().blocks.get_mut(index).into_iter().for_each(|(.., bytes)| bytes[0] ^= 1);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Gives the state, or nothing if the call is to answer nonsense.
    fn enter(&self, call: Call, num_keys: usize) -> Result<Option<MutexGuard<'_, State>>> {
        let mut state = self.state();
        *state.counts.entry(call).or_default() += num_keys;
        state.hanging.push(call);
        self.changed.notify_all();
        state = self.changed.wait_while(state, |s| s.faults.get(&call) == Some(&HANG)).unwrap();
        state.hanging.retain(|&other| other != call);
        match state.faults.get_mut(&call) {
            Some(Fault::HangAfter(left)) => *left -= 1,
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
        let Some(state) = self.enter(Call::Contains, keys.len())? else {
            return Ok(vec![true; if keys.len().is_multiple_of(2) { 1000 } else { 1 }]);
        };
        Ok(keys.iter().map(|key| state.blocks.iter().any(|block| block.0 == *key)).collect())
    }

    fn get(&self, keys: &[Key], pool: &BlockPool) -> Result<Vec<Option<Block>>> {
        let Some(mut state) = self.enter(Call::Get, keys.len())? else {
            let too_large = BlockPool::new(pool.device(), pool.block_bytes() + 1, 1)?;
            return Ok(vec![Some(too_large.take()?)]);
        };
        state.blocks.retain(|(key, sum, bytes)| !keys.contains(key) || key.checksum(bytes) == *sum);
        let read = |(.., bytes): &(Key, Checksum, Vec<u8>)| {
            let block = pool.take().expect("the pinned pool never runs dry");
            block.write(|block| block.copy_from_slice(bytes)).map(|()| block)
        };
        let find = |key: &Key| state.blocks.iter().find(|block| block.0 == *key);
        keys.iter().map(|key| find(key).map(read).transpose()).collect()
    }

    fn put(&self, blocks: &[(Key, Block)], evicted: &mut Vec<Key>) -> Result<()> {
        let Some(mut state) = self.enter(Call::Put, blocks.len())? else {
            evicted.push(Key::from_bytes([7; 32]));
            return Ok(());
        };
        for (key, block) in blocks {
            let bytes = block.read(<[u8]>::to_vec)?;
            if state.blocks.iter().all(|block| block.0 != *key) {
                state.blocks.push((*key, key.checksum(&bytes), bytes));
            }
        }
        Ok(())
    }

    fn flush(&self) -> Result<()> {
        if let Some(mut state) = self.enter(Call::Flush, 1)? {
            state.num_durable = state.blocks.len();
        }
        Ok(())
    }

    fn clear(&self) -> Result<()> {
        self.enter(Call::Clear, 1)?.into_iter().for_each(|mut state| state.blocks.clear());
        Ok(())
    }
}

//! Leases, by which buffers and graphs report that they are gone.
//!
//! A lease holds no memory, which would cost a count on every page under it. The allocator keeps the
//! memory instead, and if it is dropped first, leaves each block's memory here until its leases end.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Mutex};

use infermem_device::Buffer;

use super::lock;

/// What keeps a range from being reused.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Holder {
    Buffer,
    Graph,
}

/// Buffers that keep some memory alive.
type Memory = Arc<Vec<Buffer>>;

/// Where leases end. Nothing else is done under this lock, so a buffer can be dropped anywhere, even
/// inside the allocator.
#[derive(Clone, Default)]
pub(super) struct DropQueue(Arc<Mutex<DropState>>);

#[derive(Default)]
struct DropState {
    /// The leases that have ended since the allocator last looked.
    ended: Vec<(usize, Holder)>,
    /// By key, one handle to a block's memory for each of its leases.
    kept_alive: HashMap<usize, Vec<Memory>>,
    /// Whether the allocator is gone.
    is_closed: bool,
}

impl DropState {
    fn take_kept_alive(&mut self, key: usize) -> Option<Memory> {
        self.kept_alive.get_mut(&key)?.pop()
    }
}

impl DropQueue {
    /// A lease that will be reported under `key`.
    pub(super) fn guard(&self, key: usize, holder: Holder) -> DropGuard {
        DropGuard { key, holder, drop_queue: self.clone() }
    }

    /// Replaces `list` with the leases that have ended. The two lists trade their capacities.
    pub(super) fn take(&self, list: &mut Vec<(usize, Holder)>) {
        list.clear();
        mem::swap(&mut lock(&self.0).ended, list);
    }

    /// Keeps `memory` until `num_guards` of `key` have ended, counting those that were not taken.
    pub(super) fn keep_alive(&self, key: usize, num_guards: usize, memory: Memory) {
        lock(&self.0).kept_alive.insert(key, vec![memory; num_guards]);
    }

    /// Says that all memory has been bequeathed, and that the allocator will not look again.
    pub(super) fn close(&self) {
        let mut state = lock(&self.0);
        state.is_closed = true;
        let ended = mem::take(&mut state.ended);
        let unused = Vec::from_iter(ended.iter().map(|&(key, _)| state.take_kept_alive(key)));
        // Freeing memory runs handlers, which may drop other buffers.
        drop(state);
        drop(unused);
    }
}

pub(super) struct DropGuard {
    key: usize,
    holder: Holder,
    drop_queue: DropQueue,
}

impl Drop for DropGuard {
    fn drop(&mut self) {
        let mut state = lock(&self.drop_queue.0);
        if !state.is_closed {
            return state.ended.push((self.key, self.holder));
        }
        let unused = state.take_kept_alive(self.key);
        drop(state);
        drop(unused);
    }
}

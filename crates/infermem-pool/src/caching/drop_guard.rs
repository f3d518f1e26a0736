//! How the allocator learns that a buffer or a graph has been dropped.
//!
//! Each buffer and each graph owns a [`DropGuard`], which pushes its key onto the [`DropQueue`]
//! when it is dropped. The allocator drains the queue at its next call. A guard holds no memory,
//! which would cost a reference count on every page under it. The allocator keeps the memory
//! instead. If the allocator is dropped first, it leaves each block's memory in the queue until the
//! block's last guard is gone.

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

/// The guards that have been dropped. Nothing else is done under this lock, so a buffer can be
/// dropped anywhere, even inside the allocator.
#[derive(Clone, Default)]
pub(super) struct DropQueue(Arc<Mutex<DropState>>);

#[derive(Default)]
struct DropState {
    /// The guards that have been dropped since the allocator last looked.
    ended: Vec<(usize, Holder)>,
    /// By key, one handle to a block's memory for each of the block's guards.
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
    /// A guard that will be reported under `key`.
    pub(super) fn guard(&self, key: usize, holder: Holder) -> DropGuard {
        DropGuard { key, holder, drop_queue: self.clone() }
    }

    /// Replaces `list` with the guards that have been dropped. The two lists trade their
    /// capacities.
    pub(super) fn take(&self, list: &mut Vec<(usize, Holder)>) {
        list.clear();
        mem::swap(&mut lock(&self.0).ended, list);
    }

    /// Keeps `memory` until `num_guards` guards with `key` have been dropped, counting those that
    /// are still in the queue.
    pub(super) fn keep_alive(&self, key: usize, num_guards: usize, memory: Memory) {
        lock(&self.0).kept_alive.insert(key, vec![memory; num_guards]);
    }

    /// Notes that the allocator has handed over all its memory, and will not drain the queue again.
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

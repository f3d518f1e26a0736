//! The room in which blocks wait for one store.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::lock;

/// How long a save holds the device's blocks for a store that takes nothing. This goes by the
/// worker's own clock, since the engine may be asleep until those blocks come back.
const STALL_TIME: Duration = Duration::from_millis(250);

pub(super) struct Staging {
    num_blocks: usize,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    staged_blocks: usize,
    /// Counts the moments at which the store took something.
    progress: u64,
    is_stalled: bool,
}

impl Staging {
    pub(super) fn new(num_blocks: usize) -> Self {
        Self { num_blocks, state: Mutex::default(), changed: Condvar::new() }
    }

    /// The blocks in it, and whether a wait has run out since the store last took something.
    pub(super) fn status(&self) -> (usize, bool) {
        let state = lock(&self.state);
        (state.staged_blocks, state.is_stalled)
    }

    /// Takes room for `wanted` blocks. If the store stalls first, it takes what there is.
    pub(super) fn take(&self, wanted: usize, is_cancelled: impl Fn() -> bool) -> usize {
        let mut state = lock(&self.state);
        while self.num_blocks - state.staged_blocks < wanted && !state.is_stalled && !is_cancelled()
        {
            let progress = state.progress;
            let waited =
                self.changed.wait_timeout_while(state, STALL_TIME, |it| it.progress == progress);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            state.is_stalled = state.progress == progress;
        }
        let taken = wanted.min(self.num_blocks - state.staged_blocks);
        state.staged_blocks += taken;
        taken
    }

    /// Gives back room for `num_blocks`, and counts that as progress.
    pub(super) fn release(&self, num_blocks: usize) {
        let mut state = lock(&self.state);
        state.staged_blocks -= num_blocks;
        (state.progress, state.is_stalled) = (state.progress + 1, false);
        self.changed.notify_all();
    }

    /// Has whoever waits look again.
    pub(super) fn wake(&self) {
        self.release(0);
    }
}

//! How far one transfer has got on this worker.
//!
//! Several threads may work on one transfer, each through a clone of its [`JobHandle`]. When the
//! last handle is dropped, the job's outcome goes to [`Completions`], and from there into the
//! worker's next report.

use std::sync::{Arc, Mutex};

use super::mover::{DeviceBuffers, Direction, Move, Mover};
use super::thread::Signal;
use crate::plan::{Outcome, TransferId};
use crate::{Error, Result, lock};

/// What the worker has yet to report, and how it is told that there is some.
#[derive(Default)]
pub(super) struct Completions {
    pub(super) ended: Mutex<Vec<(TransferId, Outcome)>>,
    pub(super) signal: Signal,
}

/// One transfer on this worker. It ends once it has no [`JobHandle`] left. A job that copies also
/// ends once it is cancelled and no copy is under way, even if a handle is stuck in a call on a
/// store.
pub(super) struct Job {
    id: TransferId,
    state: Mutex<State>,
    completions: Arc<Completions>,
}

struct State {
    num_handles: usize,
    /// Copies that touch the device's blocks right now.
    num_copies: usize,
    may_copy: bool,
    is_cancelled: bool,
    /// Absent once the job has ended, so that a handle stuck in a store keeps no device memory
    /// alive.
    device_buffers: Option<DeviceBuffers>,
    /// Absent once the job has ended.
    outcome: Option<Outcome>,
}

impl Job {
    /// Starts a job that copies `num_blocks` of `device_buffers`, if it has one, and gives its
    /// first handle.
    pub(super) fn start(
        id: TransferId,
        num_blocks: usize,
        device_buffers: Option<Result<DeviceBuffers>>,
        completions: &Arc<Completions>,
    ) -> JobHandle {
        let may_copy = device_buffers.is_some();
        let (device_buffers, error) =
            device_buffers.transpose().map_or_else(|error| (None, Some(error)), |it| (it, None));
        let is_cancelled = error.is_some();
        let outcome = Some(Outcome { done: vec![false; num_blocks], error, ..Outcome::default() });
        let state = State {
            num_handles: 1,
            num_copies: 0,
            may_copy,
            is_cancelled,
            device_buffers,
            outcome,
        };
        JobHandle(Arc::new(Self { id, state: state.into(), completions: Arc::clone(completions) }))
    }

    /// Lets no further copy start.
    pub(super) fn cancel(&self) {
        self.change(|state| state.is_cancelled = true);
    }

    /// Cancels it if it may touch the device's blocks, and tells whether no copy does any more.
    pub(super) fn stop_copying(&self) -> bool {
        self.change(|state| {
            state.is_cancelled |= state.may_copy;
            state.num_copies == 0
        })
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let result = change(&mut state);
        let is_stopped = state.may_copy && state.is_cancelled;
        let is_over = state.num_copies == 0 && (state.num_handles == 0 || is_stopped);
        if let Some(outcome) = state.outcome.take_if(|_| is_over) {
            // Let go of the buffers first: the scheduler may shrink the pool as soon as it hears of
            // the end.
            state.device_buffers = None;
            drop(state);
            lock(&self.completions.ended).push((self.id, outcome));
            self.completions.signal.raise();
        }
        result
    }
}

/// A thread's share in a job.
pub(super) struct JobHandle(Arc<Job>);

impl JobHandle {
    pub(super) fn job(&self) -> &Arc<Job> {
        &self.0
    }

    pub(super) fn id(&self) -> TransferId {
        self.0.id
    }

    pub(super) fn is_cancelled(&self) -> bool {
        lock(&self.0.state).is_cancelled
    }

    /// Adds to the outcome, unless the job has ended.
    pub(super) fn report(&self, add: impl FnOnce(&mut Outcome)) {
        lock(&self.0.state).outcome.as_mut().map(add);
    }

    pub(super) fn fail(&self, error: Error) {
        tracing::warn!(transfer = self.id(), %error, "a transfer has failed");
        self.report(|outcome| _ = outcome.error.get_or_insert(error));
    }

    /// Makes `moves`, which are the transfer's blocks at `places`, and tells whether it did.
    pub(super) fn copy(
        &self,
        mover: &Mover,
        direction: Direction,
        places: impl IntoIterator<Item = u32>,
        moves: &[Move],
    ) -> bool {
        let Some((copying, device_buffers)) = self.begin_copy() else { return false };
        let copied = mover.copy(&device_buffers, direction, moves);
        drop(device_buffers);
        copying.end(places, copied)
    }

    /// As [`copy`](Self::copy), but it does not wait. `end` hears whether the copy was made, and
    /// the job has a handle until `end` has returned.
    pub(super) fn start_copy(
        &self,
        mover: &mut Mover,
        direction: Direction,
        places: Vec<u32>,
        moves: Vec<Move>,
        end: impl FnOnce(bool) + Send + 'static,
    ) {
        let Some((copying, device_buffers)) = self.begin_copy() else {
            drop(moves);
            return end(false);
        };
        let handle = self.clone();
        mover.start(device_buffers, direction, moves, move |copied| {
            end(copying.end(places, copied));
            drop(handle);
        });
    }

    /// Counts one more copy, unless the job is cancelled.
    fn begin_copy(&self) -> Option<(Copying, DeviceBuffers)> {
        let device_buffers = self.0.change(|state| {
            let device_buffers = state.device_buffers.clone().filter(|_| !state.is_cancelled)?;
            state.num_copies += 1;
            Some(device_buffers)
        })?;
        Some((Copying(self.clone()), device_buffers))
    }
}

impl Clone for JobHandle {
    fn clone(&self) -> Self {
        lock(&self.0.state).num_handles += 1;
        Self(Arc::clone(&self.0))
    }
}

impl Drop for JobHandle {
    fn drop(&mut self) {
        self.0.change(|state| state.num_handles -= 1);
    }
}

/// A copy that may touch the device's blocks until this is dropped.
struct Copying(JobHandle);

impl Copying {
    fn end(self, places: impl IntoIterator<Item = u32>, copied: Result<()>) -> bool {
        let mark = |outcome: &mut Outcome| {
            places.into_iter().for_each(|at| outcome.done[at as usize] = true)
        };
        copied.map(|()| self.0.report(mark)).map_err(|error| self.0.fail(error)).is_ok()
    }
}

impl Drop for Copying {
    fn drop(&mut self) {
        self.0.0.change(|state| state.num_copies -= 1);
    }
}

//! Host functions, and how their failures reach streams and events.
//!
//! The driver calls `run_next` once for each queued function, in order, and that takes the function
//! from the front of its stream's list. The driver knows nothing of their failures. So the first is
//! stored for the stream's next wait, and is copied into the [`Outcome`] of each event recorded
//! after it. A stream that waits for such an event queues a function that inherits the failure.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock};

use super::driver::{Driver, Handle, call};
use super::progress::{HOST_FUNCTION, Predecessors, SyncPoint};
use crate::backend::{deferred, run_host_task};
use crate::{Error, HostTask, Result, lock};

/// Whether a stream had failed at an event. It is set before the event completes.
pub(super) type Outcome = OnceLock<Result<()>>;

pub(super) enum HostFunction {
    Task(Arc<dyn HostTask>),
    /// Takes over the failure, if any, of an event that the stream has waited for.
    Inherit(Arc<Outcome>),
}

struct Job {
    /// `None` while it runs.
    work: Option<(HostFunction, SyncPoint, Predecessors)>,
    /// The outcomes of the events recorded between this function and the next.
    outcomes: Vec<Arc<Outcome>>,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    failure: Option<Error>,
}

/// The host functions of one stream. A stream that has none queues nothing extra on the GPU.
#[derive(Default)]
pub(super) struct HostFunctions(Mutex<State>);

impl HostFunctions {
    /// The context must be current, and the stream's queue locked.
    pub(super) fn launch(
        self: &Arc<Self>,
        driver: &Driver,
        stream: Handle,
        work: (HostFunction, SyncPoint, Predecessors),
    ) -> Result<()> {
        lock(&self.0).jobs.push_back(Job { work: Some(work), outcomes: Vec::new() });
        let data = Arc::into_raw(Arc::clone(self));
        // SAFETY: the stream is live, and `data` is the strong reference that `run_next` expects.
        let launched =
            unsafe { call!(driver, cuLaunchHostFunc(stream, run_next, data.cast_mut().cast())) };
        if launched.is_err() {
            // SAFETY: the driver refused the function, so `run_next` will not take this reference.
            drop(unsafe { Arc::from_raw(data) });
        }
        launched
    }

    /// Takes back the function whose launch failed. Dropping it may run any code.
    pub(super) fn take_back(&self) -> impl Sized + use<> {
        lock(&self.0).jobs.pop_back()
    }

    /// The outcome of an event that is recorded now. The stream's queue must be locked.
    pub(super) fn outcome(&self) -> Arc<Outcome> {
        let (outcome, state) = (Arc::<Outcome>::default(), &mut *lock(&self.0));
        match state.jobs.back_mut() {
            Some(job) => job.outcomes.push(Arc::clone(&outcome)),
            None => _ = outcome.set(state.failure.clone().map_or(Ok(()), Err)),
        }
        outcome
    }

    pub(super) fn take_failure(&self) -> Result<()> {
        lock(&self.0).failure.take().map_or(Ok(()), Err)
    }

    /// Drops the functions that are left once the stream is over: a lost context runs none.
    pub(super) fn abandon(&self) {
        let jobs = std::mem::take(&mut lock(&self.0).jobs);
        if catch_unwind(AssertUnwindSafe(move || drop(jobs))).is_err() {
            tracing::warn!("dropping a host function that never ran panicked");
        }
    }

    fn run_next(&self) {
        let work = lock(&self.0).jobs.front_mut().and_then(|job| job.work.take());
        let Some((function, at, predecessors)) = work else { return };
        predecessors.mark_done();
        at.progress.advance(at.number - 1);
        HOST_FUNCTION.set(Some((at.progress.id(), at.number)));
        let mut failure = match function {
            HostFunction::Task(task) => run_host_task(task).err(),
            HostFunction::Inherit(outcome) => outcome.get().cloned().and_then(Result::err),
        };
        let mut state = lock(&self.0);
        if state.failure.is_none() {
            state.failure = failure.take();
        }
        for outcome in state.jobs.pop_front().into_iter().flat_map(|job| job.outcomes) {
            _ = outcome.set(state.failure.clone().map_or(Ok(()), Err));
        }
        drop(state);
        if let Some(error) = failure {
            tracing::warn!(%error, "work failed on a stream that had already failed");
        }
    }
}

/// # Safety
///
/// `data` is from `Arc::<HostFunctions>::into_raw`, and this takes over that reference.
unsafe extern "C" fn run_next(data: *mut c_void) {
    // SAFETY: `launch` made `data` in that way, for this one call.
    let functions = unsafe { Arc::from_raw(data.cast_const().cast::<HostFunctions>()) };
    let outer = HOST_FUNCTION.get();
    // Nothing may unwind into the driver, not even from a subscriber or from dropping an error.
    deferred::as_host_function(|| _ = catch_unwind(AssertUnwindSafe(move || functions.run_next())));
    HOST_FUNCTION.set(outer);
}

//! Host functions, and the failures that they hand to streams and events.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, OnceLock};

use super::deferred::HOST_FUNCTION;
use super::driver::{Driver, Handle, call};
use super::progress::{Past, Point};
use crate::host::work;
use crate::{Error, HostTask, Result, lock};

/// Whether a stream had failed at an event. It is set before the event completes.
pub(super) type Outcome = OnceLock<Result<()>>;

pub(super) enum Function {
    Task(Arc<dyn HostTask>),
    /// Takes over the failure, if any, of an event that the stream has waited for.
    Inherit(Arc<Outcome>),
}

struct Job {
    /// `None` while it runs.
    work: Option<(Function, Point, Past)>,
    /// Of the events recorded between this function and the next.
    outcomes: Vec<Arc<Outcome>>,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    failure: Option<Error>,
}

/// The host functions of one stream. One that has none pays nothing for them on the GPU.
#[derive(Default)]
pub(super) struct Functions(Mutex<State>);

impl Functions {
    /// The context must be current, and the stream's order locked.
    pub(super) fn launch(
        self: &Arc<Self>,
        driver: &Driver,
        stream: Handle,
        work: (Function, Point, Past),
    ) -> Result<()> {
        lock(&self.0).jobs.push_back(Job { work: Some(work), outcomes: Vec::new() });
        let data = Arc::into_raw(Arc::clone(self));
        // SAFETY: the stream is live, and `run_next` gets the count that it expects.
        let launched =
            unsafe { call!(driver, cuLaunchHostFunc(stream, run_next, data.cast_mut().cast())) };
        if launched.is_err() {
            // SAFETY: the driver refused, so the count is still ours.
            drop(unsafe { Arc::from_raw(data) });
        }
        launched
    }

    /// Takes back the function whose launch failed. Dropping it may run any code.
    pub(super) fn take_back(&self) -> impl Sized + use<> {
        lock(&self.0).jobs.pop_back()
    }

    /// The outcome of an event that is recorded now. The stream's order must be locked.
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
        _ = work::contain(move || {
            drop(jobs);
            Ok(())
        });
    }

    fn run_next(&self) {
        let work = lock(&self.0).jobs.front_mut().and_then(|job| job.work.take());
        let Some((function, at, past)) = work else { return };
        past.mark_done();
        at.progress.advance(at.number - 1);
        HOST_FUNCTION.set(Some((at.progress.id(), at.number)));
        let mut failure = match function {
            Function::Task(task) => work::call(task).err(),
            Function::Inherit(outcome) => outcome.get().cloned().and_then(Result::err),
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
/// `data` is a count on an `Arc<Functions>`, which this takes over.
unsafe extern "C" fn run_next(data: *mut c_void) {
    // SAFETY: as the caller promises.
    let functions = unsafe { Arc::from_raw(data.cast_const().cast::<Functions>()) };
    let outer = HOST_FUNCTION.get();
    // Nothing may unwind into the driver, not even from a subscriber or from dropping an error.
    _ = work::contain(move || {
        functions.run_next();
        Ok(())
    });
    HOST_FUNCTION.set(outer);
}

//! A stream that runs on its own thread.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::thread::{self, ThreadId};

use smallvec::SmallVec;

use super::work;
use crate::backend::{is_in_view, run_host_task};
use crate::error::catch_panic;
use crate::{Buffer, CopyPiece, CopyRange, Error, HostTask, Result, lock};

/// An operation that owns all it needs.
pub(super) enum Job {
    Upload(Vec<u8>, Buffer),
    Copy { src: Buffer, dst: Buffer, ranges: SmallVec<[CopyRange; 1]> },
    CopyPieces(Vec<(Buffer, Buffer, CopyRange)>),
    Memset(Buffer, u8),
    Call(Arc<dyn HostTask>),
    Wait(Arc<HostEvent>),
    Complete(Arc<HostEvent>),
}

/// An event of a queued stream.
pub(super) struct HostEvent {
    outcome: OnceLock<Result<()>>,
    worker: Option<ThreadId>,
}

impl HostEvent {
    pub(super) fn is_complete(&self) -> Result<bool> {
        self.outcome.get().cloned().transpose().map(|outcome| outcome.is_some())
    }

    pub(super) fn wait(&self) -> Result<()> {
        if self.outcome.get().is_none() && would_deadlock(self.worker) {
            return Err(Error::WouldDeadlock);
        }
        self.outcome.wait().clone()
    }
}

/// Whether waiting for the stream of `worker` might never end: this thread is that worker, or has
/// a claim that the worker may need.
fn would_deadlock(worker: Option<ThreadId>) -> bool {
    is_in_view() || worker == Some(thread::current().id())
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    num_pushed: u64,
    num_done: u64,
    failure: Option<Error>,
    is_closed: bool,
}

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    pushed: Condvar,
    done: Condvar,
    worker: OnceLock<ThreadId>,
}

impl Queue {
    pub(super) fn start() -> Result<Arc<Self>> {
        let queue = Arc::new(Self::default());
        let shared = Arc::clone(&queue);
        let worker = thread::Builder::new()
            .name("infermem-stream".to_owned())
            .spawn(move || shared.serve())
            .map_err(|cause| Error::Backend {
                operation: "starting a stream",
                cause: Arc::new(cause),
            })?;
        queue.worker.get_or_init(|| worker.thread().id());
        Ok(queue)
    }

    pub(super) fn push(&self, job: Job) {
        let mut state = lock(&self.state);
        state.jobs.push_back(job);
        state.num_pushed += 1;
        drop(state);
        self.pushed.notify_one();
    }

    pub(super) fn record(&self) -> Arc<HostEvent> {
        let event =
            Arc::new(HostEvent { outcome: OnceLock::new(), worker: self.worker.get().copied() });
        self.push(Job::Complete(Arc::clone(&event)));
        event
    }

    pub(super) fn synchronize(&self) -> Result<()> {
        if would_deadlock(self.worker.get().copied()) {
            return Err(Error::WouldDeadlock);
        }
        let state = lock(&self.state);
        let target = state.num_pushed;
        let state = self.done.wait_while(state, |state| state.num_done < target);
        state.unwrap_or_else(PoisonError::into_inner).failure.take().map_or(Ok(()), Err)
    }

    /// Lets the thread end once the queue is empty.
    pub(super) fn close(&self) {
        lock(&self.state).is_closed = true;
        self.pushed.notify_one();
    }

    fn serve(&self) {
        while let Some(job) = self.next_job() {
            let mut failure = catch_panic(|| self.run(job)).err();
            let mut state = lock(&self.state);
            if state.failure.is_none() {
                state.failure = failure.take();
            }
            state.num_done += 1;
            drop(state);
            self.done.notify_all();
            if let Some(error) = failure {
                tracing::warn!(%error, "work failed on a stream that had already failed");
            }
        }
        let unseen = lock(&self.state).failure.take();
        if let Some(error) = unseen {
            tracing::warn!(%error, "a stream was dropped before it could return its failure");
        }
    }

    fn next_job(&self) -> Option<Job> {
        let is_idle = |state: &mut State| state.jobs.is_empty() && !state.is_closed;
        let state = self.pushed.wait_while(lock(&self.state), is_idle);
        state.unwrap_or_else(PoisonError::into_inner).jobs.pop_front()
    }

    fn run(&self, job: Job) -> Result<()> {
        match job {
            Job::Upload(src, dst) => work::upload(&src, &dst),
            Job::Copy { src, dst, ranges } => work::copy(&src, &dst, ranges.into_iter()),
            Job::CopyPieces(pieces) => work::copy_pieces(
                pieces.iter().map(|(src, dst, range)| CopyPiece::new(src, dst, *range)),
            ),
            Job::Memset(dst, value) => work::memset(&dst, value),
            Job::Call(task) => run_host_task(task),
            Job::Wait(event) => event.wait(),
            Job::Complete(event) => {
                event.outcome.get_or_init(|| lock(&self.state).failure.clone().map_or(Ok(()), Err));
                Ok(())
            }
        }
    }
}

//! A stream of the driver, and how it finds out that its work is done.
//!
//! Queued work must keep its buffers alive, but the driver does not say when an operation ends. A
//! callback for each would be slow, and could not free anything. So the stream numbers its
//! operations, and keeps each buffer under the number of the operation that uses it:
//!
//! ```text
//! operations   1  2  3  4  5  6  7
//! markers            ^           ^      events, recorded every few operations
//! progress           3                  the last marker that the GPU was seen to pass
//! keep_alive            a  a  b  c      dropped once progress reaches their numbers
//! ```
//!
//! Later calls on the stream poll the markers, advance the [`Progress`], and *retire* the finished
//! operations by dropping what they kept alive. So buffers are dropped on callers' threads, never
//! on the driver's. The manual's page on CUDA gives the order of the locks.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, TryLockError};
use std::thread::{self, ThreadId};

use super::batch::{Batch, CopyOptions};
use super::context::{Context, Waiter};
use super::driver::{Driver, Handle, PER_THREAD, call, log_failure, retry_once};
use super::event::DriverEvent;
use super::host_functions::HostFunctions;
use super::keep_alive::KeepAlive;
use super::progress::{Predecessors, Progress, SyncPoint};
use super::staging::Staging;
use crate::backend::{deferred, is_in_view};
use crate::{Error, Result, StreamMode, lock};

/// At most this many operations go by without a marker.
const OPS_PER_MARKER: u64 = 32;

thread_local! {
    static IS_RETIRING: Cell<bool> = const { Cell::new(false) };
}

/// The state of submission. Its lock is held from numbering an operation to giving it to the
/// driver, so that the driver runs operations in the order of their numbers.
#[derive(Default)]
pub(super) struct Queue {
    /// The number of the latest operation.
    pub(super) last: u64,
    /// The latest operation that a marker covers.
    marked: u64,
    /// The operations of other streams that this one has been told to wait for.
    pub(super) predecessors: Predecessors,
    pub(super) staging: Staging,
    pub(super) batch: Batch,
    /// On the per-thread stream: the thread of the latest operation, and an event just after it.
    tail: Option<(ThreadId, DriverEvent)>,
}

#[derive(Default)]
struct Markers {
    /// Each with the last operation before it, oldest first.
    pending: VecDeque<(u64, DriverEvent)>,
    /// The threads that are waiting for a marker. While there are any, no marker is dropped, since
    /// its event could then be recorded again.
    num_waiters: usize,
}

pub(super) struct GpuStream {
    pub(super) context: Arc<Context>,
    pub(super) handle: Handle,
    pub(super) mode: StreamMode,
    pub(super) copy_options: CopyOptions,
    pub(super) progress: Arc<Progress>,
    pub(super) functions: Arc<HostFunctions>,
    pub(super) queue: Mutex<Queue>,
    markers: Mutex<Markers>,
    /// Each with the number of the operation that uses it.
    pub(super) keep_alive: Mutex<VecDeque<(u64, KeepAlive)>>,
    /// Locked while buffers are dropped, so that no other thread reports their work done too early.
    retiring: Mutex<()>,
    /// Keeps the stream alive, if it is an engine's.
    owner: Option<Box<dyn Send + Sync>>,
}

impl GpuStream {
    pub(super) fn new(
        context: &Arc<Context>,
        handle: Handle,
        mode: StreamMode,
        copy_options: CopyOptions,
        owner: Option<Box<dyn Send + Sync>>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|stream| Self {
            context: Arc::clone(context),
            handle,
            mode,
            copy_options,
            progress: Progress::new(stream.clone()),
            functions: Arc::default(),
            queue: Mutex::default(),
            markers: Mutex::default(),
            keep_alive: Mutex::default(),
            retiring: Mutex::default(),
            owner,
        })
    }

    pub(super) fn is_adopted(&self) -> bool {
        self.owner.is_some()
    }

    #[inline]
    pub(super) fn refuse_capture(&self, operation: &'static str) -> Result<()> {
        self.context.captures.refuse(self.handle, operation)
    }

    pub(super) fn point(&self, number: u64) -> SyncPoint {
        SyncPoint { progress: Arc::clone(&self.progress), number }
    }

    /// The per-thread stream is a different stream on each thread. If another thread queued the
    /// latest operation, this makes the calling thread's stream wait for it.
    pub(super) fn follow_other_thread(&self, driver: &Driver, queue: &Queue) -> Result<()> {
        match &queue.tail {
            // SAFETY: the stream and the event are live, and the caller has made the context current.
            Some((thread, tail)) if *thread != thread::current().id() => unsafe {
                call!(driver, cuStreamWaitEvent(self.handle, tail.handle, 0))
            },
            _ => Ok(()),
        }
    }

    /// Ends an operation, and says whether it has recorded a marker. The operation is already
    /// queued, so a failure here is not its failure: the next marker will cover it.
    pub(super) fn end_operation(
        &self,
        driver: &Driver,
        queue: &mut Queue,
        wants_marker: bool,
    ) -> bool {
        if self.handle == PER_THREAD {
            match self.context.record(self.handle, Waiter::Stream) {
                Ok(tail) => queue.tail = Some((thread::current().id(), tail)),
                // Without an event no other thread could wait for this operation, so finish it now.
                Err(error) => {
                    tracing::debug!(%error, "recording an event on the per-thread stream failed");
                    log_failure("waiting for the stream", self.drain(driver, queue.last));
                }
            }
        }
        let is_due = wants_marker || queue.last - queue.marked >= OPS_PER_MARKER;
        let log = |error: &Error| tracing::debug!(%error, "recording a marker failed");
        is_due
            && self.mode == StreamMode::Queued
            && self.record_marker(queue).inspect_err(log).is_ok()
    }

    /// Makes sure that a marker covers every operation so far.
    pub(super) fn record_marker(&self, queue: &mut Queue) -> Result<()> {
        if queue.marked < queue.last && !self.progress.has_done(queue.last) {
            self.refuse_capture("waiting for the stream's work")?;
            let event = self.context.raw.enter_to_queue(|driver| {
                self.follow_other_thread(driver, queue)?;
                self.context.record(self.handle, Waiter::Thread)
            })?;
            lock(&self.markers).pending.push_back((queue.last, event));
        }
        queue.marked = queue.last;
        Ok(())
    }

    /// As [`poll`](Self::poll), just after a marker was recorded. That one is too new to be worth
    /// a call of the driver, so nothing is polled if it is the only one.
    pub(super) fn poll_older_markers(&self) -> Result<()> {
        let is_alone = lock(&self.markers).pending.len() <= 1;
        if is_alone { Ok(()) } else { self.poll() }
    }

    /// Advances the progress to the last marker that the GPU has passed. This never waits.
    pub(super) fn poll(&self) -> Result<()> {
        let markers = &mut *lock(&self.markers);
        for (number, event) in &markers.pending {
            if !self.progress.has_done(*number) && !event.poll(false)? {
                break;
            }
            self.progress.advance(*number);
        }
        let is_passed = |(number, _): &mut (u64, _)| self.progress.has_done(*number);
        while markers.num_waiters == 0 && markers.pending.pop_front_if(is_passed).is_some() {}
        Ok(())
    }

    /// Waits for the first marker that covers an operation, and says whether there was one.
    pub(super) fn wait_for_marker(&self, number: u64) -> Result<bool> {
        let mut markers = lock(&self.markers);
        if self.progress.has_done(number) {
            return Ok(true);
        }
        let Some((number, event)) = markers.pending.iter().find(|(marker, _)| *marker >= number)
        else {
            return Ok(false);
        };
        let (number, event) = (*number, event.handle);
        markers.num_waiters += 1;
        drop(markers);
        // SAFETY: the event stays live, because no marker is dropped while `num_waiters` is above
        // zero.
        let outcome =
            self.context.raw.enter(|driver| unsafe { call!(driver, cuEventSynchronize(event)) });
        lock(&self.markers).num_waiters -= 1;
        outcome.map(|()| self.progress.advance(number)).map(|()| true)
    }

    pub(super) fn wait_for(&self, number: u64) -> Result<()> {
        while !self.wait_for_marker(number)? {
            self.record_marker(&mut lock(&self.queue))?;
        }
        Ok(())
    }

    /// Waits for the driver's stream, which has the operations up to `number`. They have ended even
    /// if this fails: the wait is retried, and fails twice only in a lost context, where nothing
    /// runs.
    ///
    /// This is the wait that ends an engine's step, with the GPU idle until the thread goes on. So it
    /// follows the context's scheduling flags, and by default spins. Waits for events sleep.
    pub(super) fn drain(&self, driver: &Driver, number: u64) -> Result<()> {
        let synchronize = || {
            let _relaxed = driver.relax()?;
            // SAFETY: the stream is live, and the context is current.
            unsafe { call!(driver, cuStreamSynchronize(self.handle)) }
                .map(|()| self.progress.advance(number))
        };
        synchronize().inspect_err(|_| retry_once(synchronize))
    }

    /// Drops what finished operations kept alive. That runs users' handlers and destructors, so the
    /// caller must hold no lock of the stream.
    ///
    /// If another thread is doing the same, `must_finish` waits for it, where waiting is safe.
    pub(super) fn retire(&self, must_finish: bool) {
        struct Restore(bool);

        impl Drop for Restore {
            fn drop(&mut self) {
                IS_RETIRING.set(self.0);
            }
        }

        let is_nested = Restore(IS_RETIRING.replace(true));
        let turn = match self.retiring.try_lock() {
            Ok(turn) => Some(turn),
            Err(TryLockError::Poisoned(turn)) => Some(turn.into_inner()),
            Err(TryLockError::WouldBlock) if !must_finish => return,
            // The other thread may be in a free that waits for this view or host function.
            Err(TryLockError::WouldBlock) if is_in_view() || deferred::is_in_host_function() => {
                return;
            }
            Err(TryLockError::WouldBlock) => (!is_nested.0).then(|| lock(&self.retiring)),
        };
        let is_done = |(number, _): &mut (u64, _)| self.progress.has_done(*number);
        let next = || lock(&self.keep_alive).pop_front_if(is_done);
        while next().is_some() {}
        deferred::catch_up();
        drop(turn);
    }

    /// Finds out what has finished and retires it, without waiting.
    pub(super) fn reclaim(&self) {
        if let Ok(mut queue) = self.queue.try_lock() {
            log_failure("recording a marker", self.record_marker(&mut queue));
        }
        log_failure("polling a stream", self.poll());
        self.retire(false);
    }
}

impl Drop for GpuStream {
    fn drop(&mut self) {
        self.progress.advance(u64::MAX);
        if let Err(error) = self.functions.take_failure() {
            tracing::warn!(%error, "a stream was dropped before it could return its failure");
        }
        self.functions.abandon();
        // An engine's owner may destroy its stream, so the context must outlive that too.
        let (context, stream, owner) = (Arc::clone(&self.context), self.handle, self.owner.take());
        deferred::release(move || match owner {
            Some(owner) => context.raw.drop_engine_owned(owner),
            None => {
                // SAFETY: we created the stream, and never use it again. The driver lets kernels that
                // an engine has queued on it finish.
                context.raw.clean_up(|driver| unsafe { call!(driver, cuStreamDestroy_v2(stream)) })
            }
        });
    }
}

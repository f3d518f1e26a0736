//! Putting work on a stream, and waiting for it.
//!
//! Every operation takes the same steps, in [`GpuStream::run`]:
//!
//! 1. Lock the stream's queue, and announce the operation on the pinned buffers that it touches.
//! 2. Keep its buffers alive under its number.
//! 3. Call the driver.
//! 4. Record a marker if one is due, and unlock.
//! 5. Retire earlier operations that have finished.

use std::sync::{Arc, MutexGuard};

use super::context::Waiter;
use super::driver::{Driver, call, log_failure, retry_once};
use super::event::DriverEvent;
use super::host_functions::{HostFunction, Outcome};
use super::keep_alive::KeepAlive;
use super::progress::Predecessors;
use super::raw_context::refuse_host_function;
use super::staging::num_pieces;
use super::stream::{GpuStream, Queue};
use crate::backend::deferred::{is_in_host_function, may_block};
use crate::backend::{MergedRanges, is_in_view, run_host_task, start_transfer};
use crate::{Access, Buffer, CopyPiece, Error, HostTask, Result, StreamMode, lock};

/// A caller this far ahead of the GPU waits for it, which bounds what the stream keeps alive.
const MAX_OPS_IN_FLIGHT: u64 = 4096;

/// What is behind an [`Event`](crate::Event).
pub(super) struct GpuEvent {
    pub(super) raw: DriverEvent,
    /// All that is done once it completes.
    predecessors: Predecessors,
    outcome: Arc<Outcome>,
}

impl GpuEvent {
    pub(super) fn poll(&self, block: bool) -> Result<bool> {
        if is_in_host_function() && block {
            return Err(Error::WouldDeadlock);
        }
        if !self.raw.poll(block && !is_in_view())? {
            return if block { Err(Error::WouldDeadlock) } else { Ok(false) };
        }
        self.predecessors.retire();
        self.outcome.get().cloned().unwrap_or(Ok(())).map(|()| true)
    }
}

/// The buffers of an operation, each with whether it is written.
pub(super) type Touched<'a> = [(&'a Buffer, bool)];

// Every buffer here belongs to this device and is long enough, as `Backend::submit` requires.
impl GpuStream {
    pub(super) fn upload(&self, src: &[u8], dst: &Buffer) -> Result<()> {
        self.refuse_capture("uploading from a slice")?;
        if src.is_empty() {
            return Ok(());
        }
        if self.mode == StreamMode::Inline {
            // SAFETY: `run` keeps `dst` alive, and waits for the copy while `src` is still borrowed.
            return self.run(&[(dst, true)], None, 1, true, |driver, _| unsafe {
                let from = src.as_ptr().expose_provenance() as u64;
                call!(driver, cuMemcpyAsync(dst.address() as u64, from, src.len(), self.handle))
            });
        }
        // SAFETY: `run` keeps `dst` alive until the last piece is done.
        self.run(&[(dst, true)], None, num_pieces(src.len()), false, |driver, queue| unsafe {
            self.upload_staged(driver, queue, src, dst.address())
        })
    }

    pub(super) fn download(&self, src: &Buffer, dst: &mut [u8]) -> Result<()> {
        self.synchronize()?;
        if dst.is_empty() {
            return Ok(());
        }
        if src.is_mappable() {
            return src.map(|src: &[u8]| dst.copy_from_slice(&src[..dst.len()]));
        }
        // SAFETY: `run` keeps `src` alive, and waits for the copy while `dst` is still borrowed.
        self.run(&[(src, false)], None, 1, true, |driver, _| unsafe {
            let to = dst.as_mut_ptr().expose_provenance() as u64;
            call!(driver, cuMemcpyAsync(to, src.address() as u64, dst.len(), self.handle))
        })
    }

    pub(super) fn copy(&self, src: &Buffer, dst: &Buffer, ranges: MergedRanges<'_>) -> Result<()> {
        let pieces = ranges.map(|range| CopyPiece::new(src, dst, range));
        self.copy_batch(&[(src, false), (dst, true)], pieces)
    }

    pub(super) fn copy_pieces(&self, pieces: &[CopyPiece<'_>]) -> Result<()> {
        let touched = pieces.iter().flat_map(|piece| [(piece.src, false), (piece.dst, true)]);
        let mut touched = Vec::from_iter(touched);
        // Each handle once: as written, if any piece writes it.
        touched.sort_unstable_by_key(|&(buffer, writes)| (std::ptr::from_ref(buffer), !writes));
        touched.dedup_by_key(|(buffer, _)| std::ptr::from_ref(*buffer));
        self.copy_batch(&touched, pieces.iter().copied())
    }

    /// `touched` has every buffer of `pieces`.
    fn copy_batch<'a>(
        &self,
        touched: &Touched<'_>,
        pieces: impl Iterator<Item = CopyPiece<'a>> + Clone,
    ) -> Result<()> {
        self.prepare_copies(pieces.clone());
        // SAFETY: the stream, or the graph that it is captured into, keeps the buffers alive.
        self.run_or_capture(touched, None, |driver, queue| unsafe {
            self.queue_copies(driver, queue, pieces)
        })
    }

    pub(super) fn memset(&self, dst: &Buffer, value: u8) -> Result<()> {
        if dst.len_bytes() == 0 {
            return Ok(());
        }
        // SAFETY: the stream, or the graph that it is captured into, keeps `dst` alive.
        self.run_or_capture(&[(dst, true)], None, |driver, _| unsafe {
            call!(
                driver,
                cuMemsetD8Async(dst.address() as u64, value, dst.len_bytes(), self.handle)
            )
        })
    }

    pub(super) fn call(&self, task: Arc<dyn HostTask>) -> Result<()> {
        self.refuse_capture("queueing a host function")?;
        match self.mode {
            // Even an inline stream may have an engine's kernels in flight.
            StreamMode::Inline => self.synchronize().and_then(|()| run_host_task(task)),
            StreamMode::Queued => self.launch(HostFunction::Task(task)),
        }
    }

    fn launch(&self, function: HostFunction) -> Result<()> {
        self.retire(false);
        // A function that is not launched is dropped out here, since its destructor needs no lock
        // held.
        let (mut function, mut refused) = (Some(function), None);
        self.run(&[], None, 1, false, |driver, queue| {
            self.prime_staging(driver, queue)?;
            let Some(function) = function.take() else { return Ok(()) };
            let work = (function, self.point(queue.last + 1), queue.predecessors.clone());
            let launched = self.functions.launch(driver, self.handle, work);
            launched.inspect_err(|_| refused = Some(self.functions.take_back()))
        })
    }

    pub(super) fn wait(&self, event: &GpuEvent) -> Result<()> {
        self.refuse_capture("waiting for an event")?;
        if self.mode == StreamMode::Inline {
            return event.poll(true).map(drop);
        }
        self.run(&[], None, 1, false, |driver, queue| {
            // SAFETY: the stream and the event are live.
            unsafe { call!(driver, cuStreamWaitEvent(self.handle, event.raw.handle, 0)) }?;
            event.predecessors.points().iter().for_each(|point| queue.predecessors.add(point));
            self.progress.add_dependencies(queue.last + 1, &event.predecessors);
            Ok(())
        })?;
        match event.outcome.get() {
            Some(Ok(())) => Ok(()),
            _ => self.launch(HostFunction::Inherit(Arc::clone(&event.outcome))),
        }
    }

    pub(super) fn record(&self) -> Result<GpuEvent> {
        let event = self.context.raw.enter_to_queue(|driver| {
            let queue = lock(&self.queue);
            self.refuse_capture("recording an event")?;
            self.follow_other_thread(driver, &queue)?;
            let raw = self.context.record(self.handle, Waiter::Thread)?;
            let mut predecessors = queue.predecessors.clone();
            predecessors.add(&self.point(queue.last));
            Ok(GpuEvent { raw, predecessors, outcome: self.functions.outcome() })
        })?;
        if self.mode == StreamMode::Inline {
            event.raw.poll(true)?;
        }
        Ok(event)
    }

    pub(super) fn synchronize(&self) -> Result<()> {
        if is_in_host_function() || (self.mode == StreamMode::Queued && is_in_view()) {
            return Err(Error::WouldDeadlock);
        }
        let predecessors = self.context.raw.enter(|driver| {
            let queue = lock(&self.queue);
            self.refuse_capture("waiting for the stream")?;
            self.follow_other_thread(driver, &queue)?;
            let (last, predecessors) = (queue.last, queue.predecessors.clone());
            drop(queue);
            self.drain(driver, last).map(|()| predecessors)
        });
        self.retire(true);
        predecessors?.retire();
        self.functions.take_failure()
    }

    /// As `run`, for one operation that can be a graph's node. While the stream is being captured,
    /// the graph keeps the buffers alive instead, and `enqueue` is given no queue.
    pub(super) fn run_or_capture(
        &self,
        touched: &Touched<'_>,
        kernel: Option<KeepAlive>,
        enqueue: impl FnOnce(&Driver, Option<&mut Queue>) -> Result<()>,
    ) -> Result<()> {
        if self.context.captures.is_any() {
            refuse_host_function()?;
            // The capture cannot end while the queue is locked.
            let _queue = lock(&self.queue);
            let captures = &self.context.captures;
            if let Some(left_out) =
                captures.with(self.handle, |recording| recording.left_out.clone())
            {
                // The filter may take locks of its own, so it runs with the list of captures
                // unlocked.
                for &(buffer, writes) in touched {
                    if buffer.is_mappable() || !left_out.as_ref().is_some_and(|picks| picks(buffer))
                    {
                        captures
                            .with(self.handle, |recording| recording.keep_buffer(buffer, writes));
                    }
                }
                captures.with(self.handle, |recording| recording.keep_alive.extend(kernel));
                return self.context.raw.enter_to_queue(|driver| enqueue(driver, None));
            }
        }
        self.run(touched, kernel, 1, false, |driver, queue| enqueue(driver, Some(queue)))
    }

    /// Runs `enqueue`, which puts `count` operations on the stream, and with `waits` waits for them.
    /// The buffers and the kernel outlive whatever it has queued, even if it fails midway.
    pub(super) fn run(
        &self,
        touched: &Touched<'_>,
        kernel: Option<KeepAlive>,
        count: u64,
        waits: bool,
        enqueue: impl FnOnce(&Driver, &mut Queue) -> Result<()>,
    ) -> Result<()> {
        let keep_alive = touched.iter().map(|(buffer, _)| KeepAlive::from((*buffer).clone()));
        let keeps_any = !touched.is_empty() || kernel.is_some();
        let keep_alive = keep_alive.chain(kernel);
        let outcome = self.run_using(touched.iter().copied(), keep_alive, count, waits, enqueue);
        // Nothing is retired after a host function: a free would wait for the function, which may
        // itself be waiting for the caller.
        if keeps_any {
            self.retire(waits || self.mode == StreamMode::Inline);
        }
        outcome
    }

    /// As `run`, with a separate list of what to keep alive. It retires nothing.
    pub(super) fn run_using<'a>(
        &self,
        mut touched: impl Iterator<Item = (&'a Buffer, bool)> + Clone,
        keep_alive: impl Iterator<Item = KeepAlive>,
        count: u64,
        waits: bool,
        enqueue: impl FnOnce(&Driver, &mut Queue) -> Result<()>,
    ) -> Result<()> {
        let (waits, mut marked) = (waits || self.mode == StreamMode::Inline, None);
        let outcome = self.context.raw.enter_to_queue(|driver| {
            // A copy to or from a slice may wait inside the call that queues it.
            let _relaxed = waits.then(|| driver.relax()).transpose()?;
            let mut queue = self.begin_operation(touched.clone(), keep_alive, count)?;
            let last = queue.last + count;
            // Operations must end in order even if this one queues nothing, so a failure is retried.
            let follow = || self.follow_other_thread(driver, &queue);
            let followed = follow().inspect_err(|_| retry_once(follow));
            let queued = followed.and_then(|()| enqueue(driver, &mut queue));
            queue.last = last;
            let is_mappable = touched.any(|(buffer, _)| buffer.is_mappable());
            marked = self.end_operation(driver, &mut queue, is_mappable).then_some(last);
            drop(queue);
            if waits { queued.and(self.drain(driver, last)) } else { queued }
        });
        if let Some(last) = marked {
            log_failure("polling a stream", self.poll_older_markers());
            if may_block() {
                let oldest = last.saturating_sub(MAX_OPS_IN_FLIGHT);
                log_failure("waiting for the GPU to catch up", self.wait_for_marker(oldest));
            }
        }
        outcome
    }

    /// Locks the queue, announces the transfer so that views wait for it, and keeps the buffers
    /// alive.
    fn begin_operation<'a>(
        &self,
        touched: impl Iterator<Item = (&'a Buffer, bool)>,
        keep_alive: impl Iterator<Item = KeepAlive>,
        count: u64,
    ) -> Result<MutexGuard<'_, Queue>> {
        let access = |writes| if writes { Access::Write } else { Access::Read };
        let touched = touched.map(|(buffer, writes)| (buffer, access(writes)));
        let queue = start_transfer(touched, &self.progress, || {
            let queue = lock(&self.queue);
            self.refuse_capture("work on this stream")?;
            let last = queue.last + count;
            Ok((queue, last))
        })?;
        lock(&self.keep_alive).extend(keep_alive.map(|one| (queue.last + count, one)));
        Ok(queue)
    }
}

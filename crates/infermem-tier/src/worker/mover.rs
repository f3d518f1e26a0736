//! Copies between the devices' blocks and pinned ones, on side streams.
//!
//! A mover has two threads, so that the copy engine need not rest between batches. One queues a
//! batch and records events after it. The other, the waiter, waits for those events and ends the
//! batch. The first thread waits only until the batch before has ended, so at most two are under way.

use std::sync::{Arc, Mutex, mpsc};

use infermem_device::{CopyPiece, CopyRange, Device, DeviceKind, Event, Stream, StreamMode};

use super::thread::{Queue, Threads};
use crate::{Block, Result, StridedBuffer, lock};

/// How often to wait for the side streams after a failure, since the wait can fail too.
const MAX_DRAINS: usize = 4;

/// The ranks' buffers, as they are once the work queued so far is done.
#[derive(Clone)]
pub(super) struct DeviceBuffers(Arc<[RankBuffers]>);

struct RankBuffers {
    fence: Event,
    buffers: Arc<[StridedBuffer]>,
}

impl RankBuffers {
    fn pieces<'a>(
        &'a self,
        one: &'a Move,
        direction: Direction,
    ) -> impl Iterator<Item = CopyPiece<'a>> {
        let (pinned, mut end) = (one.block.buffer(), 0);
        self.buffers.iter().map(move |strided| {
            let (buffer, len) = (strided.buffer(), strided.block_bytes());
            let (on_device, in_pinned) = (offset(strided, one.id), end);
            end += len;
            match direction {
                Direction::ToHost => {
                    CopyPiece::new(buffer, pinned, CopyRange::new(on_device, in_pinned, len))
                }
                Direction::ToDevice => {
                    CopyPiece::new(pinned, buffer, CopyRange::new(in_pinned, on_device, len))
                }
            }
        })
    }
}

fn offset(strided: &StridedBuffer, id: u32) -> usize {
    strided.stride_bytes().saturating_mul(id as usize)
}

impl DeviceBuffers {
    /// Queues `copies` from block to block on each rank's stream, and marks the stream after them.
    pub(super) fn new(
        memory: &[(Stream, Arc<[StridedBuffer]>)],
        copies: &[(u32, u32)],
    ) -> Result<Self> {
        let fenced = |(stream, buffers): &(Stream, Arc<[StridedBuffer]>)| {
            let pieces = Vec::from_iter(copies.iter().flat_map(|&(from, to)| {
                buffers.iter().map(move |it| {
                    let range = CopyRange::new(offset(it, from), offset(it, to), it.block_bytes());
                    CopyPiece::new(it.buffer(), it.buffer(), range)
                })
            }));
            if !pieces.is_empty() {
                stream.copy_pieces(&pieces)?;
            }
            Ok(RankBuffers { fence: stream.record()?, buffers: Arc::clone(buffers) })
        };
        memory.iter().map(fenced).collect::<Result<_>>().map(Self)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    ToHost,
    ToDevice,
}

/// One rank's part of a block: the device's block with this id, and a pinned one.
pub(super) struct Move {
    pub(super) rank: usize,
    pub(super) id: u32,
    pub(super) block: Block,
}

/// A side stream on each rank. Its threads wait only for the devices, never for a store.
pub(super) struct Mover {
    /// Locked from a batch's first copy to its events. `drain` consumes a stream's failure, so if
    /// it ran in between, the batch's events would not report that failure.
    streams: Arc<Mutex<Vec<Stream>>>,
    /// Absent if the stream is inline, so that a copy is over once it is queued.
    waiter: Option<Queue>,
    /// This channel disconnects when the latest batch has ended.
    latest: Option<mpsc::Receiver<()>>,
}

impl Mover {
    /// Starts the threads, and gives the queue of the one that queues batches.
    pub(super) fn spawn(
        devices: &[Device],
        threads: &mut Threads,
        role: &str,
    ) -> Result<Queue<Self>> {
        if let Some(mover) = Self::inline(devices)? {
            return threads.spawn(role, mover);
        }
        let streams = devices.iter().map(|device| device.stream(StreamMode::Queued));
        let streams = Arc::new(Mutex::new(streams.collect::<Result<_, _>>()?));
        let waiter = Some(threads.spawn(&format!("{role} wait"), ())?);
        threads.spawn(role, Self { streams, waiter, latest: None })
    }

    /// One that copies on its caller's thread, if that suits the devices.
    ///
    /// On the host a queue is one more thread to wake, which pays only if ranks then overlap. Any
    /// other kind of device is taken to copy while the CPU goes on.
    pub(super) fn inline(devices: &[Device]) -> Result<Option<Self>> {
        match devices {
            [only] if only.kind() == DeviceKind::Host => {
                let streams = Arc::new(Mutex::new(vec![only.stream(StreamMode::Inline)?]));
                Ok(Some(Self { streams, waiter: None, latest: None }))
            }
            _ => Ok(None),
        }
    }

    /// Copies, and returns once nothing touches the blocks any more, even after an error.
    pub(super) fn copy(
        &self,
        device_buffers: &DeviceBuffers,
        direction: Direction,
        moves: &[Move],
    ) -> Result<()> {
        finish(&self.streams, self.queue(device_buffers, direction, moves))
    }

    /// Queues a batch, and waits until the one before has ended. `end` gets the outcome once nothing
    /// touches the blocks any more, even after an error. Batches end in order.
    pub(super) fn start(
        &mut self,
        device_buffers: DeviceBuffers,
        direction: Direction,
        moves: Vec<Move>,
        end: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let (queued, streams) =
            (self.queue(&device_buffers, direction, &moves), Arc::clone(&self.streams));
        drop(device_buffers);
        let end = move || {
            let outcome = finish(&streams, queued);
            drop(moves);
            end(outcome);
        };
        let Some(waiter) = &self.waiter else { return end() };
        let (ended, has_ended) = mpsc::channel();
        waiter.run(move |()| {
            end();
            drop(ended);
        });
        self.latest.replace(has_ended).inspect(|has_ended| _ = has_ended.recv());
    }

    /// Runs `work` once every batch that was started has ended, and before the next ends.
    pub(super) fn after_batches(&self, work: impl FnOnce() + Send + 'static) {
        match &self.waiter {
            Some(waiter) => waiter.run(move |()| work()),
            None => work(),
        }
    }

    /// Gives an event for each rank that has something to copy.
    fn queue(
        &self,
        device_buffers: &DeviceBuffers,
        direction: Direction,
        moves: &[Move],
    ) -> Result<Vec<Event>> {
        let (streams, mut events) = (lock(&self.streams), Vec::new());
        for (index, (stream, rank)) in streams.iter().zip(&*device_buffers.0).enumerate() {
            let own = moves.iter().filter(|one| one.rank == index);
            let mut pieces = Vec::from_iter(own.flat_map(|one| rank.pieces(one, direction)));
            if direction == Direction::ToHost && self.waiter.is_none() {
                // Buffer by buffer, so that the CPU reads neighbouring blocks in one sweep.
                let (all, count) = (&pieces, rank.buffers.len());
                pieces =
                    (0..count).flat_map(|at| all.iter().skip(at).step_by(count).copied()).collect();
            }
            if !pieces.is_empty() {
                stream.wait(&rank.fence).inspect_err(|_| drain(&streams))?;
                stream.copy_pieces(&pieces).inspect_err(|_| drain(&streams))?;
                events.push(stream.record().inspect_err(|_| drain(&streams))?);
            }
        }
        Ok(events)
    }
}

/// Waits for a batch.
fn finish(streams: &Mutex<Vec<Stream>>, queued: Result<Vec<Event>>) -> Result<()> {
    Ok(queued?.iter().try_for_each(Event::synchronize).inspect_err(|_| drain(&lock(streams)))?)
}

/// After a failure, waits for the copies that are still running. This also takes the streams'
/// failures, which every later event would otherwise have.
fn drain(streams: &[Stream]) {
    for stream in streams {
        for error in (0..MAX_DRAINS).map_while(|_| stream.synchronize().err()) {
            tracing::debug!(%error, "a copy failed on a transfer's stream");
        }
    }
}

//! Which free addresses each stream may still be using.
//!
//! A buffer may be dropped while kernels that use it are still queued. The same stream can reuse
//! the range at once, since its work runs in order. Another stream must first wait for an event.
//!
//! Each stream has a [`Timeline`], which events cut into numbered *epochs*. A freed range gets a
//! [`StreamUse`] for the open epoch of each stream that used it. The use is *pending* until the
//! event that ends that epoch has completed.
//!
//! ```text
//!   stream:  ── epoch 1 ──●── epoch 2 ──●── epoch 3 ──▶     ● an event
//!               done         ended          open
//!                            └── uses are pending ──┘
//! ```
//!
//! One map holds the uses of all streams, so finding those of a range does not depend on how many
//! streams or events there are. An event is recorded only when another stream wants the addresses.
//! That event covers more work than it has to, but freeing costs no driver call, and one stream
//! alone needs no events.

use std::collections::VecDeque;
use std::ops::Range;

use infermem_device::{Error, Event, Result, Stream};
use smallvec::SmallVec;

use super::uses::{RangeUses, StreamUse, StreamUses, TimelineId};

/// One stream's epochs. A timeline is reused for another stream once its own is idle. The epoch
/// numbers go on rising, so old uses stay done.
#[derive(Default)]
struct Timeline {
    /// Kept only while the stream has live blocks or pending bytes.
    stream: Option<Stream>,
    num_blocks: usize,
    /// The free bytes that have a use in an epoch after `idle_epoch`.
    pending_bytes: usize,
    /// The latest epoch that any use names. Epochs count from 1.
    last_used_epoch: u64,
    /// The latest epoch that has ended. The one after it is open.
    ended_epoch: u64,
    /// The latest epoch whose work is known to be done.
    done_epoch: u64,
    /// What `done_epoch` was when the timeline last had no pending use.
    idle_epoch: u64,
    /// The events that are not known to be complete, with the epochs that they end. Oldest first.
    fences: VecDeque<(u64, Event)>,
}

impl Timeline {
    /// Records an event if some use has none after it yet, and learns which events have completed.
    fn poll(&mut self) -> Result<()> {
        let Some(stream) = self.stream.as_ref().filter(|_| self.pending_bytes > 0) else {
            return Ok(());
        };
        if self.last_used_epoch > self.fences.back().map_or(self.done_epoch, |&(epoch, _)| epoch) {
            self.fences.push_back((self.ended_epoch + 1, stream.record()?));
            self.ended_epoch += 1;
        }
        while let Some((epoch, event)) = self.fences.front() {
            let outcome = is_over(event.is_complete());
            match outcome {
                Ok(true) => self.done_epoch = *epoch,
                Ok(false) => return Ok(()),
                // This event may never answer, so its uses wait for a later one.
                Err(_) => {}
            }
            self.fences.pop_front();
            outcome?;
        }
        self.mark_idle();
        Ok(())
    }

    /// Notes that no use is pending, and lets go of a stream that has no live block.
    fn mark_idle(&mut self) {
        self.ended_epoch = self.ended_epoch.max(self.last_used_epoch);
        (self.done_epoch, self.idle_epoch) = (self.ended_epoch, self.ended_epoch);
        self.pending_bytes = 0;
        self.fences.clear();
        if self.num_blocks == 0 {
            self.stream = None;
        }
    }

    /// The stream and the first event after which `epoch` is done, if that epoch is pending and has
    /// been polled.
    fn fence(&self, epoch: u64) -> Option<(Stream, Event)> {
        let index = self.fences.partition_point(|&(ended, _)| ended < epoch);
        let (_, event) = self.fences.get(index).filter(|_| epoch > self.done_epoch)?;
        Some((self.stream.clone()?, event.clone()))
    }
}

/// Work that has failed counts as over. The failure is left for the stream's owner to collect.
pub(super) fn is_over(outcome: Result<bool>) -> Result<bool> {
    match outcome {
        Err(Error::HostFunction(_) | Error::Panicked { .. }) => Ok(true),
        other => other,
    }
}

/// What stands between a range and its next user.
#[derive(Default)]
pub(super) struct Conflict {
    pub(super) fences: Vec<(Stream, Event)>,
    /// How far the addresses in use go on.
    pub(super) end: usize,
}

#[derive(Default)]
pub(super) struct StreamOrder {
    timelines: Vec<Timeline>,
    /// The timeline that was joined last, which is where the search for a stream begins.
    recent: TimelineId,
    /// Uses that are done stay until their addresses are taken or unmapped.
    uses: RangeUses,
}

impl StreamOrder {
    /// The streams that have live blocks, or may have pending uses.
    pub(super) fn streams(&self) -> impl Iterator<Item = &Stream> {
        self.timelines.iter().filter_map(|timeline| timeline.stream.as_ref())
    }

    pub(super) fn last_events(&self) -> impl Iterator<Item = &Event> {
        self.timelines.iter().filter_map(|timeline| timeline.fences.back()).map(|(_, event)| event)
    }

    /// The latest use of each timeline that is known to be done.
    pub(super) fn progress(&self) -> impl Iterator<Item = StreamUse> {
        self.timelines
            .iter()
            .enumerate()
            .map(|(id, timeline)| StreamUse { timeline: id, epoch: timeline.done_epoch })
    }

    pub(super) fn timeline_of(&self, stream: &Stream) -> Option<TimelineId> {
        let mut ids = (self.recent..self.timelines.len()).chain(0..self.recent);
        ids.find(|&id| self.timelines[id].stream.as_ref() == Some(stream))
    }

    /// Counts one more live block that `stream` uses. The stream keeps its timeline until that
    /// block is freed.
    pub(super) fn join(&mut self, stream: &Stream) -> TimelineId {
        self.recent = self.timeline_of(stream).unwrap_or_else(|| {
            let vacant = self.timelines.iter().position(|timeline| timeline.stream.is_none());
            let id = vacant.unwrap_or_else(|| {
                self.timelines.push(Timeline::default());
                self.timelines.len() - 1
            });
            self.timelines[id].stream = Some(stream.clone());
            id
        });
        self.timelines[self.recent].num_blocks += 1;
        self.recent
    }

    /// Notes that the work queued so far on each of `timelines` may use the freed `range`. A stream
    /// that is known to be idle is left out.
    pub(super) fn add_uses(
        &mut self,
        range: &Range<usize>,
        timelines: &[TimelineId],
        is_idle: impl Fn(&Stream) -> bool,
    ) {
        let mut uses = StreamUses::new();
        for &id in timelines {
            let timeline = &mut self.timelines[id];
            timeline.num_blocks -= 1;
            if timeline.stream.as_ref().is_some_and(&is_idle) {
                timeline.mark_idle();
            } else {
                timeline.last_used_epoch = timeline.ended_epoch + 1;
                timeline.pending_bytes += range.len();
                uses.push(StreamUse { timeline: id, epoch: timeline.last_used_epoch });
            }
        }
        if !uses.is_empty() {
            self.uses.insert(range, uses);
        }
    }

    /// Forgets `range`, which is unmapped or whose new owner is ordered after all who used it.
    pub(super) fn remove_uses(&mut self, range: &Range<usize>) {
        self.uses.remove(range, |uses, len_bytes| {
            for stream_use in uses {
                let timeline = &mut self.timelines[stream_use.timeline];
                if stream_use.epoch > timeline.idle_epoch {
                    timeline.pending_bytes -= len_bytes;
                    if timeline.pending_bytes == 0 {
                        timeline.mark_idle();
                    }
                }
            }
        });
    }

    /// Forgets the uses of `stream`, whose work is all done.
    pub(super) fn forget(&mut self, stream: &Stream) {
        if let Some(id) = self.timeline_of(stream) {
            self.timelines[id].mark_idle();
        }
    }

    /// A use of `range` that was still pending when its timeline was last polled.
    pub(super) fn pending_use(&self, range: &Range<usize>) -> Option<StreamUse> {
        self.uses
            .over(range)
            .map(|(stream_use, _)| stream_use)
            .find(|&stream_use| self.is_pending(stream_use))
    }

    /// What `user`, or the host if there is none, must wait for before it touches `range`.
    pub(super) fn conflict(
        &mut self,
        range: &Range<usize>,
        user: Option<&Stream>,
    ) -> Result<Conflict> {
        let mut conflict = Conflict::default();
        let is_other = |timeline: &Timeline| timeline.stream.as_ref() != user;
        if matches!(&self.timelines[..], [only] if !is_other(only)) {
            return Ok(conflict);
        }
        // For each other timeline: its latest pending use, and where its last range in use ends.
        let mut latest = SmallVec::<[(StreamUse, usize); 4]>::new();
        for (stream_use, end) in self.uses.over(range) {
            if self.is_pending(stream_use) && is_other(&self.timelines[stream_use.timeline]) {
                match latest.iter_mut().find(|(known, _)| known.timeline == stream_use.timeline) {
                    Some(known) => *known = (stream_use.max(known.0), end),
                    None => latest.push((stream_use, end)),
                }
            }
        }
        for (stream_use, end) in latest {
            let timeline = &mut self.timelines[stream_use.timeline];
            timeline.poll()?;
            if let Some(fence) = timeline.fence(stream_use.epoch) {
                conflict.fences.push(fence);
                conflict.end = conflict.end.max(end);
            }
        }
        Ok(conflict)
    }

    pub(super) fn poll(&mut self) -> Result<()> {
        self.timelines.iter_mut().try_for_each(Timeline::poll)
    }

    fn is_pending(&self, stream_use: StreamUse) -> bool {
        stream_use.epoch > self.timelines[stream_use.timeline].done_epoch
    }
}

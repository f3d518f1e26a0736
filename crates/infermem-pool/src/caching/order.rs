//! Which free addresses each stream may still be using.
//!
//! An event is recorded only when someone else wants a stream's addresses. It then covers more work
//! than it has to, but freeing costs no driver call and one stream alone needs no events.

use std::mem;
use std::ops::Range;

use infermem_device::{Error, Event, Result, Stream};

use super::ranges::Ranges;

struct Lane {
    stream: Stream,
    /// Freed since the last event.
    open: Ranges,
    /// Each set is out of use once its event completes. Oldest first.
    fenced: Vec<(Event, Ranges)>,
}

impl Lane {
    fn sets(&self) -> impl Iterator<Item = &Ranges> {
        self.fenced.iter().map(|(_, ranges)| ranges).chain([&self.open])
    }

    /// Puts all its addresses behind events, and forgets those whose work is done.
    fn poll(&mut self) -> Result<()> {
        if !self.open.is_empty() {
            let event = self.stream.record()?;
            self.fenced.push((event, mem::take(&mut self.open)));
        }
        while let Some((event, _)) = self.fenced.first() {
            match is_over(event.is_complete()) {
                Ok(true) => drop(self.fenced.remove(0)),
                Ok(false) => break,
                Err(error) => {
                    // This event may never answer, so the addresses wait for a new one.
                    self.fenced.remove(0).1.iter().for_each(|range| self.open.insert(range));
                    return Err(error);
                }
            }
        }
        Ok(())
    }
}

/// Work that failed is over too. Its failure is for the stream's owner.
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
pub(super) struct Order {
    /// A stream is kept only while it has addresses here.
    lanes: Vec<Lane>,
}

impl Order {
    pub(super) fn streams(&self) -> impl Iterator<Item = &Stream> {
        self.lanes.iter().map(|lane| &lane.stream)
    }

    pub(super) fn last_events(&self) -> impl Iterator<Item = &Event> {
        self.lanes.iter().filter_map(|lane| lane.fenced.last()).map(|(event, _)| event)
    }

    pub(super) fn in_use(&self) -> impl Iterator<Item = Range<usize>> {
        self.lanes.iter().flat_map(Lane::sets).flat_map(Ranges::iter)
    }

    /// Notes that the work on `stream` so far may use `range`.
    pub(super) fn tie(&mut self, stream: &Stream, range: Range<usize>) {
        let known = self.lanes.iter().position(|lane| lane.stream == *stream);
        let index = known.unwrap_or_else(|| {
            let (stream, open) = (stream.clone(), Ranges::default());
            self.lanes.push(Lane { stream, open, fenced: Vec::new() });
            self.lanes.len() - 1
        });
        self.lanes[index].open.insert(range);
    }

    /// Forgets `range`, whose new owner is ordered after all who used it.
    pub(super) fn untie(&mut self, range: &Range<usize>) {
        self.lanes.retain_mut(|lane| {
            lane.open.remove(range);
            lane.fenced.iter_mut().for_each(|(_, ranges)| ranges.remove(range));
            lane.fenced.retain(|(_, ranges)| !ranges.is_empty());
            !lane.open.is_empty() || !lane.fenced.is_empty()
        });
    }

    /// Forgets `stream`, whose work is all done.
    pub(super) fn forget(&mut self, stream: &Stream) {
        self.lanes.retain(|lane| lane.stream != *stream);
    }

    /// What `user`, or the host if there is none, must wait for before it touches `range`.
    pub(super) fn conflict(
        &mut self,
        range: &Range<usize>,
        user: Option<&Stream>,
    ) -> Result<Conflict> {
        let mut conflict = Conflict::default();
        for lane in self.lanes.iter_mut().filter(|lane| Some(&lane.stream) != user) {
            if lane.sets().all(|ranges| ranges.last_overlap(range).is_none()) {
                continue;
            }
            lane.poll()?;
            let mut latest = None;
            for (event, ranges) in &lane.fenced {
                if let Some(overlap) = ranges.last_overlap(range) {
                    (latest, conflict.end) = (Some(event), conflict.end.max(overlap.end));
                }
            }
            conflict.fences.extend(latest.map(|event| (lane.stream.clone(), event.clone())));
        }
        Ok(conflict)
    }

    pub(super) fn poll(&mut self) -> Result<()> {
        self.lanes.iter_mut().try_for_each(Lane::poll)?;
        self.lanes.retain(|lane| !lane.fenced.is_empty());
        Ok(())
    }
}

//! A map from free addresses to the work that may still use them.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

/// The number of a stream in the allocator's [`StreamOrder`](super::order::StreamOrder).
pub(super) type TimelineId = usize;

/// The work of one stream, up to the event that ends one of its epochs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct StreamUse {
    pub(super) timeline: TimelineId,
    pub(super) epoch: u64,
}

pub(super) type StreamUses = SmallVec<[StreamUse; 1]>;

/// Ranges that do not overlap, each with its uses. Neighbours with equal uses are one range.
///
/// They are kept by their ends. Buffers are taken from the start of a free range, so the usual
/// allocation changes an entry in place.
#[derive(Default)]
pub(super) struct RangeUses(BTreeMap<usize, (usize, StreamUses)>);

impl RangeUses {
    /// Adds a range that overlaps none of the others.
    pub(super) fn insert(&mut self, range: &Range<usize>, uses: StreamUses) {
        let mut near = self.0.range_mut(range.start..).peekable();
        let before = near.next_if(|&(&end, _)| end == range.start);
        let before = before.and_then(|(_, (start, theirs))| (*theirs == uses).then_some(*start));
        let start = before.unwrap_or(range.start);
        match near.next() {
            Some((_, after)) if after.0 == range.end && after.1 == uses => after.0 = start,
            _ => _ = self.0.insert(range.end, (start, uses)),
        }
        if before.is_some() {
            self.0.remove(&range.start);
        }
    }

    /// Removes `range`, and reports the uses and the length of each part that goes.
    pub(super) fn remove(
        &mut self,
        range: &Range<usize>,
        mut report: impl FnMut(&[StreamUse], usize),
    ) {
        while let Some((&end, (start, uses))) = self.0.range_mut(range.start + 1..).next()
            && *start < range.end
        {
            report(uses, end.min(range.end) - range.start.max(*start));
            let before = (*start < range.start).then(|| (*start, uses.clone()));
            if end > range.end {
                *start = range.end;
            } else {
                self.0.remove(&end);
            }
            if let Some(before) = before {
                self.0.insert(range.start, before);
            }
            if end >= range.end {
                break;
            }
        }
    }

    /// The uses of the ranges that overlap `range`, each with the end of its own range.
    pub(super) fn over(&self, range: &Range<usize>) -> impl Iterator<Item = (StreamUse, usize)> {
        let overlaps = self.0.range(range.start + 1..).take_while(|(_, tied)| tied.0 < range.end);
        overlaps.flat_map(|(&end, (_, uses))| uses.iter().map(move |&stream_use| (stream_use, end)))
    }
}

#[cfg(test)]
mod tests {
    use smallvec::smallvec;

    use super::*;

    #[test]
    fn it_agrees_with_a_tie_for_each_address_and_merges_all_that_it_can() {
        let (mut rng, mut ranges) = (fastrand::Rng::with_seed(0), RangeUses::default());
        let mut model = [None; 40];
        for _ in 0..3000 {
            let start = rng.usize(..model.len());
            let range = start..rng.usize(start + 1..=model.len().min(start + 8));
            let mut num_removed = 0;
            ranges.remove(&range, |_, len| num_removed += len);
            assert_eq!(num_removed, model[range.clone()].iter().flatten().count());

            let stream_use =
                (rng.u8(..4) > 0).then(|| StreamUse { timeline: rng.usize(..2), epoch: 1 });
            stream_use.inspect(|&stream_use| ranges.insert(&range, smallvec![stream_use]));
            model[range].fill(stream_use);
            for (address, &stream_use) in model.iter().enumerate() {
                let len = model[address..].iter().take_while(|&&other| other == stream_use).count();
                let found = Vec::from_iter(ranges.over(&(address..address + 1)));
                assert_eq!(
                    found,
                    Vec::from_iter(stream_use.map(|stream_use| (stream_use, address + len)))
                );
            }
        }
    }
}

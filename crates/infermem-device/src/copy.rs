//! Checking and merging the ranges of a batched copy.

use crate::{Buffer, Error, Result};

/// One range of a [batched copy](crate::Stream::copy_ranges).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CopyRange {
    /// Where it starts in the source buffer.
    pub src_offset_bytes: usize,
    /// Where it starts in the destination buffer.
    pub dst_offset_bytes: usize,
    /// Its length.
    pub len_bytes: usize,
}

impl CopyRange {
    /// A copy of `len_bytes` between two offsets.
    pub const fn new(src_offset_bytes: usize, dst_offset_bytes: usize, len_bytes: usize) -> Self {
        Self { src_offset_bytes, dst_offset_bytes, len_bytes }
    }
}

/// One piece of a [copy between many buffers](crate::Stream::copy_pieces).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CopyPiece<'a> {
    /// The buffer that it reads.
    pub src: &'a Buffer,
    /// The buffer that it writes.
    pub dst: &'a Buffer,
    /// Where it is in each.
    pub range: CopyRange,
}

impl<'a> CopyPiece<'a> {
    /// A copy of `range` from `src` to `dst`.
    pub const fn new(src: &'a Buffer, dst: &'a Buffer, range: CopyRange) -> Self {
        Self { src, dst, range }
    }

    /// Fails if the piece is out of bounds or overlaps itself. `index` is its place in its batch.
    #[inline]
    pub(crate) fn check(&self, index: usize) -> Result<()> {
        let CopyRange { src_offset_bytes, dst_offset_bytes, len_bytes } = self.range;
        self.src.check_span(src_offset_bytes, len_bytes)?;
        self.dst.check_span(dst_offset_bytes, len_bytes)?;
        let (from, to) = self.addresses();
        if len_bytes > from.abs_diff(to) {
            return Err(Error::OverlappingCopy { index, len_bytes });
        }
        Ok(())
    }

    /// The addresses of its source and its destination, for a piece that is in bounds.
    #[inline]
    pub fn addresses(&self) -> (usize, usize) {
        let Self { src, dst, range } = self;
        (src.address() + range.src_offset_bytes, dst.address() + range.dst_offset_bytes)
    }
}

/// The checked ranges of a copy, with empty ones dropped and adjacent ones merged.
#[derive(Clone, Debug)]
pub struct MergedRanges<'a> {
    rest: &'a [CopyRange],
    src_address: usize,
    dst_address: usize,
}

impl<'a> MergedRanges<'a> {
    pub(crate) fn checked(src: &Buffer, dst: &Buffer, ranges: &'a [CopyRange]) -> Result<Self> {
        for (index, &range) in ranges.iter().enumerate() {
            CopyPiece::new(src, dst, range).check(index)?;
        }
        Ok(Self { rest: ranges, src_address: src.address(), dst_address: dst.address() })
    }

    fn distance_bytes(&self, range: &CopyRange) -> usize {
        (self.src_address + range.src_offset_bytes)
            .abs_diff(self.dst_address + range.dst_offset_bytes)
    }
}

impl Iterator for MergedRanges<'_> {
    type Item = CopyRange;

    fn next(&mut self) -> Option<CopyRange> {
        let mut run = *self.rest.split_off_first()?;
        while run.len_bytes == 0 {
            run = *self.rest.split_off_first()?;
        }
        // A run longer than this would read bytes that its own earlier pieces should have written.
        let max_bytes = self.distance_bytes(&run);
        while let Some((next, rest)) = self.rest.split_first() {
            let continues = next.src_offset_bytes == run.src_offset_bytes + run.len_bytes
                && next.dst_offset_bytes == run.dst_offset_bytes + run.len_bytes
                && run.len_bytes + next.len_bytes <= max_bytes;
            if !continues && next.len_bytes != 0 {
                break;
            }
            run.len_bytes += next.len_bytes;
            self.rest = rest;
        }
        Some(run)
    }
}

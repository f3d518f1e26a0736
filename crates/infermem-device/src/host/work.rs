//! What each operation does when its turn comes.

use std::{ptr, slice};

use smallvec::SmallVec;

use super::streaming::Streamer;
use crate::claim::{self, is_inside_claim, yield_to_waiters};
use crate::views::{claim_buffers, distinct};
use crate::{Access, Buffer, CopyPiece, CopyRange, Error, Result};

/// How much a copy of pieces moves before it lets waiters in: about 0.1 ms of work, which is little
/// to a step and yet more than waking a thread costs.
const TURN_BYTES: usize = 1 << 20;
/// A copy of pieces this large in all would only push other bytes out of the CPU's caches.
const MIN_STREAMED_BYTES: usize = 4 << 20;
/// Streaming a shorter piece would not earn back its share of a fence.
const MIN_STREAMED_PIECE_BYTES: usize = 4096;
/// Leaving a claim stalls until streamed stores have reached memory, so a few pieces share one.
const STREAMED_PIECES_PER_CLAIM: usize = 16;

pub(super) fn upload(src: &[u8], dst: &Buffer) -> Result<()> {
    dst.map_mut(|dst: &mut [u8]| dst[..src.len()].copy_from_slice(src))
}

pub(super) fn download(src: &Buffer, dst: &mut [u8]) -> Result<()> {
    src.map(|src: &[u8]| dst.copy_from_slice(&src[..dst.len()]))
}

pub(super) fn memset(dst: &Buffer, value: u8) -> Result<()> {
    dst.map_mut(|dst: &mut [u8]| dst.fill(value))
}

pub(super) fn copy(
    src: &Buffer,
    dst: &Buffer,
    ranges: impl Iterator<Item = CopyRange>,
) -> Result<()> {
    check_mappable([src, dst])?;
    claim_buffers(&[(src, Access::Read), (dst, Access::Write)], || {
        // SAFETY: both buffers were found mappable above, and this runs under their claim.
        unsafe { copy_claimed(ranges.map(|range| CopyPiece::new(src, dst, range)), false) }
    })?
}

pub(super) fn copy_pieces<'a>(pieces: impl Iterator<Item = CopyPiece<'a>> + Clone) -> Result<()> {
    check_mappable(pieces.clone().flat_map(|piece| [piece.src, piece.dst]))?;
    let lens = pieces.clone().map(|piece| piece.range.len_bytes);
    let is_bulk = lens.fold(0, usize::saturating_add) >= MIN_STREAMED_BYTES;
    if is_inside_claim() {
        // Inside a view a conflict is an error. Claim everything first, so that none comes midway.
        let allocations =
            distinct(pieces.clone().flat_map(|one| [(one.src, false), (one.dst, true)]));
        // SAFETY: every buffer was found mappable above, and `work` runs under their claim.
        let work = || unsafe { copy_claimed(pieces, is_bulk) };
        return claim::with_distinct(allocations.iter().copied(), work)?;
    }
    let (max_pieces, mut turn_bytes) = (if is_bulk { STREAMED_PIECES_PER_CLAIM } else { 1 }, 0);
    let mut run = SmallVec::<[_; STREAMED_PIECES_PER_CLAIM]>::new();
    let mut pieces = pieces.peekable();
    while let Some(piece) = pieces.next() {
        run.push(piece);
        turn_bytes += piece.range.len_bytes;
        let is_last = pieces.peek().is_none();
        if is_last || run.len() == max_pieces || turn_bytes >= TURN_BYTES {
            copy_under_one_claim(&run, is_bulk)?;
            run.clear();
        }
        if turn_bytes >= TURN_BYTES && !is_last {
            yield_to_waiters();
            turn_bytes = 0;
        }
    }
    Ok(())
}

fn copy_under_one_claim(pieces: &[CopyPiece<'_>], is_bulk: bool) -> Result<()> {
    let buffers = pieces.iter().flat_map(|one| [(one.src, Access::Read), (one.dst, Access::Write)]);
    let buffers = SmallVec::<[_; 2 * STREAMED_PIECES_PER_CLAIM]>::from_iter(buffers);
    check_mappable(buffers.iter().map(|&(buffer, _)| buffer))?;
    // SAFETY: every buffer was found mappable above, and `work` runs under their claim.
    let work = || unsafe { copy_claimed(pieces.iter().copied(), is_bulk) };
    claim_buffers(&buffers, work)?
}

fn check_mappable<'a>(buffers: impl IntoIterator<Item = &'a Buffer>) -> Result<()> {
    match buffers.into_iter().find(|buffer| !buffer.is_mappable()) {
        Some(buffer) => Err(Error::NotMappable { memory_type: buffer.memory_type() }),
        None => Ok(()),
    }
}

/// Uses pointers, because the two buffers may overlap even though the piece's two spans do not.
///
/// # Safety
///
/// All the buffers are mappable, and this thread has claimed the sources for reading and the
/// destinations for writing.
unsafe fn copy_claimed<'a>(
    pieces: impl Iterator<Item = CopyPiece<'a>>,
    is_bulk: bool,
) -> Result<()> {
    let mut streamer = Streamer::default();
    for CopyPiece { src, dst, range } in pieces {
        let CopyRange { src_offset_bytes, dst_offset_bytes, len_bytes } = range;
        src.check_span(src_offset_bytes, len_bytes)?;
        dst.check_span(dst_offset_bytes, len_bytes)?;
        // SAFETY: both spans are inside live host memory, and the claim keeps other users out for
        // as long as the streamer lives. Slices are made only of spans that do not overlap.
        unsafe {
            let (from, to) =
                (src.as_ptr().add(src_offset_bytes), dst.as_ptr().add(dst_offset_bytes));
            streamer.prepare([from.addr(), to.addr()], len_bytes);
            let are_apart = from.addr().abs_diff(to.addr()) >= len_bytes;
            if is_bulk && len_bytes >= MIN_STREAMED_PIECE_BYTES && are_apart {
                let from = slice::from_raw_parts(from, len_bytes);
                streamer.copy(from, slice::from_raw_parts_mut(to, len_bytes));
            } else {
                ptr::copy(from, to, len_bytes);
            }
        }
    }
    Ok(())
}

//! Transposes a plane of a view with vectors, a tile at a time.
//!
//! A tile is assembled in a buffer that stays in the cache, so that memory is read and written in
//! long lines. With a power-of-two stride those lines all map to a few cache sets, and would evict
//! each other if they were visited in pieces.

use super::gather::{At, Axis, copy_row, for_each_tile};
use super::simd::{self, CACHE_LINE_BYTES, VECTOR_BYTES, Vector};

const TILE_ROWS: usize = 256;
const TILE_ROW_BYTES: usize = 256;

/// Padded, so that the rows of a tile fall in different cache sets.
const PITCH_BYTES: usize = TILE_ROW_BYTES + VECTOR_BYTES;

/// Adjacent rows up to this long are staged with no gaps, and written as one line.
const PACKED_ROW_BYTES: usize = 128;

/// A destination this large would not stay in the cache, so it is written past it.
const STREAMED_BYTES: usize = 8 << 20;

/// How many columns ahead the source is prefetched.
const LOOKAHEAD: usize = 8;

/// Transposes planes of `RUN`-byte elements, whose columns are contiguous in the source and whose
/// rows are contiguous in the destination.
pub(super) struct Transposer<const RUN: usize> {
    /// The last vector is room for a packed row's overhang.
    staging: [u8; TILE_ROWS * PITCH_BYTES + VECTOR_BYTES],
}

impl<const RUN: usize> Transposer<RUN> {
    /// The side of a square that is one vector wide. A `RUN` of 0 is compiled but never used.
    const SIDE: usize = VECTOR_BYTES / if RUN == 0 { 1 } else { RUN };

    #[inline(always)]
    pub(super) fn new() -> Self {
        Self { staging: [0; _] }
    }

    pub(super) fn plane(&mut self, src: &[u8], dst: &mut [u8], rows: Axis, columns: Axis, at: At) {
        if columns.src_step == (rows.len * RUN) as isize && rows.len < Self::SIDE {
            match rows.len {
                2 => return Self::split::<2>(src, dst, rows, columns, at),
                3 => return Self::split::<3>(src, dst, rows, columns, at),
                4 => return Self::split::<4>(src, dst, rows, columns, at),
                _ => {}
            }
        }

        let row_bytes = columns.len * RUN;
        if row_bytes <= PACKED_ROW_BYTES && rows.dst_step == row_bytes {
            let tile = [TILE_ROWS * (TILE_ROW_BYTES / row_bytes), columns.len];
            return for_each_tile(tile, rows, columns, at, |rows, columns, at| {
                let len_bytes = rows.len * row_bytes;
                self.stage(src, rows, columns, at, row_bytes);
                dst[at.dst..][..len_bytes].copy_from_slice(&self.staging[..len_bytes]);
            });
        }

        // Only whole cache lines can be streamed, so the columns before the first one go separately.
        let streamed = dst.len() >= STREAMED_BYTES
            && row_bytes > TILE_ROW_BYTES
            && rows.dst_step.is_multiple_of(CACHE_LINE_BYTES);
        let address = dst[at.dst..].as_ptr().addr();
        let lead =
            if streamed { address.wrapping_neg() % CACHE_LINE_BYTES / RUN.max(1) } else { 0 };
        self.tiles(src, dst, rows, Axis { len: lead, ..columns }, at, false);
        let rest = Axis { len: columns.len - lead, ..columns };
        self.tiles(src, dst, rows, rest, at.along(columns, lead), streamed);
    }

    /// Separates a few interleaved rows, such as an image's channels, which would not fill a square.
    fn split<const ROWS: usize>(src: &[u8], dst: &mut [u8], rows: Axis, columns: Axis, at: At) {
        let width = 2 * Self::SIDE;
        let whole = columns.len - columns.len % width;
        for first in (0..whole).step_by(width) {
            let at = at.along(columns, first);
            let mut vectors = [[0; VECTOR_BYTES]; VECTOR_BYTES];
            vectors[..2 * ROWS].copy_from_slice(&src[at.src..].as_chunks().0[..2 * ROWS]);
            let vectors = simd::transpose::<RUN>(vectors, 2 * ROWS, width);
            for (row, pair) in vectors.as_chunks::<2>().0[..ROWS].iter().enumerate() {
                dst[at.along(rows, row).dst..][..width * RUN].copy_from_slice(pair.as_flattened());
            }
        }
        let rest = Axis { len: columns.len - whole, ..columns };
        for row in 0..ROWS {
            copy_row::<RUN>(src, dst, RUN, rest, at.along(rows, row).along(columns, whole));
        }
    }

    fn tiles(
        &mut self,
        src: &[u8],
        dst: &mut [u8],
        rows: Axis,
        columns: Axis,
        at: At,
        streamed: bool,
    ) {
        for_each_tile(
            [TILE_ROWS, TILE_ROW_BYTES / RUN.max(1)],
            rows,
            columns,
            at,
            |rows, columns, at| {
                self.stage(src, rows, columns, at, PITCH_BYTES);
                let len_bytes = columns.len * RUN;
                let lines = dst[at.dst..]
                    .chunks_mut(rows.dst_step)
                    .zip(self.staging.chunks(PITCH_BYTES).take(rows.len))
                    .map(|(to, from)| (&mut to[..len_bytes], &from[..len_bytes]));
                if streamed {
                    simd::stream_lines(lines);
                } else {
                    lines.for_each(|(to, from)| to.copy_from_slice(from));
                }
            },
        );
    }

    /// Transposes a tile into the staging buffer, with its rows `pitch` bytes apart.
    ///
    /// Squares overhang the tile's edges, and what they stage there is never written out. An overhang
    /// to the right lands on the next row if rows are packed, so that edge goes first.
    #[inline(always)]
    fn stage(&mut self, src: &[u8], rows: Axis, columns: Axis, at: At, pitch: usize) {
        let (side, whole) = (Self::SIDE, columns.len - columns.len % Self::SIDE);
        let num_squares = rows.len.div_ceil(side);
        let ahead = (LOOKAHEAD as isize).wrapping_mul(columns.src_step);
        'strips: for first in (whole..columns.len).step_by(side).chain((0..whole).step_by(side)) {
            let corner = at.along(columns, first);
            let strip = Axis { len: side.min(columns.len - first), ..columns };
            let out = &mut self.staging[first * RUN..];
            let mut lines: [&[Vector]; VECTOR_BYTES] = [&[]; _];
            for (i, line) in lines[..side].iter_mut().enumerate() {
                let start = corner.along(strip, i.min(strip.len - 1)).src;
                let Some(vectors) = src[start..].as_chunks().0.get(..num_squares) else {
                    Self::stage_slowly(src, out, rows, strip, corner, pitch);
                    continue 'strips;
                };
                *line = vectors;
            }

            for n in 0..num_squares {
                let mut square = [[0; VECTOR_BYTES]; VECTOR_BYTES];
                for (vector, line) in square.iter_mut().zip(&lines[..side]) {
                    *vector = line[n];
                }
                if (n * VECTOR_BYTES).is_multiple_of(CACHE_LINE_BYTES) {
                    lines[..side].iter().for_each(|line| simd::prefetch(&line[n], ahead));
                }
                let out = &mut out[n * side * pitch..][..(side - 1) * pitch + VECTOR_BYTES];
                for (i, vector) in
                    simd::transpose::<RUN>(square, side, side)[..side].iter().enumerate()
                {
                    out[i * pitch..i * pitch + VECTOR_BYTES].copy_from_slice(vector);
                }
            }
        }
    }

    /// For the strip whose squares would overhang the end of the source.
    #[cold]
    fn stage_slowly(src: &[u8], out: &mut [u8], rows: Axis, strip: Axis, at: At, pitch: usize) {
        for row in 0..rows.len {
            let at = At { dst: row * pitch, ..at.along(rows, row) };
            copy_row::<RUN>(src, out, RUN, strip, at);
        }
    }
}

//! Copies a strided view into C order.
//!
//! Neighbouring axes that step as one are merged, and a contiguous innermost axis becomes the *run*
//! that is copied whole. If short runs lie closer together along some outer axis than along the
//! innermost, the view is a transpose, and those two axes are copied in tiles.

use smallvec::SmallVec;

use super::transpose::{self, VECTOR_BYTES};
use super::view::Strides;

/// A plane narrower than this is not worth staging for the vector path.
const MIN_STAGED: usize = 32;

/// A run this long uses whole cache lines, in whatever order runs are read.
const LONG_RUN_BYTES: usize = 128;

/// One dimension, with its steps in bytes.
#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    src_step: isize,
    dst_step: usize,
}

/// A position in the source and its place in the destination, in bytes.
#[derive(Clone, Copy)]
struct At {
    src: usize,
    dst: usize,
}

impl At {
    #[inline(always)]
    fn along(self, axis: Axis, steps: usize) -> Self {
        Self {
            src: self.src.wrapping_add_signed(steps as isize * axis.src_step),
            dst: self.dst + steps * axis.dst_step,
        }
    }
}

/// The view is not empty, lies inside `src`, and has as many bytes as `dst`.
pub(super) fn gather(src: &[u8], size: usize, shape: &[usize], strides: &Strides, dst: &mut [u8]) {
    // Innermost first.
    let mut axes = SmallVec::<[Axis; 8]>::new();
    let mut run = size;
    let mut dst_step = size;
    for (&len, &step) in shape.iter().zip(&strides.steps).rev().filter(|&(&len, _)| len > 1) {
        let src_step = step * size as isize;
        match axes.last_mut() {
            None if src_step == run as isize => run *= len,
            Some(inner) if inner.src_step.checked_mul(inner.len as isize) == Some(src_step) => {
                inner.len *= len;
            }
            _ => axes.push(Axis { len, src_step, dst_step }),
        }
        dst_step *= len;
    }

    let start = At { src: strides.offset * size, dst: 0 };
    match run {
        1 => copy::<1, 128>(src, dst, run, axes, start),
        2 => copy::<2, 128>(src, dst, run, axes, start),
        4 => copy::<4, 64>(src, dst, run, axes, start),
        8 => copy::<8, 64>(src, dst, run, axes, start),
        16 => copy::<16, 32>(src, dst, run, axes, start),
        _ => copy::<0, 0>(src, dst, run, axes, start),
    }
}

/// `RUN` is `run` where that is the size of a machine word or vector, and otherwise 0.
/// `TILE` is the side of a staged tile, in runs.
fn copy<const RUN: usize, const TILE: usize>(
    src: &[u8],
    dst: &mut [u8],
    run: usize,
    mut axes: SmallVec<[Axis; 8]>,
    start: At,
) {
    if axes.is_empty() {
        return dst.copy_from_slice(&src[start.src..][..run]);
    }
    let columns = axes.remove(0);
    let distance = |axis: Axis| axis.src_step.unsigned_abs();
    let nearest = (0..axes.len())
        .filter(|&i| run < LONG_RUN_BYTES && (1..distance(columns)).contains(&distance(axes[i])))
        .min_by_key(|&i| distance(axes[i]));
    match nearest.map(|i| axes.remove(i)) {
        Some(rows) if rows.src_step == RUN as isize && rows.len.min(columns.len) >= MIN_STAGED => {
            Staging::<RUN, TILE>::transpose(src, dst, &axes, rows, columns, start);
        }
        Some(rows) => walk(&axes, start, &mut |at| {
            for_each_tile(32, rows, columns, at, |rows, columns, at| {
                (0..rows.len)
                    .for_each(|i| copy_row::<RUN>(src, dst, run, columns, at.along(rows, i)));
            });
        }),
        None => walk(&axes, start, &mut |at| copy_row::<RUN>(src, dst, run, columns, at)),
    }
}

/// Visits each position of `axes`, with the last as the outermost.
fn walk(axes: &[Axis], at: At, visit: &mut impl FnMut(At)) {
    match *axes {
        [] => visit(at),
        [only] => (0..only.len).for_each(|i| visit(at.along(only, i))),
        [ref inner @ .., outer] => {
            (0..outer.len).for_each(|i| walk(inner, at.along(outer, i), visit));
        }
    }
}

#[inline(always)]
fn copy_row<const RUN: usize>(src: &[u8], dst: &mut [u8], run: usize, columns: Axis, at: At) {
    let run = if RUN == 0 { run } else { RUN };
    let row = &mut dst[at.dst..][..columns.len * run];
    for (i, out) in row.chunks_exact_mut(run).enumerate() {
        out.copy_from_slice(&src[at.along(columns, i).src..][..run]);
    }
}

/// Visits the plane of `rows` and `columns` in tiles, each as its own two axes and its corner.
#[inline(always)]
fn for_each_tile(
    side: usize,
    rows: Axis,
    columns: Axis,
    at: At,
    mut visit: impl FnMut(Axis, Axis, At),
) {
    for first_row in (0..rows.len).step_by(side) {
        for first_column in (0..columns.len).step_by(side) {
            visit(
                Axis { len: side.min(rows.len - first_row), ..rows },
                Axis { len: side.min(columns.len - first_column), ..columns },
                at.along(rows, first_row).along(columns, first_column),
            );
        }
    }
}

/// Dense copies of a tile, through which it is read and written in whole lines. With a power-of-two
/// stride its lines all map to a few cache sets, and would evict each other if visited in pieces.
struct Staging<const RUN: usize, const TILE: usize> {
    columns: [[[u8; RUN]; TILE]; TILE],
    band: [[[u8; RUN]; TILE]; VECTOR_BYTES],
}

impl<const RUN: usize, const TILE: usize> Staging<RUN, TILE> {
    /// Kept out of line, so that only a transpose pays for this much stack.
    #[inline(never)]
    fn transpose(src: &[u8], dst: &mut [u8], outer: &[Axis], rows: Axis, columns: Axis, start: At) {
        let mut staging =
            Self { columns: [[[0; RUN]; TILE]; TILE], band: [[[0; RUN]; TILE]; VECTOR_BYTES] };
        walk(outer, start, &mut |at| {
            for_each_tile(TILE, rows, columns, at, |rows, columns, at| {
                staging.tile(src, dst, rows, columns, at)
            });
        });
    }

    /// At the edge of the plane, squares take in stale elements, which are never written out.
    fn tile(&mut self, src: &[u8], dst: &mut [u8], rows: Axis, columns: Axis, at: At) {
        for (i, column) in self.columns[..columns.len].iter_mut().enumerate() {
            let line = &src[at.along(columns, i).src..][..rows.len * RUN];
            column[..rows.len].as_flattened_mut().copy_from_slice(line);
        }
        let side = VECTOR_BYTES / RUN.max(1);
        for first_row in (0..rows.len).step_by(side) {
            for (n, group) in
                self.columns.chunks_exact(side).take(columns.len.div_ceil(side)).enumerate()
            {
                let mut square = [[0; VECTOR_BYTES]; VECTOR_BYTES];
                for i in 0..side {
                    square[i].copy_from_slice(group[i][first_row..][..side].as_flattened());
                }
                let square = transpose::square::<RUN>(square);
                for (row, vector) in self.band.iter_mut().zip(&square).take(side) {
                    row[n * side..][..side].as_flattened_mut().copy_from_slice(vector);
                }
            }
            for (i, row) in self.band[..side.min(rows.len - first_row)].iter().enumerate() {
                let line = &mut dst[at.along(rows, first_row + i).dst..][..columns.len * RUN];
                line.copy_from_slice(row[..columns.len].as_flattened());
            }
        }
    }
}

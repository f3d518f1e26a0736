//! Copies a strided view into C order.
//!
//! Neighbouring axes that step as one are merged, and a contiguous innermost axis becomes the *run*
//! that is copied whole. If short runs lie closer together along some outer axis than along the
//! innermost, the view is a transpose, and those two axes are copied in tiles.

use smallvec::SmallVec;

use super::transpose::Transposer;
use super::view::Strides;

/// A view or a plane with fewer runs than these is not worth the set-up of the vector path.
const MIN_VIEW_RUNS: usize = 1024;
const MIN_PLANE_RUNS: usize = 64;

/// A run this long uses whole cache lines, in whatever order runs are read.
const LONG_RUN_BYTES: usize = 128;

/// One dimension, with its steps in bytes.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub(super) len: usize,
    pub(super) src_step: isize,
    pub(super) dst_step: usize,
}

/// A position in the source and its place in the destination, in bytes.
#[derive(Clone, Copy)]
pub(super) struct At {
    pub(super) src: usize,
    pub(super) dst: usize,
}

impl At {
    #[inline(always)]
    pub(super) fn along(self, axis: Axis, steps: usize) -> Self {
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
        1 => copy::<1>(src, dst, run, axes, start),
        2 => copy::<2>(src, dst, run, axes, start),
        4 => copy::<4>(src, dst, run, axes, start),
        8 => copy::<8>(src, dst, run, axes, start),
        16 => copy::<16>(src, dst, run, axes, start),
        _ => copy::<0>(src, dst, run, axes, start),
    }
}

/// `RUN` is `run` where that is the size of a machine word or vector, and otherwise 0.
fn copy<const RUN: usize>(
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
        Some(rows)
            if rows.src_step == RUN as isize
                && rows.len * columns.len >= MIN_PLANE_RUNS
                && dst.len() >= MIN_VIEW_RUNS * RUN =>
        {
            transpose::<RUN>(src, dst, &axes, rows, columns, start);
        }
        Some(rows) => walk(&axes, start, &mut |at| {
            for_each_tile([32, 32], rows, columns, at, |rows, columns, at| {
                (0..rows.len)
                    .for_each(|i| copy_row::<RUN>(src, dst, run, columns, at.along(rows, i)));
            });
        }),
        None => walk(&axes, start, &mut |at| copy_row::<RUN>(src, dst, run, columns, at)),
    }
}

/// Kept out of line, so that only a transpose pays for the staging buffer's stack.
#[inline(never)]
fn transpose<const RUN: usize>(
    src: &[u8],
    dst: &mut [u8],
    outer: &[Axis],
    rows: Axis,
    columns: Axis,
    start: At,
) {
    let mut transposer = Transposer::<RUN>::new();
    walk(outer, start, &mut |at| transposer.plane(src, dst, rows, columns, at));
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
pub(super) fn copy_row<const RUN: usize>(
    src: &[u8],
    dst: &mut [u8],
    run: usize,
    columns: Axis,
    at: At,
) {
    let run = if RUN == 0 { run } else { RUN };
    let row = &mut dst[at.dst..][..columns.len * run];
    for (i, out) in row.chunks_exact_mut(run).enumerate() {
        out.copy_from_slice(&src[at.along(columns, i).src..][..run]);
    }
}

/// Visits the plane of `rows` and `columns` in tiles, each as its own two axes and its corner.
#[inline(always)]
pub(super) fn for_each_tile(
    [height, width]: [usize; 2],
    rows: Axis,
    columns: Axis,
    at: At,
    mut visit: impl FnMut(Axis, Axis, At),
) {
    for first_row in (0..rows.len).step_by(height) {
        for first_column in (0..columns.len).step_by(width) {
            visit(
                Axis { len: height.min(rows.len - first_row), ..rows },
                Axis { len: width.min(columns.len - first_column), ..columns },
                at.along(rows, first_row).along(columns, first_column),
            );
        }
    }
}

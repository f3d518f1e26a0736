//! Many copies in few calls.
//!
//! Small pieces go to [our own kernel](super::gather), since the GPU's copy engine takes about a
//! microsecond for each. Large ones go to the driver's batch call, or else one call each. Neither the
//! kernel nor the batch keeps an order, so a list is halved until its parts are independent.

use std::ops::Range;
use std::{env, mem, slice};

use super::abi::CopyAttributes;
use super::driver::{self, Driver, Handle, LEGACY_STREAMS, call, code_of};
use super::gather::{GatherKernel, Piece};
use super::staging::CHUNK_BYTES;
use super::stream::{GpuStream, Queue};
use crate::MemoryType::{Cuda, HostPinned};
use crate::{CopyPiece, Result};

/// The driver states no limit, but has been reported to crash on tens of thousands.
const MAX_COPIES: usize = 4096;
/// Fewer small pieces than this are not worth a table and a launch.
const MIN_KERNEL_PIECES: usize = 8;

/// Which ways of copying a back end may use.
#[derive(Clone, Copy, Debug)]
pub(super) struct CopyOptions {
    pub(super) kernel_below_bytes: usize,
    pub(super) has_batch_call: bool,
}

impl CopyOptions {
    pub(super) fn from_env() -> Self {
        let is_off = env::var_os("INFERMEM_CUDA_BATCH_COPIES").is_some_and(|value| value == "0");
        // The batch call is reported to be near the bus's rate at this size, and a tenth of it at 8
        // KiB.
        Self { kernel_below_bytes: 64 << 10, has_batch_call: !is_off }
    }

    fn suits_kernel(self, piece: &CopyPiece<'_>) -> bool {
        let is_reachable = matches!(
            (piece.src.memory_type(), piece.dst.memory_type()),
            (Cuda, Cuda | HostPinned) | (HostPinned, Cuda)
        );
        is_reachable && piece.range.len_bytes < self.kernel_below_bytes
    }
}

/// A stream's lists, kept from one batch to the next so that a copy allocates nothing.
#[derive(Default)]
pub(super) struct Batch {
    /// Each with whether it suits the kernel.
    pieces: Vec<(Piece, bool)>,
    /// Whether no piece reads the type of memory that another writes, as in a tier's transfers.
    is_one_way: bool,
    /// The start and end of each range touched, and whether it is written.
    spans: Vec<(u64, u64, bool)>,
    /// The kernel's share of the pieces.
    table: Vec<Piece>,
    /// The driver's share, as the three arrays that its batch call takes.
    dsts: Vec<u64>,
    srcs: Vec<u64>,
    lens: Vec<usize>,
    /// Whether the driver's batch call is missing, turned off, or has been refused on this stream.
    is_refused: bool,
}

impl GpuStream {
    /// Loads the kernel if these are the first pieces that want it. The caller holds no lock.
    pub(super) fn prepare_copies<'a>(&self, pieces: impl Iterator<Item = CopyPiece<'a>>) {
        let mut small = pieces.filter(|piece| self.copy_options.suits_kernel(piece));
        if self.context.gather.get().is_none() && small.nth(MIN_KERNEL_PIECES - 1).is_some() {
            self.context.load_gather_kernel();
        }
    }

    /// Queues `pieces` as if one after another. With no `queue` the stream is being captured, and
    /// each piece becomes a node.
    ///
    /// # Safety
    ///
    /// The context is current, and the pieces are in bounds and stay alive until they are copied.
    pub(super) unsafe fn queue_copies<'a>(
        &self,
        driver: &Driver,
        queue: Option<&mut Queue>,
        pieces: impl Iterator<Item = CopyPiece<'a>>,
    ) -> Result<()> {
        let mut pieces = pieces.filter(|piece| piece.range.len_bytes > 0);
        let Some(queue) = queue else {
            // SAFETY: the caller has made the context current, and keeps the pieces alive.
            return pieces.try_for_each(|it| unsafe { copy(driver, self.handle, Piece::new(&it)) });
        };
        let mut batch = mem::take(&mut queue.batch);
        batch.fill(pieces, self.copy_options);
        let exists = driver.cuMemcpyBatchAsync.is_some() || driver.cuMemcpyBatchAsync_v2.is_some();
        batch.is_refused |=
            !exists || !self.copy_options.has_batch_call || LEGACY_STREAMS.contains(&self.handle);
        // SAFETY: the caller has made the context current, and keeps the pieces alive.
        let outcome = unsafe { batch.submit(self, driver, queue, 0..batch.pieces.len()) };
        queue.batch = batch;
        outcome
    }

    /// Queues launches of the copy kernel, as a part of the operation `queue.last + 1`.
    ///
    /// # Safety
    ///
    /// The kernel's context is current. The pieces are independent, are in memory that the GPU can
    /// reach, and stay alive until they are copied.
    unsafe fn gather(
        &self,
        driver: &Driver,
        queue: &mut Queue,
        kernel: GatherKernel,
        pieces: &[Piece],
    ) -> Result<()> {
        for pieces in pieces.chunks(CHUNK_BYTES / size_of::<Piece>()) {
            // SAFETY: a piece is three integers with no padding, so all its bytes are initialised.
            let bytes =
                unsafe { slice::from_raw_parts(pieces.as_ptr().cast(), size_of_val(pieces)) };
            let table = self.stage(driver, queue, bytes)?;
            // SAFETY: the caller vouches for the pieces. The table stays staged until the operation
            // is done, and until then the stream keeps the context and its kernel alive.
            unsafe { kernel.launch(driver, self.handle, table, pieces.len()) }?;
        }
        Ok(())
    }
}

impl Batch {
    fn fill<'a>(&mut self, pieces: impl Iterator<Item = CopyPiece<'a>>, options: CopyOptions) {
        let (mut is_all_up, mut is_all_down) = (true, true);
        self.pieces.clear();
        for piece in pieces {
            let direction = (piece.src.memory_type(), piece.dst.memory_type());
            is_all_up &= direction == (HostPinned, Cuda);
            is_all_down &= direction == (Cuda, HostPinned);
            self.pieces.push((Piece::new(&piece), options.suits_kernel(&piece)));
        }
        self.is_one_way = is_all_up || is_all_down;
    }

    /// # Safety
    ///
    /// As for [`GpuStream::queue_copies`].
    unsafe fn submit(
        &mut self,
        stream: &GpuStream,
        driver: &Driver,
        queue: &mut Queue,
        part: Range<usize>,
    ) -> Result<()> {
        let num_small = self.pieces[part.clone()].iter().filter(|(_, is_small)| *is_small).count();
        let kernel = stream.context.gather.get().copied().flatten();
        let kernel = kernel.filter(|_| num_small >= MIN_KERNEL_PIECES);
        let is_unordered = kernel.is_some() || !self.is_refused;
        if part.len() > 1 && is_unordered && !self.is_independent(part.clone()) {
            let middle = part.start.midpoint(part.end);
            // SAFETY: the caller has made the context current, and keeps the pieces alive.
            return unsafe {
                self.submit(stream, driver, queue, part.start..middle)?;
                self.submit(stream, driver, queue, middle..part.end)
            };
        }
        self.divide(part, kernel.is_some());
        // SAFETY: the caller vouches for the pieces. The kernel and the batch call are used only
        // if the pieces were found independent above.
        unsafe {
            if let Some(kernel) = kernel {
                stream.gather(driver, queue, kernel, &self.table)?;
            }
            (0..self.lens.len()).step_by(MAX_COPIES).try_for_each(|first| {
                let end = self.lens.len().min(first + MAX_COPIES);
                self.submit_to_driver(driver, stream.handle, first..end)
            })
        }
    }

    /// Whether no byte that one copy writes is touched by another.
    fn is_independent(&mut self, part: Range<usize>) -> bool {
        self.spans.clear();
        for &(Piece { src, dst, len_bytes }, _) in &self.pieces[part] {
            self.spans.push((dst, dst + len_bytes, true));
            if !self.is_one_way {
                self.spans.push((src, src + len_bytes, false));
            }
        }
        self.spans.sort_unstable_by_key(|&(start, ..)| start);
        let (mut touched_end, mut written_end) = (0, 0);
        self.spans.iter().all(|&(start, end, is_written)| {
            let is_clear = start >= if is_written { touched_end } else { written_end };
            touched_end = touched_end.max(end);
            if is_written {
                written_end = end;
            }
            is_clear
        })
    }

    /// Sorts the pieces of `part` into the kernel's share and the driver's.
    fn divide(&mut self, part: Range<usize>, has_kernel: bool) {
        self.table.clear();
        self.dsts.clear();
        self.srcs.clear();
        self.lens.clear();
        for &(piece, is_small) in &self.pieces[part] {
            if has_kernel && is_small {
                self.table.push(piece);
            } else {
                self.dsts.push(piece.dst);
                self.srcs.push(piece.src);
                self.lens.push(piece.len_bytes as usize);
            }
        }
    }

    /// # Safety
    ///
    /// As for [`GpuStream::queue_copies`]. Unless the batch call is refused, the pieces are
    /// independent.
    unsafe fn submit_to_driver(
        &mut self,
        driver: &Driver,
        stream: Handle,
        mut part: Range<usize>,
    ) -> Result<()> {
        if part.len() > 1 && !self.is_refused {
            let outcome = self.submit_together(driver, stream, part.clone());
            let code = outcome.as_ref().err().and_then(code_of);
            if !matches!(code, Some(driver::NOT_SUPPORTED | driver::NEEDS_NEWER_DRIVER)) {
                return outcome;
            }
            self.is_refused = true;
        }
        part.try_for_each(|at| {
            let (src, dst, len_bytes) = (self.srcs[at], self.dsts[at], self.lens[at] as u64);
            // SAFETY: the caller has made the context current, and keeps the pieces alive.
            unsafe { copy(driver, stream, Piece { src, dst, len_bytes }) }
        })
    }

    fn submit_together(
        &mut self,
        driver: &Driver,
        stream: Handle,
        part: Range<usize>,
    ) -> Result<()> {
        let (dsts, srcs) =
            (self.dsts[part.clone()].as_mut_ptr(), self.srcs[part.clone()].as_mut_ptr());
        let (count, lens) = (part.len(), self.lens[part].as_mut_ptr());
        let how = &mut CopyAttributes::in_stream_order();
        // SAFETY: the caller of `queue_copies` vouches for the pieces. Each array has `count`
        // entries, and one set of attributes covers them from index 0.
        let code = unsafe {
            match (driver.cuMemcpyBatchAsync_v2, driver.cuMemcpyBatchAsync) {
                (Some(batch), _) => batch(dsts, srcs, lens, count, how, &mut 0, 1, stream),
                (_, Some(batch)) => batch(dsts, srcs, lens, count, how, &mut 0, 1, &mut 0, stream),
                (None, None) => driver::NOT_SUPPORTED,
            }
        };
        driver.check("cuMemcpyBatchAsync", code)
    }
}

/// # Safety
///
/// As for [`GpuStream::queue_copies`].
unsafe fn copy(driver: &Driver, stream: Handle, piece: Piece) -> Result<()> {
    // SAFETY: the caller has made the context current, and keeps the pieces alive.
    unsafe { call!(driver, cuMemcpyAsync(piece.dst, piece.src, piece.len_bytes as usize, stream)) }
}

//! Copies and fills: what is checked, when the source is read, and when the caller waits.

#![allow(unsafe_code)]

use crate::call::Call;
use crate::error::{INVALID_VALUE, Result, misuse, require};
use crate::memory::Kind;
use crate::schedule::{Role, Work};
use crate::span::{READ, Side, Span, WRITE};
use crate::transfer::{Source, Transfer};
use crate::types::*;

impl Call {
    /// The calls without a stream cannot be captured.
    fn stream_for_transfer(&mut self, stream: Option<CUstream>) -> Result<CUstream> {
        let key = self.stream_for_work(stream.unwrap_or(0))?;
        if stream.is_none() {
            self.refuse_if_unsafe()?;
        }
        Ok(key)
    }

    /// Copies on `stream`, or as the calls without a stream do.
    ///
    /// # Safety
    ///
    /// A pageable side is valid for `bytes`.
    pub unsafe fn copy(
        &mut self,
        to: Side,
        from: Side,
        bytes: usize,
        stream: Option<CUstream>,
    ) -> Result {
        let key = self.stream_for_transfer(stream)?;
        if bytes == 0 {
            return Ok(());
        }
        let (to, from) = (self.span(to, bytes, WRITE)?, self.span(from, bytes, READ)?);
        self.check_independent([(&to, &from)].into_iter());
        if self.capture.is_some() {
            let transfer = Transfer { to, from: Source::Span(from) };
            return self.submit(key, Work::Transfers(vec![transfer]));
        }
        let staged = from.kind.is_none() && !to.is_host();
        let waits = match stream {
            Some(_) => to.kind.is_none() || (to.is_host() && from.is_host()),
            None => !staged && (to.is_host() || from.is_host()),
        };
        let touches_managed = [&to, &from].iter().any(|span| span.kind == Some(Kind::Managed));
        if staged && stream.is_none() {
            let earlier = self.ahead_of(key);
            self.wait(&earlier)?;
        }
        let mut transfer = Transfer { to, from: Source::Span(from) };
        if staged {
            transfer.stage();
        }
        let point = self.enqueue(key, Work::Transfers(vec![transfer]), None)?;
        if waits || (touches_managed && stream.is_none()) { self.wait(&[point]) } else { Ok(()) }
    }

    pub fn fill(
        &mut self,
        address: usize,
        value: u8,
        bytes: usize,
        stream: Option<CUstream>,
    ) -> Result {
        let key = self.stream_for_transfer(stream)?;
        if bytes == 0 {
            return Ok(());
        }
        let to = self.span(Side::Device(address), bytes, WRITE)?;
        let waits = stream.is_none() && to.kind.is_some_and(Kind::host_can_read);
        let work = Work::Transfers(vec![Transfer { to, from: Source::Fill(vec![value]) }]);
        if !waits {
            return self.submit(key, work);
        }
        let point = self.enqueue(key, work, None)?;
        self.wait(&[point])
    }

    /// Queues a batch. If one copy is at fault, `failed` gets its index.
    ///
    /// # Safety
    ///
    /// Pageable memory in the batch stays valid until the copies are done.
    pub unsafe fn copy_batch(
        &mut self,
        batch: &Batch,
        stream: CUstream,
        failed: &mut usize,
    ) -> Result {
        let Batch { to, from, sizes, attributes, starts } = batch;
        let stream = self.stream_for_work(stream)?;
        self.refuse_if_captured()?;
        require!(
            self.streams[&stream].role != Role::Legacy,
            INVALID_VALUE,
            "a batch on the legacy stream"
        );
        let rising = starts[0] == 0
            && starts.is_sorted_by(|a, b| a < b)
            && starts[starts.len() - 1] < sizes.len();
        require!(
            rising,
            INVALID_VALUE,
            "attribute indices {starts:?} must rise from 0 to below {}",
            sizes.len()
        );

        let mut copies = Vec::with_capacity(sizes.len());
        for (index, &bytes) in sizes.iter().enumerate() {
            *failed = index;
            require!(bytes > 0, INVALID_VALUE, "copy {index} is empty");
            let read_now = match attributes[starts.partition_point(|&start| start <= index) - 1]
                .srcAccessOrder
            {
                CU_MEMCPY_SRC_ACCESS_ORDER_STREAM => false,
                CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL => true,
                CU_MEMCPY_SRC_ACCESS_ORDER_ANY => self.pick(2) == 0,
                order => {
                    return Err(misuse(
                        INVALID_VALUE,
                        format!("copy {index} has access order {order}"),
                    ));
                }
            };
            let to = self.span(Side::Any(to[index]), bytes, WRITE)?;
            copies.push((to, self.span(Side::Any(from[index]), bytes, READ)?, read_now));
        }
        *failed = usize::MAX;
        self.check_independent(copies.iter().map(|(to, from, _)| (to, from)));
        let transfers = copies.into_iter().map(|(to, from, read_now)| {
            let mut transfer = Transfer { to, from: Source::Span(from) };
            if read_now {
                transfer.stage();
            }
            transfer
        });
        self.submit(stream, Work::Transfers(transfers.collect()))
    }

    /// Bytes that one call writes may not also be read or written by it.
    pub fn check_independent<'a>(&mut self, copies: impl Iterator<Item = (&'a Span, &'a Span)>) {
        let mut ranges: Vec<_> =
            copies.flat_map(|(to, from)| [(to, true), (from, false)]).collect();
        ranges.sort_unstable_by_key(|(span, _)| span.address);
        let (mut written_to, mut touched_to) = (0, 0);
        for (span, writes) in ranges {
            if span.address < if writes { touched_to } else { written_to } {
                return self.violate(&format!("the ranges overlap at {:#x}", span.address));
            }
            touched_to = touched_to.max(span.address + span.bytes);
            if writes {
                written_to = span.address + span.bytes;
            }
        }
    }
}

/// The arrays of a batch. None is empty.
pub struct Batch<'a> {
    pub to: &'a [usize],
    pub from: &'a [usize],
    pub sizes: &'a [usize],
    pub attributes: &'a [CUmemcpyAttributes],
    pub starts: &'a [usize],
}

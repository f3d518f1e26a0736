//! Copies and fills: what is checked, when the source is read, and when the caller waits.

#![allow(unsafe_code)]

use crate::call::Call;
use crate::error::{Fault, INVALID_VALUE, Result, misuse, require};
use crate::memory::Kind;
use crate::schedule::{Mark, Role, Work};
use crate::state::State;
use crate::types::*;

/// What an entry point says that an address is.
#[derive(Clone, Copy)]
pub enum Side {
    Host(usize),
    Device(usize),
    Any(usize),
}

/// Bytes that are contiguous where they are really kept.
struct Piece {
    data: usize,
    bytes: usize,
    /// The start and id of their region. Pageable memory has none.
    region: Option<(usize, usize)>,
}

/// A checked range of addresses.
struct Span {
    address: usize,
    bytes: usize,
    /// `None` for pageable memory.
    kind: Option<Kind>,
    pieces: Vec<Piece>,
}

impl Span {
    fn is_host(&self) -> bool {
        self.kind.is_none_or(Kind::is_host)
    }

    /// # Safety
    ///
    /// The span's memory is still there.
    unsafe fn read(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.bytes);
        for piece in &self.pieces {
            // SAFETY: the caller's promise.
            bytes.extend_from_slice(unsafe {
                std::slice::from_raw_parts(piece.data as *const u8, piece.bytes)
            });
        }
        bytes
    }
}

enum Source {
    Span(Span),
    /// Read during the call.
    Staged(Vec<u8>),
    Fill(u8),
}

pub struct Transfer {
    to: Span,
    from: Source,
}

impl Transfer {
    fn spans(&self) -> impl Iterator<Item = &Span> {
        let from = if let Source::Span(from) = &self.from { Some(from) } else { None };
        from.into_iter().chain([&self.to])
    }

    fn regions(&self) -> impl Iterator<Item = (usize, usize)> {
        self.spans().flat_map(|span| &span.pieces).filter_map(|piece| piece.region)
    }

    /// Reads the source now, and not when the stream gets there.
    fn stage(&mut self) {
        if let Source::Span(from) = &self.from {
            // SAFETY: the span was checked during this call.
            self.from = Source::Staged(unsafe { from.read() });
        }
    }

    /// # Safety
    ///
    /// The memory of both sides is still there.
    unsafe fn run(mut self) {
        if matches!(&self.from, Source::Span(from) if from.pieces.len() > 1) {
            self.stage();
        }
        let mut done = 0;
        for piece in &self.to.pieces {
            let to = piece.data as *mut u8;
            // SAFETY: both sides have the same length, and the caller vouches for them.
            unsafe {
                match &self.from {
                    Source::Span(from) => {
                        to.copy_from((from.pieces[0].data + done) as *const u8, piece.bytes)
                    }
                    Source::Staged(bytes) => to.copy_from(bytes[done..].as_ptr(), piece.bytes),
                    Source::Fill(value) => to.write_bytes(*value, piece.bytes),
                }
            }
            done += piece.bytes;
        }
    }
}

impl State {
    /// Carries out queued transfers, leaving out any whose memory is not there.
    pub fn transfer(&mut self, mut transfers: Vec<Transfer>) -> Result {
        self.random.0.shuffle(&mut transfers);
        let mut outcome = Ok(());
        for transfer in transfers {
            match self.check_still_there(&transfer) {
                // SAFETY: the regions are alive. Pageable memory is the program's to keep alive.
                Ok(()) => unsafe { transfer.run() },
                Err(fault) => outcome = Err(fault),
            }
        }
        outcome
    }

    fn check_still_there(&self, transfer: &Transfer) -> Result {
        for (start, id) in transfer.regions() {
            let region = self.regions.get(&start).filter(|region| region.id == id);
            require!(region.is_some(), ILLEGAL_ADDRESS, "ran after {start:#x} was freed");
            let usable = region.is_some_and(|region| region.usable);
            require!(usable, ILLEGAL_ADDRESS, "ran before another stream had allocated {start:#x}");
        }
        let mut pageable = transfer.spans().filter(|span| span.kind.is_none());
        pageable.try_for_each(|span| self.check_pageable(span.address, span.bytes))
    }
}

fn out_of_bounds(address: usize, bytes: usize, start: usize, size: usize) -> Fault {
    misuse(
        INVALID_VALUE,
        format!("{bytes} bytes at {address:#x} run past the end of {size} bytes at {start:#x}"),
    )
}

impl Call {
    fn span(&self, side: Side, bytes: usize, needed: u32) -> Result<Span> {
        let (Side::Host(address) | Side::Device(address) | Side::Any(address)) = side;
        let Some((first_start, first)) = self.region_at(address) else {
            require!(
                !matches!(side, Side::Device(_)),
                INVALID_VALUE,
                "{address:#x} is not in a live allocation"
            );
            self.check_pageable(address, bytes)?;
            let pieces = vec![Piece { data: address, bytes, region: None }];
            return Ok(Span { address, bytes, kind: None, pieces });
        };
        let wrong_side = matches!(side, Side::Host(_)) && !first.kind.host_can_read();
        require!(!wrong_side, INVALID_VALUE, "{address:#x} is device memory, given as host memory");
        require!(
            !first.free_is_queued,
            INVALID_VALUE,
            "{address:#x} is used after its free was queued"
        );
        let read_only =
            first.kind == Kind::Registered && first.flags & CU_MEMHOSTREGISTER_READ_ONLY != 0;
        require!(
            !read_only || needed == READ,
            INVALID_VALUE,
            "{address:#x} is registered as read-only"
        );

        let device = self.device_of(0)?;
        let (mut pieces, mut done) = (Vec::new(), 0);
        while done < bytes {
            let at = address + done;
            // Only mappings join up. Allocations never do, even when they are neighbours.
            let joins = |kind| done == 0 || (kind == Kind::Mapping && first.kind == Kind::Mapping);
            let (start, region) = self
                .region_at(at)
                .filter(|(_, region)| joins(region.kind))
                .ok_or_else(|| out_of_bounds(address, bytes, first_start, at - first_start))?;
            let granted =
                |device| region.access.get(&device).is_some_and(|flags| flags & needed == needed);
            let allowed = region.kind != Kind::Mapping || granted(device) || granted(region.device);
            require!(
                allowed,
                INVALID_VALUE,
                "cuMemSetAccess has not allowed this access to {at:#x}"
            );
            let length = (bytes - done).min(start + region.bytes - at);
            pieces.push(Piece {
                data: region.data + (at - start),
                bytes: length,
                region: Some((start, region.id)),
            });
            done += length;
        }
        Ok(Span { address, bytes, kind: Some(first.kind), pieces })
    }

    fn submit(&mut self, stream: CUstream, transfers: Vec<Transfer>) -> Result<Mark> {
        let regions: Vec<_> = transfers.iter().flat_map(Transfer::regions).collect();
        let mark = self.enqueue(stream, Work::Transfers(transfers), None)?;
        for (start, _) in regions {
            if let Some(region) = self.regions.get_mut(&start) {
                region.uses.insert(stream, mark.count);
            }
        }
        Ok(mark)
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
        let key = self.stream_for_work(stream.unwrap_or(0))?;
        if bytes == 0 {
            return Ok(());
        }
        let (to, from) = (self.span(to, bytes, WRITE)?, self.span(from, bytes, READ)?);
        self.check_independent([(&to, &from)].into_iter());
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
        let mark = self.submit(key, vec![transfer])?;
        if waits || (touches_managed && stream.is_none()) { self.wait(&[mark]) } else { Ok(()) }
    }

    pub fn fill(
        &mut self,
        address: usize,
        value: u8,
        bytes: usize,
        stream: Option<CUstream>,
    ) -> Result {
        let key = self.stream_for_work(stream.unwrap_or(0))?;
        if bytes == 0 {
            return Ok(());
        }
        let to = self.span(Side::Device(address), bytes, WRITE)?;
        let waits = stream.is_none() && to.kind.is_some_and(Kind::host_can_read);
        let mark = self.submit(key, vec![Transfer { to, from: Source::Fill(value) }])?;
        if waits { self.wait(&[mark]) } else { Ok(()) }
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
        self.submit(stream, transfers.collect()).map(drop)
    }

    /// Bytes that one call writes may not also be read or written by it.
    fn check_independent<'a>(&mut self, copies: impl Iterator<Item = (&'a Span, &'a Span)>) {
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

const READ: u32 = CU_MEM_ACCESS_FLAGS_PROT_READ;
const WRITE: u32 = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;

/// The arrays of a batch. None is empty.
pub struct Batch<'a> {
    pub to: &'a [usize],
    pub from: &'a [usize],
    pub sizes: &'a [usize],
    pub attributes: &'a [CUmemcpyAttributes],
    pub starts: &'a [usize],
}

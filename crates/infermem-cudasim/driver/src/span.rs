//! Ranges of addresses, checked and traced to where their bytes are kept.

#![allow(unsafe_code)]

use crate::call::Call;
use crate::error::{Fault, INVALID_VALUE, Result, misuse, require};
use crate::memory::Kind;
use crate::pages;
use crate::state::State;
use crate::types::*;

pub const READ: u32 = CU_MEM_ACCESS_FLAGS_PROT_READ;
pub const WRITE: u32 = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;

/// What an entry point says that an address is.
#[derive(Clone, Copy)]
pub enum Side {
    Host(usize),
    Device(usize),
    Any(usize),
}

/// Bytes that are contiguous where they are really kept.
#[derive(Clone)]
struct Piece {
    data: usize,
    bytes: usize,
    /// The start and id of their region. Pageable memory has none.
    region: Option<(usize, usize)>,
}

/// A checked range of addresses.
#[derive(Clone)]
pub struct Span {
    pub address: usize,
    pub bytes: usize,
    /// `None` for pageable memory.
    pub kind: Option<Kind>,
    /// The device and the context of its memory.
    pub owner: Option<(CUdevice, Option<CUcontext>)>,
    pieces: Vec<Piece>,
}

impl Span {
    /// The start and id of each region that it touches.
    pub fn regions(&self) -> impl Iterator<Item = (usize, usize)> {
        self.pieces.iter().filter_map(|piece| piece.region)
    }

    /// Where the bytes are kept, if that is one place.
    pub fn contiguous(&self) -> Option<*const u8> {
        if let [only] = &self.pieces[..] { Some(only.data as *const u8) } else { None }
    }

    pub fn is_host(&self) -> bool {
        self.kind.is_none_or(Kind::is_host)
    }

    /// # Safety
    ///
    /// The span's memory is still there.
    pub unsafe fn read(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.bytes);
        for piece in &self.pieces {
            // SAFETY: the caller promises that the span's memory is still alive.
            bytes.extend_from_slice(unsafe {
                std::slice::from_raw_parts(piece.data as *const u8, piece.bytes)
            });
        }
        bytes
    }

    /// # Safety
    ///
    /// The span's memory is still there, and `from` has as many bytes.
    pub unsafe fn write(&self, from: *const u8) {
        let mut done = 0;
        for piece in &self.pieces {
            // SAFETY: the caller promises that the span is alive, and that `from` is as long.
            unsafe { (piece.data as *mut u8).copy_from(from.add(done), piece.bytes) };
            done += piece.bytes;
        }
    }

    /// # Safety
    ///
    /// The span's memory is still there.
    pub unsafe fn fill(&self, value: u8) {
        for piece in &self.pieces {
            // SAFETY: the caller promises that the span is alive. Only memory that is in the
            // driver's own `Pages` is zeroed by replacing pages.
            unsafe {
                match (value, self.kind) {
                    (1.., _) | (_, None | Some(Kind::Registered)) => {
                        (piece.data as *mut u8).write_bytes(value, piece.bytes);
                    }
                    _ => pages::zero(piece.data, piece.bytes),
                }
            }
        }
    }
}

fn out_of_bounds(address: usize, bytes: usize, start: usize, size: usize) -> Fault {
    misuse(
        INVALID_VALUE,
        format!("{bytes} bytes at {address:#x} run past the end of {size} bytes at {start:#x}"),
    )
}

impl State {
    pub fn resolve(&self, side: Side, bytes: usize, needed: u32, device: CUdevice) -> Result<Span> {
        let (Side::Host(address) | Side::Device(address) | Side::Any(address)) = side;
        let Some((first_start, first)) = self.region_at(address) else {
            require!(
                !matches!(side, Side::Device(_)),
                INVALID_VALUE,
                "{address:#x} is not in a live allocation"
            );
            self.check_pageable(address, bytes)?;
            let pieces = vec![Piece { data: address, bytes, region: None }];
            return Ok(Span { address, bytes, kind: None, owner: None, pieces });
        };
        let wrong_side = matches!(side, Side::Host(_)) && !first.kind.host_can_read();
        require!(!wrong_side, INVALID_VALUE, "{address:#x} is device memory, given as host memory");
        let read_only =
            first.kind == Kind::Registered && first.flags & CU_MEMHOSTREGISTER_READ_ONLY != 0;
        require!(
            !read_only || needed == READ,
            INVALID_VALUE,
            "{address:#x} is registered as read-only"
        );

        let (mut pieces, mut done) = (Vec::new(), 0);
        while done < bytes {
            let at = address + done;
            // Only mappings join up. Allocations never do, even when they are neighbours.
            let joins = |kind| done == 0 || (kind == Kind::Mapping && first.kind == Kind::Mapping);
            let (start, region) = self
                .region_at(at)
                .filter(|(_, region)| joins(region.kind))
                .ok_or_else(|| out_of_bounds(address, bytes, first_start, at - first_start))?;
            let allowed = region.kind != Kind::Mapping
                || region.grants(device, needed)
                || region.grants(region.device, needed);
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
        let owner = Some((first.device, first.context));
        Ok(Span { address, bytes, kind: Some(first.kind), owner, pieces })
    }

    /// Checks a span again, when its work runs.
    pub fn check_still_there(&self, span: &Span) -> Result {
        for (start, id) in span.regions() {
            let region = self.regions.get(&start).filter(|region| region.id == id);
            require!(region.is_some(), ILLEGAL_ADDRESS, "ran after {start:#x} was freed");
            let usable = region.is_some_and(|region| region.usable);
            let of_graph = span.kind == Some(Kind::GraphMemory);
            require!(
                usable || !of_graph,
                ILLEGAL_ADDRESS,
                "ran while {start:#x} was freed or not yet allocated"
            );
            require!(usable, ILLEGAL_ADDRESS, "ran before another stream had allocated {start:#x}");
        }
        if span.kind.is_none() { self.check_pageable(span.address, span.bytes) } else { Ok(()) }
    }

    fn check_not_freed(&self, span: Span) -> Result<Span> {
        let freed = span.regions().any(|(start, _)| self.regions[&start].free_is_queued);
        require!(!freed, INVALID_VALUE, "{:#x} is used after its free was queued", span.address);
        Ok(span)
    }
}

impl Call {
    /// A span for work on a stream.
    pub fn span(&self, side: Side, bytes: usize, needed: u32) -> Result<Span> {
        let device = self.device_of(0)?;
        if self.capture.is_some() {
            return self.node_span(side, bytes, needed, device);
        }
        self.check_not_freed(self.resolve(side, bytes, needed, device)?)
    }

    /// A span for a node of a graph. Graph memory need not be allocated until the node runs.
    pub fn node_span(
        &self,
        side: Side,
        bytes: usize,
        needed: u32,
        device: CUdevice,
    ) -> Result<Span> {
        let span = self.resolve(side, bytes, needed, device)?;
        if span.kind == Some(Kind::GraphMemory) { Ok(span) } else { self.check_not_freed(span) }
    }
}

//! A checked copy or fill, and carrying it out.

#![allow(unsafe_code)]

use crate::error::Result;
use crate::memory::Kind;
use crate::span::{READ, Side, Span, WRITE};
use crate::state::State;
use crate::types::CUdevice;

#[derive(Clone)]
pub enum Source {
    Span(Span),
    /// Read during the call.
    Staged(Vec<u8>),
    /// One element, to be repeated.
    Fill(Vec<u8>),
}

#[derive(Clone)]
pub struct Transfer {
    pub to: Span,
    pub from: Source,
}

impl Transfer {
    pub fn spans(&self) -> impl Iterator<Item = &Span> {
        let from = if let Source::Span(from) = &self.from { Some(from) } else { None };
        from.into_iter().chain([&self.to])
    }

    pub fn is_fill(&self) -> bool {
        matches!(self.from, Source::Fill(_))
    }

    /// Whether every driver lets a node be updated from this to `new`.
    pub fn can_become(&self, new: &Self) -> bool {
        let same_shape = match (&self.from, &new.from) {
            (Source::Fill(a), Source::Fill(b)) => {
                a.len() == b.len() && self.to.bytes == new.to.bytes
            }
            _ => true,
        };
        let place = |span: &Span| (span.kind, span.owner);
        same_shape && self.spans().map(place).eq(new.spans().map(place))
    }

    /// Reads the source now, and not when the stream gets there.
    pub fn stage(&mut self) {
        if let Source::Span(from) = &self.from {
            // SAFETY: the span was checked during this call.
            self.from = Source::Staged(unsafe { from.read() });
        }
    }

    /// # Safety
    ///
    /// The memory of both sides is still there.
    unsafe fn run(self) {
        // SAFETY: both sides have the same length, and the caller vouches for them.
        unsafe {
            match &self.from {
                Source::Span(from) => match from.contiguous() {
                    Some(data) => self.to.write(data),
                    None => self.to.write(from.read().as_ptr()),
                },
                Source::Staged(bytes) => self.to.write(bytes.as_ptr()),
                Source::Fill(element) => match element[..] {
                    [value] => self.to.fill(value),
                    _ => self.to.write(element.repeat(self.to.bytes / element.len()).as_ptr()),
                },
            }
        }
    }
}

impl State {
    /// Carries out queued transfers, leaving out any whose memory is not there.
    pub fn transfer(&mut self, mut transfers: Vec<Transfer>) -> Result {
        self.random.0.shuffle(&mut transfers);
        let mut outcome = Ok(());
        for transfer in transfers {
            let checked = transfer.spans().try_for_each(|span| self.check_still_there(span));
            match checked {
                // SAFETY: the regions are alive. Pageable memory is the program's to keep alive.
                Ok(()) => unsafe { transfer.run() },
                Err(fault) => outcome = Err(fault),
            }
        }
        outcome
    }

    /// A node holds addresses, so it uses whatever is mapped there when it is launched. If nothing
    /// is, it keeps its old mappings, and is reported when it runs.
    pub fn follow_mappings(&self, transfer: &mut Transfer, device: CUdevice) {
        let from = if let Source::Span(from) = &mut transfer.from { Some(from) } else { None };
        for (span, needed) in
            from.map(|from| (from, READ)).into_iter().chain([(&mut transfer.to, WRITE)])
        {
            if span.kind == Some(Kind::Mapping)
                && let Ok(now) =
                    self.resolve(Side::Device(span.address), span.bytes, needed, device)
            {
                *span = now;
            }
        }
    }
}

//! Writes msgpack's primitives, in the forms that vLLM chooses.

use crate::error::{Limit, Result};
use crate::marker;

#[derive(Clone, Copy)]
pub(super) enum Container {
    Array,
    Map,
}

#[derive(Default)]
pub(super) struct Writer {
    pub(super) bytes: Vec<u8>,
}

impl Writer {
    #[inline(always)]
    pub(super) fn byte(&mut self, byte: u8) {
        self.bytes.push(byte);
    }

    #[inline(always)]
    pub(super) fn raw(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// A marker and what follows it, with one check of the capacity.
    #[inline(always)]
    fn marked<const N: usize>(&mut self, marker: u8, payload: [u8; N]) {
        let mut bytes = [marker; 9];
        bytes[1..=N].copy_from_slice(&payload);
        self.raw(&bytes[..=N]);
    }

    #[inline(always)]
    pub(super) fn uint(&mut self, value: u64) {
        if value < 0x80 {
            self.byte(value as u8);
        } else if let Ok(value) = u8::try_from(value) {
            self.marked(marker::U8, [value]);
        } else if let Ok(value) = u16::try_from(value) {
            self.marked(marker::U16, value.to_be_bytes());
        } else if let Ok(value) = u32::try_from(value) {
            self.marked(marker::U32, value.to_be_bytes());
        } else {
            self.marked(marker::U64, value.to_be_bytes());
        }
    }

    #[inline]
    pub(super) fn int(&mut self, value: i64) {
        if value >= 0 {
            self.uint(value as u64);
        } else if value >= -32 {
            self.byte(value as u8);
        } else if let Ok(value) = i8::try_from(value) {
            self.marked(marker::I8, value.to_be_bytes());
        } else if let Ok(value) = i16::try_from(value) {
            self.marked(marker::I16, value.to_be_bytes());
        } else if let Ok(value) = i32::try_from(value) {
            self.marked(marker::I32, value.to_be_bytes());
        } else {
            self.marked(marker::I64, value.to_be_bytes());
        }
    }

    #[inline]
    pub(super) fn float(&mut self, value: f64) {
        self.marked(marker::F64, value.to_be_bytes());
    }

    #[inline]
    pub(super) fn str(&mut self, text: &str) -> Result<()> {
        match text.len() {
            len @ ..32 => self.byte(marker::FIXSTR | len as u8),
            len => self.len(marker::STR8, len)?,
        }
        self.raw(text.as_bytes());
        Ok(())
    }

    #[inline]
    pub(super) fn bin(&mut self, data: &[u8]) -> Result<()> {
        self.len(marker::BIN8, data.len())?;
        self.raw(data);
        Ok(())
    }

    #[inline]
    pub(super) fn ext_header(&mut self, code: i8, len: usize) -> Result<()> {
        if len <= 16 && len.is_power_of_two() {
            self.marked(marker::FIXEXT1 + len.ilog2() as u8, [code as u8]);
        } else {
            self.len(marker::EXT8, len)?;
            self.byte(code as u8);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn container(&mut self, container: Container, len: usize) -> Result<()> {
        let (fixed, marker16) = match container {
            Container::Array => (marker::FIXARRAY, marker::ARRAY16),
            Container::Map => (marker::FIXMAP, marker::MAP16),
        };
        if len < 16 {
            self.byte(fixed | len as u8);
            return Ok(());
        }
        self.wide_len(marker16, len)
    }

    /// Replaces the header at `start`, which was written for `declared` elements.
    #[cold]
    pub(super) fn correct_container(
        &mut self,
        container: Container,
        start: usize,
        declared: usize,
        actual: usize,
    ) -> Result<()> {
        let old_len = match declared {
            ..16 => 1,
            16..=0xffff => 3,
            _ => 5,
        };
        // The new header is written at the end, so that it needs no buffer of its own.
        let end = self.bytes.len();
        self.container(container, actual)?;
        let (mut header, new_len) = ([0; 5], self.bytes.len() - end);
        header[..new_len].copy_from_slice(&self.bytes[end..]);
        self.bytes.truncate(end);
        self.bytes.splice(start..start + old_len, header.into_iter().take(new_len));
        Ok(())
    }

    /// Gives the map at `start` a 16-bit header, if it has the short one.
    pub(super) fn widen_map(&mut self, start: usize) {
        if let Some(&first @ marker::FIXMAP..marker::FIXARRAY) = self.bytes.get(start) {
            self.bytes.splice(start..=start, [marker::MAP16, 0, first & 0x0f]);
        }
    }

    /// The markers for 8, 16 and 32 bits of length are consecutive.
    #[inline(always)]
    fn len(&mut self, marker8: u8, len: usize) -> Result<()> {
        match u8::try_from(len) {
            Ok(len) => self.marked(marker8, [len]),
            Err(_) => self.wide_len(marker8 + 1, len)?,
        }
        Ok(())
    }

    #[inline]
    fn wide_len(&mut self, marker16: u8, len: usize) -> Result<()> {
        if let Ok(len) = u16::try_from(len) {
            self.marked(marker16, len.to_be_bytes());
        } else {
            Limit::Length.check(len as u64, u32::MAX.into())?;
            self.marked(marker16 + 1, (len as u32).to_be_bytes());
        }
        Ok(())
    }
}

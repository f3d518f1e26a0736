//! Writes msgpack's primitives, in the forms that vLLM chooses.

use crate::error::Result;
use crate::limits::Limit;
use crate::marker;

/// How far ahead the buffer is filled. Longer data is appended instead.
const MAX_FILL_BYTES: usize = 2048;

#[derive(Clone, Copy)]
pub(super) enum Container {
    Array,
    Map,
}

/// Frame 0, as far as it has been written.
///
/// Most of the fields in an engine's messages are `None`, so the buffer is filled with nils ahead of
/// the position, and writing one is only a step forward.
pub(super) struct Writer {
    /// All nils from `position` on.
    bytes: Vec<u8>,
    /// May be past the end, where the bytes are nils too.
    position: usize,
}

impl Writer {
    #[inline]
    pub(super) fn new(mut bytes: Vec<u8>) -> Self {
        bytes.clear();
        Self { bytes, position: 0 }
    }

    #[inline]
    pub(super) fn finish(mut self) -> Vec<u8> {
        self.bytes.resize(self.position, marker::NIL);
        self.bytes
    }

    #[inline(always)]
    pub(super) fn position(&self) -> usize {
        self.position
    }

    /// Lends exactly the bytes so far, to change in any way.
    #[inline(never)]
    pub(super) fn edit<T>(&mut self, edit: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        self.bytes.resize(self.position, marker::NIL);
        let result = edit(&mut self.bytes);
        self.position = self.bytes.len();
        result
    }

    #[inline(always)]
    pub(super) fn nil(&mut self) {
        self.position += 1;
    }

    #[inline(always)]
    pub(super) fn byte(&mut self, byte: u8) {
        self.marked(byte, []);
    }

    #[inline(always)]
    pub(super) fn raw(&mut self, data: &[u8]) {
        if data.len() > MAX_FILL_BYTES {
            return self.edit(|bytes| bytes.extend_from_slice(data));
        }
        self.next(data.len()).copy_from_slice(data);
    }

    /// A marker and what follows it, with one check for room.
    #[inline(always)]
    fn marked<const N: usize>(&mut self, marker: u8, payload: [u8; N]) {
        let bytes = self.next(1 + N);
        bytes[0] = marker;
        bytes[1..].copy_from_slice(&payload);
    }

    /// Steps over `len` bytes, for the caller to write.
    #[inline(always)]
    fn next(&mut self, len: usize) -> &mut [u8] {
        let (start, end) = (self.position, self.position + len);
        if end > self.bytes.len() {
            self.fill_past(end);
        }
        self.position = end;
        &mut self.bytes[start..end]
    }

    /// Beyond `end`, fills only spare capacity, and never much more than has been written.
    #[cold]
    #[inline(never)]
    fn fill_past(&mut self, end: usize) {
        self.bytes.reserve(end - self.bytes.len());
        let filled = end + end.clamp(64, MAX_FILL_BYTES);
        self.bytes.resize(filled.min(self.bytes.capacity()), marker::NIL);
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

    #[inline(always)]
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

    #[inline(always)]
    pub(super) fn ext_header(&mut self, code: i8, len: usize) -> Result<()> {
        if len <= 16 && len.is_power_of_two() {
            self.marked(marker::FIXEXT1 + len.ilog2() as u8, [code as u8]);
        } else if let Ok(len) = u8::try_from(len) {
            self.marked(marker::EXT8, [len, code as u8]);
        } else {
            self.wide_len(marker::EXT16, len)?;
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

    /// All of a tensor's triple but its data.
    #[inline(always)]
    pub(super) fn triple_head(&mut self, dtype: &str, shape: &[usize]) -> Result<()> {
        // A message has hundreds of small NumPy arrays, in which every piece has a fixed size.
        const TRIPLE: u8 = marker::FIXARRAY | 3;
        const NAME: u8 = marker::FIXSTR | 3;
        match (dtype.as_bytes(), shape) {
            (&[a, b, c], &[len @ ..0x80]) => {
                self.marked(TRIPLE, [NAME, a, b, c, marker::FIXARRAY | 1, len as u8]);
            }
            (&[a, b, c], &[rows @ ..0x80, columns @ ..0x80]) => {
                let (rows, columns) = (rows as u8, columns as u8);
                self.marked(TRIPLE, [NAME, a, b, c, marker::FIXARRAY | 2, rows, columns]);
            }
            _ => {
                self.byte(TRIPLE);
                self.str(dtype)?;
                self.container(Container::Array, shape.len())?;
                shape.iter().for_each(|&len| self.uint(len as u64));
            }
        }
        Ok(())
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
        let end = self.position;
        self.container(container, actual)?;
        self.edit(|bytes| {
            let (mut header, new_len) = ([0; 5], bytes.len() - end);
            header[..new_len].copy_from_slice(&bytes[end..]);
            bytes.truncate(end);
            bytes.splice(start..start + old_len, header.into_iter().take(new_len));
        });
        Ok(())
    }

    /// Gives the map at `start` a 16-bit header, if it has the short one.
    pub(super) fn widen_map(&mut self, start: usize) {
        if let Some(&first @ marker::FIXMAP..marker::FIXARRAY) = self.bytes.get(start) {
            self.edit(|bytes| drop(bytes.splice(start..=start, [marker::MAP16, 0, first & 0x0f])));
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

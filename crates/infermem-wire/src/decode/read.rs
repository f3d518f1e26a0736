//! Reads msgpack's primitives, in any of their forms.

use std::fmt::{self, Display};

use crate::error::{Error, ErrorKind, Result, mismatch};
use crate::marker;

/// A scalar, or the header of an array or a map.
#[derive(Clone, Copy)]
pub(super) enum Token<'de> {
    Nil,
    Bool(bool),
    Uint(u64),
    /// Always below zero.
    Negative(i64),
    Float(f64),
    /// Not yet checked for UTF-8.
    Str(&'de [u8]),
    Bin(&'de [u8]),
    Ext(i8, &'de [u8]),
    Array(usize),
    Map(usize),
}

/// Leaves out the contents of strings, which may be large or someone's prompt.
impl Display for Token<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nil => f.write_str("nil"),
            Self::Bool(value) => write!(f, "the boolean {value}"),
            Self::Uint(value) => write!(f, "the integer {value}"),
            Self::Negative(value) => write!(f, "the integer {value}"),
            Self::Float(value) => write!(f, "the float {value:?}"),
            Self::Str(data) => write!(f, "a string of {} bytes", data.len()),
            Self::Bin(data) => write!(f, "a binary of {} bytes", data.len()),
            Self::Ext(code, _) => write!(f, "ext type {code}"),
            Self::Array(len) => write!(f, "an array of {len}"),
            Self::Map(len) => write!(f, "a map of {len}"),
        }
    }
}

/// A position in frame 0.
///
/// The `try_` methods are the fast paths for a caller that knows what to expect. They return `None`,
/// and stay where they are, on anything else or on an error; [`token`](Self::token) then says what.
#[derive(Clone, Copy)]
pub(super) struct Reader<'de> {
    input: &'de [u8],
    /// Never past the end.
    position: usize,
}

impl<'de> Reader<'de> {
    #[inline]
    pub(super) fn new(input: &'de [u8]) -> Self {
        Self { input, position: 0 }
    }

    #[inline(always)]
    pub(super) fn position(&self) -> usize {
        self.position
    }

    #[inline(always)]
    pub(super) fn remaining(&self) -> usize {
        self.input.len() - self.position
    }

    /// Catches up with a copy of this reader that has read ahead.
    #[inline(always)]
    pub(super) fn advance_to(&mut self, position: usize) {
        self.position = position;
    }

    #[inline(always)]
    fn rest(&self) -> &'de [u8] {
        self.input.get(self.position..).unwrap_or_default()
    }

    #[inline(always)]
    pub(super) fn try_marker(&mut self, marker: u8) -> bool {
        let found = self.input.get(self.position) == Some(&marker);
        if found {
            self.position += 1;
        }
        found
    }

    #[inline(always)]
    pub(super) fn try_uint(&mut self) -> Option<u64> {
        let (value, len) = match *self.rest() {
            [value @ ..0x80, ..] => (value.into(), 1),
            [marker::U8, value, ..] => (value.into(), 2),
            [marker::U16, a, b, ..] => (u16::from_be_bytes([a, b]).into(), 3),
            [marker::U32, a, b, c, d, ..] => (u32::from_be_bytes([a, b, c, d]).into(), 5),
            [marker::U64, ref rest @ ..] => (u64::from_be_bytes(*rest.first_chunk()?), 9),
            _ => return None,
        };
        self.position += len;
        Some(value)
    }

    #[inline(always)]
    pub(super) fn try_array(&mut self) -> Option<usize> {
        let (value, len) = match *self.rest() {
            [first @ marker::FIXARRAY..marker::FIXSTR, ..] => ((first & 0x0f).into(), 1),
            [marker::ARRAY16, a, b, ..] => (u16::from_be_bytes([a, b]).into(), 3),
            [marker::ARRAY32, a, b, c, d, ..] => (u32::from_be_bytes([a, b, c, d]) as usize, 5),
            _ => return None,
        };
        self.position += len;
        Some(value)
    }

    #[inline(always)]
    pub(super) fn try_map(&mut self) -> Option<usize> {
        let (value, len) = match *self.rest() {
            [first @ marker::FIXMAP..marker::FIXARRAY, ..] => ((first & 0x0f).into(), 1),
            [marker::MAP16, a, b, ..] => (u16::from_be_bytes([a, b]).into(), 3),
            [marker::MAP32, a, b, c, d, ..] => (u32::from_be_bytes([a, b, c, d]) as usize, 5),
            _ => return None,
        };
        self.position += len;
        Some(value)
    }

    #[inline(always)]
    pub(super) fn try_str(&mut self) -> Option<&'de [u8]> {
        let rest = self.rest();
        let (len, header) = match *rest {
            [first @ marker::FIXSTR..marker::NIL, ..] => ((first & 0x1f).into(), 1),
            [marker::STR8, len, ..] => (len.into(), 2),
            [marker::STR16, a, b, ..] => (u16::from_be_bytes([a, b]).into(), 3),
            [marker::STR32, a, b, c, d, ..] => (u32::from_be_bytes([a, b, c, d]) as usize, 5),
            _ => return None,
        };
        let text = rest[header..].get(..len)?;
        self.position += header + len;
        Some(text)
    }

    /// Reads an ext value of this type, if it is shorter than 256 bytes.
    #[inline(always)]
    pub(super) fn try_short_ext(&mut self, code: i8) -> Option<&'de [u8]> {
        let rest = self.rest();
        let (len, found, header) = match *rest {
            [marker::EXT8, len, found, ..] => (len.into(), found, 3),
            [first @ marker::FIXEXT1..=marker::FIXEXT16, found, ..] => {
                (1 << (first - marker::FIXEXT1), found, 2)
            }
            _ => return None,
        };
        let data = rest[header..].get(..len).filter(|_| found as i8 == code)?;
        self.position += header + len;
        Some(data)
    }

    /// The error for a next value that is not `expected`, or not well formed.
    #[cold]
    pub(super) fn unexpected(mut self, expected: &dyn Display) -> Error {
        let start = self.position;
        self.token().map_or_else(|error| error, |found| mismatch(expected, found)).at(start)
    }

    #[inline]
    pub(super) fn token(&mut self) -> Result<Token<'de>> {
        let [first] = self.bytes()?;
        Ok(match first {
            ..marker::FIXMAP => Token::Uint(first.into()),
            marker::FIXMAP..marker::FIXARRAY => Token::Map((first & 0x0f).into()),
            marker::FIXARRAY..marker::FIXSTR => Token::Array((first & 0x0f).into()),
            marker::FIXSTR..marker::NIL => Token::Str(self.take((first & 0x1f).into())?),
            marker::NIL => Token::Nil,
            marker::RESERVED => return Err(ErrorKind::ReservedMarker.into()),
            marker::FALSE => Token::Bool(false),
            marker::TRUE => Token::Bool(true),
            marker::BIN8 => Token::Bin(self.sized::<1>()?),
            marker::BIN16 => Token::Bin(self.sized::<2>()?),
            marker::BIN32 => Token::Bin(self.sized::<4>()?),
            marker::EXT8 => self.len::<1>().and_then(|len| self.ext(len))?,
            marker::EXT16 => self.len::<2>().and_then(|len| self.ext(len))?,
            marker::EXT32 => self.len::<4>().and_then(|len| self.ext(len))?,
            marker::F32 => Token::Float(f32::from_be_bytes(self.bytes()?).into()),
            marker::F64 => Token::Float(f64::from_be_bytes(self.bytes()?)),
            marker::U8 => Token::Uint(u8::from_be_bytes(self.bytes()?).into()),
            marker::U16 => Token::Uint(u16::from_be_bytes(self.bytes()?).into()),
            marker::U32 => Token::Uint(u32::from_be_bytes(self.bytes()?).into()),
            marker::U64 => Token::Uint(u64::from_be_bytes(self.bytes()?)),
            marker::I8 => signed(i8::from_be_bytes(self.bytes()?).into()),
            marker::I16 => signed(i16::from_be_bytes(self.bytes()?).into()),
            marker::I32 => signed(i32::from_be_bytes(self.bytes()?).into()),
            marker::I64 => signed(i64::from_be_bytes(self.bytes()?)),
            marker::FIXEXT1..=marker::FIXEXT16 => self.ext(1 << (first - marker::FIXEXT1))?,
            marker::STR8 => Token::Str(self.sized::<1>()?),
            marker::STR16 => Token::Str(self.sized::<2>()?),
            marker::STR32 => Token::Str(self.sized::<4>()?),
            marker::ARRAY16 => Token::Array(self.len::<2>()?),
            marker::ARRAY32 => Token::Array(self.len::<4>()?),
            marker::MAP16 => Token::Map(self.len::<2>()?),
            marker::MAP32 => Token::Map(self.len::<4>()?),
            marker::NEGATIVE_FIXINT.. => Token::Negative((first as i8).into()),
        })
    }

    #[inline(always)]
    fn take(&mut self, len: usize) -> Result<&'de [u8]> {
        let bytes = self.rest().get(..len).ok_or_else(|| truncated(len, self.remaining()))?;
        self.position += len;
        Ok(bytes)
    }

    #[inline(always)]
    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let bytes = self.rest().first_chunk().ok_or_else(|| truncated(N, self.remaining()))?;
        self.position += N;
        Ok(*bytes)
    }

    /// A length of `N` bytes.
    #[inline(always)]
    fn len<const N: usize>(&mut self) -> Result<usize> {
        Ok(self.bytes::<N>()?.iter().fold(0, |len, &byte| len << 8 | usize::from(byte)))
    }

    #[inline(always)]
    fn sized<const N: usize>(&mut self) -> Result<&'de [u8]> {
        let len = self.len::<N>()?;
        self.take(len)
    }

    #[inline(always)]
    fn ext(&mut self, len: usize) -> Result<Token<'de>> {
        Ok(Token::Ext(i8::from_be_bytes(self.bytes()?), self.take(len)?))
    }
}

#[inline(always)]
fn signed<'de>(value: i64) -> Token<'de> {
    u64::try_from(value).map_or(Token::Negative(value), Token::Uint)
}

/// Ids and field names are short and ASCII, where the general check is slow to get going.
#[inline]
#[allow(unsafe_code)]
pub(super) fn utf8(bytes: &[u8]) -> Result<&str> {
    if bytes.is_ascii() {
        // SAFETY: the bytes have just been checked to be ASCII, which is valid UTF-8.
        return Ok(unsafe { str::from_utf8_unchecked(bytes) });
    }
    str::from_utf8(bytes)
        .map_err(|error| ErrorKind::InvalidUtf8 { valid_bytes: error.valid_up_to() }.into())
}

#[cold]
pub(super) fn truncated(needed_bytes: usize, available_bytes: usize) -> Error {
    ErrorKind::Truncated { needed_bytes, available_bytes }.into()
}

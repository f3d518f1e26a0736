//! Builds tensors, ext values and dynamic values directly, so that they share the frames.

use bytes::Bytes;

use super::read::{Reader, Token, utf8};
use super::state::Deserializer;
use crate::error::{Error, ErrorKind, Result, mismatch};
use crate::ext::TENSOR_CODE;
use crate::limits::Limit;
use crate::tensor::triple::EXPECTING;
use crate::tensor::{Shape, checked_len_bytes, expect_len};
use crate::{Ext, Map, Tensor, Value, WireDType};

/// Where a tensor's bytes are.
#[derive(Clone, Copy)]
pub(super) enum Data<'de> {
    Inline(&'de [u8]),
    /// An index into `tensor_frames`.
    Frame(usize),
}

/// A well-formed triple whose data has the right length.
///
/// Its shape is read into a variable of the caller's, since moving one just after filling it stalls
/// the processor.
pub(super) struct Triple<'de> {
    dtype: WireDType,
    pub(super) data: Data<'de>,
    /// Just past the triple.
    end: usize,
}

impl<'de> Deserializer<'de> {
    pub(super) fn tensor(&mut self) -> Result<Tensor> {
        let mut reader = self.reader;
        if reader.try_array() != Some(3) {
            return Err(self.reader.unexpected(&EXPECTING));
        }
        let start = reader.position();
        let name = reader.try_str().ok_or_else(|| reader.unexpected(&"a dtype"))?;
        let dtype = WireDType::from_name(name).ok_or_else(|| WireDType::unknown(name).at(start))?;
        let mut shape = Shape::new();
        let triple = self.rest_of_triple(dtype, reader, &mut shape)?;
        if let Data::Frame(slot) = triple.data {
            self.take_frame(slot);
        }
        let data = self.consume(&triple);
        Ok(Tensor::from_checked_parts(dtype, shape, data))
    }

    /// Looks ahead for a tensor where no target type says that there is one, and takes its frame.
    pub(super) fn guess_tensor(&mut self, shape: &mut Shape) -> Option<Triple<'de>> {
        let mut reader = self.reader;
        reader.try_array().filter(|&len| len == 3)?;
        let dtype = WireDType::from_name(reader.try_str()?)?;
        let triple = self.rest_of_triple(dtype, reader, shape).ok()?;
        match triple.data {
            Data::Frame(slot) if !self.take_frame(slot) => None,
            _ => Some(triple),
        }
    }

    #[inline(always)]
    fn rest_of_triple(
        &self,
        dtype: WireDType,
        mut reader: Reader<'de>,
        shape: &mut Shape,
    ) -> Result<Triple<'de>> {
        self.depth.require(2)?;

        let start = reader.position();
        let rank = reader.try_array().ok_or_else(|| reader.unexpected(&"a shape"))?;
        Limit::Dimensions
            .check(rank as u64, Tensor::MAX_DIMENSIONS as u64)
            .map_err(|error| error.at(start))?;
        for _ in 0..rank {
            let len = match reader.try_uint() {
                Some(len) => len,
                None => unusual_dimension(&mut reader)?,
            };
            shape.push(len.try_into().unwrap_or(usize::MAX));
        }
        let len_bytes = checked_len_bytes(dtype, shape).map_err(|error| error.at(start))?;

        let start = reader.position();
        let data = self.data(&mut reader, len_bytes).map_err(|error| error.at(start))?;
        Ok(Triple { dtype, data, end: reader.position() })
    }

    #[inline(always)]
    fn data(&self, reader: &mut Reader<'de>, len_bytes: usize) -> Result<Data<'de>> {
        let num_tensor_frames = self.tensor_frames.len();
        let bad_index = |index| Error::from(ErrorKind::BadFrameIndex { index, num_tensor_frames });
        let token = match reader.try_short_ext(TENSOR_CODE) {
            Some(data) => Token::Ext(TENSOR_CODE, data),
            None => reader.token()?,
        };
        match token {
            Token::Ext(TENSOR_CODE, data) => {
                expect_len(len_bytes, data.len())?;
                Ok(Data::Inline(data))
            }
            Token::Uint(index) if (1..=num_tensor_frames as u64).contains(&index) => {
                let slot = index as usize - 1;
                expect_len(len_bytes, self.tensor_frames[slot].len())?;
                Ok(Data::Frame(slot))
            }
            Token::Uint(index) => Err(bad_index(index.into())),
            Token::Negative(index) => Err(bad_index(index.into())),
            Token::Map(_) => Err(ErrorKind::OutOfBandTensor.into()),
            found => Err(mismatch("a frame index or ext type 3", found)),
        }
    }

    /// Moves past a triple, and shares its bytes.
    #[inline(always)]
    fn consume(&mut self, triple: &Triple<'de>) -> Bytes {
        self.reader.advance_to(triple.end);
        match triple.data {
            Data::Inline(data) => self.header.slice_ref(data),
            Data::Frame(slot) => self.tensor_frames[slot].clone(),
        }
    }

    pub(super) fn ext(&mut self) -> Result<Ext> {
        match self.reader.token()? {
            Token::Ext(code, data) => Ok(Ext { code, data: self.header.slice_ref(data) }),
            found => Err(mismatch("an ext value", found)),
        }
    }

    pub(super) fn value(&mut self) -> Result<Value> {
        let mut shape = Shape::new();
        if let Some(triple) = self.guess_tensor(&mut shape) {
            let data = self.consume(&triple);
            return Ok(Tensor::from_checked_parts(triple.dtype, shape, data).into());
        }
        let start = self.reader.position();
        self.plain_value(start).map_err(|error| error.at(start))
    }

    fn plain_value(&mut self, start: usize) -> Result<Value> {
        Ok(match self.reader.token()? {
            Token::Nil => Value::Nil,
            Token::Bool(value) => Value::Bool(value),
            Token::Uint(value) => Value::Int(value.into()),
            Token::Negative(value) => Value::Int(value.into()),
            Token::Float(value) => Value::Float(value),
            Token::Str(text) => Value::Str(utf8(text)?.to_owned()),
            Token::Bin(data) => Value::Bin(self.header.slice_ref(data)),
            Token::Ext(code, data) => Value::Ext(Ext { code, data: self.header.slice_ref(data) }),
            Token::Array(len) => Value::Array(self.collect(len, 1, Self::value)?),
            Token::Map(len) => {
                let wide_header = len < 16 && self.reader.position() > start + 1;
                let entries = self.collect(len, 2, |d| Ok((d.value()?, d.value()?)))?;
                Value::Map(Map { entries, wide_header })
            }
        })
    }

    fn collect<T>(
        &mut self,
        len: usize,
        values_each: usize,
        mut next: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.enter(len.saturating_mul(values_each))?;
        // An element is far larger in memory than its one byte of input, so a long array earns its
        // memory as it is read.
        let mut items = Vec::with_capacity(len.min(4096));
        for _ in 0..len {
            items.push(next(self)?);
        }
        self.depth.leave();
        Ok(items)
    }
}

/// A dimension in a signed form, or an error.
#[cold]
fn unusual_dimension(reader: &mut Reader<'_>) -> Result<u64> {
    let start = reader.position();
    let error = match reader.token() {
        Ok(Token::Uint(len)) => return Ok(len),
        Ok(Token::Negative(dimension)) => ErrorKind::NegativeDimension { dimension }.into(),
        Ok(found) => mismatch("a dimension", found),
        Err(error) => error,
    };
    Err(error.at(start))
}

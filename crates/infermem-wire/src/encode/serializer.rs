//! The serde `Serializer`.

use std::hint;

use bytes::Bytes;
use serde::ser::{self, Serialize};
use smallvec::smallvec;

use super::compound::{Compound, Fields};
use super::scratch::Scratch;
use super::write::{Container, Writer};
use super::{Dialect, Options};
use crate::error::{Error, ErrorKind, Result, mismatch};
use crate::ext::{EXT_NAME, ExtRef, TENSOR_CODE};
use crate::limits::{Depth, Limit};
use crate::map::WIDE_NAME;
use crate::message::Frames;
use crate::{Decoder, Tensor, marker, recognise};

/// A struct of this name is written as an array, like a `msgspec.Struct` with `array_like=True`.
const ARRAY_LIKE: &str = "array_like";

pub(super) struct Serializer<'e> {
    pub(super) out: Writer,
    pub(super) depth: Depth,
    /// The first is a placeholder for the header.
    frames: Frames,
    tensor_frame_bytes: u64,
    options: Options,
    scratch: &'e mut Scratch,
}

impl<'e> Serializer<'e> {
    #[inline]
    pub(super) fn new(options: Options, scratch: &'e mut Scratch, bytes: Vec<u8>) -> Self {
        Self {
            out: Writer::new(bytes),
            depth: Depth::new(options.limits.max_depth),
            frames: smallvec![Bytes::new()],
            tensor_frame_bytes: 0,
            options,
            scratch,
        }
    }

    #[inline]
    pub(super) fn into_parts(self) -> (Vec<u8>, Frames) {
        (self.out.finish(), self.frames)
    }

    /// Checks the message as it would be with `more_header_bytes`.
    #[inline]
    pub(super) fn check_limits(&self, more_header_bytes: usize) -> Result<()> {
        let header_bytes = self.out.position() + more_header_bytes;
        self.options.limits.check(self.frames.len(), header_bytes, self.tensor_frame_bytes)
    }

    /// Stops a header that is already too large. Reading the position between elements also lets the
    /// compiler keep it in a register along a run of nils.
    #[inline(always)]
    pub(super) fn check_header(&self) -> Result<()> {
        let max_bytes = self.options.limits.max_header_bytes;
        Limit::HeaderBytes.check(self.out.position() as u64, max_bytes as u64)
    }

    fn tensor(&mut self, tensor: &Tensor) -> Result<()> {
        self.depth.require(2)?;
        let dtype = match self.options.dialect {
            Dialect::V0_8_4 => tensor.dtype().to_numpy()?,
            Dialect::V0_8_5 => tensor.dtype(),
        };
        let (shape, len_bytes) = (tensor.shape(), tensor.len_bytes());
        match dtype.static_name() {
            Some(name) => self.out.triple_head(name, shape)?,
            None => self.out.triple_head(&dtype.to_string(), shape)?,
        }

        if len_bytes >= self.options.threshold_bytes() && !(shape.is_empty() && dtype.is_numpy()) {
            return self.tensor_frame(tensor);
        }
        self.out.ext_header(TENSOR_CODE, len_bytes)?;
        // Before the copy, since clones and broadcasts can be far larger than their storage.
        self.check_limits(len_bytes)?;
        match tensor.as_bytes() {
            Some(data) => self.out.raw(data),
            None => self.gather_inline(tensor)?,
        }
        Ok(())
    }

    #[inline(never)]
    fn gather_inline(&mut self, tensor: &Tensor) -> Result<()> {
        let len_bytes = tensor.len_bytes();
        self.out.edit(|bytes| {
            let start = bytes.len();
            bytes.try_reserve(len_bytes).map_err(|_| ErrorKind::OutOfMemory { len_bytes })?;
            bytes.resize(start + len_bytes, 0);
            tensor.copy_to_slice(&mut bytes[start..])
        })
    }

    #[inline(never)]
    fn tensor_frame(&mut self, tensor: &Tensor) -> Result<()> {
        let index = self.frames.len();
        self.out.uint(index as u64);
        self.tensor_frame_bytes = self.tensor_frame_bytes.saturating_add(tensor.len_bytes() as u64);
        // Before the gather, since a broadcast view can be far larger than its storage.
        self.options.limits.check(index + 1, self.out.position(), self.tensor_frame_bytes)?;
        self.frames.push(match tensor.as_bytes() {
            Some(data) => data.clone(),
            None => self.scratch.gather(tensor)?,
        });
        Ok(())
    }

    fn ext(&mut self, ExtRef { code, data }: ExtRef<'_>) -> Result<()> {
        self.out.ext_header(code, data.len())?;
        self.out.raw(data);
        Ok(())
    }

    /// Turns the pair `[code, bytes]` at `start` into an ext value. This is the way of one that serde
    /// has buffered or wrapped, so that it can be told by its name alone.
    #[cold]
    fn pair_to_ext(&mut self, start: usize) -> Result<()> {
        let pair = [Bytes::from(self.out.edit(|bytes| bytes.split_off(start)))];
        let (code, data) = Decoder::new().with_limits(self.options.limits).decode(&pair)?;
        self.ext(ExtRef { code, data })
    }

    /// Out of line, so that what is left of an `Option` is small enough to inline: most of the fields
    /// in an engine's messages are `None`.
    #[inline(never)]
    fn some<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        value.serialize(self)
    }

    /// Opens `{variant: …}`. The caller leaves that level.
    #[inline]
    fn variant(&mut self, variant: &str) -> Result<()> {
        self.depth.enter()?;
        self.out.container(Container::Map, 1)?;
        self.out.str(variant)
    }

    #[inline(always)]
    fn is_array_like(&self, name: &str) -> bool {
        name == ARRAY_LIKE || self.options.structs_as_arrays
    }
}

macro_rules! numbers {
    ($($method:ident($type:ty) => $write:ident;)*) => {$(
        #[inline]
        fn $method(self, value: $type) -> Result<()> {
            self.out.$write(value.into());
            Ok(())
        }
    )*};
}

impl<'s, 'e> ser::Serializer for &'s mut Serializer<'e> {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Compound<'s, 'e>;
    type SerializeTuple = Compound<'s, 'e>;
    type SerializeTupleStruct = Compound<'s, 'e>;
    type SerializeTupleVariant = Compound<'s, 'e>;
    type SerializeMap = Compound<'s, 'e>;
    type SerializeStruct = Fields<'s, 'e>;
    type SerializeStructVariant = Fields<'s, 'e>;

    numbers! {
        serialize_u8(u8) => uint;
        serialize_u16(u16) => uint;
        serialize_u32(u32) => uint;
        serialize_u64(u64) => uint;
        serialize_i8(i8) => int;
        serialize_i16(i16) => int;
        serialize_i32(i32) => int;
        serialize_i64(i64) => int;
        serialize_f32(f32) => float;
        serialize_f64(f64) => float;
    }

    fn serialize_u128(self, value: u128) -> Result<()> {
        self.serialize_u64(value.try_into().map_err(|_| mismatch("a 64-bit integer", value))?)
    }

    fn serialize_i128(self, value: i128) -> Result<()> {
        match i64::try_from(value) {
            Ok(value) => self.serialize_i64(value),
            Err(_) if value > 0 => self.serialize_u128(value as u128),
            Err(_) => Err(mismatch("a 64-bit integer", value)),
        }
    }

    #[inline]
    fn serialize_bool(self, value: bool) -> Result<()> {
        self.out.byte(if value { marker::TRUE } else { marker::FALSE });
        Ok(())
    }

    #[inline]
    fn serialize_char(self, value: char) -> Result<()> {
        self.out.str(value.encode_utf8(&mut [0; 4]))
    }

    #[inline]
    fn serialize_str(self, value: &str) -> Result<()> {
        self.out.str(value)
    }

    #[inline]
    fn serialize_bytes(self, value: &[u8]) -> Result<()> {
        self.out.bin(value)
    }

    #[inline(always)]
    fn serialize_none(self) -> Result<()> {
        self.out.nil();
        Ok(())
    }

    #[inline(always)]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<()> {
        hint::cold_path();
        self.some(value)
    }

    #[inline]
    fn serialize_unit(self) -> Result<()> {
        self.serialize_none()
    }

    #[inline]
    fn serialize_unit_struct(self, _: &'static str) -> Result<()> {
        self.serialize_none()
    }

    #[inline]
    fn serialize_unit_variant(self, _: &'static str, _: u32, variant: &'static str) -> Result<()> {
        self.out.str(variant)
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        value: &T,
    ) -> Result<()> {
        if let Some(tensor) = recognise::tensor(value) {
            return self.tensor(tensor);
        }
        if let Some(ext) = recognise::ext(value) {
            return self.ext(ext);
        }
        let start = self.out.position();
        value.serialize(&mut *self)?;
        match name {
            EXT_NAME => self.pair_to_ext(start)?,
            WIDE_NAME => self.out.widen_map(start),
            _ => {}
        }
        Ok(())
    }

    #[inline]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Result<()> {
        self.variant(variant)?;
        value.serialize(&mut *self)?;
        self.depth.leave();
        Ok(())
    }

    #[inline(always)]
    fn serialize_seq(self, len: Option<usize>) -> Result<Compound<'s, 'e>> {
        Compound::open(self, Container::Array, len.unwrap_or(0))
    }

    #[inline(always)]
    fn serialize_tuple(self, len: usize) -> Result<Compound<'s, 'e>> {
        Compound::open(self, Container::Array, len)
    }

    #[inline(always)]
    fn serialize_tuple_struct(self, _: &'static str, len: usize) -> Result<Compound<'s, 'e>> {
        Compound::open(self, Container::Array, len)
    }

    #[inline]
    fn serialize_tuple_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        len: usize,
    ) -> Result<Compound<'s, 'e>> {
        self.variant(variant)?;
        Compound::open(self, Container::Array, len)
    }

    #[inline(always)]
    fn serialize_map(self, len: Option<usize>) -> Result<Compound<'s, 'e>> {
        Compound::open(self, Container::Map, len.unwrap_or(0))
    }

    #[inline(always)]
    fn serialize_struct(self, name: &'static str, len: usize) -> Result<Fields<'s, 'e>> {
        let as_array = self.is_array_like(name);
        Fields::open(self, as_array, len)
    }

    #[inline]
    fn serialize_struct_variant(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        len: usize,
    ) -> Result<Fields<'s, 'e>> {
        self.variant(variant)?;
        self.serialize_struct(name, len)
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }
}

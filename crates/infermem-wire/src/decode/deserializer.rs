//! The serde `Deserializer`.

use std::hint;

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{self, Expected, Visitor};

use super::access::{Elements, Entries, ExtPair, FramedTriple, Numbered, Variant};
use super::native::Data;
use super::read::{Token, utf8};
use super::state::Deserializer;
use crate::error::{Error, Result, mismatch};
use crate::ext::EXT_NAME;
use crate::recognise::Native;
use crate::tensor::Shape;
use crate::{Ext, Tensor, Value, marker};

impl<'de> Deserializer<'de> {
    #[cold]
    fn unexpected(&self, expected: &dyn Expected) -> Error {
        self.reader.unexpected(&expected)
    }

    /// Visits the elements of an array, and refuses any that the visitor leaves.
    #[inline(always)]
    fn array<V: Visitor<'de>>(&mut self, len: usize, visitor: V) -> Result<V::Value> {
        self.enter(len)?;
        let mut left = len;
        let result = visitor.visit_seq(Elements { deserializer: self, left: &mut left });
        self.depth.leave();
        if left != 0 && result.is_ok() {
            return Err(left_over("an array", len, left));
        }
        result
    }

    #[inline]
    fn map<V: Visitor<'de>>(&mut self, len: usize, visitor: V) -> Result<V::Value> {
        self.enter(len.saturating_mul(2))?;
        let mut left = len;
        let result = visitor.visit_map(Entries { deserializer: self, left: &mut left });
        self.depth.leave();
        if left != 0 && result.is_ok() {
            return Err(left_over("a map", len, left));
        }
        result
    }

    /// Visits a struct that came as an array, and skips the fields that a newer peer has appended.
    #[inline(always)]
    fn array_like<V: Visitor<'de>>(&mut self, len: usize, visitor: V) -> Result<V::Value> {
        self.enter(len)?;
        let mut left = len;
        let mut result = visitor.visit_seq(Elements { deserializer: self, left: &mut left });
        if left != 0 {
            self.skip_appended(left, &mut result);
        }
        self.depth.leave();
        result
    }

    #[inline(never)]
    fn skip_appended<T>(&mut self, num_fields: usize, result: &mut Result<T>) {
        if result.is_ok()
            && let Err(error) = self.skip(num_fields)
        {
            *result = Err(error);
        }
    }

    /// Visits a struct that came as an array without its last fields. It is offered as a map from
    /// positions, because only there does a derived visitor take a missing `Option` for `None`.
    #[inline(never)]
    fn short_array_like<V: Visitor<'de>>(&mut self, len: usize, visitor: V) -> Result<V::Value> {
        self.enter(len)?;
        let mut fields = Numbered { deserializer: self, next: 0, len };
        let value = visitor.visit_map(&mut fields)?;
        let left = len - fields.next;
        self.skip(left)?;
        self.depth.leave();
        Ok(value)
    }

    /// Out of line, so that what is left of an `Option` is small enough to inline: most of the fields
    /// in an engine's messages are `None`.
    #[inline(never)]
    fn some<V: Visitor<'de>>(&mut self, visitor: V) -> Result<V::Value> {
        visitor.visit_some(self)
    }

    /// Visits a number in a form that the fast path does not read.
    fn number<V: Visitor<'de>>(&mut self, visitor: V) -> Result<V::Value> {
        match self.reader.token()? {
            Token::Uint(value) => visitor.visit_u64(value),
            Token::Negative(value) => visitor.visit_i64(value),
            Token::Float(value) => visitor.visit_f64(value),
            found => Err(mismatch(&visitor as &dyn Expected, found)),
        }
    }

    /// Visits whatever comes next. serde's buffered forms come this way and lose sight of the frames,
    /// so a tensor in a frame is shown as if it were inline.
    fn any<V: Visitor<'de>>(&mut self, visitor: V) -> Result<V::Value> {
        let guess = self.guess_tensor(&mut Shape::new());
        if let Some(Data::Frame(slot)) = guess.map(|triple| triple.data) {
            self.reader.token()?;
            self.enter(3)?;
            let frame = &self.tensor_frames[slot];
            let mut triple = FramedTriple { deserializer: self, frame, left: 3 };
            let value = visitor.visit_seq(&mut triple)?;
            let left = triple.left;
            self.depth.leave();
            return if left == 0 { Ok(value) } else { Err(left_over("an array", 3, left)) };
        }
        match self.reader.token()? {
            Token::Nil => visitor.visit_unit(),
            Token::Bool(value) => visitor.visit_bool(value),
            Token::Uint(value) => visitor.visit_u64(value),
            Token::Negative(value) => visitor.visit_i64(value),
            Token::Float(value) => visitor.visit_f64(value),
            Token::Str(text) => visitor.visit_borrowed_str(utf8(text)?),
            Token::Bin(data) => visitor.visit_borrowed_bytes(data),
            Token::Ext(code, data) => visitor.visit_newtype_struct(ExtPair::new(code, data)),
            Token::Array(len) => self.array(len, visitor),
            Token::Map(len) => self.map(len, visitor),
        }
    }
}

#[cold]
fn left_over(container: &str, len: usize, left: usize) -> Error {
    mismatch(format_args!("{container} of {}", len - left), format_args!("{container} of {len}"))
}

macro_rules! forward {
    ($target:ident: $($method:ident)*) => {$(
        #[inline(always)]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            self.$target(visitor)
        }
    )*};
}

impl<'de> de::Deserializer<'de> for &mut Deserializer<'de> {
    type Error = Error;

    #[inline(always)]
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if let Some(same) = Tensor::wanted_by::<V>() {
            same.cast(self.tensor())
        } else if let Some(same) = Value::wanted_by::<V>() {
            same.cast(self.value())
        } else if let Some(same) = Ext::wanted_by::<V>() {
            same.cast(self.ext())
        } else {
            self.any(visitor)
        }
    }

    forward!(deserialize_u64: deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u128);
    forward!(deserialize_u64: deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64);
    forward!(number: deserialize_i128 deserialize_f32 deserialize_f64);
    forward!(deserialize_str: deserialize_char deserialize_string);
    forward!(any: deserialize_bytes deserialize_byte_buf);

    #[inline(always)]
    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.reader.try_uint() {
            Some(value) => visitor.visit_u64(value),
            None => self.number(visitor),
        }
    }

    #[inline]
    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.reader.try_marker(marker::FALSE) {
            visitor.visit_bool(false)
        } else if self.reader.try_marker(marker::TRUE) {
            visitor.visit_bool(true)
        } else {
            Err(self.unexpected(&visitor))
        }
    }

    #[inline]
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.reader.try_str() {
            Some(text) => visitor.visit_borrowed_str(utf8(text)?),
            None => Err(self.unexpected(&visitor)),
        }
    }

    #[inline]
    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.reader.try_str() {
            Some(text) => visitor.visit_borrowed_str(utf8(text)?),
            None => self.any(visitor),
        }
    }

    #[inline(always)]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.reader.try_marker(marker::NIL) {
            return visitor.visit_none();
        }
        hint::cold_path();
        // Unpacked, so that `None` does not share the call's result slot and stays in registers.
        let value = self.some(visitor)?;
        Ok(value)
    }

    #[inline]
    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.reader.try_marker(marker::NIL) {
            visitor.visit_unit()
        } else {
            Err(self.unexpected(&visitor))
        }
    }

    #[inline]
    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_unit(visitor)
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value> {
        if name != EXT_NAME {
            return visitor.visit_newtype_struct(self);
        }
        match self.reader.token()? {
            Token::Ext(code, data) => visitor.visit_newtype_struct(ExtPair::new(code, data)),
            found => Err(mismatch("an ext value", found)),
        }
    }

    #[inline]
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.reader.try_array() {
            Some(len) => self.array(len, visitor),
            None => Err(self.unexpected(&visitor)),
        }
    }

    #[inline]
    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_seq(visitor)
    }

    #[inline]
    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: usize,
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_seq(visitor)
    }

    #[inline]
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.reader.try_map() {
            Some(len) => self.map(len, visitor),
            None => Err(self.unexpected(&visitor)),
        }
    }

    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        match self.reader.try_array() {
            Some(len) if len >= fields.len() => self.array_like(len, visitor),
            Some(len) => self.short_array_like(len, visitor),
            None => self.deserialize_map(visitor),
        }
    }

    #[inline]
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        match self.reader.token()? {
            Token::Str(name) => visitor.visit_enum(BorrowedStrDeserializer::new(utf8(name)?)),
            Token::Map(1) => {
                self.enter(2)?;
                let name = self.reader.try_str().ok_or_else(|| self.unexpected(&"a variant"))?;
                let result = visitor.visit_enum(Variant { name: utf8(name)?, deserializer: self });
                self.depth.leave();
                result
            }
            found => Err(mismatch(&visitor as &dyn Expected, found)),
        }
    }

    #[inline]
    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if !self.reader.try_marker(marker::NIL) {
            self.skip(1)?;
        }
        visitor.visit_unit()
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }
}

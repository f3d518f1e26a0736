//! Arrays, maps, enums and ext values while they are being read.

use std::marker::PhantomData;

use serde::de::value::{BorrowedBytesDeserializer, BorrowedStrDeserializer};
use serde::de::{
    self, Deserialize, DeserializeSeed, Deserializer as _, EnumAccess, IntoDeserializer, MapAccess,
    SeqAccess, VariantAccess, Visitor,
};
use serde::forward_to_deserialize_any;

use super::state::Deserializer;
use crate::error::{Error, Result};
use crate::ext::TENSOR_CODE;

pub(super) struct Elements<'a, 'de> {
    pub(super) deserializer: &'a mut Deserializer<'de>,
    pub(super) left: &'a mut usize,
}

impl<'de> SeqAccess<'de> for Elements<'_, 'de> {
    type Error = Error;

    #[inline(always)]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if *self.left == 0 {
            return Ok(None);
        }
        *self.left -= 1;
        // Not `located(..).map(Some)`, which moves a large struct twice.
        let start = self.deserializer.reader.position();
        match seed.deserialize(&mut *self.deserializer) {
            Ok(value) => Ok(Some(value)),
            Err(error) => Err(error.at(start)),
        }
    }

    // serde's default is only a hint to inline, and a call for each `None` field costs more than it.
    #[inline(always)]
    fn next_element<T: Deserialize<'de>>(&mut self) -> Result<Option<T>> {
        self.next_element_seed(PhantomData)
    }

    #[inline(always)]
    fn size_hint(&self) -> Option<usize> {
        Some(*self.left)
    }
}

pub(super) struct Entries<'a, 'de> {
    pub(super) deserializer: &'a mut Deserializer<'de>,
    pub(super) left: &'a mut usize,
}

impl<'de> MapAccess<'de> for Entries<'_, 'de> {
    type Error = Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if *self.left == 0 {
            return Ok(None);
        }
        *self.left -= 1;
        self.deserializer.located(seed).map(Some)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        self.deserializer.located(seed)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some(*self.left)
    }
}

/// An array, shown as a map from positions to elements.
pub(super) struct Numbered<'a, 'de> {
    pub(super) deserializer: &'a mut Deserializer<'de>,
    pub(super) next: usize,
    pub(super) len: usize,
}

impl<'de> MapAccess<'de> for Numbered<'_, 'de> {
    type Error = Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if self.next == self.len {
            return Ok(None);
        }
        let position = self.next as u64;
        self.next += 1;
        seed.deserialize(position.into_deserializer()).map(Some)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        self.deserializer.located(seed)
    }
}

/// The value in `{name: value}`.
pub(super) struct Variant<'a, 'de> {
    pub(super) name: &'de str,
    pub(super) deserializer: &'a mut Deserializer<'de>,
}

impl<'de> EnumAccess<'de> for Variant<'_, 'de> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self)> {
        Ok((seed.deserialize(BorrowedStrDeserializer::<Error>::new(self.name))?, self))
    }
}

impl<'de> VariantAccess<'de> for Variant<'_, 'de> {
    type Error = Error;

    fn unit_variant(self) -> Result<()> {
        self.deserializer.located(PhantomData)
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value> {
        self.deserializer.located(seed)
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value> {
        self.deserializer.deserialize_tuple(len, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        self.deserializer.deserialize_struct("", fields, visitor)
    }
}

/// A tensor's triple, with its frame index replaced by the frame as an ext value.
pub(super) struct FramedTriple<'a, 'de> {
    pub(super) deserializer: &'a mut Deserializer<'de>,
    pub(super) frame: &'de [u8],
    pub(super) left: usize,
}

impl<'de> SeqAccess<'de> for FramedTriple<'_, 'de> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let element = match self.left {
            0 => return Ok(None),
            1 => {
                self.deserializer.skip(1)?;
                seed.deserialize(Newtype(ExtPair::new(TENSOR_CODE, self.frame)))
            }
            _ => self.deserializer.located(seed),
        };
        self.left -= 1;
        element.map(Some)
    }
}

/// The `(code, bytes)` inside an ext value's newtype.
pub(super) struct ExtPair<'de> {
    code: Option<i8>,
    data: Option<&'de [u8]>,
}

impl<'de> ExtPair<'de> {
    pub(super) fn new(code: i8, data: &'de [u8]) -> Self {
        Self { code: Some(code), data: Some(data) }
    }
}

impl<'de> SeqAccess<'de> for ExtPair<'de> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if let Some(code) = self.code.take() {
            return seed.deserialize(code.into_deserializer()).map(Some);
        }
        self.data
            .take()
            .map(|data| seed.deserialize(BorrowedBytesDeserializer::new(data)))
            .transpose()
    }
}

struct Newtype<'de>(ExtPair<'de>);

macro_rules! self_describing {
    ($type:ident, |$this:ident, $visitor:ident| $visit:expr) => {
        impl<'de> de::Deserializer<'de> for $type<'de> {
            type Error = Error;

            fn deserialize_any<V: Visitor<'de>>($this, $visitor: V) -> Result<V::Value> {
                $visit
            }

            forward_to_deserialize_any! {
                bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf
                option unit unit_struct newtype_struct seq tuple tuple_struct map struct enum
                identifier ignored_any
            }
        }
    };
}

self_describing!(ExtPair, |self, visitor| visitor.visit_seq(self));
self_describing!(Newtype, |self, visitor| visitor.visit_newtype_struct(self.0));

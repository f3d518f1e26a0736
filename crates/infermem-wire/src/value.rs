//! Messages of unknown type.

use std::fmt;

use bytes::Bytes;
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::ser::{Serialize, Serializer};

use crate::ext::{ExtVisitor, TENSOR_CODE};
use crate::{Ext, Map, Tensor, WireDType};

/// Any message, or any part of one.
///
/// What vLLM wrote re-encodes to the same bytes, given an encoder with its threshold. With no target
/// type to say so, a triple counts as a [`Tensor`] when its dtype is known and its data has the right
/// length and is inline, or in a frame that no earlier tensor has taken. A whole message with a frame
/// that no tensor takes, such as one of an unknown dtype, is refused, since that frame would be lost.
/// Its first frame alone can still be read.
///
/// ```
/// use infermem_wire::{Decoder, Encoder, Tensor, Value};
///
/// let message = Encoder::new().encode(&("logits", Tensor::from_vec(vec![0f32; 512], &[512])?))?;
/// let value: Value = Decoder::new().decode(&message)?;
/// let items = value.as_array().unwrap();
/// assert_eq!(items[0].as_str(), Some("logits"));
/// assert_eq!(items[1].as_tensor().unwrap().shape(), [512]);
/// assert_eq!(Encoder::new().encode(&value)?, message);
/// # Ok::<(), infermem_wire::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Value {
    /// Python's `None`.
    #[default]
    Nil,
    /// A boolean.
    Bool(bool),
    /// An integer. msgpack holds those from `i64::MIN` to `u64::MAX`.
    Int(i128),
    /// A float.
    Float(f64),
    /// A string.
    Str(String),
    /// Python's `bytes`.
    Bin(Bytes),
    /// An array.
    Array(Vec<Value>),
    /// A map.
    Map(Map),
    /// An ext value.
    Ext(Ext),
    /// A tensor.
    Tensor(Box<Tensor>),
}

impl Value {
    /// The boolean, if this is one.
    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(value) = *self { Some(value) } else { None }
    }

    /// The integer, if this is one and fits in `T`.
    pub fn as_int<T: TryFrom<i128>>(&self) -> Option<T> {
        if let Self::Int(value) = *self { value.try_into().ok() } else { None }
    }

    /// The float, if this is one.
    pub fn as_float(&self) -> Option<f64> {
        if let Self::Float(value) = *self { Some(value) } else { None }
    }

    /// The string, if this is one.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::Str(value) = self { Some(value) } else { None }
    }

    /// The elements, if this is an array.
    pub fn as_array(&self) -> Option<&[Self]> {
        if let Self::Array(items) = self { Some(items) } else { None }
    }

    /// The tensor, if this is one.
    pub fn as_tensor(&self) -> Option<&Tensor> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    /// The first value under `key`, if this is a map that has it.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let Self::Map(entries) = self else { return None };
        entries.iter().find(|(name, _)| name.as_str() == Some(key)).map(|(_, value)| value)
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(Box::new(tensor))
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Nil => serializer.serialize_unit(),
            Self::Bool(value) => serializer.serialize_bool(*value),
            Self::Int(value) => match (u64::try_from(*value), i64::try_from(*value)) {
                (Ok(value), _) => serializer.serialize_u64(value),
                (_, Ok(value)) => serializer.serialize_i64(value),
                _ => serializer.serialize_i128(*value),
            },
            Self::Float(value) => serializer.serialize_f64(*value),
            Self::Str(value) => serializer.serialize_str(value),
            Self::Bin(value) => serializer.serialize_bytes(value),
            Self::Array(items) => serializer.collect_seq(items),
            Self::Map(map) => map.serialize(serializer),
            Self::Ext(ext) => ext.serialize(serializer),
            Self::Tensor(tensor) => tensor.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

/// Runs only for other formats and serde's buffered forms: our deserializer builds a value itself.
pub(crate) struct ValueVisitor;

macro_rules! visit {
    ($($method:ident($value:ident: $type:ty) => $result:expr;)*) => {$(
        fn $method<E>(self, $value: $type) -> Result<Value, E> {
            Ok($result)
        }
    )*};
}

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a msgpack value")
    }

    visit! {
        visit_bool(value: bool) => Value::Bool(value);
        visit_i64(value: i64) => Value::Int(value.into());
        visit_u64(value: u64) => Value::Int(value.into());
        visit_f64(value: f64) => Value::Float(value);
        visit_str(value: &str) => Value::Str(value.to_owned());
        visit_bytes(value: &[u8]) => Value::Bin(Bytes::copy_from_slice(value));
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Nil)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Nil)
    }

    fn visit_some<D: Deserializer<'de>>(self, inner: D) -> Result<Value, D::Error> {
        Value::deserialize(inner)
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, pair: D) -> Result<Value, D::Error> {
        ExtVisitor.visit_newtype_struct(pair).map(Value::Ext)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = seq.next_element()? {
            items.push(item);
        }
        Ok(inline_tensor(&items).map_or(Value::Array(items), Value::from))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(entry) = map.next_entry()? {
            entries.push(entry);
        }
        Ok(Value::Map(entries.into()))
    }
}

fn inline_tensor(items: &[Value]) -> Option<Tensor> {
    let [Value::Str(dtype), Value::Array(shape), Value::Ext(Ext { code: TENSOR_CODE, data })] =
        items
    else {
        return None;
    };
    let dtype = WireDType::from_name(dtype.as_bytes())?;
    let shape: Vec<usize> = shape.iter().map(Value::as_int).collect::<Option<_>>()?;
    Tensor::from_bytes(dtype, &shape, data.clone()).ok()
}

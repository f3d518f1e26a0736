//! A tensor in serde's data model: `[dtype, shape, data]`, with the data inline.
//!
//! Our own serializer and deserializer recognise [`Triple`] and [`TensorVisitor`] and never run
//! them. They are what other formats see, and what serde's buffered forms fall back on.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};
use serde::ser::{self, Serialize, Serializer};

use super::Tensor;
use crate::Ext;
use crate::ext::{ExtRef, TENSOR_CODE};

pub(crate) const EXPECTING: &str = "a tensor, as [dtype, shape, data]";

impl Serialize for Tensor {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_newtype_struct("Tensor", &Triple(self))
    }
}

pub(crate) struct Triple<'a>(pub(crate) &'a Tensor);

impl Serialize for Triple<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let data = self.0.to_bytes().map_err(ser::Error::custom)?;
        let data = ExtRef { code: TENSOR_CODE, data: &data };
        (self.0.dtype.to_string(), self.0.shape(), data).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Tensor {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TensorVisitor)
    }
}

pub(crate) struct TensorVisitor;

impl<'de> Visitor<'de> for TensorVisitor {
    type Value = Tensor;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(EXPECTING)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Tensor, A::Error> {
        let short = |len| de::Error::invalid_length(len, &self);
        let dtype: String = seq.next_element()?.ok_or_else(|| short(0))?;
        let shape: Vec<usize> = seq.next_element()?.ok_or_else(|| short(1))?;
        let Ext { code, data } = seq.next_element()?.ok_or_else(|| short(2))?;
        if code != TENSOR_CODE {
            return Err(de::Error::custom(crate::ext::wrong_code(TENSOR_CODE, code)));
        }
        dtype
            .parse::<crate::WireDType>()
            .and_then(|dtype| Tensor::from_bytes(dtype, &shape, data))
            .map_err(de::Error::custom)
    }
}

//! msgpack's ext values, and types of the caller's that travel in them.

use std::fmt;
use std::marker::PhantomData;

use bytes::Bytes;
use serde::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};
use serde::ser::{self, Serialize, Serializer};

use crate::error::{Error, mismatch};

/// The ext type of a tensor's inline bytes.
pub(crate) const TENSOR_CODE: i8 = 3;

/// In serde's data model an ext value is a newtype of this name around `(code, bytes)`. rmp-serde
/// has the same convention, so our types work there too.
pub(crate) const EXT_NAME: &str = "_ExtStruct";

/// An ext value: bytes that msgpack carries without knowing their meaning.
///
/// vLLM uses code 1 for pickle, 2 for cloudpickle and 3 for a tensor's inline bytes. This crate never
/// interprets a pickle.
///
/// ```
/// use infermem_wire::{Bytes, Encoder, Ext};
///
/// let message = Encoder::new().encode(&Ext { code: 7, data: Bytes::from_static(b"hi") })?;
/// assert_eq!(*message[0], *b"\xd5\x07hi");
/// # Ok::<(), infermem_wire::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Ext {
    /// The type of the value. msgpack reserves the negative codes.
    pub code: i8,
    /// Its bytes.
    pub data: Bytes,
}

/// Turns a type that serde does not know into the bytes of an ext value, and back.
///
/// Name the codec on the field, with [`AsExt`]:
///
/// ```
/// use std::ffi::{CString, NulError};
///
/// use infermem_wire::{AsExt, Decoder, Encoder, ExtCodec};
/// use serde::{Deserialize, Serialize};
///
/// struct CText;
///
/// impl ExtCodec for CText {
///     const CODE: i8 = 42;
///     type Value = CString;
///     type Error = NulError;
///
///     fn encode(value: &CString) -> Result<Vec<u8>, NulError> {
///         Ok(value.as_bytes().to_vec())
///     }
///
///     fn decode(data: &[u8]) -> Result<CString, NulError> {
///         CString::new(data)
///     }
/// }
///
/// #[derive(Debug, PartialEq, Serialize, Deserialize)]
/// struct Launch {
///     #[serde(with = "AsExt::<CText>")]
///     kernel: CString,
/// }
///
/// let launch = Launch { kernel: c"rms_norm".into() };
/// let message = Encoder::new().encode(&launch)?;
/// assert_eq!(Decoder::new().decode::<Launch>(&message)?, launch);
/// # Ok::<(), infermem_wire::Error>(())
/// ```
pub trait ExtCodec {
    /// The ext type. Decoding refuses any other.
    const CODE: i8;
    /// The type that travels.
    type Value;
    /// Why it could not. The text becomes an [`ErrorKind::Custom`](crate::ErrorKind::Custom).
    type Error: fmt::Display;

    /// The bytes of `value`.
    fn encode(value: &Self::Value) -> Result<Vec<u8>, Self::Error>;

    /// The value of `data`, which comes from the peer and may be anything.
    fn decode(data: &[u8]) -> Result<Self::Value, Self::Error>;
}

/// Sends a field through the [`ExtCodec`] `C`: `#[serde(with = "AsExt::<C>")]`.
#[derive(Debug)]
pub struct AsExt<C>(PhantomData<C>);

impl<C: ExtCodec> AsExt<C> {
    /// Writes `value` as an ext value.
    pub fn serialize<S: Serializer>(value: &C::Value, serializer: S) -> Result<S::Ok, S::Error> {
        let data = C::encode(value).map_err(ser::Error::custom)?;
        ExtRef { code: C::CODE, data: &data }.serialize(serializer)
    }

    /// Reads an ext value of the codec's type.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<C::Value, D::Error> {
        let Ext { code, data } = Ext::deserialize(deserializer)?;
        if code != C::CODE {
            return Err(de::Error::custom(wrong_code(C::CODE, code)));
        }
        C::decode(&data).map_err(de::Error::custom)
    }
}

pub(crate) fn wrong_code(expected: i8, found: i8) -> Error {
    mismatch(format_args!("ext type {expected}"), format_args!("ext type {found}"))
}

impl Serialize for Ext {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        ExtRef { code: self.code, data: &self.data }.serialize(serializer)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct ExtRef<'a> {
    pub(crate) code: i8,
    pub(crate) data: &'a [u8],
}

impl Serialize for ExtRef<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_newtype_struct(EXT_NAME, &Pair(*self))
    }
}

/// What is inside the newtype.
pub(crate) struct Pair<'a>(pub(crate) ExtRef<'a>);

impl Serialize for Pair<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        struct Binary<'a>(&'a [u8]);

        impl Serialize for Binary<'_> {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_bytes(self.0)
            }
        }

        (self.0.code, Binary(self.0.data)).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Ext {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ExtVisitor)
    }
}

pub(crate) struct ExtVisitor;

impl<'de> Visitor<'de> for ExtVisitor {
    type Value = Ext;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an ext value")
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, pair: D) -> Result<Ext, D::Error> {
        pair.deserialize_tuple(2, self)
    }

    // Also the whole value, in formats that drop newtypes, such as JSON.
    fn visit_seq<A: SeqAccess<'de>>(self, mut pair: A) -> Result<Ext, A::Error> {
        let short = |len| de::Error::invalid_length(len, &self);
        let code = pair.next_element()?.ok_or_else(|| short(0))?;
        let data = pair.next_element()?.ok_or_else(|| short(1))?;
        Ok(Ext { code, data })
    }
}

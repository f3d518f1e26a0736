//! msgpack with zero-copy tensors, byte-compatible with vLLM.
//!
//! Derive serde's traits and put [`Tensor`]s wherever you like. An [`Encoder`] turns the value into a
//! [`Message`], a list of frames: the msgpack header, then the bytes of each large tensor, shared and
//! not copied. A [`Decoder`] turns frames back into the value. Any transport that keeps frames apart
//! will carry them.
//!
//! ```
//! use infermem_wire::{Decoder, Encoder, Tensor};
//! use serde::{Deserialize, Serialize};
//!
//! #[derive(Debug, PartialEq, Serialize, Deserialize)]
//! struct Output {
//!     request_id: String,
//!     logits: Tensor,
//! }
//!
//! let logits = Tensor::from_vec(vec![0.5f32; 4096], &[2, 2048])?;
//! let output = Output { request_id: "req-7".into(), logits };
//!
//! let message = Encoder::new().encode(&output)?;
//! assert_eq!(message.len(), 2);
//!
//! let received: Output = Decoder::new().decode(&message)?;
//! assert_eq!(received, output);
//! assert_eq!(received.logits.values::<f32>()?.as_ptr(), output.logits.values::<f32>()?.as_ptr());
//! # Ok::<(), infermem_wire::Error>(())
//! ```
//!
//! # Matching a Python type
//!
//! | Python | Rust |
//! |---|---|
//! | `msgspec.Struct`, dataclass | a struct |
//! | `array_like=True`, `NamedTuple` | a struct with `#[serde(rename = "array_like")]` |
//! | `omit_defaults=True`, on a map | `#[serde(default, skip_serializing_if = "…")]` on each such field |
//! | `torch.Tensor` | [`Tensor`] |
//! | `np.ndarray` | [`Tensor`], after [`to_numpy`](Tensor::to_numpy) |
//! | `bytes` | [`Bytes`]; a `Vec<u8>` is a list |
//! | a pickled object, any other ext value | [`Ext`], or your type through an [`ExtCodec`] |
//! | `Any` | [`Value`] |
//!
//! # serde's buffered forms
//!
//! `untagged`, `tag = "…"` and `flatten` work, but serde reads them into a buffer first. Inside them a
//! decoded tensor is a copy, a triple is told from a tensor as it is for a [`Value`], and a struct that
//! comes as an array gets no tolerance beyond `#[serde(default)]`.

#[cfg(target_endian = "big")]
compile_error!("typed views of tensors assume a little-endian host");

#[cfg(feature = "ndarray")]
mod arrays;
mod decode;
mod dtype;
mod encode;
mod error;
mod ext;
mod framing;
mod limits;
mod map;
mod marker;
mod message;
mod recognise;
mod tensor;
mod value;

pub use bytes::Bytes;
pub use infermem_dtype::{DType, Element};
/// The version of ndarray that [`Tensor`] converts to and from.
#[cfg(feature = "ndarray")]
pub use ndarray;

pub use crate::decode::Decoder;
pub use crate::dtype::WireDType;
pub use crate::encode::{Dialect, Encoder};
pub use crate::error::{Error, ErrorKind, Result};
pub use crate::ext::{AsExt, Ext, ExtCodec};
pub use crate::framing::{FrameReader, FrameWriter, FramingError, FramingErrorKind};
pub use crate::limits::{Limit, Limits};
pub use crate::map::Map;
pub use crate::message::Message;
pub use crate::tensor::Tensor;
pub use crate::value::Value;

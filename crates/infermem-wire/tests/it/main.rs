//! Tests through the public API.

/// Asserts that the kind of an error matches a pattern, which may have a guard.
macro_rules! assert_kind {
    ($kind:expr, $($pattern:tt)+) => {
        match $kind {
            $($pattern)+ => {}
            other => panic!("{other:?} is not {}", stringify!($($pattern)+)),
        }
    };
}

mod allocation;
#[cfg(feature = "ndarray")]
mod arrays;
mod auto_traits;
mod baseline;
mod framing;
mod random;
mod refusals;
mod serde_forms;
mod tensors;

use std::fmt::Debug;

use infermem_wire::{Bytes, Decoder, Encoder, Error, ErrorKind, Limit, Limits, Message, Tensor};
use serde::Serialize;
use serde::de::DeserializeOwned;

fn encode<T: Serialize + ?Sized>(value: &T) -> Message {
    Encoder::new().encode(value).unwrap()
}

/// Encodes one type and decodes another, as two peers of different versions would.
fn convert<T: DeserializeOwned>(value: &impl Serialize) -> Result<T, Error> {
    Decoder::new().decode(&encode(value))
}

fn decode<T: DeserializeOwned>(header: &[u8]) -> Result<T, Error> {
    Decoder::new().decode(&[Bytes::copy_from_slice(header)])
}

#[track_caller]
fn round_trip<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: &T) -> Message {
    let message = encode(value);
    assert_eq!(Decoder::new().decode::<T>(&message).unwrap(), *value);
    message
}

/// The default limits, but for one.
fn limits_with(limit: Limit, max: usize) -> Limits {
    let mut limits = Limits::default();
    match limit {
        Limit::Depth => limits.max_depth = max,
        Limit::Frames => limits.max_frames = max,
        Limit::HeaderBytes => limits.max_header_bytes = max,
        Limit::MessageBytes => limits.max_message_bytes = max as u64,
        _ => panic!("{limit} is fixed"),
    }
    limits
}

/// The limit that was passed, its value, and what was needed.
#[track_caller]
fn exceeded(kind: &ErrorKind) -> (Limit, u64, u64) {
    let &ErrorKind::LimitExceeded { limit, max, actual, .. } = kind else { panic!("{kind}") };
    (limit, max, actual)
}

/// An f32 tensor that holds 0, 1, 2 and so on.
fn counting(shape: &[usize]) -> Tensor {
    Tensor::from_vec((0..shape.iter().product()).map(|i: usize| i as f32).collect(), shape).unwrap()
}

fn address(tensor: &Tensor) -> *const u8 {
    tensor.as_bytes().unwrap().as_ptr()
}

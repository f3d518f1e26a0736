//! Any frames either get a located error, or decode to something that survives a round trip.

#![no_main]

use std::collections::BTreeMap;

use infermem_dtype::bf16;
use infermem_wire::{
    Bytes, DType, Decoder, Element, Encoder, ErrorKind, Ext, Limit, Limits, Tensor, Value,
};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

/// Parts the frames of an input, so that a mutation can change a frame's length. `cargo xtask fuzz`
/// writes its seeds with the same bytes.
const SEPARATOR: &[u8] = b"\xc1FRAME";

/// Has the keys of the fixture `nested`, which so reaches its tensors.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Nested {
    layers: BTreeMap<String, Vec<BTreeMap<String, Tensor>>>,
    by_id: BTreeMap<i64, Tensor>,
    maybe: Vec<Option<Tensor>>,
    lookalike: Value,
    kinds: Vec<Kind>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename = "array_like")]
struct Outputs {
    engine_index: u32,
    outputs: Vec<Output>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename = "array_like")]
struct Output {
    request_id: String,
    new_token_ids: Vec<u32>,
    new_logprobs: Option<Logprobs>,
}

#[derive(Serialize, Deserialize)]
struct Logprobs {
    token_ids: Tensor,
    logprobs: Tensor,
}

#[derive(Serialize, Deserialize)]
enum Kind {
    Unit,
    Newtype(Tensor),
    Tuple(i8, char, f32),
    Struct { data: Bytes, ext: Option<Ext> },
}

/// serde buffers this one.
#[derive(Serialize, Deserialize)]
#[serde(tag = "type")]
enum Event {
    BlockStored { block_hashes: Vec<u64>, tensor: Option<Tensor> },
    BlockRemoved { block_hashes: Vec<u64> },
    AllBlocksCleared,
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let frames = split(input);
    let skipped = Decoder::new().decode::<IgnoredAny>(&frames);
    if let Some(value) = round_trip::<Value>(&frames) {
        skipped.expect("what decodes can be skipped");
        check_tensors_in(&value);
    }
    round_trip::<Tensor>(&frames).iter().for_each(check_views);
    round_trip::<Vec<Tensor>>(&frames).iter().flatten().for_each(check_views);
    round_trip::<Nested>(&frames);
    round_trip::<Outputs>(&frames);
    round_trip::<Vec<Kind>>(&frames);
    round_trip::<(f64, Vec<Event>, Option<u32>)>(&frames);
});

/// Each frame is an allocation of its own, so that the sanitizer sees a read past its end, and every
/// other one is misaligned.
fn split(mut input: &[u8]) -> Vec<Bytes> {
    let mut frames = Vec::new();
    loop {
        let end = input.windows(SEPARATOR.len()).position(|window| window == SEPARATOR);
        let padding = &[0][..frames.len() % 2];
        let frame = [padding, &input[..end.unwrap_or(input.len())]].concat();
        frames.push(Bytes::from(frame).slice(padding.len()..));
        let Some(end) = end else { return frames };
        input = &input[end + SEPARATOR.len()..];
    }
}

/// Compares bytes and not values, which may hold a NaN.
fn round_trip<T: Serialize + DeserializeOwned>(frames: &[Bytes]) -> Option<T> {
    let value: T = match Decoder::new().decode(frames) {
        Ok(value) => value,
        Err(error) => {
            assert!(error.offset().is_some_and(|offset| offset <= frames[0].len()), "{error}");
            return None;
        }
    };
    // All inline, because a triple that was no tensor could become one among other frames.
    let mut limits = Limits::default();
    limits.max_header_bytes = 4 << 20;
    let mut encoder = Encoder::new().with_threshold_bytes(usize::MAX).with_limits(limits);
    let first = match encoder.encode(&value) {
        Ok(message) => message,
        // Many tensors may name one frame.
        Err(error) => match error.kind() {
            ErrorKind::LimitExceeded { limit: Limit::HeaderBytes, .. } => return Some(value),
            _ => panic!("what was decoded cannot be encoded: {error}"),
        },
    };
    let again: T = Decoder::new().decode(&first).expect("what was encoded decodes");
    assert_eq!(encoder.encode(&again).unwrap(), first);
    Some(value)
}

fn check_tensors_in(value: &Value) {
    match value {
        Value::Tensor(tensor) => check_views(tensor),
        Value::Array(items) => items.iter().for_each(check_tensors_in),
        Value::Map(map) => map.iter().flat_map(|(k, v)| [k, v]).for_each(check_tensors_in),
        _ => {}
    }
}

fn check_views(tensor: &Tensor) {
    let data = tensor.as_bytes().expect("a decoded tensor is contiguous");
    assert_eq!(data.len(), tensor.num_elements() * tensor.dtype().size_in_bytes());
    check_values(tensor, u8::to_le_bytes);
    check_values(tensor, bf16::to_le_bytes);
    check_values(tensor, i32::to_le_bytes);
    check_values(tensor, f32::to_le_bytes);
    check_values(tensor, i64::to_le_bytes);
    check_values(tensor, f64::to_le_bytes);
    let is_bools = tensor.dtype().element() == Some(DType::Bool) && data.iter().all(|&b| b < 2);
    assert_eq!(tensor.bools().is_ok(), is_bools);

    // There and back through the gather, as a frame of its own.
    let backwards = Vec::from_iter((0..tensor.shape().len()).rev());
    let transpose = |tensor: &Tensor| {
        let view = tensor.permute(&backwards).unwrap();
        let message = Encoder::new().with_threshold_bytes(0).encode(&view).unwrap();
        Decoder::new().decode::<Tensor>(&message).unwrap()
    };
    assert_eq!(transpose(&transpose(tensor)), *tensor);
}

fn check_values<T: Element, const N: usize>(tensor: &Tensor, to_bytes: fn(T) -> [u8; N]) {
    let values = tensor.values::<T>();
    assert_eq!(values.is_ok(), tensor.dtype().element() == Some(T::DTYPE));
    let Ok(values) = values else { return };
    let seen = values.iter().map(|&value| {
        let mut bytes = to_bytes(value);
        if tensor.dtype().is_big_endian() {
            bytes.reverse();
        }
        bytes
    });
    assert!(seen.flatten().eq(tensor.as_bytes().unwrap().iter().copied()));
}

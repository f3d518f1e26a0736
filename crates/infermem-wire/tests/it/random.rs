//! Seeded random values, views and damage.

use fastrand::Rng;
use infermem_wire::{Bytes, Decoder, Encoder, Ext, Tensor, Value, WireDType};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::encode;

/// One of each element size that the gather has a path for, and two that it has not.
const DTYPES: [&str; 8] =
    ["uint8", "bfloat16", "float32", ">i4", "<f8", "complex128", "|S3", "<U5"];

pub fn bytes(rng: &mut Rng, len: usize) -> Bytes {
    let mut data = vec![0; len];
    rng.fill(&mut data);
    data.into()
}

/// A view of `shape` that is permuted, stepped, padded, reversed and broadcast at random, and its
/// bytes as the definition of strides gives them.
fn view(rng: &mut Rng, shape: &[usize]) -> (Tensor, Vec<u8>) {
    let dtype: WireDType = rng.choice(DTYPES).unwrap().parse().unwrap();
    let mut order = Vec::from_iter((0..shape.len()).rev());
    if rng.u8(..3) > 0 {
        rng.shuffle(&mut order);
    }
    let mut strides = vec![0; shape.len()];
    let (mut offset, mut span) = (rng.usize(..3), 1);
    for axis in order {
        let step = span * if rng.u8(..6) == 0 { 2 } else { 1 };
        match rng.u8(..8) {
            0 => continue,
            1 => {
                strides[axis] = -(step as isize);
                offset += step * shape[axis].saturating_sub(1);
            }
            _ => strides[axis] = step as isize,
        }
        span = step * shape[axis].max(1) + usize::from(rng.u8(..4) == 0);
    }

    let size = dtype.size_in_bytes();
    let storage = bytes(rng, (span + 2) * size);
    let mut starts = vec![offset as isize];
    for (&len, &stride) in shape.iter().zip(&strides) {
        starts =
            starts.iter().flat_map(|at| (0..len as isize).map(move |i| at + i * stride)).collect();
    }
    let mut expected = Vec::new();
    starts
        .iter()
        .for_each(|&at| expected.extend_from_slice(&storage[at as usize * size..][..size]));
    (Tensor::from_strided_bytes(dtype, shape, &strides, offset, storage).unwrap(), expected)
}

fn small_shape(rng: &mut Rng) -> Vec<usize> {
    (0..rng.usize(..6)).map(|_| if rng.u8(..20) == 0 { 0 } else { rng.usize(1..5) }).collect()
}

pub fn value(rng: &mut Rng, depth: usize) -> Value {
    // Both sides of each boundary between forms.
    let len = rng.choice([0, 1, 2, 3, 4, 8, 15, 16, 17, 31, 32, 255, 256]).unwrap();
    match rng.u8(..if depth == 0 { 9 } else { 13 }) {
        0 => Value::Nil,
        1 => Value::Bool(rng.bool()),
        2 => Value::Int((rng.u64(..) >> rng.u32(..64)).into()),
        3 => Value::Int((rng.i64(..) >> rng.u32(..64)).into()),
        4 => Value::Float(rng.f64() * 1e9 - 5e8),
        5 => Value::Str(
            (0..len).map(|i| if i == 16 { rng.char(..) } else { rng.alphabetic() }).collect(),
        ),
        6 => Value::Bin(bytes(rng, len)),
        7 => Value::Ext(Ext { code: rng.i8(..), data: bytes(rng, len) }),
        8 => {
            let shape = small_shape(rng);
            view(rng, &shape).0.into()
        }
        9 | 10 => Value::Array((0..len % 18).map(|_| value(rng, depth - 1)).collect()),
        _ => Value::Map((0..len % 18).map(|_| (value(rng, 0), value(rng, depth - 1))).collect()),
    }
}

/// Takes a value through serde's buffer, and so through the deserializer's general path.
#[derive(Debug, Deserialize)]
#[serde(untagged)]
enum Buffered {
    Value(Value),
}

#[test]
fn values_round_trip_and_re_encode_to_the_same_bytes() {
    for seed in 0..500 {
        let rng = &mut Rng::with_seed(seed);
        let sent = value(rng, 3);
        let threshold = rng.choice([0, 16, 256, usize::MAX]).unwrap();
        let mut encoder = Encoder::new().with_threshold_bytes(threshold);
        let message = encoder.encode(&sent).unwrap();

        let received: Value = Decoder::new().decode(&message).unwrap();
        assert_eq!(received, sent, "seed {seed}");
        assert_eq!(encoder.encode(&received).unwrap(), message, "seed {seed}");
        let Buffered::Value(buffered) = Decoder::new().decode(&message).unwrap();
        assert_eq!(buffered, sent, "seed {seed}");
    }
}

#[test]
fn views_are_gathered_in_c_order() {
    let mut encoder = Encoder::new();
    for seed in 0..2300 {
        let rng = &mut Rng::with_seed(seed);
        // The last ones are large enough for whole tiles and for edges beside them.
        let shape = match seed {
            ..2000 => small_shape(rng),
            _ => {
                let mut shape = vec![rng.usize(1..3), rng.usize(20..200), rng.usize(20..200)];
                rng.shuffle(&mut shape);
                shape
            }
        };
        let (tensor, expected) = view(rng, &shape);
        let received: Tensor = Decoder::new().decode(&encoder.encode(&tensor).unwrap()).unwrap();
        assert!(*received.as_bytes().unwrap() == expected, "seed {seed}: {tensor:?}");
    }
}

#[test]
fn narrow_planes_are_gathered_in_c_order() {
    for seed in 0..600 {
        let rng = &mut Rng::with_seed(seed);
        let mut shape = [rng.usize(1..3), rng.usize(2..20), rng.usize(520..600)];
        rng.shuffle(&mut shape);
        let (tensor, expected) = view(rng, &shape);
        assert!(tensor.to_bytes().unwrap() == expected, "seed {seed}: {tensor:?}");
    }
}

#[test]
fn narrowing_a_view_agrees_with_narrowing_its_copy() {
    for seed in 0..500 {
        let rng = &mut Rng::with_seed(seed);
        let (tensor, expected) = view(rng, &[3, 4, 5]);
        let copy = Tensor::from_bytes(tensor.dtype(), tensor.shape(), expected.into()).unwrap();
        let (axis, range) = (rng.usize(..3), rng.usize(..3)..3);
        let part = |t: Tensor| t.narrow(axis, range.clone())?.permute(&[2, 0, 1])?.to_bytes();
        assert_eq!(part(tensor).unwrap(), part(copy).unwrap(), "seed {seed}");
    }
}

#[derive(Deserialize)]
#[expect(dead_code)]
struct Typed {
    tensors: Vec<Tensor>,
    numbers: (u64, i64, f64, bool),
    text: Option<String>,
    any: Value,
}

/// A `Typed` as an array, with one more field to skip.
fn typed_message(rng: &mut Rng) -> Vec<Bytes> {
    let tensors = [view(rng, &[2]).0, view(rng, &[16, 16]).0];
    let numbers = (rng.u64(..) >> rng.u32(..64), rng.i64(..) >> rng.u32(..64), rng.f64(), true);
    encode(&(tensors, numbers, "text".repeat(rng.usize(..12)), value(rng, 1), value(rng, 0)))
        .into_frames()
}

fn decode_every_way(frames: &[Bytes]) -> [Option<infermem_wire::Error>; 4] {
    let decoder = Decoder::new();
    [
        decoder.decode::<Typed>(frames).err(),
        decoder.decode::<Value>(frames).err(),
        decoder.decode::<Buffered>(frames).err(),
        decoder.decode::<IgnoredAny>(frames).err(),
    ]
}

#[test]
fn every_truncation_is_an_error() {
    for seed in 0..40 {
        let frames = typed_message(&mut Rng::with_seed(seed));
        assert_eq!(decode_every_way(&frames), [None, None, None, None]);
        for end in 0..frames[0].len() {
            let mut cut = frames.clone();
            cut[0].truncate(end);
            for error in decode_every_way(&cut) {
                let error = error.unwrap_or_else(|| panic!("seed {seed}, cut at {end}"));
                assert_kind!(error.kind(), infermem_wire::ErrorKind::Truncated { .. });
                assert!(error.offset().unwrap() <= end);
            }
        }

        let mut cut = frames.clone();
        for end in (0..frames[1].len()).rev() {
            cut[1].truncate(end);
            assert!(Decoder::new().decode::<Typed>(&cut).is_err(), "seed {seed}, cut at {end}");
        }
        assert!(Decoder::new().decode::<Typed>(&frames[..1]).is_err());
    }
}

#[test]
fn a_damaged_header_decodes_or_gives_a_located_error() {
    for seed in 0..100 {
        let rng = &mut Rng::with_seed(seed);
        let frames = typed_message(rng);
        for _ in 0..100 {
            let mut header = frames[0].to_vec();
            for _ in 0..rng.u8(1..4) {
                let at = rng.usize(..header.len().min(150));
                header[at] = rng.u8(..);
            }
            let mut damaged = frames.clone();
            damaged[0] = header.into();
            for error in decode_every_way(&damaged).into_iter().flatten() {
                assert!(error.offset().unwrap() <= damaged[0].len(), "seed {seed}: {error}");
            }
        }
    }
}

//! Bad input, and the error that each kind gets.

use infermem_wire::{Bytes, DType, Decoder, Encoder, Error, ErrorKind, Ext, Limit, Tensor, Value};
use serde::de::IgnoredAny;

use crate::{convert, counting, decode, encode, exceeded, limits_with};

/// Decodes `["uint8", [4], data]`, whose data starts at byte 9, beside one frame of four bytes.
fn with_data(data: &[u8]) -> Result<Tensor, Error> {
    let header = [b"\x93\xa5uint8\x91\x04", data].concat();
    Decoder::new().decode(&[header.into(), Bytes::from_static(b"abcd")])
}

fn inline(len: usize) -> Ext {
    Ext { code: 3, data: vec![0; len].into() }
}

/// The cause of an error that is at `offset`.
#[track_caller]
fn kind_at<T: std::fmt::Debug>(result: Result<T, Error>, offset: usize) -> ErrorKind {
    let error = result.unwrap_err();
    assert_eq!(error.offset(), Some(offset), "{error}");
    error.kind().clone()
}

#[test]
fn a_frame_index_must_name_a_tensor_frame() {
    assert_eq!(*with_data(&[1]).unwrap().values::<u8>().unwrap(), *b"abcd");
    for (byte, index) in [(0x00, 0), (0xff, -1), (0x02, 2)] {
        assert_kind!(
            kind_at(with_data(&[byte]), 9),
            ErrorKind::BadFrameIndex { index: given, num_tensor_frames: 1, .. } if given == index
        );
    }
}

#[test]
fn data_of_any_other_kind_is_refused() {
    let expected = "at byte 9: expected a frame index or ext type 3, found";
    let text = |data| with_data(data).unwrap_err().to_string();
    assert_eq!(text(b"\xc3"), format!("{expected} the boolean true"));
    assert_eq!(text(b"\xd6\x01abcd"), format!("{expected} ext type 1"));
    assert_eq!(text(b"\xc4\x04abcd"), format!("{expected} a binary of 4 bytes"));
}

#[test]
fn an_out_of_band_handle_is_named_and_survives_as_a_value() {
    assert_eq!(kind_at(with_data(b"\x81\xa2id\x07"), 9), ErrorKind::OutOfBandTensor);
    let header = b"\x93\xa5uint8\x91\x04\x81\xa2id\x07";
    assert_eq!(*encode(&decode::<Value>(header).unwrap())[0], *header);
}

#[test]
fn data_must_have_the_length_of_the_shape() {
    let kind =
        |expected_bytes, actual_bytes| ErrorKind::DataLength { expected_bytes, actual_bytes };
    assert_eq!(kind_at(with_data(b"\xd5\x03ab"), 9), kind(4, 2));
    let frames = [Bytes::from_static(b"\x93\xa5uint8\x91\x04\x01"), Bytes::from_static(b"abcde")];
    assert_eq!(kind_at(Decoder::new().decode::<Tensor>(&frames), 9), kind(4, 5));
}

#[test]
fn impossible_shapes_are_refused() {
    let negative = convert::<Tensor>(&("uint8", [2, -1], inline(2)));
    assert_kind!(kind_at(negative, 9), ErrorKind::NegativeDimension { dimension: -1, .. });

    // The first would wrap around to no bytes at all.
    for shape in [vec![1 << 32, 1 << 32], vec![0, usize::MAX]] {
        let result = convert::<Tensor>(&("uint8", &shape, inline(0)));
        assert_kind!(
            kind_at(result, 7),
            ErrorKind::ShapeOverflow { shape: given, .. } if given == shape
        );
    }

    assert!(convert::<Tensor>(&("uint8", vec![1; 64], inline(1))).is_ok());
    assert_kind!(
        kind_at(convert::<Tensor>(&("uint8", vec![1; 65], inline(1))), 7),
        ErrorKind::LimitExceeded { limit: Limit::Dimensions, max: 64, actual: 65, .. }
    );
}

#[test]
fn a_dimension_may_come_in_a_signed_form() {
    assert_eq!(decode::<Tensor>(b"\x93\xa5uint8\x91\xd0\x01\xd4\x03a").unwrap().shape(), [1]);
}

#[test]
fn unknown_dtypes_are_refused() {
    for name in ["float", "", "|O", "<i1", "|f4", "<U0", "<U03", "<U3x", "|S999999999"] {
        let result = convert::<Tensor>(&(name, [0], inline(0)));
        assert_kind!(
            kind_at(result, 1),
            ErrorKind::UnknownDType { name: given, .. } if given == name
        );
    }
}

#[test]
fn a_bool_byte_above_one_is_refused_as_a_typed_view() {
    let sent = Tensor::from_bytes(DType::Bool, &[2, 2], vec![0, 1, 2, 1].into()).unwrap();
    let tensor: Tensor = convert(&sent).unwrap();
    assert_kind!(
        tensor.bools().unwrap_err().kind(),
        ErrorKind::InvalidBool { index: 2, byte: 2, .. }
    );
    let transposed = tensor.permute(&[1, 0]).unwrap();
    assert_kind!(
        transposed.bools().unwrap_err().kind(),
        ErrorKind::InvalidBool { index: 1, byte: 2, .. }
    );
    assert_eq!(*tensor.narrow(1, 1..2).unwrap().bools().unwrap(), [true, true]);
}

#[test]
fn malformed_msgpack_is_located() {
    assert_eq!(kind_at(decode::<Value>(b"\x92\x01\xc1"), 2), ErrorKind::ReservedMarker);
    assert_eq!(kind_at(decode::<IgnoredAny>(b"\x92\x01\xc1"), 2), ErrorKind::ReservedMarker);
    assert_kind!(
        kind_at(decode::<u8>(b"\x01\x02\x03"), 1),
        ErrorKind::TrailingBytes { len_bytes: 2, .. }
    );
    let not_utf8 = kind_at(decode::<Vec<String>>(b"\x92\xa1a\xa2b\xff"), 3);
    assert_kind!(&not_utf8, ErrorKind::InvalidUtf8 { valid_bytes: 1, .. });
    assert_eq!(kind_at(decode::<Value>(b"\x92\xa1a\xa2b\xff"), 3), not_utf8);
    assert_kind!(
        kind_at(decode::<Vec<String>>(b"\x91\xa5ab"), 1),
        ErrorKind::Truncated { needed_bytes: 5, available_bytes: 2, .. }
    );
    assert_eq!(*Decoder::new().decode::<Value>(&[]).unwrap_err().kind(), ErrorKind::NoFrames);
}

#[test]
fn a_value_of_the_wrong_type_is_located() {
    let text = |error: Error| error.to_string();
    assert_eq!(
        text(convert::<Vec<u8>>(&[1, 300]).unwrap_err()),
        "at byte 2: expected u8, found integer `300`"
    );
    assert_eq!(
        text(convert::<(u8, Vec<u32>)>(&(1, ["secret"])).unwrap_err()),
        "at byte 3: expected u32, found a string of 6 bytes"
    );
    assert_eq!(
        text(convert::<(u8, u8)>(&[1, 2, 3]).unwrap_err()),
        "at byte 0: expected an array of 2, found an array of 3"
    );
    assert!(convert::<u32>(&1.0).is_err());
}

#[test]
fn nesting_is_limited_in_both_directions_and_while_skipping() {
    let nested = |depth| [vec![0x91; depth], vec![0xc0]].concat();
    let kind = kind_at(decode::<Value>(&nested(100_000)), 128);
    assert_kind!(
        &kind,
        ErrorKind::LimitExceeded { limit: Limit::Depth, max: 128, actual: 129, .. }
    );
    assert_eq!(kind_at(decode::<IgnoredAny>(&nested(100_000)), 128), kind);
    assert_eq!(kind_at(decode::<serde_json::Value>(&nested(100_000)), 128), kind);

    let deepest: Value = decode(&nested(128)).unwrap();
    assert_eq!(encode(&deepest)[0], nested(128));
    assert_eq!(*Encoder::new().encode(&[deepest]).unwrap_err().kind(), kind);
}

#[test]
fn encoder_and_decoder_agree_on_each_limit() {
    let value = [counting(&[64]), counting(&[64])];
    let message = encode(&value);
    for (limit, needed) in [
        (Limit::Depth, 3),
        (Limit::Frames, 3),
        (Limit::HeaderBytes, message[0].len()),
        (Limit::MessageBytes, message.len_bytes()),
    ] {
        let both = |max| {
            let limits = limits_with(limit, max);
            let decoder = Decoder::new().with_limits(limits);
            [
                Encoder::new().with_limits(limits).encode(&value).err(),
                decoder.decode::<[Tensor; 2]>(&message).err(),
                decoder.decode::<Value>(&message).err(),
            ]
        };
        assert_eq!(both(needed), [None, None, None]);
        for error in both(needed - 1) {
            assert_eq!(exceeded(error.unwrap().kind()), (limit, needed as u64 - 1, needed as u64));
        }
    }
}

#[test]
fn a_vast_broadcast_is_refused_and_not_gathered() {
    let vast = Tensor::from_strided_bytes(DType::U8, &[1 << 62], &[0], 0, vec![7].into()).unwrap();
    let limit_of = |mut encoder: Encoder| exceeded(encoder.encode(&vast).unwrap_err().kind()).0;
    assert_eq!(limit_of(Encoder::new()), Limit::MessageBytes);
    assert_eq!(limit_of(Encoder::new().with_threshold_bytes(usize::MAX)), Limit::Length);
    assert_eq!(*vast.to_bytes().unwrap_err().kind(), ErrorKind::OutOfMemory { len_bytes: 1 << 62 });
}

#[test]
fn a_value_that_would_lose_a_frame_is_refused() {
    let header = Bytes::from_static(b"\x92\x93\xa4int3\x91\x04\x01\x93\xa5uint8\x91\x04\x02");
    let frames = [header, Bytes::from_static(b"abcd"), Bytes::from_static(b"efgh")];
    let decoder = Decoder::new();
    assert_kind!(
        kind_at(decoder.decode::<Value>(&frames), 20),
        ErrorKind::UnusedFrame { index: 1, .. }
    );
    assert!(decoder.decode::<Value>(&frames[..1]).is_ok());
    assert!(decoder.decode::<(IgnoredAny, Tensor)>(&frames).is_ok());
}

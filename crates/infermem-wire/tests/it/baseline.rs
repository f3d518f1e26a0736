//! The message that vLLM tests its own encoder with.

use std::array::TryFromSliceError;

use infermem_wire::{AsExt, Decoder, Encoder, ErrorKind, Ext, ExtCodec, Tensor, Value};
use serde::{Deserialize, Serialize};

use crate::{address, convert, counting, encode};

/// Has no serde traits.
#[derive(Debug, PartialEq)]
struct Foreign(u32);

struct ForeignCodec;

impl ExtCodec for ForeignCodec {
    const CODE: i8 = 42;
    type Value = Foreign;
    type Error = TryFromSliceError;

    fn encode(value: &Foreign) -> Result<Vec<u8>, Self::Error> {
        Ok(value.0.to_le_bytes().into())
    }

    fn decode(data: &[u8]) -> Result<Foreign, Self::Error> {
        Ok(Foreign(u32::from_le_bytes(data.try_into()?)))
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Mixed {
    tensor: Tensor,
    string: String,
    list: Vec<Tensor>,
    numpy: Tensor,
    #[serde(with = "AsExt::<ForeignCodec>")]
    foreign: Foreign,
    small_transpose: Tensor,
    large_transpose: Tensor,
    small_columns: Tensor,
    large_columns: Tensor,
}

fn mixed() -> Mixed {
    let doubles = Tensor::from_vec((0..60_000).map(f64::from).collect(), &[3, 5, 4000]).unwrap();
    Mixed {
        tensor: Tensor::from_vec((0..1024i32).collect(), &[1024]).unwrap(),
        string: "hello".into(),
        list: vec![counting(&[1, 10]), doubles, Tensor::scalar(1984i64)],
        numpy: Tensor::from_vec((0..512i64).collect(), &[512]).unwrap().to_numpy().unwrap(),
        foreign: Foreign(33),
        small_transpose: counting(&[5, 4]).permute(&[1, 0]).unwrap(),
        large_transpose: counting(&[1024, 4]).permute(&[1, 0]).unwrap(),
        small_columns: counting(&[2, 4]).narrow(1, 1..3).unwrap(),
        large_columns: counting(&[1024, 512]).narrow(1, 10..20).unwrap(),
    }
}

#[test]
fn five_large_arrays_get_frames_and_four_small_ones_are_inline() {
    let message = encode(&mixed());
    assert_eq!(message.len(), 6);
    let sizes: Vec<usize> = message[1..].iter().map(|frame| frame.len()).collect();
    assert_eq!(sizes, [4096, 480_000, 4096, 16_384, 40_960]);

    let got: Mixed = Decoder::new().decode(&message).unwrap();
    for small in [&got.list[0], &got.list[2], &got.small_transpose, &got.small_columns] {
        assert!(message[0].as_ptr_range().contains(&address(small)));
    }
}

#[test]
fn decoding_gives_equal_values() {
    let got: Mixed = convert(&mixed()).unwrap();
    assert_eq!(got, mixed());
    assert_eq!(*got.small_columns.values::<f32>().unwrap(), [1.0, 2.0, 5.0, 6.0]);
    assert_eq!(got.large_transpose.values::<f32>().unwrap()[1023..1026], [4092.0, 1.0, 5.0]);
}

#[test]
fn the_callers_buffer_is_the_first_frame_and_comes_back() {
    let (mut encoder, decoder, value) = (Encoder::new(), Decoder::new(), mixed());
    let expected = encoder.encode(&value).unwrap();
    let mut buffer = Vec::with_capacity(4096);
    buffer.extend_from_slice(b"stale");
    let pointer = buffer.as_ptr();

    for _ in 0..3 {
        let message = encoder.encode_into(&value, &mut buffer).unwrap();
        assert_eq!(message, expected);
        assert_eq!(message[0].as_ptr(), pointer);
        assert_eq!(decoder.decode::<Mixed>(&message).unwrap(), value);
        buffer = message.into_buffer().unwrap();
        assert_eq!((buffer.as_ptr(), buffer.capacity()), (pointer, 4096));
    }
}

#[test]
fn the_buffer_cannot_be_taken_back_while_a_send_holds_it() {
    let message = encode(&mixed());
    let in_flight = message[0].clone();
    let message = message.into_buffer().unwrap_err();
    assert_eq!(message.len(), 6);
    drop(in_flight);
    assert!(message.into_buffer().is_ok());
}

#[test]
fn a_failed_encode_leaves_the_buffer_with_the_caller() {
    let mut buffer = Vec::with_capacity(100);
    let pointer = buffer.as_ptr();
    Encoder::new().encode_into(&("text", u128::MAX), &mut buffer).unwrap_err();
    assert_eq!((buffer.as_ptr(), buffer.len(), buffer.capacity()), (pointer, 0, 100));
}

#[test]
fn large_contiguous_tensors_are_not_copied_either_way() {
    let value = mixed();
    let message = encode(&value);
    let got: Mixed = Decoder::new().decode(&message).unwrap();
    let pairs =
        [(&value.tensor, &got.tensor), (&value.list[1], &got.list[1]), (&value.numpy, &got.numpy)];
    for ((sent, received), frame) in pairs.into_iter().zip(&message[1..]) {
        assert_eq!(address(sent), frame.as_ptr());
        assert_eq!(address(received), frame.as_ptr());
    }
}

#[test]
fn an_unknown_type_travels_as_an_ext_value() {
    let value: Value = convert(&mixed()).unwrap();
    let ext = Ext { code: 42, data: vec![33, 0, 0, 0].into() };
    assert_eq!(value.get("foreign"), Some(&Value::Ext(ext)));
}

#[test]
fn a_codec_refuses_other_ext_types_and_reports_its_own_errors() {
    #[derive(Debug, Deserialize)]
    struct Wrapped(#[serde(with = "AsExt::<ForeignCodec>")] Foreign);

    let read = |code, len| convert::<Wrapped>(&Ext { code, data: vec![0; len].into() });
    assert_eq!(read(42, 4).unwrap().0, Foreign(0));
    assert_eq!(
        read(1, 4).unwrap_err().to_string(),
        "at byte 0: expected ext type 42, found ext type 1"
    );
    let too_short = read(42, 3).unwrap_err();
    assert_kind!(too_short.kind(), ErrorKind::Custom(text) if text.contains("slice"));
}

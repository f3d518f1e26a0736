//! serde's data model, peers of other versions, and the buffered forms.

use std::collections::BTreeMap;

use infermem_wire::{Bytes, Decoder, Encoder, ErrorKind, Ext, Tensor, Value};
use serde::ser::SerializeSeq;
use serde::{Deserialize, Serialize, Serializer};

use crate::{address, convert, counting, decode, encode, round_trip};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Request {
    id: u32,
    adapter: Option<String>,
    #[serde(default)]
    priority: i8,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Command {
    Stop,
    Abort(u64),
    Move(u8, i16),
    Load { name: char, weights: Tensor },
}

fn commands() -> Vec<Command> {
    let load = Command::Load { name: 'é', weights: counting(&[100]) };
    vec![Command::Stop, Command::Abort(u64::MAX), Command::Move(200, -200), load]
}

#[test]
fn every_kind_of_variant_round_trips() {
    round_trip(&commands());
    assert_eq!(*encode(&Command::Stop)[0], *b"\xa4Stop");
    assert_eq!(*encode(&Command::Move(1, 2))[0], *b"\x81\xa4Move\x92\x01\x02");
    // More than the depth limit, so that a level left open would show.
    round_trip(&(0..200).flat_map(|_| commands()).collect::<Vec<_>>());
}

#[test]
fn an_integer_is_not_taken_for_a_variants_position() {
    assert!(matches!(convert::<Command>(&0).unwrap_err().kind(), ErrorKind::Mismatch { .. }));
}

#[test]
fn numbers_take_their_shortest_form_and_floats_are_always_wide() {
    assert_eq!(*round_trip(&(5i64, 200i128, -33i32))[0], *b"\x93\x05\xcc\xc8\xd0\xdf");
    assert_eq!(*round_trip(&1.5f32)[0], *b"\xcb\x3f\xf8\0\0\0\0\0\0");
    assert_eq!(convert::<f64>(&2).unwrap(), 2.0);
    round_trip(&(i128::from(i64::MIN), i128::from(u64::MAX)));
    assert!(Encoder::new().encode(&(i128::from(i64::MIN) - 1)).is_err());
    assert!(Encoder::new().encode(&Value::Int(i128::from(u64::MAX) + 1)).is_err());
}

#[test]
fn strings_and_binaries_can_be_borrowed() {
    let message = encode(&("text", Bytes::from_static(b"data")));
    let (text, data): (&str, &[u8]) = Decoder::new().decode(&message).unwrap();
    assert_eq!((text, data), ("text", &b"data"[..]));
}

#[test]
fn a_struct_is_a_map_unless_its_type_or_the_encoder_says_otherwise() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(rename = "array_like")]
    struct Outer {
        request: Request,
    }

    let outer = Outer { request: Request { id: 1, adapter: None, priority: 2 } };
    assert_eq!(*round_trip(&outer)[0], *b"\x91\x83\xa2id\x01\xa7adapter\xc0\xa8priority\x02");
    let message = Encoder::new().with_structs_as_arrays(true).encode(&outer).unwrap();
    assert_eq!(*message[0], *b"\x91\x93\x01\xc0\x02");
    assert_eq!(Decoder::new().decode::<Outer>(&message).unwrap(), outer);
}

#[test]
fn fields_from_a_newer_peer_are_skipped() {
    #[derive(Serialize)]
    struct Newer {
        id: u32,
        adapter: &'static str,
        priority: i8,
        embeddings: Tensor,
        more: Vec<Command>,
    }

    let newer = Newer {
        id: 1,
        adapter: "sql",
        priority: -1,
        embeddings: counting(&[64]),
        more: commands(),
    };
    for as_arrays in [false, true] {
        let after = counting(&[70]);
        let mut encoder = Encoder::new().with_structs_as_arrays(as_arrays);
        let message = encoder.encode(&(&newer, &after)).unwrap();
        let request = Request { id: 1, adapter: Some("sql".into()), priority: -1 };
        assert_eq!(Decoder::new().decode(&message), Ok((request, after)));
    }
}

#[test]
fn fields_that_an_older_peer_lacks_get_their_defaults() {
    let expected = Request { id: 7, adapter: None, priority: 0 };
    assert_eq!(convert::<Request>(&[7]).unwrap(), expected);
    assert_eq!(convert::<Request>(&BTreeMap::from([("id", 7)])).unwrap(), expected);

    let error = convert::<Vec<Request>>(&[[0u8; 0]]).unwrap_err();
    assert_eq!(error.offset(), Some(1));
    assert_kind!(error.kind(), ErrorKind::MissingField { name: "id", .. });
}

#[test]
fn aliases_and_skipped_fields_do_not_shift_positions() {
    #[derive(Debug, PartialEq, Deserialize)]
    struct Renamed {
        #[serde(alias = "a", alias = "b")]
        first: u8,
        #[serde(skip)]
        local: u8,
        second: Option<u8>,
    }

    assert_eq!(convert(&[1]), Ok(Renamed { first: 1, local: 0, second: None }));
    assert_eq!(convert(&[1, 2, 3]), Ok(Renamed { first: 1, local: 0, second: Some(2) }));
}

#[test]
fn an_array_like_struct_may_skip_only_its_last_fields() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(rename = "array_like")]
    struct Sparse {
        #[serde(skip_serializing_if = "Option::is_none")]
        a: Option<u8>,
        #[serde(skip_serializing_if = "Option::is_none")]
        b: Option<u8>,
    }

    assert_eq!(*round_trip(&Sparse { a: Some(1), b: None })[0], *b"\x91\x01");
    let error = Encoder::new().encode(&Sparse { a: None, b: Some(2) }).unwrap_err();
    assert_kind!(error.kind(), ErrorKind::SkippedField { name: "a", .. });
}

#[test]
fn a_maps_header_is_sized_for_the_fields_it_leaves_out() {
    macro_rules! header {
        ($($skipped:ident)*) => {{
            #[derive(Default, Serialize)]
            struct Params {
                n: u8,
                $(#[serde(skip_serializing_if = "Option::is_none")] $skipped: Option<u8>,)*
            }
            encode(&Params::default())[0].clone()
        }};
    }

    let of_fifteen = header!(a b c d e f g h i j k l m o);
    let of_sixteen = header!(a b c d e f g h i j k l m o p);
    assert_eq!(*of_fifteen, *b"\x81\xa1n\x00");
    assert_eq!(*of_sixteen, *b"\xde\x00\x01\xa1n\x00");

    let (narrow, wide) =
        (decode::<Value>(&of_fifteen).unwrap(), decode::<Value>(&of_sixteen).unwrap());
    assert_eq!(narrow, wide);
    assert_eq!((&encode(&narrow)[0], &encode(&wide)[0]), (&of_fifteen, &of_sixteen));
}

#[test]
fn runs_of_none_are_written_whatever_the_buffer_held() {
    for len in [0, 1, 63, 64, 65, 5000] {
        let nones = vec![None::<u8>; len];
        let sent = (nones.clone(), "x".repeat(len), Some(7u8), nones);
        let message = Encoder::new().encode_into(&sent, &mut vec![0xff; 100]).unwrap();
        assert_eq!(message, round_trip(&sent));
    }
}

#[test]
fn an_unknown_or_wrong_length_is_corrected() {
    struct Claims(Option<usize>, usize);

    impl Serialize for Claims {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            let mut seq = serializer.serialize_seq(self.0)?;
            (0..self.1).try_for_each(|i| seq.serialize_element(&i))?;
            seq.end()
        }
    }

    for declared in [None, Some(15), Some(16), Some(65_535), Some(65_536)] {
        for len in [0, 15, 16, 65_536] {
            let expected = encode(&("before", Vec::from_iter(0..len), "after"));
            assert!(encode(&("before", Claims(declared, len), "after")) == expected);
        }
    }
}

/// One of each thing that serde's data model lacks.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Payload {
    small: Tensor,
    large: Option<Tensor>,
    ext: Ext,
    any: Value,
}

fn payload() -> Payload {
    let ext = Ext { code: 1, data: Bytes::from_static(b"opaque") };
    let any = Value::Array(vec![counting(&[80]).into(), Value::Ext(ext.clone()), Value::Int(-3)]);
    Payload {
        small: counting(&[2]),
        large: Some(counting(&[9, 10]).permute(&[1, 0]).unwrap()),
        ext,
        any,
    }
}

#[test]
fn tensors_pass_through_an_internal_tag() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "type")]
    enum Tagged {
        Cleared,
        Stored(Box<Payload>),
    }

    let events = [Tagged::Stored(payload().into()), Tagged::Cleared];
    assert_eq!(round_trip(&events).len(), 3);

    // The older form of vLLM's events: an array that starts with the type's name.
    let message = Encoder::new().with_structs_as_arrays(true).encode(&events).unwrap();
    assert!(
        message[0].starts_with(b"\x92\x95\xa6Stored") && message[0].ends_with(b"\x91\xa7Cleared")
    );
    assert_eq!(Decoder::new().decode(&message), Ok(events));
}

#[test]
fn tensors_pass_through_an_untagged_enum() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Untagged {
        Tokens(Vec<u32>),
        Tensor(Tensor),
        Payload(Box<Payload>),
    }

    let tensor = Untagged::Tensor(counting(&[64]));
    let values = [Untagged::Tokens(vec![1, 2, 3]), tensor, Untagged::Payload(payload().into())];
    assert_eq!(round_trip(&values).len(), 4);
}

#[test]
fn tensors_pass_through_flatten() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Flat {
        direct: Tensor,
        #[serde(flatten)]
        payload: Payload,
        #[serde(flatten)]
        rest: BTreeMap<String, u8>,
    }

    let rest = (0..20).map(|i| (i.to_string(), i)).collect();
    let flat = Flat { direct: counting(&[64]), payload: payload(), rest };
    let message = round_trip(&flat);
    assert!(message[0].starts_with(b"\xde\x00\x19"));
    assert_eq!(
        address(&Decoder::new().decode::<Flat>(&message).unwrap().direct),
        address(&flat.direct)
    );
}

#[test]
fn a_tensor_that_serde_buffers_for_writing_goes_inline() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Flat {
        #[serde(flatten)]
        command: Command,
    }

    let flat = Flat { command: commands().pop().unwrap() };
    let message = round_trip(&flat);
    assert_eq!(
        message,
        Encoder::new().with_threshold_bytes(usize::MAX).encode(&flat.command).unwrap()
    );
}

#[test]
fn a_bad_frame_index_in_a_buffered_form_is_an_error() {
    #[derive(Debug, Deserialize)]
    #[serde(tag = "type")]
    enum Tagged {
        A {
            #[expect(dead_code)]
            t: Tensor,
        },
    }

    let error = decode::<Tagged>(b"\x82\xa4type\xa1A\xa1t\x93\xa5uint8\x90\x01").unwrap_err();
    assert_eq!(error.to_string(), "at byte 0: expected an ext value, found integer `1`");
}

#[test]
fn a_triple_is_a_tensor_only_if_the_target_type_says_so() {
    let message = encode(&counting(&[64]));
    assert_eq!(Decoder::new().decode(&message), Ok(("float32", [64], 1)));
}

#[test]
fn a_value_leaves_lookalikes_alone() {
    // The first has the wrong length for frame 1, and the second finds it taken.
    let message = encode(&(("float32", [2], 1), counting(&[64]), ("float32", [64], 1)));
    let value: Value = Decoder::new().decode(&message).unwrap();
    let is_tensor = value.as_array().unwrap().iter().map(|item| item.as_tensor().is_some());
    assert_eq!(Vec::from_iter(is_tensor), [false, true, false]);
    assert_eq!(encode(&value), message);
}

#[test]
fn other_formats_carry_a_tensor_inline() {
    let tensor = Tensor::from_vec(vec![1u8, 2], &[2]).unwrap();
    let json = serde_json::to_string(&tensor).unwrap();
    assert_eq!(json, r#"["uint8",[2],[3,[1,2]]]"#);
    assert_eq!(serde_json::from_str::<Tensor>(&json).unwrap(), tensor);
}

//! Batches from older and newer versions than the fixtures'.

use infermem_events::{Batch, BlockHash, BlockStored, Form, KvEvent};
use infermem_wire::{Encoder, Error, Tensor};
use serde_json::{Value, json};

fn decode(event: Value) -> Result<KvEvent, Error> {
    let payload = Encoder::new().encode(&json!([1.5, [event]]))?.into_frames().remove(0);
    Ok(Batch::decode(payload)?.events.remove(0))
}

#[test]
fn missing_and_added_fields_are_tolerated() {
    let KvEvent::BlockStored(old) = decode(json!(["BlockStored", [-2], null, [7], 1])).unwrap()
    else {
        panic!()
    };
    assert_eq!((old.block_hashes, old.medium), (vec![BlockHash::Int(u64::MAX - 1)], None));

    let known = decode(json!(["BlockRemoved", [5], "CPU", 1])).unwrap();
    let longer = json!(["BlockRemoved", [5], "CPU", 1, null, null, ["new"], 9]);
    let map = json!({ "block_hashes": [5], "medium": "CPU", "group_idx": 1, "new": 9, "type": "BlockRemoved" });
    assert_eq!([decode(longer).unwrap(), decode(map).unwrap()], [known.clone(), known]);
}

#[test]
fn a_malformed_event_is_an_error_that_names_the_cause() {
    for (event, cause) in [
        (json!(["BlockMoved"]), "BlockMoved"),
        (json!({ "type": "BlockMoved" }), "BlockMoved"),
        (json!([]), "type"),
        (json!({ "type": "BlockRemoved" }), "block_hashes"),
        (json!(["BlockRemoved", ["text"]]), "a block hash"),
        (json!(3), "a KV event"),
    ] {
        let message = decode(event).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_key_that_is_a_tensor_stays_in_the_payload() {
    let mut stored = BlockStored::default();
    let tensor = Tensor::from_vec(vec![7u8; 256], &[256]).unwrap();
    stored.extra_keys = Some(vec![Some(vec![tensor.into()])]);
    let batch = Batch::new(vec![KvEvent::BlockStored(stored)]);
    for form in [Form::Maps, Form::Arrays] {
        assert_eq!(Batch::decode(batch.encode(form).unwrap()).unwrap(), batch);
    }
}

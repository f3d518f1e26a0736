//! `--kv-events`, with a subscriber on loopback.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::Stdio;

use infermem::events::{Batch, BlockHash, BlockHasher, KvEvent};
use serde_json::{Value, json};

use crate::tiny::{Tiny, column, tokens};

#[test]
fn a_subscriber_hears_of_every_block_of_a_short_run() {
    let (model, prompts) = (Tiny::new(), [tokens(1, 13), tokens(2, 13)]);
    let lines = prompts.iter().map(|ids| format!("{}\n", json!({ "prompt_ids": ids })));
    model.write("requests.jsonl", lines.collect::<String>());
    let flags = "--requests requests.jsonl --max-tokens 1 --max-batch 1 --block-size 4 \
        --kv-blocks 4 --kv-events tcp://127.0.0.1:0 --kv-events-replay tcp://127.0.0.1:0 \
        --kv-events-wait-ms 30000";
    let mut engine =
        model.command(flags).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(engine.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let endpoints: Vec<_> = line.split(' ').filter(|word| word.starts_with("tcp://")).collect();
    assert_eq!(endpoints.len(), 2, "{line}");

    let subscriber = zmq::Context::new().socket(zmq::SUB).unwrap();
    subscriber.set_rcvtimeo(30_000).unwrap();
    subscriber.set_subscribe(b"").unwrap();
    subscriber.connect(endpoints[0]).unwrap();

    // Each prompt takes the whole cache, and one step.
    let mut cached = Vec::new();
    for (sequence, prompt) in (0u64..).zip(&prompts) {
        let frames = subscriber.recv_multipart(0).unwrap();
        assert_eq!(frames[1], sequence.to_be_bytes());
        for event in Batch::decode(frames[2].clone()).unwrap().events {
            match event {
                KvEvent::BlockStored(stored) => cached.extend(stored.block_hashes),
                KvEvent::BlockRemoved(gone) => cached.retain(|it| !gone.block_hashes.contains(it)),
                other => panic!("{other:?}"),
            }
        }
        let (mut hasher, mut parent) = (BlockHasher::default(), None);
        let expected = prompt.chunks_exact(4).map(|block| {
            let digest = hasher.hash(parent.as_ref(), block, &[]);
            BlockHash::Int(parent.insert(digest).to_u64())
        });
        assert_eq!(cached, expected.collect::<Vec<_>>());
    }
    assert!(engine.wait().unwrap().success());
}

#[test]
fn with_no_subscriber_the_answers_are_the_same() {
    let (model, prompts) = (Tiny::new(), [tokens(1, 20)]);
    let [quiet, published] = ["", "--kv-events tcp://127.0.0.1:0 --kv-events-wait-ms 0"]
        .map(|flags| model.generate(&prompts, &format!("--max-tokens 2 {flags}")));
    assert_eq!(column::<Value>(&published, "output_ids"), column::<Value>(&quiet, "output_ids"));
}

#[test]
fn a_bad_endpoint_is_named() {
    let (model, taken) = (Tiny::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    model.assert_fails("--prompt w1 --kv-events nonsense", "\"nonsense\": expected one like");
    let flags = format!("--prompt w1 --kv-events tcp://{}", taken.local_addr().unwrap());
    model.assert_fails(&flags, "in use");
    model
        .assert_fails("--prompt w1 --kv-events-replay tcp://127.0.0.1:0", "--kv-events <ENDPOINT>");
}

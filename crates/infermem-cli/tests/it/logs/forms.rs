//! The forms that carry hashes or token ids.

use std::collections::HashMap;

use rstest::rstest;
use serde_json::{Value, json};

use super::{assert_refused, assert_says, hits, lengths, lines, read, seconds};

struct Logged {
    millis: u64,
    tokens: Vec<u32>,
    output: usize,
}

/// Conversations that grow, or are cut back at any token and go on differently.
fn workload() -> Vec<Logged> {
    let mut rng = fastrand::Rng::with_seed(5);
    let (mut conversations, mut millis) = (vec![Vec::from_iter(0..70); 12], 0);
    Vec::from_iter((0..150).map(|_| {
        let tokens = &mut conversations[rng.usize(..12)];
        if rng.u8(..5) == 0 {
            tokens.truncate(rng.usize(..tokens.len()));
        }
        tokens.extend((0..rng.usize(20..200)).map(|_| rng.u32(..50_000)));
        millis += rng.u64(1..9000);
        Logged { millis, tokens: tokens.clone(), output: rng.usize(1..40) }
    }))
}

/// The workload in each form, with a hash id for each `size` tokens.
fn written(size: usize) -> Vec<(&'static str, String)> {
    const EPOCH_MS: u64 = 1_779_000_000_000;
    let workload = workload();
    let mut numbers = HashMap::new();
    let mut number = |tokens: &[u32]| {
        let next = numbers.len() as u64;
        *numbers.entry(tokens.to_vec()).or_insert(next)
    };
    let mut forms: HashMap<_, Vec<Value>> = HashMap::new();
    for (index, Logged { millis, tokens, output }) in workload.iter().enumerate() {
        let (len, secs) = (tokens.len(), *millis as f64 / 1e3);
        let local = Vec::from_iter(tokens.chunks(size).map(&mut number));
        let ends = (1..=local.len()).map(|blocks| len.min(blocks * size));
        let chained = Vec::from_iter(ends.map(|end| u64::MAX - number(&tokens[..end])));
        let whole = &chained[..len / size];
        let replay = json!({"trace_block_size": size, "input_length": len, "input_sequence_hashes": chained});
        let request = json!({"request_received_ms": EPOCH_MS + millis, "output_tokens": output, "replay": replay});
        let event = json!({
            "schema": "dynamo.request.trace.v1", "event_type": "request_end",
            "event_time_unix_ms": EPOCH_MS + millis + 1000 * *output as u64, "request": request,
        });
        let mooncake = |extra: Value| {
            let mut line = json!({"timestamp": millis, "input_length": len, "output_length": output, "hash_ids": chained});
            line.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
            line
        };
        let records = [
            ("mooncake", mooncake(json!({}))),
            ("whole blocks", mooncake(json!({"hash_ids": whole}))),
            (
                "bailian",
                mooncake(
                    json!({"timestamp": secs, "hash_ids": local, "chat_id": index, "parent_chat_id": -1}),
                ),
            ),
            ("plug-in", mooncake(json!({"timestamp": EPOCH_MS + millis, "tokens_per_id": size}))),
            ("dynamo", json!({"timestamp": 7, "event": event})),
            (
                "dynamo",
                json!({"timestamp": 8, "event": {"schema": event["schema"], "event_type": "tool_end"}}),
            ),
            ("bare dynamo", event),
            (
                "tester",
                json!({"t": secs, "type": "n", "in": len, "out": output, "hash_ids": whole}),
            ),
            ("ids", json!({"timestamp": millis, "prompt_ids": tokens, "max_tokens": output})),
            (
                "vllm",
                json!({"arrival_time": secs, "prompt_token_ids": tokens, "sampling_params": {"max_tokens": output}}),
            ),
            (
                "simulator",
                json!({"arrival_time_ns": millis * 1_000_000, "input_tok_ids": tokens, "output_toks": output}),
            ),
            (
                "completion",
                json!({"timestamp": millis, "body": {"prompt": tokens, "max_tokens": output}}),
            ),
        ];
        records.into_iter().for_each(|(form, record)| forms.entry(form).or_default().push(record));
    }
    let conversation = json!({"block_size": size, "requests": forms["tester"]});
    forms.insert("tester", vec![conversation]);
    forms.into_iter().map(|(form, records)| (form, lines(records))).collect()
}

#[rstest]
fn one_workload_gives_the_same_hits_in_every_form(#[values(16, 50)] size: usize) {
    // A prompt's last token is always computed.
    let workload = workload();
    let most_hits = workload.iter().enumerate().map(|(index, Logged { tokens, .. })| {
        let common = |other: &Logged| {
            other.tokens.iter().zip(&tokens[..tokens.len() - 1]).take_while(|(a, b)| a == b).count()
        };
        workload[..index].iter().map(common).max().unwrap_or(0) / size * size
    });
    let most_hits = most_hits.sum::<usize>() as u64;
    let times =
        workload.iter().map(|request| u128::from(request.millis - workload[0].millis) * 1_000_000);
    let expected = Vec::from_iter(times.zip(workload.iter().map(|request| request.output)));

    let (flags, mut crowded_hits) = (format!("--block-size {size}"), None);
    for (form, log) in written(size) {
        let trace = read(&log, &flags);
        let found = trace
            .requests
            .iter()
            .map(|request| (request.arrival.as_nanos(), request.output_tokens));
        assert_eq!(
            (Vec::from_iter(found), &trace.warnings),
            (expected.clone(), &Vec::new()),
            "{form}"
        );
        assert_eq!(hits(&log, &format!("{flags} --capacity-tokens 100k")), most_hits, "{form}");
        let crowded = hits(&log, &format!("{flags} --capacity-tokens 3k --concurrency 2"));
        assert_eq!(*crowded_hits.get_or_insert(crowded), crowded, "{form}");
        assert!(0 < crowded && crowded < most_hits);
    }
}

#[test]
fn token_ids_share_exactly_at_any_block_size() {
    let log = lines(
        [vec![1, 2, 3, 4, 5, 6, 7, 8], vec![1, 2, 3, 4, 5, 6, 7, 0, 9]]
            .map(|ids| json!({"prompt_ids": ids})),
    );
    assert_eq!(
        [1, 3, 4, 8].map(|size| hits(&log, &format!("--block-size {size} --capacity-tokens 96"))),
        [7, 6, 4, 0]
    );
}

fn conversation(scope: &str, requests: Value) -> Value {
    json!({"id": "same", "block_size": 64, "hash_id_scope": scope, "requests": requests})
}

fn turn(t: f64, ids: &[u32]) -> Value {
    json!({"t": t, "type": "s", "model": "m", "in": 64 * ids.len() + 20, "out": 5, "hash_ids": ids})
}

#[test]
fn a_conversations_ids_are_its_own_unless_they_are_global() {
    let log = |scope| lines([0.0, 1.0].map(|t| conversation(scope, json!([turn(t, &[1, 2])]))));
    assert_eq!(lengths(&read(log("local"), "")), [[148, 0, 5], [148, 0, 5]]);
    assert_eq!(lengths(&read(log("global"), "")), [[148, 0, 5], [148, 128, 5]]);
    assert_says(&read(log("local"), ""), "they all start together");
    assert_refused(log("shared"), "", "`hash_id_scope` must be");
}

#[rstest]
#[case::from_its_own_start(0.0)]
#[case::from_the_conversations(10.0)]
fn a_sub_agent_runs_within_its_conversation(#[case] start: f64) {
    let nested = [turn(start, &[1, 5]), turn(start + 15.0, &[1, 5, 6])];
    let agent = json!({"t": 10.0, "type": "subagent", "requests": nested});
    let trace = read(
        conversation("local", json!([turn(0.0, &[1]), agent, turn(20.0, &[1])])).to_string(),
        "",
    );
    assert_eq!(seconds(&trace), [0.0, 10.0, 20.0, 25.0]);
    assert_eq!(lengths(&trace), [[84, 0, 5], [148, 64, 5], [84, 64, 5], [212, 128, 5]]);
}

#[test]
fn dynamos_models_share_nothing_and_a_request_with_no_hashes_is_counted() {
    let replay =
        json!({"trace_block_size": 16, "input_length": 32, "input_sequence_hashes": [1, 2]});
    let event = |(model, replay): (&str, &Value)| {
        let request = json!({"model": model, "output_tokens": 2, "replay": replay});
        json!({"schema": "dynamo.request.trace.v1", "event_type": "request_end", "request": request})
    };
    let trace = read(
        lines([("a", &replay), ("b", &replay), ("a", &Value::Null), ("a", &replay)].map(event)),
        "",
    );
    assert_eq!(lengths(&trace), [[32, 0, 2], [32, 0, 2], [32, 32, 2]]);
    assert_says(&trace, "names 2 models");
    assert_says(&trace, "Warning: The replay leaves out 1 request with");
}

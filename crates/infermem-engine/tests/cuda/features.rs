//! Each of the engine's features, in each graph mode.

use rstest::rstest;
use serde_json::json;

use crate::rig::{Rig, seeds};
use crate::tiny::{cached, tokens};

const FLAGS: &str = "--max-tokens 6 --kv-blocks 32";

/// Three prompts that share 36 tokens, one of another length, and a single token. Five is no bucket.
fn prompts() -> Vec<Vec<u32>> {
    let shared = |seed, len| [tokens(1, 36), vec![seed as u32], tokens(seed, len)].concat();
    vec![shared(2, 7), shared(3, 2), shared(4, 0), tokens(5, 19), tokens(6, 1)]
}

fn rigs() -> impl Iterator<Item = Rig> {
    seeds().map(|seed| Rig::new(seed, json!({})))
}

#[rstest]
fn a_shared_prefix_is_computed_once(#[values("explicit", "capture", "off")] graphs: &str) {
    for (rig, chunk) in rigs().zip([256, 9, 3]) {
        let flags = format!("--graphs {graphs} --max-step-tokens {chunk}");
        assert_eq!(cached(&rig.compare(&prompts(), FLAGS, &flags)), [0, 32, 32, 0, 0]);
    }
}

#[rstest]
fn forks_draw_the_same_samples(#[values("explicit", "capture", "off")] graphs: &str) {
    for rig in rigs() {
        let flags = format!("{FLAGS} --n 3 --temperature 1 --seed 4");
        let report = rig.compare(&prompts()[2..], &flags, &format!("--graphs {graphs}"));
        let samples = &report["requests"][0]["samples"];
        assert_ne!(samples[0], samples[1]);
    }
}

#[rstest]
fn preempted_requests_are_computed_again(#[values("explicit", "capture", "off")] graphs: &str) {
    let prompts = [10, 11, 12, 13].map(|seed| tokens(seed, 10));
    for rig in rigs() {
        let flags = "--max-tokens 12 --block-size 4 --kv-blocks 11";
        let report = rig.compare(&prompts, flags, &format!("--graphs {graphs}"));
        assert!(report["preemptions"].as_u64().unwrap() > 0);
    }
}

#[rstest]
fn a_host_tier_serves_what_was_evicted(#[values("explicit", "capture", "off")] graphs: &str) {
    let prompts = [1, 2, 1].map(|seed| tokens(seed, 34));
    for rig in rigs() {
        let (flags, tier) = ("--max-tokens 4 --kv-blocks 3 --max-batch 1", "--host-tier-mib 1");
        let report = rig.compare(&prompts, flags, &format!("--graphs {graphs} {tier}"));
        assert_eq!(cached(&report), [0, 0, 32]);
    }
}

#[rstest]
fn a_second_process_hits_from_disk(#[values("explicit", "capture", "off")] graphs: &str) {
    for rig in rigs() {
        rig.on_cuda(&prompts(), &format!("{FLAGS} --disk-tier kv"));
        let report = rig.compare(&prompts(), FLAGS, &format!("--graphs {graphs} --disk-tier kv"));
        assert_eq!(cached(&report), [32, 32, 32, 16, 0]);
    }
}

#[test]
fn the_cpu_and_a_gpu_do_not_share_blocks() {
    let (rig, flags) = (Rig::new(0, json!({})), format!("{FLAGS} --disk-tier kv"));
    assert_eq!(cached(&rig.compare(&prompts()[..1], &flags, "")), [0]);
}

#[rstest]
fn a_decoder_goes_on_from_a_prefiller(#[values("explicit", "capture", "off")] graphs: &str) {
    for rig in rigs() {
        rig.on_cuda(&prompts(), &format!("{FLAGS} --graphs {graphs} --export-kv kv"));
        let report = rig.compare(&prompts(), FLAGS, &format!("--graphs {graphs} --import-kv kv"));
        assert_eq!(cached(&report), Vec::from_iter(prompts().iter().map(|it| it.len() - 1)));
    }
}

#[rstest]
fn streamed_weights_stay_in_their_budget(#[values("explicit", "capture", "off")] graphs: &str) {
    // Two or three of the five layers fit, so each moves from block to block.
    let shape = json!({ "num_hidden_layers": 5, "hidden_size": 256, "intermediate_size": 8 });
    for seed in seeds() {
        let rig = Rig::new(seed, shape.clone());
        let flags = format!("--graphs {graphs} --weight-budget-mib 1");
        let report = rig.compare(&[tokens(1, 3), tokens(2, 1)], FLAGS, &flags);
        let bytes = |name: &str| report[name].as_u64().unwrap();
        assert!(bytes("weight_bytes_peak") <= 1 << 20);
        assert!(bytes("weight_bytes_loaded") > 8 << 20);
    }
}

#[test]
fn the_profile_times_a_step() {
    let profile = Rig::new(0, json!({})).model.json(&format!("--device cuda --profile {FLAGS}"));
    assert!(profile["step_ms"].as_f64().unwrap() > 0.0 && profile["gpu"].is_string());
    assert_eq!(profile["launches"], 1 + 2 * 9 + 4);
    assert!(profile["infermem_share"].is_null());
}

#[test]
fn a_capture_is_logged() {
    let model = Rig::new(0, json!({})).model;
    model.write("requests.jsonl", r#"{"prompt_ids": [1, 2], "max_tokens": 2}"#);
    let flags = "--requests requests.jsonl --kv-blocks 4 --device cuda --graphs capture -v";
    let log = String::from_utf8(model.command(flags).output().unwrap().stderr).unwrap();
    let is_capture =
        |line: &str| line.contains("capture{num_rows=1}") && line.contains("captured a graph");
    assert!(log.lines().any(is_capture), "{log}");
}

//! `infermem replay`, run as a user would.

use infermem::{DType, Device, KvCache, KvLayout, kv, tier::HostStore};
use rstest::rstest;
use serde_json::{Value, json};

use crate::{
    folder::{Folder, lines, outputs},
    real_models::serve,
};

/// The second request shares 1,024 tokens with the first, and the third is the first again.
const TRACE: &str = r#"{"timestamp": 0, "input_length": 1100, "output_length": 100, "hash_ids": [7, 8, 9]}
{"timestamp": 10, "input_length": 1200, "output_length": 100, "hash_ids": [7, 8, 10]}
{"timestamp": 20, "input_length": 1100, "output_length": 100, "hash_ids": [7, 8, 9]}
"#;

fn with(trace: &str) -> Folder {
    Folder::new().with("t.jsonl", trace)
}

fn replay(trace: &str, flags: &str) -> Value {
    untimed(with(trace).json(&format!("replay t.jsonl {flags}")))
}

fn built_in(flags: &str) -> Value {
    untimed(Folder::new().json(&format!("replay --prompts-only --block-size 256 {flags}")))
}

/// The report without its timing and its sentences.
fn untimed(mut report: Value) -> Value {
    assert!(report["ns_per_block"].take().is_f64());
    assert!(report["trace"].take()["duration_seconds"].is_f64());
    assert!(report["assumptions"].take().is_array());
    report
}

#[test]
fn verbose_logs_each_prompt_to_standard_error() {
    let lines = ["replay t.jsonl", "-v replay t.jsonl", "replay --verbose t.jsonl"].map(|args| {
        let (_, log) = outputs(with(TRACE).command(args).env_remove("RUST_LOG"), 0);
        log.matches("counted a prompt").count()
    });
    assert_eq!(lines, [0, 3, 3]);
}

#[test]
fn hits_are_the_whole_blocks_of_shared_prefixes() {
    let expected = json!({
        "policy": "adaptive", "capacity_tokens": 3_000_000,
        "requests": 3, "input_tokens": 3400, "hit_tokens": 1024 + 1088, "hit_rate": 2112.0 / 3400.0,
        "device_hit_tokens": 2112, "host_hit_tokens": 0,
        "miss_tokens": {"cold": 1100 + 176, "evicted": 0, "unaligned": 12},
        "waits": 0, "preemptions": 0, "rejected": 0, "host_capacity_tokens": 0, "block_size": 16,
        "ns_per_block": null, "trace": null, "assumptions": null,
        // These need a model.
        "capacity_bytes": null, "host_capacity_bytes": null, "kv_dtype": null, "tensor_parallel": null,
        "bytes_per_token": null, "bytes_per_block": null, "model_caveats": null,
    });
    assert_eq!(replay(TRACE, ""), expected);
    assert_eq!(replay(TRACE, "--block-size 512")["hit_tokens"], 2048);
}

#[test]
fn a_request_that_can_never_fit_is_counted_and_skipped() {
    let report = replay(TRACE, "--capacity-tokens 1200");
    assert_eq!((&report["rejected"], &report["input_tokens"]), (&json!(1), &json!(2200)));
    assert_eq!(replay(TRACE, "--capacity-tokens 1200 --prompts-only")["rejected"], 0);
}

#[test]
fn verbose_logs_a_rejected_request() {
    let arguments = "replay -v t.jsonl --capacity-tokens 1200";
    let (_, log) = outputs(with(TRACE).command(arguments).env_remove("RUST_LOG"), 0);
    assert_eq!(log.matches("rejected a request that can never fit").count(), 1, "{log}");
}

#[test]
fn a_crowded_pool_preempts_and_counts_each_prompt_once() {
    let report = replay(TRACE, "--capacity-tokens 1400 --concurrency 3");
    assert!(report["preemptions"].as_u64().unwrap() > 0);
    assert_eq!((&report["input_tokens"], &report["hit_tokens"]), (&json!(3400), &json!(2112)));
}

#[test]
fn a_request_that_finds_no_room_beside_the_others_waits() {
    let waits = |tokens: u32| {
        let flags = format!("--capacity-tokens {tokens} --concurrency 3 --prompts-only");
        replay(TRACE, &flags)["waits"].clone()
    };
    // The three prompts take 69, 11 and 1 blocks of their own.
    assert_eq!([waits(81 * 16), waits(80 * 16)], [0, 1]);
}

#[test]
fn a_size_in_bytes_needs_only_what_a_token_takes() {
    let flags = "--bytes-per-token 1KiB --capacity-tokens 2MiB --host-capacity-tokens 1GiB";
    let report = replay(TRACE, flags);
    assert_eq!([&report["capacity_tokens"], &report["host_capacity_tokens"]], [2048, 1 << 20]);
}

#[test]
fn the_built_in_workload_is_the_same_every_time_and_overflows_the_pool() {
    let run = || built_in("--capacity-tokens 1M");
    let [first, second] =
        std::thread::scope(|s| [s.spawn(run), s.spawn(run)].map(|t| t.join().unwrap()));
    assert_eq!(first, second);
    assert!(
        first["hit_tokens"].as_u64().unwrap() > 0
            && first["miss_tokens"]["evicted"].as_u64().unwrap() > 0
    );
}

/// Prompts of these chunks, a second apart, each with one more token so that all its chunks can hit.
fn trace_of(prompts: &[Vec<u32>], output_length: usize) -> String {
    let line = |(index, chunks): (usize, &Vec<u32>)| {
        let ids = [&chunks[..], &[1_000_000]].concat();
        let (timestamp, input_length) = (1000 * index, 512 * chunks.len() + 1);
        json!({
            "timestamp": timestamp, "input_length": input_length,
            "output_length": output_length, "hash_ids": ids,
        })
    };
    lines(prompts.iter().enumerate().map(line))
}

fn hits(report: &Value) -> [u64; 2] {
    ["device_hit_tokens", "host_hit_tokens"].map(|name| report[name].as_u64().unwrap())
}

#[rstest]
#[case::none("0", 0)]
#[case::too_small_for_the_tail("1024", 768)]
#[case::large_enough("2048", 1024)]
#[case::vast("9G", 1024)]
fn a_host_tier_serves_what_the_pool_has_evicted(#[case] capacity: &str, #[case] expected: u64) {
    let trace = trace_of(&[vec![1, 2], vec![3, 4], vec![1, 2], vec![1, 2]], 1);
    let flags = format!("--capacity-tokens 1040 --host-capacity-tokens {capacity}");
    let report = replay(&trace, &flags);
    assert_eq!(hits(&report), [1024, expected]);
    assert_eq!(report["hit_tokens"], 1024 + expected);
    assert_eq!(report["miss_tokens"]["evicted"], 1024 - expected);
}

#[test]
fn a_prefix_that_is_loaded_before_its_request_fits_is_a_host_hit() {
    // The last request loads its first chunk beside the third, and must then wait for its second.
    let trace = trace_of(&[vec![1], vec![2, 3], vec![4], vec![1, 5]], 2);
    let flags = "--capacity-tokens 1056 --host-capacity-tokens 1M --concurrency 2 --policy lru";
    assert_eq!(hits(&replay(&trace, flags)), [0, 512]);
}

#[test]
fn the_text_report_shows_device_and_host_hits_apart() {
    let folder = with(&trace_of(&[vec![1], vec![2], vec![1]], 1));
    let text = folder.text("replay t.jsonl --capacity-tokens 528 --host-capacity-tokens 2k");
    let words = Vec::from_iter(text.split_whitespace()).join(" ");
    assert!(words.contains("hit 512 33.27% device 0 0.00% host 512 33.27%"), "{text}");
}

/// The device and host hits of a real cache, in blocks of 128 tokens, that always waits for its tier.
fn real_hits(trace: &str, is_lru: bool, num_blocks: usize, host_blocks: usize) -> [u64; 2] {
    const BLOCK_BYTES: usize = 2 * 128 * 8;
    let layout = KvLayout::new(1, 1, 2, DType::F32).with_block_size(128);
    let builder = KvCache::builder(&Device::host(), layout)
        .num_blocks(num_blocks)
        .fingerprint(b"none")
        .tier(HostStore::new(host_blocks * BLOCK_BYTES));
    let mut cache = if is_lru { builder.policy(kv::Lru) } else { builder }.build().unwrap();
    serve(&mut cache, &with(trace));
    let host = 128 * cache.tier_stats()[0].loaded_blocks;
    [cache.stats().hit_tokens - host, host]
}

#[rstest]
fn the_simulated_tier_hits_as_a_real_host_store_does(
    #[values("lru", "adaptive")] policy: &str,
    #[values(10, 45, 70, 150)] host_blocks: usize,
) {
    // Eight conversations, each of which grows by a turn or starts anew.
    let mut rng = fastrand::Rng::with_seed(3);
    let mut conversations = vec![Vec::new(); 8];
    let prompts = Vec::from_iter((0..80).map(|turn| {
        let chunks = &mut conversations[rng.usize(..8)];
        if chunks.len() == 5 || rng.u8(..5) == 0 {
            chunks.truncate(rng.usize(..2));
        }
        chunks.push(turn);
        chunks.clone()
    }));
    let trace = trace_of(&prompts, 140);
    let flags = format!(
        "--policy {policy} --block-size 128 --capacity-tokens {} --host-capacity-tokens {}",
        30 * 128,
        host_blocks * 128
    );
    let report = replay(&trace, &flags);
    assert_eq!(hits(&report), real_hits(&trace, policy == "lru", 30, host_blocks));
    assert!(!hits(&report).contains(&0), "{report}");
}

#[test]
fn host_memory_adds_to_the_pool_even_if_its_copies_take_steps() {
    let hit_percent = |flags: &str| 100.0 * built_in(flags)["hit_rate"].as_f64().unwrap();
    let [small, both] = ["1M", "2M"].map(|size| hit_percent(&format!("--capacity-tokens {size}")));
    let [instant, slow] = [0, 3].map(|steps| {
        hit_percent(&format!("--capacity-tokens 1M --host-capacity-tokens 1M --copy-steps {steps}"))
    });
    assert!(small < 0.9 * both && instant >= 0.94 * both, "{small} {instant} {both}");
    assert!(slow >= instant - 0.5, "{slow} {instant}");
}

#[rstest]
#[case("--block-size 0", "--block-size must be from 1")]
#[case("--host-capacity-tokens 15", "--host-capacity-tokens 15 is less than one block of 16")]
#[case("--host-capacity-tokens 9T", "is more than 1073741824 blocks")]
#[case("--host-capacity-tokens 3,000", "--host-capacity-tokens")]
#[case("--prefill-tokens 0", "--prefill-tokens must be from 1")]
#[case("--bytes-per-token 0", "--bytes-per-token must be from 1")]
#[case("--bytes-per-token 1MiB --capacity-tokens 2MiB", "in blocks of 16 (16.0 MiB) is 0 blocks")]
#[case("--bytes-per-token 1k --tensor-parallel 2", "need --model-config")]
#[case("--kv-dtype fp8", "need --model-config")]
#[case("--groups window:0", "window_tokens")]
#[case("--concurrency 0", "--concurrency must be at least 1")]
#[case("--capacity-tokens 15", "--capacity-tokens 15 in blocks of 16")]
#[case("--capacity-tokens 9999G", "must be from 1 to 67108864")]
fn a_bad_flag_is_named(#[case] flags: &str, #[case] cause: &str) {
    let output = with(TRACE).command(&format!("replay t.jsonl --json {flags}")).output().unwrap();
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && output.stdout.is_empty() && error.contains(cause),
        "{error}"
    );
}

#[test]
fn the_built_in_workload_is_never_taken_for_the_users() {
    let arguments = "replay --prompts-only --block-size 512";
    assert!(outputs(&mut Folder::new().command(arguments), 0).1.starts_with("No trace given"));
}

//! `infermem replay`, run as a user would.

use std::{io::Write, process::Command, time::Duration};

use infermem::{DType, Device, KvCache, KvLayout, Prompt, kv, tier::HostStore};
use infermem_cli::request_trace;
use rstest::rstest;
use serde_json::{Value, json};

/// The second request shares 1,024 tokens with the first, and the third is the first again.
const TRACE: &str = r#"{"timestamp": 0, "input_length": 1100, "output_length": 100, "hash_ids": [7, 8, 9]}
{"timestamp": 10, "input_length": 1200, "output_length": 100, "hash_ids": [7, 8, 10]}
{"timestamp": 20, "input_length": 1100, "output_length": 100, "hash_ids": [7, 8, 9]}
"#;

/// The report without its timing, or the error.
fn replay(trace: impl AsRef<[u8]>, flags: &str) -> Result<Value, String> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(trace.as_ref()).unwrap();
    run(Command::new(env!("CARGO_BIN_EXE_infermem")).arg("replay").arg(file.path()), flags)
}

fn run(command: &mut Command, flags: &str) -> Result<Value, String> {
    let output = command.arg("--json").args(flags.split_whitespace()).output().unwrap();
    if !output.status.success() {
        assert!(output.stdout.is_empty());
        return Err(String::from_utf8(output.stderr).unwrap());
    }
    let mut report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(report["ns_per_block"].take().is_f64());
    assert!(report["trace"].take()["duration_seconds"].is_f64());
    assert!(report["assumptions"].take().is_array());
    Ok(report)
}

#[test]
fn verbose_logs_each_prompt_to_standard_error() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(TRACE.as_bytes()).unwrap();
    let lines = [&["replay"][..], &["-v", "replay"], &["replay", "--verbose"]].map(|args| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_infermem"));
        let output = command.args(args).arg(file.path()).env_remove("RUST_LOG").output().unwrap();
        String::from_utf8(output.stderr).unwrap().matches("counted a prompt").count()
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
    assert_eq!(replay(TRACE, ""), Ok(expected));
    assert_eq!(replay(TRACE, "--block-size 512").unwrap()["hit_tokens"], 2048);
}

#[test]
fn a_request_that_can_never_fit_is_counted_and_skipped() {
    let report = replay(TRACE, "--capacity-tokens 1200").unwrap();
    assert_eq!((&report["rejected"], &report["input_tokens"]), (&json!(1), &json!(2200)));
    assert_eq!(replay(TRACE, "--capacity-tokens 1200 --prompts-only").unwrap()["rejected"], 0);
}

#[test]
fn a_crowded_pool_preempts_and_counts_each_prompt_once() {
    let report = replay(TRACE, "--capacity-tokens 1400 --concurrency 3").unwrap();
    assert!(report["preemptions"].as_u64().unwrap() > 0);
    assert_eq!((&report["input_tokens"], &report["hit_tokens"]), (&json!(3400), &json!(2112)));
}

#[test]
fn a_request_that_finds_no_room_beside_the_others_waits() {
    let waits = |tokens: u32| {
        let flags = format!("--capacity-tokens {tokens} --concurrency 3 --prompts-only");
        replay(TRACE, &flags).unwrap()["waits"].clone()
    };
    // The three prompts take 69, 11 and 1 blocks of their own.
    assert_eq!([waits(81 * 16), waits(80 * 16)], [0, 1]);
}

#[test]
fn a_size_in_bytes_needs_only_what_a_token_takes() {
    let flags = "--bytes-per-token 1KiB --capacity-tokens 2MiB --host-capacity-tokens 1GiB";
    let report = replay(TRACE, flags).unwrap();
    assert_eq!([&report["capacity_tokens"], &report["host_capacity_tokens"]], [2048, 1 << 20]);
}

#[test]
fn the_built_in_workload_is_the_same_every_time_and_overflows_the_pool() {
    let built_in = || {
        run(
            Command::new(env!("CARGO_BIN_EXE_infermem")).arg("replay"),
            "--prompts-only --block-size 256 --capacity-tokens 1M",
        )
    };
    let [first, second] = std::thread::scope(|s| {
        [s.spawn(built_in), s.spawn(built_in)].map(|t| t.join().unwrap().unwrap())
    });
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
        let line = json!({
            "timestamp": timestamp, "input_length": input_length,
            "output_length": output_length, "hash_ids": ids,
        });
        format!("{line}\n")
    };
    prompts.iter().enumerate().map(line).collect()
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
    let report = replay(trace, &flags).unwrap();
    assert_eq!(hits(&report), [1024, expected]);
    assert_eq!(report["hit_tokens"], 1024 + expected);
    assert_eq!(report["miss_tokens"]["evicted"], 1024 - expected);
}

#[test]
fn a_prefix_that_is_loaded_before_its_request_fits_is_a_host_hit() {
    // The last request loads its first chunk beside the third, and must then wait for its second.
    let trace = trace_of(&[vec![1], vec![2, 3], vec![4], vec![1, 5]], 2);
    let flags = "--capacity-tokens 1056 --host-capacity-tokens 1M --concurrency 2 --policy lru";
    assert_eq!(hits(&replay(trace, flags).unwrap()), [0, 512]);
}

#[test]
fn the_text_report_shows_device_and_host_hits_apart() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(trace_of(&[vec![1], vec![2], vec![1]], 1).as_bytes()).unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_infermem"))
        .args(["replay", "--capacity-tokens", "528", "--host-capacity-tokens", "2k"])
        .arg(file.path())
        .output();
    let text = String::from_utf8(output.unwrap().stdout).unwrap();
    let words = Vec::from_iter(text.split_whitespace()).join(" ");
    assert!(words.contains("hit 512 33.27% device 0 0.00% host 512 33.27%"), "{text}");
}

/// The device and host hits of a real cache, in blocks of 128 tokens, that always waits for its tier.
fn real_hits(trace: &str, is_lru: bool, num_blocks: usize, host_blocks: usize) -> [u64; 2] {
    const PATIENCE: Duration = Duration::from_secs(60);
    const BLOCK_BYTES: usize = 2 * 128 * 8;
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(trace.as_bytes()).unwrap();
    let layout = KvLayout::new(1, 1, 2, DType::F32).with_block_size(128);
    let builder = KvCache::builder(&Device::host(), layout)
        .num_blocks(num_blocks)
        .fingerprint(b"none")
        .tier(HostStore::new(host_blocks * BLOCK_BYTES));
    let mut cache = if is_lru { builder.policy(kv::Lru) } else { builder }.build().unwrap();

    // Another `advance` or poll could start more copies, and so make the hits depend on timing.
    // Evicting nothing only collects those that have ended.
    let drain = |cache: &mut KvCache| {
        while cache.is_transferring() {
            assert!(cache.wait(PATIENCE));
            cache.evict_idle(0);
        }
    };
    let settle = |cache: &mut KvCache, now| {
        cache.advance(now);
        drain(cache);
    };
    let mut tokens = Vec::new();
    for (index, request) in request_trace::read(file.path()).unwrap().iter().enumerate() {
        request.write_prompt(&mut tokens);
        settle(&mut cache, request.arrival);
        let sequence = cache.admit(Prompt::new(&tokens)).unwrap();
        while cache.poll_load(&sequence).unwrap().is_pending() {
            drain(&mut cache);
        }
        let new = &tokens[cache.num_committed(&sequence).unwrap()..];
        cache.reserve(&sequence, new.len()).unwrap();
        cache.commit(&sequence, new).unwrap();
        for _ in 1..request.output_tokens {
            settle(&mut cache, request.arrival);
            cache.reserve(&sequence, 1).unwrap();
            cache.commit(&sequence, &[request_trace::generated_token(index)]).unwrap();
        }
        cache.release(sequence).unwrap();
    }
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
    let report = replay(&trace, &flags).unwrap();
    assert_eq!(hits(&report), real_hits(&trace, policy == "lru", 30, host_blocks));
    assert!(!hits(&report).contains(&0), "{report}");
}

#[test]
fn host_memory_adds_to_the_pool_even_if_its_copies_take_steps() {
    let hit_percent = |flags: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_infermem"));
        command.args(["replay", "--prompts-only", "--block-size", "256"]);
        100.0 * run(&mut command, flags).unwrap()["hit_rate"].as_f64().unwrap()
    };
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
    let error = replay(TRACE, flags).unwrap_err();
    assert!(error.contains(cause), "{error}");
}

#[test]
fn the_built_in_workload_is_never_taken_for_the_users() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_infermem"));
    let output =
        command.args(["replay", "--prompts-only", "--block-size", "512"]).output().unwrap();
    assert!(output.status.success());
    assert!(String::from_utf8(output.stderr).unwrap().starts_with("No trace given"));
}

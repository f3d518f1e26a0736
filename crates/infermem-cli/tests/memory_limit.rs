//! Replays stay within `--memory-limit`, or are refused.

#![cfg(target_os = "linux")]

use std::{
    fs,
    process::{Command, Output},
};

use rstest::rstest;
use serde_json::{Value, json};

const LIMIT_MIB: usize = 40;
/// For the program itself, its stacks and its allocator.
const OTHER_MIB: usize = 60;

/// Runs in a capped address space, on 100 prompts of `num_tokens` that each come twice, far apart.
fn run(num_tokens: usize, limit_mib: usize, arguments: &str) -> Output {
    let arguments = format!("{arguments} --memory-limit {limit_mib}MiB");
    run_capped(num_tokens, limit_mib + OTHER_MIB, &arguments)
}

fn run_capped(num_tokens: usize, cap_mib: usize, arguments: &str) -> Output {
    let line = |index: usize| {
        let line = json!({
            "timestamp": 1000 * index, "input_length": num_tokens, "output_length": 1,
            "tokens_per_id": num_tokens, "hash_ids": [index % 100],
        });
        format!("{line}\n")
    };
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("t.jsonl"), String::from_iter((0..200).map(line))).unwrap();
    let script = format!(r#"ulimit -v {}; exec "$0" {arguments} t.jsonl --json"#, 1024 * cap_mib);
    Command::new("sh")
        .args(["-c", &script, env!("CARGO_BIN_EXE_infermem")])
        .current_dir(&folder)
        .env("MALLOC_ARENA_MAX", "1")
        .output()
        .unwrap()
}

fn json(output: &Output) -> Value {
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[rstest]
#[case("--block-size 65536 --capacity-tokens 4T", 0)]
#[case("--capacity-tokens 1G", 100 * 992)]
#[case("--block-size 512 --capacity-tokens 2k --host-capacity-tokens 500G", 100 * 512)]
fn a_cache_that_the_trace_cannot_fill_costs_only_what_it_can(
    #[case] flags: &str,
    #[case] hits: u64,
) {
    assert_eq!(json(&run(1000, 300, &format!("replay {flags}")))["hit_tokens"], hits);
}

#[rstest]
#[case("replay --capacity-tokens 1G")]
#[case("replay --capacity-tokens 200k --host-capacity-tokens 1G")]
#[case("report --capacity-tokens 1G")]
#[case("report --device-budget 1G")]
#[case("report --host-capacity-tokens 1G")]
fn a_cache_that_would_pass_the_limit_is_refused(#[case] arguments: &str) {
    let output = run(100_000, LIMIT_MIB, arguments);
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(1) && error.contains("--memory-limit is 40.0 MiB"),
        "{error}"
    );
}

#[test]
fn with_no_flag_the_limit_follows_the_address_space() {
    let output = run_capped(1_000_000, 200, "replay --capacity-tokens 1G");
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(error.contains("--memory-limit is 160.0 MiB"), "{error}");
}

#[test]
fn a_report_on_more_tokens_than_fit_has_the_true_ceiling_and_says_what_it_left_out() {
    let report = json(&run(4096, 5, "report --block-size 2048"));
    assert_eq!(report["ceiling"]["hit_tokens"], 100 * 2048);
    assert_eq!(report["enough"], Value::Null);
    let assumptions = report["assumptions"].to_string();
    for subject in ["A pool of over", "Host memory of over"] {
        assert!(assumptions.contains(subject), "{assumptions}");
    }
}

//! Replays stay within `--memory-limit`, or are refused.

use rstest::rstest;
use serde_json::{Value, json};

use crate::folder::{Folder, lines, outputs};

const LIMIT_MIB: usize = 40;
/// For the program itself, its stacks and its allocator.
const OTHER_MIB: usize = 60;

/// Runs in a capped address space, on 100 prompts of `num_tokens` that each come twice, far apart.
fn run(num_tokens: usize, limit_mib: usize, arguments: &str, code: i32) -> (String, String) {
    let arguments = format!("{arguments} --memory-limit {limit_mib}MiB");
    run_capped(num_tokens, limit_mib + OTHER_MIB, &arguments, code)
}

fn run_capped(num_tokens: usize, cap_mib: usize, arguments: &str, code: i32) -> (String, String) {
    let line = |index: usize| {
        json!({
            "timestamp": 1000 * index, "input_length": num_tokens, "output_length": 1,
            "tokens_per_id": num_tokens, "hash_ids": [index % 100],
        })
    };
    let folder = Folder::new().with("t.jsonl", lines((0..200).map(line)));
    let (cap, arguments) =
        (format!("-v {}", 1024 * cap_mib), format!("{arguments} t.jsonl --json"));
    outputs(folder.limited(&cap, &arguments).env("MALLOC_ARENA_MAX", "1"), code)
}

fn json(num_tokens: usize, limit_mib: usize, arguments: &str) -> Value {
    serde_json::from_str(&run(num_tokens, limit_mib, arguments, 0).0).unwrap()
}

#[rstest]
#[case("--block-size 65536 --capacity-tokens 4T", 0)]
#[case("--capacity-tokens 1G", 100 * 992)]
#[case("--block-size 512 --capacity-tokens 2k --host-capacity-tokens 500G", 100 * 512)]
fn a_cache_that_the_trace_cannot_fill_costs_only_what_it_can(
    #[case] flags: &str,
    #[case] hits: u64,
) {
    assert_eq!(json(1000, 300, &format!("replay {flags}"))["hit_tokens"], hits);
}

#[rstest]
#[case("replay --capacity-tokens 1G")]
#[case("replay --capacity-tokens 200k --host-capacity-tokens 1G")]
#[case("report --capacity-tokens 1G")]
#[case("report --device-budget 1G")]
#[case("report --host-capacity-tokens 1G")]
fn a_cache_that_would_pass_the_limit_is_refused(#[case] arguments: &str) {
    let (_, error) = run(100_000, LIMIT_MIB, arguments, 1);
    assert!(error.contains("--memory-limit is 40.0 MiB"), "{error}");
}

#[test]
fn with_no_flag_the_limit_follows_the_address_space() {
    let (_, error) = run_capped(1_000_000, 200, "replay --capacity-tokens 1G", 1);
    assert!(error.contains("--memory-limit is 160.0 MiB"), "{error}");
}

#[test]
fn a_report_on_more_tokens_than_fit_has_the_true_ceiling_and_says_what_it_left_out() {
    let report = json(4096, 5, "report --block-size 2048");
    assert_eq!(report["ceiling"]["hit_tokens"], 100 * 2048);
    assert_eq!(report["enough"], Value::Null);
    let assumptions = report["assumptions"].to_string();
    for subject in ["A pool of over", "Host memory of over"] {
        assert!(assumptions.contains(subject), "{assumptions}");
    }
}

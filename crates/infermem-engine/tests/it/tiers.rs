//! Tiers change what is computed, and never a token.

use std::net::TcpListener;
use std::thread;

use infermem::dtype::bf16;
use infermem::tier::DiskStore;
use rstest::rstest;
use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::scheduling::{prompts, run_on};
use crate::tiny::{Tiny, cached, column, tokens};

/// Runs one prompt of 50 tokens, checks the answer, and tells how many were cached.
fn cached_with(model: &Tiny, disk: &TempDir, flags: &str) -> usize {
    let flags = format!("--disk-tier {} {flags}", disk.path().display());
    cached(&run_on(model, &[tokens(1, 50)], &flags))[0]
}

#[test]
fn a_second_process_hits_from_disk() {
    let model = Tiny::new();
    let first = run_on(&model, &prompts(), "--disk-tier kv");
    assert_eq!(cached(&first), [0, 32, 32, 32, 0, 0]);
    assert_eq!(first["tiers"][0]["loaded_blocks"], 0);

    let second =
        run_on(&model, &prompts(), "--host-tier-mib 1 --disk-tier kv --disk-tier-mib 4096");
    assert_eq!(cached(&second), [32, 32, 48, 32, 64, 0]);
    let [host, disk] = &second["tiers"].as_array().unwrap()[..] else { panic!("{second}") };
    assert_eq!((&host["kind"], &disk["kind"]), (&json!("host"), &json!("disk")));
    // The blocks that four of the requests share are read once.
    assert_eq!(disk["loaded_blocks"], 2 + 1 + 4);
}

#[test]
fn a_copy_of_the_model_hits_however_it_is_stored_and_run() {
    let (disk, copy) = (TempDir::new().unwrap(), Tiny::new());
    assert_eq!(cached_with(&Tiny::new(), &disk, ""), 0);

    copy.shard();
    copy.write("config.json", format!("{:#}", copy.config));
    assert_eq!(cached_with(&copy, &disk, "--weight-budget-mib 1 --kv-blocks 9"), 48);
}

#[test]
fn other_weights_or_config_or_block_size_miss() {
    let (disk, model) = (TempDir::new().unwrap(), Tiny::new());
    assert_eq!(cached_with(&model, &disk, ""), 0);

    let mut tuned = Tiny::new();
    let (_, values) = tuned.tensors.get_mut("model.layers.1.self_attn.v_proj.weight").unwrap();
    values[100] = bf16::from_bits(values[100].to_bits() ^ 1);
    tuned.write_weights("model.safetensors", Dtype::BF16, |_| true);
    let [theta, epsilon] = [json!({ "rope_theta": 501 }), json!({ "rms_norm_eps": 0.011 })];
    for other in [tuned, Tiny::with(theta), Tiny::with(epsilon)] {
        assert_eq!(cached_with(&other, &disk, ""), 0);
    }
    assert_eq!(cached_with(&model, &disk, "--block-size 8"), 0);
    assert_eq!(cached_with(&model, &disk, ""), 48);
}

#[test]
fn a_host_tier_serves_what_a_small_pool_has_evicted() {
    let (model, flags) = (Tiny::new(), "--kv-blocks 4 --max-batch 1");
    let prompts = [1, 2, 3, 1, 2].map(|seed| tokens(seed, 50));
    assert_eq!(cached(&run_on(&model, &prompts, flags)), [0; 5]);
    let report = run_on(&model, &prompts, &format!("{flags} --host-tier-mib 1"));
    assert_eq!(cached(&report), [0, 0, 0, 48, 48]);
    assert_eq!(report["tiers"][0]["loaded_blocks"], 6);
}

#[rstest]
fn blocks_that_a_transfer_holds_preempt_nobody(
    #[values("--host-tier-mib 1", "--disk-tier kv")] tier: &str,
) {
    // The pool holds exactly two requests at their full length, and every step fills a block.
    let prompts = [1, 2, 3, 4, 1, 2, 5, 6].map(|seed| tokens(seed, 9));
    let flags = format!("--block-size 1 --kv-blocks 40 --max-batch 2 {tier}");
    assert_eq!(run_on(&Tiny::new(), &prompts, &flags)["preemptions"], 0);
}

#[test]
fn a_pool_that_just_fits_the_longest_request_finishes_them_all_above_tiers() {
    let model = Tiny::new();
    for flags in ["", "--max-step-tokens 9", "--host-tier-mib 1"] {
        run_on(
            &model,
            &prompts(),
            &format!("--block-size 3 --kv-blocks 27 --disk-tier kv {flags}"),
        );
    }
}

#[test]
fn a_dead_remote_tier_costs_only_hits_and_a_warning() {
    // The port stays ours, and whoever connects is hung up on.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://me:hunter2@{}", listener.local_addr().unwrap());
    thread::spawn(move || listener.incoming().for_each(drop));

    let model = Tiny::new();
    let healthy = run_on(&model, &prompts(), "");
    let flags = format!("--requests requests.jsonl --max-tokens 12 --json --remote-tier {url}");
    let output = model.command(&flags).env("RUST_LOG", "trace").output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{stderr}");
    assert!(stderr.contains("warning: cannot flush the remote tier"), "{stderr}");
    assert!(stderr.contains("WARN infermem_tier"), "{stderr}");
    assert!(!stdout.contains("hunter2") && !stderr.contains("hunter2"));

    let report: Value = serde_json::from_str(&stdout).unwrap();
    assert_eq!(column::<Value>(&report, "output_ids"), column::<Value>(&healthy, "output_ids"));
    assert!(report["tiers"][0]["errors"].as_u64().unwrap() > 0);
    assert_eq!(report["tiers"][0]["saved_blocks"], 0);
}

#[rstest]
#[case("--host-tier-mib 0", "--host-tier-mib")]
#[case("--host-tier-mib 1G", "--host-tier-mib")]
#[case("--disk-tier-mib 8", "--disk-tier <DIR>")]
#[case("--disk-tier kv --disk-tier-mib 0", "--disk-tier-mib")]
#[case("--disk-tier config.json", "cannot use --disk-tier")]
#[case("--disk-tier kv --no-prefix-cache", "cannot be used with")]
#[case("--remote-tier nonsense", "cannot use --remote-tier")]
#[case("--export-kv a --import-kv b", "cannot be used with")]
fn a_bad_flag_is_named(#[case] flags: &str, #[case] message: &str) {
    Tiny::new().assert_fails(&format!("--prompt w1 {flags}"), message);
}

#[rstest]
#[case("ftp://me:hunter2@127.0.0.1:1")]
#[case("redis://me:hunter2@127.0.0.1:port")]
#[case("me:hunter2@127.0.0.1:1")]
#[case("redis://me:hunter2@127.0.0.1:port --no-prefix-cache")]
fn a_refused_url_keeps_its_password(#[case] flags: &str) {
    let output =
        Tiny::new().command(&format!("--prompt w1 --remote-tier {flags}")).output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && message.contains("--remote-tier"), "{message}");
    assert!(!message.contains("hunter2"), "{message}");
}

#[test]
fn a_disk_tier_that_another_process_has_is_an_error() {
    let model = Tiny::new();
    let _other = DiskStore::open(model.path("kv"), 1 << 30).unwrap();
    model.assert_fails("--prompt w1 --disk-tier kv", "cannot use --disk-tier");
}

#[test]
fn a_host_tier_that_cannot_be_allocated_gives_its_cause_once() {
    // 16 TiB, in blocks so large that their number is allowed.
    let flags = "--prompt w1 --block-size 4096 --kv-blocks 2 --host-tier-mib 16777216";
    let output = Tiny::new().command(flags).output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(message.matches("cannot allocate blocks").count(), 1, "{message}");
}

//! One process prefills, and another decodes from its K and V.

use std::fs;
use std::process::Stdio;

use rstest::rstest;
use serde_json::{Value, json};

use crate::scheduling::{MAX_TOKENS, prompts, run_on};
use crate::tiny::{Tiny, cached, column, tokens};

#[rstest]
fn the_decoder_computes_only_the_last_token_of_each_prompt(
    #[values("", "--block-size 1", "--no-prefix-cache", "--max-batch 1 --kv-blocks 6")] flags: &str,
) {
    let model = Tiny::new();
    let prefilled = model.generate(&prompts(), &format!("--export-kv kv {flags}"));
    let decoded = run_on(&model, &prompts(), &format!("--import-kv kv {flags}"));
    assert_eq!(cached(&decoded), Vec::from_iter(prompts().iter().map(|prompt| prompt.len() - 1)));
    assert_eq!(decoded["computed_tokens"], prompts().len() * MAX_TOKENS);
    let firsts =
        column::<[u32; MAX_TOKENS]>(&decoded, "output_ids").into_iter().map(|ids| [ids[0]]);
    assert_eq!(column::<[u32; 1]>(&prefilled, "output_ids"), Vec::from_iter(firsts));
}

#[test]
fn pools_that_just_fit_the_longest_request_hand_over_all() {
    let model = Tiny::new();
    model.generate(&prompts(), "--export-kv kv --block-size 2 --kv-blocks 35");
    run_on(&model, &prompts(), "--import-kv kv --block-size 2 --kv-blocks 41");
}

#[test]
fn samples_fork_from_an_imported_prompt() {
    let (model, flags) = (Tiny::new(), "--n 3 --temperature 1 --max-tokens 4");
    let samples =
        |more| column::<Value>(&model.generate(&prompts(), &format!("{flags} {more}")), "samples");
    samples("--export-kv kv");
    assert_eq!(samples("--import-kv kv"), samples(""));
}

#[test]
#[cfg(target_os = "linux")]
fn a_pipe_does_as_well_as_a_file() {
    let model = Tiny::new();
    let flags = "--prompt w1 --prompt w2 --max-tokens 4";
    let mut prefiller = model.command(&format!("{flags} --export-kv /dev/stderr"));
    let mut prefiller = prefiller.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut decoder = model.command(&format!("{flags} --json --import-kv /dev/stdin"));
    let output = decoder.stdin(prefiller.stderr.take().unwrap()).output().unwrap();
    assert!(prefiller.wait().unwrap().success());
    let report = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(column::<Value>(&report, "text"), column::<Value>(&model.json(flags), "text"));
}

#[test]
fn a_damaged_block_is_computed_again() {
    let (model, prompts) = (Tiny::new(), [tokens(1, 40)]);
    model.generate(&prompts, "--export-kv kv");
    let mut bytes = fs::read(model.path("kv")).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    model.write("kv", bytes);
    assert_eq!(cached(&run_on(&model, &prompts, "--import-kv kv")), [0]);
}

#[test]
fn an_import_that_does_not_match_is_an_error_that_names_the_difference() {
    let model = Tiny::new();
    model.json("--prompt w1 --export-kv kv");
    model.assert_fails("--prompt w2 --import-kv kv", "another prompt for request 1");
    model.assert_fails("--prompt w1 --import-kv kv --block-size 8", "exporter's block_size");

    let (other, bytes) =
        (Tiny::with(json!({ "rope_theta": 501 })), fs::read(model.path("kv")).unwrap());
    other.write("kv", &bytes);
    other.assert_fails("--prompt w1 --import-kv kv", "exporter's fingerprint");
    for len in [0, bytes.len() - 1] {
        model.write("kv", &bytes[..len]);
        model.assert_fails("--prompt w1 --import-kv kv", "cannot read kv");
    }
    model.assert_fails("--prompt w1 --import-kv config.json", "cannot read config.json");
    model.assert_fails("--prompt w1 --export-kv absent/kv", "cannot write absent/kv");
}

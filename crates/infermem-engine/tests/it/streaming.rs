//! `--weight-budget-mib` changes what is loaded, and never a token.

use rstest::rstest;
use serde_json::{Value, json};

use crate::tiny::{Tiny, column, tokens};

const LAYERS: u64 = 6;
/// Four attention matrices, three for the MLP, and two norms.
const LAYER_BYTES: u64 = 2 * 128 * (128 + 64 + 64 + 128 + 3 * 448 + 2);

fn number(report: &Value, name: &str) -> u64 {
    report[name].as_u64().unwrap()
}

#[rstest]
fn streamed_weights_give_the_same_tokens_within_the_budget(#[values(true, false)] is_tied: bool) {
    let model = Tiny::with(json!({
        "num_hidden_layers": LAYERS, "hidden_size": 128, "intermediate_size": 448,
        "tie_word_embeddings": is_tied,
    }));
    let prompts = [tokens(1, 3), tokens(2, 1)];
    let whole = model.generate(&prompts, "--max-tokens 4");
    let weight_bytes = model.tensors.values().map(|(_, values)| 2 * values.len() as u64).sum();
    assert!(number(&whole, "weight_bytes_loaded") >= weight_bytes);
    assert!(number(&whole, "weight_bytes_peak") >= number(&whole, "weight_bytes_loaded"));

    // Four passes with two blocks load every layer each time, and one more ahead. With four they
    // load all in the first and then three a pass, and with a block for each, every layer once.
    for (mib, num_loads) in [(1, 4 * LAYERS + 1), (2, LAYERS + 3 * 3), (64, LAYERS)] {
        let report = model.generate(&prompts, &format!("--max-tokens 4 --weight-budget-mib {mib}"));
        assert_eq!(column::<Value>(&report, "output_ids"), column::<Value>(&whole, "output_ids"));
        assert!((2 * LAYER_BYTES..=mib << 20).contains(&number(&report, "weight_bytes_peak")));
        let loads = number(&report, "weight_bytes_loaded") / LAYER_BYTES;
        assert_eq!(loads, num_loads, "in {mib} MiB");
    }
}

#[test]
fn a_budget_too_small_for_one_layer_is_refused_with_the_size_needed() {
    let model = Tiny::with(json!({ "num_hidden_layers": 1, "intermediate_size": 8000 }));
    model.assert_fails("--prompt w1 --weight-budget-mib 1", "must be at least 2");
    model.assert_fails("--prompt w1 --weight-budget-mib 0", "--weight-budget-mib");
    let report = model.json("--prompt w1 --max-tokens 1 --weight-budget-mib 2");
    assert!((1 << 20..2 << 20).contains(&number(&report, "weight_bytes_peak")));
}

//! Each variety of Llama checkpoint gives the reference's tokens, or a clear refusal.

use std::fs;

use rstest::rstest;
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::reference;
use crate::tiny::{Tiny, column, tokens};

fn assert_matches_reference(model: &Tiny) {
    let prompt = tokens(1, 30);
    let expected = reference::generate(model, &prompt, 12);
    let report = model.generate(&[prompt], "--max-tokens 12");
    assert_eq!(column::<Vec<u32>>(&report, "output_ids"), [expected]);
}

fn llama3_scaling() -> Value {
    json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    })
}

#[rstest]
#[case::tied_embeddings(json!({ "tie_word_embeddings": true }))]
#[case::a_kv_head_for_each_query(json!({ "num_key_value_heads": null }))]
#[case::one_kv_head(json!({ "num_key_value_heads": 1 }))]
#[case::head_dim_64(json!({ "head_dim": 64 }))]
#[case::head_dim_70(json!({ "head_dim": 70 }))]
#[case::head_dim_128(json!({ "head_dim": 128 }))]
#[case::rope_parameters(json!({ "rope_theta": null, "rope_parameters": { "rope_theta": 30.0 } }))]
#[case::llama3_scaling(json!({ "head_dim": 16, "rope_scaling": llama3_scaling() }))]
#[case::llama3_parameters(json!({ "head_dim": 16, "rope_parameters": llama3_scaling() }))]
fn a_supported_configuration_gives_the_reference_tokens(#[case] changes: Value) {
    assert_matches_reference(&Tiny::with(changes));
}

#[test]
fn sharded_weights_give_the_reference_tokens() {
    let model = Tiny::new();
    model.shard();
    assert_matches_reference(&model);
}

#[rstest]
fn any_end_token_stops_a_request(#[values("config.json", "generation_config.json")] file: &str) {
    let (mut model, prompt) = (Tiny::new(), tokens(1, 30));
    let expected = reference::generate(&model, &prompt, 4);
    model.config["eos_token_id"] = json!([1000, expected[3]]);
    model.write(file, model.config.to_string());
    let report = model.generate(&[prompt], "");
    assert_eq!(column::<Vec<u32>>(&report, "output_ids"), [expected]);
    assert_eq!(column::<String>(&report, "finish_reason"), ["stop"]);
}

#[rstest]
#[case(json!({ "model_type": "qwen2" }), "model_type \"qwen2\" is not supported")]
#[case(json!({ "attention_bias": true }), "attention_bias = true is not supported")]
#[case(json!({ "hidden_act": "gelu" }), "hidden_act = \"gelu\" is not supported")]
#[case(json!({ "rope_scaling": { "type": "linear" } }), "rope scaling \"linear\" is not")]
#[case(json!({ "rope_parameters": { "rope_type": "yarn" } }), "rope scaling \"yarn\" is not")]
#[case(json!({ "rope_theta": 0 }), "rope_theta or its scaling is out of range")]
#[case(json!({ "num_key_value_heads": 3 }), "4 heads cannot share 3 KV heads")]
#[case(json!({ "num_attention_heads": 0 }), "num_attention_heads = 0 is out of range")]
#[case(json!({ "vocab_size": null }), "vocab_size is missing")]
#[case(json!({ "vocab_size": 50 }), "has shape [101, 24]; config.json implies [50, 24]")]
#[case(json!({ "num_hidden_layers": 3 }), "no tensor model.layers.2.")]
fn an_unsupported_configuration_is_refused(#[case] changes: Value, #[case] message: &str) {
    let mut model = Tiny::new();
    model.config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    model.write("config.json", model.config.to_string());
    model.assert_fails("--prompt w1", message);
}

#[test]
fn unsupported_or_damaged_weights_are_refused() {
    let mut model = Tiny::new();
    model.write_weights("model.safetensors", Dtype::F16, |_| true);
    model.assert_fails("--prompt w1", "is F16, and only BF16 weights are supported");

    model.tensors.insert("lm_head.bias".into(), model.tensors["model.norm.weight"].clone());
    model.write_weights("model.safetensors", Dtype::BF16, |_| true);
    model.assert_fails("--prompt w1", "biases (lm_head.bias)");

    let bytes = fs::read(model.path("model.safetensors")).unwrap();
    model.write("model.safetensors", &bytes[..bytes.len() - 1]);
    model.assert_fails("--prompt w1", "model.safetensors");

    model.write("model.safetensors.index.json", r#"{"weight_map": {"a": "../a"}}"#);
    model.assert_fails("--prompt w1", "\"../a\", which is not a file beside it");
}

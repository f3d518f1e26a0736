//! What is not understood is stated or refused.

use infermem_dtype::DType;
use rstest::rstest;
use serde_json::{Value, json};

use crate::{config, read};

#[rstest]
#[case("novel", json!({}), "family \"novel\" is not known")]
#[case("novel", json!({"sliding_window": 9}), "no layer is known to use it")]
#[case("llama", json!({"sliding_window": 9}), "no layer is known to use it")]
#[case("llama", json!({"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}), "have no window")]
#[case("llama", json!({"kv_lora_rank": 512}), "`kv_lora_rank`")]
#[case("llama", json!({"num_kv_shared_layers": 2}), "`num_kv_shared_layers`")]
#[case("llama", json!({"cross_attention_layers": [1]}), "`cross_attention_layers`")]
#[case("llama", json!({"multi_query": true}), "`multi_query`")]
#[case("qwen3", json!({"kv_compression_ratio": 4}), "`kv_compression_ratio`")]
#[case("hunyuan_v1_moe", json!({"use_cla": true}), "`use_cla`")]
#[case("llama", json!({"per_layer_config": {"1": {"skip": ["attention"]}}}), "`skip`")]
#[case("qwen2", json!({"num_key_value_heads": null, "kv_\u{1b}[2J\u{202e}": 1}), r"`kv_\u{1b}[2J\u{202e}`")]
#[case("minicpm3", json!({}), "keep the latent")]
#[case("voxtral", json!({"text_config": {"model_type": "llama"}}), "defaults of its own")]
#[case("llava", json!({"text_config": {"model_type": "llama"}}), "sizes or defaults of its own")]
#[case("llava", json!({"sliding_window": 9, "text_config": config("llama", json!({}))}), "`sliding_window`")]
#[case("mpt", json!({"attn_config": {"sliding_window_size": 9}}), "no layer is known to use it")]
#[case("mistral", json!({"use_sliding_window": false}), "may ignore that key")]
#[case("mpt", json!({"block_overrides": {"order": []}}), "`block_overrides`")]
#[case("minicpm", json!({"sparse_config": {"topk": 64}}), "`sparse_config`")]
#[case("llama", json!({"drop_attn_list": [1]}), "`drop_attn_list`")]
#[case("bailing_moe", json!({"layer_group_size": 2}), "`layer_group_size`")]
#[case("llama", json!({"v_head_dim": 32}), "64 and 32 wide")]
#[case("deepseek_v3", json!({"kv_lora_rank": null, "qk_nope_head_dim": 128}), "no latent")]
#[case("llama", json!({"hidden_size": 513}), "rounded down")]
#[case("llama", json!({"is_causal": false}), "not causal")]
#[case("gemma3_text", json!({"use_bidirectional_attention": true}), "not causal")]
#[case("deepseek_v3", json!({"architectures": ["ANextN"], "num_nextn_predict_layers": 1}), "a draft's")]
fn a_guess_is_stated(#[case] family: &str, #[case] changes: Value, #[case] guess: &str) {
    let assumptions = read(&config(family, changes)).unwrap().assumptions;
    assert!(assumptions.iter().any(|stated| stated.contains(guess)), "{assumptions:?}");
}

#[test]
fn keys_that_are_off_or_belong_elsewhere_are_no_guess() {
    let changes = json!({"use_cla": false, "cross_attention_layers": [], "use_cache": true,
                         "moe_shared_expert_size": 9, "rope_local_base_freq": 1e4,
                         "mlp_only_layers": [1], "embd_layer": {"crop_size": 9},
                         "attn_config": {"sliding_window_size": -1},
                         "gating_types": ["per_head"], "fuse_cross_entropy": true,
                         "use_bidirectional_attention": "vision"});
    assert_eq!(read(&config("llama", changes)).unwrap().assumptions, [""; 0]);
}

#[test]
fn a_dtype_that_is_not_named_is_noted_unless_the_caller_names_one() {
    let json = config("llama", json!({})).to_string();
    let model = config::read(&json, None).unwrap();
    assert_eq!((model.layout.dtype(), model.assumptions.len()), (DType::BF16, 0));
    assert!(model.notes[0].contains("names no dtype"));
    assert_eq!(config::read(&json, Some(DType::BF16)).unwrap().notes, [""; 0]);
}

#[rstest]
#[case("novel", json!({"ssm_state_size": 16}), "\"novel\" is not supported: `ssm_state_size`")]
#[case("rwkv6", json!({}), "\"rwkv6\" is not supported")]
#[case("bert", json!({}), "an encoder keeps no cache")]
#[case("novel", json!({"num_hidden_layers": null}), "\"novel\" is not supported: the config has no")]
#[case("whisper", json!({"encoder_layers": 4}), "no `decoder_layers`")]
#[case("llama", json!({"num_hidden_layers": 2e9}), "must be from 1 to 8192")]
#[case("llama", json!({"num_hidden_layers": 0}), "must be from 1 to 8192")]
#[case("llama", json!({"num_hidden_layers": "4"}), "`num_hidden_layers` is \"4\", but must be a whole")]
#[case("llama", json!({"head_dim": 1e30}), "from 0 to 2147483647")]
#[case("llama", json!({"num_attention_heads": 0}), "`num_attention_heads` is 0")]
#[case("llama", json!({"layer_types": ["full_attention"]}), "a list of the 4 layers")]
#[case("llama", json!({"num_hidden_layers": 1, "layer_types": ["novel"]}), "`layer_types` is \"novel\"")]
#[case("llama", json!({"num_hidden_layers": 1, "layer_types": ["mamba"]}), "`layer_types`")]
#[case("deepseek_v3", json!({"kv_lora_rank": 1e9}), "must be from 1 to 8192")]
#[case("gemma3_text", json!({"sliding_window_pattern": 0}), "at least 1")]
#[case("gemma3n_text", json!({"num_kv_shared_layers": 4}), "`num_kv_shared_layers` is 4")]
#[case("jamba", json!({"mamba_expand": 2e9, "mamba_d_state": 2e9}), "must be from 1 to")]
fn a_refusal_names_its_cause(#[case] family: &str, #[case] changes: Value, #[case] cause: &str) {
    let error = read(&config(family, changes)).unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
}

#[test]
fn what_is_not_json_or_nests_too_deep_is_refused() {
    for text in ["", "[]", "{", "{\"a\": NaNNaN}", &"{\"text_config\":".repeat(100_000)] {
        assert!(config::read(text, None).unwrap_err().to_string().contains("not a JSON object"));
    }
}

#[test]
fn no_value_of_any_key_causes_a_panic() {
    let families = "novel llama gemma4_text gemma3n_text llama4_text exaone4 deepseek_v4 glm_moe_dsa \
        jamba zamba nemotron_h kimi_linear minimax lfm2 nemotron-nas longcat_flash mimo_v2 whisper";
    let keys = "num_hidden_layers num_layers hidden_size num_attention_heads num_key_value_heads \
        head_dim v_head_dim sliding_window sliding_window_pattern layer_types attention_chunk_size \
        no_rope_layers kv_lora_rank index_head_dim index_topk_freq compress_ratios mamba_expand \
        mamba_d_conv mamba_d_state attn_layer_period hybrid_override_pattern linear_attn_config \
        conv_L_cache block_configs num_kv_shared_layers per_layer_config text_config";
    let values = json!([null, true, 0, 1, 3, -1, 0.5, i32::MAX, "", "M*-E", [], [0, 4, 0, 128],
                        [[]], {}, {"0": {"head_dim": 0}}, {"full_attn_layers": [0]}]);
    let (families, keys) = (Vec::from_iter(families.split(' ')), Vec::from_iter(keys.split(' ')));
    let (mut rng, mut num_read) = (fastrand::Rng::with_seed(14), 0);
    for _ in 0..2000 {
        let mut config = config(rng.choice(&families).unwrap(), json!({}));
        for _ in 0..3 {
            config[rng.choice(&keys).unwrap()] =
                rng.choice(values.as_array().unwrap()).unwrap().clone();
        }
        if let Ok(model) = read(&config) {
            let cost = model.layout.footprint(1000, 10).unwrap();
            assert!(cost.pool_bytes >= cost.ideal_bytes, "{config}");
            num_read += 1;
        }
    }
    assert!(num_read > 100, "{num_read}");
}

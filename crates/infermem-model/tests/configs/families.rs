//! What each family's layers keep. The figures are worked out from the families' shapes.

use infermem_dtype::DType;
use rstest::rstest;
use serde_json::{Value, json};

use crate::{config, read, spell};

#[rstest]
#[case("llama", json!({}), "F256 F256 F256 F256")]
#[case("llama", json!({"num_key_value_heads": null, "head_dim": 32.0}), "F512 F512 F512 F512")]
#[case("qwen3", json!({}), "F512 F512 F512 F512")]
#[case("falcon", json!({}), "F128 F128 F128 F128")]
#[case("falcon", json!({"new_decoder_architecture": true}), "F256 F256 F256 F256")]
#[case("gpt_bigcode", json!({}), "F128 F128 F128 F128")]
#[case("chatglm", json!({"multi_query_attention": false}), "F1024 F1024 F1024 F1024")]
#[case("chatglm", json!({}), "F1024 F1024 F1024 F1024")]
#[case("chatglm", json!({"multi_query_attention": true}), "F256 F256 F256 F256")]
#[case("deepseek_v2", json!({"use_mla": false, "v_head_dim": 32}), "F256 F256 F256 F256")]
#[case("deepseek_v2", json!({"kv_lora_rank": null, "qk_nope_head_dim": 0, "v_head_dim": 0}), "F256 F256 F256 F256")]
#[case("dbrx", json!({"attn_config": {"kv_n_heads": 4}}), "F512 F512 F512 F512")]
#[case("mpt", json!({"attn_config": {"attn_type": "multiquery_attention"}}), "F128 F128 F128 F128")]
#[case("deci", json!({"num_key_value_heads_per_layer": [4, 2, 1, 1]}), "F512 F256 F128 F128")]
#[case("nemotron-nas", json!({"num_hidden_layers": 3, "block_configs": [
    {"attention": {"n_heads_in_group": 8}}, {"attention": {"no_op": true}},
    {"attention": {"replace_with_linear": true}},
]}), "F128 - -")]
#[case("mistral", json!({}), "W256/4096 W256/4096 W256/4096 W256/4096")]
#[case("mistral", json!({"sliding_window": null}), "F256 F256 F256 F256")]
#[case("phi3", json!({"sliding_window": 64, "max_position_embeddings": 64}), "F256 F256 F256 F256")]
#[case("qwen2", json!({"sliding_window": 9, "max_window_layers": 1}), "F256 F256 F256 F256")]
#[case("qwen2", json!({"use_sliding_window": true, "max_window_layers": 3}), "F256 F256 F256 W256/4096")]
#[case("qwen3_moe", json!({"use_sliding_window": null}), "F256 F256 F256 F256")]
#[case("mistral", json!({"sliding_window": -1}), "F256 F256 F256 F256")]
#[case("mistral", json!({"sliding_window": "Infinity"}), "F256 F256 F256 F256")]
#[case("mistral", json!({"max_position_embeddings": 4096, "rope_scaling": {"factor": 2.0}}), "W256/4096 W256/4096 W256/4096 W256/4096")]
#[case("mistral", json!({"max_position_embeddings": 4096, "rope_scaling": {"factor": 2.0, "original_max_position_embeddings": 2048}}), "F256 F256 F256 F256")]
#[case("qwen2_moe", json!({"use_sliding_window": true, "max_window_layers": 2}), "W256/4096 F256 F256 F256")]
#[case("gemma2", json!({"sliding_window": 9}), "W1024/9 F1024 W1024/9 F1024")]
#[case("cohere2", json!({"sliding_window": 9}), "W256/9 W256/9 W256/9 F256")]
#[case("exaone4", json!({"sliding_window": 9, "sliding_window_pattern": "LLG"}), "W256/9 W256/9 F256 W256/9")]
#[case("llama4_text", json!({"no_rope_layers": [], "attention_chunk_size": 9}), "C512/9 C512/9 C512/9 F512")]
#[case("llama4_text", json!({"attention_chunk_size": null}), "F512 F512 F512 F512")]
#[case("mimo_v2_flash", json!({"hybrid_layer_pattern": [0, 1, 1, 0], "sliding_window": 9}), "F640 W1280/9 W1280/9 F640")]
#[case("gemma3n_text", json!({"num_hidden_layers": 7, "num_kv_shared_layers": 2, "head_dim": 1}), "W4/512 W4/512 W4/512 W4/512 F4 =3 =3")]
#[case("gemma4_text", json!({"attention_k_eq_v": true, "num_global_key_value_heads": 1, "global_head_dim": 8}), "W1024/512 W1024/512 W1024/512 F16")]
#[case("gemma4_text", json!({"per_layer_config": {"03": {"head_dim": 8}}}), "W1024/512 W1024/512 W1024/512 F32")]
#[case("deepseek_v3", json!({"num_nextn_predict_layers": 1}), "F576 F576 F576 F576")]
#[case("glm_moe_dsa", json!({"index_topk_pattern": "FSSF"}), "F704 F576 F576 F704")]
#[case("glm_moe_dsa", json!({"index_topk_freq": 2}), "F704 F704 F576 F704")]
#[case("longcat_flash", json!({"num_layers": 1}), "F576 F576")]
#[case("deepseek_v4", json!({"compress_ratios": [0, 4, 128, 4, 0], "num_nextn_predict_layers": 1}), "W512/128 W512/128+F160 W512/128+F4 W512/128+F160")]
#[case("mllama_text_model", json!({"cross_attention_layers": [1]}), "F256 X256 F256 F256")]
#[case("whisper", json!({"decoder_layers": 2}), "F256+X256 F256+X256")]
// 1,024 channels, each with 3 inputs and a state of 16.
#[case("jamba", json!({"attn_layer_period": 2, "attn_layer_offset": 1, "intermediate_size": 7}), "S19456 F256 S19456 F256")]
#[case("falcon_mamba", json!({"num_hidden_layers": 1, "expand": 16, "intermediate_size": 1024, "num_attention_heads": null, "num_key_value_heads": null}), "S19456")]
// Mamba 2 adds 3 inputs for each group's B and C.
#[case("bamba", json!({"attn_layer_indices": [2], "mamba_d_state": 16}), "S19552 S19552 F256 S19552")]
#[case("falcon_h1", json!({"num_hidden_layers": 1, "mamba_d_state": 16}), "F256+S19552")]
#[case("zamba2", json!({"num_hidden_layers": 2, "mamba_d_state": 16, "kv_channels": 64, "layers_block_type": ["mamba", "hybrid"]}), "S19552 F512+S19552")]
#[case("nemotron_h", json!({"hybrid_override_pattern": "M-*E", "mamba_num_heads": 16, "ssm_state_size": 16}), "S20224 - F512 -")]
#[case("granitemoehybrid", json!({"num_hidden_layers": 1, "layer_types": ["attention"], "mamba_d_state": 16}), "F256")]
// 3 × (2 × 16 + 32) × 128 inputs, and a state of 32 × 128 × 128.
#[case("qwen3_next", json!({}), "S548864 S548864 S548864 F1024")]
#[case("kimi_linear", json!({"head_dim": 72, "linear_attn_config": {"full_attn_layers": [1, 4], "num_heads": 2, "head_dim": 8}}), "F576 S272 S272 F576")]
#[case("minimax_m1", json!({"attn_type_list": [0, 0, 1, 0]}), "S32768 S32768 F256 S32768")]
#[case("lfm2", json!({"full_attn_idxs": [3]}), "S1024 S1024 S1024 F256")]
#[case("recurrent_gemma", json!({"attention_window_size": 9}), "S2048 S2048 W256/9 S2048")]
fn a_familys_layers_are_read_with_no_guess(
    #[case] family: &str,
    #[case] changes: Value,
    #[case] expected: &str,
) {
    let model = read(&config(family, changes)).unwrap();
    assert_eq!((spell(&model).as_str(), model.assumptions), (expected, vec![]));
}

#[test]
fn a_nested_language_model_takes_the_family_and_dtype_around_it() {
    let json = json!({"model_type": "gemma3", "dtype": "float16", "vision_config": {"head_dim": 1},
                      "text_config": {"num_hidden_layers": 6, "sliding_window": 9}});
    let model = config::read(&json.to_string(), None).unwrap();
    assert_eq!(spell(&model), "W2048/9 W2048/9 W2048/9 W2048/9 W2048/9 F2048");
    assert_eq!(
        (model.layout.dtype(), model.assumptions, model.notes),
        (DType::F16, vec![], vec![])
    );
    assert!(model.defaults.contains(&("num_key_value_heads", 4)), "{:?}", model.defaults);
}

#[test]
fn pythons_infinity_and_nan_are_read_and_strings_are_left_alone() {
    let json = r#"{"a": "\\", "b": [NaN, -Infinity, Infinity], "model_type": "\" NaN",
                   "n_layer": 1, "n_head": 1, "n_embd": 8}"#;
    assert_eq!(config::read(json, None).unwrap().family.unwrap(), "\" NaN");
}

#[test]
fn an_8_bit_cache_leaves_the_states_as_they_are() {
    let json = config("falcon_h1", json!({"dtype": "bfloat16", "mamba_d_state": 16})).to_string();
    let cost = config::read(&json, Some(DType::F8E4M3Fn)).unwrap().layout.footprint(1, 0).unwrap();
    assert_eq!(cost.full_bytes_per_token, 4 * 256);
    assert_eq!(cost.state_bytes_per_sequence, 4 * (2 * 3 * (1024 + 32) + 4 * 1024 * 16));
}

#[test]
fn shards_divide_a_mamba_state_and_repeat_its_one_group() {
    let layout = read(&config("falcon_h1", json!({"mamba_d_state": 16}))).unwrap().layout;
    let cost = layout.shard(4).unwrap().footprint(1, 0).unwrap();
    assert_eq!(cost.state_elements_per_sequence, 4 * (3 * (256 + 32) + 256 * 16));
}

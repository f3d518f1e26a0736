//! Configs with the keys and sizes of well-known model families.

#![expect(deprecated, reason = "`from_hf_config` must keep its released layouts")]

use infermem::{DType, KvLayout, Layer};
use rstest::rstest;
use serde_json::{Value, json};

/// Four layers of eight heads of 64, in bf16, with `changes` on top.
fn config(changes: Value) -> Value {
    let mut config = json!({
        "num_hidden_layers": 4, "hidden_size": 512, "num_attention_heads": 8, "torch_dtype": "bfloat16",
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn layout(num_kv_heads: usize, head_dim: usize) -> KvLayout {
    KvLayout::new(4, num_kv_heads, head_dim, DType::BF16)
}

const FULL: Layer = Layer::Full;
const WINDOW: Layer = Layer::Window { window_tokens: 128 };
const MAMBA: Layer = Layer::Recurrent { state_bytes: 1024 * 3 * 2 + 1024 * 16 * 4 };
const DELTA: Layer = Layer::Recurrent { state_bytes: (2 * 64 + 64) * 3 * 2 + 4 * 32 * 16 * 4 };

#[rstest]
#[case::plain(json!({}), layout(8, 64))]
#[case::llama(json!({"num_key_value_heads": 2, "head_dim": null}), layout(2, 64))]
#[case::qwen3(json!({"head_dim": 128.0, "dtype": "float16"}), layout(8, 128).with_dtype(DType::F16))]
#[case::falcon(json!({"multi_query": true, "num_kv_heads": 8}), layout(1, 64))]
#[case::falcon_40b(json!({"multi_query": true, "new_decoder_architecture": true, "num_kv_heads": 2}), layout(2, 64))]
#[case::deepseek(json!({"kv_lora_rank": 512, "qk_rope_head_dim": 64, "v_head_dim": 128}), KvLayout::mla(4, 576, DType::BF16))]
#[case::unknown_pattern(json!({"sliding_window": 128}), layout(8, 64))]
#[case::mistral(json!({"model_type": "mistral", "sliding_window": 128}), layout(8, 64).with_layers([WINDOW]))]
#[case::window_never_reached(json!({"model_type": "phi3", "sliding_window": 128, "max_position_embeddings": 128}), layout(8, 64))]
#[case::qwen2(json!({"sliding_window": 128, "use_sliding_window": false}), layout(8, 64))]
#[case::qwen2_sliding(
    json!({"sliding_window": 128, "use_sliding_window": true, "max_window_layers": 3}),
    layout(8, 64).with_layers([FULL, FULL, FULL, WINDOW]),
)]
#[case::gemma2(json!({"model_type": "gemma2", "sliding_window": 128}), layout(8, 256).with_layers([WINDOW, FULL]))]
#[case::layer_types(
    json!({"sliding_window": 128, "layer_types": ["full_attention", "sliding_attention", "sliding_attention", "full_attention"]}),
    layout(8, 64).with_layers([FULL, WINDOW, WINDOW]),
)]
#[case::mamba(
    json!({"model_type": "mamba", "state_size": 16, "conv_kernel": 4, "intermediate_size": 1024}),
    layout(1, 1).with_layers([MAMBA]),
)]
#[case::jamba(
    json!({"model_type": "jamba", "mamba_d_state": 16, "mamba_d_conv": 4, "mamba_expand": 2, "attn_layer_period": 4, "attn_layer_offset": 1}),
    layout(8, 64).with_layers([MAMBA, FULL, MAMBA]),
)]
#[case::qwen3_next(
    json!({
        "model_type": "qwen3_next", "linear_num_key_heads": 2, "linear_key_head_dim": 32,
        "linear_num_value_heads": 4, "linear_value_head_dim": 16, "linear_conv_kernel_dim": 4,
    }),
    layout(8, 64).with_layers([DELTA, DELTA, DELTA, FULL]),
)]
fn a_config_gives_its_models_layout(#[case] changes: Value, #[case] expected: KvLayout) {
    assert_eq!(KvLayout::from_hf_config(&config(changes).to_string()).unwrap(), expected);
}

/// Blocks may be stored under these layouts, so they stay, though the models need less.
#[rstest]
#[case::chunks(json!({"model_type": "llama4_text", "head_dim": 64, "attention_chunk_size": 128}))]
#[case::windows(json!({"model_type": "phimoe", "sliding_window": 128}))]
#[case::fewer_heads(json!({"model_type": "gpt_bigcode"}))]
#[case::encoder(json!({"model_type": "bert"}))]
fn a_layout_that_is_too_large_stays(#[case] changes: Value) {
    assert_eq!(KvLayout::from_hf_config(&config(changes).to_string()).unwrap(), layout(8, 64));
}

#[rstest]
#[case(json!({"model_type": "llama", "multi_query": true}), layout(1, 64))]
#[case(
    json!({"model_type": "llama", "kv_lora_rank": 8, "qk_rope_head_dim": 8}),
    KvLayout::mla(4, 16, DType::BF16).with_layers([Layer::Full]),
)]
fn a_guess_does_not_overrule_a_key(#[case] changes: Value, #[case] expected: KvLayout) {
    assert_eq!(KvLayout::from_hf_config(&config(changes).to_string()).unwrap(), expected);
}

#[rstest]
#[case::default_head(json!({"model_type": "qwen3", "num_key_value_heads": 8}), 4 * 4096, 0)]
#[case::two_attentions(json!({"model_type": "longcat_flash", "num_layers": 4, "kv_lora_rank": 8, "qk_rope_head_dim": 8}), 8 * 32, 0)]
#[case::other_windows(
    json!({"model_type": "qwen2_moe", "num_key_value_heads": 8, "sliding_window": 128, "use_sliding_window": true, "max_window_layers": 2}),
    3 * 2048, 0,
)]
#[case::states(json!({"model_type": "minimax_m1", "attn_type_list": [0, 0, 0, 1]}), 2048, 3 * 8 * 64 * 64)]
fn a_layout_that_would_be_too_small_is_corrected(
    #[case] changes: Value,
    #[case] bytes_per_token: usize,
    #[case] state_elements: usize,
) {
    let layout = KvLayout::from_hf_config(&config(changes).to_string()).unwrap();
    assert_eq!(layout.bytes_per_token().unwrap(), bytes_per_token);
    assert_eq!(layout.footprint(1, 0).unwrap().state_elements_per_sequence, state_elements);
}

#[test]
fn older_spellings_and_nested_language_models_are_read() {
    let gpt2 =
        KvLayout::from_hf_config("\u{feff}{\"n_layer\": 12, \"n_head\": 12, \"n_embd\": 768}\r\n");
    assert_eq!(gpt2.unwrap(), KvLayout::new(12, 12, 64, DType::F32));
    let nested = json!({"dtype": "bfloat16", "text_config": config(json!({"torch_dtype": null}))});
    assert_eq!(KvLayout::from_hf_config(&nested.to_string()).unwrap(), layout(8, 64));
}

#[rstest]
#[case(json!({"num_attention_heads": null}), "the config has no `num_attention_heads`")]
#[case(json!({"num_attention_heads": 0}), "the number of KV heads is 0")]
#[case(json!({"num_hidden_layers": 2e9}), "the number of layers is 2000000000")]
#[case(json!({"num_key_value_heads": [1, 2]}), "`num_key_value_heads` is [1,2]")]
#[case(json!({"torch_dtype": "int3"}), "`torch_dtype` is \"int3\"")]
#[case(json!({"layer_types": ["conv", "conv", "conv", "conv"]}), "`layer_types` is \"conv\"")]
#[case(json!({"layer_types": ["full_attention"]}), "`layer_types` is [")]
#[case(json!({"hybrid_override_pattern": "M-M*"}), "`hybrid_override_pattern`")]
#[case(json!({"model_type": "mamba2", "state_size": 128}), "`model_type` is \"mamba2\"")]
#[case(json!({"model_type": "novel", "ssm_state_size": 16}), "`ssm_state_size`")]
#[case(json!({"v_head_dim": 32}), "`v_head_dim` is 32")]
fn what_is_not_understood_is_named_rather_than_guessed(
    #[case] changes: Value,
    #[case] cause: &str,
) {
    let error = KvLayout::from_hf_config(&config(changes).to_string()).unwrap_err();
    assert!(error.to_string().contains(cause), "{error}");
}

#[test]
fn text_that_is_not_a_json_object_is_refused() {
    for text in ["", "[]", "{", &"{\"a\":".repeat(100_000)] {
        assert!(
            KvLayout::from_hf_config(text).unwrap_err().to_string().contains("not a JSON object")
        );
    }
}

//! `infermem model`, run as a user runs it.

use std::fs::File;

use rstest::rstest;
use serde_json::{Value, json};

use crate::folder::{Folder, outputs};

/// Two full layers and two with a window, each with 4 KV heads of 64.
fn config() -> Value {
    json!({"model_type": "gpt_oss", "num_hidden_layers": 4, "num_key_value_heads": 4,
           "head_dim": 64, "sliding_window": 128, "dtype": "bfloat16"})
}

fn with(config: &Value) -> Folder {
    Folder::new().with("config.json", config.to_string())
}

#[rstest]
fn a_file_a_folder_and_standard_input_give_the_figures(
    #[values("config.json", ".", "-")] path: &str,
) {
    let folder = with(&config());
    let mut command = folder.command(&format!("model {path} --context-tokens 1k --json"));
    command.stdin(File::open(folder.path("config.json")).unwrap());
    let found: Value = serde_json::from_str(&outputs(&mut command, 0).0).unwrap();
    let expected = json!({
        "full_bytes_per_token": 2048, "window_bytes_per_token": 2048, "chunked_bytes_per_token": 0,
        "state_elements_per_sequence": 0, "block_size": 16, "assumptions": [],
        "ideal_bytes_per_sequence": 2048 * (1000 + 128),
        // 63 blocks hold the sequence, and a window may straddle 9.
        "pool_bytes_per_sequence": 2048 * 16 * (63 + 9),
    });
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&found[field], value, "{field}");
    }
}

#[rstest]
#[case("--kv-dtype auto", 2048)]
#[case("--kv-dtype BF16", 2048)]
#[case("--kv-dtype torch.float32", 4096)]
#[case("--kv-dtype fp8_e4m3", 1024)]
#[case("--tensor-parallel 2", 1024)]
#[case("--tensor-parallel 8 --kv-dtype fp8", 256)]
fn a_token_costs_less_in_fewer_bits_or_on_more_devices(#[case] flags: &str, #[case] bytes: usize) {
    assert_eq!(with(&config()).json(&format!("model . {flags}"))["full_bytes_per_token"], bytes);
}

#[test]
fn cross_attention_counts_the_encoders_tokens() {
    let whisper = json!({"model_type": "whisper", "max_source_positions": 1500,
                         "max_target_positions": 448, "dtype": "float16"});
    let ideal = |arguments| with(&whisper).json(arguments)["ideal_bytes_per_sequence"].clone();
    assert_eq!(ideal("model ."), 4 * 2 * 384 * 2 * (448 + 1500));
    assert_eq!(ideal("model . --encoder-tokens 2"), 4 * 2 * 384 * 2 * (448 + 2));
}

#[test]
fn the_text_says_what_layers_keep_and_echoes_no_control_character() {
    let mut config = config();
    config["kv_\u{1b}[2J\n"] = true.into();
    let text = with(&config).text("model .");
    for line in [
        "gpt_oss: 4 layers, K and V in bfloat16",
        "     2  K and V for the last 128 tokens  2.0 KiB a token",
        r"  - `kv_\u{1b}[2J\n` may change the cache, and is taken not to",
    ] {
        assert!(text.lines().any(|found| found == line), "no {line} in {text}");
    }
}

#[rstest]
#[case("model missing.json", 1, "cannot read missing.json")]
#[case("model . --tensor-parallel 3", 1, "--tensor-parallel: 4 KV heads cannot be spread")]
#[case("model . --tensor-parallel 0", 1, "--tensor-parallel")]
#[case("model . --context-tokens 0", 1, "the context is 0")]
#[case("model . --context-tokens 9T", 1, "must be from 1 to")]
#[case("model . --kv-dtype int4", 2, "expected auto, bfloat16")]
fn a_refusal_names_its_cause(#[case] arguments: &str, #[case] code: i32, #[case] cause: &str) {
    let (_, error) = outputs(&mut with(&config()).command(arguments), code);
    assert!(error.contains(cause), "{error}");
}

#[test]
fn a_replay_says_when_its_capacity_rests_on_a_guess() {
    let mut config = config();
    config["kv_sharing"] = 2.into();
    let arguments = "replay --model-config . --capacity-tokens 2MiB --prompts-only --json";
    let (report, caveats) = outputs(&mut with(&config).command(arguments), 0);
    assert!(caveats.contains("`kv_sharing`"), "{caveats}");
    assert_eq!(serde_json::from_str::<Value>(&report).unwrap()["capacity_tokens"], 1024);
}

//! `-v` and `RUST_LOG`.

use rstest::rstest;

use crate::tiny::Tiny;

#[rstest]
#[case("", "", &[])]
#[case("-v", "", &["looked up a prompt", "recorded graphs"])]
#[case("", "debug", &["looked up a prompt", "recorded graphs"])]
#[case("", "infermem_kv=debug", &["looked up a prompt"])]
#[case("-v", "infermem_kv=off", &["recorded graphs"])]
#[case("", "infermem=loud", &["ignored RUST_LOG"])]
fn the_flag_and_the_variable_choose_the_lines(
    #[case] flag: &str,
    #[case] variable: &str,
    #[case] expected: &[&str],
) {
    let model = Tiny::new();
    model.write("requests.jsonl", r#"{"prompt_ids": [1, 2], "max_tokens": 1}"#);
    let mut command =
        model.command(&format!("--requests requests.jsonl --kv-blocks 4 --json {flag}"));
    let output = command.env("RUST_LOG", variable).output().unwrap();
    serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    for words in ["looked up a prompt", "recorded graphs", "ignored RUST_LOG"] {
        assert_eq!(log.contains(words), expected.contains(&words), "{words}: {log}");
    }
}

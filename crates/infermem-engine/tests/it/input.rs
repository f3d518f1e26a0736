//! Flags, request files and output.

use rstest::rstest;
use serde_json::json;

use crate::reference;
use crate::tiny::{Tiny, column};

#[test]
fn text_is_used_as_given_and_answers_keep_the_input_order() {
    let model = Tiny::new();
    model.write(
        "requests.jsonl",
        "\u{feff}{\"prompt\": \"w5 w6 w7\", \"note\": 1}\r\n\r\n  \n{\"prompt_ids\": [8, 9]}",
    );
    let report = model.json("--requests requests.jsonl --prompt w3 --prompt w4 --max-tokens 2");
    let expected =
        [&[3][..], &[4], &[5, 6, 7], &[8, 9]].map(|prompt| reference::generate(&model, prompt, 2));
    assert_eq!(column::<Vec<u32>>(&report, "output_ids"), expected);
    let texts = expected.map(|ids| format!("w{} w{}", ids[0], ids[1]));
    assert_eq!(column::<String>(&report, "text"), texts);
    assert_eq!(column::<String>(&report, "finish_reason"), ["length"; 4]);
    assert!(column::<f64>(&report, "ttft_ms").iter().all(|&ms| ms > 0.0));
}

#[test]
fn with_no_prompts_it_answers_questions_that_share_a_system_prompt() {
    let model = Tiny::with(json!({ "max_position_embeddings": 1024 }));
    let output = model.command("--max-tokens 2").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.contains("> Where does the ferry leave from?"), "{text}");
    assert!(text.contains("The cache saved") && !text.contains("saved 0 "), "{text}");
}

#[rstest]
#[case(br#"{"prompt": "w1""#, "EOF while parsing an object at column 15")]
#[case(br#"{"text": "w1"}"#, "expected an object with \"prompt\" or \"prompt_ids\"")]
#[case(b"[1, 2]", "expected an object with")]
#[case(br#"{"prompt": 1}"#, "prompt is invalid")]
#[case(br#"{"prompt_ids": [-1]}"#, "prompt_ids is invalid")]
#[case(br#"{"prompt": "w1", "max_tokens": 0}"#, "max_tokens is invalid")]
#[case(b"{\"prompt\": \"caf\xe9\"}", "UTF-8")]
#[case(br#"{"prompt": ""}"#, "the prompt is empty")]
#[case(br#"{"prompt_ids": []}"#, "the prompt is empty")]
#[case(br#"{"prompt_ids": [1, 101]}"#, "token id 101 is outside the vocabulary of 101")]
#[case(br#"{"prompt": "w1", "max_tokens": 256}"#, "exceed the model's context of 256")]
#[case(br#"{"prompt": "w1", "max_tokens": 18446744073709551615}"#, "exceed the model's context")]
fn a_bad_request_is_named_by_file_line_and_cause(#[case] line: &[u8], #[case] cause: &str) {
    let model = Tiny::new();
    model.write("requests.jsonl", [b"{\"prompt\": \"w1\"}\n\n", line].concat());
    model.assert_fails("--requests requests.jsonl", "requests.jsonl, line 3: ");
    model.assert_fails("--requests requests.jsonl", cause);
}

#[test]
fn requests_that_would_not_fit_in_memory_are_refused() {
    let model = Tiny::new();
    model.write("long.jsonl", json!({ "prompt": "w1 ".repeat(1_400_000) }).to_string());
    model.assert_fails("--requests long.jsonl", "long.jsonl, line 1: it is longer than 4 MiB");
    model.write("many.jsonl", "{\"prompt\": \"w1\"}\n".repeat(1025));
    model.assert_fails("--requests many.jsonl --n 1024", "line 1025: the requests times --n");
    #[cfg(unix)]
    model.assert_fails("--requests /dev/zero", "/dev/zero is longer than 64 MiB");
}

#[rstest]
#[case("--requests absent.jsonl", "cannot read absent.jsonl")]
#[case("--requests empty.jsonl", "empty.jsonl has no requests")]
#[case("--block-size 0", "--block-size")]
#[case("--max-batch 0", "--max-batch")]
#[case("--n 0", "0 is not in 1..=1024")]
#[case("--n 1000000000", "1000000000 is not in 1..=1024")]
#[case("--temperature -0.5", "'--temperature <T>': expected a finite number, 0 or more")]
#[case("--temperature NaN", "expected a finite number")]
#[case("--temperature inf", "expected a finite number")]
#[case("--temperature warm", "expected a finite number")]
#[case("--seed -1", "invalid value '-1' for '--seed <N>'")]
#[case("--profile --n 2", "cannot be used with '--n <N>'")]
#[case("--profile --max-tokens 1", "--max-tokens")]
fn a_bad_flag_is_an_error(#[case] flags: &str, #[case] message: &str) {
    let model = Tiny::new();
    model.write("empty.jsonl", "\n");
    model.assert_fails(flags, message);
}

#[rstest]
fn a_closed_pipe_is_not_an_error(#[values("", "--json")] flags: &str) {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let model = Tiny::new();
    let output = model.command(flags).args(["--prompt", "w1"]).stdout(writer).output().unwrap();
    assert!(output.status.success());
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
}

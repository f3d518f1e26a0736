//! The forms that carry text.

use rstest::rstest;
use serde_json::{Value, json};

use super::{assert_refused, assert_says, lengths, lines, read, seconds};

/// The lengths of requests, with every shared token seen.
fn exact(records: impl IntoIterator<Item = Value>) -> Vec<[usize; 3]> {
    lengths(&read(lines(records), "--block-size 1"))
}

fn said(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

#[test]
fn four_bytes_are_a_token_however_they_are_escaped() {
    let log = r#"{"prompt": "éééé1234x"} {"prompt": ["\u00e9\u00e9éé1234yyyyy", "\ud83d"]}"#;
    let trace = read(log, "--block-size 1");
    assert_eq!(lengths(&trace), [[4, 0, 1], [5, 3, 1], [1, 0, 1]]);
    assert_says(&trace, "an estimate, at 4 bytes");
    assert_says(&trace, "For 3 requests the log has no output length");
}

#[test]
fn a_later_turn_starts_with_the_earlier_prompt_in_any_wrapping() {
    let (system, question) = (said("system", "s".repeat(400)), "q".repeat(200));
    let parts =
        json!([{"type": "text", "text": question[..50]}, {"type": "text", "text": question[50..]}]);
    let later = [
        system.clone(),
        said("user", parts),
        said("assistant", "a".repeat(80)),
        said("user", "more"),
    ];
    let found = exact([
        json!({"messages": [system, said("user", &*question)]}),
        json!({"custom_id": "1", "url": "/v1/chat/completions", "body": {"messages": later}}),
        json!({"request": {"input": later[1..], "instructions": "s".repeat(400)}}),
    ]);
    // The roles add 31 bytes to the first, and 52 to the others.
    assert_eq!(found, [[158, 0, 1], [184, 157, 1], [184, 184, 1]]);
}

#[test]
fn tools_come_first_and_calls_count() {
    let chat = |tool: &str, arguments: &str| {
        let tools = json!([{"function": {"description": "d".repeat(400), "name": tool}}]);
        let call = json!({"role": "assistant", "content": null, "tool_calls": [{"arguments": arguments.repeat(400)}]});
        json!({"tools": tools, "messages": [said("user", "q".repeat(400)), call]})
    };
    let found = exact([chat("a", "x"), chat("b", "x"), chat("a", "y")]);
    assert_eq!(
        Vec::from_iter(found.iter().map(|[input, shared, _]| [input / 100, shared / 100])),
        [[3, 0], [3, 1], [3, 2]]
    );
}

#[test]
fn an_image_has_a_fixed_length_and_is_shared_only_with_itself() {
    let chat = |url: String| json!({"messages": [said("user", json!([{"type": "image_url", "image_url": {"url": url}}]))]});
    let found = exact(["A".repeat(90_000), "A".repeat(90_001), "A".repeat(90_000)].map(chat));
    assert_eq!(found, [[1030, 0, 1], [1030, 2, 1], [1030, 1030, 1]]);
}

#[rstest]
#[case(json!({"max_tokens": "90"}), 90)]
#[case(json!({"max_tokens": -1}), 1)]
#[case(json!({"max_tokens": null, "max_completion_tokens": 80}), 80)]
#[case(json!({"max_tokens": 90, "usage": {"completion_tokens": 7}}), 7)]
#[case(json!({"max_tokens": 90, "response": {"body": {"usage": {"output_tokens": 6}}}}), 6)]
#[case(json!({"max_tokens": 90, "output_token_ids": [5, 5, 5]}), 3)]
#[case(json!({"max_tokens": 90, "output": "eight by"}), 2)]
fn the_outputs_length_is_the_best_that_the_log_has(
    #[case] mut request: Value,
    #[case] expected: usize,
) {
    request["prompt"] = json!("text");
    assert_eq!(exact([request]), [[1, 0, expected]]);
}

#[test]
fn a_model_or_a_salt_keeps_prompts_apart_and_no_text_is_repeated() {
    let names = [("secret-a", ""), ("secret-b", ""), ("secret-a", "secret"), ("secret-a", "")];
    let log = lines(
        names.map(|(model, salt)| json!({"model": model, "cache_salt": salt, "prompt": "secret"})),
    );
    let trace = read(log, "");
    assert_eq!(lengths(&trace), [[2, 0, 1], [2, 0, 1], [2, 0, 1], [2, 2, 1]]);
    assert!(!format!("{trace} {}", json!(trace)).contains("secret"));
}

#[test]
fn a_prompt_of_numbers_in_quotes_is_token_ids() {
    let prompts = [json!([1, 2, 3]), json!(["1", "2", "4"]), json!([[1, 5], [1, 2]])];
    let found = exact(prompts.map(|prompt| json!({"prompt": prompt})));
    assert_eq!(found, [[3, 0, 1], [3, 2, 1], [2, 1, 1], [2, 2, 1]]);
}

#[test]
fn lmcaches_times_are_in_microseconds() {
    let trace =
        read(lines([0, 2_000_000].map(|time| json!({"timestamp": time, "input": "text"}))), "");
    assert_eq!(seconds(&trace), [0.0, 2.0]);
}

#[test]
fn each_of_sharegpts_answers_is_a_request() {
    let turn = |(from, len): (&str, usize)| json!({"from": from, "value": "x".repeat(len)});
    let turns = [("gpt", 3), ("human", 43), ("gpt", 20), ("human", 11), ("gpt", 8), ("human", 3)];
    let log = json!([{"id": "a", "conversations": turns.map(turn)}, {"conversations": []}]);
    let trace = read(format!("{log:#}"), "--block-size 1");
    // A user's role adds 8 bytes, and the assistant's 13.
    assert_eq!(lengths(&trace), [[20, 0, 5], [33, 20, 2], [41, 33, 1]]);
    assert_says(&trace, "Warning: Each turn directly follows");
}

#[test]
fn an_empty_prompt_is_left_out_with_a_warning() {
    let trace = read(r#"{"prompt": ""} {"messages": []} {"prompt": []} {"prompt": "a"}"#, "");
    assert_says(&trace, "leaves out 3 requests");
    assert_refused(r#"{"prompt_ids": []}"#, "", "no request has a prompt");
    assert_refused(r#"{"prompt": 5}"#, "", "`prompt` must be text or token ids, not 5");
}

#[test]
fn a_system_prompt_counts_beside_a_plain_text_too() {
    let system = "Be brief. ".repeat(100);
    for (field, prompt) in [("instructions", "input"), ("system", "prompt")] {
        let log = |questions: [Value; 2]| {
            lines(questions.map(|question| json!({ field: system, prompt: question })))
        };
        let plain = read(log(["a", "b"].map(|text| json!(text))), "");
        let turns = log(["a", "b"].map(|text| json!([{ "role": "user", "content": text }])));
        assert_eq!(lengths(&plain), lengths(&read(turns, "")));
        assert_eq!(lengths(&plain)[1][1], 240);
    }
}

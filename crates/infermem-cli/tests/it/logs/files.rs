//! However a log was saved, and however it was damaged.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use rstest::rstest;
use serde_json::{Value, json};

use super::{MOONCAKE, assert_refused, assert_says, lengths, read, read_path, seconds};
use crate::folder::Folder;

const LENGTHS: [[usize; 3]; 3] = [[1100, 0, 100], [1200, 1024, 100], [1100, 1100, 100]];

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn array() -> Value {
    MOONCAKE.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect()
}

/// With a prefix for each id.
fn with_ids(prefix: &str, quote: &str) -> String {
    let ids = |last| [7, 8, last].map(|id| format!("{quote}{prefix}{id}{quote}")).join(",");
    MOONCAKE.replace("7, 8, 9", &ids(9)).replace("7, 8, 10", &ids(1))
}

#[rstest]
#[case::plain(MOONCAKE.into())]
#[case::gzip(gzip(MOONCAKE))]
#[case::windows(format!("\u{feff}{}", MOONCAKE.replace('\n', "\r\n\r\n")).into())]
#[case::joined_with_cat(MOONCAKE.replace('{', "\u{feff}{").into())]
#[case::utf16(format!("\u{feff}{MOONCAKE}").encode_utf16().flat_map(u16::to_le_bytes).collect())]
#[case::old_mac(MOONCAKE.replace('\n', "\r").into())]
#[case::no_final_newline(MOONCAKE.trim_end().into())]
#[case::floats(MOONCAKE.replace(',', ".0,").into())]
#[case::strings(with_ids("", "\"").replace(": 1100", ": \"1100\"").replace("1000", "\"1e3\"").into())]
#[case::hex_ids(with_ids("0xabc", "\"").into())]
#[case::negative_ids(with_ids("-", "").into())]
#[case::long_ids(with_ids(&"9".repeat(76), "").into())]
#[case::long_float_ids(with_ids(&"9".repeat(18), "").replace("8,", "8.0,").into())]
#[case::extra_field(MOONCAKE.replace('{', r#"{"messages": {"a\"}": "[\\\ud83d"}, "#).into())]
#[case::out_of_order(MOONCAKE.lines().cycle().skip(1).take(3).collect::<Vec<_>>().join("\n").into())]
#[case::array(array().to_string().into())]
#[case::indented_array(format!("{:#}", array()).into())]
#[case::indented_objects(format!("{:#}\n{:#}{:#}", array()[0], array()[1], array()[2]).into())]
fn a_log_reads_the_same_however_it_was_saved(#[case] saved: Vec<u8>) {
    let trace = read(saved, "--trace-block-size 512");
    assert_eq!((lengths(&trace), seconds(&trace)), (LENGTHS.into(), vec![0.0, 1.0, 2.0]));
}

#[rstest]
#[case("\"timestamp\": 1000, ", "", "this request has no time")]
#[case("1000, \"in", "-1, \"in", "`timestamp` must be a number from 0 on, or a time like")]
#[case("1200", "\"1,200\"", "`input_length` must be a whole number from 1 to 16777216, not \"1,2")]
#[case("1200", "\"2.000\"", "`input_length` must be a whole number")]
#[case("1200", "1e15", "`input_length` must be a whole number")]
#[case("1200", "NaN", "expected value (column 37), at \"NaN, ")]
#[case("1200", "1200, \"input_length\": 1", "duplicate field `input_length`")]
#[case("1200", "2000", "2000 tokens cannot have 3 `hash_ids`, since in the requests before an id")]
#[case("10]", "10.5]", "`hash_ids` must be whole numbers, not 10.5")]
#[case("10]", "1.2e19]", "`hash_ids` must be whole numbers, not 1.2e19")]
#[case("[7, 8, 10]", "null", "missing field `hash_ids`")]
#[case("10]}", "10", "expected `,` or `]` (")]
#[case("hash_ids\": [7, 8, 10]}", "has", "EOF while parsing a string")]
#[case("hash_ids\": [7, 8, 10]}", "prompt\": \"a\"}", "the log so far is in Mooncake's form")]
fn a_malformed_line_is_named_with_its_cause(
    #[case] from: &str,
    #[case] to: &str,
    #[case] cause: &str,
) {
    for line_end in ["\n", "\r\n", "\r"] {
        let log = MOONCAKE.replace(from, to).replace('\n', line_end);
        assert_refused(log, "", &format!(", line 2: {cause}"));
    }
}

#[test]
fn a_fault_in_an_array_is_named_by_its_item() {
    let mut array = array();
    array[2]["output_length"] = json!(-1);
    assert_refused(array.to_string(), "", "line 1, item 3: `output_length` must be");
    assert_refused(format!("{array:#}"), "", "line 22, item 3: `output_length` must be");
}

#[test]
fn an_empty_or_cut_off_file_is_an_error() {
    assert_refused("\n", "", "has no requests");
    assert_refused("[]", "", "has no requests");
    assert_refused(&gzip(MOONCAKE)[..40], "", ", line ");
    assert_refused(array().to_string().trim_end_matches(']'), "", "ends inside its array");
    assert_refused(&MOONCAKE[..MOONCAKE.len() - 2], "", "line 3: EOF while parsing an object");
}

#[rstest]
#[case(r#"{"question": 1}"#)]
#[case(r#"{"input": 100, "output": 20}"#)]
#[case(r#"{"instruction": "Translate", "input": "Hello"}"#)]
#[case("TIMESTAMP,ContextTokens\n1,2")]
#[case("[[1, 2]]")]
#[case("\0\0")]
fn a_form_that_is_not_known_gets_a_list_of_those_that_are(#[case] log: &str) {
    for form in ["Mooncake", "Dynamo", "kv-cache-tester", "prompt_ids", "OpenAI", "ShareGPT"] {
        assert_refused(log, "", form);
    }
}

#[test]
fn deep_nesting_is_refused() {
    assert_refused(format!("{{\"tools\": {}", "[".repeat(100_000)), "", "more than 128 deep");
}

#[test]
fn a_folder_is_one_log_of_its_json_files() {
    assert!(
        read_path(&Folder::new().path(""), "")
            .unwrap_err()
            .contains("has no .json or .jsonl files")
    );
    let lines = Vec::from_iter(MOONCAKE.lines());
    let folder = Folder::new()
        .with("a.jsonl.1", lines[2])
        .with("b.JSON", lines[0])
        .with("c.jsonl.gz", gzip(lines[1]))
        .with("README.md", "# Traces")
        .with("._b.json", "\0");
    let trace = read_path(&folder.path(""), "").unwrap();
    assert_eq!(lengths(&trace), LENGTHS);
    assert_says(&trace, "3 of the 4");
}

#[cfg(target_os = "linux")]
#[test]
fn an_array_is_not_held_in_memory() {
    let request = format!(r#"{{"prompt_ids": [1], "note": "{}"}}"#, "x".repeat(100_000));
    let folder = Folder::new().with("log", format!("[{}]", vec![request; 300].join(",")));
    crate::folder::outputs(&mut folder.limited("-d 25000", "replay --capacity-tokens 1k log"), 0);
}

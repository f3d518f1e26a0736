//! `infermem report`, run as a user would.

use std::{fs, io};

use roxmltree::{Document, ParsingOptions};
use rstest::rstest;
use serde_json::{Value, json};

use crate::folder::{Folder, lines, outputs};

/// A token takes 128 KiB.
const CONFIG: &str = r#"{"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32,
"num_key_value_heads": 8, "torch_dtype": "bfloat16"}"#;

/// Six conversations that take turns, each growing by a chunk a turn.
fn trace() -> String {
    lines((0..18).map(|index: usize| {
        let ids = Vec::from_iter((0..=index / 6).map(|turn| 6 * turn + index % 6));
        json!({
            "timestamp": 1000 * index, "input_length": 512 * ids.len(),
            "output_length": 20, "hash_ids": ids,
        })
    }))
}

fn inputs() -> Folder {
    Folder::new().with("t.jsonl", trace()).with("config.json", CONFIG)
}

fn json(folder: &Folder, arguments: &str) -> Value {
    let (stdout, stderr) = outputs(folder.command(arguments).arg("--json"), 0);
    // Nor is there a progress bar, since this is no terminal.
    assert_eq!(stderr, "");
    serde_json::from_str(&stdout).unwrap()
}

fn parse(page: &str) -> Document<'_> {
    let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
    Document::parse_with_options(page, options).unwrap()
}

fn texts(page: &str, tag: &str) -> Vec<String> {
    let page = parse(page);
    let nodes = page.descendants().filter(|node| node.tag_name().name() == tag);
    nodes.map(|node| node.text().unwrap_or_default().trim().to_owned()).collect()
}

#[rstest]
fn every_figure_is_that_of_a_replay(
    #[values("", "--block-size 100 --concurrency 3", "--prompts-only")] flags: &str,
) {
    let folder = inputs();
    let report = json(&folder, &format!("report t.jsonl --out r.html {flags}"));
    let replay = |flags: String| json(&folder, &format!("replay t.jsonl {flags}"));
    let runs = report["runs"].as_array().unwrap();
    assert!(runs.len() >= 12 && runs[0]["miss_tokens"]["evicted"] != 0, "{report}");
    let host_runs = report["host_runs"].as_array().unwrap();
    assert!(
        host_runs.iter().any(|run| run["host_hit_tokens"] != 0) || flags.contains("concurrency")
    );
    for run in runs.iter().chain(host_runs) {
        let (policy, tokens) = (run["policy"].as_str().unwrap(), &run["capacity_tokens"]);
        let host = &run["host_capacity_tokens"];
        let replay = replay(format!(
            "{flags} --policy {policy} --capacity-tokens {tokens} --host-capacity-tokens {host}"
        ));
        for (field, value) in run.as_object().unwrap() {
            assert_eq!(*value, replay[field], "{field} of {run}");
        }
        assert_eq!(run["rejected"], 0);
    }
    let vast = replay(format!("{flags} --capacity-tokens 10M"));
    for field in ["hit_tokens", "miss_tokens"] {
        assert_eq!(report["ceiling"][field], vast[field]);
    }

    let hit_percent = |run: &Value| format!("{:.1}%", 100.0 * run["hit_rate"].as_f64().unwrap());
    let mut expected = Vec::from_iter(host_runs.iter().map(hit_percent));
    for policy in ["adaptive", "lru"] {
        for run in runs.iter().filter(|run| run["policy"] == policy).chain([&vast]) {
            let misses = ["evicted", "unaligned", "cold"].map(|cause| &run["miss_tokens"][cause]);
            expected.extend([&run["hit_tokens"]].into_iter().chain(misses).map(|tokens| {
                let input = run["input_tokens"].as_f64().unwrap();
                format!("{:.2}%", 100.0 * tokens.as_f64().unwrap() / input)
            }));
        }
    }
    let mut cells = texts(&folder.read("r.html"), "td");
    cells.retain(|cell| cell.ends_with('%'));
    assert_eq!(cells, expected);
}

#[test]
fn the_page_leads_with_the_least_that_gets_most_hits() {
    let folder = inputs();
    let sizes = "--capacity-tokens 20k --capacity-tokens 1k --capacity-tokens 1.25GiB";
    let report = json(
        &folder,
        &format!("report t.jsonl --out r.html --svg r.svg --model-config config.json {sizes}"),
    );
    assert_eq!(report["runs"][0]["rejected"], 12);
    assert_eq!(report["enough"]["capacity_tokens"], 10_240);
    assert_eq!(report["enough"]["capacity_bytes"], 5 << 28);
    let headline = "About 10.2k tokens (1.25\u{a0}GiB) of cache is enough";
    assert_eq!(texts(&folder.read("r.html"), "h1"), [headline]);
    let labels = texts(&folder.read("r.svg"), "text");
    for label in ["Adaptive", "LRU", "Infinite cache: 50.0%", "Enough: 10.2k", "0.122 GiB"] {
        assert!(labels.iter().any(|text| text == label), "no {label} in {labels:?}");
    }
}

#[test]
fn enough_holds_the_requests_in_flight() {
    // Every prompt has the same first chunk, which is all that a cache can serve.
    let line = |index: usize| {
        let ids = [0, 1 + 2 * index, 2 + 2 * index];
        json!({
            "timestamp": 1000 * index, "input_length": 1536, "output_length": 17, "hash_ids": ids,
        })
    };
    let folder = inputs().with("t.jsonl", lines((0..32).map(line)));
    let report = json(&folder, "report t.jsonl --concurrency 16");
    assert_eq!(report["in_flight_tokens"], 512 + 16 * (1024 + 16));
    assert_eq!(report["runs"][0]["hit_tokens"], report["ceiling"]["hit_tokens"]);
    for answer in ["enough", "enough_adaptive", "enough_lru"] {
        assert_eq!(report[answer]["capacity_tokens"], 20_000);
    }
    assert_eq!(report["host_runs"][0]["capacity_tokens"], 40_000);
}

#[test]
fn the_terminal_has_both_answers_and_what_host_memory_adds() {
    let arguments = "report t.jsonl --bytes-per-token 1MiB --device-budget 2GiB \
                     --host-capacity-tokens 16GiB";
    let text = inputs().text(arguments);
    let words = Vec::from_iter(text.split_whitespace()).join(" ");
    for expected in [
        "LRU, which stock engines run, needs",
        "The device budget is 2 GiB.",
        "16 GiB 50.0% +",
        "A token takes 1.0 MiB",
        "18 requests",
    ] {
        assert!(words.contains(expected), "no {expected:?} in {text}");
    }
}

#[test]
fn a_warning_about_the_trace_is_on_the_terminal_and_the_page() {
    let folder = inputs();
    let report = json(&folder, "report t.jsonl --time-unit ns --out r.html");
    let warnings = report["trace"]["warnings"].as_array().unwrap();
    assert!(warnings.iter().any(|warning| warning.as_str().unwrap().contains("--time-unit")));
    let page = folder.read("r.html");
    let page = String::from_iter(parse(&page).descendants().filter_map(|node| node.text()));
    let texts = ["report", "replay"].map(|it| folder.text(&format!("{it} t.jsonl --time-unit ns")));
    for text in texts.iter().chain([&page]) {
        assert!(warnings.iter().all(|warning| text.contains(warning.as_str().unwrap())), "{text}");
    }
}

#[test]
fn the_number_of_threads_changes_nothing() {
    let folder = inputs();
    let mut command = folder.command("report t.jsonl --json");
    let [one, many] = ["1", "7"].map(|count| outputs(command.env("RAYON_NUM_THREADS", count), 0).0);
    assert_eq!(one, many);
}

#[rstest]
#[case("one.jsonl", "This traffic gains nothing from a cache")]
#[case("t.jsonl --capacity-tokens 16", "None of the capacities tried is enough")]
fn the_page_says_when_there_is_no_answer(#[case] arguments: &str, #[case] headline: &str) {
    let folder = inputs().with("one.jsonl", trace().lines().next().unwrap());
    json(&folder, &format!("report --out r.html {arguments}"));
    assert_eq!(texts(&folder.read("r.html"), "h1"), [headline]);
}

#[test]
fn with_no_trace_it_uses_the_workload_of_replay() {
    let (folder, flags) = (inputs(), "--prompts-only --block-size 512 --capacity-tokens 1M");
    let report = json(&folder, &format!("report --host-capacity-tokens 0 {flags}"));
    let replay = json(&folder, &format!("replay {flags}"));
    assert_eq!(report["runs"][0]["hit_tokens"], replay["hit_tokens"]);
}

#[cfg(unix)]
#[test]
fn file_names_stay_text_and_the_page_loads_nothing() {
    let (trace_name, config_name) = ("<script>a&amp;'.jsonl", "\"><img>.json");
    let folder = inputs().with(trace_name, trace()).with(config_name, CONFIG);
    json(&folder, &format!("report ./{trace_name} --model-config {config_name} --out r.html"));
    let page = folder.read("r.html");
    assert_eq!(texts(&page, "bdi"), [trace_name, config_name]);
    for needle in ["<script", "<img", "<link", "href=", "src=", "url(", "@import"] {
        assert!(!page.contains(needle), "{needle}");
    }
}

#[rstest]
#[case::windows(format!("\u{feff}{}\r\n\r\n", CONFIG.replace('\n', "\r\n")).into())]
#[case::utf16(format!("\u{feff}{CONFIG}").encode_utf16().flat_map(u16::to_le_bytes).collect())]
#[case::floats(CONFIG.replace(',', ".0,").into())]
fn a_capacity_in_bytes_is_the_tokens_that_fit_however_the_config_was_saved(#[case] saved: Vec<u8>) {
    let folder = inputs().with("config.json", saved);
    let replay = json(&folder, "replay t.jsonl --capacity-tokens 8GiB --model-config config.json");
    assert_eq!(replay["capacity_tokens"], 65_536);
}

#[test]
fn a_trace_may_come_from_standard_input_and_the_page_go_to_standard_output() {
    let folder = inputs();
    let trace = fs::File::open(folder.path("t.jsonl")).unwrap();
    let (page, report) = outputs(folder.command("report - --out - --json").stdin(trace), 0);
    assert_eq!(texts(&page, "bdi"), ["standard input"]);
    let report: Value = serde_json::from_str(&report).unwrap();
    assert_eq!(report, json(&folder, "report t.jsonl --out r.html"));
}

#[rstest]
fn a_closed_pipe_is_no_error(
    #[values("report t.jsonl --out -", "report t.jsonl --out r.html", "replay t.jsonl", "--help")]
    arguments: &str,
) {
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let folder = inputs();
    let mut command = folder.command(arguments);
    assert!(command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap().success());
}

#[rstest]
#[case("config.json --out r.html", "config.json, line 1: ")]
#[case("t.jsonl --out r.html --model-config bad.json", "bad.json: the config has no `num_hidden")]
#[case("t.jsonl --out r.html --capacity-tokens 8GiB", "add --model-config")]
#[case("t.jsonl --out r.html --capacity-tokens 9999G", "must be from 1 to 67108864")]
#[case("t.jsonl --out r.html --block-size 0", "--block-size must be from 1")]
#[case("long.jsonl --out r.html --block-size 1 --memory-limit 1GiB", "a larger --block-size")]
#[case("t.jsonl --out r.html --device-budget 8GiB", "--device-budget is 8.0 GiB")]
#[case("- --out r.html --model-config -", "cannot both be standard input")]
#[case("t.jsonl --out t.jsonl", "--out would replace the input")]
#[case("t.jsonl --out r.html --svg ./r.html", "--out and --svg name the same file")]
#[case("t.jsonl --out r.html --svg missing/r.svg", "cannot write missing/r.svg")]
fn a_refusal_names_its_cause_and_changes_no_file(#[case] arguments: &str, #[case] cause: &str) {
    let long = trace().replace(r#""output_length":20"#, r#""output_length":16e6"#);
    let folder = inputs().with("r.html", "old").with("bad.json", "{}").with("long.jsonl", long);
    folder.assert_refused(&format!("report {arguments}"), cause);
    assert_eq!((folder.read("r.html"), folder.read("t.jsonl")), ("old".to_owned(), trace()));
    assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 5);
}

#[test]
fn rejected_requests_do_not_lift_host_memory_over_the_ceiling() {
    let line = |index: usize, length: usize, id: usize| {
        format!(
            r#"{{"timestamp": {index}000, "input_length": {length}, "output_length": 1, "tokens_per_id": {length}, "hash_ids": [{id}]}}"#
        )
    };
    let lines = [line(1, 161, 0), line(2, 161, 0), line(3, 9678, 1)];
    let folder = inputs().with("r.jsonl", lines.join("\n"));
    let report = json(&folder, "report r.jsonl --device-budget 1k");
    let runs = report["host_runs"].as_array().unwrap();
    assert!(runs.len() > 2 && report["ceiling"]["hit_rate"] == 0.016, "{report}");
    assert!(runs.iter().all(|run| run["rejected"] == 1 && run["hit_rate"] == 0.016), "{report}");
}

//! Times, their units, and doubts about them.

use infermem_cli::request_trace::Trace;
use rstest::rstest;
use serde_json::{Value, json};

use super::{assert_says, lines, read, seconds};

fn timed(times: impl IntoIterator<Item = impl Into<Value>>, flags: &str) -> Trace {
    read(
        lines(times.into_iter().map(|time| json!({"timestamp": time.into(), "prompt_ids": [1]}))),
        flags,
    )
}

#[rstest]
#[case(json!([500, 2000]), "")]
#[case(json!([0.5, "2"]), "--time-unit s")]
#[case(json!([0, 1.5e6]), "--time-unit us")]
#[case(json!([0, 1_500_000_000]), "--time-unit ns")]
#[case(json!([1_779_000_000_100u64, 1_779_000_001_600u64]), "")]
#[case(json!(["2025-12-31T23:59:59Z", "2026-01-01T02:00:00.5+02:00"]), "")]
#[case(json!(["2025-12-31 23:59:59", "2026-01-01 00:00:00.500"]), "")]
fn times_count_from_the_first_request(#[case] times: Value, #[case] flags: &str) {
    let trace = timed(times.as_array().unwrap().clone(), flags);
    assert_eq!((seconds(&trace), trace.warnings.len()), (vec![0.0, 1.5], 0));
    assert_says(&trace, "2 requests over 1.5 seconds, at 1.33 a second");
}

#[rstest]
#[case("1779000000.1", "1779000001.6", "seconds")]
#[case("1779000000100000", "1779000001600000", "microseconds")]
#[case("1779000000100000001", "1779000001600000001", "nanoseconds")]
fn a_time_since_1970_shows_its_unit(#[case] first: &str, #[case] second: &str, #[case] unit: &str) {
    let trace = timed([first, second], "");
    assert_eq!(seconds(&trace), [0.0, 1.5]);
    assert_says(&trace, &format!("Times are read as {unit}, and not the usual milliseconds"));
    assert_ne!(seconds(&timed([first, second], "--time-unit ms")), [0.0, 1.5]);
}

#[test]
fn a_unit_in_a_fields_name_holds_even_if_the_times_look_like_dates() {
    let times = [2_000_000_000u64, 3_000_000_000];
    let log = lines(times.map(|time| json!({"arrival_time_ns": time, "input_tok_ids": [1]})));
    assert_eq!(seconds(&read(log, "")), [0.0, 1.0]);
}

#[rstest]
#[case(0.3, "s")]
#[case(3e5, "us")]
#[case(3e8, "ns")]
fn an_implausible_rate_gets_a_warning_with_the_likely_unit(#[case] gap: f64, #[case] unit: &str) {
    let times = || (0..100).map(|index| f64::from(index) * gap);
    assert_says(
        &timed(times(), ""),
        &format!("implausible. With --time-unit {unit} it would be 3.37"),
    );
    assert!(timed(times(), &format!("--time-unit {unit}")).warnings.is_empty());
}

#[test]
fn a_long_pause_is_plausible_but_a_stray_time_or_a_stopped_clock_is_not() {
    assert!(timed([0, 10_000, 20_000, 86_400_000], "").warnings.is_empty());
    let stray = [0, 1_779_000_000_000u64, 1_779_000_001_000, 1_779_000_002_000];
    assert_says(&timed(stray, ""), "Warning: A trace of over a year is implausible");
    assert_says(&timed([5, 5], ""), "Warning: All the requests have the same time");
}

#[test]
fn a_log_with_no_times_is_spaced_evenly() {
    let trace = timed([(); 3], "");
    assert_eq!(seconds(&trace), [0.0, 1.0, 2.0]);
    assert_says(&trace, "no times, so its requests are spaced evenly");
}

#[test]
fn a_request_that_failed_takes_the_time_of_its_neighbour() {
    let times = [None, Some(5), Some(7), None, Some(9)];
    let log = times.map(|time| json!({ "prompt": "a", "response": { "created": time } }));
    let trace = read(lines(log), "");
    assert_eq!(seconds(&trace), [0.0, 0.0, 2.0, 2.0, 4.0]);
    assert_says(&trace, "Warning: For 2 requests the log has no time");
}

#[test]
fn no_other_unit_is_advised_where_the_log_confirms_its_own() {
    for (field, start) in [("timestamp_ms", 0), ("timestamp", 1_750_000_000_000u64)] {
        let log = lines((0..50).map(|index| json!({ "prompt": "a", field: start + 2 * index })));
        assert_says(&read(log, ""), "is implausible. Check the times");
    }
}

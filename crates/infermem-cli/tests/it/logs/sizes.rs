//! How many tokens a hash id stands for.

use serde_json::json;

use super::{assert_refused, assert_says, lengths, lines, read};

fn log(requests: &[(usize, &[u32])]) -> String {
    lines(
        requests
            .iter()
            .map(|(len, ids)| json!({"input_length": len, "output_length": 1, "hash_ids": ids})),
    )
}

#[test]
fn the_lengths_tell_the_size() {
    let trace = read(log(&[(200, &[1, 2]), (201, &[1, 3, 4])]), "");
    assert_eq!((lengths(&trace)[1][1], trace.warnings.len()), (100, 0));
    assert_says(&trace, "a hash id stands for 100 tokens");
}

#[test]
fn a_doubt_is_named_and_the_flag_settles_it() {
    let doubtful = log(&[(190, &[1, 2]), (230, &[1, 3, 4])]);
    assert_refused(
        &doubtful,
        "",
        "fit 95 to 114 tokens for each hash id; say which with --trace-b",
    );
    assert_eq!(lengths(&read(&doubtful, "--trace-block-size 96"))[1][1], 96);
    assert_refused(&doubtful, "--trace-block-size 16", "190 tokens need 12 hash ids");
    assert_refused(&doubtful, "--trace-block-size 0", "--trace-block-size must be from 1");
}

#[test]
fn the_likely_size_is_taken_with_a_warning() {
    for (len, size, fitting) in [(100, 64, "50 to 99"), (700, 512, "350 to 699")] {
        let trace = read(log(&[(len, &[1, 2]), (len, &[1, 3])]), "");
        assert_eq!(lengths(&trace)[1][1], size);
        assert_says(&trace, &format!("Warning: The prompts' lengths fit {fitting} tokens"));
    }
}

#[test]
fn a_doubt_that_changes_no_hits_is_only_noted() {
    let trace = read(log(&[(190, &[1, 2]), (230, &[5, 3, 4]), (190, &[1, 2])]), "");
    assert_eq!((lengths(&trace)[2][1], trace.warnings.len()), (190, 0));
    assert_says(&trace, "all give the same hits");
}

#[test]
fn a_size_that_the_log_states_must_fit_its_lengths_and_the_flag() {
    let stated = |size| {
        json!({"input_length": 50, "output_length": 9, "tokens_per_id": size, "hash_ids": [1, 2, 3, 4]}).to_string()
    };
    assert_refused(stated(32), "", "50 tokens need 2 hash ids, one for each 32");
    assert_refused(stated(0), "", "`tokens_per_id` must be a whole number from 1");
    assert_refused(stated(16), "--trace-block-size 15", "stands for 16 tokens, and --trace-block");
    // An engine that was restarted with another block size shares nothing.
    assert_eq!(lengths(&read(stated(16) + &stated(15), ""))[1][1], 0);
}

#[test]
fn a_log_with_no_ids_is_not_taken_for_one_with_no_reuse() {
    assert_refused(log(&[(190, &[]), (230, &[])]), "", "every request's `hash_ids` is empty");
}

#[test]
fn prompts_of_one_length_may_lack_an_id_for_their_last_block() {
    let ids = |last| Vec::from_iter((0..30).chain([last]));
    let line = |last| json!({ "input_length": 1000, "output_length": 1, "hash_ids": ids(last) });
    let trace = read(lines([50, 51].map(line)), "");
    assert_says(&trace, "fit 32 to 33 tokens for each hash id, and 32 was taken");
}

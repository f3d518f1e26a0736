//! However requests are batched, chunked, cached or preempted, the tokens are the reference's.

use rstest::rstest;
use serde_json::{Value, json};

use crate::reference;
use crate::tiny::{Tiny, cached, column, tokens};

pub const MAX_TOKENS: usize = 12;

/// Three prompts that share 40 tokens, a repeat of the first, a long one and a single token.
pub fn prompts() -> Vec<Vec<u32>> {
    let shared = |seed, len| [tokens(1, 40), vec![seed as u32], tokens(seed, len)].concat();
    vec![shared(2, 7), shared(3, 2), shared(4, 20), shared(2, 7), tokens(5, 70), tokens(6, 1)]
}

/// Runs the prompts, and checks their tokens.
fn run(prompts: &[Vec<u32>], flags: &str) -> Value {
    run_on(&Tiny::new(), prompts, flags)
}

pub fn run_on(model: &Tiny, prompts: &[Vec<u32>], flags: &str) -> Value {
    let report = model.generate(prompts, &format!("--max-tokens {MAX_TOKENS} {flags}"));
    let expected: Vec<_> =
        prompts.iter().map(|prompt| reference::generate(model, prompt, MAX_TOKENS)).collect();
    assert_eq!(column::<Vec<u32>>(&report, "output_ids"), expected, "{flags}");
    report
}

/// The tokens that go through the model if nothing is cached or computed twice.
fn total_tokens(prompts: &[Vec<u32>]) -> usize {
    prompts.iter().map(|prompt| prompt.len() + MAX_TOKENS - 1).sum()
}

#[rstest]
// A repeated prompt still computes its last token, for the logits.
#[case(1, [0, 40, 40, 47, 0, 0])]
#[case(7, [0, 35, 35, 42, 0, 0])]
#[case(16, [0, 32, 32, 32, 0, 0])]
#[case(64, [0; 6])]
fn a_shared_prefix_is_computed_once(
    #[case] block_size: usize,
    #[case] expected: [usize; 6],
    #[values("--max-batch 1", "", "--max-step-tokens 9")] flags: &str,
) {
    let report = run(&prompts(), &format!("--block-size {block_size} {flags}"));
    assert_eq!(cached(&report), expected);
    assert_eq!(
        report["computed_tokens"],
        total_tokens(&prompts()) - expected.iter().sum::<usize>()
    );
    assert_eq!(report["preemptions"], 0);
}

#[test]
fn without_the_prefix_cache_requests_run_in_full_and_together() {
    let report = run(&prompts(), "--no-prefix-cache --max-step-tokens 512");
    assert_eq!(cached(&report), [0; 6]);
    assert_eq!(report["computed_tokens"], total_tokens(&prompts()));
    assert_eq!(report["steps"], MAX_TOKENS);
}

#[rstest]
#[case(1, 70)]
#[case(16, 5)]
#[case(70, 1)]
fn a_long_prompt_is_prefilled_in_chunks(#[case] chunk: usize, #[case] num_chunks: usize) {
    let report = run(&[tokens(5, 70)], &format!("--max-step-tokens {chunk}"));
    assert_eq!(report["steps"], num_chunks + MAX_TOKENS - 1);
}

#[rstest]
fn every_way_of_launching_gives_the_reference_tokens(
    #[values("capture", "off")] graphs: &str,
    #[values("", "--max-step-tokens 3", "--weight-budget-mib 1")] flags: &str,
) {
    run(&prompts(), &format!("--graphs {graphs} {flags}"));
}

#[test]
fn a_context_of_many_blocks_gives_the_reference_tokens() {
    run(&[tokens(8, 230)], "");
}

#[test]
fn a_finished_request_makes_room_for_the_next_at_once() {
    let model = Tiny::new();
    let lines = [(1, 10), (2, 3), (3, 7)]
        .map(|(seed, len)| json!({ "prompt_ids": tokens(seed, 5), "max_tokens": len }).to_string());
    model.write("requests.jsonl", lines.join("\n"));
    let report = model.json("--requests requests.jsonl --max-batch 2");
    assert_eq!(report["steps"], 10);
    let outputs: Vec<Vec<u32>> = column(&report, "output_ids");
    assert_eq!(outputs[2], reference::generate(&model, &tokens(3, 5), 7));
}

#[rstest]
fn a_small_pool_preempts_and_recomputes(
    #[values(1, 4)] block_size: usize,
    #[values("", "--no-prefix-cache", "--max-step-tokens 9")] flags: &str,
) {
    let prompts: Vec<_> = (10..14).map(|seed| tokens(seed, 10)).collect();
    let blocks = 44 / block_size;
    let report = run(&prompts, &format!("--block-size {block_size} --kv-blocks {blocks} {flags}"));
    assert!(report["preemptions"].as_u64().unwrap() > 0);
    // A preempted request finds its own blocks again, which is no saving on its prompt.
    assert_eq!(cached(&report), [0; 4]);
}

#[test]
fn a_pool_that_just_fits_the_longest_request_finishes_them_all() {
    let mut rng = fastrand::Rng::with_seed(5);
    for _ in 0..8 {
        let prompts: Vec<_> = (0..6)
            .map(|_| [tokens(rng.u64(..2), rng.usize(..24)), tokens(rng.u64(..4), rng.usize(1..9))])
            .map(|parts| parts.concat())
            .collect();
        let (block_size, batch, chunk) = (rng.usize(1..9), rng.usize(2..7), rng.usize(1..40));
        let longest = prompts.iter().map(Vec::len).max().unwrap() + MAX_TOKENS - 1;
        let blocks = longest.div_ceil(block_size);
        let pool = format!("--block-size {block_size} --kv-blocks {blocks}");
        run(&prompts, &format!("{pool} --max-batch {batch} --max-step-tokens {chunk}"));
    }
}

#[test]
fn a_request_that_can_never_fit_is_an_error() {
    Tiny::new().assert_fails(
        "--prompt w1 --max-tokens 13 --block-size 4 --kv-blocks 3",
        "need 4 KV blocks, and the cache has 3",
    );
}

#[test]
fn the_profile_accounts_for_the_weights_and_the_step() {
    let model = Tiny::with(json!({ "tie_word_embeddings": true }));
    let profile = model.json("--profile --max-tokens 4");
    let num_weights: usize = model.tensors.values().map(|(_, values)| values.len()).sum();
    assert_eq!(profile["weight_bytes"], 2 * num_weights);
    let share = profile["infermem_share"].as_f64().unwrap();
    assert!(share > 0.0 && share < 1.0, "{profile}");
}

//! Several samples of a prompt: forked, drawn from the softmax, and settled by the seed alone.

use std::collections::BTreeSet;

use rstest::rstest;
use serde_json::{Value, json};

use crate::reference;
use crate::tiny::{Tiny, VOCAB, column, tokens};

const MAX_TOKENS: usize = 10;
const N: usize = 4;
const SEED: u64 = 1;

/// At the default block size they end inside a block, at its end, and in the first one.
fn prompts() -> Vec<Vec<u32>> {
    vec![tokens(1, 21), tokens(2, 16), tokens(3, 1)]
}

fn run(model: &Tiny, prompts: &[Vec<u32>], flags: &str) -> Value {
    let sampling = format!("--n {N} --temperature 1 --seed {SEED} --max-tokens {MAX_TOKENS}");
    model.generate(prompts, &format!("{sampling} {flags}"))
}

/// The tokens of each sample of each request.
fn samples(report: &Value) -> Vec<Vec<Vec<u32>>> {
    let ids = |sample: &Value| serde_json::from_value(sample["output_ids"].clone()).unwrap();
    let requests: Vec<Vec<Value>> = column(report, "samples");
    requests.iter().map(|samples| samples.iter().map(ids).collect()).collect()
}

fn expected(model: &Tiny) -> Vec<Vec<Vec<u32>>> {
    let of_request = |(request, prompt): (u64, Vec<u32>)| {
        let key = |sample| [SEED, request, sample];
        (0..N as u64).map(|i| reference::sample(model, &prompt, MAX_TOKENS, key(i))).collect()
    };
    (0..).zip(prompts()).map(of_request).collect()
}

#[test]
fn each_sample_is_the_references_and_its_prompt_is_computed_once() {
    let model = Tiny::new();
    let expected = expected(&model);
    let total: usize = prompts().iter().map(|prompt| prompt.len() + N * (MAX_TOKENS - 1)).sum();
    for block_size in [1, 5, 16, 64] {
        for flags in ["", "--max-batch 1", "--max-batch 3", "--max-step-tokens 3"] {
            // With no prefix cache, only a fork can spare the prompt.
            for cache in ["", "--no-prefix-cache"] {
                let flags = format!("--block-size {block_size} {flags} {cache}");
                let report = run(&model, &prompts(), &flags);
                assert_eq!(samples(&report), expected, "{flags}");
                assert_eq!(report["computed_tokens"], total, "{flags}");
            }
        }
    }
}

#[rstest]
fn preemption_changes_no_sample(#[values(1, 4, 16)] block_size: usize) {
    let model = Tiny::new();
    let expected = expected(&model);
    let fewest = (prompts()[0].len() + MAX_TOKENS - 1).div_ceil(block_size);
    for blocks in [fewest, fewest + 1] {
        for flags in ["", "--max-batch 2", "--no-prefix-cache", "--max-step-tokens 5"] {
            let flags = format!("--block-size {block_size} --kv-blocks {blocks} {flags}");
            let report = run(&model, &prompts(), &flags);
            assert_eq!(samples(&report), expected, "{flags}");
            assert!(report["preemptions"].as_u64().unwrap() > 0, "{flags}");
        }
    }
}

#[rstest]
// At low temperatures, samples fill blocks with the same tokens and then part.
fn a_pool_that_just_fits_one_sample_finishes_them_all(#[values(0.0, 0.2, 1.0)] temperature: f64) {
    let (model, mut rng) = (Tiny::new(), fastrand::Rng::with_seed(3));
    for _ in 0..12 {
        let prompts: Vec<_> = (0..4).map(|_| tokens(rng.u64(..2), rng.usize(1..20))).collect();
        let sampling = format!("--n {} --temperature {temperature} --max-tokens 9", rng.u8(2..7));
        let (block_size, batch, chunk) = (rng.usize(1..9), rng.usize(1..9), rng.usize(1..30));
        let longest = prompts.iter().map(Vec::len).max().unwrap() + 8;
        let blocks = longest.div_ceil(block_size) + rng.usize(..3);
        let flags = format!(
            "{sampling} --block-size {block_size} --kv-blocks {blocks} \
             --max-batch {batch} --max-step-tokens {chunk}"
        );
        let roomy = model.generate(&prompts, &format!("{sampling} --kv-blocks 64"));
        assert_eq!(samples(&model.generate(&prompts, &flags)), samples(&roomy), "{flags}");
    }
}

#[test]
fn samples_differ_by_index_request_and_seed() {
    let (model, prompts) = (Tiny::new(), vec![tokens(1, 21); 2]);
    let with_seed = |seed| {
        let flags = format!("--n {N} --temperature 1 --seed {seed} --max-tokens {MAX_TOKENS}");
        samples(&model.generate(&prompts, &flags)).concat()
    };
    let distinct: BTreeSet<_> = [0, 1, u64::MAX].into_iter().flat_map(with_seed).collect();
    assert_eq!(distinct.len(), 3 * prompts.len() * N);
}

#[rstest]
fn without_heat_every_sample_is_the_greedy_one(#[values("0", "1e-320")] temperature: &str) {
    let model = Tiny::new();
    let flags = format!("--n {N} --temperature {temperature} --max-tokens {MAX_TOKENS}");
    let greedy = |prompt: &Vec<u32>| vec![reference::generate(&model, prompt, MAX_TOKENS); N];
    let expected: Vec<_> = prompts().iter().map(greedy).collect();
    assert_eq!(samples(&model.generate(&prompts(), &flags)), expected);
}

#[test]
fn each_sample_stops_by_itself_and_the_first_stands_for_the_request() {
    let mut expected = expected(&Tiny::new()).swap_remove(0);
    // The sequence that the others fork from ends at once.
    let end = expected[0][0];
    let model = Tiny::with(json!({ "eos_token_id": end }));
    let request = &run(&model, &prompts()[..1], "")["requests"][0];
    for (index, ids) in expected.iter_mut().enumerate() {
        let stop = ids.iter().position(|&id| id == end);
        ids.truncate(stop.map_or(MAX_TOKENS, |position| position + 1));
        let words: Vec<_> = ids.iter().map(|id| format!("w{id}")).collect();
        let reason = if stop.is_some() { "stop" } else { "length" };
        let sample = json!({ "output_ids": ids, "text": words.join(" "), "finish_reason": reason });
        assert_eq!(request["samples"][index], sample);
    }
    assert!(expected.iter().any(|ids| ids.len() == MAX_TOKENS));
    for field in ["output_ids", "text", "finish_reason"] {
        assert_eq!(request[field], request["samples"][0][field]);
    }
}

#[rstest]
fn first_tokens_follow_the_softmax(#[values(0.6, 1.0, 3.0)] temperature: f64) {
    let (model, prompt) = (Tiny::new(), tokens(4, 6));
    let flags = format!("--n 1024 --temperature {temperature} --max-tokens 1");
    let drawn = samples(&model.generate(&vec![prompt.clone(); 20], &flags)).concat().concat();
    assert_eq!(drawn.len(), 20 * 1024);
    let softmax = reference::probabilities(&model, &prompt, temperature);
    // Kolmogorov and Smirnov's test, which a fair sampler fails for under one seed in a thousand.
    let bound = 1.95 / (drawn.len() as f64).sqrt();
    for token in 0..VOCAB {
        let share = drawn.iter().filter(|&&id| id as usize <= token).count() as f64;
        let gap = share / drawn.len() as f64 - softmax[..=token].iter().sum::<f64>();
        assert!(gap.abs() < bound, "the share up to token {token} is off by {gap}");
    }
}

#[test]
fn the_plain_report_shows_every_sample() {
    let (model, flags) = (Tiny::new(), "--prompt w1 --n 3 --temperature 1 --max-tokens 4");
    let text = String::from_utf8(model.command(flags).output().unwrap().stdout).unwrap();
    let report = model.json(flags);
    for index in 0..3 {
        let sample = report["requests"][0]["samples"][index]["text"].as_str().unwrap();
        assert!(text.contains(&format!("({}) {sample}\n", index + 1)), "{text}");
    }
    assert!(text.contains("Generated 12 tokens"), "{text}");
}

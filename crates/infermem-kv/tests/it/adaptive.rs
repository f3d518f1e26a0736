//! The adaptive policy beside LRU, on seeded traffic of known kinds.

use std::time::Duration;

use fastrand::Rng;
use infermem_kv::{Adaptive, EvictionPolicy, KvManager, Lru, Prompt};
use rstest::rstest;

struct Request {
    seconds: u64,
    prompt: Vec<u32>,
    output: Vec<u32>,
}

/// The hit rate over the last third of the requests, in a pool of 600 blocks.
fn hit_rate(policy: impl EvictionPolicy + 'static, requests: &[Request]) -> f64 {
    let mut kv = KvManager::builder(600, 16).policy(policy).build().unwrap();
    let mut before = kv.stats();
    for (index, Request { seconds, prompt, output }) in requests.iter().enumerate() {
        if index == requests.len() * 2 / 3 {
            before = kv.stats();
        }
        kv.advance(Duration::from_secs(*seconds));
        let seq = kv.admit(Prompt::new(prompt)).unwrap();
        for tokens in [&prompt[kv.num_committed(&seq).unwrap()..], output] {
            kv.reserve(&seq, tokens.len()).unwrap();
            kv.commit(&seq, tokens).unwrap();
        }
        kv.release(seq).unwrap();
    }
    let after = kv.stats();
    (after.hit_tokens - before.hit_tokens) as f64
        / (after.prompt_tokens - before.prompt_tokens) as f64
}

fn both(requests: &[Request]) -> (f64, f64) {
    (hit_rate(Adaptive::new(), requests), hit_rate(Lru, requests))
}

/// A chat starts every second. Those with the kind of answer that `returns` get a second turn,
/// which quotes the answer or not.
fn chats(
    num_chats: u32,
    quotes_answer: bool,
    returns: impl Fn(u32, usize) -> bool,
) -> Vec<Request> {
    let (mut rng, mut requests) = (Rng::with_seed(1), Vec::new());
    for chat in 0..num_chats {
        let (seconds, output_len) = (u64::from(chat), rng.choice([16, 48, 300, 300]).unwrap());
        let (prompt, output) = (vec![chat; 320], vec![u32::MAX; output_len]);
        if returns(chat, output_len) {
            let prompt =
                [&prompt[..], if quotes_answer { &output[..] } else { &[] }, &[0]].concat();
            requests.push(Request {
                seconds: seconds + rng.u64(20..40),
                prompt,
                output: Vec::new(),
            });
        }
        requests.push(Request { seconds, prompt, output });
    }
    requests.sort_by_key(|request| request.seconds);
    requests
}

#[rstest]
fn it_learns_which_chats_return(
    #[values(16, 300)] returning: usize,
    #[values(false, true)] quotes_answer: bool,
) {
    let requests = chats(1200, quotes_answer, |_, output_len| output_len == returning);
    let (adaptive, lru) = both(&requests);
    let second_turns = requests.iter().filter(|request| request.output.is_empty());
    let tokens = |request: &Request| request.prompt.len() as f64;
    let ceiling = second_turns.map(tokens).sum::<f64>() / requests.iter().map(tokens).sum::<f64>();
    assert!(adaptive > 0.75 * ceiling && lru < 0.25 * ceiling, "{adaptive} and {lru} of {ceiling}");
}

#[test]
fn it_follows_a_change_in_the_traffic() {
    let (adaptive, lru) = both(&chats(3000, false, |chat, output_len| {
        output_len == if chat < 1000 { 16 } else { 48 }
    }));
    assert!(adaptive > lru + 0.1, "{adaptive} and {lru}");
}

#[test]
fn it_keeps_part_of_a_cycle_that_lru_loses_whole() {
    let request =
        |seconds| Request { seconds, prompt: vec![seconds as u32 % 40; 321], output: Vec::new() };
    let (adaptive, lru) = both(&(0..1200).map(request).collect::<Vec<_>>());
    assert!(adaptive > 0.5 && lru == 0.0, "{adaptive} and {lru}");
}

/// By chance, the first few chats to return all have short prompts, and the next few long ones.
#[test]
fn it_does_not_act_on_a_handful_of_returns() {
    let (mut rng, mut requests) = (Rng::with_seed(1), Vec::new());
    for chat in 0..150 {
        let is_short = rng.bool();
        let request = |seconds| Request {
            seconds,
            prompt: vec![chat; if is_short { 241 } else { 481 }],
            output: Vec::new(),
        };
        requests.push(request(u64::from(chat)));
        if is_short == (chat < 90) && rng.u32(..4) == 0 {
            requests.push(request(u64::from(chat) + rng.u64(20..26)));
        }
    }
    requests.sort_by_key(|request| request.seconds);
    let (adaptive, lru) = both(&requests);
    assert!(adaptive == lru && lru > 0.02, "{adaptive} and {lru}");
}

/// The clock stands still, or takes nanoseconds for milliseconds, so that every age is past the
/// last bin.
#[rstest]
fn with_a_clock_that_tells_nothing_it_is_lru(#[values(0, 1_000_000)] tick_seconds: u64) {
    let mut rng = Rng::with_seed(1);
    let request = |index: u64| Request {
        seconds: index / 8 * tick_seconds,
        prompt: vec![rng.u32(..60); rng.usize(1..400)],
        output: vec![99; rng.usize(..99)],
    };
    let (adaptive, lru) = both(&(0..1200).map(request).collect::<Vec<_>>());
    assert!(adaptive == lru && lru > 0.1, "{adaptive} and {lru}");
}

//! The built-in workload: an hour of seeded multi-turn chat.

use std::time::Duration;

use fastrand::Rng;

use crate::request_trace::{PrefixTree, Request, Shape};

/// Tokens that one id of a prompt stands for.
const CHUNK_TOKENS: usize = 512;
const SEED: u64 = 1;
const NUM_CONVERSATIONS: usize = 2500;
const NUM_SYSTEM_PROMPTS: u32 = 8;
/// The longest system prompt, in chunks.
const SYSTEM_CHUNKS: u32 = 4;
const MAX_PROMPT_TOKENS: usize = 100_000;

/// Conversations start at random, from one of a few system prompts. Each turn resends all before
/// it, and the further a conversation has got, the likelier it is to go on.
pub fn multi_turn() -> Vec<Request> {
    let mut rng = Rng::with_seed(SEED);
    let mut fresh_chunks = u64::from(NUM_SYSTEM_PROMPTS * SYSTEM_CHUNKS)..;
    let (mut tree, mut shapes) = (PrefixTree::default(), Vec::new());
    for _ in 0..NUM_CONVERSATIONS {
        let system = rng.u32(..NUM_SYSTEM_PROMPTS).min(rng.u32(..NUM_SYSTEM_PROMPTS));
        let mut chunks: Vec<u64> = (u64::from(system * SYSTEM_CHUNKS)..)
            .take((1 + system % SYSTEM_CHUNKS) as usize)
            .collect();
        let mut input_tokens =
            chunks.len() * CHUNK_TOKENS + between(&mut rng, 50.0, 30_000.0) as usize;
        let mut seconds = rng.f64() * 3600.0;
        for turn in 0.. {
            let missing = input_tokens.div_ceil(CHUNK_TOKENS) - chunks.len();
            chunks.extend(fresh_chunks.by_ref().take(missing));
            let (arrival, output_tokens) =
                (Duration::from_secs_f64(seconds), between(&mut rng, 20.0, 1000.0) as usize);
            tree.insert(0, &chunks);
            shapes.push(Shape {
                arrival,
                input_tokens,
                output_tokens,
                tokens_per_id: CHUNK_TOKENS,
            });

            // A chunk that was not full gets more tokens, and so another id.
            chunks.truncate(input_tokens / CHUNK_TOKENS);
            input_tokens += output_tokens + between(&mut rng, 10.0, 2000.0) as usize;
            seconds += between(&mut rng, 15.0, 600.0);
            if rng.f64() > (0.4 + 0.1 * f64::from(turn)).min(0.85)
                || input_tokens > MAX_PROMPT_TOKENS
            {
                break;
            }
        }
    }
    tree.into_requests(shapes)
}

/// A number whose logarithm is uniform.
fn between(rng: &mut Rng, low: f64, high: f64) -> f64 {
    low * (high / low).powf(rng.f64())
}

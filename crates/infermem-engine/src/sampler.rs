//! Turns a step's results into tokens.
//!
//! A draw is a hash of the seed and of the token's place. No generator has a state for batching or
//! preemption to disturb.

use crate::scheduler::Request;

/// What the model says follows each row of a step.
#[derive(Clone, Copy, Debug)]
pub enum Outcome<'a> {
    /// The likeliest token.
    Greedy(&'a [u32]),
    /// Running totals of the tokens' weights, `vocab_size` to a row.
    Weighted { totals: &'a [f32], vocab_size: usize, seed: u64 },
}

impl Outcome<'_> {
    /// The next token of `request`, whose tokens so far ended in `row`.
    pub fn token(self, row: usize, request: &Request) -> u32 {
        match self {
            Self::Greedy(ids) => ids[row],
            Self::Weighted { totals, vocab_size, seed } => {
                let totals = &totals[row * vocab_size..][..vocab_size];
                let draw = uniform(seed, [request.id, request.sample, request.tokens.len()]);
                let target = draw * f64::from(totals[vocab_size - 1]);
                totals[..vocab_size - 1].partition_point(|&total| f64::from(total) <= target) as u32
            }
        }
    }
}

/// A number in `[0, 1)` that depends only on the arguments.
fn uniform(seed: u64, place: [usize; 3]) -> f64 {
    let bits = place.iter().fold(mix(seed), |bits, &part| mix(bits ^ part as u64));
    (bits >> 11) as f64 / (1u64 << 53) as f64
}

/// SplitMix64's first output from `state`.
fn mix(state: u64) -> u64 {
    let x = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

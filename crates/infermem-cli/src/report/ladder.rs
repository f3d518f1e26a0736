//! Which capacities are worth trying for a trace.

use std::ops::RangeInclusive;

use crate::trace::{self, Request};

/// Round numbers, as the tenths of a power of ten.
const COARSE: [usize; 4] = [10, 20, 30, 50];
const FINE: [usize; 11] = [10, 12, 15, 20, 25, 30, 40, 50, 60, 70, 80];
/// With fewer coarse steps than this, a curve has no shape.
const MIN_STEPS: usize = 6;

/// From the least that holds any one request, to enough that nothing is ever evicted.
pub fn useful_tokens(
    requests: &[Request],
    block_size: usize,
    prompts_only: bool,
) -> RangeInclusive<usize> {
    let (mut largest, mut private) = (0, 0);
    for request in requests {
        let num_steps = request.num_steps(prompts_only);
        largest = largest.max(request.input_tokens + num_steps);
        // Its first and last new blocks may be partly another's tokens, or empty.
        private += num_steps + 2 * block_size;
    }
    largest.next_multiple_of(block_size)..=trace::distinct_tokens(requests) + private
}

/// Round numbers from the start of `range` until one reaches its end.
pub fn across(range: &RangeInclusive<usize>) -> Vec<usize> {
    let cover = |tenths| {
        let mut steps = Vec::from_iter(steps(tenths).filter(|step| step >= range.start()));
        steps.truncate(1 + steps.partition_point(|step| step < range.end()));
        steps
    };
    Some(cover(&COARSE[..])).filter(|steps| steps.len() >= MIN_STEPS).unwrap_or(cover(&FINE[..]))
}

/// The finer steps between two neighbours.
pub fn between(low: usize, high: usize) -> Vec<usize> {
    steps(&FINE).filter(|&step| low < step && step < high).collect()
}

fn steps(tenths: &[usize]) -> impl Iterator<Item = usize> {
    let powers = (0..).map_while(|exponent| 10usize.checked_pow(exponent));
    powers.flat_map(move |power| tenths.iter().filter_map(move |tenth| tenth.checked_mul(power)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_steps_are_round_and_reach_the_end_of_the_range() {
        assert_eq!(across(&(130..=2100)), [200, 300, 500, 1000, 2000, 3000]);
        assert_eq!(across(&(1000..=2000)), [1000, 1200, 1500, 2000]);
        assert_eq!(between(5000, 10_000), [6000, 7000, 8000]);
    }
}

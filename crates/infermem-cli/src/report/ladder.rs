//! Round sizes, and which of them to try.
//!
//! A report tries the same number of sizes however long its trace is, so that its time grows only as
//! one replay's does.

use std::ops::RangeInclusive;

/// Round counts, in rising order: 10, 12, 15, 20, 25, 30, 40 and so on.
pub fn round_tokens() -> impl Iterator<Item = usize> {
    steps(10, &[10, 12, 15, 20, 25, 30, 40, 50, 60, 70, 80])
}

/// Round sizes of memory, in rising order, such as 64 GiB, 96 GiB, 128 GiB and 192 GiB.
pub fn round_bytes() -> impl Iterator<Item = usize> {
    steps(2, &[2, 3])
}

fn steps(base: usize, factors: &[usize]) -> impl Iterator<Item = usize> {
    let powers = (0..).map_while(move |exponent| base.checked_pow(exponent));
    powers.flat_map(move |power| factors.iter().filter_map(move |factor| factor.checked_mul(power)))
}

/// The `steps` from the start of `range` until one reaches its end.
pub fn across(steps: impl Iterator<Item = usize>, range: RangeInclusive<usize>) -> Vec<usize> {
    let mut steps = Vec::from_iter(steps.filter(|step| step >= range.start()));
    steps.truncate(1 + steps.partition_point(|step| step < range.end()));
    steps
}

/// Up to `count` of `sizes`, evenly spaced from the first to the last.
pub fn spread<T: Copy>(sizes: &[T], count: usize) -> Vec<T> {
    let count = count.min(sizes.len());
    let gaps = count.saturating_sub(1).max(1);
    (0..count).map(|index| sizes[(index * (sizes.len() - 1) + gaps / 2) / gaps]).collect()
}

/// The round count in the middle of those between two others.
pub fn between(low: usize, high: usize) -> Option<usize> {
    let steps = Vec::from_iter(round_tokens().filter(|&step| low < step && step < high));
    steps.get(steps.len() / 2).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_steps_are_round_and_reach_the_end_of_the_range() {
        assert_eq!(across(round_tokens(), 1000..=1900), [1000, 1200, 1500, 2000]);
        assert_eq!(spread(&across(round_bytes(), 30..=500), 3), [32, 128, 512]);
        assert_eq!(spread(&[7], 3), [7]);
        assert_eq!((between(5000, 10_000), between(5000, 6000)), (Some(7000), None));
    }
}

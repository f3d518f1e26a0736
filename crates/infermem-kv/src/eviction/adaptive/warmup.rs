//! How far the model may be trusted, while the policy is new.
//!
//! To keep one conversation longer than LRU would, the policy must drop another sooner, and one
//! long prompt can be much of the early hits. Fitted to a handful of returns, that is a gamble. So
//! the policy starts as LRU, and leaves it in two steps as the returns come in.

use super::class::Class;

/// The effective number of returns at which the standard error of their tokens is under a fifth.
const ENOUGH_RETURNS: f64 = 30.0;

/// What the model may tell apart. A policy only ever moves down this list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Trust {
    /// Nothing has come back at an age that the bins measure, so all blocks go in LRU's order. A
    /// clock that stands still, or is wildly fast or slow, leaves the policy here.
    #[default]
    Nothing,
    /// Shared prefixes and generated tokens are ranked apart from conversations, from which they
    /// differ plainly. Conversations go in LRU's order among themselves.
    Kinds,
    /// Every class is ranked on its own.
    Classes,
}

#[derive(Debug, Default)]
pub(super) struct Warmup {
    trust: Trust,
    /// The sizes of conversations' returns, and their squares.
    sum: f64,
    sum_of_squares: f64,
}

impl Warmup {
    pub(super) fn trust(&self) -> Trust {
        self.trust
    }

    /// Counts the return of blocks that `num_uses` sequences had used before.
    pub(super) fn count(&mut self, class: Class, num_blocks: u32, num_uses: u32) {
        self.trust = self.trust.max(Trust::Kinds);
        if self.trust == Trust::Classes || !class.is_conversation() {
            return;
        }
        // A prefix that comes back again and again says less that is new each time.
        let size = f64::from(num_blocks) / f64::from(num_uses.max(1));
        self.sum += size;
        self.sum_of_squares += size * size;
        // The effective sample size: the number of returns if they are of one size, and fewer if
        // some outweigh the rest.
        if self.sum * self.sum / self.sum_of_squares >= ENOUGH_RETURNS {
            self.trust = Trust::Classes;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The trust after conversations' returns of these many blocks and earlier uses.
    fn after(returns: impl IntoIterator<Item = (u32, u32)>) -> Trust {
        let mut warmup = Warmup::default();
        for (num_blocks, num_uses) in returns {
            warmup.count(Class(0), num_blocks, num_uses);
        }
        warmup.trust()
    }

    #[test]
    fn returns_count_for_less_when_one_outweighs_the_rest() {
        let even = |count| std::iter::repeat_n((10, 1), count);
        assert_eq!(after(even(0)), Trust::Nothing);
        assert_eq!(after(even(29)), Trust::Kinds);
        assert_eq!(after(even(30)), Trust::Classes);
        assert_eq!(after([(1000, 1)].into_iter().chain(even(100))), Trust::Kinds);
        assert_eq!(after(even(30).chain([(1000, 1)])), Trust::Classes);
    }

    #[test]
    fn the_same_prefixes_count_for_less_each_time() {
        let rounds = |count| (1..=count).flat_map(|num_uses| [(10, num_uses); 4]);
        assert_eq!(after(rounds(10)), Trust::Kinds);
        assert_eq!(after(rounds(30)), Trust::Classes);
    }
}

//! Choosing what to evict.

mod adaptive;
mod heap;
mod queue;

use std::{fmt::Debug, ops::Range, time::Duration};

pub use self::adaptive::Adaptive;
pub(crate) use self::queue::LeafQueue;

/// Decides which idle blocks are worth least.
///
/// A policy sorts released blocks into classes, and says what a class is worth at each age. The
/// manager does the rest: it compares the oldest and the youngest tail of every class, and evicts
/// the one with the lowest [`priority`](Retention::priority), then the lowest value, then the
/// earliest release. So no policy can break a prefix or evict a block in use.
///
/// ```
/// use std::time::Duration;
/// use infermem_kv::{EvictionPolicy, KvManager, Mark, Released};
///
/// /// Evicts generated tokens before prompts, and otherwise the least recently used.
/// #[derive(Debug)]
/// struct PromptsFirst;
///
/// impl EvictionPolicy for PromptsFirst {
///     fn mark(&mut self, blocks: &Released) -> Mark {
///         Mark::new(u8::from(!blocks.is_output), 0)
///     }
///
///     fn value(&self, class: u8, _age: Duration) -> f32 {
///         f32::from(class)
///     }
/// }
///
/// let kv = KvManager::builder(1024, 16).policy(PromptsFirst).build()?;
/// # Ok::<(), infermem_kv::ConfigError>(())
/// ```
pub trait EvictionPolicy: Debug + Send + Sync {
    /// Marks blocks that a sequence has just released.
    fn mark(&mut self, blocks: &Released) -> Mark;

    /// What a block of this class is worth, `age` after its release. Only the order matters.
    fn value(&self, class: u8, age: Duration) -> f32;

    /// A request has used blocks that bore `mark`, or computed them again after their eviction.
    fn reused(&mut self, _mark: Mark, _num_blocks: usize, _now: Duration) {}

    /// Nothing more will be heard of blocks that bore `mark`: they have left the history, or have
    /// been marked anew by a sequence that already held them.
    fn forgotten(&mut self, _mark: Mark, _num_blocks: usize) {}
}

impl<P: EvictionPolicy + ?Sized> EvictionPolicy for Box<P> {
    fn mark(&mut self, blocks: &Released) -> Mark {
        (**self).mark(blocks)
    }

    fn value(&self, class: u8, age: Duration) -> f32 {
        (**self).value(class, age)
    }

    fn reused(&mut self, mark: Mark, num_blocks: usize, now: Duration) {
        (**self).reused(mark, num_blocks, now);
    }

    fn forgotten(&mut self, mark: Mark, num_blocks: usize) {
        (**self).forgotten(mark, num_blocks);
    }
}

/// What a policy writes on released blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mark {
    /// Blocks of one class and age are worth the same.
    pub class: u8,
    /// Anything that the policy wants back later.
    pub memo: u32,
}

impl Mark {
    /// A mark of this class, with this memo.
    pub const fn new(class: u8, memo: u32) -> Self {
        Self { class, memo }
    }
}

/// Consecutive blocks of a released sequence that have been used alike.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Released {
    /// The time of the release.
    pub now: Duration,
    /// The time of the sequence's first commit.
    pub started: Duration,
    /// How many blocks these are.
    pub num_blocks: usize,
    /// Which of the sequence's tokens they hold.
    pub tokens: Range<usize>,
    /// How many sequences have used them, this one included.
    pub num_uses: u32,
    /// Whether they come after the prompt's last whole block.
    pub is_output: bool,
    /// The length of the sequence's prompt.
    pub prompt_tokens: usize,
    /// How many tokens it committed after the prompt.
    pub output_tokens: usize,
    /// How many of its leading tokens an earlier sequence had too, cached or not.
    pub known_tokens: usize,
    /// The mark that the last of those bore.
    pub previous: Option<Mark>,
}

/// Evicts the least recently released blocks, from the tail of their sequence, as vLLM does.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lru;

impl EvictionPolicy for Lru {
    fn mark(&mut self, _: &Released) -> Mark {
        Mark::default()
    }

    fn value(&self, _: u8, _: Duration) -> f32 {
        0.0
    }
}

/// What the engine knows about a sequence's future, given to
/// [`release_with`](crate::KvManager::release_with).
///
/// A prefix that several sequences used stays until the last of their retentions expires, at the
/// highest priority that has not.
///
/// ```
/// use std::time::Duration;
/// use infermem_kv::Retention;
///
/// let awaiting_a_tool = Retention::new().priority(10).time_to_live(Duration::from_secs(300));
/// let finished = Retention::new().will_not_return();
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Retention {
    pub(crate) priority: i8,
    pub(crate) time_to_live: Option<Duration>,
    pub(crate) will_not_return: bool,
}

impl Retention {
    /// Priority 0 and no expiry.
    pub fn new() -> Self {
        Self::default()
    }

    /// Blocks of a lower priority are all evicted first, however old these get. So give a raised
    /// priority a time to live, unless it is meant to last.
    pub fn priority(self, priority: i8) -> Self {
        Self { priority, ..self }
    }

    /// Drops the blocks once the clock has [advanced](crate::KvManager::advance) this far, even if
    /// there is room for them.
    pub fn time_to_live(self, time_to_live: Duration) -> Self {
        Self { time_to_live: Some(time_to_live), ..self }
    }

    /// The conversation is over. Its blocks, back to where it diverged from any other or to a
    /// raised priority, are evicted before all else.
    pub fn will_not_return(self) -> Self {
        Self { will_not_return: true, ..self }
    }
}

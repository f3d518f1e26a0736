//! A manager's options.

use super::KvManager;
use crate::{
    Adaptive, ConfigError, EvictionPolicy, Group, Stats,
    index::Index,
    sequence::Sequences,
    shape::Shape,
    transfer::{MAX_TIERS, Transfers},
};

/// By default the history covers this many times the pool, up to [`AMPLE_HISTORY_TOKENS`] or the
/// pool's own size, whichever is more.
const HISTORY_POOLS: usize = 32;
/// Over ten minutes of a busy service's evictions, in about 12 MB.
const AMPLE_HISTORY_TOKENS: usize = 28_000_000;
/// The most history that can be asked for, in blocks.
const MAX_HISTORY_BLOCKS: usize = crate::MAX_BLOCKS;
const MAX_HOST_BLOCKS: u32 = 1 << 30;

/// Options for a [`KvManager`].
///
/// ```
/// use infermem_kv::{Group, KvManager};
///
/// let kv = KvManager::builder(4096, 16)
///     .groups([Group::Full, Group::Window { window_tokens: 1024 }])
///     .events(true)
///     .build()?;
/// # Ok::<(), infermem_kv::ConfigError>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct KvManagerBuilder {
    num_blocks: usize,
    block_size: usize,
    groups: Vec<Group>,
    policy: Box<dyn EvictionPolicy>,
    prefix_cache: bool,
    events: bool,
    num_tiers: usize,
    host_blocks: usize,
    history_tokens: Option<usize>,
    append_only: bool,
    draft_depth: usize,
    clear_blocks: Option<bool>,
}

impl KvManagerBuilder {
    pub(super) fn new(num_blocks: usize, block_size: usize) -> Self {
        Self {
            num_blocks,
            block_size,
            groups: vec![Group::Full],
            policy: Box::new(Adaptive::new()),
            prefix_cache: true,
            events: false,
            num_tiers: 0,
            host_blocks: 0,
            history_tokens: None,
            append_only: false,
            draft_depth: 0,
            clear_blocks: None,
        }
    }

    /// Changes the size of the pool, for callers that learn it last.
    pub fn num_blocks(self, num_blocks: usize) -> Self {
        Self { num_blocks, ..self }
    }

    /// The model's layer groups. The default is one of full attention.
    pub fn groups(self, groups: impl IntoIterator<Item = Group>) -> Self {
        Self { groups: groups.into_iter().collect(), ..self }
    }

    /// What to evict. The default is [`Adaptive`].
    pub fn policy(self, policy: impl EvictionPolicy + 'static) -> Self {
        Self { policy: Box::new(policy), ..self }
    }

    /// Whether requests reuse each other's blocks, as they do by default. Forks share either way.
    pub fn prefix_cache(self, prefix_cache: bool) -> Self {
        Self { prefix_cache, ..self }
    }

    /// Whether to record [`Event`](crate::Event)s, which pile up until they are
    /// [drained](KvManager::drain_events). Off by default.
    pub fn events(self, events: bool) -> Self {
        Self { events, ..self }
    }

    /// Blocks of host memory, in which prefixes stay cached once the device has evicted them, under
    /// the same policy. The engine [copies blocks there](KvManager::begin_offload) and
    /// [back](KvManager::begin_load). The default is 0, and the most is 2³⁰.
    pub fn host_blocks(self, host_blocks: usize) -> Self {
        Self { host_blocks, ..self }
    }

    /// How many stores there are to [give blocks to](KvManager::begin_save), up to [`MAX_TIERS`].
    pub fn num_tiers(self, num_tiers: usize) -> Self {
        Self { num_tiers, ..self }
    }

    /// About how many evicted tokens to remember, so as to tell evicted prefixes from cold ones
    /// and to let the policy learn from them. Each 16 blocks or 256 tokens take about 100 bytes.
    ///
    /// The default is 32 times the pool with its host memory, up to 28 million tokens or the size of the pool,
    /// whichever is more. The limit is [`MAX_BLOCKS`](crate::MAX_BLOCKS) blocks.
    pub fn history_tokens(self, history_tokens: usize) -> Self {
        Self { history_tokens: Some(history_tokens), ..self }
    }

    /// For an engine whose workers only append to their block tables, as vLLM's do. Off by default.
    ///
    /// From a sequence's first reservation on, no entry of its tables changes, and no block is freed
    /// while a step can still read it. So the sequence keeps a block that turns out to be cached
    /// already, and the blocks of slots that are rolled back. Entries behind a window still become
    /// null, since nothing reads them. [`fork`](KvManager::fork) takes the new sequence's copies at
    /// once, and a [truncation](KvManager::truncate) into cached blocks is refused.
    pub fn append_only(self, append_only: bool) -> Self {
        Self { append_only, ..self }
    }

    /// For draft layers whose K and V at a position depend on this many later tokens: 1 for EAGLE,
    /// and the number of modules for multi-token prediction. The default is 0, and the most is 64.
    ///
    /// A block is then cached only once those tokens are committed too, and hit only by a prompt
    /// that goes on with the same ones. Until then, a step may write the block's last positions again.
    pub fn draft_depth(self, draft_depth: usize) -> Self {
        Self { draft_depth, ..self }
    }

    /// Whether [`Step::clears`](crate::Step::clears) lists blocks. By default it does for a model of
    /// several groups, whose blocks may hold each other's bytes. Turn it on also if the storage
    /// starts out with anything but finite values.
    pub fn clear_blocks(self, clear_blocks: bool) -> Self {
        Self { clear_blocks: Some(clear_blocks), ..self }
    }

    /// Builds the manager.
    pub fn build(self) -> Result<KvManager, ConfigError> {
        let shape = Shape::new(self.num_blocks, self.block_size, self.draft_depth, self.groups)?;
        ConfigError::check("host_blocks", self.host_blocks, 0, MAX_HOST_BLOCKS)?;
        let cached_blocks = (self.num_blocks + self.host_blocks).min(MAX_HISTORY_BLOCKS);
        let pool_tokens = cached_blocks.saturating_mul(self.block_size);
        let history_tokens = self.history_tokens.unwrap_or_else(|| {
            pool_tokens.saturating_mul(HISTORY_POOLS).min(AMPLE_HISTORY_TOKENS).max(pool_tokens)
        });
        let history_blocks = history_tokens / self.block_size;
        ConfigError::check("the history in blocks", history_blocks, 0, MAX_HISTORY_BLOCKS as u32)?;
        ConfigError::check("the number of tiers", self.num_tiers, 0, MAX_TIERS as u32)?;
        Ok(KvManager {
            sequences: Sequences::new(&shape),
            num_tiers: self.num_tiers,
            append_only: self.append_only,
            clear_blocks: self.clear_blocks.unwrap_or(shape.groups.len() > 1),
            clears: Vec::new(),
            index: Index::new(
                shape,
                self.prefix_cache,
                self.events,
                self.num_tiers,
                self.host_blocks,
                history_tokens,
                self.policy,
            ),
            stats: Stats::default(),
            num_pin_sequences: 0,
            logged_evictions: [0; 2],
            transfers: Transfers::new(),
            copies: Vec::new(),
            copy_round: 0,
            batch: Vec::new(),
            num_batches: 0,
        })
    }
}

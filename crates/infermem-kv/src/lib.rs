//! A paged KV cache manager with exact prefix caching.
//!
//! [`KvManager`] decides which block holds which tokens. It knows nothing of devices or bytes: it
//! writes block tables and slot mappings into your slices, and your kernels do the rest.
//!
//! ```
//! use infermem_kv::{KvManager, Metadata, Prompt};
//!
//! let mut kv = KvManager::new(1024, 4)?;
//! let (mut tables, mut slots) = ([0; 8], [0; 16]);
//!
//! for (tokens, expected) in [([1, 2, 3, 4, 5, 6], 0), ([1, 2, 3, 4, 7, 8], 4)] {
//!     let seq = kv.admit(Prompt::new(&tokens))?;  // finds the cached prefix
//!     let cached = kv.num_committed(&seq)?;
//!     assert_eq!(cached, expected);
//!
//!     kv.reserve(&seq, tokens.len() - cached)?;   // all or nothing
//!     let mut metadata = Metadata::new().block_tables(&mut tables, 8).slot_mapping(&mut slots);
//!     kv.prepare([&seq], &mut metadata)?;
//!     // Your kernels write K and V to `slots`, and attend through `tables`.
//!     kv.commit(&seq, &tokens[cached..])?;        // only now can others reuse them
//!     kv.release(seq)?;
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A hit compares the tokens and every key of the [`Prompt`], so no hash collision can serve
//! another request's data. A call that fails changes nothing.

#![forbid(unsafe_code)]

mod blocks;
mod error;
mod events;
mod eviction;
mod group;
mod index;
mod manager;
mod metadata;
pub mod naive;
mod prompt;
mod sequence;
mod shape;
mod stats;
#[cfg(test)]
mod tests;
pub mod transfer;

pub use crate::{
    blocks::{BlockCopy, BlockId},
    error::{ConfigError, Foreign, KvError},
    events::{EntryId, Event, Medium, OffloadedBlock},
    eviction::{Adaptive, EvictionPolicy, Lru, Mark, Released, Retention},
    group::Group,
    manager::{KvManager, KvManagerBuilder, Slots, Step},
    metadata::Metadata,
    prompt::{Adapter, BlockKeys, Media, Prompt},
    sequence::{PinnedPrefix, Sequence, SequenceId},
    shape::{MAX_BLOCK_SIZE, MAX_BLOCKS, MAX_GROUPS, MAX_SEQUENCE_TOKENS},
    stats::{BlockCounts, HostStats, Stats},
};

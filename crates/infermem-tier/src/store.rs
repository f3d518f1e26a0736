//! What every tier does.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Block, BlockPool, Key, Result};

/// What a store keeps its blocks in. KV events have the same names for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Medium {
    /// In this process's memory.
    Host,
    /// On a disk of this machine.
    Disk,
    /// On another machine, or in another process.
    Remote,
}

impl fmt::Display for Medium {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Host => "host",
            Self::Disk => "disk",
            Self::Remote => "remote",
        })
    }
}

/// A cache of blocks by key.
///
/// It may forget any block at any time, but it never gives bytes other than those that were put
/// under that key: what is damaged is a miss. Calls may block, and come from several threads at
/// once. A slow `put` should not hold up `contains` or `get`. After an error, later calls try again.
pub trait Store: fmt::Debug + Send + Sync + 'static {
    /// Where it keeps its blocks.
    fn medium(&self) -> Medium;

    /// Whether it has each block, without reading any.
    ///
    /// This counts as a use. The keys are those of one prompt, so the earlier are worth more: a
    /// store that evicts them from the last to the first keeps only blocks that can be hit. A cache
    /// also calls this once a prompt's blocks are put, since `put` gets them from the first.
    fn contains(&self, keys: &[Key]) -> Result<Vec<bool>>;

    /// Each block that it has, whole and of the size of `pool`'s blocks, in the pinned memory of
    /// `pool`'s device. It takes at most one block of `pool` for each key.
    ///
    /// A damaged block is forgotten, so that a later `put` replaces it.
    fn get(&self, keys: &[Key], pool: &BlockPool) -> Result<Vec<Option<Block>>>;

    /// Stores blocks, and adds to `evicted` the keys of those that it drops to make room, as far as
    /// it knows them. After an error, some may have been stored.
    fn put(&self, blocks: &[(Key, Block)], evicted: &mut Vec<Key>) -> Result<()>;

    /// Returns once what was put is as durable as this store can make it.
    fn flush(&self) -> Result<()> {
        Ok(())
    }

    /// Forgets every block. A store that other processes share may leave them to expire instead.
    fn clear(&self) -> Result<()>;

    /// The most bytes that it keeps by holding on to the very blocks that it was given. A cache pins
    /// that much for it, so a store that clones blocks in `put` must count them all here.
    fn resident_bytes(&self) -> usize {
        0
    }

    /// The bytes that it takes now, if it knows that without waiting. It is asked after each other call.
    fn used_bytes(&self) -> Option<u64> {
        None
    }
}

impl Medium {
    pub(crate) fn for_events(self) -> infermem_kv::Medium {
        match self {
            Self::Host => infermem_kv::Medium::Host,
            Self::Disk => infermem_kv::Medium::Disk,
            Self::Remote => infermem_kv::Medium::Remote,
        }
    }
}

impl<S: Store + ?Sized> Store for Arc<S> {
    fn medium(&self) -> Medium {
        (**self).medium()
    }

    fn contains(&self, keys: &[Key]) -> Result<Vec<bool>> {
        (**self).contains(keys)
    }

    fn get(&self, keys: &[Key], pool: &BlockPool) -> Result<Vec<Option<Block>>> {
        (**self).get(keys, pool)
    }

    fn put(&self, blocks: &[(Key, Block)], evicted: &mut Vec<Key>) -> Result<()> {
        (**self).put(blocks, evicted)
    }

    fn flush(&self) -> Result<()> {
        (**self).flush()
    }

    fn clear(&self) -> Result<()> {
        (**self).clear()
    }

    fn resident_bytes(&self) -> usize {
        (**self).resident_bytes()
    }

    fn used_bytes(&self) -> Option<u64> {
        (**self).used_bytes()
    }
}

//! What those who move blocks must know of their bytes. The manager itself never asks.

use std::{error::Error, fmt::Debug, ops::Range};

use crate::Group;

/// The blocks of one model, divided among some number of tensor-parallel shards.
///
/// `KvLayout::sharding` in the `infermem-model` crate gives one for any layout that it can describe.
/// An engine whose blocks are laid out in some other way implements this itself.
pub trait BlockLayout: Debug + Send + Sync + 'static {
    /// How many shards there are.
    fn num_shards(&self) -> usize;

    /// Tokens in a block.
    fn block_size(&self) -> usize;

    /// The bytes that a block has on each shard.
    fn block_bytes(&self) -> usize;

    /// The layer groups.
    fn groups(&self) -> &[Group];

    /// Names and values for all that gives the bytes their meaning, with the number of shards as
    /// `num_shards`. The keys of stored blocks depend on their spelling and their order.
    fn describe(&self) -> Vec<(&'static str, String)>;

    /// The bytes of a shard's block of `group` that a sequence has not written when the block holds
    /// `num_tokens` tokens: padding, and the slots of later tokens. They may be another sequence's,
    /// and are zeroed before the block leaves the process.
    fn unwritten(&self, group: usize, num_tokens: usize) -> Vec<Range<usize>>;

    /// The manager's [draft depth](crate::KvManagerBuilder::draft_depth).
    fn draft_depth(&self) -> usize {
        0
    }

    /// If all these shards are together just one of several parts of a model, how many parts it has.
    fn shard_of(&self) -> usize {
        1
    }

    /// The lowest shard whose block of `group` is written with the same bytes as that of `shard`.
    fn first_replica(&self, _group: usize, shard: usize) -> usize {
        shard
    }

    /// The same model on another number of shards, and how to build these blocks from its blocks.
    fn reshard_from(&self, _num_shards: usize) -> Result<Resharding, Box<dyn Error + Send + Sync>> {
        Err("this layout cannot be built from another number of shards".into())
    }
}

/// What [`BlockLayout::reshard_from`] gives.
#[derive(Debug)]
pub struct Resharding {
    /// The other layout.
    pub source: Box<dyn BlockLayout>,
    /// The copies that build every written byte at one position of a sequence.
    pub pieces: Vec<ShardPiece>,
}

/// One of the copies of a [`Resharding`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ShardPiece {
    /// Where the bytes lie in the source.
    pub from: BlockPart,
    /// Where they go.
    pub to: BlockPart,
    /// How many there are.
    pub len_bytes: usize,
}

/// A place in one shard's block of one layer group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockPart {
    /// The shard.
    pub shard: usize,
    /// The layer group, as that shard's layout numbers them.
    pub group: usize,
    /// Where it starts among all of the block's bytes.
    pub offset_bytes: usize,
}

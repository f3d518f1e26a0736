//! vLLM's events. The fields have its names, in its order.

use infermem_wire::{Bytes, Value};
use serde::{Deserialize, Serialize};

/// The events of one step of an engine.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Batch {
    /// When it was made, in seconds since 1970.
    pub timestamp_s: f64,
    /// The changes, in order.
    pub events: Vec<KvEvent>,
    /// Which replica of the engine they happened in.
    pub data_parallel_rank: Option<u32>,
}

impl Batch {
    /// These events, with a timestamp of 0 and no rank.
    pub fn new(events: Vec<KvEvent>) -> Self {
        Self { events, ..Self::default() }
    }
}

/// A change to what an engine has cached.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
#[non_exhaustive]
#[expect(clippy::large_enum_variant, reason = "most events are of the large kind")]
pub enum KvEvent {
    /// Blocks can be hit.
    BlockStored(BlockStored),
    /// Blocks are gone.
    BlockRemoved(BlockRemoved),
    /// Every block is gone, in every medium.
    AllBlocksCleared,
}

/// A block's name in events.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum BlockHash {
    /// [The end of its digest](crate::Digest::to_u64).
    Int(u64),
    /// Its whole digest.
    Bytes(Bytes),
}

/// Consecutive blocks of one layer group that one medium now has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BlockStored {
    /// One hash a block.
    pub block_hashes: Vec<BlockHash>,
    /// The block before the first, unless that starts a sequence.
    pub parent_block_hash: Option<BlockHash>,
    /// The tokens of them all.
    pub token_ids: Vec<u32>,
    /// Tokens in a block.
    pub block_size: usize,
    /// The adapter's number, which its name has superseded.
    #[serde(default)]
    pub lora_id: Option<i64>,
    /// `GPU`, `CPU` or `STORAGE`.
    #[serde(default)]
    pub medium: Option<String>,
    /// The adapter's name.
    #[serde(default)]
    pub lora_name: Option<String>,
    /// Each block's [keys](crate::ExtraKey) with no tags: the adapter's name, `[id, offset]` for
    /// each piece of media, and the salt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub extra_keys: Option<Vec<Option<Vec<Value>>>>,
    /// The layer group.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group_idx: Option<usize>,
    /// The group's kind, such as `full_attention`, `sliding_window` or `mamba`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kv_cache_spec_kind: Option<String>,
    /// The group's window, in tokens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kv_cache_spec_sliding_window: Option<usize>,
    /// `LOCAL` or `REMOTE`. [Arrays](crate::Form::Arrays) end before this field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub locality: Option<String>,
    /// The secondary tier that sent it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ownership: Option<String>,
    /// The client's conversation that caused it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub session_id: Option<String>,
    /// The tokens after each block that its hash covers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lookahead_token_ids: Option<Vec<Vec<u32>>>,
}

/// Blocks of one layer group that one medium has lost.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BlockRemoved {
    /// One hash a block.
    pub block_hashes: Vec<BlockHash>,
    /// `GPU`, `CPU` or `STORAGE`.
    #[serde(default)]
    pub medium: Option<String>,
    /// The layer group.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group_idx: Option<usize>,
    /// `LOCAL` or `REMOTE`. [Arrays](crate::Form::Arrays) end before this field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub locality: Option<String>,
    /// The secondary tier that sent it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ownership: Option<String>,
}

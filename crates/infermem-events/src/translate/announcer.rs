//! What subscribers have been told, and the events that tell them more.

use std::borrow::Cow;
use std::collections::{HashMap, hash_map::Entry};

use infermem_kv::Group;
use infermem_wire::{Bytes, Value};

use super::{block::Block, dynamo};
use crate::{BlockHash, BlockRemoved, BlockStored, Digest, ExtraKey, KvEvent};

/// A longer run takes more events, so that batches can be kept small.
const MAX_EVENT_BLOCKS: usize = 128;
const MAX_EVENT_TOKENS: usize = 2048;
const MAX_EVENT_KEY_BYTES: usize = 8 << 10;

/// Where a block is, as vLLM's events name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum VllmMedium {
    Gpu,
    Cpu,
    Storage,
}

impl VllmMedium {
    fn name(self) -> &'static str {
        match self {
            Self::Gpu => "GPU",
            Self::Cpu => "CPU",
            Self::Storage => "STORAGE",
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Announcer {
    pub(super) groups: Vec<Group>,
    pub(super) whole_digests: bool,
    pub(super) dynamo_keys: bool,
    pub(super) pending: Vec<KvEvent>,
    /// At least what the keys of the last `BlockStored` take.
    key_bytes: usize,
    /// How many copies of each block each medium has. Subscribers hear only of the first to come
    /// and the last to go.
    copies: HashMap<(Digest, u8, VllmMedium), u32>,
}

impl Announcer {
    pub(super) fn new(groups: Vec<Group>) -> Self {
        Self { groups, ..Self::default() }
    }

    pub(super) fn add(&mut self, block: &Block, group: usize, medium: VllmMedium) {
        // Dynamo takes all that is in storage for full attention, whatever the group.
        if self.dynamo_keys
            && medium == VllmMedium::Storage
            && !self.groups[group].keeps_every_block()
        {
            return;
        }
        let copies = self.copies.entry((block.digest, group as u8, medium)).or_default();
        *copies += 1;
        if *copies > 1 {
            return;
        }
        let (hash, parent) = (self.hash(block.digest), block.parent.map(|it| self.hash(it)));
        let mut keys = self.keys(block, false);
        self.key_bytes += keys.iter().map(max_encoded_bytes).sum::<usize>();
        let continues = matches!(self.pending.last(), Some(KvEvent::BlockStored(last))
            if last.block_hashes.last() == parent.as_ref()
                && (last.group_idx, last.medium.as_deref()) == (Some(group), Some(medium.name()))
                && last.block_hashes.len() < MAX_EVENT_BLOCKS
                && last.token_ids.len() + block.tokens.len() <= MAX_EVENT_TOKENS
                && self.key_bytes <= MAX_EVENT_KEY_BYTES);
        if !continues {
            keys = self.keys(block, true);
            self.key_bytes = keys.iter().map(max_encoded_bytes).sum();
            let (kind, window_tokens) = match self.groups[group] {
                Group::Full => ("full_attention", None),
                Group::Window { window_tokens } => ("sliding_window", Some(window_tokens)),
                Group::Recurrent { .. } => ("mamba", None),
                Group::Chunked { .. } => ("chunked_local_attention", None),
                // A router must not take a window with sinks for a plain one.
                _ => ("unknown", None),
            };
            self.pending.push(KvEvent::BlockStored(BlockStored {
                parent_block_hash: parent,
                block_size: block.tokens.len(),
                medium: Some(medium.name().into()),
                lora_name: block.adapter_name().map(String::from),
                group_idx: Some(group),
                kv_cache_spec_kind: Some(kind.into()),
                kv_cache_spec_sliding_window: window_tokens,
                ..BlockStored::default()
            }));
        }
        if let Some(KvEvent::BlockStored(event)) = self.pending.last_mut() {
            let keys = (!keys.is_empty()).then(|| keys.iter().map(untagged).collect());
            event.block_hashes.push(hash);
            event.token_ids.extend_from_slice(&block.tokens);
            event.extra_keys.get_or_insert_default().push(keys);
            if !block.lookahead.is_empty() {
                event.lookahead_token_ids.get_or_insert_default().push(block.lookahead.to_vec());
            }
        }
    }

    pub(super) fn remove(&mut self, digest: Digest, group: usize, medium: VllmMedium) {
        let Entry::Occupied(mut copies) = self.copies.entry((digest, group as u8, medium)) else {
            return;
        };
        *copies.get_mut() -= 1;
        if *copies.get() > 0 {
            return;
        }
        copies.remove();
        let hash = self.hash(digest);
        match self.pending.last_mut() {
            Some(KvEvent::BlockRemoved(last))
                if (last.group_idx, last.medium.as_deref())
                    == (Some(group), Some(medium.name()))
                    && last.block_hashes.len() < MAX_EVENT_BLOCKS =>
            {
                last.block_hashes.push(hash);
            }
            _ => self.pending.push(KvEvent::BlockRemoved(BlockRemoved {
                block_hashes: vec![hash],
                medium: Some(medium.name().into()),
                group_idx: Some(group),
                ..BlockRemoved::default()
            })),
        }
    }

    pub(super) fn clear(&mut self) {
        self.copies = HashMap::new();
        self.pending.push(KvEvent::AllBlocksCleared);
    }

    fn keys<'a>(&self, block: &'a Block, starts_event: bool) -> Cow<'a, [ExtraKey]> {
        match self.dynamo_keys {
            true => dynamo::keys(block, starts_event).into(),
            false => Cow::Borrowed(&block.keys),
        }
    }

    fn hash(&self, digest: Digest) -> BlockHash {
        match self.whole_digests {
            true => BlockHash::Bytes(Bytes::copy_from_slice(digest.as_bytes())),
            false => BlockHash::Int(digest.to_u64()),
        }
    }
}

/// Routers know a key by its shape, as they did before vLLM's hashes had tags.
fn untagged(key: &ExtraKey) -> Value {
    match key {
        ExtraKey::Lora { name: text, .. } | ExtraKey::Salt(text) => Value::Str(text.to_string()),
        ExtraKey::Media { id, offset_tokens } => {
            Value::Array(vec![Value::Str(id.to_string()), Value::Int((*offset_tokens).into())])
        }
        ExtraKey::PromptEmbeds(digest) => Value::Bin(Bytes::copy_from_slice(digest)),
    }
}

fn max_encoded_bytes(key: &ExtraKey) -> usize {
    const MAX_HEADERS_AND_OFFSET_BYTES: usize = 16;
    let content_bytes = match key {
        ExtraKey::Lora { name: text, .. }
        | ExtraKey::Media { id: text, .. }
        | ExtraKey::Salt(text) => text.len(),
        ExtraKey::PromptEmbeds(digest) => digest.len(),
    };
    content_bytes + MAX_HEADERS_AND_OFFSET_BYTES
}

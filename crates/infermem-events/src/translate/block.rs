//! An entry of the index, as vLLM would describe it.

use std::{collections::HashMap, ops::Range, sync::Arc};

use infermem_kv::{Adapter, BlockKeys};

use crate::{BlockHasher, Digest, ExtraKey, hash::hex};

/// The paths that are hashed with adapters' names.
#[derive(Default)]
pub(super) struct AdapterPaths {
    pub(super) by_adapter: HashMap<Adapter, Arc<str>>,
    pub(super) by_name: HashMap<String, Arc<str>>,
}

impl AdapterPaths {
    fn key(&self, adapter: &Adapter) -> ExtraKey {
        let name = Arc::from(adapter.name());
        let path = self.by_adapter.get(adapter).or_else(|| self.by_name.get(adapter.name()));
        ExtraKey::Lora { path: path.unwrap_or(&name).clone(), name }
    }
}

#[derive(Debug)]
pub(super) struct Block {
    pub(super) digest: Digest,
    pub(super) parent: Option<Digest>,
    pub(super) tokens: Box<[u32]>,
    /// The tokens after it that draft layers make it depend on.
    pub(super) lookahead: Box<[u32]>,
    pub(super) keys: Box<[ExtraKey]>,
    /// The sequence's salt, which is among the keys of its first block only.
    pub(super) salt: Option<Arc<str>>,
    /// A bit for each layer group that has it in the pool.
    pub(super) groups: u64,
    end_token: usize,
    /// The media that run on into the next block.
    open_media: Box<[(Arc<str>, Range<usize>)]>,
}

impl Block {
    /// The index gives a key once, where it takes effect. vLLM repeats it wherever it applies.
    pub(super) fn new(
        parent: Option<&Self>,
        tokens: &[u32],
        lookahead: &[u32],
        new_keys: Option<&BlockKeys>,
        adapter_paths: &AdapterPaths,
        hasher: &mut BlockHasher,
    ) -> Self {
        let start_token = parent.map_or(0, |parent| parent.end_token);
        let end_token = start_token + tokens.len();

        let inherited = parent.and_then(|parent| parent.keys.first());
        let mut keys =
            Vec::from_iter(inherited.filter(|key| matches!(key, ExtraKey::Lora { .. })).cloned());
        keys.extend(new_keys.and_then(BlockKeys::adapter).map(|it| adapter_paths.key(it)));

        let mut media = parent.map_or(Vec::new(), |parent| parent.open_media.to_vec());
        let new_media = new_keys.into_iter().flat_map(BlockKeys::media);
        media.extend(new_media.map(|media| (text(media.digest()), media.span())));
        // For the index as for vLLM, a block has the spans that start in its lookahead too.
        keys.extend(media.iter().map(|(id, span)| ExtraKey::Media {
            id: id.clone(),
            offset_tokens: span.start as i64 - start_token as i64,
        }));
        media.retain(|(_, span)| span.end > end_token);

        let salt = new_keys.and_then(BlockKeys::salt).filter(|salt| !salt.is_empty()).map(text);
        keys.extend(salt.clone().map(ExtraKey::Salt));
        let salt = salt.or_else(|| parent?.salt.clone());

        let parent = parent.map(|parent| parent.digest);
        Self {
            digest: hasher.hash_with_lookahead(parent.as_ref(), tokens, &keys, lookahead),
            parent,
            tokens: tokens.into(),
            lookahead: lookahead.into(),
            keys: keys.into(),
            salt,
            groups: 0,
            end_token,
            open_media: media.into(),
        }
    }

    pub(super) fn adapter_name(&self) -> Option<&str> {
        if let Some(ExtraKey::Lora { name, .. }) = self.keys.first() { Some(name) } else { None }
    }
}

/// vLLM's keys are text. A raw SHA-256 becomes 64 hex digits, as vLLM's own media ids are.
fn text(bytes: &[u8]) -> Arc<str> {
    str::from_utf8(bytes).map_or_else(|_| hex(bytes).into(), Arc::from)
}

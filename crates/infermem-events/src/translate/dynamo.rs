//! Salts and media ids as NVIDIA Dynamo reads them.
//!
//! The keys in vLLM's events have no tags, so Dynamo's worker marks a request's salt and media ids
//! before vLLM sees them. Its router passes over any key without a mark, and so takes that block for
//! a plain one. An engine that is not behind that worker must put the marks on itself.

use infermem_kv::BlockKeys;
use twox_hash::XxHash3_64;

use super::block::Block;
use crate::ExtraKey;

/// Whether a query can have this adapter and salt. Dynamo's are text, and an empty one is none.
pub(super) fn can_query(keys: &BlockKeys) -> bool {
    let is_text = |salt| str::from_utf8(salt).is_ok_and(|salt| !salt.is_empty());
    keys.salt().is_none_or(is_text) && keys.adapter().is_none_or(|it| !it.name().is_empty())
}

/// A block's keys with their marks.
///
/// Dynamo needs the salt of every block, and reads it from the first block of an event. Failing
/// that it uses the parent's, which it forgets when any medium loses the parent and never knows for
/// `STORAGE`. So each block that starts an event has the salt.
pub(super) fn keys(block: &Block, starts_event: bool) -> Vec<ExtraKey> {
    let marked = block.keys.iter().filter_map(|key| match key {
        // A query's block has only the media that it overlaps, whatever its lookahead.
        ExtraKey::Media { offset_tokens, .. } if *offset_tokens >= block.tokens.len() as i64 => {
            None
        }
        ExtraKey::Media { id, offset_tokens } => {
            let id = format!("{:016x}{:048}", media_hash(id), 0).into();
            Some(ExtraKey::Media { id, offset_tokens: *offset_tokens })
        }
        ExtraKey::Salt(_) => None,
        ExtraKey::Lora { .. } | ExtraKey::PromptEmbeds(_) => Some(key.clone()),
    });
    let salt = block.salt.iter().filter(|_| starts_event);
    let salt = salt.map(|salt| ExtraKey::Salt(format!("dynamo-cache-salt:{salt}").into()));
    marked.chain(salt).collect()
}

/// The number that Dynamo's front end makes of a media id.
fn media_hash(id: &str) -> u64 {
    let is_digest = id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    let start = is_digest.then(|| u64::from_str_radix(&id[..16], 16).ok()).flatten();
    start.unwrap_or_else(|| XxHash3_64::oneshot(id.as_bytes()))
}

//! Keys that nothing read, but whose names suggest that they change the cache.
//!
//! New architectures often keep an old `model_type` and add a key. A key's name is split into
//! words, and the words decide whether it may matter.

use serde_json::Value;

use super::json::Object;

/// Words for things that a model keeps beside, or in place of, each layer's K and V.
const ADDS_MEMORY: &str = "conv conv1d cross delta gdn gla hybrid indexer kda lightning linear \
    loop loops lru mamba recurrence recurrent rwkv ssm state ut";

/// Words for things that change the size of K and V, or how long they are kept.
const CHANGES_SIZE: &str = "cache chunk chunked cla compress compressed compression configs global \
    head heads index interleaved kv latent local mla mqa pattern share shared sharing sink sinks \
    sliding swa talker types window";

/// Words that matter in the name of a list or a section, which may set some layers apart.
const SETS_LAYERS_APART: &str = "attention attn block blocks layer layers sparse";

/// Words that put a key in another part of the model, or in training.
const ELSEWHERE: &str = "act activation alpha audio beta bias classifier dropout dt emb embd embed \
    embedding embeddings encoder entropy eps epsilon expert experts ff ffn freeze gate gating id \
    ids image img init intermediate kernels lm loss mlp mm moe mrope mtp multiplier multipliers \
    norm output position pretraining proj rope rotary router scale scaling seconds slice step \
    theta tie token tokenizer video vision visual vocab";

/// Keys with such words that say nothing of the cache, or that repeat what other keys say.
const HARMLESS: &str = "cache_implementation chunk_size chunk_size_feed_forward cla_share_factor \
    cross_attention_hidden_size dual_chunk_attention_config index_n_heads index_topk \
    linear_a_log_max linear_a_log_min linear_allow_neg_eigval local_rank mamba_chunk_size \
    mla_use_nope num_attention_heads_per_layer num_query_heads num_sliding_attention_heads \
    qk_head_dim qk_nope_head_dim swa_num_attention_heads use_cache use_flash_attn \
    use_shared_attention_adapter use_shared_block_lora";

/// The most keys that are reported of one config.
pub(super) const MAX_REPORTED: usize = 16;

/// A key that the reader did not use, although it may bear on the cache.
pub(super) struct Unread<'a> {
    pub(super) key: &'a str,
    pub(super) may_add_memory: bool,
}

pub(super) fn find<'a>(object: &'a Object, is_read: impl Fn(&str) -> bool) -> Vec<Unread<'a>> {
    let suspect = |(key, value): (&'a String, &Value)| {
        if !is_set(value) || is_read(key) || is_in(HARMLESS, key) {
            return None;
        }
        let lower = key.to_lowercase();
        let has_word = |list| lower.split(['_', '-']).any(|word| is_in(list, word));
        let may_add_memory = has_word(ADDS_MEMORY);
        // A key about K and V, or one that lists layers, matters whatever else it names.
        let is_elsewhere = has_word(ELSEWHERE) && !has_word("kv") && !lower.ends_with("layer_ids");
        let may_matter = may_add_memory
            || has_word(CHANGES_SIZE)
            || (value.is_array() || value.is_object()) && has_word(SETS_LAYERS_APART)
            || ["key_value", "layer_group", "multi_query"]
                .iter()
                .any(|words| lower.contains(words));
        (may_matter && !is_elsewhere).then_some(Unread { key, may_add_memory })
    };
    object.iter().filter_map(suspect).collect()
}

/// Whether `word` is in a list that has spaces between its words.
pub(super) fn is_in(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

/// Whether a value turns something on.
fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(entries) => !entries.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
    }
}

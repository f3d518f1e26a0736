//! The language model in a config, which a multimodal model nests inside its own.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{
    error::{Result, unsupported},
    json::Object,
    keys::Keys,
    unread::{self, Unread},
};
use crate::DType;

/// Where the language model may be. The first is transformers' usual place.
const SECTIONS: [&str; 6] =
    ["text_config", "llm_config", "language_config", "thinker_config", "decoder", "decoder_config"];

/// Models that fill their `text_config` with other defaults than its family's.
const OWN_DEFAULTS: [&str; 2] = ["glmasr", "voxtral"];

pub(super) struct NestedConfig<'a> {
    /// The language model's config, and then each one around it.
    levels: Vec<&'a Object>,
}

impl<'a> NestedConfig<'a> {
    pub(super) fn of(root: &'a Object) -> Self {
        let inner =
            |outer: &&'a Object| SECTIONS.iter().find_map(|&key| outer.get(key)?.as_object());
        let mut levels = Vec::from_iter(std::iter::successors(Some(root), inner));
        levels.reverse();
        Self { levels }
    }

    pub(super) fn language_model(&self) -> &'a Object {
        self.levels[0]
    }

    /// The innermost `model_type` that is given.
    pub(super) fn model_type(&self) -> Result<Option<&'a str>> {
        let is_given = |name: &&Value| !name.is_null() && *name != "";
        let name = self.levels.iter().find_map(|level| level.get("model_type").filter(is_given));
        name.map(|name| name.as_str().ok_or_else(|| unsupported(("model_type", name)))).transpose()
    }

    pub(super) fn dtype(&self, keys: Keys<'a>) -> Result<Option<DType>> {
        let named = |&level| keys.behind(Some(level)).dtype(&["dtype", "torch_dtype"]).transpose();
        self.levels.iter().find_map(named).transpose()
    }

    /// Whether each layer also attends to an encoder's output.
    pub(super) fn has_encoder(&self, keys: Keys) -> Result<bool> {
        let key = "is_encoder_decoder";
        let outer_says = self.levels.get(1).and_then(|outer| outer.get(key)) == Some(&true.into());
        Ok(keys.is_on(key)? | keys.is_on("add_cross_attention")? | outer_says)
    }

    pub(super) fn has_quantized_cache(&self) -> bool {
        let mut sections = self.levels.iter().filter_map(|level| level.get("quantization_config"));
        sections.any(|section| {
            ["kv_cache_scheme", "kv_cache_quant_algo"].iter().any(|key| !section[key].is_null())
        })
    }

    /// Whether an absent key may mean something else than it does in the family alone.
    pub(super) fn has_own_defaults(&self) -> bool {
        self.levels.get(1).is_some_and(|outer| {
            let name = outer.get("model_type").and_then(Value::as_str);
            !outer.contains_key(SECTIONS[0])
                || name.is_some_and(|name| OWN_DEFAULTS.contains(&name))
        })
    }

    /// Whether a config around the language model's has this key.
    pub(super) fn has_outside(&self, key: &str) -> bool {
        self.levels[1..].iter().any(|level| level.get(key).is_some_and(|value| !value.is_null()))
    }

    /// The keys at any level that may matter, and were not read. Only the language model's are read,
    /// so an outer key is unread unless the language model has it too.
    pub(super) fn unread(&self, asked: &BTreeSet<&str>) -> Vec<Unread<'a>> {
        let mut seen = BTreeSet::new();
        let is_read = |key: &str| asked.contains(key) && self.language_model().contains_key(key);
        let all = self.levels.iter().flat_map(|level| unread::find(level, is_read));
        all.filter(|unread| seen.insert(unread.key)).take(unread::MAX_REPORTED).collect()
    }
}

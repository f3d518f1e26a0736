//! A config's values, by type, falling back on its family's defaults.
//!
//! Families spell one setting in several ways, so a setting is asked for by a list of spellings.
//! The first is the usual one, which errors and defaults use. Every key that is asked for is
//! recorded, so that those which nothing asked for can be reported.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use serde_json::Value;

use super::{
    error::{HfConfigError, Result, invalid, unsupported},
    json::Object,
};
use crate::DType;

pub(super) type Spellings<'a> = &'a [&'static str];
/// A key, and its value.
pub(super) type Found<'a> = (&'static str, &'a Value);

pub(super) const LAYERS: Spellings =
    &["num_hidden_layers", "n_layer", "num_layers", "n_layers", "num_transformer_layers"];
pub(super) const HIDDEN: Spellings = &["hidden_size", "n_embd", "n_embed", "d_model", "dim"];
pub(super) const HEADS: Spellings =
    &["num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"];
pub(super) const KV_HEADS: Spellings = &[
    "num_key_value_heads",
    "num_kv_heads",
    "n_head_kv",
    "n_kv_heads",
    "kv_n_heads",
    "multi_query_group_num",
    "num_attention_groups",
    "num_query_groups",
];
pub(super) const HEAD_DIM: Spellings =
    &["head_dim", "attention_head_dim", "kv_channels", "d_kv", "hidden_size_per_head"];
pub(super) const WINDOW: Spellings =
    &["sliding_window", "sliding_window_size", "attention_window_size", "window_size"];

/// The largest count.
const MAX_COUNT: i32 = i32::MAX;

/// The keys, defaults and guesses that reading one config has used.
#[derive(Default)]
pub(super) struct ReadLog {
    pub(super) asked: BTreeSet<&'static str>,
    pub(super) defaults: BTreeMap<&'static str, usize>,
    pub(super) assumptions: Vec<String>,
}

#[derive(Clone, Copy)]
pub(super) struct Keys<'a> {
    object: &'a Object,
    /// Values that come before the object's own: one layer's, or a section's.
    overlay: Option<&'a Object>,
    defaults: &'a [(&'static str, usize)],
    log: &'a RefCell<ReadLog>,
}

impl<'a> Keys<'a> {
    pub(super) fn new(
        object: &'a Object,
        defaults: &'a [(&'static str, usize)],
        log: &'a RefCell<ReadLog>,
    ) -> Self {
        Self { object, overlay: None, defaults, log }
    }

    /// The same keys, with the values in `overlay` taking precedence.
    pub(super) fn behind(self, overlay: Option<&'a Object>) -> Self {
        Self { overlay: overlay.or(self.overlay), ..self }
    }

    /// States a guess at the model's structure, once.
    pub(super) fn assume(self, assumption: String) {
        let assumptions = &mut self.log.borrow_mut().assumptions;
        if !assumptions.contains(&assumption) {
            assumptions.push(assumption);
        }
    }

    /// Records keys whose meaning is known, though their values are not needed.
    pub(super) fn skip(self, keys: Spellings) {
        self.log.borrow_mut().asked.extend(keys);
    }

    /// The first of these spellings that is present and not null.
    pub(super) fn find(self, keys: Spellings) -> Option<Found<'a>> {
        self.skip(keys);
        self.overlay.into_iter().chain([self.object]).find_map(|object| {
            keys.iter().find_map(|&key| Some((key, object.get(key).filter(|v| !v.is_null())?)))
        })
    }

    /// As in transformers, an absent key takes the family's default, and a null one does not.
    fn default(self, keys: Spellings) -> Option<usize> {
        let &(key, default) = self.defaults.iter().find(|(key, _)| *key == keys[0])?;
        if self.object.contains_key(key) {
            return None;
        }
        self.log.borrow_mut().defaults.insert(key, default);
        Some(default)
    }

    pub(super) fn count(self, keys: Spellings) -> Result<Option<usize>> {
        self.find(keys).map_or_else(|| Ok(self.default(keys)), |found| count(found).map(Some))
    }

    pub(super) fn required(self, keys: Spellings) -> Result<usize> {
        self.count(keys)?.ok_or(HfConfigError::Missing { key: keys[0] })
    }

    /// A count that is not 0.
    pub(super) fn size(self, keys: Spellings) -> Result<usize> {
        match (self.required(keys)?, self.find(keys)) {
            (0, Some(found)) => Err(invalid(found, "at least 1".into())),
            (size, _) => Ok(size),
        }
    }

    /// A flag, whose default is written as 0 or 1. As in Python, a null one that the family reads
    /// is off.
    pub(super) fn flag(self, key: &'static str) -> Result<Option<bool>> {
        let Some(found @ (_, value)) = self.find(&[key]) else {
            let is_read = self.defaults.iter().any(|(known, _)| *known == key);
            return Ok(is_read.then(|| self.default(&[key]).is_some_and(|default| default != 0)));
        };
        let digit = || count(found).ok().filter(|digit| *digit <= 1).map(|digit| digit == 1);
        let flag = value.as_bool().or_else(digit);
        flag.map(Some).ok_or_else(|| invalid(found, "true or false".into()))
    }

    pub(super) fn is_on(self, key: &'static str) -> Result<bool> {
        Ok(self.flag(key)? == Some(true))
    }

    pub(super) fn text(self, key: &'static str) -> Result<Option<&'a str>> {
        let text = |found: Found<'a>| found.1.as_str().ok_or_else(|| unsupported(found));
        self.find(&[key]).map(text).transpose()
    }

    pub(super) fn section(self, key: &'static str) -> Result<Option<&'a Object>> {
        let object = |found: Found<'a>| found.1.as_object().ok_or_else(|| unsupported(found));
        self.find(&[key]).map(object).transpose()
    }

    pub(super) fn dtype(self, keys: Spellings) -> Result<Option<DType>> {
        let parse = |found: Found| {
            let name = found.1.as_str().map(|name| name.trim_start_matches("torch."));
            name.and_then(DType::from_name).ok_or_else(|| unsupported(found))
        };
        self.find(keys).filter(|(_, value)| **value != "auto").map(parse).transpose()
    }

    /// A list, or a string of letters, with one entry for each layer. Entries for draft layers may
    /// follow, and are dropped.
    pub(super) fn for_each_layer<T>(
        self,
        keys: Spellings,
        num_layers: usize,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>> {
        let Some(found @ (key, value)) = self.find(keys) else { return Ok(None) };
        let len = len_of(value);
        if !(num_layers..=num_layers + self.num_draft_layers()?).contains(&len) {
            let expected = format!("a list of the {num_layers} layers, where it has {len} entries");
            return Err(invalid(found, expected));
        }
        let read = |entry: &Value| read(entry).ok_or_else(|| unsupported((key, entry)));
        let entries: Result<_> = match value {
            Value::String(letters) => {
                letters.chars().take(num_layers).map(|c| read(&c.to_string().into())).collect()
            }
            _ => value.as_array().into_iter().flatten().take(num_layers).map(read).collect(),
        };
        entries.map(Some)
    }

    /// For each layer, whether a list of layer numbers names it. The first layer is `first`.
    pub(super) fn listed_layers(
        self,
        key: &'static str,
        first: usize,
        num_layers: usize,
    ) -> Result<Option<Vec<bool>>> {
        let Some(found) = self.find(&[key]) else { return Ok(None) };
        let mut is_listed = vec![false; num_layers];
        for number in found.1.as_array().ok_or_else(|| unsupported(found))? {
            let index = count((key, number))?.checked_sub(first);
            // A model that was cut short for a test keeps the whole model's list.
            if let Some(slot) = is_listed.get_mut(index.ok_or_else(|| unsupported(found))?) {
                *slot = true;
            }
        }
        Ok(Some(is_listed))
    }

    /// Layers for multi-token prediction, which only speculative decoding runs.
    pub(super) fn num_draft_layers(self) -> Result<usize> {
        let spellings = [
            "num_nextn_predict_layers",
            "num_mtp_layers",
            "mtp_num_hidden_layers",
            "num_mtp_modules",
        ];
        Ok(self.count(&spellings)?.unwrap_or(0))
    }
}

/// The entries of a list, or the letters of a string.
pub(super) fn len_of(value: &Value) -> usize {
    let letters = || value.as_str().map_or(0, |letters| letters.chars().count());
    value.as_array().map_or_else(letters, Vec::len)
}

/// A whole number, even if it was written as a float.
pub(super) fn whole(value: &Value) -> Option<usize> {
    let is_whole = |n: &f64| n.fract() == 0.0 && (0.0..=f64::from(MAX_COUNT)).contains(n);
    value.as_f64().filter(is_whole).map(|number| number as usize)
}

fn count(found: Found) -> Result<usize> {
    whole(found.1).ok_or_else(|| invalid(found, format!("a whole number from 0 to {MAX_COUNT}")))
}

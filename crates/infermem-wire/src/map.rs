//! The map of a dynamic value.

use std::fmt;
use std::ops::{Deref, DerefMut};

use serde::{Serialize, Serializer};

use crate::Value;

/// A map inside a newtype of this name gets a 16-bit header however few its entries.
pub(crate) const WIDE_NAME: &str = "_WideMap";

/// The entries of a [`Value::Map`], in wire order. It dereferences to a vector of them.
///
/// vLLM sizes a struct's header before it leaves out the fields that have their defaults, so the
/// header may be longer than it need be. A decoded map remembers that, to re-encode to the same
/// bytes; equality ignores it.
///
/// ```
/// use infermem_wire::{Map, Value};
///
/// let mut map = Map::default();
/// map.push((Value::Str("max_tokens".into()), Value::Int(64)));
/// assert_eq!(Value::Map(map).get("max_tokens").and_then(Value::as_int), Some(64));
/// ```
#[derive(Clone, Default)]
pub struct Map {
    pub(crate) entries: Vec<(Value, Value)>,
    pub(crate) wide_header: bool,
}

impl From<Vec<(Value, Value)>> for Map {
    fn from(entries: Vec<(Value, Value)>) -> Self {
        Self { entries, wide_header: false }
    }
}

impl FromIterator<(Value, Value)> for Map {
    fn from_iter<I: IntoIterator<Item = (Value, Value)>>(entries: I) -> Self {
        Vec::from_iter(entries).into()
    }
}

impl IntoIterator for Map {
    type Item = (Value, Value);
    type IntoIter = std::vec::IntoIter<(Value, Value)>;

    fn into_iter(self) -> Self::IntoIter {
        self.entries.into_iter()
    }
}

impl Deref for Map {
    type Target = Vec<(Value, Value)>;

    fn deref(&self) -> &Self::Target {
        &self.entries
    }
}

impl DerefMut for Map {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.entries
    }
}

impl PartialEq for Map {
    fn eq(&self, other: &Self) -> bool {
        self.entries == other.entries
    }
}

impl fmt::Debug for Map {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter().map(|(key, value)| (key, value))).finish()
    }
}

impl Serialize for Map {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        struct Entries<'a>(&'a Map);

        impl Serialize for Entries<'_> {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
            }
        }

        if self.wide_header {
            serializer.serialize_newtype_struct(WIDE_NAME, &Entries(self))
        } else {
            Entries(self).serialize(serializer)
        }
    }
}

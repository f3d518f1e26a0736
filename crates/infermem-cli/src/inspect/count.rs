//! Counts a message's values without keeping them.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, MapAccess, SeqAccess, Visitor},
};

/// A value and all those within it.
pub struct NumValues(pub usize);

impl<'de> Deserialize<'de> for NumValues {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Counter).map(Self)
    }
}

struct Counter;

macro_rules! count_one {
    ($($method:ident($($type:ty)?))*) => {$(
        fn $method<E>(self $(, _: $type)?) -> Result<usize, E> {
            Ok(1)
        }
    )*};
}

impl<'de> Visitor<'de> for Counter {
    type Value = usize;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    count_one!(visit_unit() visit_bool(bool) visit_u64(u64) visit_i64(i64) visit_f64(f64));
    count_one!(visit_str(&str) visit_bytes(&[u8]));

    /// An ext value.
    fn visit_newtype_struct<D: Deserializer<'de>>(self, pair: D) -> Result<usize, D::Error> {
        IgnoredAny::deserialize(pair).map(|_| 1)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<usize, A::Error> {
        let mut count = 1;
        while let Some(NumValues(item)) = items.next_element()? {
            count += item;
        }
        Ok(count)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<usize, A::Error> {
        let mut count = 1;
        while let Some((NumValues(key), NumValues(value))) = entries.next_entry()? {
            count += key + value;
        }
        Ok(count)
    }
}

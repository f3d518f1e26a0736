//! JSON that is parsed only as far as it is looked at.
//!
//! A `serde_json::Value` would take sixteen times the size of a list of ids, and round long numbers.

use std::{borrow::Cow, fmt};

use anyhow::{Context, Result, bail, ensure};
use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

use super::MAX_TOKENS;
use crate::input;

const MAX_FIELDS: usize = 1 << 16;

/// A value whose syntax has been checked.
#[derive(Clone, Copy, Debug)]
pub struct Json<'a> {
    /// The field that it is, or is an item of.
    pub name: &'static str,
    source: &'a str,
}

#[derive(Debug, Default)]
pub struct Object<'a>(Vec<(Text<'a>, &'a RawValue)>);

impl<'a> Object<'a> {
    pub fn parse(source: &'a str) -> serde_json::Result<Self> {
        serde_json::from_str(source)
    }

    /// A field that is null counts as absent.
    pub fn get(&self, name: &'static str) -> Result<Option<Json<'a>>> {
        let mut found = self.0.iter().filter(|(key, _)| *key.0 == *name.as_bytes());
        let source = found.next().map(|(_, value)| value.get());
        ensure!(found.next().is_none(), "duplicate field `{name}`");
        Ok(source.filter(|&source| source != "null").map(|source| Json { name, source }))
    }

    pub fn require(&self, name: &'static str) -> Result<Json<'a>> {
        self.get(name)?.with_context(|| format!("missing field `{name}`"))
    }

    /// The first of these fields that is there.
    pub fn any(&self, names: &[&'static str]) -> Result<Option<Json<'a>>> {
        names.iter().find_map(|name| self.get(name).transpose()).transpose()
    }

    /// The object in a field, if the field has one.
    pub fn child(&self, name: &'static str) -> Result<Option<Self>> {
        self.get(name)?.filter(|value| value.is_object()).map(Json::object).transpose()
    }

    /// Its keys and values, by key. Messages will call each value `name`.
    pub fn into_sorted(
        mut self,
        name: &'static str,
    ) -> impl Iterator<Item = (Cow<'a, [u8]>, Json<'a>)> {
        self.0.sort_by(|a, b| a.0.0.cmp(&b.0.0));
        self.0.into_iter().map(move |(key, value)| (key.0, Json { name, source: value.get() }))
    }
}

impl<'a> Json<'a> {
    pub fn is_object(self) -> bool {
        self.source.starts_with('{')
    }

    pub fn is_list(self) -> bool {
        self.source.starts_with('[')
    }

    pub fn is_string(self) -> bool {
        self.source.starts_with('"')
    }

    pub fn object(self) -> Result<Object<'a>> {
        ensure!(self.is_object(), "`{}` must hold objects, not {self}", self.name);
        Ok(Object::parse(self.source)?)
    }

    pub fn for_each(self, mut each: impl FnMut(Self) -> Result<()>) -> Result<()> {
        let name = self.name;
        ensure!(self.is_list(), "`{name}` must be a list, not {self}");
        let mut outcome = Ok(());
        let items = Items(|source| {
            outcome = each(Self { name, source });
            outcome.is_ok()
        });
        // If `each` fails, the parser complains of the items that are left.
        let parsed = serde_json::Deserializer::from_str(self.source).deserialize_seq(items);
        outcome.and(parsed.map_err(Into::into))
    }

    pub fn is_empty_list(self) -> bool {
        self.is_list() && self.source[1..].trim_start() == "]"
    }

    /// Whether it is a list whose first item is a whole number.
    pub fn is_list_of_numbers(self) -> bool {
        let first = self.source.strip_prefix('[').and_then(|items| items.split([',', ']']).next());
        first.is_some_and(|first| Self { source: first.trim(), ..self }.whole().is_some())
    }

    /// Whether it is a list whose first item is an object.
    pub fn is_list_of_objects(self) -> bool {
        self.is_list() && self.source[1..].trim_start().starts_with('{')
    }

    /// A string's bytes, or any other value as it is written.
    pub fn text(self) -> Result<Cow<'a, [u8]>> {
        Ok(match self.is_string() {
            true => serde_json::from_str::<Text<'_>>(self.source)?.0,
            false => self.source.as_bytes().into(),
        })
    }

    /// As it is written, less any quotes: numbers and times have no escapes.
    pub fn unquoted(self) -> &'a str {
        let inner = self.source.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        inner.map_or(self.source, str::trim)
    }

    /// An integer, even in quotes or as a float, so long as the float is exact.
    pub fn whole(self) -> Option<i128> {
        let text = self.unquoted();
        if let Ok(whole) = text.parse() {
            return Some(whole);
        }
        // In many countries "2.000" is two thousand.
        if self.is_string() && text.len() <= 7 && text.ends_with(".000") {
            return None;
        }
        let is_exact = |float: &f64| float.fract() == 0.0 && float.abs() < (1u64 << 53) as f64;
        let float = || text.parse().ok().filter(is_exact).map(|float| float as i128);
        text.strip_suffix(".0").and_then(|digits| digits.parse().ok()).or_else(float)
    }

    /// A number of tokens.
    pub fn length(self, min: usize) -> Result<usize> {
        match self.whole().and_then(|length| length.try_into().ok()) {
            Some(length) if (min..=MAX_TOKENS).contains(&length) => Ok(length),
            _ => bail!(
                "`{}` must be a whole number from {min} to {MAX_TOKENS}, not {self}",
                self.name
            ),
        }
    }
}

/// Its start, for an error.
impl fmt::Display for Json<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&input::brief(self.source, 40).replace(char::is_control, " "))
    }
}

/// A string as bytes, since logs have halves of surrogate pairs, which a `str` cannot hold.
#[derive(Debug, Deserialize)]
#[serde(transparent)]
struct Text<'a>(#[serde(borrow)] Cow<'a, [u8]>);

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Fields;
        impl<'de> Visitor<'de> for Fields {
            type Value = Object<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Object<'de>, A::Error> {
                let mut fields = Vec::new();
                while let Some(field) = map.next_entry()? {
                    if fields.len() == MAX_FIELDS {
                        let message = format!("an object has more than {MAX_FIELDS} fields");
                        return Err(de::Error::custom(message));
                    }
                    fields.push(field);
                }
                Ok(Object(fields))
            }
        }
        deserializer.deserialize_map(Fields)
    }
}

/// Passes a list's items to a function, until it gives false.
struct Items<F>(F);

impl<'de, F: FnMut(&'de str) -> bool> Visitor<'de> for Items<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while items.next_element::<&RawValue>()?.is_some_and(|item| self.0(item.get())) {}
        Ok(())
    }
}

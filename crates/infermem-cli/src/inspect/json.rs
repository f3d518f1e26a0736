//! A message as JSON, with nothing left out.

use std::collections::HashSet;
use std::io::{self, Write};

use infermem::wire::{Map, Value};
use serde::{Serialize, Serializer};
use serde_json::ser::Formatter;

use super::message::{Found, Message, hex};

#[derive(Serialize)]
struct Report<'a> {
    frame_bytes: Vec<usize>,
    tensors: Vec<Described>,
    value: Node<'a>,
}

#[derive(Serialize)]
struct Described {
    dtype: String,
    shape: Vec<usize>,
    frame: Option<usize>,
    sha256: String,
}

/// What plain JSON cannot say.
#[derive(Serialize)]
enum Tagged<'a> {
    #[serde(rename = "$tensor")]
    Tensor(Described),
    #[serde(rename = "$float")]
    Float(String),
    #[serde(rename = "$bin")]
    Bin(String),
    #[serde(rename = "$ext")]
    Ext { code: i8, hex: String },
    #[serde(rename = "$map")]
    Map(Vec<(Node<'a>, Node<'a>)>),
}

struct Node<'a>(&'a Message, &'a Value);

pub fn write(message: &Message, out: &mut dyn Write) -> io::Result<()> {
    let report = Report {
        frame_bytes: message.frames.iter().map(|frame| frame.len()).collect(),
        tensors: message.tensors().iter().map(|found| describe(message, found)).collect(),
        value: Node(message, &message.value),
    };
    report.serialize(&mut serde_json::Serializer::with_formatter(&mut *out, Ascii))?;
    writeln!(out)
}

fn describe(message: &Message, found: &Found) -> Described {
    Described {
        dtype: found.tensor.dtype().to_string(),
        shape: found.tensor.shape().to_vec(),
        frame: found.frame,
        sha256: message.sha256(found),
    }
}

impl Serialize for Node<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(message, value) = *self;
        if let Some(found) = message.tensor(value) {
            return Tagged::Tensor(describe(message, &found)).serialize(serializer);
        }
        let tagged = match value {
            Value::Float(float) if !float.is_finite() => Tagged::Float(float.to_string()),
            Value::Bin(data) => Tagged::Bin(hex(data)),
            Value::Ext(ext) => Tagged::Ext { code: ext.code, hex: hex(&ext.data) },
            Value::Array(items) => {
                return serializer.collect_seq(items.iter().map(|item| Node(message, item)));
            }
            Value::Map(map) => {
                let entries = map.iter().map(|(k, v)| (Node(message, k), Node(message, v)));
                if is_object(map) {
                    return serializer.collect_map(entries);
                }
                Tagged::Map(entries.collect())
            }
            plain => return plain.serialize(serializer),
        };
        tagged.serialize(serializer)
    }
}

/// Whether a JSON object would lose no entry, and could not be taken for a tagged value.
fn is_object(map: &Map) -> bool {
    let mut keys = HashSet::new();
    map.iter().all(|(key, _)| key.as_str().is_some_and(|k| !k.starts_with('$') && keys.insert(k)))
}

/// JSON escapes only the first 32 control characters, and terminals obey others too.
struct Ascii;

impl Formatter for Ascii {
    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        text.encode_utf16().try_for_each(|unit| match unit {
            ..0x7f => out.write_all(&[unit as u8]),
            _ => write!(out, "\\u{unit:04x}"),
        })
    }
}

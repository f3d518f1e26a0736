//! A message as an indented outline, for people.

use std::io::{self, Write};

use infermem::wire::{Ext, Value};

use super::message::{Found, Message, hex};
use crate::{input::brief, size::Bytes};

const MAX_CHARS: usize = 200;
const MAX_ITEMS: usize = 32;
const MAX_HEX_BYTES: usize = 32;

/// Writes as it goes, since indenting can make the text hundreds of times as long as the message.
pub fn write(message: &Message, out: &mut dyn Write) -> io::Result<()> {
    let len_bytes = message.frames.iter().map(|frame| frame.len() as u64).sum();
    let (frames, tensors) = (message.frames.len(), message.tensors().len());
    writeln!(
        out,
        "{}, {}, {}",
        count(frames, "frame"),
        Bytes(len_bytes),
        count(tensors, "tensor")
    )?;
    Outline { message, out }.entry(0, "value:", &message.value)
}

struct Outline<'a> {
    message: &'a Message,
    out: &'a mut dyn Write,
}

impl Outline<'_> {
    fn entry(&mut self, depth: usize, label: &str, value: &Value) -> io::Result<()> {
        let indent = "  ".repeat(depth);
        if let Some(line) = self.line(value) {
            return writeln!(self.out, "{indent}{label} {line}");
        }
        writeln!(self.out, "{indent}{label}")?;
        if let Value::Map(entries) = value {
            return entries.iter().try_for_each(|(key, value)| match scalar(key) {
                Some(key) => self.entry(depth + 1, &format!("{key}:"), value),
                None => {
                    self.entry(depth + 1, "key:", key)?;
                    self.entry(depth + 1, "value:", value)
                }
            });
        }
        let mut items = value.as_array().unwrap_or_default().iter().enumerate();
        items.try_for_each(|(index, item)| self.entry(depth + 1, &format!("[{index}]"), item))
    }

    /// `None` if it needs a line for each of its parts.
    fn line(&self, value: &Value) -> Option<String> {
        if let Some(found) = self.message.tensor(value) {
            return Some(self.tensor(&found));
        }
        match value {
            Value::Map(entries) => entries.is_empty().then(|| "{}".to_owned()),
            Value::Array(items) if items.iter().all(is_scalar) => {
                let mut shown = Vec::from_iter(items.iter().take(MAX_ITEMS).filter_map(scalar));
                if items.len() > MAX_ITEMS {
                    shown.push(format!("… {} more", items.len() - MAX_ITEMS));
                }
                Some(format!("[{}]", shown.join(", ")))
            }
            _ => scalar(value),
        }
    }

    fn tensor(&self, found: &Found) -> String {
        let Found { tensor, frame } = found;
        format!(
            "tensor {} {:?}, {} {}, sha256 {}",
            tensor.dtype(),
            tensor.shape(),
            Bytes(tensor.len_bytes() as u64),
            frame.map_or("inline".to_owned(), |index| format!("in frame {index}")),
            &self.message.sha256(found)[..16],
        )
    }
}

fn is_scalar(value: &Value) -> bool {
    !matches!(value, Value::Array(_) | Value::Map(_) | Value::Tensor(_))
}

fn scalar(value: &Value) -> Option<String> {
    let size = |data: &[u8]| Bytes(data.len() as u64);
    Some(match value {
        Value::Nil => "nil".to_owned(),
        Value::Bool(value) => value.to_string(),
        Value::Int(value) => value.to_string(),
        Value::Float(value) => format!("{value:?}"),
        // `Debug` escapes control characters, and those that turn the text's direction.
        Value::Str(text) => format!("{:?}", brief(text, MAX_CHARS)),
        Value::Bin(data) => format!("bytes({}{})", size(data), start_of(data)),
        Value::Ext(Ext { code: 1, data }) => format!("pickle({})", size(data)),
        Value::Ext(Ext { code: 2, data }) => format!("cloudpickle({})", size(data)),
        Value::Ext(Ext { code, data }) => format!("ext{code}({}{})", size(data), start_of(data)),
        Value::Array(_) | Value::Map(_) | Value::Tensor(_) => return None,
    })
}

fn start_of(data: &[u8]) -> String {
    match data.len() {
        0 => String::new(),
        1..=MAX_HEX_BYTES => format!(": {}", hex(data)),
        _ => format!(": {}…", hex(&data[..MAX_HEX_BYTES])),
    }
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

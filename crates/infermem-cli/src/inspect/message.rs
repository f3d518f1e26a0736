//! A message of unknown type, and the tensors in it.

use std::{cell::OnceCell, collections::BTreeMap};

use anyhow::{Result, ensure};
use infermem::wire::{Bytes, Decoder, Tensor, Value, WireDType};
use sha2::{Digest, Sha256};

use super::count::NumValues;

/// A `Value` takes 48 bytes, even for a nil that is one byte on the wire.
const MAX_VALUES: usize = 1 << 24;

pub struct Message {
    pub frames: Vec<Bytes>,
    /// Decoded from frame 0 alone, so every triple that names a frame is still an array. Given the
    /// other frames, a `Value` would forget the index, and give each frame to one triple only.
    pub value: Value,
    /// One for each frame, since any number of triples may name it.
    digests: Vec<OnceCell<String>>,
}

/// A triple whose dtype is known and whose data has the right length.
pub struct Found {
    pub tensor: Tensor,
    /// `None` when the data is inline.
    pub frame: Option<usize>,
}

impl Message {
    /// `frames` is not empty.
    pub fn decode(frames: Vec<Bytes>) -> Result<Self> {
        let NumValues(count) = Decoder::new().decode(&frames[..1])?;
        ensure!(count <= MAX_VALUES, "it has {count} values, and the limit is {MAX_VALUES}");
        let value = Decoder::new().decode(&frames[..1])?;
        Ok(Self { digests: vec![OnceCell::new(); frames.len()], frames, value })
    }

    /// The tensor that `value`, a part of this message, stands for.
    pub fn tensor(&self, value: &Value) -> Option<Found> {
        if let Some(tensor) = value.as_tensor() {
            return Some(Found { tensor: tensor.clone(), frame: None });
        }
        let (dtype, shape, index) = reference(value)?;
        let tensor = Tensor::from_bytes(dtype, &shape, self.frames.get(index)?.clone()).ok()?;
        Some(Found { tensor, frame: Some(index) })
    }

    /// Every tensor, in wire order.
    pub fn tensors(&self) -> Vec<Found> {
        let mut tensors = Vec::new();
        visit(&self.value, &mut |value| tensors.extend(self.tensor(value)));
        tensors
    }

    /// The digest of its bytes, in hex.
    pub fn sha256(&self, found: &Found) -> String {
        let digest = || {
            let data = found.tensor.as_bytes().expect("a tensor on the wire is contiguous");
            hex(&Sha256::digest(data))
        };
        found.frame.map_or_else(digest, |index| self.digests[index].get_or_init(digest).clone())
    }

    /// Signs that a file is lost or damaged. They cannot be errors, because ordinary data may look
    /// like a triple.
    pub fn warnings(&self) -> Vec<String> {
        let mut is_used = vec![false; self.frames.len()];
        let mut misfits = BTreeMap::new();
        visit(&self.value, &mut |value| {
            let Some((dtype, shape, index)) = reference(value) else { return };
            if self.tensor(value).is_some() {
                is_used[index] = true;
            } else {
                misfits.entry(index).or_insert_with(|| format!("{dtype} {shape:?}"));
            }
        });

        let unused = (1..self.frames.len()).filter(|&index| !is_used[index]);
        let mut warnings = Vec::from_iter(unused.map(|index| match misfits.get(&index) {
            Some(triple) => format!(
                "{index}.bin has {} bytes, which does not fit the {triple} that names it",
                self.frames[index].len()
            ),
            None => format!("no tensor names {index}.bin"),
        }));
        let mut missing = misfits.range(self.frames.len()..);
        if let Some((index, triple)) = missing.next() {
            let others = match missing.count() {
                0 => String::new(),
                count => format!(", and so are {count} more"),
            };
            warnings.push(format!("{index}.bin, which a {triple} names, is missing{others}"));
        }
        warnings
    }
}

/// The parts of a triple that names a frame, whether or not that frame fits.
fn reference(value: &Value) -> Option<(WireDType, Vec<usize>, usize)> {
    let [dtype, shape, index] = value.as_array()? else { return None };
    let index = index.as_int().filter(|&index| index > 0)?;
    let dtype = dtype.as_str()?.parse().ok()?;
    let shape = shape.as_array().filter(|shape| shape.len() <= Tensor::MAX_DIMENSIONS)?;
    Some((dtype, shape.iter().map(Value::as_int).collect::<Option<_>>()?, index))
}

/// The decoder has bounded the depth.
fn visit(value: &Value, each: &mut impl FnMut(&Value)) {
    each(value);
    match value {
        Value::Array(items) => items.iter().for_each(|item| visit(item, each)),
        Value::Map(entries) => {
            entries.iter().flat_map(|(key, value)| [key, value]).for_each(|part| visit(part, each));
        }
        _ => {}
    }
}

pub fn hex(bytes: &[u8]) -> String {
    let nibbles = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    nibbles.filter_map(|nibble| char::from_digit(nibble.into(), 16)).collect()
}

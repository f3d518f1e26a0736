//! A model's safetensors files, mapped into memory.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use safetensors::{Dtype, SafeTensors};

use crate::config::{field, read_json};

/// The file that lists the shards of a model that has several.
pub const INDEX_FILE: &str = "model.safetensors.index.json";

/// The names of the weight files of the model in `dir`.
pub fn weight_files(dir: &Path) -> Result<BTreeSet<String>> {
    let index = dir.join(INDEX_FILE);
    if !index.exists() {
        return Ok(["model.safetensors".to_owned()].into());
    }
    let shards: HashMap<String, String> =
        field(&read_json(&index)?, "weight_map", None).context(index.display().to_string())?;
    for name in shards.values() {
        let plain = Path::new(name).file_name().is_some_and(|file| file == name.as_str());
        ensure!(plain, "{} names {name:?}, which is not a file beside it", index.display());
    }
    Ok(shards.into_values().collect())
}

/// The tensors of all shards, by name.
#[derive(Debug, Default)]
pub struct Checkpoint {
    shards: Vec<Mmap>,
    tensors: BTreeMap<String, Location>,
}

#[derive(Debug)]
struct Location {
    shard: usize,
    bytes: Range<usize>,
    dtype: Dtype,
    shape: Vec<usize>,
}

impl Checkpoint {
    pub fn open(dir: &Path) -> Result<Self> {
        let mut checkpoint = Self::default();
        for path in weight_files(dir)?.iter().map(|name| dir.join(name)) {
            checkpoint.add(&path).with_context(|| format!("cannot read {}", path.display()))?;
        }
        if let Some(name) = checkpoint.tensors.keys().find(|name| name.ends_with(".bias")) {
            bail!("the model has biases ({name}), which are not supported");
        }
        Ok(checkpoint)
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        // SAFETY: the mapping is only read, and only while the model loads. As with any mapped
        // file, that relies on no other process rewriting the model meanwhile.
        let file = unsafe { Mmap::map(&File::open(path)?)? };
        let (header_len, metadata) = SafeTensors::read_metadata(&file)?;
        let data = size_of::<u64>() + header_len;
        for (name, info) in metadata.tensors() {
            let bytes = data + info.data_offsets.0..data + info.data_offsets.1;
            let (shard, dtype, shape) = (self.shards.len(), info.dtype, info.shape.clone());
            self.tensors.insert(name, Location { shard, bytes, dtype, shape });
        }
        self.shards.push(file);
        Ok(())
    }

    /// Every tensor's name and bytes, in order of name.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.tensors.iter().map(|(name, at)| (&**name, &self.shards[at.shard][at.bytes.clone()]))
    }

    /// The little-endian bf16 values of `name.weight`, which must have the given shape.
    pub fn weight(&self, name: &str, expected: &[usize]) -> Result<&[[u8; 2]]> {
        let name = format!("{name}.weight");
        let Location { shard, bytes, dtype, shape } =
            self.tensors.get(&name).with_context(|| format!("the model has no tensor {name}"))?;
        ensure!(*dtype == Dtype::BF16, "{name} is {dtype}, and only BF16 weights are supported");
        ensure!(shape == expected, "{name} has shape {shape:?}; config.json implies {expected:?}");
        Ok(self.shards[*shard][bytes.clone()].as_chunks().0)
    }
}

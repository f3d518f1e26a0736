//! What a token of cache costs in a model, and capacities that are given in bytes.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use infermem::{KvLayout, Layer};

use crate::{
    input,
    size::{Bytes, parse_bytes, parse_count},
};

#[derive(Debug)]
pub struct Model {
    pub file_name: String,
    pub layout: KvLayout,
    /// Never 0.
    pub bytes_per_token: u64,
}

impl Model {
    /// Reads a Hugging Face `config.json`.
    pub fn read(path: &Path) -> Result<Self> {
        let (name, text) = (input::name_of(path), input::read_all(path)?);
        let layout =
            KvLayout::from_hf_config(&String::from_utf8_lossy(&text)).context(name.clone())?;
        let bytes_per_token = layout.bytes_per_token().context(name.clone())? as u64;
        ensure!(
            bytes_per_token > 0,
            "{name}: no layer keeps every token, so a token of cache has no size in bytes"
        );
        Ok(Self { file_name: input::file_name_of(path), layout, bytes_per_token })
    }

    pub fn bytes_of(&self, tokens: usize) -> u64 {
        self.bytes_per_token.saturating_mul(tokens as u64)
    }

    pub fn num_full_layers(&self) -> usize {
        self.layout.layers().iter().filter(|layer| **layer == Layer::Full).count()
    }
}

/// The size of a cache, as a flag gives it.
#[derive(Clone, Copy, Debug)]
pub enum Capacity {
    Tokens(usize),
    Bytes(u64),
}

impl Capacity {
    /// `3M` is tokens, and `3MB` or `8GiB` is bytes.
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.trim_end().ends_with(['B', 'b']) {
            parse_bytes(text).map(Self::Bytes)
        } else {
            parse_count(text).map(Self::Tokens)
        }
    }

    /// The tokens that it holds. An error names `flag`.
    pub fn tokens(self, flag: &str, model: Option<&Model>) -> Result<usize> {
        let bytes = match self {
            Self::Tokens(tokens) => return Ok(tokens),
            Self::Bytes(bytes) => bytes,
        };
        let model = model.with_context(|| {
            format!(
                "{flag} is {}, and the tokens that fit in that depend on the model: \
                 add --model-config config.json, or give tokens, such as 3M",
                Bytes(bytes)
            )
        })?;
        ensure!(
            bytes == 0 || bytes >= model.bytes_per_token,
            "{flag} is {}, and one token takes {}",
            Bytes(bytes),
            Bytes(model.bytes_per_token)
        );
        Ok(usize::try_from(bytes / model.bytes_per_token).unwrap_or(usize::MAX))
    }
}

//! The flags that `replay` and `report` share, and the sizes of caches under them.

use std::{
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use infermem::kv::{self, Group};

use super::{Schedule, groups, memory::MemoryLimit};
use crate::{
    model::{Model, Serving},
    output,
    request_trace::{Source, Trace},
    size::{Bytes, parse_bytes, parse_count},
};

const DEFAULT_BLOCK_SIZE: usize = 16;
pub(super) const MAX_HOST_BLOCKS: usize = 1 << 30;

/// The requests, and how they are served.
#[derive(Clone, Debug, clap::Args)]
pub struct Traffic {
    #[command(flatten)]
    pub trace: Source,
    /// A Hugging Face config.json: its layer groups are replayed, and sizes can be bytes
    #[arg(long, value_name = "FILE")]
    model_config: Option<PathBuf>,
    #[command(flatten)]
    serving: Serving,
    /// In place of a config, what a token takes in a model of full attention, such as 128KiB
    #[arg(long, value_parser = parse_bytes, value_name = "BYTES", conflicts_with = "model_config")]
    bytes_per_token: Option<u64>,
    /// Tokens in a block, which a hybrid model's config otherwise chooses [default: 16]
    #[arg(long, value_parser = parse_count::<usize>, value_name = "TOKENS")]
    block_size: Option<usize>,
    /// Requests in flight
    #[arg(long, default_value = "1", value_parser = parse_count::<usize>, value_name = "N")]
    concurrency: usize,
    /// The most tokens of a prompt that run in one step, which matters to window layers
    #[arg(long, default_value = "8192", value_parser = parse_count::<usize>, value_name = "TOKENS")]
    prefill_tokens: usize,
    /// Run the prompts and skip decoding
    #[arg(long)]
    prompts_only: bool,
    /// The most of this machine's memory that the trace and its replays may take [default: 3GiB,
    /// or what a size that you give needs, if the machine has that]
    #[arg(long, value_parser = parse_bytes, value_name = "BYTES")]
    memory_limit: Option<u64>,
}

impl Traffic {
    pub fn inputs(&self) -> impl Iterator<Item = &Path> {
        self.trace.path.iter().chain(&self.model_config).map(PathBuf::as_path)
    }

    /// Says so if the trace is not the user's, unless `is_json`, when standard error may carry the JSON.
    pub fn read(&self, setup: &Setup, is_json: bool) -> Result<Trace> {
        if self.trace.path.is_none() && !is_json {
            let notice =
                "No trace given, so this is a built-in workload (`-` reads standard input).";
            output::print(io::stderr(), notice)?;
        }
        self.trace.read(setup.block_size)
    }

    /// Checks the flags and reads the config. `groups` stand in for a config's.
    pub fn setup(&self, groups: Option<&[Group]>) -> Result<Setup> {
        ensure!(self.concurrency > 0, "--concurrency must be at least 1");
        ensure!(
            (1..=kv::MAX_SEQUENCE_TOKENS).contains(&self.prefill_tokens),
            "--prefill-tokens must be from 1 to {}",
            kv::MAX_SEQUENCE_TOKENS
        );
        let block_size = self.block_size.unwrap_or(DEFAULT_BLOCK_SIZE);
        ensure!(
            (1..=kv::MAX_BLOCK_SIZE).contains(&block_size),
            "--block-size must be from 1 to {}",
            kv::MAX_BLOCK_SIZE
        );
        ensure!(
            self.inputs().filter(|path| *path == "-").count() < 2,
            "the trace and --model-config cannot both be standard input"
        );
        ensure!(
            self.model_config.is_some() || self.serving.is_default(),
            "--kv-dtype and --tensor-parallel need --model-config; without one, give what a token \
             takes on one GPU as --bytes-per-token"
        );
        let model = match (&self.model_config, self.bytes_per_token) {
            (Some(path), _) => Some(Model::read(path, &self.serving, self.block_size)?),
            (None, Some(bytes)) => Some(Model::with_bytes_per_token(bytes, block_size)?),
            (None, None) => None,
        };
        let block_size = model.as_ref().map_or(block_size, |model| model.block_size);
        let groups = groups.or(model.as_ref().map(|model| &model.groups[..]));
        let groups = groups.unwrap_or(&[Group::Full]).to_vec();
        // The manager refuses groups that make no sense, such as a window of 0.
        kv::KvManager::builder(1, block_size).groups(groups.iter().copied()).build()?;

        // Only a window holds less if its prompt runs in steps.
        let has_windows = groups.iter().any(|&group| groups::window_tokens(group).is_some());
        let whole_blocks = (self.prefill_tokens / block_size).max(1) * block_size;
        let schedule = Schedule {
            concurrency: self.concurrency,
            prompts_only: self.prompts_only,
            step_tokens: if has_windows { whole_blocks } else { usize::MAX },
            copy_steps: 0,
        };
        let memory_limit = MemoryLimit::new(self.memory_limit);
        Ok(Setup { model, groups, block_size, schedule, memory_limit })
    }
}

/// All that the replays of one command have in common.
#[derive(Debug)]
pub struct Setup {
    pub model: Option<Model>,
    pub groups: Vec<Group>,
    pub block_size: usize,
    pub schedule: Schedule,
    pub memory_limit: MemoryLimit,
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
}

/// Where a cache is, which decides what its bytes count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Bytes on each GPU.
    Device,
    /// Bytes for all the GPUs together.
    Host,
}

/// The size of a cache in every unit. The default is no cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size {
    pub tokens: usize,
    pub blocks: usize,
    /// Known only with a model.
    pub bytes: Option<u64>,
}

impl Setup {
    pub fn num_gpus(&self) -> usize {
        self.model.as_ref().map_or(1, |model| model.num_gpus)
    }

    pub fn is_recurrent(&self) -> bool {
        groups::is_any_recurrent(&self.groups)
    }

    /// What a token and a block take. With no model, the unit is the token.
    fn costs(&self, place: Place) -> (u128, u128) {
        self.model.as_ref().map_or((1, self.block_size as u128), |model| {
            let copies = if place == Place::Host { model.num_distinct_gpus as u128 } else { 1 };
            (copies * u128::from(model.bytes_per_token), copies * u128::from(model.bytes_per_block))
        })
    }

    /// Bytes must not be given without a model.
    pub fn size(&self, capacity: Capacity, place: Place) -> Size {
        let (per_token, per_block) = self.costs(place);
        let bytes = match capacity {
            Capacity::Tokens(tokens) => tokens as u128 * per_token,
            Capacity::Bytes(bytes) => bytes.into(),
        };
        let count = |each: u128| (bytes / each).try_into().unwrap_or(usize::MAX);
        let bytes = self.model.as_ref().map(|_| bytes.try_into().unwrap_or(u64::MAX));
        Size { tokens: count(per_token), blocks: count(per_block), bytes }
    }

    /// The fewest tokens that make up this many blocks.
    pub fn size_of_blocks(&self, num_blocks: usize, place: Place) -> Size {
        let (per_token, per_block) = self.costs(place);
        let tokens = (num_blocks as u128 * per_block).div_ceil(per_token) as usize;
        Size { blocks: num_blocks, ..self.size(Capacity::Tokens(tokens), place) }
    }

    /// As [`size`](Self::size), unless no manager could have it. An error names `flag`.
    pub fn checked_size(&self, flag: &str, capacity: Capacity, place: Place) -> Result<Size> {
        let given = match capacity {
            Capacity::Tokens(tokens) => tokens.to_string(),
            Capacity::Bytes(bytes) => {
                self.model.as_ref().with_context(|| {
                    format!(
                        "{flag} is {}, and the tokens that fit in that depend on the model: add \
                         --model-config config.json or --bytes-per-token, or give tokens, such as 3M",
                        Bytes(bytes)
                    )
                })?;
                Bytes(bytes).to_string()
            }
        };
        let size = self.size(capacity, place);
        let block_bytes = self.model.as_ref().map(|_| Bytes(self.costs(place).1 as u64));
        let block_bytes = block_bytes.map(|bytes| format!(" ({bytes})")).unwrap_or_default();
        let block = format!("{}{block_bytes}", self.block_size);
        if place == Place::Device {
            ensure!(
                (1..=kv::MAX_BLOCKS).contains(&size.blocks),
                "{flag} {given} in blocks of {block} is {} blocks, and must be from 1 to {}; \
                 a size in bytes ends in B, as in 8GiB",
                size.blocks,
                kv::MAX_BLOCKS
            );
        } else if !matches!(capacity, Capacity::Tokens(0) | Capacity::Bytes(0)) {
            ensure!(size.blocks > 0, "{flag} {given} is less than one block of {block}");
            ensure!(
                size.blocks <= MAX_HOST_BLOCKS,
                "{flag} {given} is more than {MAX_HOST_BLOCKS} blocks"
            );
        }
        Ok(size)
    }
}

//! What a scheduler and its workers must agree on.

use std::{ops::Range, path::PathBuf};

use infermem::{
    kv::{self, transfer::BlockLayout},
    tier::{self, Medium},
};
use pyo3::prelude::*;

use crate::{
    error::{ConfigError, bad_config, seconds},
    group::{self, Group},
    list::List,
    prompt::Key,
};

/// Blocks of which only the size and the padding are known. They can go to tiers, but not be handed off.
#[derive(Debug)]
struct OpaqueBlocks {
    num_ranks: usize,
    block_size: usize,
    block_bytes: usize,
    groups: Vec<kv::Group>,
    draft_depth: usize,
    /// By layer group.
    padding: Vec<Vec<Range<usize>>>,
}

impl BlockLayout for OpaqueBlocks {
    fn num_shards(&self) -> usize {
        self.num_ranks
    }

    fn block_size(&self) -> usize {
        self.block_size
    }

    fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    fn groups(&self) -> &[kv::Group] {
        &self.groups
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        // What the groups keep changes no byte of a block. Their layers are the fingerprint's to tell.
        let numbers = [
            ("block_size", self.block_size),
            ("block_bytes", self.block_bytes),
            ("num_groups", self.groups.len()),
            ("draft_depth", self.draft_depth),
            ("num_shards", self.num_ranks),
        ];
        numbers.map(|(name, number)| (name, number.to_string())).into()
    }

    /// Tiers take only whole blocks.
    fn unwritten(&self, group: usize, _num_tokens: usize) -> Vec<Range<usize>> {
        self.padding.get(group).cloned().unwrap_or_default()
    }

    fn draft_depth(&self) -> usize {
        self.draft_depth
    }
}

/// The blocks and the tiers of one cache. Make the same one for the `TieredManager` and each `Worker`.
///
/// A block has `block_size` tokens, and `block_bytes` on each of `num_ranks`. **`fingerprint` must change
/// whenever those bytes would**: with the weights, the dtype, the tensors' layout and so on.
///
/// Each rank pins `host_bytes`, and keeps `disk_bytes` in a folder of its own under `disk_dir`. All share
/// the Valkey or Redis at `redis_url`. Requests go on without a tier that takes over `timeout` seconds.
/// `padding` lists, for each layer group, the `(start, end)` of the bytes in a block that it never
/// writes. They may be another request's, and are zeroed before the block is stored.
#[pyclass(module = "infermem", frozen)]
pub struct TierConfig {
    pub config: tier::TierConfig,
    pub disk: Option<(PathBuf, u64)>,
    pub redis_url: Option<String>,
}

#[pymethods]
impl TierConfig {
    #[new]
    #[pyo3(signature = (
        block_size, block_bytes, fingerprint, *, groups = None, draft_depth = 0, num_ranks = 1,
        host_bytes = 0, disk_dir = None, disk_bytes = None, redis_url = None, timeout = 2.0,
        padding = None
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        block_size: usize,
        block_bytes: usize,
        fingerprint: Key,
        groups: Option<List<Group>>,
        draft_depth: usize,
        num_ranks: u16,
        host_bytes: usize,
        disk_dir: Option<PathBuf>,
        disk_bytes: Option<u64>,
        redis_url: Option<String>,
        timeout: f64,
        padding: Option<List<List<(usize, usize)>>>,
    ) -> PyResult<Self> {
        if disk_dir.is_some() != disk_bytes.is_some() {
            return Err(ConfigError::new_err("a disk tier needs both disk_dir and disk_bytes"));
        }
        let ranges =
            |pairs: List<_>| Vec::from_iter(pairs.into_iter().map(|(start, end)| start..end));
        let padding = Vec::from_iter(padding.into_iter().flatten().map(ranges));
        if let Some(bad) =
            padding.iter().flatten().find(|it| it.start > it.end || it.end > block_bytes)
        {
            return Err(ConfigError::new_err(format!(
                "the padding {bad:?} is not within a block of {block_bytes} bytes"
            )));
        }
        let layout = OpaqueBlocks {
            num_ranks: num_ranks.into(),
            block_size,
            block_bytes,
            groups: group::or_full(groups),
            draft_depth,
            padding,
        };
        let timeout = seconds("timeout", timeout)?;
        let mut config = tier::TierConfig::new(layout)
            .fingerprint(fingerprint.as_bytes())
            .tier_timeout(timeout)
            .load_timeout(timeout.saturating_mul(LOAD_TIMEOUTS));
        if host_bytes > 0 {
            config = config.host_bytes(host_bytes);
        }
        let disk = disk_dir.zip(disk_bytes);
        let stores =
            [disk.as_ref().map(|_| Medium::Disk), redis_url.as_ref().map(|_| Medium::Remote)];
        let config = stores.into_iter().flatten().fold(config, tier::TierConfig::store);
        // Only this checks the sizes and the fingerprint.
        _ = config.manager(1).map_err(bad_config)?;
        Ok(Self { config, disk, redis_url })
    }
}

/// Reading a whole prefix may take this many times as long as one call, as with Rust's defaults.
const LOAD_TIMEOUTS: u32 = 5;

//! The stores below the device, and what they did.

use std::fmt;

use anyhow::{Context, Result};
use infermem::KvCacheBuilder;
use infermem::tier::{DiskStore, HostStore, TierStats};
use serde::Serialize;

use crate::args::Tiers;

/// Adds the tiers that the flags ask for, fastest first.
pub fn attach(mut builder: KvCacheBuilder, args: &Tiers) -> Result<KvCacheBuilder> {
    if let Some(mib) = args.host_tier_mib {
        builder = builder.tier(HostStore::new(mib << 20));
    }
    if let Some(dir) = &args.disk_tier {
        let store = DiskStore::open(dir, (args.disk_tier_mib as u64) << 20);
        builder = builder.tier(store.context("cannot use --disk-tier")?);
    }
    #[cfg(feature = "redis")]
    if let Some(url) = &args.remote_tier {
        // The URL may have a password, so no message repeats it.
        let store = infermem::tier::RemoteStore::new(url);
        builder = builder.tier(store.context("cannot use --remote-tier")?);
    }
    #[cfg(not(feature = "redis"))]
    anyhow::ensure!(
        args.remote_tier.is_none(),
        "--remote-tier needs a build with `--features redis`"
    );
    Ok(builder)
}

/// The fields of [`TierStats`].
#[derive(Debug, Serialize)]
pub struct TierReport {
    kind: String,
    is_healthy: bool,
    used_bytes: Option<u64>,
    wanted_blocks: u64,
    found_blocks: u64,
    loaded_blocks: u64,
    loaded_bytes: u64,
    unreadable_blocks: u64,
    saved_blocks: u64,
    saved_bytes: u64,
    unsaved_blocks: u64,
    missed_blocks: u64,
    evicted_blocks: u64,
    errors: u64,
}

impl From<TierStats> for TierReport {
    fn from(stats: TierStats) -> Self {
        Self {
            kind: stats.medium.to_string(),
            is_healthy: stats.is_healthy,
            used_bytes: stats.used_bytes,
            wanted_blocks: stats.wanted_blocks,
            found_blocks: stats.found_blocks,
            loaded_blocks: stats.loaded_blocks,
            loaded_bytes: stats.loaded_bytes,
            unreadable_blocks: stats.unreadable_blocks,
            saved_blocks: stats.saved_blocks,
            saved_bytes: stats.saved_bytes,
            unsaved_blocks: stats.unsaved_blocks,
            missed_blocks: stats.missed_blocks,
            evicted_blocks: stats.evicted_blocks,
            errors: stats.errors,
        }
    }
}

impl fmt::Display for TierReport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, loaded_blocks: gave, saved_blocks: took, errors, .. } = self;
        write!(out, "The {kind} tier gave {gave} blocks and took {took}, with {errors} errors.")
    }
}

//! The tiers of a KV cache below the device: host memory, a disk, or another machine.
//!
//! Deciding is apart from moving. A [`TieredManager`], in the scheduler, plans every transfer. A
//! [`Worker`] for each rank runs the [`Plan`] on the engine's own buffers, and [`Report`]s what has
//! ended. Both can be serialised, so the two may be in different processes. `KvCache` in the
//! `infermem` crate is a manager and a worker in one.
//!
//! ```
//! # use std::time::Duration;
//! # use infermem_device::Stream;
//! # use infermem_kv::transfer::BlockLayout;
//! use infermem_tier::{Medium, Plan, Report, Store, StridedBuffer, TierConfig, TieredManager, Worker};
//! # fn send<T>(_: &T) {}
//! # fn example(layout: impl BlockLayout, disk: impl Store, stream: Stream, buffers: Vec<StridedBuffer>,
//! #     rank: usize, now: Duration, plan: Plan, reports: Vec<Report>) -> Result<(), Box<dyn std::error::Error>> {
//!
//! // In every process. `KvLayout::sharding` gives the layout.
//! let config = TierConfig::new(layout)
//!     .fingerprint(b"digest of the weights")
//!     .host_bytes(32 << 30)
//!     .store(Medium::Disk);
//!
//! // In the scheduler, and then with each step.
//! let mut kv = TieredManager::new(config.manager(50_000)?.build()?, &config)?;
//! kv.finish_transfers(reports)?;
//! kv.advance(now);
//! send(&kv.take_transfers());
//!
//! // In each rank, and then with each step.
//! let mut worker = Worker::builder(&config).rank(rank, &stream, buffers).store(disk).build()?;
//! worker.start(&plan)?;
//! send(&worker.poll());
//! # Ok(()) }
//! ```
//!
//! Below host memory come the stores. A [`Store`] keeps [`Block`]s by [`Key`], and its calls may
//! block: a worker makes them on threads of its own, so that no step waits for I/O.
//!
//! | Store | Keeps blocks in |
//! |---|---|
//! | [`HostStore`] | Pinned memory, which the caches of one process can share |
//! | `DiskStore` (on Unix) | A folder, which outlives the process |
//! | `RemoteStore` (feature `redis`) | Valkey or Redis, which a fleet can share |
//!
//! For another, implement [`Store`] and check it with `conformance::run` (feature `conformance`).

#![forbid(unsafe_code)]

mod block;
mod config;
#[cfg(feature = "conformance")]
pub mod conformance;
#[cfg(unix)]
mod disk;
mod error;
mod host;
mod key;
mod manager;
mod message;
mod plan;
#[cfg(feature = "redis")]
mod remote;
mod stats;
mod store;
mod strided;
mod worker;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use block::{Block, BlockPool};
pub use config::TierConfig;
#[cfg(unix)]
pub use disk::{DiskError, DiskStore};
pub use error::{Error, FlushError, PlanError, Result, SetupError, TransferError};
pub use host::HostStore;
pub use key::{Checksum, Key, Namespace};
pub use manager::{Export, Swapped, TieredManager};
pub use plan::{Plan, Report};
#[cfg(feature = "redis")]
pub use remote::{RemoteError, RemoteStore, RemoteStoreBuilder};
pub use stats::TierStats;
pub use store::{Medium, Store};
pub use strided::StridedBuffer;
pub use worker::{Worker, WorkerBuilder};

/// Ignores poisoning, so that a store that panics costs only its own call.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

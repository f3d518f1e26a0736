//! Buffers, streams, events and copies for LLM inference engines.
//!
//! ```
//! use infermem_device::{CopyRange, Device, StreamMode};
//!
//! let device = Device::host();
//! let stream = device.stream(StreamMode::Queued)?;
//! let blocks = device.alloc_typed::<f32>(4, "blocks")?;
//!
//! blocks.upload(&stream, &[1.0, 2.0])?;
//! stream.copy_ranges(&blocks, &blocks, &[CopyRange::new(0, 8, 8)])?;
//! assert_eq!(blocks.to_vec(&stream)?, [1.0, 2.0, 1.0, 2.0]);
//! # Ok::<_, infermem_device::Error>(())
//! ```
//!
//! A [`Device`] allocates [`Buffer`]s and creates [`Stream`]s, which [`Event`]s order against each
//! other. [`Limited`], [`Tracked`] and [`Faulty`] wrap any [back end](backend::Backend), and
//! [`AllocEvents`] reports allocations to handlers. A [`Reservation`] is virtual memory. The feature
//! `cuda` adds `Device::cuda` and the module `cuda`.
//!
//! Safe code cannot corrupt memory here. Memory starts zeroed, queued work keeps its buffers alive,
//! and two streams that touch one allocation with no event between them take turns: the order is
//! then unspecified, but there is no data race.

mod alloc_events;
pub mod backend;
mod buffer;
mod claim;
#[cfg(feature = "conformance")]
pub mod conformance;
mod copy;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
mod error;
mod event;
mod host;
mod memory;
mod native;
mod reservation;
mod stream;
mod transfer;
mod typed;
mod view_plan;
mod views;
mod wrappers;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use alloc_events::{AllocEvent, AllocEventFilter, AllocEventKind, AllocEvents, Registration};
pub use buffer::{Buffer, PitchedBuffer};
pub use copy::{CopyPiece, CopyRange};
pub use device::Device;
pub use error::{BoxError, Error, Result};
pub use event::Event;
pub use host::HostBackend;
pub use infermem_dtype::{DType, Element};
pub use memory::{Allocation, DeviceKind, MemoryInfo, MemoryType};
pub use reservation::Reservation;
pub use stream::{Hold, HostTask, Stream, StreamMode};
pub use typed::TypedBuffer;
pub use view_plan::ViewPlan;
pub use views::{Access, Views, with_claims, with_views};
pub use wrappers::{FaultSite, Faulty, LeakReport, Limited, Stats, Tracked};

/// Every allocation starts at a multiple of this.
pub const ALIGNMENT_BYTES: usize = 256;

/// Ignores poisoning: no state here is left half changed by a panic, and `Drop` must not panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

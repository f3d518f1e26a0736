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
//!
//! # How the source is layered
//!
//! Each module imports only those that come before it here, and a test in `xtask` checks that.
//! A later module may add methods to an earlier type, as `stream` adds [`Device::stream`].
//!
//! | Modules | Layer |
//! |---|---|
//! | `memory`, `error`, `alloc_events` | Plain descriptions, and the handlers that receive them |
//! | `transfer`, `claim` | Who may touch an allocation now |
//! | `backend` + `device` + `buffer` + `copy` | The core. These four need one another: a buffer is freed by its device's back end, whose operations name buffers |
//! | `views`, `view_plan`, `event`, `stream`, `typed`, `reservation` | The safe API over the core |
//! | `host`, `cuda`, `wrappers`, `conformance` | The back ends, and their checks |
//!
//! One import goes the other way. `backend` names `cuda` for `Backend::as_cuda` and `Op::Cuda`, the
//! two ways in which kernels and graphs reach a GPU through wrappers. In turn `cuda` imports only
//! what is public, as a back end in another crate would.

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
mod reservation;
mod stream;
mod transfer;
mod typed;
mod view_plan;
mod views;
mod wrappers;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use alloc_events::{AllocEvent, AllocEventFilter, AllocEventKind, AllocEvents, Registration};
pub use backend::{HostTask, StreamMode};
pub use buffer::{Buffer, PitchedBuffer};
pub use copy::{CopyPiece, CopyRange};
pub use device::Device;
pub use error::{BoxError, Error, Result};
pub use event::Event;
pub use host::HostBackend;
pub use infermem_dtype::{DType, Element};
pub use memory::{ALIGNMENT_BYTES, Access, Allocation, DeviceKind, MemoryInfo, MemoryType};
pub use reservation::Reservation;
pub use stream::{Hold, Stream};
pub use typed::TypedBuffer;
pub use view_plan::ViewPlan;
pub use views::{Views, with_claims, with_views};
pub use wrappers::{FaultSite, Faulty, LeakReport, Limited, Stats, Tracked};

/// Ignores poisoning: no state here is left half changed by a panic, and `Drop` must not panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

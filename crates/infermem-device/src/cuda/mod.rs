//! The back end for NVIDIA GPUs.
//!
//! ```
//! use infermem_device::{Device, StreamMode};
//!
//! // With no driver or no GPU, this is an error that says which.
//! let device = Device::cuda(0).unwrap_or_else(|_| Device::host());
//! let stream = device.stream(StreamMode::Queued)?;
//! let ids = device.alloc_typed::<i32>(3, "token ids")?;
//! ids.upload(&stream, &[1, 2, 3])?;
//! assert_eq!(ids.to_vec(&stream)?, [1, 2, 3]);
//! # Ok::<_, infermem_device::Error>(())
//! ```
//!
//! Every call works from any thread, and leaves that thread's current context as it was. An engine
//! lends its context through [`CudaBackend`], and its streams and memory through
//! [`Device::adopt_cuda_stream`] and [`Device::adopt_cuda_slice`] or their raw counterparts.
//!
//! A view of pinned memory waits for the queued copies that conflict with it. A host function on a
//! queued stream runs on the driver's thread: it may view pinned memory and drop any handle, but
//! whatever needs the driver is an error there.
//!
//! A [`Kernel`] is launched by itself or in a [`Graph`], which is built from nodes or by a [`Capture`].
//!
//! # How the source is layered
//!
//! Each module imports only those that come before it here. Modules joined by `+` implement one type.
//!
//! | Modules | Layer |
//! |---|---|
//! | `abi`, `driver`, `relaxed`, `raw_context` | Calling the driver |
//! | `gather`, `keep_alive`, `recording`, `context`, `event` | A context, and what its streams share |
//! | `memory` + `pages` | Allocating |
//! | `stream` + `progress` + `host_functions` + `staging` + `batch`, `submit`, `closing` | Streams. Read `stream` first |
//! | `backend`, `dispatch`, `interop` | The `Backend` trait over those, and an engine's own handles |
//! | `kernel`, `module`, `node`, `graph`, `graph_nodes`, `graph_memory`, `capture` | Kernels, graphs and capture, which are outside that trait |

#![allow(unsafe_code)]

mod abi;
mod backend;
mod batch;
mod capture;
mod closing;
mod context;
mod dispatch;
mod driver;
mod event;
mod gather;
mod graph;
mod graph_memory;
mod graph_nodes;
mod host_functions;
mod interop;
mod keep_alive;
mod kernel;
mod memory;
mod module;
mod node;
mod pages;
mod progress;
mod raw_context;
mod recording;
mod relaxed;
mod staging;
mod stream;
mod submit;

/// The version of cudarc that this module takes. With any other, use the raw counterparts, such as
/// [`CudaBackend::from_raw`].
pub use cudarc;

pub use self::backend::{Command, CudaBackend, device_count};
pub use self::capture::Capture;
pub use self::closing::wait_for_dropped_streams;
pub use self::driver::{DriverError, SYMBOLS};
pub use self::graph::{Graph, GraphBuilder};
pub use self::graph_memory::GraphMemory;
pub use self::kernel::{INLINE_ARGS, Kernel, KernelArg, KernelCall};
pub use self::module::Module;
pub use self::node::Node;
#[cfg(doc)]
use crate::Device;

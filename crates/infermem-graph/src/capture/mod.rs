//! Captures an engine's forward pass as one graph for each batch size, and replays it.
//!
//! ```
//! use infermem_device::{Device, StreamMode};
//! use infermem_graph::capture::{GraphCache, Input, Pass};
//! use infermem_pool::caching::CachingAllocator;
//!
//! let device = Device::host(); // It has no graphs, so every step below is eager.
//! let stream = device.stream(StreamMode::Queued)?;
//! let allocator = CachingAllocator::new(&device)?;
//!
//! // Room for 256 rows of one slot each. Kernels skip a slot of -1.
//! let slots = Input::rows(&device.alloc_typed::<i64>(256, "slots")?, 1, -1);
//! let forward = |pass: &mut Pass| {
//!     let batch = slots.buffer().slice(..pass.num_rows())?;
//!     let output = allocator.alloc(&stream, batch.len_bytes(), "output")?;
//!     stream.copy(&batch, &output)?;
//!     Ok(output.typed::<i64>()?)
//! };
//!
//! let mut graphs =
//!     GraphCache::builder(&stream, [1, 2, 4, 8]).allocator(&allocator).input(&slots).build()?;
//! // SAFETY: `forward` uses only an input, the allocator and the stream's own operations.
//! unsafe { graphs.capture("decode", forward) }?;
//! let _not_for_the_kv_pool = graphs.memory()?.total_bytes();
//!
//! let output = graphs.run("decode", 3, &[slots.upload(&[7, 8, 9])], forward)?;
//! assert_eq!(output.slice(..3)?.to_vec(&stream)?, [7, 8, 9]);
//! # Ok::<_, Box<dyn std::error::Error>>(())
//! ```
//!
//! [`GraphCache::capture`] states what a forward pass must promise, and [`Output`] how long its
//! result lasts.

mod builder;
mod cache;
mod check;
mod error;
mod graph;
mod input;
mod pass;

pub use builder::GraphCacheBuilder;
pub use cache::{GraphCache, GraphMemory};
pub use error::{Error, Result};
pub use input::{Feed, Input};
pub use pass::{Output, Pass};

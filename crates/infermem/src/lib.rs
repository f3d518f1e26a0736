//! The memory subsystem of an LLM inference engine.
//!
//! This crate re-exports the layers, and joins two of them in [`KvCache`]: a KV manager, and the
//! paged storage that it manages.
//!
//! ```
//! use infermem::{DType, Device, KvCache, KvLayout, Metadata, Prompt};
//!
//! let layout = KvLayout::new(30, 3, 64, DType::BF16); // layers, KV heads, head size
//! let mut cache = KvCache::builder(&Device::host(), layout).budget_bytes(64 << 20).build()?;
//! let (mut tables, mut slots) = ([0; 8], [0; 64]);
//!
//! let tokens: Vec<u32> = (0..40).collect();
//! let seq = cache.admit(Prompt::new(&tokens))?; // finds the cached prefix
//! let new = &tokens[cache.num_committed(&seq)?..];
//! cache.reserve(&seq, new.len())?;              // all or nothing
//! let mut step = Metadata::new().block_tables(&mut tables, 8).slot_mapping(&mut slots);
//! cache.prepare([&seq], &mut step)?;            // fills the slices, queues any block copies
//! // Your kernels write K and V to `cache.tensors(shard, layer)`.
//! cache.commit(&seq, new)?;                     // only now can others reuse them
//! cache.release(seq)?;
//!
//! assert_eq!(cache.probe(Prompt::new(&tokens))?, 32);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | Module | Its job |
//! |---|---|
//! | [`dtype`] | Element types |
//! | [`device`] | Buffers, streams, events and copies |
//! | [`pool`] | Block pools, weight streaming and the caching allocator |
//! | [`kv`] | Which block holds which tokens |
//! | [`model`] | What a model caches, and what that costs |
//! | [`graph`] | Recording launches once and replaying them |
//! | [`wire`] | msgpack with zero-copy tensors, as vLLM speaks it |
//! | [`events`] | Telling routers what is cached, as vLLM does |
//! | [`tier`] | Host memory, disks and other machines, and the transfers to and from them |
//! | `hooks` (a feature) | Seeing the CUDA allocations of any code in the process |

#![forbid(unsafe_code)]

mod adopt;
mod builder;
mod cache;
mod error;
mod resize;
mod storage;
mod tensors;
mod transfers;

pub use infermem_device as device;
pub use infermem_dtype as dtype;
pub use infermem_events as events;
pub use infermem_graph as graph;
#[cfg(feature = "hooks")]
pub use infermem_hooks as hooks;
pub use infermem_kv as kv;
pub use infermem_model as model;
pub use infermem_pool as pool;
pub use infermem_tier as tier;
pub use infermem_wire as wire;

pub use crate::{
    builder::KvCacheBuilder,
    cache::KvCache,
    device::Device,
    dtype::DType,
    error::{BuildError, PrepareError, ResizeError},
    kv::{KvError, Metadata, Prompt, Sequence},
    model::{HfConfigError, KvFormat, KvLayout, Layer, LayoutError},
    storage::KvTensor,
    tensors::{TensorCopyError, download_tensor, upload_tensor},
    tier::{Export, FlushError, StridedBuffer, Swapped, TransferError},
};

//! What a model caches, where each tensor lies in a pool of blocks, and what a sequence costs.
//!
//! A layer keeps [arrays](Array), each for a [span](Span) of the sequence. A [`KvLayout`] takes
//! the layers, sorts them into groups that share a block table, and chooses a block size.
//!
//! ```
//! use infermem_dtype::DType::{BF16, F32};
//! use infermem_model::{Array, KvLayout, LayerSpec, Span};
//!
//! // Three layers with a recurrent state to each one with attention, as in Qwen3-Next.
//! let attention = LayerSpec::new(Span::Full, [Array::kv(2, 256, BF16)]);
//! let conv = Array::per_block("conv", &[8192, 3], BF16);
//! let state = Array::per_block("state", &[32, 128, 128], F32);
//! let linear = LayerSpec::new(Span::Recurrent, [conv, state]);
//! let layers = (1..=48).map(|n| if n % 4 == 0 { attention.clone() } else { linear.clone() });
//! let layout = KvLayout::from_specs(layers);
//!
//! let cost = layout.footprint(32_768, 0)?;
//! assert_eq!(cost.full_bytes_per_token, 24_576);
//! assert!(cost.pool_bytes < cost.ideal_bytes + cost.ideal_bytes / 20);
//!
//! // All that an engine needs to run a manager over its own memory.
//! let placement = layout.placement()?;
//! let manager = infermem_kv::KvManager::builder(1000, layout.block_size())
//!     .groups(placement.groups().to_vec())
//!     .build()?;
//! let [keys, values] = placement.tensors(3) else { unreachable!() };
//! assert_eq!(keys.shape, [layout.block_size(), 2, 256]);
//! assert_eq!(manager.groups()[values.group], infermem_kv::Group::Full);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`KvLayout::new`] is the short way to say a model whose layers all have the same heads, and
//! [`config`] reads the layers from a `config.json`.

#![forbid(unsafe_code)]

mod array;
mod block_layout;
pub mod config;
mod describe;
mod error;
mod footprint;
mod grouping;
mod layout;
mod placement;
mod resharding;
mod sharding;
mod span;
mod spec;

use infermem_dtype::DType;
use infermem_kv as kv;

pub use crate::{
    array::{Array, KvFormat},
    config::HfConfigError,
    error::LayoutError,
    footprint::Footprint,
    kv::transfer::{BlockPart, ShardPiece},
    layout::KvLayout,
    placement::{Placement, TensorPlace},
    sharding::Sharding,
    span::Span,
    spec::{Layer, LayerSpec},
};

//! Models larger than the device: weights wait on the host in [`Chunk`]s, and a [`Fetcher`] brings
//! them in just before they are used.
//!
//! ```
//! use infermem_device::{Device, StreamMode};
//! use infermem_pool::chunk::{Chunk, Fetcher};
//!
//! let device = Device::host();
//! let stream = device.stream(StreamMode::Inline)?;
//!
//! let (mut layers, mut weights) = (Vec::new(), Vec::new());
//! for layer in 0..8 {
//!     let mut chunk = Chunk::new(&device, 1024)?;
//!     weights.push(chunk.push(&[layer; 256])?);
//!     layers.push(chunk);
//! }
//!
//! // Eight steps of one chunk each, with room for three.
//! let steps = layers.iter().map(|chunk| [chunk]);
//! let mut fetcher = Fetcher::builder(&stream, 3 * 1024).steps(steps).build()?;
//! for layer in 0..8 {
//!     fetcher.fetch(layer)?;
//!     let on_device = fetcher.tensor(weights[layer])?.typed::<i32>()?;
//!     assert_eq!(on_device.to_vec(&stream)?, [layer as i32; 256]);
//! }
//! # Ok::<_, Box<dyn std::error::Error>>(())
//! ```

mod builder;
mod error;
mod fetcher;
mod home;
mod schedule;

pub use builder::FetcherBuilder;
pub use error::{Error, Result};
pub use fetcher::{Fetcher, Stats};
pub use home::{Chunk, TensorId};

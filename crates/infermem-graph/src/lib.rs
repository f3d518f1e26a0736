//! Records kernel launches once and replays them as graphs.
//!
//! ```
//! use infermem_device::{Device, StreamMode};
//! use infermem_graph::{GraphBatchExecutor, HostGraphs, HostKernel, Launch, Update};
//!
//! let add = HostKernel::new("add", |args| {
//!     let (x, y, num_tokens): (&[f32], &mut [f32], usize) = args.unpack()?;
//!     y.iter_mut().zip(x).take(num_tokens).for_each(|(y, x)| *y += x);
//!     Ok(())
//! });
//!
//! let device = Device::host();
//! let stream = device.stream(StreamMode::Inline)?;
//! let (x, y) = (device.alloc_typed::<f32>(3, "x")?, device.alloc_typed::<f32>(3, "y")?);
//! x.upload(&stream, &[1.0, 2.0, 3.0])?;
//!
//! let launches = vec![Launch::new(&add).read(&x).write(&y).scalar(3usize)];
//! let mut step = GraphBatchExecutor::new(HostGraphs::new(&stream), launches)?;
//! step.execute([])?;
//! step.execute([Update::scalar(0, 2, 1usize)])?; // launch 0, argument 2
//! assert_eq!(y.to_vec(&stream)?, [2.0, 2.0, 3.0]);
//! # Ok::<_, Box<dyn std::error::Error>>(())
//! ```
//!
//! A [`Launch`] is a kernel with its arguments. The [`GraphBatchExecutor`] splits a list of them
//! into graphs on a [`GraphBackend`], and replays those with [`Update`]s. [`HostGraphs`] is the
//! back end that runs [`HostKernel`]s on a stream.

mod arg;
mod backend;
pub mod capture;
#[cfg(feature = "cuda")]
mod cuda;
mod edges;
mod error;
mod executor;
mod host;
mod intermediate;
mod launch;
mod partition;
pub mod plan;
mod scalar;
mod update;

pub use arg::{Arg, ArgKind, MAX_ARGS};
pub use backend::{Changes, GraphBackend};
#[cfg(feature = "cuda")]
pub use cuda::CudaGraphs;
pub use edges::Edges;
pub use error::{Error, Result};
pub use executor::{ExecutorBuilder, GraphBatchExecutor};
pub use host::{
    ArgError, Args, FromArg, FromArgs, HostGraphs, HostInstance, HostKernel, KernelError,
};
pub use intermediate::{ArenaPlan, Intermediate};
pub use launch::{Dims, Launch, Work};
pub use partition::Partition;
pub use scalar::Scalar;
pub use update::Update;

//! Loads and controls a simulated CUDA driver, so that CUDA code can be tested with no GPU.
//!
//! ```
//! use infermem_cudasim::{Failure, Sim};
//!
//! let sim = Sim::start(7);
//! sim.fail(Failure::nth(2));
//!
//! // Whatever opens the driver by name from now on, cudarc included, gets the simulator.
//! unsafe {
//!     let driver = libloading::Library::new("libcuda.so.1")?;
//!     let init = driver.get::<unsafe extern "C" fn(u32) -> u32>("cuInit")?;
//!     assert_eq!([init(0), init(0), init(0)], [0, 999, 0]);
//! }
//! assert_eq!(sim.calls("cuInit"), 3);
//! sim.assert_clean();
//! # Ok::<(), libloading::Error>(())
//! ```
//!
//! A child process gets the simulator from `LD_LIBRARY_PATH` set to [`folder()`], and its settings
//! from `INFERMEM_CUDASIM_SEED`, `INFERMEM_CUDASIM_VERSION` and `INFERMEM_CUDASIM_DEVICES`. It
//! appends its violations to the file named by `INFERMEM_CUDASIM_VIOLATIONS`.
//!
//! This crate is for tests, so it panics when something goes wrong. The simulator needs Linux.

mod bench;
mod control;
mod failure;
mod folder;
mod gpu;
mod harness;
mod kernel;
mod kernel_abi;
pub mod on_host;
mod program;
mod resource;
mod runners;
mod sim;

pub use bench::{Bench, Comparison};
#[doc(hidden)]
pub use control::{describe_driver, describe_runtime};
pub use failure::Failure;
pub use folder::folder;
pub use gpu::Gpu;
pub use harness::Harness;
pub use kernel::KernelLaunch;
pub use program::program;
pub use resource::{Resource, ResourceKind};
pub use sim::Sim;

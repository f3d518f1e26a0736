//! A strict `libcuda.so` over host memory. Tests reach it through the `infermem-cudasim` crate.
//!
//! A real GPU often forgives a mistake, such as freeing memory that a queued copy will read. This
//! driver records each one as a violation, and runs queued work late and in a seeded order, so that a
//! missing wait gives wrong bytes.
//!
//! `exports` declares the entry points. Each runs as one `Call`, which locks all of the `State`.
//! `schedule` decides when queued work runs, and `span` checks every address that it touches.

#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

#[macro_use]
mod declare;

mod call;
mod capture;
mod compiled;
mod context;
mod control;
mod copy;
mod device;
mod error;
mod exports;
mod graph;
mod graph_memory;
mod host_function;
mod instance;
mod kernel;
#[path = "../../src/kernel_abi.rs"]
mod kernel_abi;
mod lookup;
mod memory;
mod module;
mod node;
mod pages;
mod pointer;
mod ptx;
mod report;
mod schedule;
mod span;
mod state;
mod stream;
mod transfer;
mod types;
mod virtual_memory;

//! A strict `libcuda.so` over host memory. Tests reach it through the `infermem-cudasim` crate.
//!
//! `exports` declares the entry points. Each runs as one `Call`, which holds the only lock.

#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

#[macro_use]
mod declare;

mod call;
mod context;
mod control;
mod copy;
mod device;
mod error;
mod exports;
mod host_function;
mod lookup;
mod memory;
mod pages;
mod pointer;
mod schedule;
mod state;
mod stream;
mod types;
mod virtual_memory;

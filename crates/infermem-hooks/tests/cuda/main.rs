//! The hooks over the simulated driver, or over the real one with `INFERMEM_GPU=1`.

#![cfg(all(target_os = "linux", target_env = "gnu", target_arch = "x86_64"))]
#![allow(unsafe_code)]

#[macro_use]
mod rig;

mod auto_traits;
mod baseline;
mod callers;
mod contexts;
mod families;
mod handlers;

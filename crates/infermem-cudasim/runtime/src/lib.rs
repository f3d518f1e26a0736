//! A small `libcudart.so`. Like NVIDIA's, it reaches the driver only through `dlopen` and
//! `cuGetProcAddress`. Tests reach it through the `infermem-cudasim` crate.

#![cfg(all(target_os = "linux", target_pointer_width = "64"))]
#![allow(unsafe_code)]

#[macro_use]
#[path = "../../driver/src/declare.rs"]
mod declare;
#[macro_use]
mod driver;

mod exports;
mod types;

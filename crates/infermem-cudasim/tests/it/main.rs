//! The simulator, called as a program calls NVIDIA's libraries.

#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

#[macro_use]
mod support;

mod clients;
mod contexts;
mod controls;
mod copies;
mod memory;
mod streams;

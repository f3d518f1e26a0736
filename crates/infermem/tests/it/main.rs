//! `KvCache` through its public API.

mod building;
mod hf_config;
mod layouts;
mod ordering;

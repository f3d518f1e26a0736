//! `KvCache` through its public API.

mod building;
mod damaged_handoff;
mod formats;
mod hf_config;
mod layouts;
mod ordering;
mod resizing;
mod tensors;
mod tiers;
mod traits;

use infermem::{Device, device::HostBackend};
use infermem_cudasim::on_host::{once, seeded, settle, thoroughly};

// The target `cuda` runs the same modules with its own versions of these.

fn backend() -> HostBackend {
    HostBackend::new()
}

fn device() -> Device {
    Device::new(backend())
}

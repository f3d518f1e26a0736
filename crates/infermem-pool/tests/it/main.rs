//! Tests through the public API.

mod auto_traits;
mod baseline;
mod caching;
mod chunk_loads;
mod chunks;
mod failures;
mod offset;
mod pinned;
mod reuse;

use infermem_cudasim::on_host::{once, thoroughly};
use infermem_device::{Device, HostBackend};

type Outcome = Result<(), Box<dyn std::error::Error>>;

// The target `cuda` runs some of the same modules with its own versions of these.

fn backend() -> HostBackend {
    HostBackend::new()
}

fn device() -> Device {
    Device::new(backend())
}

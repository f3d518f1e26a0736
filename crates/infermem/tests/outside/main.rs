//! An asynchronous back end that is written outside `infermem-device`, with only its public API, and
//! the device suite and `KvCache`'s tests on that back end.

#![allow(unsafe_code)]

mod accelerator;
#[path = "../it/building.rs"]
mod building;
mod conforming;
#[path = "../it/layouts.rs"]
mod layouts;
#[path = "../it/ordering.rs"]
mod ordering;
mod queue;
#[path = "../it/resizing.rs"]
mod resizing;
#[path = "../it/tensors.rs"]
mod tensors;
#[path = "../it/tiers/mod.rs"]
mod tiers;

use infermem::Device;
use infermem_cudasim::on_host::{once, seeded, settle, thoroughly};

use self::accelerator::Accelerator;

fn backend() -> Accelerator {
    Accelerator::new()
}

fn device() -> Device {
    Device::new(backend())
}

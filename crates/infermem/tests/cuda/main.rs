//! `KvCache` on the CUDA back end: on the simulated driver or, with `INFERMEM_GPU=1`, on a GPU.

#[path = "../it/building.rs"]
mod building;
#[path = "../it/layouts.rs"]
mod layouts;
#[path = "../it/ordering.rs"]
mod ordering;
#[path = "../it/resizing.rs"]
mod resizing;
#[path = "../it/tensors.rs"]
mod tensors;

use infermem::Device;
use infermem::device::cuda::{CudaBackend, wait_for_dropped_streams};
use infermem_cudasim::Harness;

const HARNESS: Harness = Harness::new(wait_for_dropped_streams);

fn backend() -> CudaBackend {
    CudaBackend::new(0).unwrap()
}

fn device() -> Device {
    Device::new(backend())
}

fn once(test: impl FnOnce()) {
    HARNESS.once(test);
}

fn thoroughly(test: impl Fn()) {
    HARNESS.thoroughly(test);
}

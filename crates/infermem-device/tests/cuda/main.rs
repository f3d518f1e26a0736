//! The CUDA back end, on the simulated driver or, with `INFERMEM_GPU=1`, on a GPU.

#![allow(unsafe_code)]

mod capture;
mod conforming;
mod graphs;
mod interop;
mod pinned;
mod simulated;
mod streams;

use infermem_cudasim::{Harness, Sim};
use infermem_device::cuda::wait_for_dropped_streams;
use infermem_device::{BoxError, Buffer, Result, Stream};

type Outcome = Result<(), BoxError>;

const HARNESS: Harness = Harness::new(wait_for_dropped_streams);

fn on_gpu(num_seeds: u64, test: impl Fn() -> Outcome) {
    HARNESS.with_seeds(num_seeds, || test().unwrap());
}

fn on_sim(seed: u64, test: impl FnOnce(&Sim) -> Outcome) {
    HARNESS.with_seed(seed, |sim| test(sim).unwrap());
}

fn bytes_of(stream: &Stream, buffer: &Buffer) -> Result<Vec<u8>> {
    buffer.typed()?.to_vec(stream)
}

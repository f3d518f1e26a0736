//! CUDA graphs, on the simulated driver or, with `INFERMEM_GPU=1`, on a GPU.

#![allow(unsafe_code)]

mod capture;
mod explicit;
mod kernels;

use infermem_cudasim::{Failure, Harness, Sim};
use infermem_device::BoxError;
use infermem_device::cuda::wait_for_dropped_streams;

type Outcome = Result<(), BoxError>;

const HARNESS: Harness = Harness::new(wait_for_dropped_streams).preparing(kernels::register);

fn on_gpu(num_seeds: u64, test: impl Fn() -> Outcome) {
    HARNESS.with_seeds(num_seeds, || test().unwrap());
}

fn on_sim(seed: u64, test: impl FnOnce(&Sim) -> Outcome) {
    HARNESS.with_seed(seed, |sim| test(sim).unwrap());
}

fn failing_each_call(test: impl Fn(&Sim, Failure) -> Outcome) -> Vec<String> {
    HARNESS.failing_each_call(|sim, failure| test(sim, failure).unwrap())
}

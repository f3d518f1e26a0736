//! CUDA graphs, on the simulated driver or, with `INFERMEM_GPU=1`, on a GPU.

#![allow(unsafe_code)]

mod capture;
mod explicit;
mod kernels;

use infermem_cudasim::Harness;
use infermem_device::BoxError;
use infermem_device::cuda::wait_for_dropped_streams;

type Outcome = Result<(), BoxError>;

infermem_cudasim::runners!(Harness::new(wait_for_dropped_streams).preparing(kernels::register));

//! The pools on the CUDA back end: on the simulated driver or, with `INFERMEM_GPU=1`, on a GPU.

#[path = "../it/caching/mod.rs"]
mod caching;
mod caching_driver;
#[path = "../it/chunks.rs"]
mod chunks;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, PoisonError};
use std::thread;

use infermem_cudasim::{Failure, Sim};
use infermem_device::cuda::{CudaBackend, wait_for_dropped_streams};
use infermem_device::{Device, Error};

fn backend() -> CudaBackend {
    CudaBackend::new(0).unwrap()
}

fn device() -> Device {
    Device::new(backend())
}

fn is_on_gpu() -> bool {
    std::env::var_os("INFERMEM_GPU").is_some_and(|value| value == "1")
}

fn settled(test: impl FnOnce()) -> thread::Result<()> {
    let outcome = catch_unwind(AssertUnwindSafe(test));
    wait_for_dropped_streams();
    outcome
}

fn with_seed(seed: u64, test: impl FnOnce()) {
    let sim = Sim::start(seed);
    assert!(settled(test).is_ok(), "with seed {seed}: {:?}", sim.violations());
    sim.assert_clean();
}

/// Runs `test` under a seed that comes from its name, or alone on the GPU.
fn once(test: impl FnOnce()) {
    static GPU: Mutex<()> = Mutex::new(());
    if is_on_gpu() {
        let _alone = GPU.lock().unwrap_or_else(PoisonError::into_inner);
        return settled(test).unwrap_or_else(|payload| resume_unwind(payload));
    }
    let mut hasher = DefaultHasher::new();
    thread::current().name().hash(&mut hasher);
    with_seed(hasher.finish(), test);
}

/// Runs `test` under many seeds, and then with each driver call failed in turn. That may stop it,
/// but must not make it leak, break a rule or see a wrong value.
fn thoroughly(test: impl Fn()) {
    if is_on_gpu() {
        return once(test);
    }
    (0..32).for_each(|seed| with_seed(seed, &test));
    for n in 1.. {
        let sim = Sim::start(n);
        sim.fail(Failure::nth(n));
        let outcome = settled(&test).map_err(|payload| Error::from_panic(&*payload).to_string());
        sim.assert_clean();
        if sim.failed_calls().is_empty() {
            return outcome.unwrap();
        }
        assert!(
            !outcome.as_ref().is_err_and(|cause| cause.contains("left == right")),
            "failing call {n}: {outcome:?}"
        );
    }
}

//! The CUDA back end, on the simulated driver or, with `INFERMEM_GPU=1`, on a GPU.

#![allow(unsafe_code)]

mod conforming;
mod interop;
mod pinned;
mod simulated;
mod streams;

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{process, thread};

use infermem_cudasim::Sim;
use infermem_device::cuda::wait_for_dropped_streams;
use infermem_device::{BoxError, Buffer, Result, Stream};

type Outcome = Result<(), BoxError>;

/// Runs `test` under each of so many seeds, checking for leaks and broken rules. On a GPU it runs
/// once, and alone, since a held stream there can hold up those of other tests.
fn on_gpu(num_seeds: u64, test: impl Fn() -> Outcome) {
    static GPU: Mutex<()> = Mutex::new(());
    if std::env::var_os("INFERMEM_GPU").is_some_and(|value| value == "1") {
        let _alone = GPU.lock().unwrap_or_else(PoisonError::into_inner);
        let _watchdog = abort_if_stuck();
        test().unwrap();
        return wait_for_dropped_streams();
    }
    (0..num_seeds).for_each(|seed| on_sim(seed, |_| test()));
}

/// Ends the process unless the result is dropped in time. A real driver may make any call wait for a
/// held stream, and unlike the simulator it never gives up.
fn abort_if_stuck() -> mpsc::Sender<()> {
    let (sender, receiver) = mpsc::channel();
    let test = thread::current();
    thread::spawn(move || {
        if receiver.recv_timeout(Duration::from_secs(180)) == Err(RecvTimeoutError::Timeout) {
            _ = writeln!(io::stderr(), "{} is stuck on the GPU", test.name().unwrap_or("a test"));
            process::abort();
        }
    });
    sender
}

fn on_sim(seed: u64, test: impl FnOnce(&Sim) -> Outcome) {
    /// Even after a panic, no thread may outlive the simulator.
    struct Settle;

    impl Drop for Settle {
        fn drop(&mut self) {
            wait_for_dropped_streams();
        }
    }

    let sim = Sim::start(seed);
    let settle = Settle;
    test(&sim).unwrap_or_else(|error| panic!("with seed {seed}: {error} {:?}", sim.violations()));
    drop(settle);
    sim.assert_clean();
}

fn bytes_of(stream: &Stream, buffer: &Buffer) -> Result<Vec<u8>> {
    buffer.typed()?.to_vec(stream)
}

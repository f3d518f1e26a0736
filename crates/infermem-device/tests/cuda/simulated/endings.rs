//! The order in which things go: with a dropped stream, a lost context, or the process.

use std::process::Command;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::{env, mem, ptr};

use infermem_cudasim::{Failure, Sim};
use infermem_device::StreamMode::Queued;
use infermem_device::cuda::{CudaBackend, wait_for_dropped_streams};
use infermem_device::{Device, MemoryType};

use crate::on_sim;

/// An engine's value, which says when it is dropped.
struct Owner(Sender<&'static str>, &'static str);

impl Drop for Owner {
    fn drop(&mut self) {
        _ = self.0.send(self.1);
    }
}

#[test]
fn a_lent_context_outlives_the_streams_and_memory_lent_with_it() {
    on_sim(0, |_| {
        let engine = Device::cuda(0)?;
        let (context, memory) = (engine.cuda_context().ok_or("none")?, engine.alloc(4, "x")?);
        let (sender, dropped) = channel();
        let owner = |name| Owner(sender.clone(), name);
        // SAFETY: `engine` keeps the context alive.
        let borrow = || unsafe { CudaBackend::from_raw(context, owner("context")) };

        // SAFETY: null is a default stream.
        let stream = unsafe {
            Device::new(borrow()?).adopt_raw_cuda_stream(ptr::null_mut(), Queued, owner("stream"))
        }?;
        let (gate, opened) = channel::<()>();
        stream.enqueue(move || Ok(opened.recv()?))?;
        drop(stream);
        gate.send(())?;
        wait_for_dropped_streams();
        assert_eq!(Vec::from_iter(dropped.try_iter()), ["stream", "context"]);

        for is_in_host_function in [false, true] {
            let (device, owner) = (Device::new(borrow()?), owner("memory"));
            // SAFETY: `memory` outlives it, and is not used otherwise.
            let lent = unsafe { device.adopt(memory.address(), 4, MemoryType::Cuda, "x", owner) }?;
            drop(device);
            if is_in_host_function {
                let stream = engine.stream(Queued)?;
                stream.enqueue(move || {
                    drop(lent);
                    Ok(())
                })?;
                stream.synchronize()?;
            } else {
                drop(lent);
            }
            wait_for_dropped_streams();
            assert_eq!(Vec::from_iter(dropped.try_iter()), ["memory", "context"]);
        }
        Ok(())
    });
}

#[test]
fn a_host_function_that_a_lost_context_never_runs_is_dropped_with_its_stream() {
    let sim = Sim::start(0);
    let (stream, alive) = (Device::cuda(0).unwrap().stream(Queued).unwrap(), Arc::new(()));
    let (hold, captured) = (stream.hold().unwrap(), Arc::clone(&alive));
    stream.enqueue(move || Err(format!("{captured:?} ran").into())).unwrap();
    sim.fail(Failure::nth(1).with_code(700).onwards());
    drop(stream);
    wait_for_dropped_streams();
    assert_eq!(Arc::strong_count(&alive), 1);
    drop(hold);
}

/// It needs a process to end, so it starts itself again.
#[test]
fn the_process_ends_after_the_streams_that_were_dropped() {
    const CHILD: &str = "INFERMEM_TEST_EXIT";
    const NAME: &str = "simulated::endings::the_process_ends_after_the_streams_that_were_dropped";
    const SIGN: &str = "the stream has finished";
    if env::var_os(CHILD).is_some() {
        mem::forget(Sim::start(0));
        let stream = Device::cuda(0).unwrap().stream(Queued).unwrap();
        let (gate, opened) = channel::<()>();
        stream.enqueue(move || Ok(opened.recv()?)).unwrap();
        (0..20).try_for_each(|_| stream.enqueue(|| Ok(()))).unwrap();
        let sign = || Ok(std::io::Write::write_all(&mut std::io::stderr(), SIGN.as_bytes())?);
        stream.enqueue(sign).unwrap();
        drop(stream);
        gate.send(()).unwrap();
        std::process::exit(0);
    }
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", NAME])
        .env(CHILD, "1")
        .env("INFERMEM_CUDASIM", infermem_cudasim::folder())
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && report.contains(SIGN), "{output:?}");
}

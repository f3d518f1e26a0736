//! Initialisation, devices and the thread's context.

use infermem_cudasim::{ResourceKind, Sim};

use crate::support::*;

#[test]
fn nothing_works_before_init() {
    let sim = Sim::start(0);
    broke(&sim, cu!(cuCtxSynchronize()), 3, "cuInit");
    assert_eq!(get!(cuDriverGetVersion()), 13_000);
}

#[test]
fn a_new_thread_has_no_context() {
    let sim = start(0);
    let code = std::thread::spawn(|| cu!(cuMemAlloc_v2([0_usize].as_mut_ptr(), 1))).join();
    broke(&sim, code.unwrap(), INVALID_CONTEXT, "no current context");
}

#[test]
fn contexts_form_a_stack() {
    let sim = start(0);
    let (first, second) = (get!(cuCtxGetCurrent()), get!(cuCtxCreate_v4(0, 0, 1)));
    assert_eq!(get!(cuCtxGetDevice()), 1);
    ok!(cuCtxPushCurrent_v2(first));
    assert_eq!(get!(cuCtxGetDevice()), 0);
    ok!(cuCtxSetCurrent(second));
    assert_eq!([(); 3].map(|()| get!(cuCtxPopCurrent_v2())), [second, second, first]);
    broke(&sim, cu!(cuCtxPopCurrent_v2(0)), INVALID_CONTEXT, "no context to pop");
    ok!(cuCtxDestroy_v2(second));
    broke(&sim, cu!(cuCtxSetCurrent(second)), INVALID_CONTEXT, "not a live context");
}

#[test]
fn work_needs_the_context_of_its_stream() {
    let sim = start(0);
    let (memory, first) = (get!(cuMemAlloc_v2(1)), stream());
    let event = record(first);
    get!(cuCtxCreate_v2(0, 1));
    broke(&sim, cu!(cuMemsetD8Async(memory, 0, 1, first)), INVALID_CONTEXT, "is current");
    broke(&sim, cu!(cuEventRecord(event, stream())), INVALID_HANDLE, "different contexts");
    ok!(cuStreamWaitEvent(stream(), event, 0));
}

#[test]
fn the_primary_context_dies_with_its_last_release_and_hides_no_leak() {
    let sim = Sim::start(0);
    ok!(cuInit(0));
    let context = get!(cuDevicePrimaryCtxRetain(1));
    assert_eq!(get!(cuDevicePrimaryCtxRetain(1)), context);
    ok!(cuCtxSetCurrent(context));
    broke(&sim, cu!(cuCtxDestroy_v2(context)), INVALID_CONTEXT, "primary");
    ok!(cuDevicePrimaryCtxRelease_v2(1));
    let memory = get!(cuMemAlloc_v2(10));
    ok!(cuDevicePrimaryCtxRelease_v2(1));
    broke(&sim, cu!(cuMemFree_v2(memory)), 709, "destroyed");
    broke(&sim, cu!(cuDevicePrimaryCtxRelease_v2(1)), INVALID_CONTEXT, "not retained");
    assert_eq!(sim.live(), []);
    let leaks: Vec<_> =
        sim.leaks().iter().map(|leak| (leak.kind, leak.address, leak.bytes)).collect();
    assert_eq!(leaks, [(ResourceKind::Device, memory as u64, 10)]);
}

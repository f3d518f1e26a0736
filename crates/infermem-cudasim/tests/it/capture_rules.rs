//! What breaks a capture.

use crate::graph_support::*;
use crate::support::*;

const IMPLICIT: u32 = 906;

#[test]
fn a_mistake_invalidates_a_capture_of_any_mode() {
    type Mistake = fn(usize) -> u32;
    let mistakes: [(Mistake, u32, &str); 11] = [
        (|s| cu!(cuStreamSynchronize(s)), UNSUPPORTED, "is capturing"),
        (|s| cu!(cuStreamQuery(s)), UNSUPPORTED, "is capturing"),
        (|_| cu!(cuCtxSynchronize()), UNSUPPORTED, "is capturing"),
        (|s| cu!(cuEventQuery(record(s))), 907, "open capture"),
        (|s| cu!(cuEventSynchronize(record(s))), 907, "open capture"),
        (|s| cu!(cuStreamWaitEvent(s, record(stream()), 0)), 905, "outside"),
        (|s| cu!(cuStreamWaitEvent(s, record(capturing(RELAXED)), 0)), 902, "another capture"),
        (|s| cu!(cuStreamWaitEvent(0, record(s), 0)), IMPLICIT, "legacy"),
        (|s| cu!(cuGraphLaunch(instantiate(get!(cuGraphCreate(0))), s)), UNSUPPORTED, "capturing"),
        (|s| cu!(cuStreamBeginCapture_v2(s, RELAXED)), ILLEGAL_STATE, "already"),
        (|s| cu!(cuMemsetD8Async(8, 0, 1, s)), INVALID_VALUE, "live allocation"),
    ];
    for (mistake, code, words) in mistakes {
        let sim = start(0);
        let (data, stream) = (zeros(1), capturing(RELAXED));
        broke(&sim, mistake(stream), code, words);
        assert_eq!((status(stream), cu!(cuMemsetD8Async(data, 1, 1, stream))), (2, INVALIDATED));
        assert_eq!(try_end(stream), (INVALIDATED, 0));
        assert_eq!((download(data, 1, stream), sim.violations()), (vec![0], vec![]));
    }
}

#[test]
fn the_two_modes_decide_whether_a_thread_may_allocate() {
    // The capture's mode, the caller's, whether it is the capturing thread, and the outcome.
    for (capture, caller, same_thread, allowed) in [
        (GLOBAL, GLOBAL, true, false),
        (GLOBAL, GLOBAL, false, false),
        (GLOBAL, THREAD_LOCAL, true, false),
        (GLOBAL, THREAD_LOCAL, false, true),
        (GLOBAL, RELAXED, true, true),
        (THREAD_LOCAL, GLOBAL, true, false),
        (THREAD_LOCAL, GLOBAL, false, true),
        (RELAXED, GLOBAL, true, true),
        (RELAXED, GLOBAL, false, true),
    ] {
        let _sim = start(0);
        let stream = capturing(capture);
        let allocate = || {
            let mut mode = caller;
            ok!(cuThreadExchangeStreamCaptureMode(&raw mut mode));
            let code = attempt!(cuMemAlloc_v2(1));
            ok!(cuThreadExchangeStreamCaptureMode(&raw mut mode));
            assert_eq!(mode, caller);
            code
        };
        let code = if same_thread { allocate() } else { on_another_thread(allocate) };
        let expected = if allowed { (0, 0) } else { (UNSUPPORTED, INVALIDATED) };
        assert_eq!((code, try_end(stream).0), expected, "{capture} {caller} {same_thread}");
    }
}

#[test]
fn freeing_waiting_and_polling_elsewhere_are_potentially_unsafe() {
    let sim = start(0);
    let (data, other, (module, _)) = (zeros(2), stream(), load(&sim));
    let (event, instance) = (record(other), instantiate(get!(cuGraphCreate(0))));
    let calls: [&dyn Fn() -> u32; 8] = [
        &|| cu!(cuMemFree_v2(data)),
        &|| cu!(cuMemFreeAsync(data, other)),
        &|| attempt!(cuMemAllocAsync(1, other)),
        &|| cu!(cuMemcpy(data, data + 1, 1)),
        &|| cu!(cuStreamSynchronize(other)),
        &|| cu!(cuEventQuery(event)),
        &|| cu!(cuModuleUnload(module)),
        &|| cu!(cuGraphExecDestroy(instance)),
    ];
    for call in calls {
        let stream = capturing(THREAD_LOCAL);
        ok!(cuMemsetD8Async(data, 0, 1, other));
        broke(&sim, call(), UNSUPPORTED, "forbids");
        assert_eq!(try_end(stream).0, INVALIDATED);
    }
}

#[test]
fn another_threads_wait_or_poll_breaks_a_global_capture_unless_that_thread_is_relaxed() {
    let sim = start(0);
    let other = stream();
    let event = record(other);
    ok!(cuEventSynchronize(event));
    for (name, handle) in [
        ("cuStreamSynchronize", other),
        ("cuStreamQuery", other),
        ("cuEventSynchronize", event),
        ("cuEventQuery", event),
    ] {
        let stream = capturing(GLOBAL);
        broke(&sim, on_another_thread(|| call(name, &[handle])), UNSUPPORTED, "forbids");
        assert_eq!(try_end(stream).0, INVALIDATED);

        let stream = capturing(GLOBAL);
        let code = on_another_thread(|| {
            ok!(cuThreadExchangeStreamCaptureMode([RELAXED].as_mut_ptr()));
            call(name, &[handle])
        });
        assert_eq!((code, try_end(stream).0), (0, 0), "{name}");
    }
}

#[test]
fn the_legacy_stream_is_unusable_while_a_blocking_stream_captures() {
    let sim = start(0);
    let (data, blocking) = (zeros(1), get!(cuStreamCreate(0)));
    broke(&sim, cu!(cuStreamBeginCapture_v2(0, GLOBAL)), UNSUPPORTED, "legacy");
    let non_blocking = capturing(RELAXED);
    ok!(cuMemsetD8Async(data, 1, 1, 0));
    ok!(cuStreamBeginCapture_v2(blocking, RELAXED));
    assert_eq!(
        (cu!(cuStreamIsCapturing(0, [0_u32].as_mut_ptr())), status(blocking)),
        (IMPLICIT, 1)
    );
    broke(&sim, cu!(cuMemsetD8Async(data, 1, 1, 0)), IMPLICIT, "legacy");
    assert_eq!([try_end(blocking).0, try_end(non_blocking).0], [INVALIDATED, 0]);
}

#[test]
fn a_capture_ends_joined_and_on_its_own_stream() {
    let sim = start(0);
    let (data, side) = (zeros(1), stream());
    let forked = || {
        let origin = capturing(GLOBAL);
        ok!(cuStreamWaitEvent(side, record(origin), 0));
        ok!(cuMemsetD8Async(data, 1, 1, side));
        origin
    };
    broke(&sim, try_end(side).0, ILLEGAL_STATE, "not capturing");
    broke(&sim, try_end(forked()).0, 904, "not joined");
    let origin = forked();
    broke(&sim, try_end(side).0, 903, "another stream");
    assert_eq!((try_end(origin).0, status(side)), (INVALIDATED, 0));
    broke(&sim, cu!(cuStreamDestroy_v2(forked())), 0, "has not ended");
    assert!(sim.live().iter().all(|live| live.kind != infermem_cudasim::ResourceKind::Graph));
}

#[test]
fn only_a_relaxed_capture_may_end_on_another_thread() {
    let sim = start(0);
    let (relaxed, local) = (capturing(RELAXED), capturing(THREAD_LOCAL));
    on_another_thread(|| end(relaxed));
    broke(&sim, on_another_thread(|| try_end(local).0), 908, "another thread");
    assert_eq!(try_end(local).0, INVALIDATED);
}

#[test]
fn a_captured_event_is_useless_until_it_is_recorded_again() {
    let sim = start(0);
    let stream = capturing(GLOBAL);
    let event = record(stream);
    end(stream);
    broke(&sim, cu!(cuStreamWaitEvent(stream, event, 0)), INVALID_VALUE, "has ended");
    broke(&sim, cu!(cuEventQuery(event)), INVALID_VALUE, "has ended");
    ok!(cuEventRecord(event, stream));
    ok!(cuEventSynchronize(event));
}

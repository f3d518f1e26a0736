//! When queued work runs.

use std::collections::BTreeSet;
use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crate::support::*;

/// What a reader on one stream may see of a fill of 7 on another, over all seeds.
fn seen(streams: impl Fn() -> (usize, usize), order: impl Fn(usize, usize)) -> BTreeSet<bool> {
    let run = |seed| {
        let _sim = start(seed);
        let (memory, (writer, reader)) = (get!(cuMemAlloc_v2(64)), streams());
        ok!(cuMemsetD8Async(memory, 7, 64, writer));
        order(writer, reader);
        download(memory, 64, reader) == [7; 64]
    };
    SEEDS.map(run).collect()
}

#[test]
fn a_missing_wait_gives_wrong_bytes_for_some_seeds() {
    assert_eq!(seen(|| (stream(), stream()), |_, _| ()), [false, true].into());
}

#[test]
fn waiting_for_an_event_gives_the_right_bytes() {
    let wait = |writer, reader| {
        let event = record(writer);
        ok!(cuStreamWaitEvent(reader, event, 0));
        // The wait is for the record that it saw, whatever happens to the event afterwards.
        ok!(cuEventRecord(event, stream()));
        ok!(cuEventDestroy_v2(event));
    };
    assert_eq!(seen(|| (stream(), stream()), wait), [true].into());
}

#[test]
fn only_blocking_streams_take_turns_with_the_legacy_stream() {
    let blocking = || get!(cuStreamCreate(0));
    assert_eq!(seen(|| (0, blocking()), |_, _| ()), [true].into());
    assert_eq!(seen(|| (blocking(), 1), |_, _| ()), [true].into());
    assert_eq!(seen(|| (2, 0), |_, _| ()), [true].into());
    assert!(seen(|| (0, stream()), |_, _| ()).contains(&false));
    assert!(seen(|| (blocking(), 2), |_, _| ()).contains(&false));
}

#[test]
fn each_thread_has_its_own_default_stream() {
    let _sim = start(0);
    let held = hold(2);
    assert_eq!(cu!(cuStreamQuery_ptsz(0)), NOT_READY);
    assert_eq!(on_another_thread(|| cu!(cuStreamQuery_ptsz(0))), 0);
    // A host function that never ran would leak its closure.
    drop(held);
    ok!(cuCtxSynchronize());
}

#[test]
fn the_seed_alone_decides_the_order() {
    let order = |seed| {
        let _sim = start(seed);
        let (streams, memory) = ([stream(), stream(), stream()], get!(cuMemAlloc_v2(64)));
        for byte in 0..64 {
            for (value, stream) in streams.into_iter().enumerate() {
                ok!(cuMemsetD8Async(memory + byte, value, 1, stream));
            }
        }
        ok!(cuCtxSynchronize());
        download(memory, 64, 0)
    };
    let orders: Vec<_> = SEEDS.map(order).collect();
    assert_eq!(orders, SEEDS.map(order).collect::<Vec<_>>());
    assert!(orders.iter().collect::<BTreeSet<_>>().len() > orders.len() / 2);
}

#[test]
fn polling_completes_work_but_not_at_once() {
    let polls = |seed| {
        let sim = start(seed);
        let (stream, pinned) = (stream(), get!(cuMemAllocHost_v2(1)));
        poke(pinned, 0);
        ok!(cuMemsetD8Async(pinned, 7, 1, stream));
        let event = record(stream);
        assert_eq!((sim.pending_operations(), peek(pinned)), (2, 0));
        let polls = (0..100).position(|_| cu!(cuEventQuery(event)) == 0).unwrap();
        assert_eq!((cu!(cuStreamQuery(stream)), peek(pinned)), (0, 7));
        polls
    };
    assert!(SEEDS.map(polls).max() > Some(1));
}

#[test]
fn a_wait_spins_unless_its_event_or_context_asks_to_sleep() {
    const EVENT_BLOCKING_SYNC: u32 = 1;
    const SCHED_BLOCKING_SYNC: u32 = 4;
    let sim = start(0);
    let spins = |event_flags: u32, wait: fn(usize, usize)| {
        let (stream, event) = (stream(), get!(cuEventCreate(event_flags)));
        ok!(cuEventRecord(event, stream));
        let before = sim.spinning_waits();
        // The second wait finds nothing left to wait for.
        (0..2).for_each(|_| wait(stream, event));
        sim.spinning_waits() - before
    };
    let waits: [fn(usize, usize); 3] = [
        |_, event| ok!(cuEventSynchronize(event)),
        |stream, _| ok!(cuStreamSynchronize(stream)),
        |_, _| ok!(cuCtxSynchronize()),
    ];
    assert_eq!(waits.map(|wait| spins(0, wait)), [1, 1, 1]);
    assert_eq!(waits.map(|wait| spins(EVENT_BLOCKING_SYNC, wait)), [0, 1, 1]);
    get!(cuCtxCreate_v2(SCHED_BLOCKING_SYNC, 0));
    assert_eq!(waits.map(|wait| spins(0, wait)), [1, 0, 0]);
}

#[test]
fn a_held_stream_stalls_only_what_waits_for_it() {
    for seed in SEEDS {
        let sim = start(seed);
        let ([held, follower, free], memory) =
            ([stream(), stream(), stream()], get!(cuMemAlloc_v2(1)));
        let hold = hold(held);
        ok!(cuStreamWaitEvent(follower, record(held), 0));
        ok!(cuMemsetD8Async(memory, 2, 1, follower));
        ok!(cuMemsetD8Async(memory, 1, 1, free));
        assert!((0..20).all(|_| cu!(cuStreamQuery(follower)) == NOT_READY));
        assert_eq!(download(memory, 1, free), [1]);
        drop(hold);
        assert_eq!(download(memory, 1, follower), [2]);
        assert_eq!(sim.violations(), [""; 0]);
    }
}

#[test]
fn a_waiting_thread_does_not_stall_others() {
    let sim = start(0);
    let held = stream();
    let hold = hold(held);
    let waiter = thread::spawn(move || cu!(cuStreamSynchronize(held)));
    while sim.calls("cuStreamSynchronize") == 0 {
        thread::yield_now();
    }
    get!(cuMemAlloc_v2(1));
    assert!(!waiter.is_finished());
    drop(hold);
    assert_eq!(waiter.join().unwrap(), 0);
}

#[test]
fn host_functions_run_in_order_and_outlive_their_stream() {
    let _sim = start(0);
    let (stream, order) = (stream(), Arc::new(Mutex::new(Vec::new())));
    for (index, order) in std::iter::repeat_n(order.clone(), 5).enumerate() {
        launch(stream, move || order.lock().unwrap().push(index));
    }
    ok!(cuStreamDestroy_v2(stream));
    ok!(cuCtxSynchronize());
    assert_eq!(*order.lock().unwrap(), [0, 1, 2, 3, 4]);
}

#[test]
fn a_host_function_runs_unasked_and_may_not_call_the_driver() {
    let sim = start(0);
    let (sender, receiver) = channel();
    launch(stream(), move || sender.send(cu!(cuCtxSynchronize())).unwrap());
    broke(&sim, receiver.recv().unwrap(), 800, "inside a host function");
}

#[test]
fn a_free_that_would_hang_behind_a_held_stream_is_reported() {
    let sim = start(0);
    sim.set_patience(Duration::ZERO);
    let (memory, _hold) = (get!(cuMemAlloc_v2(1)), hold(stream()));
    broke(&sim, cu!(cuMemFree_v2(memory)), 702, "deadlock");
}

#[test]
fn stale_streams_and_events_are_refused() {
    let sim = start(0);
    let stream = stream();
    let event = record(stream);
    ok!(cuStreamDestroy_v2(stream));
    ok!(cuEventDestroy_v2(event));
    broke(&sim, cu!(cuStreamQuery(stream)), INVALID_HANDLE, "not a live stream");
    broke(&sim, cu!(cuStreamDestroy_v2(stream)), INVALID_HANDLE, "not a live stream");
    broke(&sim, cu!(cuStreamDestroy_v2(2)), INVALID_HANDLE, "not a live stream");
    broke(&sim, cu!(cuStreamWaitEvent(0, event, 0)), INVALID_HANDLE, "not a live event");
}

#[test]
fn many_threads_keep_their_own_bytes() {
    let sim = start(0);
    let context = context();
    let work = |value: u8| {
        ok!(cuCtxSetCurrent(context));
        let stream = stream();
        for _ in 0..25 {
            let memory = get!(cuMemAllocAsync(100, stream));
            ok!(cuMemsetD8Async(memory, value, 100, stream));
            launch(stream, || ());
            assert_eq!(download(memory, 100, stream), [value; 100]);
            ok!(cuMemFreeAsync(memory, stream));
        }
        ok!(cuStreamDestroy_v2(stream));
    };
    thread::scope(|scope| (0..8).for_each(|value| drop(scope.spawn(move || work(value)))));
    ok!(cuCtxDestroy_v2(context));
    sim.assert_clean();
}

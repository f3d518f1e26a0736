//! What a capture records.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::graph_support::*;
use crate::support::*;

#[test]
fn captured_work_runs_only_at_replay_and_reads_the_host_then() {
    extern "C" fn count(calls: &AtomicU32) {
        calls.fetch_add(1, SeqCst);
    }
    let sim = start(0);
    let ((_, function), data, calls) = (load(&sim), zeros(2), AtomicU32::new(0));
    let host = get!(cuMemAllocHost_v2(3));
    let stream = capturing(GLOBAL);
    ok!(cuMemsetD8Async(data, 5, 2, stream));
    ok!(cuMemcpyHtoDAsync_v2(data, host, 1, stream));
    assert_eq!(step(function, data, 7, stream), 0);
    ok!(cuMemcpyDtoHAsync_v2(host + 1, data, 2, stream));
    ok!(cuLaunchHostFunc(stream, count as *const (), &raw const calls));
    assert_eq!((status(stream), sim.pending_operations()), (1, 0));
    let graph = end(stream);
    assert_eq!((status(stream), node_types(graph)), (0, vec![2, 1, 0, 1, 3]));
    assert_eq!(download(data, 2, stream), [0, 0]);

    let instance = instantiate(graph);
    for n in 1..3 {
        poke(host, n + 1);
        ok!(cuGraphLaunch(instance, stream));
        ok!(cuStreamSynchronize(stream));
        assert_eq!([peek(host + 1), peek(host + 2), calls.load(SeqCst) as u8], [n * 10 + 17, 5, n]);
    }
    assert_eq!(sim.violations(), [""; 0]);
}

#[test]
fn a_replay_reads_a_pageable_source_afresh_and_reports_a_change() {
    let sim = start(0);
    let (data, stream, mut host) = (zeros(2), capturing(GLOBAL), [1_u8, 2]);
    let host = host.as_mut_ptr() as usize;
    ok!(cuMemcpyHtoDAsync_v2(data, host, 2, stream));
    let instance = instantiate(end(stream));
    ok!(cuGraphLaunch(instance, stream));
    assert_eq!((download(data, 2, stream), sim.violations()), (vec![1, 2], vec![]));

    poke(host + 1, 7);
    broke(&sim, cu!(cuGraphLaunch(instance, stream)), 0, "2 pageable bytes that were freed");
    assert_eq!(download(data, 2, stream), [1, 7]);
}

#[test]
fn an_updated_copy_is_held_to_its_new_pageable_source() {
    let sim = start(0);
    let (data, stream, mut host) = (zeros(1), capturing(GLOBAL), [1_u8, 2]);
    let host = host.as_mut_ptr() as usize;
    ok!(cuMemcpyHtoDAsync_v2(data, host, 1, stream));
    let graph = end(stream);
    let (instance, copy) = (instantiate(graph), copy_node(data, host + 1, 1));
    ok!(cuGraphExecMemcpyNodeSetParams(instance, nodes(graph)[0], copy.as_ptr(), context()));
    ok!(cuGraphLaunch(instance, stream));
    assert_eq!((download(data, 1, stream), sim.violations()), (vec![2], vec![]));
    poke(host + 1, 7);
    broke(&sim, cu!(cuGraphLaunch(instance, stream)), 0, "freed or changed");
}

#[test]
fn events_fork_and_join_and_order_nothing_else() {
    let run = |seed| {
        let sim = start(seed);
        let ((_, function), data, side) = (load(&sim), zeros(2), stream());
        let origin = capturing(GLOBAL);
        let add = |at, digit, stream| assert_eq!(step(function, data + at, digit, stream), 0);
        add(0, 1, origin);
        ok!(cuStreamWaitEvent(side, record(origin), 0));
        assert_eq!(status(side), 1);
        add(1, 1, origin);
        add(1, 2, side);
        add(0, 2, side);
        ok!(cuStreamWaitEvent(origin, record(side), 0));
        add(0, 3, origin);
        ok!(cuGraphLaunch(instantiate(end(origin)), side));
        download(data, 2, side)
    };
    assert_eq!(SEEDS.map(run).collect::<BTreeSet<_>>(), [vec![123, 12], vec![123, 21]].into());
}

#[test]
fn the_per_thread_stream_can_be_captured() {
    let _sim = start(0);
    let data = zeros(1);
    ok!(cuStreamBeginCapture_v2_ptsz(0, THREAD_LOCAL));
    ok!(cuMemsetD8Async(data, 4, 1, 2));
    assert_eq!([on_another_thread(|| status(2)), status(2)], [0, 1]);
    ok!(cuGraphLaunch_ptsz(instantiate(end(2)), 0));
    assert_eq!(download(data, 1, 2), [4]);
}

#[test]
fn the_streams_of_a_capture_share_its_id() {
    let _sim = start(0);
    let (origin, other, side) = (capturing(GLOBAL), capturing(GLOBAL), stream());
    ok!(cuStreamWaitEvent(side, record(origin), 0));
    let [origin, other, side] = [origin, other, side].map(|stream| {
        let mut id = 0_u64;
        ok!(cuStreamGetCaptureInfo(stream, [0_u32].as_mut_ptr(), &raw mut id));
        id
    });
    assert!(origin == side && origin != other);
}

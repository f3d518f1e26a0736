//! What a copy checks, when it reads its source, and when it waits.

use crate::support::*;

const IN_STREAM_ORDER: u32 = 1;
const DURING_THE_CALL: u32 = 2;

/// Copies one byte for each (destination, source).
fn batch(copies: &[(usize, usize)], order: u32, stream: usize) -> u32 {
    let (to, from): (Vec<_>, Vec<_>) = copies.iter().copied().unzip();
    let (sizes, attributes, starts) = (vec![1_usize; to.len()], [order, 0, 0, 0, 0, 0], [0_usize]);
    cu!(cuMemcpyBatchAsync_v2(
        to.as_ptr(),
        from.as_ptr(),
        sizes.as_ptr(),
        to.len(),
        attributes.as_ptr(),
        starts.as_ptr(),
        1,
        stream
    ))
}

#[test]
fn a_pageable_source_is_read_at_once_and_a_pinned_one_later() {
    let _sim = start(0);
    let (memory, pinned, stream) = (get!(cuMemAlloc_v2(4)), get!(cuMemAllocHost_v2(1)), stream());
    let mut byte = 1_u8;
    let pageable = &raw mut byte as usize;
    poke(pinned, 1);
    ok!(cuMemcpyHtoDAsync_v2(memory, pageable, 1, stream));
    ok!(cuMemcpyHtoDAsync_v2(memory + 1, pinned, 1, stream));
    assert_eq!(batch(&[(memory + 2, pageable)], DURING_THE_CALL, stream), 0);
    assert_eq!(batch(&[(memory + 3, pageable)], IN_STREAM_ORDER, stream), 0);
    poke(pageable, 2);
    poke(pinned, 2);
    assert_eq!(download(memory, 4, stream), [1, 2, 1, 2]);
}

#[test]
fn a_copy_returns_early_exactly_where_the_real_driver_may() {
    let sim = start(0);
    let (device, pinned, mut bytes) =
        (get!(cuMemAlloc_v2(2)), get!(cuMemAllocHost_v2(2)), [0_u8; 2]);
    let pageable = bytes.as_mut_ptr() as usize;
    // Whether the copy is still pending after cuMemcpy, and after cuMemcpyAsync.
    for (to, from, expected) in [
        (device, pageable, [1, 1]),
        (device, pinned, [0, 1]),
        (device, device, [1, 1]),
        (pinned, device, [0, 1]),
        (pageable, device, [0, 0]),
        (pinned, pinned, [0, 0]),
    ] {
        let pending = ["cuMemcpy", "cuMemcpyAsync"].map(|name| {
            ok!(cuCtxSynchronize());
            assert_eq!(call(name, &[to, from + 1, 1, 0]), 0);
            sim.pending_operations()
        });
        assert_eq!(pending, expected);
    }
}

#[test]
fn ranges_are_checked() {
    let sim = start(0);
    let (device, pinned, mut host) =
        (get!(cuMemAlloc_v2(10)), get!(cuMemAllocHost_v2(4)), [0_u8; 16]);
    let (host, refused) =
        (host.as_mut_ptr(), |code, words| broke(&sim, code, INVALID_VALUE, words));
    refused(cu!(cuMemcpyHtoD_v2(device + 1, host, 10)), "past the end of 10 bytes");
    refused(cu!(cuMemcpyDtoH_v2(pinned, device, 5)), "past the end of 4 bytes");
    refused(cu!(cuMemsetD8_v2(device, 0, usize::MAX)), "past the end");
    refused(cu!(cuMemcpyHtoD_v2(host, host, 1)), "not in a live allocation");
    refused(cu!(cuMemcpyDtoH_v2(device, device + 1, 1)), "given as host memory");
    refused(cu!(cuMemcpyDtoH_v2(0, device, 1)), "unmapped");
    refused(cu!(cuMemcpyAsync(host, device + 10, 1, 0)), "out of bounds");
    broke(&sim, cu!(cuMemcpyDtoD_v2(device, device + 1, 2)), 0, "overlap");
    ok!(cuMemFree_v2(device));
    refused(cu!(cuMemcpyAsync(host, device, 1, 0)), "freed");
}

#[test]
fn host_memory_is_registered_once() {
    let sim = start(0);
    let mut bytes = [0_u8; 16];
    let host = bytes.as_mut_ptr() as usize;
    ok!(cuMemHostRegister_v2(host + 8, 8, 0));
    broke(&sim, cu!(cuMemHostRegister_v2(host, 9, 0)), 712, "already knows");
    broke(&sim, cu!(cuMemHostUnregister(host)), 713, "no registered range");
    ok!(cuMemHostUnregister(host + 8));
}

#[test]
fn the_copies_of_a_batch_are_unordered() {
    let run = |seed| {
        let sim = start(seed);
        let (memory, stream) = (get!(cuMemAlloc_v2(3)), stream());
        ok!(cuMemcpyHtoDAsync_v2(memory, [1_u8, 2, 3].as_ptr(), 3, stream));
        let chain = [(memory + 1, memory), (memory + 2, memory + 1)];
        broke(&sim, batch(&chain, IN_STREAM_ORDER, stream), 0, "overlap");
        download(memory + 2, 1, stream)[0]
    };
    assert_eq!(SEEDS.map(run).collect::<std::collections::BTreeSet<_>>(), [1, 2].into());
}

#[test]
fn a_bad_batch_queues_nothing() {
    let sim = start(0);
    let (memory, stream) = (get!(cuMemAlloc_v2(4)), stream());
    let refused = |code, words| broke(&sim, code, INVALID_VALUE, words);
    refused(batch(&[(memory, memory + 1)], IN_STREAM_ORDER, 0), "legacy stream");
    refused(batch(&[(memory, memory + 1)], 0, stream), "access order 0");
    refused(batch(&[], IN_STREAM_ORDER, stream), "empty");

    let (to, from, sizes) = ([memory, memory + 3], [memory + 1; 2], [1_usize, 2]);
    let (attributes, starts, mut failed) = ([IN_STREAM_ORDER, 0, 0, 0, 0, 0], [0_usize], 0_usize);
    let code = cu!(cuMemcpyBatchAsync(
        to.as_ptr(),
        from.as_ptr(),
        sizes.as_ptr(),
        2,
        attributes.as_ptr(),
        starts.as_ptr(),
        1,
        &raw mut failed,
        stream
    ));
    refused(code, "past the end");
    assert_eq!((failed, sim.pending_operations()), (1, 0));
}

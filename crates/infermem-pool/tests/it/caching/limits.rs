//! Running out of memory, and giving it back.

use infermem_device::StreamMode::{Inline, Queued};
use infermem_device::{Buffer, Device, FaultSite, Faulty, Limited, Tracked};
use infermem_pool::caching::{CachingAllocator, Error};
use rstest::rstest;

use super::Growth::{self, Pages, Segments};
use super::{MIB, builder, bytes_of, set_up};
use crate::{backend, device, once};

#[rstest]
fn zero_takes_nothing_and_huge_sizes_can_never_fit(
    #[values(Pages, Segments)] growth: Growth,
    #[values(false, true)] is_checking: bool,
) {
    once(|| {
        let device = device();
        let stream = device.stream(Inline).unwrap();
        let build =
            |limit| builder(&device, growth).limit_bytes(limit).checking(is_checking).build();
        for (limit, len_bytes) in [
            (0, 1),
            (4 * MIB, 4 * MIB + 1),
            (usize::MAX, usize::MAX / 2),
            (usize::MAX, usize::MAX - 300),
            (usize::MAX, usize::MAX),
        ] {
            let allocator = build(limit).unwrap();
            let empty = allocator.alloc(&stream, 0, "empty").unwrap();
            allocator.record_stream(&empty, &stream).unwrap();
            let error = allocator.alloc(&stream, len_bytes, "huge").unwrap_err();
            assert!(matches!(error, Error::TooLarge { requested_bytes: n, .. } if n == len_bytes));
            assert_eq!((empty.len_bytes(), allocator.stats().peak_reserved_bytes), (0, 0));
        }
    });
}

#[rstest]
fn the_cache_is_given_back_before_memory_is_said_to_be_out(
    #[values(Pages, Segments)] growth: Growth,
    #[values(false, true)] is_the_devices_limit: bool,
) {
    once(|| {
        let (theirs, ours) = if is_the_devices_limit { (8, 64) } else { (64, 8) };
        let device = Device::new(Limited::new(backend(), theirs * MIB));
        let (stream, allocator) = set_up(Queued, builder(&device, growth).limit_bytes(ours * MIB));
        let alloc = |len_bytes| allocator.alloc(&stream, len_bytes, "x");
        let [a, _b, c, _d] = [2 * MIB, 2 * MIB, 2 * MIB, MIB].map(|len| alloc(len).unwrap());
        drop((a, c));
        // Neither hole is large enough, and there is no room to grow beside them.
        let _large = alloc(3 * MIB).unwrap();
        assert_eq!(
            (allocator.stats().num_retries, allocator.stats().peak_reserved_bytes),
            (1, 8 * MIB)
        );

        let message = alloc(3 * MIB).unwrap_err().to_string();
        // With pages, the last two buffers are neighbours and fill two exactly.
        let cached_bytes = if matches!(growth, Pages) { 0 } else { MIB };
        let expected = format!(
            "out of memory for `x`: 3145728 bytes requested, 6291456 live, {cached_bytes} cached, \
             and the largest free range is {cached_bytes}"
        );
        assert_eq!(message, expected);
    });
}

#[test]
fn finished_work_is_made_to_let_go_before_memory_is_said_to_be_out() {
    once(|| {
        let (stream, allocator) = set_up(Queued, builder(&device(), Pages).limit_bytes(2 * MIB));
        for _ in 0..4 {
            stream.memset(&allocator.alloc(&stream, 2 * MIB, "all").unwrap(), 1).unwrap();
        }
        assert_eq!(allocator.stats().peak_reserved_bytes, 2 * MIB);
    });
}

#[test]
fn holes_are_shed_before_a_wasteful_peak_but_a_loop_settles() {
    once(|| {
        let tracked = Tracked::new(backend());
        let (stream, allocator) = set_up(Inline, builder(&Device::new(tracked.clone()), Pages));
        let alloc = |mib| allocator.alloc(&stream, mib * MIB, "x").unwrap();
        let pass = || {
            let (hole, _pin) = (alloc(10), alloc(2));
            drop(hole);
            alloc(12);
            (tracked.stats().peak_reserved_bytes / MIB, tracked.stats().num_allocations)
        };
        assert_eq!(pass().0, 18);
        let [.., settled] = [(); 4].map(|()| pass());
        assert_eq!(pass(), settled);
    });
}

#[test]
fn a_page_that_was_too_busy_to_shed_is_shed_once_its_stream_is_done() {
    once(|| {
        let device = device();
        let (busy, other) = (device.stream(Queued).unwrap(), device.stream(Inline).unwrap());
        let allocator = CachingAllocator::new(&device).unwrap();
        let alloc = |stream, mib| allocator.alloc(stream, mib * MIB, "x").unwrap();
        let (hole, _pin, hold) = (alloc(&busy, 10), alloc(&busy, 2), busy.hold().unwrap());
        drop(hole);
        let _first = alloc(&other, 12);
        assert_eq!(allocator.stats().cached_bytes, 10 * MIB);
        drop(hold);
        busy.synchronize().unwrap();
        let _second = alloc(&other, 12);
        assert_eq!(allocator.stats().cached_bytes, 4 * MIB);
    });
}

#[rstest]
fn failing_each_device_operation_in_turn_loses_nothing(
    #[values(Pages, Segments)] growth: Growth,
    #[values(FaultSite::Allocate, FaultSite::Any)] site: FaultSite,
    #[values(false, true)] is_checking: bool,
) {
    once(|| {
        for n in 0.. {
            let tracked = Tracked::new(backend());
            let faulty = Faulty::new(tracked.clone());
            let device = Device::new(faulty.clone());
            let streams = [Queued, Inline].map(|mode| device.stream(mode).unwrap());
            let allocator = builder(&device, growth).checking(is_checking).build().unwrap();
            let first = allocator.alloc(&streams[1], 64, "first").unwrap();
            streams[1].memset(&first, 5).unwrap();

            faulty.fail_nth(site, n);
            let mut live = Vec::new();
            for (index, len_bytes) in [100, 3 * MIB, 2 * MIB, 4 * MIB].into_iter().enumerate() {
                let alloc = || allocator.alloc(&streams[index % 2], len_bytes, "x");
                let before = allocator.snapshot().live;
                live.push(alloc().unwrap_or_else(|error| {
                    assert!(matches!(error, Error::Device(_)), "{error}");
                    assert_eq!(allocator.snapshot().live, before);
                    alloc().unwrap()
                }));
                if index % 2 == 0 {
                    live.remove(0);
                }
                assert_eq!(allocator.stats().reserved_bytes, tracked.stats().live_bytes);
            }
            faulty.disarm();

            assert_eq!(bytes_of(&streams[1], &first), [5; 64]);
            drop((first, live));
            assert!(matches!(allocator.check(), Ok(()) | Err(Error::NotChecking)));
            streams[0].synchronize().unwrap();
            allocator.trim().unwrap();
            assert!(tracked.leak_report().is_empty(), "failing operation {n}");
            if faulty.num_injected() == 0 {
                return assert!(n >= 2);
            }
        }
    });
}

#[rstest]
fn memory_is_out_only_when_no_cached_range_is_large_enough(
    #[values(Pages, Segments)] growth: Growth,
) {
    once(|| {
        let (stream, allocator) = set_up(Inline, builder(&device(), growth).limit_bytes(12 * MIB));
        let (mut rng, mut live, mut num_refused) =
            (fastrand::Rng::with_seed(1), Vec::<Buffer>::new(), 0);
        for _ in 0..400 {
            if rng.u8(..3) == 0 && !live.is_empty() {
                live.swap_remove(rng.usize(..live.len()));
                continue;
            }
            let len_bytes = 256 * rng.choice([1, 300, 2048, 4096, 8192, 10_000]).unwrap();
            match allocator.alloc(&stream, len_bytes, "x") {
                Ok(buffer) => {
                    assert!(live.iter().all(|other| !other.overlaps(&buffer)));
                    live.push(buffer);
                }
                Err(Error::OutOfMemory { largest_free_bytes, .. }) => {
                    assert!(
                        largest_free_bytes < len_bytes,
                        "{len_bytes} fit in {largest_free_bytes}"
                    );
                    num_refused += 1;
                }
                Err(error) => panic!("{error}"),
            }
        }
        assert!(num_refused > 20);
    });
}

#[test]
fn a_hole_with_no_pages_does_not_hide_a_range_that_has_them() {
    once(|| {
        let (stream, allocator) = set_up(Inline, builder(&device(), Pages).limit_bytes(6 * MIB));
        let alloc = |len_bytes| allocator.alloc(&stream, len_bytes, "x").unwrap();
        let [_first, second, _third] = [2 * MIB, 2 * MIB, MIB].map(alloc);
        drop(second);
        let large = alloc(5 * MIB / 2);
        assert_eq!(alloc(256).address(), large.address() + large.len_bytes());
    });
}

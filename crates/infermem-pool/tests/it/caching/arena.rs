//! The arena's bookkeeping. The graph crate's tests cover real captures.

use infermem_device::StreamMode::{Inline, Queued};
use infermem_device::{Device, Stream, Tracked};
use infermem_pool::caching::{Arena, CachingAllocator, Error, Footprint};
use rstest::rstest;

use super::Growth::{self, Pages, Segments};
use super::{MIB, builder, bytes_of, raw, set_up};
use crate::{backend, device, once};

fn routed<T>(arena: &Arena, stream: &Stream, work: impl FnOnce() -> T) -> (T, Footprint) {
    // SAFETY: no test uses the buffers of two openings at once, or after their footprints.
    let routing = unsafe { arena.open(stream) }.unwrap();
    (work(), routing.close())
}

fn parts(growth: Growth, limit_bytes: usize) -> (Stream, CachingAllocator, Arena) {
    let (stream, allocator) = set_up(Queued, builder(&device(), growth).limit_bytes(limit_bytes));
    (stream, allocator.clone(), allocator.arena().unwrap())
}

#[rstest]
fn it_is_as_large_as_the_largest_capture(#[values(Pages, Segments)] growth: Growth) {
    once(|| {
        let (stream, allocator, arena) = parts(growth, 64 * MIB);
        let layers = |len_bytes| {
            let next = || allocator.alloc(&stream, len_bytes, "hidden").unwrap();
            (0..10).fold(next(), |_input, _| next())
        };
        let graphs = [4 * MIB, 3 * MIB, MIB].map(|len| routed(&arena, &stream, || layers(len)));
        assert_eq!((arena.reserved_bytes(), allocator.stats().reserved_bytes), (8 * MIB, 0));
        for (index, (output, _)) in graphs.iter().enumerate() {
            let owners = graphs.each_ref().map(|(_, footprint)| footprint.owns(output));
            assert_eq!(owners, [0, 1, 2].map(|other| other == index));
        }
    });
}

#[rstest]
fn only_its_stream_gets_it_and_only_while_it_is_open(#[values(Pages, Segments)] growth: Growth) {
    once(|| {
        let (stream, allocator, arena) = parts(growth, 64 * MIB);
        let side = stream.device().stream(Inline).unwrap();
        let is_from_arena = |stream| arena.contains(&allocator.alloc(stream, 8, "x").unwrap());
        let (inside, _footprint) = routed(&arena, &stream, || [&stream, &side].map(is_from_arena));
        assert_eq!((inside, is_from_arena(&stream)), ([true, false], false));
    });
}

#[test]
fn a_range_that_another_stream_uses_is_not_reused_in_the_capture() {
    once(|| {
        let (stream, allocator, arena) = parts(Pages, 64 * MIB);
        let side = stream.device().stream(Queued).unwrap();
        let address_after = |user| {
            let buffer = allocator.alloc(&stream, 8, "x").unwrap();
            allocator.record_stream(&buffer, user).unwrap();
            buffer.address()
        };
        let ([first, second, third], _) =
            routed(&arena, &stream, || [&stream, &side, &stream].map(address_after));
        assert_eq!((first == second, second == third), (true, false));
    });
}

#[rstest]
fn earlier_and_recorded_buffers_stay_until_the_footprint_goes(
    #[values(Pages, Segments)] growth: Growth,
) {
    once(|| {
        let (stream, allocator, arena) = parts(growth, 64 * MIB);
        let side = stream.device().stream(Inline).unwrap();
        let earlier = allocator.alloc(&stream, 8, "earlier").unwrap();
        let ((), first) = routed(&arena, &stream, || {
            drop(earlier);
            allocator.alloc(&side, 8, "unused").unwrap();
            let recorded = allocator.alloc(&side, 8, "recorded").unwrap();
            allocator.record_stream(&recorded, &stream).unwrap();
        });
        let labels =
            || Vec::from_iter(allocator.snapshot().live.iter().map(|live| live.label.to_string()));
        assert_eq!(labels(), ["earlier", "recorded"]);

        // A later graph cannot have used them.
        let ((), _second) = routed(&arena, &stream, || ());
        drop(first);
        assert_eq!(labels(), [""; 0]);
    });
}

#[rstest]
fn a_footprint_outlives_the_arena_and_the_allocator(#[values(Pages, Segments)] growth: Growth) {
    once(|| {
        let tracked = Tracked::new(backend());
        let (stream, allocator) = set_up(Inline, builder(&Device::new(tracked.clone()), growth));
        let earlier = allocator.alloc(&stream, 4, "earlier").unwrap();
        let (addresses, footprint) = routed(&allocator.arena().unwrap(), &stream, || {
            [earlier, allocator.alloc(&stream, 4, "inside").unwrap()].map(|kept| kept.address())
        });
        drop(allocator);
        for bytes in addresses.map(|address| raw(stream.device(), address, 4)) {
            stream.memset(&bytes, 5).unwrap();
            assert_eq!(bytes_of(&stream, &bytes), [5; 4]);
        }
        drop(footprint);
        assert!(tracked.leak_report().is_empty());
    });
}

#[rstest]
fn it_shares_the_allocators_limit(#[values(Pages, Segments)] growth: Growth) {
    once(|| {
        let (stream, allocator, arena) = parts(growth, 6 * MIB);
        let alloc = |len_bytes| allocator.alloc(&stream, len_bytes, "x");
        drop(alloc(6 * MIB));
        routed(&arena, &stream, || {
            let _from_the_cache = alloc(4 * MIB).unwrap();
            let refusal = alloc(4 * MIB);
            assert!(
                matches!(refusal, Err(Error::OutOfMemory { live_bytes, .. }) if live_bytes == 4 * MIB)
            );
            assert!(matches!(alloc(usize::MAX), Err(Error::TooLarge { .. })));
        });
        assert!(matches!(alloc(4 * MIB), Err(Error::OutOfMemory { .. })));
        drop(arena);
        alloc(6 * MIB).unwrap();
    });
}

#[test]
fn it_serves_one_stream_at_a_time() {
    once(|| {
        let (stream, allocator, arena) = parts(Pages, 64 * MIB);
        let (side, other) = (stream.device().stream(Inline).unwrap(), allocator.arena().unwrap());
        // SAFETY: no buffer is allocated while these arenas are open.
        let open = |arena: &Arena, stream| unsafe { arena.open(stream) }.map(drop);
        routed(&arena, &stream, || {
            assert!(matches!(open(&arena, &side), Err(Error::AlreadyOpen)));
            assert!(matches!(open(&other, &stream), Err(Error::AlreadyOpen)));
            open(&other, &side).unwrap();
        });
        open(&arena, &side).unwrap();
        let foreign = Device::host().stream(Inline).unwrap();
        assert!(matches!(open(&arena, &foreign), Err(Error::ForeignStream)));
    });
}

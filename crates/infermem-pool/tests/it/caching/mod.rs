//! The caching allocator, on whichever device the test target has.

#![allow(unsafe_code)]

mod arena;
mod checking;
mod limits;
pub mod streams;

use std::thread;

use infermem_device::StreamMode::{self, Inline, Queued};
use infermem_device::{Buffer, Device, Stream, Tracked};
use infermem_pool::caching::{CachingAllocator, CachingAllocatorBuilder, Error};
use rstest::rstest;

use crate::{backend, device, once};

const MIB: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub enum Growth {
    Pages,
    Segments,
}

use Growth::{Pages, Segments};

pub fn builder(device: &Device, growth: Growth) -> CachingAllocatorBuilder {
    match growth {
        Pages => CachingAllocator::builder(device),
        Segments => CachingAllocator::builder(device).segment_bytes(2 * MIB),
    }
}

/// An allocator with these settings, and a stream of its device.
pub fn set_up(mode: StreamMode, settings: CachingAllocatorBuilder) -> (Stream, CachingAllocator) {
    let allocator = settings.build().unwrap();
    (allocator.device().stream(mode).unwrap(), allocator)
}

/// The same bytes with no hold on them, as a kernel launched on a raw handle has.
fn raw(device: &Device, address: usize, len_bytes: usize) -> Buffer {
    let memory_type = device.alloc(0, "").unwrap().memory_type();
    // SAFETY: the tests pass only addresses that have memory, and keep to the stream order.
    // Those that break that order on purpose run on the simulator, which does one thing at a time.
    unsafe { device.adopt(address, len_bytes, memory_type, "raw", ()) }.unwrap()
}

fn bytes_of(stream: &Stream, buffer: &Buffer) -> Vec<u8> {
    buffer.typed::<u8>().unwrap().to_vec(stream).unwrap()
}

#[rstest]
fn reused_memory_keeps_its_bytes_and_takes_the_new_label(
    #[values(Pages, Segments)] growth: Growth,
) {
    once(|| {
        let (stream, allocator) = set_up(Inline, builder(&device(), growth));
        stream.memset(&allocator.alloc(&stream, 100, "first").unwrap(), 7).unwrap();
        let second = allocator.alloc(&stream, 10, "second").unwrap();
        assert_eq!((bytes_of(&stream, &second), second.label()), (vec![7; 10], "second"));

        let snapshot = allocator.snapshot();
        let [live] = &snapshot.live[..] else { panic!("{snapshot:?}") };
        assert_eq!((&*live.label, live.address, live.len_bytes), ("second", second.address(), 10));
        let stats = snapshot.stats;
        assert_eq!((stats.live_bytes, stats.padding_bytes, stats.peak_live_bytes), (10, 246, 100));
        assert_eq!((stats.reserved_bytes, stats.num_allocations), (2 * MIB, 2));
        assert_eq!([stats.cached_bytes, snapshot.largest_free_bytes()], [2 * MIB - 256; 2]);
    });
}

#[rstest]
fn a_clone_a_slice_or_queued_work_keeps_the_range(#[values(Pages, Segments)] growth: Growth) {
    once(|| {
        let (stream, allocator) = set_up(Inline, builder(&device(), growth));
        let side = stream.device().stream(Queued).unwrap();
        let next_address = || allocator.alloc(&stream, 512, "next").unwrap().address();
        let buffer = allocator.alloc(&stream, 512, "kept").unwrap();
        let (address, clone) = (buffer.address(), buffer.clone());
        drop(buffer);
        assert_ne!(next_address(), address);
        let slice = clone.slice(500..).unwrap();
        drop(clone);
        assert_ne!(next_address(), address);
        let hold = side.hold().unwrap();
        side.memset(&slice, 1).unwrap();
        drop(slice);
        assert_ne!(next_address(), address);
        drop(hold);
        side.synchronize().unwrap();
        assert_eq!(next_address(), address);
    });
}

#[rstest]
fn random_buffers_never_overlap_and_all_memory_comes_back(
    #[values(Pages, Segments)] growth: Growth,
) {
    once(|| {
        let tracked = Tracked::new(backend());
        let device = Device::new(tracked.clone());
        let streams = [Queued, Inline].map(|mode| device.stream(mode).unwrap());
        let allocator = builder(&device, growth).build().unwrap();
        let (mut rng, mut live) = (fastrand::Rng::with_seed(1), Vec::<Buffer>::new());
        for _ in 0..2000 {
            if rng.usize(..60) < live.len() {
                live.swap_remove(rng.usize(..live.len()));
            } else if rng.usize(..200) == 0 {
                allocator.trim().unwrap();
            } else {
                let scale = rng.usize(..23);
                let (stream, len_bytes) = (&streams[rng.usize(..2)], rng.usize(1..=1 << scale));
                let new = allocator.alloc(stream, len_bytes, "random").unwrap();
                assert_eq!((new.address() % 256, new.len_bytes()), (0, len_bytes));
                assert!(!live.iter().any(|old| old.overlaps(&new)));
                live.push(new);
            }
            let snapshot = allocator.snapshot();
            let stats = snapshot.stats;
            assert_eq!(stats.live_bytes, live.iter().map(Buffer::len_bytes).sum());
            assert_eq!(stats.cached_bytes, snapshot.cached.iter().map(|range| range.len()).sum());
            assert_eq!(stats.reserved_bytes, tracked.stats().live_bytes);
        }
        live.clear();
        let reserved_bytes = allocator.stats().reserved_bytes;
        assert_eq!(allocator.trim().unwrap(), reserved_bytes);
        assert!(tracked.leak_report().is_empty());
    });
}

#[test]
fn threads_that_share_an_allocator_keep_their_own_bytes() {
    once(|| {
        let device = device();
        let allocator = CachingAllocator::new(&device).unwrap();
        let work = |tag: u8| {
            let stream = device.stream(Queued).unwrap();
            for round in 1..100 {
                let buffer = allocator.alloc(&stream, round * 7, "mine").unwrap();
                stream.memset(&buffer, tag).unwrap();
                assert_eq!(bytes_of(&stream, &buffer), vec![tag; round * 7]);
            }
        };
        thread::scope(|scope| (1..=4).for_each(|tag| _ = scope.spawn(move || work(tag))));
        assert_eq!((allocator.stats().num_allocations, allocator.stats().num_live), (396, 0));
    });
}

#[rstest]
fn a_buffer_outlives_its_allocator(#[values(Pages, Segments)] growth: Growth) {
    once(|| {
        let tracked = Tracked::new(backend());
        let device = Device::new(tracked.clone());
        let stream = device.stream(Inline).unwrap();
        let buffer = builder(&device, growth).build().unwrap().alloc(&stream, 3, "last").unwrap();
        stream.memset(&buffer, 9).unwrap();
        assert_eq!(bytes_of(&stream, &buffer), [9; 3]);
        drop(buffer);
        assert!(tracked.leak_report().is_empty());
    });
}

#[rstest]
fn buffers_that_outlive_their_allocator_keep_only_their_own_memory(
    #[values(Pages, Segments)] growth: Growth,
) {
    once(|| {
        let tracked = Tracked::new(backend());
        let (stream, allocator) = set_up(Inline, builder(&Device::new(tracked.clone()), growth));
        let [early, late, last] = [(); 3].map(|()| allocator.alloc(&stream, 2 * MIB, "x").unwrap());
        drop((early, allocator));
        stream.synchronize().unwrap();
        assert_eq!(tracked.stats().live_bytes, 4 * MIB);
        drop(late);
        stream.memset(&last, 1).unwrap();
        assert_eq!(tracked.stats().live_bytes, 2 * MIB);
    });
}

#[test]
fn foreign_streams_and_buffers_are_refused() {
    once(|| {
        let (device, foreign) = (device(), Device::host().stream(Inline).unwrap());
        let stream = device.stream(Inline).unwrap();
        let [ours, theirs] = [(); 2].map(|()| CachingAllocator::new(&device).unwrap());
        let buffer = theirs.alloc(&stream, 8, "theirs").unwrap();
        assert!(matches!(ours.alloc(&foreign, 8, "x"), Err(Error::ForeignStream)));
        assert!(matches!(theirs.record_stream(&buffer, &foreign), Err(Error::ForeignStream)));
        let refusal = ours.record_stream(&buffer, &stream);
        assert!(matches!(refusal, Err(Error::ForeignBuffer { label, .. }) if label == "theirs"));
    });
}

//! Reuse across streams, with work that holds no buffer.

use infermem_device::StreamMode::{Inline, Queued};
use infermem_device::{CopyRange, Device, Tracked};
use infermem_pool::caching::CachingAllocator;
use rstest::rstest;

use super::Growth::{self, Pages, Segments};
use super::{MIB, builder, bytes_of, raw, set_up};
use crate::{backend, device, once};

/// What a random program tells the allocator.
#[derive(Clone, Copy, Debug)]
pub struct Program {
    pub names_its_stream: bool,
    pub records_other_streams: bool,
    pub trims: bool,
}

pub const CORRECT: Program =
    Program { names_its_stream: true, records_other_streams: true, trims: true };

/// Fills buffers on one of four streams, has up to three streams read each, and drops them with the
/// work still queued. Returns how many reads saw the bytes of another buffer.
pub fn count_wrong_reads(allocator: &CachingAllocator, seed: u64, program: Program) -> usize {
    let (device, mut rng) = (allocator.device(), fastrand::Rng::with_seed(seed));
    let streams = [(); 4].map(|()| device.stream(Queued).unwrap());
    let (seen, mut expected, mut live) = (device.alloc(1024, "seen").unwrap(), vec![], vec![]);
    for tag in 1..=80 {
        // Under a third of a page, so that one page always has room beside the buffer that is kept.
        let (home, len_bytes) = (&streams[rng.usize(..4)], rng.usize(1..660 << 10));
        let named = if program.names_its_stream { home } else { &streams[0] };
        let buffer = allocator.alloc(named, len_bytes, "random").unwrap();
        let bytes = raw(device, buffer.address(), len_bytes);
        home.memset(&bytes, tag).unwrap();
        let (filled, mut reader) = (home.record().unwrap(), home);
        for _ in 0..rng.usize(1..=3) {
            if reader != home {
                reader.wait(&filled).unwrap();
                if program.records_other_streams {
                    allocator.record_stream(&buffer.slice(1..).unwrap(), reader).unwrap();
                }
            }
            for offset in [0, len_bytes - 1] {
                let range = CopyRange::new(offset, expected.len(), 1);
                reader.copy_ranges(&bytes, &seen, &[range]).unwrap();
                expected.push(tag);
            }
            reader = &streams[rng.usize(..4)];
        }
        live.push(buffer);
        while live.len() > rng.usize(..2) {
            live.swap_remove(rng.usize(..live.len()));
        }
        if program.trims && rng.usize(..20) == 0 {
            allocator.trim().unwrap();
        }
    }
    streams.iter().for_each(|stream| stream.synchronize().unwrap());
    let seen = bytes_of(&streams[0], &seen);
    expected.iter().zip(seen).filter(|(expected, seen)| *expected != seen).count()
}

#[rstest]
fn random_programs_read_only_their_own_bytes(
    #[values(Pages, Segments)] growth: Growth,
    #[values(false, true)] is_checking: bool,
) {
    once(|| {
        for (seed, limit_bytes) in [(1, 2 * MIB), (2, 64 * MIB)] {
            let builder = builder(&device(), growth).limit_bytes(limit_bytes);
            let allocator = builder.checking(is_checking).build().unwrap();
            assert_eq!(count_wrong_reads(&allocator, seed, CORRECT), 0);
            assert_eq!(allocator.check().is_ok(), is_checking);
        }
    });
}

#[rstest]
fn a_busy_stream_reuses_its_range_and_others_pass_it_by(#[values(Pages, Segments)] growth: Growth) {
    once(|| {
        let device = device();
        let [busy, other] = [(); 2].map(|()| device.stream(Queued).unwrap());
        let allocator = builder(&device, growth).build().unwrap();
        let hold = busy.hold().unwrap();
        let address = allocator.alloc(&busy, 2 * MIB, "first").unwrap().address();
        assert_eq!(allocator.alloc(&busy, 2 * MIB, "again").unwrap().address(), address);

        let small = allocator.alloc(&other, 256, "small").unwrap();
        assert!(!(address..address + 2 * MIB).contains(&small.address()));
        other.synchronize().unwrap();
        drop(hold);
        busy.synchronize().unwrap();
        assert_eq!(allocator.alloc(&other, 2 * MIB, "later").unwrap().address(), address);
        assert_eq!(allocator.stats().num_stream_waits, 0);
    });
}

#[rstest]
fn at_the_limit_a_stream_waits_for_each_that_used_the_range(#[values(0, 1, 2)] slow: usize) {
    once(|| {
        let device = device();
        let [users @ .., taker] = [(); 4].map(|()| device.stream(Queued).unwrap());
        let allocator = builder(&device, Pages).limit_bytes(2 * MIB).build().unwrap();
        let shared = allocator.alloc(&users[0], 2 * MIB, "shared").unwrap();
        users[1..].iter().for_each(|user| allocator.record_stream(&shared, user).unwrap());
        let hold = users[slow].hold().unwrap();
        drop(shared);
        let _taken = allocator.alloc(&taker, 2 * MIB, "taken").unwrap();
        let after = taker.record().unwrap();
        assert!(!after.is_complete().unwrap());
        assert_eq!((allocator.stats().num_stream_waits, allocator.stats().num_retries), (1, 0));
        drop(hold);
        after.synchronize().unwrap();
    });
}

#[test]
fn idle_dropped_and_failed_streams_strand_nothing() {
    once(|| {
        let device = device();
        let allocator = builder(&device, Pages).limit_bytes(6 * MIB).build().unwrap();
        let [idle, dropped, failed] = [(); 3].map(|()| device.stream(Queued).unwrap());
        drop([&idle, &dropped, &failed].map(|s| allocator.alloc(s, 2 * MIB, "third").unwrap()));
        drop(dropped);
        failed.enqueue(|| Err("broken".into())).unwrap();
        failed.record().unwrap().synchronize().unwrap_err();
        allocator.alloc(&device.stream(Inline).unwrap(), 6 * MIB, "all").unwrap();
        assert_eq!(allocator.trim().unwrap(), 6 * MIB);
        assert!(failed.synchronize().is_err());
    });
}

#[rstest]
fn memory_outlasts_the_allocator_until_its_streams_are_done(
    #[values(Pages, Segments)] growth: Growth,
) {
    once(|| {
        let tracked = Tracked::new(backend());
        let (stream, allocator) = set_up(Queued, builder(&Device::new(tracked.clone()), growth));
        let address = allocator.alloc(&stream, 64, "gone").unwrap().address();
        let hold = stream.hold().unwrap();
        stream.memset(&raw(stream.device(), address, 64), 1).unwrap();
        drop(allocator);
        assert_eq!(tracked.stats().num_live, 1);
        drop(hold);
        stream.synchronize().unwrap();
        assert_eq!(tracked.stats().num_live, 0);
    });
}

//! Canaries and poison.

use infermem_device::StreamMode::{Inline, Queued};
use infermem_pool::caching::CorruptionKind::{self, Overrun, Underrun, WriteAfterFree};
use infermem_pool::caching::{CachingAllocator, Error, POISON};
use rstest::rstest;

use super::Growth::{self, Pages, Segments};
use super::{builder, bytes_of, raw, set_up};
use crate::{device, once};

fn damage(allocator: &CachingAllocator) -> (CorruptionKind, usize, Option<String>) {
    let Err(Error::Corrupted { first, count: 1, .. }) = allocator.check() else {
        panic!("not one")
    };
    allocator.check().unwrap();
    (first.kind, first.address, first.label.as_deref().map(String::from))
}

#[rstest]
fn one_stray_byte_is_found_once(
    #[values((Underrun, -1), (Overrun, 100))] stray: (CorruptionKind, isize),
    #[values(false, true)] is_freed: bool,
) {
    once(|| {
        let (stream, allocator) = set_up(Queued, builder(&device(), Pages).checking(true));
        let buffer = allocator.alloc(&stream, 100, "victim").unwrap();
        stream.memset(&buffer, 1).unwrap();
        allocator.check().unwrap();
        let address = buffer.address().wrapping_add_signed(stray.1);
        stream.memset(&raw(stream.device(), address, 1), 1).unwrap();
        let _kept = (!is_freed).then_some(buffer);
        assert_eq!(damage(&allocator), (stray.0, address, Some("victim".into())));
    });
}

#[rstest]
fn freed_memory_is_poisoned_and_a_write_to_it_is_found(
    #[values(Pages, Segments)] growth: Growth,
    #[values("check", "reuse", "trim")] found_by: &str,
) {
    once(|| {
        let (stream, allocator) = set_up(Inline, builder(&device(), growth).checking(true));
        let buffer = allocator.alloc(&stream, 100, "gone").unwrap();
        assert_eq!(bytes_of(&stream, &buffer), [POISON; 100]);
        stream.memset(&buffer, 1).unwrap();
        let stale = raw(stream.device(), buffer.address() + 7, 2);
        drop(buffer);
        allocator.check().unwrap();
        assert_eq!(bytes_of(&stream, &stale), [POISON; 2]);
        stream.memset(&stale, 1).unwrap();
        let _next = (found_by == "reuse").then(|| allocator.alloc(&stream, 100, "next").unwrap());
        assert!(found_by != "trim" || allocator.trim().unwrap() > 0);
        assert_eq!(damage(&allocator), (WriteAfterFree, stale.address(), None));
    });
}

#[test]
fn a_check_with_no_canaries_does_not_pass() {
    once(|| {
        let allocator = CachingAllocator::new(&device()).unwrap();
        assert!(matches!(allocator.check(), Err(Error::NotChecking)));
    });
}

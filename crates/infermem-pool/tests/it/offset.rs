//! The offset allocator, against a model that knows only which ranges are out.

use std::collections::BTreeMap;
use std::ops::Range;

use infermem_pool::offset::{Error, ForeignSpan, OffsetAllocator, Span};
use rstest::rstest;

use crate::Outcome;

/// The start and end of each live span.
#[derive(Default)]
struct Model(BTreeMap<u64, u64>);

impl Model {
    fn free_ranges(&self, capacity: u64) -> Vec<Range<u64>> {
        let starts = [0].into_iter().chain(self.0.values().copied());
        let ends = self.0.keys().copied().chain([capacity]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|range| !range.is_empty()).collect()
    }
}

fn holds(range: &Range<u64>, size: u64, align: u64) -> bool {
    let start = range.start.checked_next_multiple_of(align);
    start.and_then(|start| start.checked_add(size)).is_some_and(|end| end <= range.end)
}

/// An arena with these gaps between live spans, the last of them the newest, and no free end.
fn with_gaps(sizes: &[u64]) -> OffsetAllocator {
    let mut arena = OffsetAllocator::new(sizes.iter().map(|size| size + 1).sum());
    let pairs: Vec<[Span; 2]> =
        sizes.iter().map(|&size| [size, 1].map(|size| arena.allocate(size, 1).unwrap())).collect();
    for [gap, _wall] in pairs {
        arena.free(gap).unwrap();
    }
    arena
}

#[rstest]
#[case::tiny(40, 3, 3)]
#[case::unaligned(1 << 14, 11, 0)]
#[case::aligned(1 << 14, 11, 12)]
#[case::roomy(1 << 40, 20, 8)]
#[case::all_64_bits(u64::MAX, 63, 63)]
fn random_spans_are_aligned_disjoint_and_fully_coalesced(
    #[case] capacity: u64,
    #[case] max_size_bits: u32,
    #[case] max_align_bits: u32,
) -> Outcome {
    for seed in 0..8 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut arena = OffsetAllocator::new(capacity / 2);
        let (mut model, mut live) = (Model::default(), Vec::new());
        for step in 0..1000 {
            if step == 500 {
                arena.grow(capacity);
            }
            let free = model.free_ranges(if step < 500 { capacity / 2 } else { capacity });
            let sizes = free.iter().map(|range| range.end - range.start);
            assert_eq!(Vec::from_iter(arena.free_ranges()), free, "seed {seed}, step {step}");
            assert_eq!(arena.free_size(), sizes.clone().sum());
            assert_eq!(arena.largest_free(), sizes.max().unwrap_or(0));

            // With under 64 spans there are few enough gaps that a refusal has seen them all.
            if rng.usize(..63) < live.len() && (live.len() == 63 || rng.u8(..4) > 0) {
                let span: Span = live.swap_remove(rng.usize(..live.len()));
                model.0.remove(&span.offset());
                arena.free(span)?;
                continue;
            }
            let size_bits = rng.u32(..=max_size_bits);
            let (size, align) = (rng.u64(1..=1 << size_bits), 1 << rng.u32(..=max_align_bits));
            match arena.allocate(size, align) {
                Ok(span) => {
                    let Range { start, end } = span.range();
                    assert_eq!((span.size(), start % align), (size, 0));
                    assert!(free.iter().any(|range| range.start <= start && end <= range.end));
                    model.0.insert(start, end);
                    live.push(span);
                }
                Err(error) => {
                    assert!(matches!(error, Error::NoRoom { .. }), "{error}");
                    assert!(!free.iter().any(|range| holds(range, size, align)), "{error}");
                }
            }
        }
        rng.shuffle(&mut live);
        live.into_iter().try_for_each(|span| arena.free(span))?;
        assert_eq!(arena.allocate(capacity, 1)?.range(), 0..capacity);
    }
    Ok(())
}

#[rstest]
fn an_empty_arena_can_be_taken_whole(
    #[values(1, 33, 1_000_003, 1 << 40, u64::MAX)] capacity: u64,
    #[values(1, 256, 1 << 63)] align: u64,
) -> Outcome {
    let mut arena = OffsetAllocator::new(capacity);
    let span = arena.allocate(capacity, align)?;
    assert_eq!((span.range(), arena.free_size(), arena.largest_free()), (0..capacity, 0, 0));
    assert_eq!(arena.free_ranges().count(), 0);
    arena.free(span)?;
    assert_eq!(arena.largest_free(), capacity);
    Ok(())
}

#[test]
fn bad_requests_are_errors_that_change_nothing() -> Outcome {
    let mut arena = OffsetAllocator::new(u64::MAX);
    let _first = arena.allocate(1, 1)?;
    assert_eq!(arena.allocate(0, 1).unwrap_err(), Error::ZeroSize);
    for align in [0, 3, u64::MAX] {
        let refusal = arena.allocate(1, align);
        assert!(matches!(refusal, Err(Error::BadAlignment { align: given, .. }) if given == align));
    }
    for (size, align) in [(u64::MAX, 1), (u64::MAX - 1, 2), (u64::MAX, 1 << 63), (1 << 63, 1 << 63)]
    {
        assert!(matches!(arena.allocate(size, align), Err(Error::NoRoom { .. })));
    }
    assert_eq!(arena.allocate(u64::MAX - 1, 1)?.offset(), 1);
    Ok(())
}

#[test]
fn a_refusal_carries_the_numbers() {
    let error = with_gaps(&[10, 20]).allocate(25, 4).unwrap_err();
    assert_eq!(error.to_string(), "no room for 25 aligned to 4: 30 of 32 are free");
}

#[test]
fn a_foreign_span_comes_back_and_its_twin_stays_live() -> Outcome {
    let (mut home, mut other) = (OffsetAllocator::new(8), OffsetAllocator::new(8));
    let (span, _twin) = (home.allocate(8, 1)?, other.allocate(8, 1)?);
    let ForeignSpan(span) = other.free(span).unwrap_err();
    assert_eq!(other.free_size(), 0);
    home.free(span)?;
    Ok(())
}

#[test]
fn a_span_that_outlives_its_allocator_is_foreign_to_the_next() -> Outcome {
    let mut arena = OffsetAllocator::new(8);
    let stale = arena.allocate(8, 1)?;
    arena = OffsetAllocator::new(8);
    let _twin = arena.allocate(8, 1)?;
    assert!(arena.free(stale).is_err());
    assert_eq!(arena.free_size(), 0);
    Ok(())
}

#[test]
fn growing_extends_the_free_end_and_never_shrinks() -> Outcome {
    let mut arena = OffsetAllocator::new(0);
    assert!(matches!(arena.allocate(1, 1), Err(Error::NoRoom { capacity: 0, .. })));
    arena.grow(10);
    let _first = arena.allocate(6, 1)?;
    arena.grow(20);
    arena.grow(5);
    assert_eq!(arena.capacity(), 20);
    assert_eq!(arena.allocate(14, 1)?.range(), 6..20);
    Ok(())
}

#[test]
fn the_closest_gap_is_taken_and_the_free_end_last() -> Outcome {
    let mut arena = with_gaps(&[1000, 100, 500]);
    let end = arena.capacity();
    arena.grow(end + 90);
    assert_eq!(arena.allocate(90, 1)?.offset(), 1001);
    assert_eq!(arena.allocate(90, 1)?.offset(), 1102);
    Ok(())
}

#[test]
fn a_gap_behind_a_smaller_one_of_its_class_is_found_before_refusing() -> Outcome {
    assert_eq!(with_gaps(&[1030, 1024, 1025]).allocate(1030, 1)?.offset(), 0);
    Ok(())
}

#[test]
fn a_gap_with_a_sixteenth_to_spare_is_found_among_any_number_of_misfits() -> Outcome {
    // Every misfit starts 1 past a multiple of 64.
    let sizes = [&[127 + 8, 56][..], &[127; 200], &[63; 200]].concat();
    let mut arena = with_gaps(&sizes);
    assert_eq!(arena.allocate(65, 64)?.offset(), 0);
    Ok(())
}

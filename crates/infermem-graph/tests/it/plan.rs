//! The static memory planner, checked by code that shares nothing with it.

use fastrand::Rng;
use infermem_graph::plan::{Effort, Error, Lifetime, MAX_BUFFERS, MAX_TOTAL_BYTES, Plan};
use rstest::rstest;

const SHORT: Effort = Effort::Search { work: 300_000 };

/// Only a search that stops by itself returns from this.
const ENDLESS: Effort = Effort::Search { work: u64::MAX };

fn takes_room(buffer: &Lifetime) -> bool {
    buffer.size_bytes() > 0 && !buffer.live().is_empty()
}

fn collide((a, a_offset): (&Lifetime, u64), (b, b_offset): (&Lifetime, u64)) -> bool {
    a.live().start.max(b.live().start) < a.live().end.min(b.live().end)
        && a_offset.max(b_offset) < (a_offset + a.size_bytes()).min(b_offset + b.size_bytes())
}

/// Plans, and checks all that a plan promises.
fn checked_plan(buffers: &[Lifetime], effort: Effort) -> Plan {
    let plan = Plan::new(buffers, effort).unwrap();
    assert_eq!(plan.offsets().len(), buffers.len());
    let placed: Vec<_> = buffers.iter().zip(plan.offsets().iter().copied()).collect();
    for (index, &(buffer, offset)) in placed.iter().enumerate() {
        assert_eq!(offset % buffer.align_bytes(), 0, "buffer {index} of {buffers:?}");
        let overlaps = placed[..index].iter().any(|&other| collide((buffer, offset), other));
        assert!(!overlaps, "buffer {index} of {buffers:?}");
    }
    let tops = placed.iter().filter(|(b, _)| takes_room(b)).map(|(b, at)| at + b.size_bytes());
    assert_eq!(plan.peak_bytes(), tops.max().unwrap_or(0));
    let live_bytes =
        |time| buffers.iter().filter(|b| b.live().contains(&time)).map(Lifetime::size_bytes).sum();
    let loads = buffers.iter().map(|buffer| live_bytes(buffer.live().start));
    assert_eq!(plan.lower_bound_bytes(), loads.max().unwrap_or(0));
    plan
}

fn random_buffers(rng: &mut Rng, count: usize) -> Vec<Lifetime> {
    let (span, max_len) = (rng.u64(1..200), rng.u64(1..60));
    let (max_size, min_shift) = (1 << rng.u32(1..40), rng.u32(..4));
    let max_shift = min_shift + 3 * rng.u32(..3);
    let buffer = |_| {
        let lower = rng.u64(..span);
        Lifetime::new(lower..lower + rng.u64(..=max_len), rng.u64(..=max_size))
            .with_align_bytes(1 << rng.u32(min_shift..=max_shift))
    };
    (0..count).map(buffer).collect()
}

/// Drops random pieces into a box, and plugs most of the gaps under and over them, but all those at
/// time 0. So the smallest peak is `height`.
fn jigsaw(rng: &mut Rng, span: usize, height: u64) -> Vec<Lifetime> {
    let (mut floors, mut buffers, mut gaps) = (vec![0; span], Vec::new(), Vec::new());
    for _ in 0..span {
        let start = rng.usize(..span - 1);
        let end = span.min(start + rng.usize(2..6));
        let floor = *floors[start..end].iter().max().unwrap();
        let top = floor + rng.u64(1..=height / 3);
        if top <= height {
            gaps.extend((start..end).map(|time| (time as u64, floor - floors[time])));
            floors[start..end].fill(top);
            buffers.push(Lifetime::new(start as u64..end as u64, top - floor));
        }
    }
    gaps.extend((0..).zip(floors.iter().map(|floor| height - floor)));
    gaps.retain(|&(time, _)| time == 0 || rng.u32(..16) > 0);
    buffers.extend(gaps.into_iter().map(|(time, size)| Lifetime::new(time..time + 1, size)));
    rng.shuffle(&mut buffers);
    buffers
}

/// Tries every offset for every buffer.
fn fits(buffers: &[Lifetime], offsets: &mut Vec<u64>, capacity_bytes: u64) -> bool {
    let Some(buffer) = buffers.get(offsets.len()) else { return true };
    let Some(highest) = capacity_bytes.checked_sub(buffer.size_bytes()) else { return false };
    (0..=highest).step_by(buffer.align_bytes() as usize).any(|offset| {
        if buffers.iter().zip(&*offsets).any(|(b, &at)| collide((buffer, offset), (b, at))) {
            return false;
        }
        offsets.push(offset);
        let fits = fits(buffers, offsets, capacity_bytes);
        offsets.pop();
        fits
    })
}

#[test]
fn random_plans_are_aligned_and_free_of_overlap() {
    let mut rng = Rng::with_seed(1);
    for count in 0..120 {
        let buffers = random_buffers(&mut rng, count);
        let (fast, searched) =
            (checked_plan(&buffers, Effort::Fast), checked_plan(&buffers, SHORT));
        assert!(searched.peak_bytes() <= fast.peak_bytes(), "{buffers:?}");
    }
}

#[test]
fn search_finds_the_smallest_plan_and_knows_it() {
    let mut rng = Rng::with_seed(2);
    let (mut num_improved, mut num_above_bound) = (0, 0);
    for _ in 0..1500 {
        let max_shift = rng.u32(..3);
        let mut buffers = vec![Lifetime::new(2..3, 1)];
        for _ in 0..rng.usize(2..7) {
            let lower = rng.u64(..6);
            let buffer = Lifetime::new(lower..lower + rng.u64(1..4), rng.u64(1..5));
            buffers.push(buffer.with_align_bytes(1 << rng.u32(..=max_shift)));
        }
        let plan = checked_plan(&buffers, ENDLESS);
        if plan.peak_bytes() > plan.lower_bound_bytes() {
            assert!(!fits(&buffers, &mut Vec::new(), plan.peak_bytes() - 1), "{buffers:?}");
            num_above_bound += 1;
        }
        let fast = checked_plan(&buffers, Effort::Fast);
        num_improved += u32::from(plan.peak_bytes() < fast.peak_bytes());
    }
    assert!(num_improved > 100 && num_above_bound > 100, "{num_improved}, {num_above_bound}");
}

#[test]
fn search_solves_jigsaws_that_the_fast_plan_does_not() {
    let mut rng = Rng::with_seed(3);
    let mut num_improved = 0;
    for _ in 0..100 {
        let height = rng.u64(12..100);
        let buffers = jigsaw(&mut rng, 16, height);
        assert_eq!(checked_plan(&buffers, ENDLESS).peak_bytes(), height, "{buffers:?}");
        num_improved += u32::from(checked_plan(&buffers, Effort::Fast).peak_bytes() > height);
    }
    assert!(num_improved > 30, "{num_improved}");
}

#[test]
fn search_lowers_every_independent_stretch_of_time() {
    let mut rng = Rng::with_seed(4);
    let mut buffers = Vec::new();
    for stretch in 0..20 {
        let shift = |buffer: Lifetime| {
            let live = buffer.live();
            Lifetime::new(live.start + 16 * stretch..live.end + 16 * stretch, buffer.size_bytes())
        };
        buffers.extend(jigsaw(&mut rng, 16, 60).into_iter().map(shift));
    }
    assert!(checked_plan(&buffers, Effort::Fast).peak_bytes() > 60);
    assert_eq!(checked_plan(&buffers, ENDLESS).peak_bytes(), 60);
}

#[test]
fn a_budget_always_gives_the_same_plan_and_a_larger_one_no_worse() {
    let buffers = jigsaw(&mut Rng::with_seed(5), 100, 1000);
    assert_eq!(Plan::new(&buffers, Effort::Search { work: 0 }), Plan::new(&buffers, Effort::Fast));
    let peaks = [0, 10_000, 100_000, 1_000_000, 4_000_000].map(|work| {
        let plan = checked_plan(&buffers, Effort::Search { work });
        assert_eq!(Plan::new(&buffers, Effort::Search { work }).unwrap(), plan);
        plan.peak_bytes()
    });
    assert!(peaks.is_sorted_by(|a, b| a >= b) && peaks[4] < peaks[0], "{peaks:?}");
}

#[test]
fn buffers_that_need_no_room_get_offset_zero() {
    let buffers = [Lifetime::new(0..9, 5), Lifetime::new(3..3, 1 << 40), Lifetime::new(0..9, 0)];
    let plan = checked_plan(&buffers, ENDLESS);
    assert_eq!((plan.offsets(), plan.peak_bytes()), (&[0, 0, 0][..], 5));
    assert_eq!(checked_plan(&buffers[1..], ENDLESS).peak_bytes(), 0);
}

#[test]
fn a_buffer_takes_the_place_of_one_that_ends_as_it_starts() {
    let buffers = [Lifetime::new(0..7, 8), Lifetime::new(7..u64::MAX, 8)];
    assert_eq!(checked_plan(&buffers, Effort::Fast).offsets(), [0, 0]);
}

#[test]
fn padding_that_every_buffer_needs_does_not_prolong_the_search() {
    let buffers: Vec<_> =
        (1..=100).map(|size| Lifetime::new(0..1, size).with_align_bytes(256)).collect();
    assert_eq!(checked_plan(&buffers, ENDLESS).peak_bytes().div_ceil(256), 100);
}

#[test]
fn sizes_up_to_the_limit_do_not_overflow() {
    let mut rng = Rng::with_seed(6);
    for _ in 0..20 {
        let small = jigsaw(&mut rng, 16, 60);
        let scale = MAX_TOTAL_BYTES / small.iter().map(Lifetime::size_bytes).sum::<u64>();
        let scaled = |buffer: &Lifetime| Lifetime::new(buffer.live(), buffer.size_bytes() * scale);
        let buffers: Vec<_> = small.iter().map(scaled).collect();
        assert_eq!(checked_plan(&buffers, ENDLESS).peak_bytes(), 60 * scale);
    }
    let halves = [Lifetime::new(0..1, 1).with_align_bytes(MAX_TOTAL_BYTES / 2); 2];
    assert_eq!(checked_plan(&halves, ENDLESS).peak_bytes(), MAX_TOTAL_BYTES / 2 + 1);
}

#[rstest]
#[case::reversed(
    Lifetime::new(std::ops::Range { start: 5, end: 4 }, 1),
    |error: &Error| matches!(error, Error::Reversed { buffer: 1, lower: 5, upper: 4, .. }),
)]
#[case::zero_alignment(
    Lifetime::new(0..1, 1).with_align_bytes(0),
    |error: &Error| matches!(error, Error::BadAlignment { buffer: 1, align_bytes: 0, .. }),
)]
#[case::odd_alignment(
    Lifetime::new(0..1, 1).with_align_bytes(24),
    |error: &Error| matches!(error, Error::BadAlignment { buffer: 1, align_bytes: 24, .. }),
)]
#[case::sum_too_large(Lifetime::new(0..1, MAX_TOTAL_BYTES), |error: &Error| matches!(error, Error::Overflow { buffer: 1, .. }))]
#[case::sum_wraps(Lifetime::new(0..1, u64::MAX), |error: &Error| matches!(error, Error::Overflow { buffer: 1, .. }))]
#[case::padding_too_large(Lifetime::new(0..1, 1).with_align_bytes(1 << 63), |error: &Error| matches!(error, Error::Overflow { buffer: 1, .. }))]
fn a_bad_buffer_is_named(#[case] bad: Lifetime, #[case] is_expected: fn(&Error) -> bool) {
    let good = Lifetime::new(0..1, 1);
    let error = Plan::new(&[good, bad, good], Effort::Fast).unwrap_err();
    assert!(is_expected(&error), "{error:?}");
    assert_eq!(error.buffer(), Some(1));
    assert!(error.to_string().starts_with("buffer 1 "), "{error}");
}

#[test]
fn too_many_buffers_are_refused() {
    let buffers = vec![Lifetime::new(0..1, 1); MAX_BUFFERS + 1];
    let error = Plan::new(&buffers, Effort::Fast).unwrap_err();
    assert!(
        matches!(error, Error::TooManyBuffers { num_buffers, .. } if num_buffers == buffers.len())
    );
}

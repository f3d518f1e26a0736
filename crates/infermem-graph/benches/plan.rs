//! How the planner's time grows with the buffers, and how well a budget bounds it, on shapes that
//! make simple planners quadratic.

#![expect(clippy::print_stdout, reason = "the figures are the output")]

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use fastrand::Rng;
use infermem_graph::plan::{Effort, Lifetime, Plan};

/// Gives the lifetime of buffer `i` of `n`.
type Shape = fn(u64, u64, &mut Rng) -> (u64, u64);

const SHAPES: [(&str, Shape); 8] = [
    ("all live", |_, _, _| (0, 1)),
    ("nested", |i, n, _| (i, 2 * n - i)),
    ("staircase", |i, n, _| (i, i + n / 4)),
    ("chain", |i, _, _| (i, i + 2)),
    // Every fourth buffer is saved for the backward pass.
    ("training", |i, n, rng| (i, if i % 4 == 0 && i < n / 2 { n - i } else { i + rng.u64(1..8) })),
    ("random short", |i, _, rng| (i, i + rng.u64(1..60))),
    ("random long", |i, n, rng| (i, rng.u64(i + 1..=n))),
    ("islands", |i, _, rng| (i, (i + rng.u64(1..6)).min((i + 1).next_multiple_of(10)))),
];

const COUNTS: [u64; 3] = [1_000, 10_000, 100_000];
const ROUNDS: usize = 7;
const WORK: u64 = 200_000_000;

fn buffers(shape: Shape, count: u64) -> Vec<Lifetime> {
    let mut rng = Rng::with_seed(count);
    let buffer = |index| {
        let (lower, upper) = shape(index, count, &mut rng);
        let max_bytes = 1 << rng.u32(10..24);
        Lifetime::new(lower..upper, rng.u64(1..max_bytes)).with_align_bytes(16 << rng.u32(..5))
    };
    let mut buffers: Vec<_> = (0..count).map(buffer).collect();
    rng.shuffle(&mut buffers);
    buffers
}

fn time(buffers: &[Lifetime], effort: Effort) -> Duration {
    let start = Instant::now();
    black_box(Plan::new(black_box(buffers), effort).unwrap());
    start.elapsed()
}

fn main() {
    println!(
        "Buffers: {COUNTS:?}. Growth is the time of the fast plan over that of a tenth as many"
    );
    println!("buffers (goal: at most 20). Search is the time added by a budget of {WORK}.\n");
    for (name, shape) in SHAPES {
        let inputs = COUNTS.map(|count| buffers(shape, count));
        // The sizes take turns, so that a busy moment of the machine does not fall on one alone.
        let rounds =
            [(); ROUNDS].map(|()| inputs.each_ref().map(|input| time(input, Effort::Fast)));
        let fast: [_; COUNTS.len()] = std::array::from_fn(|size| {
            let mut times = rounds.map(|round| round[size]);
            times.sort_unstable();
            times[ROUNDS / 2]
        });
        let growth: Vec<_> =
            fast.windows(2).map(|pair| pair[1].div_duration_f64(pair[0])).collect();
        let searched = inputs.iter().map(|input| time(input, Effort::Search { work: WORK }));
        let search: Vec<_> =
            searched.zip(fast).map(|(all, fast)| all.saturating_sub(fast)).collect();
        println!("{name:<13} fast {fast:>7.1?}  growth {growth:>4.1?}  search {search:>5.0?}");
    }
}

//! What the fetcher loads, against optima that are computed without it.

use infermem_device::{Device, HostBackend, StreamMode, Tracked};
use infermem_pool::chunk::Fetcher;
use rstest::rstest;

use crate::Outcome;
use crate::chunks::{CHUNK_BYTES, contents, cycle, numbered, read};

#[rstest]
#[case::eight_of_eighty_are_enough(80, 72, 0)]
#[case(80, 72, 1)]
#[case(80, 72, 4)]
#[case(30, 15, 1)]
#[case(30, 2, 1)]
#[case(30, 30, 1)]
fn a_pass_over_a_cycle_loads_the_fewest_bytes(
    #[case] num_chunks: usize,
    #[case] num_blocks: usize,
    #[case] prefetch_steps: usize,
) -> Outcome {
    let tracked = Tracked::new(HostBackend::new());
    let device = Device::new(tracked.clone());
    let (stream, (chunks, _)) =
        (device.stream(StreamMode::Inline)?, numbered(&device, num_chunks)?);
    let mut fetcher = cycle(&stream, &chunks, num_blocks).prefetch_steps(prefetch_steps).build()?;
    let mut pass = || (0..num_chunks).try_for_each(|step| fetcher.fetch(step));
    pass()?;
    let before = tracked.stats().copied_bytes;
    // At every step `num_chunks - num_blocks` chunks are away, and a load ends an absence of at
    // most this many steps. So as many passes need a whole number of loads.
    let longest_absence = num_chunks - 1 - prefetch_steps;
    (0..longest_absence).try_for_each(|_| pass())?;
    let fewest_bytes = num_chunks * (num_chunks - num_blocks) * CHUNK_BYTES;
    assert_eq!(tracked.stats().copied_bytes - before, fewest_bytes as u64);
    Ok(())
}

const NUM_CHUNKS: usize = 6;

/// The fewest loads that keep each set of `needs` on the device in turn, by trying every way.
fn fewest_loads(needs: &[usize], num_blocks: u32) -> u64 {
    let mut costs = vec![(0usize, 0)];
    for need in needs {
        let states = (0..1usize << NUM_CHUNKS)
            .filter(|state| state & need == *need && state.count_ones() <= num_blocks);
        let cheapest = |state: usize| {
            costs.iter().map(|(from, cost)| cost + (state & !from).count_ones()).min().unwrap()
        };
        costs = states.map(|state| (state, cheapest(state))).collect();
    }
    costs.iter().map(|&(_, cost)| cost).min().unwrap().into()
}

#[test]
fn any_schedule_loads_as_little_as_an_exhaustive_search() -> Outcome {
    let device = Device::host();
    let stream = device.stream(StreamMode::Inline)?;
    let (chunks, ids) = numbered(&device, NUM_CHUNKS)?;
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (num_steps, depth) = (rng.usize(1..9), rng.usize(..3));
        let mut draw = || (0..rng.usize(..3)).map(|_| rng.usize(..NUM_CHUNKS)).collect();
        let steps: Vec<Vec<usize>> = (0..num_steps).map(|_| draw()).collect();
        let window = |first: usize| {
            let used = (first..=first + depth).flat_map(|step| &steps[step % num_steps]);
            used.fold(0usize, |set, chunk| set | 1 << chunk)
        };
        let needs: Vec<_> = (0..4 * num_steps).map(window).collect();
        let widest = needs.iter().map(|need| need.count_ones()).max().unwrap();
        let num_blocks = rng.u32(widest..=widest + 1);

        let mut fetcher = Fetcher::builder(&stream, num_blocks as usize * CHUNK_BYTES)
            .steps(steps.iter().map(|step| step.iter().map(|&index| &chunks[index])))
            .prefetch_steps(depth)
            .build()?;
        for step in (0..num_steps).cycle().take(needs.len()) {
            fetcher.fetch(step)?;
            for &index in &steps[step] {
                assert_eq!(read(&fetcher, ids[index], &stream)?, contents(index), "seed {seed}");
            }
        }
        assert_eq!(fetcher.stats().num_loads, fewest_loads(&needs, num_blocks), "seed {seed}");
    }
    Ok(())
}

#[rstest]
fn prefetching_gives_way_where_the_budget_is_short(#[values(1, 2)] num_blocks: usize) -> Outcome {
    let device = Device::host();
    let (stream, (chunks, ids)) = (device.stream(StreamMode::Inline)?, numbered(&device, 5)?);
    let mut fetcher = cycle(&stream, &chunks, num_blocks).prefetch_steps(usize::MAX).build()?;
    for step in (0..5).cycle().take(10) {
        fetcher.fetch(step)?;
        assert_eq!(read(&fetcher, ids[step], &stream)?, contents(step));
    }
    assert_eq!(fetcher.stats().num_loads, 9 + num_blocks as u64);
    Ok(())
}

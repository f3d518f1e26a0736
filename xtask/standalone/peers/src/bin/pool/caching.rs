//! `pool/caching`: an allocation and free of the caching allocator, and whether its costs stay flat.
//!
//! The allocator runs on the host, and nothing touches the memory that it maps.

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;
use infermem_device::{Buffer, Device, Stream, StreamMode};
use infermem_pool::caching::CachingAllocator;
use peers::{Report, medians, nanos_each};

use crate::PAIRS_A_TURN;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const BATCH_LEN: usize = 64;

/// Gives the nanoseconds of one operation, in a new allocator that has this many of something.
type Case = fn(usize) -> Result<f64>;

pub fn run(report: Report) -> Result<()> {
    alloc_and_free(report)?;
    let cases: [(&str, &str, usize, Case); 8] = [
        ("holes", "holes", 400, past_small_holes),
        ("idle_pages", "holes", 100, |count| past_page_holes(count, StreamMode::Inline)),
        ("busy_pages", "holes", 100, |count| past_page_holes(count, StreamMode::Queued)),
        ("segments", "live buffers", 10_000, in_full_segments),
        ("filling", "live buffers", 10_000, filling_segments),
        ("free_ranges", "free ranges", 10_000, beside_free_ranges),
        ("streams", "streams", 4, beside_other_streams),
        ("length", "MiB", 20, of_one_length),
    ];
    for (name, unit, count, case) in cases {
        let turns = [count, 10 * count].map(|count| move || case(count));
        let [small, large] = medians(7, |&nanos| nanos, turns)?;
        let detail =
            format!("{small:.0} ns with {count} {unit}; {large:.0} ns with {}", 10 * count);
        report.ratio(&format!("pool/caching/{name}"), "a tenth the size", small / large, &detail);
    }
    Ok(())
}

struct Rig {
    allocator: CachingAllocator,
    stream: Stream,
}

impl Rig {
    fn with_pages(mode: StreamMode) -> Result<Self> {
        let device = Device::host();
        Ok(Self { allocator: CachingAllocator::new(&device)?, stream: device.stream(mode)? })
    }

    fn with_segments() -> Result<Self> {
        let device = Device::host();
        let allocator = CachingAllocator::builder(&device).segment_bytes(2 * MIB).build()?;
        Ok(Self { allocator, stream: device.stream(StreamMode::Inline)? })
    }

    fn alloc(&self, len_bytes: usize) -> Result<Buffer> {
        Ok(self.allocator.alloc(&self.stream, len_bytes, "bench")?)
    }

    fn alloc_many(&self, count: usize, len_bytes: usize) -> Result<Vec<Buffer>> {
        (0..count).map(|_| self.alloc(len_bytes)).collect()
    }

    /// Leaves `count` holes, and gives the buffers between them.
    fn make_holes(&self, count: usize, len_bytes: usize) -> Result<Vec<Buffer>> {
        let kept = self.alloc_many(2 * count, len_bytes)?.into_iter().skip(1).step_by(2).collect();
        // The allocator frees the ranges at its next call, which is not to be timed.
        self.allocator.stats();
        Ok(kept)
    }

    /// The nanoseconds of each of `count` allocations that stay live.
    fn time_growth(&self, count: usize, len_bytes: usize) -> Result<f64> {
        let start = Instant::now();
        let _live = self.alloc_many(count, len_bytes)?;
        Ok(start.elapsed().as_nanos() as f64 / count as f64)
    }

    /// The nanoseconds of an allocation and its free.
    fn time_pair(&self, len_bytes: usize) -> Result<f64> {
        const NUM_PAIRS: usize = 5000;
        self.alloc(len_bytes)?;
        let start = Instant::now();
        (0..NUM_PAIRS).try_for_each(|_| self.alloc(len_bytes).map(drop))?;
        Ok(start.elapsed().as_nanos() as f64 / NUM_PAIRS as f64)
    }
}

/// Replaces buffers of 256 bytes to 4 KiB in a seeded order, with 64 of them live.
fn alloc_and_free(report: Report) -> Result<()> {
    let (rig, mut rng) = (Rig::with_pages(StreamMode::Inline)?, fastrand::Rng::with_seed(0));
    let steps = Vec::from_iter((0..1024).map(|_| (rng.usize(..BATCH_LEN), rng.usize(256..4096))));
    let churn = |live: &mut [Buffer], alloc: &dyn Fn(usize) -> Result<Buffer>| {
        for &(index, len_bytes) in &steps {
            live[index] = black_box(alloc(len_bytes)?);
        }
        Ok(())
    };
    let device = rig.allocator.device();
    let [mut cached, mut plain] = [Vec::new(), Vec::new()];
    for live in [&mut cached, &mut plain] {
        live.resize(BATCH_LEN, device.alloc(0, "none")?);
    }
    let mut ours = || churn(&mut cached, &|len_bytes| rig.alloc(len_bytes));
    let mut theirs = || churn(&mut plain, &|len_bytes| Ok(device.alloc(len_bytes, "bench")?));
    let [ours, theirs] = nanos_each(PAIRS_A_TURN, steps.len(), [&mut ours, &mut theirs])?;
    let detail = format!("ours {ours:.0} ns a pair; theirs {theirs:.0} ns");
    report.ratio("pool/caching/alloc_and_free", "the host's Device::alloc", theirs / ours, &detail);
    Ok(())
}

/// Grows by a page at a time, once it is so wasteful that it looks for pages to give back.
fn past_small_holes(num_holes: usize) -> Result<f64> {
    let rig = Rig::with_pages(StreamMode::Inline)?;
    let _live = (rig.make_holes(num_holes, 128 * KIB)?, rig.alloc_many(64, 2 * MIB)?);
    rig.time_growth(128, 2 * MIB)
}

/// As above, but each hole is a page. It is given back, unless the stream is queued and so is held.
fn past_page_holes(num_holes: usize, mode: StreamMode) -> Result<f64> {
    let rig = Rig::with_pages(mode)?;
    let _hold = (mode == StreamMode::Queued).then(|| rig.stream.hold()).transpose()?;
    let _live = (rig.make_holes(num_holes, 2 * MIB)?, rig.alloc_many(num_holes / 16, 4 * MIB)?);
    rig.time_growth(32, 4 * MIB)
}

/// Frees and replaces 64 buffers in turn, which are spread evenly over segments that are all full.
fn in_full_segments(num_live: usize) -> Result<f64> {
    const NUM_PAIRS: usize = 5000;
    let rig = Rig::with_segments()?;
    let mut live = Vec::from_iter(rig.alloc_many(num_live, 64 * KIB)?.into_iter().map(Some));
    let start = Instant::now();
    for index in (0..BATCH_LEN).map(|at| at * num_live / BATCH_LEN).cycle().take(NUM_PAIRS) {
        live[index] = None;
        live[index] = Some(rig.alloc(64 * KIB)?);
    }
    Ok(start.elapsed().as_nanos() as f64 / NUM_PAIRS as f64)
}

/// The mean over all the allocations, each 128th of which takes a new segment.
fn filling_segments(num_live: usize) -> Result<f64> {
    Rig::with_segments()?.time_growth(num_live, 16 * KIB)
}

/// An allocation and free that fits none of the holes, one of which lies before each live buffer.
fn beside_free_ranges(num_holes: usize) -> Result<f64> {
    let rig = Rig::with_segments()?;
    let _live = rig.make_holes(num_holes, 8 * KIB)?;
    rig.time_pair(64 * KIB)
}

/// An allocation and free, while each of the other streams has a free range tied to it.
fn beside_other_streams(num_streams: usize) -> Result<f64> {
    let rig = Rig::with_pages(StreamMode::Inline)?;
    let (mut freed, mut kept) = (Vec::new(), Vec::new());
    for _ in 1..num_streams {
        let stream = rig.allocator.device().stream(StreamMode::Inline)?;
        freed.push(rig.allocator.alloc(&stream, KIB, "bench")?);
        kept.push(rig.alloc(KIB)?);
    }
    drop(freed);
    rig.time_pair(64 * KIB)
}

fn of_one_length(len_mib: usize) -> Result<f64> {
    Rig::with_pages(StreamMode::Inline)?.time_pair(len_mib * MIB)
}

//! Running replays side by side, as far as the cores and the memory limit allow.

use std::{env, num::NonZero, thread};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rayon::{ThreadPool, ThreadPoolBuilder, prelude::*};

use crate::replay::{Cache, Policy, Replayer, Report, Size};

/// The default comes first, and wins a tie.
pub const POLICIES: [Policy; 2] = [Policy::Adaptive, Policy::Lru];
/// Each thread's allocator reserves 64 MiB of address space, which the memory limit does not count.
const MAX_THREADS: usize = 8;

pub struct Runner<'a> {
    pub replayer: Replayer<'a>,
    threads: ThreadPool,
    progress: ProgressBar,
}

impl<'a> Runner<'a> {
    pub fn new(replayer: Replayer<'a>) -> Result<Self> {
        let asked = env::var("RAYON_NUM_THREADS").ok().and_then(|count| count.parse().ok());
        let count = asked.or(thread::available_parallelism().ok()).map_or(1, NonZero::get);
        let threads = ThreadPoolBuilder::new().num_threads(count.min(MAX_THREADS)).build()?;
        // It draws nothing unless standard error is a terminal.
        let progress = ProgressBar::new(0)
            .with_style(ProgressStyle::with_template("replaying {wide_bar} {pos}/{len} {elapsed}")?)
            .with_finish(ProgressFinish::AndClear);
        Ok(Self { replayer, threads, progress })
    }

    /// Tells the progress bar how many more replays there may be.
    pub fn expect(&self, num_replays: usize) {
        self.progress.inc_length(num_replays as u64);
    }

    /// Replays each pool with its host memory under each policy, and gives the reports in that order.
    pub fn run(&self, sizes: impl IntoIterator<Item = (Size, Size)>) -> Result<Vec<Report>> {
        let caches = sizes
            .into_iter()
            .flat_map(|(pool, host)| POLICIES.map(|policy| Cache { policy, pool, host }));
        let (caches, mut reports) = (Vec::from_iter(caches), Vec::new());
        while reports.len() < caches.len() {
            let (rest, mut bytes) = (&caches[reports.len()..], 0);
            let fit_together = rest.iter().take_while(|cache| {
                bytes += self.replayer.bytes(cache.pool.blocks, cache.host.blocks);
                bytes <= self.replayer.spare_bytes()
            });
            let batch = rest[..fit_together.count().max(1)].par_iter().with_max_len(1);
            let batch = batch.map(|&cache| self.run_one(cache));
            reports.extend(self.threads.install(|| batch.collect::<Result<Vec<_>>>())?);
        }
        Ok(reports)
    }

    pub fn run_one(&self, cache: Cache) -> Result<Report> {
        let report = self.replayer.run(cache);
        self.progress.inc(1);
        report
    }
}

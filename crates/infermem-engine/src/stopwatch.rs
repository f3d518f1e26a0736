//! The time that this thread spends in the bodies of kernels, for `--profile`.

use std::cell::Cell;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

thread_local! {
    static MEASURED: Cell<Option<Duration>> = const { Cell::new(None) };
}

/// The time measured since the last call. Nothing is measured before the first.
pub fn lap() -> Duration {
    MEASURED.replace(Some(Duration::ZERO)).unwrap_or_default()
}

pub fn measure(work: impl FnOnce()) {
    let before = MEASURED.get().map(|measured| (measured, Instant::now()));
    work();
    if let Some((measured, start)) = before {
        // Without this, whatever runs next would pay for the kernel's unfinished stores.
        fence(Ordering::SeqCst);
        MEASURED.set(Some(measured + start.elapsed()));
    }
}

/// The least time that `count` measurements take outside what they measure.
pub fn own_cost(count: usize) -> Duration {
    let trial = |_| {
        lap();
        let start = Instant::now();
        (0..count).for_each(|_| measure(|| ()));
        start.elapsed().saturating_sub(lap())
    };
    (0..16).map(trial).min().unwrap_or_default()
}

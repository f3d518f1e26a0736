//! The manual's loop for one prompt at a time, and the clock that measures it.

use std::time::Duration;

use anyhow::{Result, ensure};
use infermem::{KvCache, Sequence};
use rustix::time::{ClockId, clock_gettime};

pub const BLOCK_SIZE: usize = 16;
pub const FINGERPRINT: &[u8] = b"benchmark";
/// Only a broken benchmark waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The CPU time that this thread has used.
pub fn thread_nanos() -> f64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as f64 * 1e9 + time.tv_nsec as f64
}

/// Waits for what the tiers have of an admitted prompt, and commits the rest. Gives the tokens hit.
pub fn prefill(
    cache: &mut KvCache,
    sequence: &Sequence,
    tokens: &[u32],
    now: Duration,
) -> Result<usize> {
    while cache.poll_load(sequence)?.is_pending() {
        wait(cache, now)?;
    }
    let num_hit = cache.num_committed(sequence)?;
    while let Err(error) = cache.reserve(sequence, tokens.len() - num_hit) {
        ensure!(error.is_retryable() && cache.is_transferring(), error);
        wait(cache, now)?;
    }
    cache.commit(sequence, &tokens[num_hit..])?;
    Ok(num_hit)
}

/// Gives the tiers the time that a model's step would. Otherwise they could be cheap by falling
/// behind, and saving nothing.
pub fn idle(cache: &mut KvCache, now: Duration) -> Result<()> {
    cache.advance(now);
    while cache.is_transferring() {
        wait(cache, now)?;
    }
    Ok(())
}

fn wait(cache: &mut KvCache, now: Duration) -> Result<()> {
    ensure!(cache.wait(PATIENCE), "no transfer got any further in {PATIENCE:?}");
    cache.advance(now);
    Ok(())
}

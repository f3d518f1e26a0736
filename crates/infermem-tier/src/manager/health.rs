//! Whether a store or a worker is worth asking, by the engine's clock.

use std::time::Duration;

use crate::plan::Calls;

const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// The engine's view of some [`Calls`]. After a failure they back off, twice as long each time.
#[derive(Clone, Debug, Default)]
pub(super) struct Health {
    ended: u64,
    failed: u64,
    /// When the call now under way was first seen.
    busy_since: Option<Duration>,
    /// Whether that call has taken longer than the timeout.
    is_stuck: bool,
    backoff: Duration,
    retry_at: Duration,
}

impl Health {
    pub(super) fn observe(&mut self, calls: Calls, now: Duration, timeout: Duration) {
        let Calls { started, ended, failed } = calls;
        if failed > self.failed {
            self.backoff = (2 * self.backoff).clamp(MIN_BACKOFF, MAX_BACKOFF);
            self.retry_at = now.saturating_add(self.backoff);
        } else if ended > self.ended && now >= self.retry_at {
            self.backoff = Duration::ZERO;
        }
        let is_busy = started > ended;
        let since = self.busy_since.filter(|_| ended == self.ended).unwrap_or(now);
        self.busy_since = is_busy.then_some(since);
        self.is_stuck = is_busy && now.saturating_sub(since) >= timeout;
        (self.ended, self.failed) = (ended, failed);
    }

    pub(super) fn is_good(&self, now: Duration) -> bool {
        !self.is_stuck && now >= self.retry_at
    }
}

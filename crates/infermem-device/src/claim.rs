//! Claims, which keep two threads from racing on one allocation of host memory.
//!
//! Each allocation has a reader-writer lock in one atomic integer, [`Claims`]. A view or a host
//! operation claims all its allocations or none, so it holds nothing while it waits, and there is
//! no lock order to get wrong. A thread that already has a claim never waits for another: it gets
//! `WouldDeadlock`.
//!
//! Without a conflict, a claim is one atomic exchange for each allocation. Threads that meet a
//! conflict all sleep on one condition variable, and each release wakes them to try again.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use crate::transfer::{Timeline, Transfer, Transfers};
use crate::{Error, Result, lock};

const WRITER: usize = usize::MAX;

// A waiter counts itself and then retries; a releaser releases and then reads the count. With
// `SeqCst` on both sides, one of them sees the other, so no wake-up is lost.
static NUM_WAITERS: AtomicUsize = AtomicUsize::new(0);
static ROUND: Mutex<Round> = Mutex::new(Round { number: 0, num_untried: 0 });
static RELEASED: Condvar = Condvar::new();
static ALL_TRIED: Condvar = Condvar::new();

/// Lets [`yield_to_waiters`] tell when every waiter has had another try.
struct Round {
    /// Counts the calls of `yield_to_waiters`.
    number: u64,
    /// The threads that were waiting at the latest call, and have not tried again since.
    num_untried: usize,
}

thread_local! {
    static NUM_CLAIMS: Cell<usize> = const { Cell::new(0) };
}

/// Who is using one allocation.
#[derive(Default)]
pub(crate) struct Claims {
    /// The number of readers, or `WRITER`.
    count: AtomicUsize,
    transfers: Transfers,
}

impl Claims {
    /// Whether a claim that is held now excludes a reader or, with `writes`, a writer.
    fn conflicts_with(&self, writes: bool) -> bool {
        let count = self.count.load(SeqCst);
        if writes { count > 0 } else { count == WRITER }
    }

    /// Waits for a moment at which no claim conflicts.
    fn wait_for_turn(&self, writes: bool) -> Result<()> {
        ClaimSet(std::iter::once((self, writes))).enter()?;
        self.leave(writes);
        wake_waiters();
        Ok(())
    }

    fn try_enter(&self, writes: bool) -> bool {
        if writes {
            self.count.compare_exchange(0, WRITER, SeqCst, SeqCst).is_ok()
        } else {
            self.count.fetch_update(SeqCst, SeqCst, |n| (n < WRITER - 1).then(|| n + 1)).is_ok()
        }
    }

    fn leave(&self, writes: bool) {
        self.count.fetch_sub(if writes { WRITER } else { 1 }, SeqCst);
    }
}

/// Distinct allocations, each with whether it is written.
struct ClaimSet<I>(I);

impl<'a, I: Iterator<Item = (&'a Claims, bool)> + Clone> ClaimSet<I> {
    fn try_enter(&self) -> bool {
        for (index, (claims, writes)) in self.0.clone().enumerate() {
            if !claims.try_enter(writes) {
                self.leave(index);
                return false;
            }
        }
        true
    }

    fn leave(&self, count: usize) {
        self.0.clone().take(count).for_each(|(claims, writes)| claims.leave(writes));
    }

    fn enter(&self) -> Result<()> {
        if self.try_enter() { Ok(()) } else { self.wait_and_enter() }
    }

    /// As `enter`, but also waits for conflicting transfers. The claim then keeps new ones out.
    fn enter_between_transfers(&self) -> Result<()> {
        loop {
            self.enter()?;
            let conflict = |(claims, writes): (&Claims, _)| claims.transfers.conflict(writes);
            let Some(transfer) = self.0.clone().find_map(conflict) else { return Ok(()) };
            self.leave(usize::MAX);
            wake_waiters();
            transfer.wait()?;
        }
    }

    #[cold]
    fn wait_and_enter(&self) -> Result<()> {
        // The failed attempt briefly claimed some allocations, which may have put a waiter to sleep.
        wake_waiters();
        if is_inside_claim() {
            return Err(Error::WouldDeadlock);
        }
        let mut round = lock(&ROUND);
        NUM_WAITERS.fetch_add(1, SeqCst);
        while !self.try_enter() {
            let number = round.number;
            round = RELEASED.wait(round).unwrap_or_else(PoisonError::into_inner);
            if round.number != number {
                round.num_untried -= 1;
                ALL_TRIED.notify_all();
            }
        }
        NUM_WAITERS.fetch_sub(1, SeqCst);
        Ok(())
    }
}

/// Whether this thread holds a claim. It must then not block: what it waits for may need the claim.
pub(crate) fn is_inside_claim() -> bool {
    NUM_CLAIMS.get() > 0
}

fn wake_waiters() {
    if NUM_WAITERS.load(SeqCst) > 0 {
        let _round = lock(&ROUND);
        RELEASED.notify_all();
    }
}

/// Lets every waiter try again before this thread goes on. Claims are not fair, so without this a
/// run of short ones would keep out, to its end, a waiter that needs all their allocations at once.
///
/// A try never blocks, so this cannot deadlock.
pub(crate) fn yield_to_waiters() {
    if NUM_WAITERS.load(SeqCst) > 0 {
        let mut round = lock(&ROUND);
        let number = round.number + 1;
        *round = Round { number, num_untried: NUM_WAITERS.load(SeqCst) };
        RELEASED.notify_all();
        drop(ALL_TRIED.wait_while(round, |round| round.number == number && round.num_untried > 0));
    }
}

/// Runs `work` with a claim on each of these distinct allocations: exclusive where the flag is set.
pub(crate) fn with_distinct<'a, R>(
    allocations: impl Iterator<Item = (&'a Claims, bool)> + Clone,
    work: impl FnOnce() -> R,
) -> Result<R> {
    struct Release<F: Fn()>(F);

    impl<F: Fn()> Drop for Release<F> {
        fn drop(&mut self) {
            self.0();
            NUM_CLAIMS.set(NUM_CLAIMS.get() - 1);
            wake_waiters();
        }
    }

    let set = ClaimSet(allocations);
    set.enter_between_transfers()?;
    NUM_CLAIMS.set(NUM_CLAIMS.get() + 1);
    let _release = Release(|| set.leave(usize::MAX));
    Ok(work())
}

/// The work of [`start_transfer`](crate::backend::start_transfer), given the allocations.
pub(crate) fn record_transfer<G>(
    allocations: &[(&Claims, bool)],
    timeline: &Arc<impl Timeline>,
    mut lock_queue: impl FnMut() -> Result<(G, u64)>,
) -> Result<G> {
    loop {
        let (guard, number) = lock_queue()?;
        let starting = Starting::new(allocations);
        match allocations.iter().find(|(claims, writes)| claims.conflicts_with(*writes)) {
            None => {
                for &(claims, writes) in allocations {
                    let timeline = Arc::clone(timeline);
                    claims.transfers.add(Transfer { timeline, number, writes });
                }
                return Ok(guard);
            }
            Some(&(claims, writes)) => {
                // The thread that has the claim may be about to queue work on this stream.
                drop((starting, guard));
                claims.wait_for_turn(writes)?;
            }
        }
    }
}

/// Makes new claims on these allocations spin while a transfer is being recorded.
struct Starting<'a>(&'a [(&'a Claims, bool)]);

impl<'a> Starting<'a> {
    fn new(all: &'a [(&'a Claims, bool)]) -> Self {
        all.iter().for_each(|(claims, _)| _ = claims.transfers.num_starting.fetch_add(1, SeqCst));
        Self(all)
    }
}

impl Drop for Starting<'_> {
    fn drop(&mut self) {
        self.0
            .iter()
            .for_each(|(claims, _)| _ = claims.transfers.num_starting.fetch_sub(1, SeqCst));
    }
}

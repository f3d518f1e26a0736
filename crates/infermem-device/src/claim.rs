//! Keeps the host from touching one allocation on two threads at once.
//!
//! An operation claims its allocations while it runs, like `RefCell` borrows: one atomic exchange
//! each, all or nothing. Only a real conflict reaches the mutex below.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, PoisonError};

use crate::{Access, Buffer, Error, Result, lock};

/// The most buffers in one claim: the width of its masks.
pub(crate) const MAX_BUFFERS: usize = u64::BITS as usize;

const WRITER: usize = usize::MAX;

// A waiter counts itself and then retries; a releaser releases and then reads the count. With
// `SeqCst` on both sides, one of them sees the other, so no wake-up is lost.
static NUM_WAITERS: AtomicUsize = AtomicUsize::new(0);
static WAITING_ROOM: Mutex<()> = Mutex::new(());
static RELEASED: Condvar = Condvar::new();

thread_local! {
    static NUM_HELD: Cell<usize> = const { Cell::new(0) };
}

/// The number of readers of an allocation, or `WRITER`.
#[derive(Debug, Default)]
pub(crate) struct Users(AtomicUsize);

impl Users {
    fn try_enter(&self, writes: bool) -> bool {
        if writes {
            self.0.compare_exchange(0, WRITER, SeqCst, SeqCst).is_ok()
        } else {
            self.0.fetch_update(SeqCst, SeqCst, |n| (n < WRITER - 1).then(|| n + 1)).is_ok()
        }
    }

    fn leave(&self, writes: bool) {
        self.0.fetch_sub(if writes { WRITER } else { 1 }, SeqCst);
    }
}

/// Distinct allocations, each with whether it is written.
struct Wanted<I>(I);

impl<'a, I: Iterator<Item = (&'a Users, bool)> + Clone> Wanted<I> {
    fn try_enter(&self) -> bool {
        for (index, (users, writes)) in self.0.clone().enumerate() {
            if !users.try_enter(writes) {
                self.leave(index);
                return false;
            }
        }
        true
    }

    fn leave(&self, count: usize) {
        self.0.clone().take(count).for_each(|(users, writes)| users.leave(writes));
    }

    #[cold]
    fn wait_and_enter(&self) -> Result<()> {
        // The failed attempt may have turned a waiter away before it was undone.
        wake_waiters();
        if is_inside_claim() {
            return Err(Error::WouldDeadlock);
        }
        let mut room = lock(&WAITING_ROOM);
        NUM_WAITERS.fetch_add(1, SeqCst);
        while !self.try_enter() {
            room = RELEASED.wait(room).unwrap_or_else(PoisonError::into_inner);
        }
        NUM_WAITERS.fetch_sub(1, SeqCst);
        Ok(())
    }
}

/// Whether this thread holds a claim. It must then not block: what it waits for may need the claim.
pub(crate) fn is_inside_claim() -> bool {
    NUM_HELD.get() > 0
}

fn wake_waiters() {
    if NUM_WAITERS.load(SeqCst) > 0 {
        let _room = lock(&WAITING_ROOM);
        RELEASED.notify_all();
    }
}

/// Runs `work` while nothing else writes the buffers' allocations or reads the written ones.
pub(crate) fn with_claim<R>(buffers: &[(&Buffer, Access)], work: impl FnOnce() -> R) -> Result<R> {
    if buffers.len() > MAX_BUFFERS {
        return Err(Error::TooManyViews { count: buffers.len(), max: MAX_BUFFERS });
    }
    // Each allocation is named by the first buffer that is in it.
    let (mut distinct, mut written) = (0u64, 0u64);
    for (index, (buffer, access)) in buffers.iter().enumerate() {
        let same = |(other, _): &(&Buffer, _)| std::ptr::eq(other.users(), buffer.users());
        let first = buffers[..index].iter().position(same).unwrap_or(index);
        distinct |= 1 << first;
        written |= u64::from(*access == Access::Write) << first;
    }
    let firsts = (0..buffers.len()).filter(|index| distinct >> index & 1 == 1);
    hold(firsts.map(|index| (buffers[index].0.users(), written >> index & 1 == 1)), work)
}

/// As [`with_claim`], for allocations that are known to be distinct.
pub(crate) fn hold<'a, R>(
    allocations: impl Iterator<Item = (&'a Users, bool)> + Clone,
    work: impl FnOnce() -> R,
) -> Result<R> {
    struct Held<F: Fn()>(F);

    impl<F: Fn()> Drop for Held<F> {
        fn drop(&mut self) {
            self.0();
            NUM_HELD.set(NUM_HELD.get() - 1);
            wake_waiters();
        }
    }

    let wanted = Wanted(allocations);
    if !wanted.try_enter() {
        wanted.wait_and_enter()?;
    }
    NUM_HELD.set(NUM_HELD.get() + 1);
    let _held = Held(|| wanted.leave(usize::MAX));
    Ok(work())
}

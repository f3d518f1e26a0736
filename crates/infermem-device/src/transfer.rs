//! The queued device operations that touch an allocation which the host can also view.
//!
//! Host code claims an allocation while it uses it (see `claim`). A GPU's copy or kernel cannot,
//! since no code of ours runs when it starts or ends. Instead it is recorded on the allocation when
//! it is queued, as a number on its stream's [`Timeline`]. A new claim waits for the recorded
//! transfers that conflict with it, and no transfer is recorded while a conflicting claim exists.
//!
//! The two sides meet without a lock. A back end increments `num_starting` and then looks for
//! claims; host code takes its claim and then reads `num_starting`. With `SeqCst` on both sides, at
//! least one of them sees the other.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::{Result, lock};

/// How far a back end's stream has come. Its operations have rising numbers, and end in order.
///
/// Views ask it about the operations that were announced with
/// [`start_transfer`](crate::backend::start_transfer). It may outlive its stream.
/// Only `wait` may block, or use a buffer or a stream.
pub trait Timeline: Send + Sync + 'static {
    /// Whether the operation is known to have ended. The answer may lag behind the device.
    fn is_done(&self, number: u64) -> bool;

    /// Waits until [`is_done`](Self::is_done) is true.
    ///
    /// Where waiting might never end, as [in a view](crate::backend::is_in_view), it gives
    /// [`Error::WouldDeadlock`](crate::Error::WouldDeadlock) unless the operation has ended.
    fn wait(&self, number: u64) -> Result<()>;

    /// Whether this thread is running a host function that the operation is queued behind, on the
    /// same stream or through events. That function's views go first, so they do not wait.
    fn is_behind_this_thread(&self, number: u64) -> bool;
}

/// One queued operation on one allocation.
#[derive(Clone)]
pub(crate) struct Transfer {
    pub(crate) timeline: Arc<dyn Timeline>,
    pub(crate) number: u64,
    pub(crate) writes: bool,
}

impl Transfer {
    pub(crate) fn wait(&self) -> Result<()> {
        self.timeline.wait(self.number)
    }

    fn is_done(&self) -> bool {
        self.timeline.is_done(self.number)
    }
}

/// The transfers of one allocation that may not be done.
#[derive(Default)]
pub(crate) struct Transfers {
    /// The threads that are between looking for claims and adding their transfer.
    pub(crate) num_starting: AtomicUsize,
    /// Whether `list` may have entries. Memory that no device touches never takes the lock.
    is_used: AtomicBool,
    list: Mutex<Vec<Transfer>>,
}

impl Transfers {
    pub(crate) fn add(&self, transfer: Transfer) {
        let mut list = lock(&self.list);
        // One operation on many slices of the allocation needs only one entry.
        if let Some(last) = list.last_mut()
            && last.number == transfer.number
            && Arc::ptr_eq(&last.timeline, &transfer.timeline)
        {
            last.writes |= transfer.writes;
            return;
        }
        if list.len() == list.capacity() {
            list.retain(|transfer| !transfer.is_done());
        }
        list.push(transfer);
        self.is_used.store(true, SeqCst);
    }

    /// A transfer that the caller, which has just claimed the allocation, has to wait for.
    #[inline]
    pub(crate) fn conflict(&self, writes: bool) -> Option<Transfer> {
        // A thread that is starting a transfer may have missed the claim, so wait for its entry.
        while self.num_starting.load(SeqCst) > 0 {
            thread::yield_now();
        }
        if self.is_used.load(SeqCst) { self.search(writes) } else { None }
    }

    fn search(&self, writes: bool) -> Option<Transfer> {
        let mut list = lock(&self.list);
        list.retain(|transfer| !transfer.is_done());
        self.is_used.store(!list.is_empty(), SeqCst);
        let conflicts = |transfer: &&Transfer| {
            (writes || transfer.writes) && !transfer.timeline.is_behind_this_thread(transfer.number)
        };
        list.iter().rfind(conflicts).cloned()
    }
}

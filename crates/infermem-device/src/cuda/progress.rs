//! How far streams have come, and so when the host may view memory that a GPU also reaches.
//!
//! A stream numbers its operations from 1. A transfer to or from pinned memory is noted on the
//! allocation when it is queued, and a view waits for the notes that conflict with it. A host
//! function cannot wait, but it knows which operations are before it and which are after it.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};

use smallvec::SmallVec;

use super::deferred::{HOST_FUNCTION, is_in_host_function};
use super::lane::Lane;
use crate::claim::is_inside_claim;
use crate::{Error, Result, lock};

pub(super) struct Progress {
    pub(super) lane: Weak<Lane>,
    /// Operations up to this one are known to be done. More may be.
    done: AtomicU64,
}

impl Progress {
    pub(super) fn new(lane: Weak<Lane>) -> Arc<Self> {
        Arc::new(Self { lane, done: AtomicU64::new(0) })
    }

    pub(super) fn has_done(&self, number: u64) -> bool {
        self.done.load(SeqCst) >= number
    }

    pub(super) fn advance(&self, number: u64) {
        self.done.fetch_max(number, SeqCst);
    }

    pub(super) fn id(self: &Arc<Self>) -> usize {
        Arc::as_ptr(self).addr()
    }
}

/// One operation of one stream.
#[derive(Clone)]
pub(crate) struct Point {
    pub(super) progress: Arc<Progress>,
    pub(super) number: u64,
}

impl Point {
    pub(super) fn is_done(&self) -> bool {
        self.progress.has_done(self.number)
    }

    pub(crate) fn wait(&self) -> Result<()> {
        if is_in_host_function() {
            return Err(Error::WouldDeadlock);
        }
        // A stream goes only once its work is done.
        let Some(lane) = self.progress.lane.upgrade() else { return Ok(()) };
        if !is_inside_claim() {
            return lane.wait_for(self.number);
        }
        lane.poll()?;
        if self.is_done() { Ok(()) } else { Err(Error::WouldDeadlock) }
    }
}

/// For each stream, the last operation that is certain to end before some other begins.
#[derive(Clone, Default)]
pub(super) struct Past(SmallVec<[Point; 2]>);

impl Past {
    pub(super) fn add(&mut self, point: &Point) {
        self.0.retain(|known| !known.is_done());
        match self.0.iter_mut().find(|known| Arc::ptr_eq(&known.progress, &point.progress)) {
            Some(known) => known.number = known.number.max(point.number),
            None => self.0.push(point.clone()),
        }
    }

    pub(super) fn points(&self) -> &[Point] {
        &self.0
    }

    /// Notes that what it comes before has been seen to begin.
    pub(super) fn mark_done(&self) {
        self.0.iter().for_each(|point| point.progress.advance(point.number));
    }

    /// As `mark_done`, and lets go of what those operations held.
    pub(super) fn retire(&self) {
        self.mark_done();
        let lanes = self.0.iter().filter_map(|point| point.progress.lane.upgrade());
        lanes.for_each(|lane| lane.retire(true));
    }
}

pub(super) struct Transfer {
    pub(super) at: Point,
    pub(super) after: Past,
    pub(super) writes: bool,
}

impl Transfer {
    /// Whether it cannot begin before this thread's host function has returned.
    fn follows_this_thread(&self) -> bool {
        HOST_FUNCTION.get().is_some_and(|(stream, number)| {
            let follows = |point: &Point| point.progress.id() == stream && point.number >= number;
            follows(&self.at) || self.after.0.iter().any(follows)
        })
    }
}

/// The transfers of one allocation that may not be done.
#[derive(Default)]
pub(crate) struct Transfers {
    /// Spares all other memory the lock.
    is_used: AtomicBool,
    list: Mutex<Vec<Transfer>>,
}

impl Transfers {
    pub(super) fn add(&self, transfer: Transfer) {
        let mut list = lock(&self.list);
        if list.len() == list.capacity() {
            list.retain(|transfer| !transfer.at.is_done());
        }
        list.push(transfer);
        self.is_used.store(true, SeqCst);
    }

    /// A transfer that a view, which may write or not, has to wait for.
    #[inline]
    pub(crate) fn conflict(&self, writes: bool) -> Option<Point> {
        if self.is_used.load(SeqCst) { self.search(writes) } else { None }
    }

    fn search(&self, writes: bool) -> Option<Point> {
        let mut list = lock(&self.list);
        list.retain(|transfer| !transfer.at.is_done());
        self.is_used.store(!list.is_empty(), SeqCst);
        let conflicts =
            |transfer: &&Transfer| (writes || transfer.writes) && !transfer.follows_this_thread();
        list.iter().rfind(conflicts).map(|transfer| transfer.at.clone())
    }
}

impl fmt::Debug for Transfers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfers").finish_non_exhaustive()
    }
}

//! Streams that are dropped before their work is done.

use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use super::context::insist;
use super::deferred::{self, is_in_host_function};
use super::lane::Lane;
use crate::lock;

static CLOSERS: Mutex<Vec<JoinHandle<()>>> = Mutex::new(Vec::new());

/// Releases a stream without waiting. If it is busy, a thread lets go of its buffers afterwards.
pub(super) fn close(lane: Arc<Lane>) {
    if is_in_host_function() {
        return deferred::release(move || close(lane));
    }
    let last = lock(&lane.order).last;
    lane.reclaim();
    if lane.progress.has_done(last) {
        return lane.retire(true);
    }
    let finish = move |lane: &Lane| {
        insist(|| lane.wait_for(last));
        lane.progress.advance(last);
        lane.retire(true);
    };
    // The thread gets the only count, so that nothing is left once it has been joined.
    let slot = Arc::new(Mutex::new(Some(lane)));
    let take = |slot: &Mutex<Option<Arc<Lane>>>| lock(slot).take();
    let shared = Arc::clone(&slot);
    let spawned = thread::Builder::new()
        .name("infermem-close".to_owned())
        .spawn(move || take(&shared).into_iter().for_each(|lane| finish(&lane)));
    match spawned {
        Ok(closer) => {
            let mut closers = lock(&CLOSERS);
            closers.retain(|closer| !closer.is_finished());
            closers.push(closer);
            #[cfg(unix)]
            wait_at_exit();
        }
        Err(_) => take(&slot).into_iter().for_each(|lane| finish(&lane)),
    }
}

/// Keeps those threads out of the driver while it shuts down. Exit handlers run in reverse order,
/// so this one comes before the driver's own.
#[cfg(unix)]
fn wait_at_exit() {
    use std::process;
    use std::sync::OnceLock;
    use std::time::{Duration, Instant};

    /// The work may be waiting for the thread that is exiting.
    const PATIENCE: Duration = Duration::from_secs(5);
    /// A forked child has the handler, but not the threads.
    static PROCESS: OnceLock<u32> = OnceLock::new();

    extern "C" fn wait() {
        let start = Instant::now();
        while PROCESS.get() == Some(&process::id())
            && deferred::may_block()
            && start.elapsed() < PATIENCE
            && !lock(&CLOSERS).iter().all(JoinHandle::is_finished)
        {
            thread::sleep(Duration::from_millis(1));
        }
    }

    if PROCESS.set(process::id()).is_ok() {
        // SAFETY: `wait` does not unwind, and uses no thread-local that has a destructor.
        unsafe { libc::atexit(wait) };
    }
}

/// Waits until every dropped stream has finished its work and let go of what it held.
///
/// Call it before looking for leaks, or before destroying a context that was lent as a raw handle.
pub fn wait_for_dropped_streams() {
    deferred::catch_up();
    let next = || lock(&CLOSERS).pop_if(|closer| closer.thread().id() != thread::current().id());
    while !is_in_host_function()
        && let Some(closer) = next()
    {
        _ = closer.join();
        deferred::catch_up();
    }
}

//! Streams that are dropped before their work is done.

use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use super::driver::retry_once;
use super::stream::GpuStream;
use crate::backend::deferred::{self, is_in_host_function};
use crate::lock;

static CLEANUP_THREADS: Mutex<Vec<JoinHandle<()>>> = Mutex::new(Vec::new());

/// Releases a stream without waiting. If it is busy, a new thread waits and then retires its work.
pub(super) fn close(stream: Arc<GpuStream>) {
    if is_in_host_function() {
        return deferred::release(move || close(stream));
    }
    let last = lock(&stream.queue).last;
    stream.reclaim();
    if stream.progress.has_done(last) {
        return stream.retire(true);
    }
    let finish = move |stream: &GpuStream| {
        retry_once(|| stream.wait_for(last));
        stream.progress.advance(last);
        stream.retire(true);
    };
    // The thread takes the only reference, so the stream is gone once the thread has been joined.
    // The slot gives the stream back to us if the thread cannot be started.
    let slot = Arc::new(Mutex::new(Some(stream)));
    let take = |slot: &Mutex<Option<Arc<GpuStream>>>| lock(slot).take();
    let shared = Arc::clone(&slot);
    let spawned = thread::Builder::new()
        .name("infermem-close".to_owned())
        .spawn(move || take(&shared).into_iter().for_each(|stream| finish(&stream)));
    match spawned {
        Ok(handle) => {
            let mut threads = lock(&CLEANUP_THREADS);
            threads.retain(|handle| !handle.is_finished());
            threads.push(handle);
            #[cfg(unix)]
            wait_at_exit();
        }
        Err(error) => {
            tracing::warn!(%error, "no thread could be started, so dropping a stream waits for it");
            take(&slot).into_iter().for_each(|stream| finish(&stream));
        }
    }
}

/// Waits at exit for the clean-up threads, which must not be in the driver when it shuts down.
/// Exit handlers run in reverse order, so this one comes before the driver's own.
#[cfg(unix)]
fn wait_at_exit() {
    use std::process;
    use std::sync::OnceLock;
    use std::time::{Duration, Instant};

    /// The wait has a limit, as a stream's work may be waiting for the thread that is exiting.
    const TIMEOUT: Duration = Duration::from_secs(5);
    /// A forked child has the handler, but not the threads.
    static PROCESS: OnceLock<u32> = OnceLock::new();

    extern "C" fn wait() {
        let start = Instant::now();
        while PROCESS.get() == Some(&process::id())
            && deferred::may_block()
            && start.elapsed() < TIMEOUT
            && !lock(&CLEANUP_THREADS).iter().all(JoinHandle::is_finished)
        {
            thread::sleep(Duration::from_millis(1));
        }
    }

    if PROCESS.set(process::id()).is_ok() {
        // SAFETY: `wait` does not unwind, and uses no thread-local that has a destructor.
        unsafe { libc::atexit(wait) };
    }
}

/// Waits until every dropped stream has finished its work and dropped its buffers.
///
/// Call it before looking for leaks, or before destroying a context that was lent as a raw handle.
pub fn wait_for_dropped_streams() {
    deferred::catch_up();
    let next =
        || lock(&CLEANUP_THREADS).pop_if(|handle| handle.thread().id() != thread::current().id());
    while !is_in_host_function()
        && let Some(handle) = next()
    {
        if handle.join().is_err() {
            tracing::warn!("the thread that cleans up a dropped stream panicked");
        }
        deferred::catch_up();
    }
}

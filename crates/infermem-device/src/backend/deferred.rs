//! Releasing driver resources at a moment when that is safe.
//!
//! The last handle to a buffer, stream or event can be dropped anywhere, but a GPU's driver cannot
//! be called from everywhere, and its `free` may wait for all the work on the device:
//!
//! | While | A call that waits for the device |
//! |---|---|
//! | The thread is in a host function | Is forbidden, and would wait for that function |
//! | The thread is in a view | May never end: a queued host function may be waiting for the view |
//! | Any stream is [held](crate::Stream::hold) | Does not end until the hold does |
//! | Any stream is being captured | Breaks the capture |
//!
//! So a back end passes each such call to [`release`], which runs it at once if it can, and queues
//! it otherwise. The queue is shared by the whole process. The back end calls [`catch_up`] when it
//! allocates, frees or has waited, which runs what is queued.
//!
//! ```
//! use infermem_device::{Device, StreamMode, backend::deferred};
//!
//! let (sender, freed) = std::sync::mpsc::channel();
//! let hold = Device::host().stream(StreamMode::Queued)?.hold()?;
//! deferred::release(move || sender.send("freed").unwrap());
//! assert!(freed.try_recv().is_err());
//! drop(hold);
//! assert_eq!(freed.try_recv(), Ok("freed"));
//! # Ok::<_, infermem_device::Error>(())
//! ```

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use crate::claim::is_inside_claim;
use crate::lock;

static WAITING: Mutex<VecDeque<Box<dyn FnOnce() + Send>>> = Mutex::new(VecDeque::new());
static IS_ANY_WAITING: AtomicBool = AtomicBool::new(false);
static NUM_PAUSES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IS_IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` as a host function that the driver has called, inside which releases are deferred.
pub fn as_host_function<R>(work: impl FnOnce() -> R) -> R {
    struct Restore(bool);

    impl Drop for Restore {
        fn drop(&mut self) {
            IS_IN_HOST_FUNCTION.set(self.0);
        }
    }

    let _restore = Restore(IS_IN_HOST_FUNCTION.replace(true));
    work()
}

/// Whether this thread is inside [`as_host_function`].
#[inline]
pub fn is_in_host_function() -> bool {
    IS_IN_HOST_FUNCTION.get()
}

/// Whether this thread may now make a call that waits for the whole device.
pub fn may_block() -> bool {
    !is_in_host_function() && !is_inside_claim() && NUM_PAUSES.load(SeqCst) == 0
}

/// Runs `work` now if it can, and otherwise at the next [`catch_up`] that can. It runs no other
/// work, so the caller may hold locks that `work` does not take.
pub fn release(work: impl FnOnce() + Send + 'static) {
    if may_block() {
        return work();
    }
    let mut waiting = lock(&WAITING);
    // The last pause may be ending. Either its `catch_up` sees this flag, or we see that it ended.
    IS_ANY_WAITING.store(true, SeqCst);
    if !may_block() {
        return waiting.push_back(Box::new(work));
    }
    drop(waiting);
    work();
}

/// Runs the deferred releases, if this thread [may block](may_block).
pub fn catch_up() {
    while IS_ANY_WAITING.load(SeqCst) && may_block() {
        let mut waiting = lock(&WAITING);
        let work = waiting.pop_front();
        IS_ANY_WAITING.store(!waiting.is_empty(), SeqCst);
        drop(waiting);
        if let Some(work) = work {
            work();
        }
    }
}

/// Defers the releases of every thread until the guard is dropped. One that has begun goes on.
pub fn pause() -> Pause {
    NUM_PAUSES.fetch_add(1, SeqCst);
    Pause(())
}

/// The guard of a [`pause`].
#[derive(Debug)]
#[must_use = "the pause ends as soon as this is dropped"]
pub struct Pause(());

impl Drop for Pause {
    fn drop(&mut self) {
        NUM_PAUSES.fetch_sub(1, SeqCst);
        catch_up();
    }
}

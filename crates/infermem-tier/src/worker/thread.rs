//! Threads that run work in order, and the signal by which they wake a waiting engine.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Condvar, Mutex};
use std::task::Waker;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::{Error, Result, lock};

/// Counts the moments at which there was news for the scheduler: a transfer has ended, a batch has
/// been loaded, or a store has made room. Each wake costs the engine's thread a system call.
#[derive(Debug, Default)]
pub(super) struct Signal {
    count: AtomicU64,
    /// Whom to wake next, besides the threads that wait.
    waker: Mutex<Option<Waker>>,
    changed: Condvar,
}

impl Signal {
    pub(super) fn count(&self) -> u64 {
        self.count.load(SeqCst)
    }

    pub(super) fn raise(&self) {
        let mut guard = lock(&self.waker);
        self.count.fetch_add(1, SeqCst);
        let waker = guard.take();
        // Whoever is woken takes the lock at once.
        drop(guard);
        self.changed.notify_all();
        waker.into_iter().for_each(Waker::wake);
    }

    /// Tells whether the count is no longer `seen`, and otherwise has `waker` woken when it changes.
    pub(super) fn poll(&self, seen: u64, waker: &Waker) -> bool {
        let mut guard = lock(&self.waker);
        let has_changed = self.count() != seen;
        *guard = (!has_changed).then(|| waker.clone());
        has_changed
    }

    /// Waits until the count is no longer `seen`, and tells whether it came to that.
    pub(super) fn wait(&self, seen: u64, timeout: Duration) -> bool {
        drop(self.changed.wait_timeout_while(lock(&self.waker), timeout, |_| self.count() == seen));
        self.count() != seen
    }
}

type Work<S> = Box<dyn FnOnce(&mut S) + Send>;

/// The queue of a thread that owns an `S`, and ends once every clone of this is gone.
///
/// The queue has no bound of its own: whoever adds to it keeps count.
pub(super) struct Queue<S = ()>(Sender<Work<S>>);

impl<S> Clone for Queue<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S> Queue<S> {
    pub(super) fn run(&self, job: impl FnOnce(&mut S) + Send + 'static) {
        // The thread outlives its senders. Were it gone, dropping the job would end its transfer.
        _ = self.0.send(Box::new(job));
    }

    /// Runs `turn` until it gives false, and between two turns whatever else has been queued. So a
    /// short transfer never waits for the whole of a long one.
    pub(super) fn take_turns(&self, mut turn: impl FnMut(&mut S) -> bool + Send + 'static)
    where
        S: 'static,
    {
        let queue = self.clone();
        self.run(move |state| {
            if turn(state) {
                queue.take_turns(turn);
            }
        });
    }
}

/// The threads. Dropping this waits for them, but not for ever: one may be stuck in a store.
pub(super) struct Threads {
    threads: Vec<JoinHandle<()>>,
    /// Each thread has a clone until it ends. Nothing is ever sent.
    alive: Option<Sender<()>>,
    all_ended: Mutex<Receiver<()>>,
}

impl Threads {
    const JOIN_TIMEOUT: Duration = Duration::from_secs(5);

    pub(super) fn new() -> Self {
        let (alive, all_ended) = mpsc::channel();
        Self { threads: Vec::new(), alive: Some(alive), all_ended: all_ended.into() }
    }

    pub(super) fn spawn<S: Send + 'static>(
        &mut self,
        role: &str,
        mut state: S,
    ) -> Result<Queue<S>> {
        let (sender, jobs) = mpsc::channel::<Work<S>>();
        let alive = self.alive.clone();
        let work = move || {
            for job in jobs {
                if catch_unwind(AssertUnwindSafe(|| job(&mut state))).is_err() {
                    tracing::error!("a transfer panicked, and its blocks count as missing");
                }
            }
            drop((state, alive));
        };
        let thread = thread::Builder::new().name(format!("infermem {role}")).spawn(work);
        self.threads.push(thread.map_err(|cause| Error::Thread(cause.into()))?);
        Ok(Queue(sender))
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.alive = None;
        match lock(&self.all_ended).recv_timeout(Self::JOIN_TIMEOUT) {
            Err(mpsc::RecvTimeoutError::Timeout) => tracing::warn!("a tier's thread is stuck"),
            _ => self.threads.drain(..).for_each(|thread| _ = thread.join()),
        }
    }
}

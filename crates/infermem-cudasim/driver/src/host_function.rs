//! Host functions, each on a thread of its own so that it may block.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use crate::call::{Call, IN_HOST_FUNCTION};
use crate::error::{INVALID_VALUE, OUT_OF_MEMORY, Result, UNKNOWN, failure, misuse};
use crate::schedule::{SyncPoint, Work};
use crate::state::{self, HOST_FUNCTION_RETURNED, State};
use crate::types::{CUcontext, CUhostFn, CUstream};

/// How long a function may stay busy before it is taken to be spinning on something.
const SPIN_LIMIT: Duration = Duration::from_millis(100);
/// How long the program must leave the driver alone before host functions run unasked.
const QUIET: Duration = Duration::from_millis(25);
/// After this many such periods they run even if the program keeps calling.
const MOST_PERIODS: u32 = 40;

// A function's phase is one of these, or while it runs the id of its thread.
const STARTING: i32 = 0;
const RETURNED: i32 = -1;
const LEFT_RUNNING: i32 = -2;

#[derive(Clone)]
pub struct HostFunction {
    function: unsafe extern "C" fn(*mut c_void),
    data: usize,
}

impl HostFunction {
    /// Starts the function, and watches until it returns (true) or blocks (false). One that blocks
    /// completes its operation itself later. Watching keeps the schedule independent of how soon
    /// the thread gets a core.
    pub fn start(self, stream: CUstream) -> Result<bool> {
        let phase = Arc::new(AtomicI32::new(STARTING));
        let shared = Arc::clone(&phase);
        let run = move || {
            IN_HOST_FUNCTION.set(true);
            // SAFETY: `gettid` has no requirements.
            shared.store(unsafe { libc::gettid() }, SeqCst);
            // SAFETY: whoever queued the function vouched for it and for its data.
            unsafe { (self.function)(self.data as *mut c_void) };
            if shared.swap(RETURNED, SeqCst) == LEFT_RUNNING {
                state::lock().complete_next(stream);
                HOST_FUNCTION_RETURNED.notify_all();
            }
        };
        let spawned = thread::Builder::new().name("cudasim-host".into()).spawn(run);
        spawned
            .map_err(|error| misuse(UNKNOWN, format!("no thread for a host function: {error}")))?;

        while phase.load(SeqCst) == STARTING {
            thread::yield_now();
        }
        let started = Instant::now();
        loop {
            let thread = phase.load(SeqCst);
            if thread == RETURNED {
                return Ok(true);
            }
            if is_asleep(thread) || started.elapsed() > SPIN_LIMIT {
                return Ok(phase.swap(LEFT_RUNNING, SeqCst) == RETURNED);
            }
            thread::yield_now();
        }
    }
}

fn is_asleep(thread: i32) -> bool {
    std::fs::read_to_string(format!("/proc/self/task/{thread}/stat"))
        .is_ok_and(|stat| stat.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with('S')))
}

impl State {
    /// Where the unfinished host functions of one context, or of all, end.
    pub fn host_functions(&self, context: Option<CUcontext>) -> Vec<SyncPoint> {
        self.last_of(|stream, work| {
            matches!(work, Work::Host(_) | Work::Running)
                && context.is_none_or(|c| c == stream.context)
        })
    }
}

impl Call {
    /// # Safety
    ///
    /// `function` can be called with `data` on another thread.
    pub unsafe fn launch_host_function(
        &mut self,
        stream: CUstream,
        function: CUhostFn,
        data: *mut c_void,
    ) -> Result {
        let stream = self.stream_for_work(stream)?;
        let function = function.ok_or_else(|| misuse(INVALID_VALUE, "the function is null"))?;
        self.watch_host_functions()?;
        self.submit(stream, Work::Host(HostFunction { function, data: data as usize }))
    }

    pub fn watch_host_functions(&mut self) -> Result {
        if !self.watched {
            let spawned = thread::Builder::new().name("cudasim-watch".into()).spawn(watch);
            spawned.map_err(|_| failure(OUT_OF_MEMORY))?;
            self.watched = true;
        }
        Ok(())
    }
}

/// A program may wait for a host function without calling the driver, so someone else must run it.
fn watch() {
    let (mut calls, mut periods) = (0, 0);
    loop {
        thread::sleep(QUIET);
        let mut state = state::lock();
        let pending = state.host_functions(None);
        if pending.is_empty() {
            state.watched = false;
            return;
        }
        periods += 1;
        if state.total_calls == calls || periods >= MOST_PERIODS {
            while state.step_towards(&pending) {}
            HOST_FUNCTION_RETURNED.notify_all();
            periods = 0;
        }
        calls = state.total_calls;
    }
}

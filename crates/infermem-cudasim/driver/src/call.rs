//! What happens on every call: counting, injected failures and the checks that all calls share.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{MutexGuard, PoisonError};
use std::time::Duration;

use crate::error::{NO_DEVICE, Result, UNKNOWN, failure, misuse, require};
use crate::state::{self, HOST_FUNCTION_RETURNED, State};
use crate::types::{CUgraph, CUresult};

// No destructors here: programs call the driver from their own destructors and at exit.
thread_local! {
    pub static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
    static THREAD: Cell<usize> = const { Cell::new(0) };
}

/// A driver call in progress.
pub struct Call {
    pub name: &'static str,
    pub thread: usize,
    /// The capture that the call's stream is in. A broken rule invalidates it.
    pub capture: Option<CUgraph>,
    /// Empty only inside `sleep`.
    state: Option<MutexGuard<'static, State>>,
}

/// Runs the body of an entry point.
pub fn enter(name: &'static str, since: i32, body: impl FnOnce(&mut Call) -> Result) -> CUresult {
    if THREAD.get() == 0 {
        THREAD.set(state::new_handle());
    }
    let mut call = Call { name, thread: THREAD.get(), capture: None, state: Some(state::lock()) };
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        call.admit(since)?;
        body(&mut call)
    }));
    let Err(fault) = outcome.unwrap_or_else(|_| Err(misuse(UNKNOWN, "the simulator panicked")))
    else {
        return 0;
    };
    if let Some(rule) = &fault.violation {
        call.violate(rule);
        if let Some(graph) = call.capture {
            call.invalidate(graph);
        }
    }
    fault.code
}

impl Call {
    fn admit(&mut self, since: i32) -> Result {
        let name = self.name;
        *self.calls.entry(name).or_default() += 1;
        self.total_calls += 1;
        require!(!IN_HOST_FUNCTION.get(), NOT_PERMITTED, "called from inside a host function");
        let version = self.version;
        require!(since <= version, NOT_SUPPORTED, "needs driver {since}, and this is {version}");
        if let Some(code) = self.injection.as_mut().and_then(|plan| plan.strikes(name)) {
            self.failed_calls.push(name);
            return Err(failure(code));
        }
        let works_before_init =
            name == "cuInit" || name == "cuDriverGetVersion" || name.starts_with("cuGet");
        if !self.initialized && !works_before_init {
            // Asking for the current context is how a library finds out whether CUDA is in use.
            let code =
                if self.device_count == 0 { NO_DEVICE } else { crate::error::NOT_INITIALIZED };
            let probing = name == "cuCtxGetCurrent";
            return Err(if probing {
                failure(code)
            } else {
                misuse(code, "cuInit has not succeeded")
            });
        }
        self.refuse_if_always_unsafe()
    }

    /// Records a broken rule. Used alone where the real driver would carry on without a word.
    pub fn violate(&mut self, rule: &str) {
        let name = self.name;
        self.record_violation(name, rule);
    }

    /// Lets go of the lock until a host function returns, or for `limit`.
    pub fn sleep(&mut self, limit: Duration) {
        self.state = self.state.take().map(|guard| {
            HOST_FUNCTION_RETURNED
                .wait_timeout(guard, limit)
                .unwrap_or_else(PoisonError::into_inner)
                .0
        });
    }
}

/// Whether an entry point takes the null stream as the thread's own, and not as the legacy one.
pub fn is_per_thread(name: &str) -> bool {
    name.ends_with("_ptsz") || name.ends_with("_ptds")
}

impl Deref for Call {
    type Target = State;

    fn deref(&self) -> &State {
        self.state.as_ref().expect("a call holds the lock")
    }
}

impl DerefMut for Call {
    fn deref_mut(&mut self) -> &mut State {
        self.state.as_mut().expect("a call holds the lock")
    }
}

/// Where a call puts a result. It is checked first, so that a refused call has no effect.
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn set(self, value: T) -> Result {
        // SAFETY: `out` was promised a pointer that can be written.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }
}

/// # Safety
///
/// `pointer` is null or can be written until the call returns.
pub unsafe fn out<T>(pointer: *mut T) -> Result<Out<T>> {
    require!(!pointer.is_null(), INVALID_VALUE, "the pointer for a result is null");
    Ok(Out(pointer))
}

/// # Safety
///
/// `pointer` is null or points to `count` values that last until the call returns.
pub unsafe fn array<'a, T>(pointer: *const T, count: usize) -> Result<&'a [T]> {
    require!(!pointer.is_null() && count > 0, INVALID_VALUE, "an argument is null or empty");
    // SAFETY: the caller promises `count` readable items, and the pointer is not null.
    Ok(unsafe { std::slice::from_raw_parts(pointer, count) })
}

/// An [`array()`] that may be empty.
///
/// # Safety
///
/// As for [`array()`].
pub unsafe fn list<'a, T>(pointer: *const T, count: usize) -> Result<&'a [T]> {
    // SAFETY: the caller promises `count` readable items, or null.
    if count == 0 { Ok(&[]) } else { unsafe { array(pointer, count) } }
}

//! A context that is kept alive, and what its streams share: captures, spare events and the copy
//! kernel.

use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::sys::CUstream_flags::CU_STREAM_NON_BLOCKING;

use super::driver::{Driver, Handle, OUT_OF_MEMORY, call, code_of, retry_once};
use super::gather::GatherKernel;
use super::raw_context::RawContext;
use super::recording::Captures;
use crate::backend::deferred;
use crate::{Result, lock};

/// The most unused events that a context keeps for each kind of [`Waiter`].
pub(super) const MAX_SPARE_EVENTS: usize = 256;

/// Who waits for an event.
#[derive(Clone, Copy)]
pub(super) enum Waiter {
    /// A thread may wait. It sleeps until the GPU wakes it, where by default it would spin.
    Thread,
    /// Only streams wait, so the GPU need not wake anybody.
    Stream,
}

/// The events that a context has made and is not using, by their [`Waiter`].
pub(super) struct SpareEvents([Mutex<Vec<Handle>>; 2]);

impl SpareEvents {
    fn new() -> Self {
        Self([(); 2].map(|()| Mutex::new(Vec::with_capacity(MAX_SPARE_EVENTS))))
    }

    fn take_all(&self) -> Vec<Handle> {
        self.0.iter().flat_map(|spares| std::mem::take(&mut *lock(spares))).collect()
    }

    pub(super) fn of(&self, waiter: Waiter) -> &Mutex<Vec<Handle>> {
        &self.0[waiter as usize]
    }
}

/// What keeps a context alive.
pub(super) enum ContextOwner {
    /// We have retained the primary context of this device.
    Primary(i32),
    /// The context is an engine's, and lives as long as this value.
    Engine(Box<dyn Send + Sync>),
}

pub(super) struct Context {
    pub(super) raw: RawContext,
    pub(super) captures: Captures,
    owner: Option<ContextOwner>,
    pub(super) spare_events: SpareEvents,
    /// The copy kernel: unset until a copy wants it, and then `None` if it cannot be loaded.
    pub(super) gather: OnceLock<Option<GatherKernel>>,
}

impl Context {
    pub(super) fn new(driver: Driver, handle: Handle, owner: ContextOwner) -> Arc<Self> {
        Arc::new(Self {
            raw: RawContext { driver, handle },
            captures: Captures::default(),
            owner: Some(owner),
            spare_events: SpareEvents::new(),
            gather: OnceLock::new(),
        })
    }

    /// A stream that does not wait for the legacy default stream.
    pub(super) fn create_stream(&self) -> Result<Handle> {
        let mut stream = 0;
        // SAFETY: the context is current.
        self.raw.enter(|driver| unsafe {
            call!(driver, cuStreamCreate(&mut stream, CU_STREAM_NON_BLOCKING as u32))
        })?;
        Ok(stream)
    }

    /// Loads the copy kernel. If that fails, the driver does all the copying, more slowly.
    ///
    /// Loading may wait for the whole GPU. So the caller holds no stream's lock, and at a moment when
    /// the wait might never end, or the GPU is full, the load is left for a later copy.
    pub(super) fn load_gather_kernel(&self) {
        if !deferred::may_block() {
            return;
        }
        let kernel = match GatherKernel::load(self.raw) {
            Err(error) if code_of(&error) == Some(OUT_OF_MEMORY) => {
                return tracing::debug!("the GPU has no room for the copy kernel yet");
            }
            Err(error) => {
                tracing::warn!(%error, "small copies will use no kernel");
                None
            }
            Ok(kernel) => Some(kernel),
        };
        if let Err(Some(spare)) = self.gather.set(kernel) {
            // SAFETY: another thread loaded the kernel first, so this copy has never been launched.
            unsafe { spare.unload(self.raw) };
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let (raw_context, owner) = (self.raw, self.owner.take());
        let (events, gather) = (self.spare_events.take_all(), self.gather.take().flatten());
        deferred::release(move || {
            if let Some(kernel) = gather {
                // SAFETY: every launch is done, as a stream keeps its context alive until then.
                unsafe { kernel.unload(raw_context) };
            }
            for event in events {
                // SAFETY: the event is ours, and nothing else has it.
                raw_context.clean_up(|driver| unsafe { call!(driver, cuEventDestroy_v2(event)) });
            }
            match owner {
                Some(ContextOwner::Primary(device)) => retry_once(|| {
                    let _relaxed = raw_context.driver.relax()?;
                    // SAFETY: this balances the retain in `CudaBackend::new`.
                    unsafe { call!(raw_context.driver, cuDevicePrimaryCtxRelease_v2(device)) }
                }),
                Some(ContextOwner::Engine(owner)) => raw_context.drop_engine_owned(owner),
                None => {}
            }
        });
    }
}

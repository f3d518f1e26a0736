//! Contexts, and each thread's stack of them.

use crate::call::Call;
use crate::error::{INVALID_CONTEXT, Result, misuse, require};
use crate::schedule::Role;
use crate::state::{State, new_handle};
use crate::types::*;

pub struct Context {
    pub device: CUdevice,
    /// How often a primary context is retained. `None` for one from `cuCtxCreate`.
    retains: Option<usize>,
    /// Whether a thread sleeps while it waits for a stream or the context. Otherwise it spins.
    pub sleeps: bool,
}

impl Context {
    fn new(device: CUdevice, flags: u32) -> Self {
        let sleeps = flags & CU_CTX_SCHED_MASK == CU_CTX_SCHED_BLOCKING_SYNC;
        Self { device, retains: None, sleeps }
    }
}

impl Call {
    fn stack(&mut self) -> &mut Vec<CUcontext> {
        let thread = self.thread;
        self.stacks.entry(thread).or_default()
    }

    /// The top of the thread's stack, whether or not it is alive, or null.
    pub fn top(&self) -> CUcontext {
        self.stacks.get(&self.thread).and_then(|stack| stack.last().copied()).unwrap_or(0)
    }

    /// The thread's current context, which must be alive.
    pub fn current(&self) -> Result<CUcontext> {
        let context = self.top();
        require!(context != 0, INVALID_CONTEXT, "the thread has no current context");
        let alive = self.contexts.contains_key(&context);
        require!(alive, CONTEXT_IS_DESTROYED, "the current context {context:#x} is destroyed");
        Ok(context)
    }

    /// A live context, where null means the current one.
    pub fn context(&self, context: CUcontext) -> Result<CUcontext> {
        if context == 0 {
            return self.current();
        }
        let alive = self.contexts.contains_key(&context);
        require!(alive, INVALID_CONTEXT, "{context:#x} is not a live context");
        Ok(context)
    }

    pub fn device_of(&self, context: CUcontext) -> Result<CUdevice> {
        Ok(self.contexts[&self.context(context)?].device)
    }

    pub fn retain_primary(&mut self, device: CUdevice) -> Result<CUcontext> {
        self.device(device)?;
        let handle = *self.primaries.entry(device).or_insert_with(new_handle);
        let context = self.contexts.entry(handle).or_insert_with(|| Context::new(device, 0));
        *context.retains.get_or_insert(0) += 1;
        Ok(handle)
    }

    pub fn is_primary_active(&self, device: CUdevice) -> Result<bool> {
        self.device(device)?;
        Ok(self.primaries.get(&device).is_some_and(|handle| self.contexts.contains_key(handle)))
    }

    pub fn release_primary(&mut self, device: CUdevice) -> Result {
        self.device(device)?;
        let handle = self.primaries.get(&device).copied().unwrap_or(0);
        if self.contexts.get(&handle).is_some_and(|context| context.retains == Some(1)) {
            // Another thread may retain it during this wait, so the count is read again after.
            self.synchronize_context(handle)?;
        }
        let Some(Context { retains: Some(retains), .. }) = self.contexts.get_mut(&handle) else {
            return Err(misuse(
                INVALID_CONTEXT,
                format!("device {device}'s context is not retained"),
            ));
        };
        *retains -= 1;
        if *retains == 0 {
            self.tear_down(handle);
        }
        Ok(())
    }

    pub fn create_context(
        &mut self,
        flags: u32,
        device: CUdevice,
        plain: bool,
    ) -> Result<CUcontext> {
        self.device(device)?;
        require!(flags & !CU_CTX_FLAGS_MASK == 0, INVALID_VALUE, "unknown flags {flags:#x}");
        require!(plain, NOT_SUPPORTED, "affinity and graphics parameters are not simulated");
        let handle = new_handle();
        self.contexts.insert(handle, Context::new(device, flags));
        self.stack().push(handle);
        Ok(handle)
    }

    pub fn destroy_context(&mut self, context: CUcontext) -> Result {
        require!(context != 0, INVALID_VALUE, "the context is null");
        let primary = self.contexts[&self.context(context)?].retains.is_some();
        require!(!primary, INVALID_CONTEXT, "a primary context is released, never destroyed");
        self.synchronize_context(context)?;
        self.tear_down(context);
        self.stack().pop_if(|top| *top == context);
        Ok(())
    }

    /// Destroys a context with all that it owns. That would hide leaks, so they are noted first.
    fn tear_down(&mut self, context: CUcontext) {
        let owned = owned_by(self, Some(context));
        self.abandoned.extend(owned);
        let regions = self.regions.iter().filter(|(_, region)| region.context == Some(context));
        for address in regions.map(|(&address, _)| address).collect::<Vec<_>>() {
            self.remove_region(address);
        }
        self.events.retain(|_, event| event.context != context);
        self.streams.retain(|_, stream| stream.context != context);
        self.captures.retain(|_, capture| capture.context != context);
        self.modules.retain(|_, module| module.context != context);
        self.functions.retain(|_, function| function.context != context);
        self.instances.retain(|_, instance| instance.context != context);
        self.contexts.remove(&context);
    }

    pub fn push_context(&mut self, context: CUcontext) -> Result {
        require!(context != 0, INVALID_VALUE, "the context is null");
        self.check_bindable(context)?;
        self.stack().push(context);
        Ok(())
    }

    pub fn pop_context(&mut self) -> Result<CUcontext> {
        self.stack()
            .pop()
            .ok_or_else(|| misuse(INVALID_CONTEXT, "the thread has no context to pop"))
    }

    pub fn set_context(&mut self, context: CUcontext) -> Result {
        if context != 0 {
            self.check_bindable(context)?;
        }
        self.stack().pop();
        self.stack().extend((context != 0).then_some(context));
        Ok(())
    }

    /// A released primary context may still be put back on a thread. Only using it fails.
    fn check_bindable(&self, context: CUcontext) -> Result {
        if !self.primaries.values().any(|&primary| primary == context) {
            self.context(context)?;
        }
        Ok(())
    }

    pub fn synchronize_context(&mut self, context: CUcontext) -> Result {
        let context = self.context(context)?;
        let tails = self.tails(|stream| stream.context == context);
        let sleeps = self.contexts[&context].sleeps;
        self.synchronize(&tails, sleeps)
    }
}

/// Report lines for the allocations and handles of one context, or of all.
pub fn owned_by(state: &State, owner: Option<CUcontext>) -> Vec<String> {
    let owned = |context| owner.is_none() || owner == context;
    let regions = state.regions.iter().filter(|(_, r)| owned(r.context) && !r.free_is_queued);
    let streams =
        state.streams.iter().filter(|(_, s)| owned(Some(s.context)) && s.role == Role::Created);
    let events = state.events.iter().filter(|(_, event)| owned(Some(event.context)));
    let modules = state.modules.iter().filter(|(_, module)| owned(Some(module.context)));
    let instances = state.instances.iter().filter(|(_, instance)| owned(Some(instance.context)));
    regions
        .map(|(address, region)| format!("{:?} {address} {}", region.kind, region.bytes))
        .chain(streams.map(|(handle, _)| format!("Stream {handle} 0")))
        .chain(events.map(|(handle, _)| format!("Event {handle} 0")))
        .chain(modules.map(|(handle, _)| format!("Module {handle} 0")))
        .chain(instances.map(|(handle, _)| format!("GraphInstance {handle} 0")))
        .collect()
}

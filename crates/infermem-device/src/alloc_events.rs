//! Handlers that see allocations and frees, after UCX's memory hooks.

use std::cell::Cell;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, RwLock};

use crate::{Allocation, MemoryType, lock};

/// Whether memory came or went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AllocEventKind {
    /// Memory has been allocated.
    Alloc,
    /// Memory is about to be freed.
    Free,
}

/// Which events a handler wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AllocEventFilter {
    /// Allocations only.
    Alloc,
    /// Frees only.
    Free,
    /// Allocations and frees.
    Both,
}

/// An allocation or a free. The plain fields follow UCX, and `allocation` is the full record.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AllocEvent {
    /// Whether memory came or went.
    pub kind: AllocEventKind,
    /// The address of the first byte.
    pub address: usize,
    /// The bytes asked for: width × height for a pitched allocation.
    pub size_bytes: usize,
    /// Where the memory lives, except that managed memory is freed as ordinary memory.
    pub memory_type: MemoryType,
    /// The record of the allocation, with its true type and the bytes really reserved.
    pub allocation: Allocation,
}

struct Handler {
    filter: AllocEventFilter,
    priority: i32,
    is_registered: AtomicBool,
    /// Shared during each call, so that unregistering can wait for calls on other threads.
    calls: RwLock<()>,
    function: Box<dyn Fn(&AllocEvent) + Send + Sync>,
}

/// Copied on write, so that handlers run with no lock on the list.
type Handlers = Mutex<Arc<Vec<Arc<Handler>>>>;

thread_local! {
    static IS_IN_HANDLER: Cell<bool> = const { Cell::new(false) };
}

/// A list of handlers for allocation events.
///
/// A handler runs on the thread that allocates or frees. It may register, unregister, allocate
/// and free, but what it allocates or frees gives no events. Its panic is caught and logged.
///
/// ```
/// use infermem_device::{AllocEventFilter, Device};
///
/// let device = Device::host();
/// let (sender, sizes) = std::sync::mpsc::channel();
/// let handler = device.alloc_events().register(AllocEventFilter::Alloc, 0, move |event| {
///     sender.send(event.size_bytes).unwrap();
/// });
/// device.alloc(64, "seen")?;
/// handler.unregister();
/// device.alloc(128, "unseen")?;
/// assert_eq!(Vec::from_iter(sizes), [64]);
/// # Ok::<_, infermem_device::Error>(())
/// ```
#[derive(Default)]
pub struct AllocEvents {
    handlers: Arc<Handlers>,
}

impl AllocEvents {
    /// An empty list, for memory that no [`Device`](crate::Device) allocates. An engine's own
    /// allocator can report through it, to the same handlers.
    ///
    /// ```
    /// use infermem_device::{AllocEventFilter, AllocEvents, Allocation, MemoryType};
    ///
    /// let (events, (sender, sizes)) = (AllocEvents::new(), std::sync::mpsc::channel());
    /// let _handler = events.register(AllocEventFilter::Free, 0, move |event| {
    ///     sender.send(event.size_bytes).unwrap();
    /// });
    ///
    /// let scratch = vec![0u8; 64];
    /// let record = Allocation::new(scratch.as_ptr().addr(), 64, MemoryType::Host, "scratch");
    /// events.emit_alloc(&record);
    /// events.emit_free(&record);
    /// drop(scratch);
    /// assert_eq!(sizes.try_recv(), Ok(64));
    /// ```
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a handler. Lower priorities run first, and ties run in the order of registration.
    pub fn register(
        &self,
        filter: AllocEventFilter,
        priority: i32,
        function: impl Fn(&AllocEvent) + Send + Sync + 'static,
    ) -> Registration {
        let handler = Arc::new(Handler {
            filter,
            priority,
            is_registered: AtomicBool::new(true),
            calls: RwLock::new(()),
            function: Box::new(function),
        });
        let mut handlers = lock(&self.handlers);
        let place = handlers.partition_point(|other| other.priority <= priority);
        Arc::make_mut(&mut handlers).insert(place, Arc::clone(&handler));
        Registration { handlers: Arc::clone(&self.handlers), handler }
    }

    /// Tells the handlers that `allocation` has been made. They have run by the time this returns.
    ///
    /// Nothing is checked or recorded: the caller pairs each call with one of
    /// [`emit_free`](Self::emit_free). A device reports its own allocations.
    pub fn emit_alloc(&self, allocation: &Allocation) {
        self.emit(AllocEventKind::Alloc, allocation.memory_type, allocation);
    }

    /// Tells the handlers that `allocation` is about to be freed. Call it while the memory is still
    /// there, since a handler may have to unregister it from a network card or the like.
    pub fn emit_free(&self, allocation: &Allocation) {
        let memory_type = match allocation.memory_type {
            MemoryType::HostManaged => MemoryType::Host,
            MemoryType::CudaManaged => MemoryType::Cuda,
            MemoryType::DeviceManaged => MemoryType::Device,
            other => other,
        };
        self.emit(AllocEventKind::Free, memory_type, allocation);
    }

    fn emit(&self, kind: AllocEventKind, memory_type: MemoryType, allocation: &Allocation) {
        let handlers = Arc::clone(&lock(&self.handlers));
        if handlers.is_empty() || IS_IN_HANDLER.replace(true) {
            return;
        }
        let Allocation { address, size_bytes, .. } = *allocation;
        let allocation = allocation.clone();
        let event = AllocEvent { kind, address, size_bytes, memory_type, allocation };
        let unwanted = match kind {
            AllocEventKind::Alloc => AllocEventFilter::Free,
            AllocEventKind::Free => AllocEventFilter::Alloc,
        };
        for handler in handlers.iter().filter(|handler| handler.filter != unwanted) {
            let _call = handler.calls.read();
            if handler.is_registered.load(SeqCst)
                && catch_unwind(AssertUnwindSafe(|| (handler.function)(&event))).is_err()
            {
                tracing::error!(?event, "an allocation event handler panicked");
            }
        }
        IS_IN_HANDLER.set(false);
    }
}

impl fmt::Debug for AllocEvents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AllocEvents").field("num_handlers", &lock(&self.handlers).len()).finish()
    }
}

/// Keeps a handler registered until it is dropped.
#[must_use = "the handler is unregistered as soon as this is dropped"]
pub struct Registration {
    handlers: Arc<Handlers>,
    handler: Arc<Handler>,
}

impl Registration {
    /// Removes the handler, as dropping does. It is not called again. Unless this is called from a
    /// handler, it also waits for calls in progress on other threads.
    pub fn unregister(self) {}
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.handler.is_registered.store(false, SeqCst);
        Arc::make_mut(&mut lock(&self.handlers)).retain(|other| !Arc::ptr_eq(other, &self.handler));
        if !IS_IN_HANDLER.get() {
            drop(self.handler.calls.write());
        }
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Handler { filter, priority, .. } = &*self.handler;
        f.debug_struct("Registration").field("filter", filter).field("priority", priority).finish()
    }
}

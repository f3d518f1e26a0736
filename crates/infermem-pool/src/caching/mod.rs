//! A thread-safe, stream-ordered caching allocator.
//!
//! ```
//! use infermem_device::{Device, StreamMode};
//! use infermem_pool::caching::CachingAllocator;
//!
//! let device = Device::host();
//! let stream = device.stream(StreamMode::Inline)?;
//! let allocator = CachingAllocator::builder(&device).limit_bytes(64 << 20).build()?;
//!
//! let logits = allocator.alloc(&stream, 4096, "logits")?;
//! let address = logits.address();
//! drop(logits);
//! assert_eq!(allocator.alloc(&stream, 1024, "scores")?.address(), address);
//!
//! allocator.trim()?;
//! assert_eq!(allocator.stats().reserved_bytes, 0);
//! # Ok::<_, Box<dyn std::error::Error>>(())
//! ```
//!
//! **Reused memory is not zeroed.** It holds whatever its last user left there.

mod arena;
mod builder;
mod checker;
mod drop_guard;
mod error;
mod heap;
mod idle;
mod mappings;
mod order;
mod ranges;
mod report;
mod state;
mod uses;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use infermem_device::{Buffer, Device, Event, Stream, StreamMode};

pub use self::arena::{Arena, Footprint, Routing};
pub use self::builder::CachingAllocatorBuilder;
pub use self::checker::{Corruption, CorruptionKind, POISON};
pub use self::error::{Error, Result};
pub use self::report::{LiveBuffer, Snapshot, Stats};
use self::state::{Placement, State};

/// Hands out [`Buffer`]s from memory that it keeps. Clones are the same allocator.
///
/// A buffer's range is free once its last clone, slice and queued operation are gone. Work launched
/// on a raw stream handle holds no buffer, so a free range counts as in use by the stream that it
/// was allocated on, and by those given to [`record_stream`](Self::record_stream). Such a stream
/// can reuse it at once, and any other only after an event.
///
/// Buffers may be dropped anywhere, which never calls the driver while the allocator lives. Host
/// functions and handlers of allocation events must not call the allocator: it may be waiting for
/// them. Buffers that outlive it stay valid, and are then as those of [`Device::alloc`].
#[derive(Clone)]
pub struct CachingAllocator {
    device: Device,
    state: Arc<Mutex<State>>,
}

impl CachingAllocator {
    /// An allocator with the default settings. It takes no memory yet.
    pub fn new(device: &Device) -> Result<Self> {
        Self::builder(device).build()
    }

    /// Starts to describe an allocator.
    pub fn builder(device: &Device) -> CachingAllocatorBuilder {
        CachingAllocatorBuilder::new(device)
    }

    /// The device whose memory it hands out.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Allocates a buffer for work on `stream`, aligned to 256 bytes and **not zeroed**.
    ///
    /// Earlier work on `stream` may still use the bytes, so another stream must first wait for an
    /// event recorded after this call.
    ///
    /// When memory is short, or 64 free ranges in a row are in use by other streams, `stream` is made
    /// to wait for another whose range it takes over. If that is not enough, the call waits for the
    /// streams, gives back the cache and tries again.
    ///
    /// While `stream` is being captured, the buffer comes from the [`Arena`] that is open for it.
    pub fn alloc(&self, stream: &Stream, len_bytes: usize, label: &str) -> Result<Buffer> {
        self.check_stream(stream)?;
        if len_bytes == 0 {
            return Ok(self.device.alloc(0, label)?);
        }
        for placement in [Placement::Ready, Placement::Any] {
            if let Some(buffer) = self.place(stream, len_bytes, label, placement)? {
                return Ok(buffer);
            }
        }
        self.wait_for_streams()?;
        self.state().stats.num_retries += 1;
        // The best fit may be a hole with no pages, while a worse one has them.
        for placement in [Placement::Any, Placement::Cached] {
            if let Some(buffer) = self.place(stream, len_bytes, label, placement)? {
                return Ok(buffer);
            }
        }
        self.state().trim()?;
        self.place(stream, len_bytes, label, Placement::Any)?.ok_or_else(|| {
            let snapshot = self.snapshot();
            Error::OutOfMemory {
                label: label.into(),
                requested_bytes: len_bytes,
                live_bytes: snapshot.stats.live_bytes,
                cached_bytes: snapshot.stats.cached_bytes,
                largest_free_bytes: snapshot.largest_free_bytes(),
            }
        })
    }

    /// Says that raw work on `stream` uses `buffer`, or the buffer that it is a slice of. Its range
    /// is then reused only after all that `stream` was given before the buffer was dropped.
    ///
    /// The operations of [`Stream`] hold their buffers, and need no such call.
    pub fn record_stream(&self, buffer: &Buffer, stream: &Stream) -> Result<()> {
        self.check_stream(stream)?;
        stream.check_buffer(buffer)?;
        if buffer.allocation().size_bytes == 0 {
            return Ok(());
        }
        self.state().record_stream(buffer, stream)
    }

    /// Waits for the streams, gives the device every page or segment that no buffer uses, and
    /// returns how many bytes that was.
    pub fn trim(&self) -> Result<usize> {
        self.wait_for_streams()?;
        self.state().trim()
    }

    /// A new, empty arena for the graphs that are captured with this allocator.
    pub fn arena(&self) -> Result<Arena> {
        let heap = self.state().new_heap()?;
        Ok(Arena::new(self, heap))
    }

    /// Its counters, which leave out its arenas.
    pub fn stats(&self) -> Stats {
        self.state().stats()
    }

    /// Every live buffer and cached range.
    pub fn snapshot(&self) -> Snapshot {
        self.state().snapshot()
    }

    /// In [checking mode](CachingAllocatorBuilder::checking), waits for the streams, looks at every canary and all
    /// freed memory, and fails with the damage found since the last call.
    pub fn check(&self) -> Result<()> {
        self.wait_for_streams()?;
        self.state().check()
    }

    fn place(
        &self,
        stream: &Stream,
        len_bytes: usize,
        label: &str,
        placement: Placement,
    ) -> Result<Option<Buffer>> {
        let placed = self.state().place(stream, len_bytes, label, placement)?;
        let Some((buffer, fences)) = placed else { return Ok(None) };
        // An inline stream waits in this call, so the lock must be free.
        let wait = |(_, event): &(Stream, Event)| match stream.mode() {
            StreamMode::Inline => order::is_over(event.synchronize().map(|()| true)).map(drop),
            _ => stream.wait(event),
        };
        if let Err(error) = fences.iter().try_for_each(wait) {
            // The range goes back, and must still count as in use by the streams that it came from.
            fences.iter().try_for_each(|(other, _)| self.record_stream(&buffer, other))?;
            return Err(error.into());
        }
        Ok(Some(buffer))
    }

    /// Waits through events and not `synchronize`, which leaves a stream's failure for its owner to
    /// collect.
    fn wait_for_streams(&self) -> Result<()> {
        let streams = self.state().streams();
        for stream in streams {
            match wait_for(&stream) {
                // A capturing stream can record no event, so its ranges stay pending.
                Err(_) if stream.is_capturing() => {}
                outcome => outcome?,
            }
        }
        // The streams' work has only now dropped its buffers. Even on an idle stream, the events
        // that release those ranges take a moment.
        let events = self.state().fence()?;
        for event in events {
            order::is_over(event.synchronize().map(|()| true))?;
        }
        Ok(())
    }

    fn check_stream(&self, stream: &Stream) -> Result<()> {
        if *stream.device() == self.device { Ok(()) } else { Err(Error::ForeignStream) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        state.free_dropped();
        state
    }
}

impl fmt::Debug for CachingAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CachingAllocator").field("device", &self.device).finish_non_exhaustive()
    }
}

fn wait_for(stream: &Stream) -> Result<()> {
    Ok(order::is_over(stream.record()?.synchronize().map(|()| true)).map(drop)?)
}

/// Ignores poisoning, since `Drop` must not panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! Buffers that report the end of their last user.

#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};

use infermem_device::{Buffer, Result};

use super::lock;

/// What keeps a range from being reused.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Holder {
    Buffer,
    Graph,
}

/// The addresses whose holders are gone. Nothing else is done under this lock, so a buffer can be
/// dropped anywhere, even inside the allocator.
pub(super) type Returns = Arc<Mutex<Vec<(usize, Holder)>>>;

pub(super) struct Lease {
    // First, so that the memory can be unmapped by the time its return is seen.
    _memory: Buffer,
    _notice: Notice,
}

impl Lease {
    pub(super) fn new(memory: Buffer, holder: Holder, returns: &Returns) -> Self {
        let _notice = Notice((memory.address(), holder), Arc::clone(returns));
        Self { _memory: memory, _notice }
    }
}

struct Notice((usize, Holder), Returns);

impl Drop for Notice {
    fn drop(&mut self) {
        lock(&self.1).push(self.0);
    }
}

/// `memory` as an allocation of its own, with its own label and claims: work on two such buffers
/// need not take turns, as it would on two slices.
///
/// # Safety
///
/// Nothing else reaches the bytes of `memory` until its address appears in `returns`.
pub(super) unsafe fn lend(memory: Buffer, label: &str, returns: &Returns) -> Result<Buffer> {
    let (device, memory_type) = (memory.device().clone(), memory.memory_type());
    let (address, len_bytes) = (memory.address(), memory.len_bytes());
    let lease = Lease::new(memory, Holder::Buffer, returns);
    // SAFETY: the device initialised the memory, and the lease keeps it alive. The caller keeps
    // everything else away from it.
    unsafe { device.adopt(address, len_bytes, memory_type, label, lease) }
}

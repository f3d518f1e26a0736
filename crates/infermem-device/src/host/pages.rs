//! Virtual memory on the host: inaccessible mappings, whose pages are replaced one at a time.

use std::sync::Arc;
use std::{io, ptr};

use super::memory::mapped;
use crate::backend::host_memory;
use crate::{Error, Result};

/// The size of a GPU's page and of a huge page, and a multiple of every system's page size.
pub(super) const PAGE_BYTES: usize = 2 << 20;

pub(super) fn reserve(len_bytes: usize) -> Result<usize> {
    let padded_bytes = len_bytes.saturating_add(PAGE_BYTES);
    // SAFETY: a new mapping at an address of the system's choice disturbs nothing.
    let start = unsafe { anonymous(0, padded_bytes, libc::PROT_NONE, 0) }.map_err(|cause| {
        Error::Backend { operation: "reserving addresses", cause: Arc::new(cause) }
    })?;
    let address = start.next_multiple_of(PAGE_BYTES);
    // SAFETY: both ranges are whole pages of the new mapping, outside the part that is kept.
    unsafe {
        mapped::unmap(start, address - start);
        mapped::unmap(address + len_bytes, start + PAGE_BYTES - address);
    }
    Ok(address)
}

/// # Safety
///
/// `address` starts a page that is reserved and not in use.
pub(super) unsafe fn map(address: usize) -> Result<()> {
    // SAFETY: the caller promises that the page is reserved and unused, so replacing it harms
    // nothing.
    unsafe { anonymous(address, PAGE_BYTES, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_FIXED) }
        .map_err(|_| host_memory::out_of_memory(PAGE_BYTES))?;
    #[cfg(target_os = "linux")]
    // SAFETY: the page is ours, and this advice does not change its contents.
    unsafe {
        libc::madvise(ptr::with_exposed_provenance_mut(address), PAGE_BYTES, libc::MADV_HUGEPAGE);
    }
    Ok(())
}

/// # Safety
///
/// As for `map`.
pub(super) unsafe fn unmap(address: usize) {
    // SAFETY: as in `map`. Replacing the page frees its memory and keeps its addresses reserved.
    if let Err(error) = unsafe { anonymous(address, PAGE_BYTES, libc::PROT_NONE, libc::MAP_FIXED) }
    {
        tracing::warn!(%error, "a page of host memory could not be unmapped");
    }
}

/// # Safety
///
/// With `MAP_FIXED`, the range is the caller's own and is not in use.
unsafe fn anonymous(
    address: usize,
    len_bytes: usize,
    access: i32,
    flags: i32,
) -> io::Result<usize> {
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    let wanted = ptr::with_exposed_provenance_mut(address);
    // SAFETY: the mapping is anonymous, and the caller vouches for any range that it replaces.
    match unsafe { libc::mmap(wanted, len_bytes, access, flags, -1, 0) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        start => Ok(start.expose_provenance()),
    }
}

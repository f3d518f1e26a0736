//! Zeroed, aligned host memory: from the heap when small, mapped when large.

use std::alloc::{self, Layout};
use std::ptr;

use crate::backend::host_memory;
use crate::{ALIGNMENT_BYTES, Error, Result};

/// From this size on, memory is mapped, so that zeroing it touches nothing.
#[cfg(unix)]
const MAPPED_FROM_BYTES: usize = 256 << 10;

/// Returns the address and the bytes reserved.
pub(super) fn allocate(len_bytes: usize) -> Result<(usize, usize)> {
    // With overcommit, the system would accept sizes that could only end with the process killed.
    let capacity_bytes = host_memory::capacity_bytes();
    if len_bytes > capacity_bytes {
        return Err(Error::TooLarge { requested_bytes: len_bytes, capacity_bytes });
    }
    let padded_bytes = len_bytes.max(1).next_multiple_of(ALIGNMENT_BYTES);
    #[cfg(unix)]
    if padded_bytes >= MAPPED_FROM_BYTES {
        return mapped::allocate(padded_bytes).ok_or_else(|| host_memory::out_of_memory(len_bytes));
    }
    let layout = Layout::from_size_align(padded_bytes, ALIGNMENT_BYTES);
    // SAFETY: the size is not zero.
    match layout.map(|layout| unsafe { alloc::alloc_zeroed(layout) }) {
        Ok(start) if !start.is_null() => Ok((start.expose_provenance(), padded_bytes)),
        _ => Err(host_memory::out_of_memory(len_bytes)),
    }
}

/// # Safety
///
/// The arguments are what `allocate` returned, and the memory is never used again.
pub(super) unsafe fn free(address: usize, reserved_bytes: usize) {
    #[cfg(unix)]
    if reserved_bytes >= MAPPED_FROM_BYTES {
        // SAFETY: `allocate` maps every size this large, and returned exactly this range.
        return unsafe { mapped::unmap(address, reserved_bytes) };
    }
    // SAFETY: `allocate` took a size this small from the heap, with this layout.
    unsafe {
        let layout = Layout::from_size_align_unchecked(reserved_bytes, ALIGNMENT_BYTES);
        alloc::dealloc(ptr::with_exposed_provenance_mut(address), layout);
    }
}

#[cfg(unix)]
pub(super) mod mapped {
    use std::ptr;

    const HUGE_PAGE_BYTES: usize = 2 << 20;

    pub(super) fn allocate(len_bytes: usize) -> Option<(usize, usize)> {
        // SAFETY: `sysconf` has no preconditions.
        let page_bytes = usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).ok()?;
        let kept_bytes = len_bytes.checked_next_multiple_of(page_bytes)?;
        // Huge pages back only aligned ranges, so map some slack and trim it to such a start.
        let wants_huge_pages = cfg!(target_os = "linux") && kept_bytes >= HUGE_PAGE_BYTES;
        let align_bytes =
            if wants_huge_pages { HUGE_PAGE_BYTES.max(page_bytes) } else { page_bytes };
        let mapped_bytes = kept_bytes.checked_add(align_bytes - page_bytes)?;

        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping at an address of the system's choice disturbs nothing.
        let mapping =
            unsafe { libc::mmap(ptr::null_mut(), mapped_bytes, protection, flags, -1, 0) };
        if mapping == libc::MAP_FAILED {
            return None;
        }
        let start = mapping.expose_provenance();
        let address = start.next_multiple_of(align_bytes);
        // SAFETY: both ranges are whole pages of the new mapping, outside the part that is kept.
        unsafe {
            unmap(start, address - start);
            unmap(address + kept_bytes, start + mapped_bytes - (address + kept_bytes));
        }
        #[cfg(target_os = "linux")]
        if wants_huge_pages {
            // SAFETY: the range is ours, and this advice does not change its contents. A kernel
            // without huge pages refuses, which only costs speed.
            unsafe { libc::madvise(mapping.with_addr(address), kept_bytes, libc::MADV_HUGEPAGE) };
        }
        Some((address, kept_bytes))
    }

    /// # Safety
    ///
    /// The range is whole pages that this back end mapped, and is never used again.
    pub(in crate::host) unsafe fn unmap(address: usize, len_bytes: usize) {
        let start = ptr::with_exposed_provenance_mut(address);
        // SAFETY: the caller passes pages that we mapped, and that nothing uses again.
        if len_bytes > 0 && unsafe { libc::munmap(start, len_bytes) } != 0 {
            let error = std::io::Error::last_os_error();
            tracing::warn!(%error, len_bytes, "host memory could not be unmapped");
        }
    }
}

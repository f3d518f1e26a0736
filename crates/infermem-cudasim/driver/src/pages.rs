//! Address space and memory from the operating system.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::LazyLock;

use libc::{
    MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, PROT_NONE, PROT_READ,
    PROT_WRITE,
};

use crate::error::{OUT_OF_MEMORY, Result, failure};

/// A multiple of every page size in use.
pub const PAGE: usize = 64 << 10;
/// How many different stretches of garbage there are to choose from.
pub const GARBAGE_VARIANTS: usize = 32;
const WINDOW: usize = 4 << 20;
const UNBACKED: i32 = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

/// A file of non-zero noise. Mapping it copy-on-write fills any amount of memory at no cost.
static GARBAGE: LazyLock<Option<File>> = LazyLock::new(|| {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"cudasim-garbage".as_ptr(), libc::MFD_CLOEXEC) };
    // SAFETY: the descriptor is new, so nothing else owns it.
    let mut file = (descriptor >= 0).then(|| unsafe { File::from_raw_fd(descriptor) })?;
    let mut random = fastrand::Rng::with_seed(0);
    // A prime length, so that no two pages are alike.
    let tile: Vec<u8> = (0..16_381).map(|_| random.u8(1..)).collect();
    let tiles = (WINDOW + GARBAGE_VARIANTS * PAGE).div_ceil(tile.len());
    file.write_all(&tile.repeat(tiles)).ok()?;
    Some(file)
});

/// A range of addresses that this value owns.
pub struct Pages {
    start: usize,
    bytes: usize,
}

impl Pages {
    /// Addresses that fault when touched, with a page to spare so that no two ranges are adjacent.
    pub fn forbidden(bytes: usize) -> Result<Self> {
        let bytes = bytes.checked_add(2 * PAGE).ok_or(failure(OUT_OF_MEMORY))? / PAGE * PAGE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), bytes, PROT_NONE, UNBACKED, -1, 0) };
        if start == MAP_FAILED {
            Err(failure(OUT_OF_MEMORY))
        } else {
            Ok(Self { start: start as usize, bytes })
        }
    }

    /// Memory that holds one of the variants of garbage.
    pub fn garbage(bytes: usize, variant: usize) -> Result<Self> {
        let mut pages = Self::forbidden(bytes)?;
        pages.fill_with_garbage(bytes, variant)?;
        Ok(pages)
    }

    /// Replaces the first `bytes`.
    pub fn fill_with_garbage(&mut self, bytes: usize, variant: usize) -> Result {
        assert!(bytes <= self.bytes);
        let file = GARBAGE.as_ref().ok_or(failure(OUT_OF_MEMORY))?.as_raw_fd();
        for offset in (0..bytes).step_by(WINDOW) {
            let (at, length) = ((self.start + offset) as *mut _, WINDOW.min(bytes - offset));
            let (access, flags) = (PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE);
            let from = ((variant + offset / WINDOW) % GARBAGE_VARIANTS * PAGE) as libc::off_t;
            // SAFETY: this replaces only a part of the range that `self` owns.
            if unsafe { libc::mmap(at, length, access, flags, file, from) } == MAP_FAILED {
                return Err(failure(OUT_OF_MEMORY));
            }
        }
        Ok(())
    }

    /// Gives the memory back and keeps the addresses, which then fault.
    pub fn forbid(&mut self) {
        // SAFETY: this replaces only the range that `self` owns.
        unsafe {
            libc::mmap(self.start as *mut _, self.bytes, PROT_NONE, UNBACKED | MAP_FIXED, -1, 0)
        };
    }

    pub fn start(&self) -> usize {
        self.start
    }

    pub fn overlaps(&self, address: usize, bytes: usize) -> bool {
        address < self.start + self.bytes && self.start < address.saturating_add(bytes)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: `self` owns the range.
        unsafe { libc::munmap(self.start as *mut _, self.bytes) };
    }
}

/// Zeroes bytes. A long range gets fresh pages instead, which take no time and no memory.
///
/// # Safety
///
/// The bytes are inside a [`Pages`], and can be written.
pub unsafe fn zero(address: usize, bytes: usize) {
    let (start, end) = (address.next_multiple_of(PAGE), (address + bytes) / PAGE * PAGE);
    // SAFETY: the caller owns the range. Only whole pages inside the range are replaced.
    unsafe {
        let (access, flags) = (PROT_READ | PROT_WRITE, UNBACKED | MAP_FIXED);
        if bytes < WINDOW / 4
            || libc::mmap(start as *mut _, end - start, access, flags, -1, 0) == MAP_FAILED
        {
            return (address as *mut u8).write_bytes(0, bytes);
        }
        (address as *mut u8).write_bytes(0, start - address);
        (end as *mut u8).write_bytes(0, address + bytes - end);
    }
}

/// Whether the process has something mapped all through a range.
pub fn is_mapped(address: usize, bytes: usize) -> bool {
    // SAFETY: neither call touches memory, and `msync` fails on a range with holes.
    unsafe {
        let slack = address % libc::sysconf(libc::_SC_PAGESIZE) as usize;
        libc::msync((address - slack) as *mut _, bytes + slack, libc::MS_ASYNC) == 0
    }
}

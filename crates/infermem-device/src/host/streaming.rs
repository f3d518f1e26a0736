//! Copies with streaming (non-temporal) stores, which bypass the CPU's caches.
//!
//! An ordinary store first reads its cache line from memory. `memcpy` avoids that for one large
//! copy, but cannot tell that a small one is among thousands.

use std::ops::Range;

use smallvec::SmallVec;

/// The most copies that share a fence.
const COPIES_PER_FENCE: usize = 16;

/// Makes streaming copies. A store fence must come before their bytes are touched again, and takes
/// as long as copying 2 KiB. So several copies share one, and dropping this issues the last.
#[derive(Default)]
pub(super) struct Streamer {
    /// The addresses written since the last fence.
    unfenced: SmallVec<[Range<usize>; COPIES_PER_FENCE]>,
}

impl Streamer {
    /// Issues a fence if the `len_bytes` at either address have been streamed to since the last one.
    pub(super) fn prepare(&mut self, starts: [usize; 2], len_bytes: usize) {
        let is_touched = |span: &Range<usize>| {
            starts.iter().any(|&start| start < span.end && span.start < start + len_bytes)
        };
        if self.unfenced.len() == COPIES_PER_FENCE || self.unfenced.iter().any(is_touched) {
            self.fence();
        }
    }

    /// As `copy_from_slice`, for bytes that will not be read soon.
    ///
    /// # Safety
    ///
    /// Until this is dropped, `dst` is used only by this thread, and after [`prepare`](Self::prepare).
    pub(super) unsafe fn copy(&mut self, src: &[u8], dst: &mut [u8]) {
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        if is_x86_feature_detected!("avx") {
            self.unfenced.push(dst.as_ptr().addr()..dst.as_ptr().addr() + dst.len());
            // SAFETY: the CPU has AVX, and a fence comes before the next use of `dst`.
            return unsafe { copy_with_avx(src, dst) };
        }
        dst.copy_from_slice(src);
    }

    fn fence(&mut self) {
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        if !self.unfenced.is_empty() {
            // SAFETY: every x86-64 has SSE.
            unsafe { std::arch::x86_64::_mm_sfence() };
        }
        self.unfenced.clear();
    }
}

impl Drop for Streamer {
    fn drop(&mut self) {
        self.fence();
    }
}

/// # Safety
///
/// This thread makes a fence before `dst` is used again.
#[cfg(all(target_arch = "x86_64", not(miri)))]
#[target_feature(enable = "avx")]
unsafe fn copy_with_avx(src: &[u8], dst: &mut [u8]) {
    use std::arch::x86_64::{_mm256_loadu_si256, _mm256_stream_si256};

    #[repr(C, align(64))]
    struct Line([[u8; 32]; 2]);

    // SAFETY: a line is plain bytes.
    let (head, lines, tail) = unsafe { dst.align_to_mut::<Line>() };
    let (src_head, rest) = src.split_at(head.len());
    let (src_lines, src_tail) = rest.split_at(size_of_val(lines));
    head.copy_from_slice(src_head);
    tail.copy_from_slice(src_tail);
    for (line, from) in lines.iter_mut().zip(src_lines.as_chunks::<64>().0) {
        for (to, from) in line.0.iter_mut().zip(from.as_chunks::<32>().0) {
            // SAFETY: both are 32 bytes. `to` is aligned to that, and the caller makes the fence.
            unsafe {
                _mm256_stream_si256(
                    to.as_mut_ptr().cast(),
                    _mm256_loadu_si256(from.as_ptr().cast()),
                );
            }
        }
    }
}

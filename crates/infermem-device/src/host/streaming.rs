//! Copies that go past the CPU's caches.
//!
//! An ordinary store first reads its line from memory. `memcpy` avoids that for one large copy, but
//! cannot tell that a small one is among thousands.

/// As `copy_from_slice`, for bytes that will not be read soon.
pub(super) fn copy(src: &[u8], dst: &mut [u8]) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    if is_x86_feature_detected!("avx") {
        // SAFETY: the CPU has AVX.
        return unsafe { copy_with_avx(src, dst) };
    }
    dst.copy_from_slice(src);
}

#[cfg(all(target_arch = "x86_64", not(miri)))]
#[target_feature(enable = "avx")]
fn copy_with_avx(src: &[u8], dst: &mut [u8]) {
    use std::arch::x86_64::{_mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};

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
            // SAFETY: both are 32 bytes. `to` is aligned to that, and is borrowed until the fence.
            unsafe {
                _mm256_stream_si256(
                    to.as_mut_ptr().cast(),
                    _mm256_loadu_si256(from.as_ptr().cast()),
                );
            }
        }
    }
    _mm_sfence();
}

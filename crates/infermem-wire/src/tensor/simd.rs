//! Vector instructions: SSE2 on x86-64, and portable code elsewhere.

pub(super) use self::native::{prefetch, stream_lines};
#[cfg(not(all(target_arch = "x86_64", target_feature = "sse2")))]
use self::portable as native;
#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
use self::sse2 as native;

pub(super) const VECTOR_BYTES: usize = 16;

pub(super) const CACHE_LINE_BYTES: usize = 64;

pub(super) type Vector = [u8; VECTOR_BYTES];

/// Transposes a matrix of `SIZE`-byte elements that fills the first `num_vectors`, an even number,
/// and whose `num_rows` is a power of two.
///
/// Interleaving the first half of the elements with the second moves the top bit of each one's row
/// to the bottom of its position, so as many rounds as a row number has bits move the whole of it.
#[inline(always)]
pub(super) fn transpose<const SIZE: usize>(
    mut vectors: [Vector; VECTOR_BYTES],
    num_vectors: usize,
    num_rows: usize,
) -> [Vector; VECTOR_BYTES] {
    let half = num_vectors / 2;
    for _ in 0..num_rows.ilog2() {
        let before = vectors;
        for i in 0..half {
            [vectors[2 * i], vectors[2 * i + 1]] =
                native::interleave::<SIZE>(before[i], before[i + half]);
        }
    }
    vectors
}

#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
#[allow(unsafe_code)]
mod sse2 {
    use std::arch::x86_64::*;

    use super::{CACHE_LINE_BYTES, VECTOR_BYTES, Vector};

    #[inline(always)]
    pub(super) fn interleave<const SIZE: usize>(a: Vector, b: Vector) -> [Vector; 2] {
        let (a, b) = (bytemuck::cast(a), bytemuck::cast(b));
        // SAFETY: these intrinsics need only SSE2, which this module is compiled for, and touch no
        // memory.
        bytemuck::cast(unsafe {
            match SIZE {
                1 => [_mm_unpacklo_epi8(a, b), _mm_unpackhi_epi8(a, b)],
                2 => [_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)],
                4 => [_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)],
                _ => [_mm_unpacklo_epi64(a, b), _mm_unpackhi_epi64(a, b)],
            }
        })
    }

    /// Hints that whatever lies `offset_bytes` from `vector` will be read soon.
    #[inline(always)]
    pub(crate) fn prefetch(vector: &Vector, offset_bytes: isize) {
        // SAFETY: a prefetch accesses nothing and never faults, whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(vector.as_ptr().wrapping_offset(offset_bytes).cast()) }
    }

    /// Copies each source to its destination, of the same length. Where a destination starts on a
    /// cache line, its whole lines go straight to memory, without being read into the cache first.
    #[inline]
    pub(crate) fn stream_lines<'a>(lines: impl Iterator<Item = (&'a mut [u8], &'a [u8])>) {
        let _fence = Fence;
        for (dst, src) in lines {
            let aligned = dst.as_ptr().addr().is_multiple_of(CACHE_LINE_BYTES);
            let whole = if aligned { dst.len() - dst.len() % CACHE_LINE_BYTES } else { 0 };
            let (streamed, rest) = dst.split_at_mut(whole);
            let vectors = src.as_chunks::<VECTOR_BYTES>().0;
            for (to, &from) in streamed.as_chunks_mut::<VECTOR_BYTES>().0.iter_mut().zip(vectors) {
                // SAFETY: `to` is 16 bytes, aligned to 16. Those bytes are mutably borrowed for
                // `'a`, so nothing else touches them before `_fence` is dropped.
                unsafe { _mm_stream_si128(to.as_mut_ptr().cast(), bytemuck::cast(from)) }
            }
            if !rest.is_empty() {
                rest.copy_from_slice(&src[whole..]);
            }
        }
    }

    /// Orders streamed stores before whatever follows, even a panic.
    struct Fence;

    impl Drop for Fence {
        fn drop(&mut self) {
            // SAFETY: `_mm_sfence` needs only SSE, which SSE2 includes.
            unsafe { _mm_sfence() }
        }
    }
}

#[cfg(any(test, not(all(target_arch = "x86_64", target_feature = "sse2"))))]
mod portable {
    use super::{VECTOR_BYTES, Vector};

    #[inline(always)]
    pub(super) fn interleave<const SIZE: usize>(a: Vector, b: Vector) -> [Vector; 2] {
        let mut out = [[0; VECTOR_BYTES]; 2];
        for (i, element) in out.as_flattened_mut().chunks_exact_mut(SIZE).enumerate() {
            element.copy_from_slice(&[a, b][i % 2][i / 2 * SIZE..][..SIZE]);
        }
        out
    }

    #[cfg_attr(test, allow(dead_code))]
    pub(crate) fn prefetch(_: &Vector, _: isize) {}

    pub(crate) fn stream_lines<'a>(lines: impl Iterator<Item = (&'a mut [u8], &'a [u8])>) {
        lines.for_each(|(dst, src)| dst.copy_from_slice(src));
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn the_portable_interleave_agrees_with_sse2() {
        let (a, b) = (*b"abcdefghijklmnop", *b"ABCDEFGHIJKLMNOP");
        assert_eq!(portable::interleave::<1>(a, b), sse2::interleave::<1>(a, b));
        assert_eq!(portable::interleave::<2>(a, b), sse2::interleave::<2>(a, b));
        assert_eq!(portable::interleave::<4>(a, b), sse2::interleave::<4>(a, b));
        assert_eq!(portable::interleave::<8>(a, b), sse2::interleave::<8>(a, b));
    }

    #[test]
    fn streaming_is_a_copy_at_any_alignment() {
        let src = Vec::from_iter(1..=200);
        for start in 0..CACHE_LINE_BYTES {
            let (mut streamed, mut copied) = ([0; 300], [0; 300]);
            sse2::stream_lines([(&mut streamed[start..][..200], &*src)].into_iter());
            portable::stream_lines([(&mut copied[start..][..200], &*src)].into_iter());
            assert_eq!(streamed, copied);
        }
    }
}

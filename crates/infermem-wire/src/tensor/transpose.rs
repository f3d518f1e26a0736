//! Transposes a square of elements that is one vector wide.

pub(super) const VECTOR_BYTES: usize = 16;

pub(super) type Vector = [u8; VECTOR_BYTES];

/// Transposes the square of `SIZE`-byte elements in the first `VECTOR_BYTES / SIZE` vectors.
///
/// Interleaving the upper half of the rows with the lower rotates the bits of each element's (row,
/// column) by one place, so as many rounds as a row number has bits exchange the two.
#[inline(always)]
pub(super) fn square<const SIZE: usize>(
    mut rows: [Vector; VECTOR_BYTES],
) -> [Vector; VECTOR_BYTES] {
    let side = VECTOR_BYTES / SIZE;
    for _ in 0..side.ilog2() {
        let before = rows;
        for i in 0..side / 2 {
            [rows[2 * i], rows[2 * i + 1]] = interleave::<SIZE>(before[i], before[i + side / 2]);
        }
    }
    rows
}

#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
#[allow(unsafe_code)]
#[inline(always)]
fn interleave<const SIZE: usize>(a: Vector, b: Vector) -> [Vector; 2] {
    use std::arch::x86_64::*;

    let (a, b) = (bytemuck::cast(a), bytemuck::cast(b));
    // SAFETY: these need only SSE2, which this function is compiled for, and touch no memory.
    bytemuck::cast(unsafe {
        match SIZE {
            1 => [_mm_unpacklo_epi8(a, b), _mm_unpackhi_epi8(a, b)],
            2 => [_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)],
            4 => [_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)],
            _ => [_mm_unpacklo_epi64(a, b), _mm_unpackhi_epi64(a, b)],
        }
    })
}

#[cfg(not(all(target_arch = "x86_64", target_feature = "sse2")))]
use self::interleave_portably as interleave;

#[cfg(any(test, not(all(target_arch = "x86_64", target_feature = "sse2"))))]
#[inline(always)]
fn interleave_portably<const SIZE: usize>(a: Vector, b: Vector) -> [Vector; 2] {
    let mut out = [[0; VECTOR_BYTES]; 2];
    for (i, element) in out.as_flattened_mut().chunks_exact_mut(SIZE).enumerate() {
        element.copy_from_slice(&[a, b][i % 2][i / 2 * SIZE..][..SIZE]);
    }
    out
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn the_portable_interleave_agrees_with_sse2() {
        let (a, b) = (*b"abcdefghijklmnop", *b"ABCDEFGHIJKLMNOP");
        assert_eq!(interleave_portably::<1>(a, b), interleave::<1>(a, b));
        assert_eq!(interleave_portably::<2>(a, b), interleave::<2>(a, b));
        assert_eq!(interleave_portably::<4>(a, b), interleave::<4>(a, b));
        assert_eq!(interleave_portably::<8>(a, b), interleave::<8>(a, b));
    }
}

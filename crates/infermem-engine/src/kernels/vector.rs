//! Arithmetic on short vectors, inlined into code that `pulp` compiles for each instruction set.

use std::f32::consts::LOG2_E;

use pulp::Simd;

#[inline(always)]
pub fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_tail), (b, b_tail)) = (S::as_simd_f32s(a), S::as_simd_f32s(b));
    let mut sums = simd.splat_f32s(0.0);
    for (&a, &b) in a.iter().zip(b) {
        sums = simd.mul_add_e_f32s(a, b, sums);
    }
    a_tail.iter().zip(b_tail).fold(simd.reduce_sum_f32s(sums), |sum, (a, b)| sum + a * b)
}

/// Adds to `out` the rows of `data` that begin at `starts`, each times its weight.
#[inline(always)]
pub fn add_weighted_rows<S: Simd>(
    simd: S,
    out: &mut [f32],
    data: &[f32],
    starts: &[usize],
    weights: &[f32],
) {
    // Columns go four vectors at a time, so that their sums stay in registers.
    let width = 4 * S::F32_LANES;
    let groups = S::as_mut_simd_f32s(out).0.as_chunks_mut::<4>().0;
    for (group, out) in groups.iter_mut().enumerate() {
        let mut sums = *out;
        for (start, &weight) in starts.iter().zip(weights) {
            let row = S::as_simd_f32s(&data[start + group * width..][..width]).0;
            for (sum, &x) in sums.iter_mut().zip(row) {
                *sum = simd.mul_add_e_f32s(simd.splat_f32s(weight), x, *sum);
            }
        }
        *out = sums;
    }
    let done = groups.len() * width;
    for (start, weight) in starts.iter().zip(weights) {
        out[done..].iter_mut().zip(&data[start + done..]).for_each(|(out, x)| *out += weight * x);
    }
}

/// `e^x`, which is 0 below -87 and saturates at 88. Unlike `f32::exp`, loops over it vectorise.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this rounds to an integer, and leaves that integer in the low bits.
    const ROUND: f32 = (3 << 22) as f32;
    // ln 2 in two parts, the first short enough that multiples of it are exact.
    const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    // e^x = 2^n × e^rest
    let clamped = x.clamp(-87.0, 88.0);
    let rounded = clamped * LOG2_E + ROUND;
    let n = rounded - ROUND;
    let rest = clamped - n * LN_2.0 - n * LN_2.1;
    let series = TAYLOR.iter().fold(1.0 / 5040.0, |sum, term| sum * rest + term);
    let power = f32::from_bits((rounded.to_bits() << 23).wrapping_add(1f32.to_bits()));
    if x < -87.0 { 0.0 } else { series * power }
}

#[cfg(test)]
mod tests {
    use super::exp;

    #[test]
    fn exp_is_accurate_over_its_range() {
        for x in (-8700..=8800).map(|hundredths| hundredths as f32 / 100.0) {
            let error = f64::from(exp(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 2.0 * f64::from(f32::EPSILON), "exp({x}) is off by {error}");
        }
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
        assert!(exp(f32::MAX).is_finite());
    }
}

//! Ages in bins that widen geometrically, from a quarter of a second to four and a half hours.

use std::time::Duration;

pub(super) const NUM_BINS: usize = 56;

/// One number for each bin.
pub(super) type Curve = [f32; NUM_BINS];

/// The bits of an `f32` are nearly its logarithm. Dropping these leaves four steps to a doubling.
const STEP_BITS: u32 = 21;
const ONE: u32 = 1f32.to_bits();

/// The age at which `bin` starts, in seconds.
#[inline]
pub(super) fn start_of(bin: usize) -> f32 {
    f32::from_bits(ONE + ((bin as u32) << STEP_BITS)) - 1.0
}

/// Reads a curve between the starts of its bins, and beyond them as falling with 1 / age.
#[inline]
pub(super) fn interpolate(curve: &Curve, age: Duration) -> f32 {
    let seconds = age.as_secs_f32();
    let steps = (seconds + 1.0).to_bits() - ONE;
    let bin = (steps >> STEP_BITS) as usize;
    if bin + 1 >= NUM_BINS {
        return curve[NUM_BINS - 1] * start_of(NUM_BINS - 1) / seconds;
    }
    let fraction = (steps % (1 << STEP_BITS)) as f32 / (1 << STEP_BITS) as f32;
    curve[bin] + fraction * (curve[bin + 1] - curve[bin])
}

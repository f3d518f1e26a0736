//! From times and offsets to pixels.

use std::ops::Range;

use crate::size::Bytes;

/// Maps `values` onto `0..=len_px`.
#[derive(Debug)]
pub struct Axis {
    start: u64,
    span: u64,
    len_px: f64,
}

impl Axis {
    pub fn new(values: Range<u64>, len_px: f64) -> Self {
        Self { start: values.start, span: (values.end - values.start).max(1), len_px }
    }

    pub fn px(&self, value: u64) -> f64 {
        // Subtracted first, since timestamps in nanoseconds have more digits than a float.
        (value - self.start) as f64 / self.span as f64 * self.len_px
    }

    /// Round times, as many as have room for their labels.
    pub fn time_ticks(&self) -> Vec<(f64, String)> {
        let num_digits = (self.start + self.span).ilog10() + 1;
        let steps = (0..19).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u64.pow(power)));
        self.ticks(steps, 50.0 + 8.0 * f64::from(num_digits), |time| time.to_string())
    }

    /// Round sizes, in binary units.
    pub fn byte_ticks(&self) -> Vec<(f64, String)> {
        self.ticks((0..64).map(|power| 1 << power), 32.0, |bytes| {
            let (name, unit) = Bytes(bytes).unit();
            if bytes == 0 {
                "0".to_owned()
            } else {
                format!("{} {name}", bytes as f64 / unit as f64)
            }
        })
    }

    fn ticks(
        &self,
        mut steps: impl Iterator<Item = u64>,
        min_gap_px: f64,
        label: impl Fn(u64) -> String,
    ) -> Vec<(f64, String)> {
        let is_wide = |&step: &u64| step as f64 / self.span as f64 * self.len_px >= min_gap_px;
        let step = steps.find(is_wide).unwrap_or(self.span);
        let multiples = self.start.div_ceil(step)..=(self.start + self.span) / step;
        multiples.map(|multiple| (self.px(multiple * step), label(multiple * step))).collect()
    }
}

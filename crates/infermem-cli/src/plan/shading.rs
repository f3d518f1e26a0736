//! Buffers too thin to draw one by one, as the share of each pixel that they cover.
//!
//! This bounds the size of a drawing, however many buffers there are.

use std::{
    io::{self, Write},
    ops::Range,
};

const NUM_SHADES: u8 = 4;

#[derive(Debug)]
pub struct Shading {
    width_px: usize,
    height_px: usize,
    coverage: Vec<f64>,
}

impl Shading {
    pub fn new(width_px: usize, height_px: usize) -> Self {
        Self { width_px, height_px, coverage: vec![0.0; width_px * height_px] }
    }

    pub fn add(&mut self, x: &Range<f64>, y: &Range<f64>) {
        for (row, height) in pixels(y, self.height_px) {
            for (column, width) in pixels(x, self.width_px) {
                self.coverage[row * self.width_px + column] += width * height;
            }
        }
    }

    /// Writes a path for each shade. A pixel with anything in it gets at least the lightest.
    pub fn draw(&self, colour: &str, out: &mut dyn Write) -> io::Result<()> {
        let shade_of = |share: &f64| (share.min(1.0) * f64::from(NUM_SHADES)).ceil() as u8;
        let shades = Vec::from_iter(self.coverage.iter().map(shade_of));
        for shade in (1..=NUM_SHADES).filter(|shade| shades.contains(shade)) {
            let opacity = f64::from(shade) / f64::from(NUM_SHADES);
            write!(
                out,
                r#"<path fill="{colour}" opacity="{opacity}" shape-rendering="crispEdges" d=""#
            )?;
            for (y, row) in shades.chunks(self.width_px).enumerate() {
                let mut x = 0;
                for run in row.chunk_by(u8::eq) {
                    if run[0] == shade {
                        write!(out, "M{x} {y}h{0}v1h-{0}z", run.len())?;
                    }
                    x += run.len();
                }
            }
            writeln!(out, r#""/>"#)?;
        }
        Ok(())
    }
}

/// The pixels below `len_px` that `span` touches, each with the share of it that is covered.
pub fn pixels(span: &Range<f64>, len_px: usize) -> impl Iterator<Item = (usize, f64)> {
    (span.start as usize..len_px.min(span.end.ceil() as usize))
        .map(|pixel| (pixel, span.end.min(pixel as f64 + 1.0) - span.start.max(pixel as f64)))
}

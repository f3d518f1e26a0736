//! A plan as a picture: the packing, and under it the bytes that are live at each time.

use std::{
    io::{self, Write},
    ops::Range,
};

use infermem::graph::plan::Plan;

use super::{
    axis::Axis,
    buffers::Buffer,
    shading::{Shading, pixels},
    verdict,
};
use crate::{input::brief, markup::Text, size::Bytes};

// Lengths are in pixels. Both panels are `WIDTH` wide, and start at `LEFT`.
const LEFT: f64 = 100.0;
const WIDTH: f64 = 1080.0;
const PAGE_WIDTH: f64 = LEFT + WIDTH + 110.0;
const PACKING_TOP: f64 = 84.0;
const PACKING_HEIGHT: f64 = 560.0;
const LIVE_TOP: f64 = PACKING_TOP + PACKING_HEIGHT + 26.0;
const LIVE_HEIGHT: f64 = 110.0;
const PAGE_HEIGHT: f64 = LIVE_TOP + LIVE_HEIGHT + 56.0;
/// Among more than `MAX_OUTLINED` buffers, one that is thinner either way becomes shading.
const MIN_SIDE: f64 = 1.5;
const MAX_OUTLINED: usize = 2000;
/// Keeps the frame off what lies at the peak.
const HEADROOM: f64 = 10.0;
/// The room that a label needs, and that each of its characters does.
const LABEL_HEIGHT: f64 = 13.0;
const CHAR_WIDTH: f64 = 6.7;
const MAX_TOOLTIP_CHARS: usize = 200;

/// They only tell neighbours apart. A prime number of them keeps out of step with repeated layers.
const FILLS: [&str; 7] =
    ["#8fb8e0", "#f5c07f", "#97cfae", "#c5afe0", "#eea5a0", "#8fd0d8", "#dcd68c"];
const SHADING: &str = "#7890ad";
const STYLE: &str = "\
text{font:12px system-ui,'Segoe UI','DejaVu Sans',sans-serif;fill:#475262}
.title{font-size:18px;font-weight:bold;fill:#17202c}
.summary{font-size:13px}
.id{font:11px ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace;fill:#17202c;text-anchor:middle;pointer-events:none}
.buffer{stroke:#17202c;stroke-opacity:.4;stroke-width:.5}
.buffer:hover{stroke-opacity:1;stroke-width:1.5}
.grid{stroke:#e4e8ee}
.frame{fill:none;stroke:#98a2b0}
.bound{stroke:#c22f2f;stroke-dasharray:6 4}
.bound-name{fill:#c22f2f}";

/// Writes a self-contained SVG, with no script. `buffers` are those that `plan` was made for.
pub fn draw(
    title: &str,
    buffers: &[Buffer<'_>],
    plan: &Plan,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (peak, bound) = (plan.peak_bytes(), plan.lower_bound_bytes());
    let first = buffers.iter().map(|buffer| buffer.live.start).min().unwrap_or(0);
    let last = buffers.iter().map(|buffer| buffer.live.end).max().unwrap_or(0);
    let time = Axis::new(first..last, WIDTH);
    writeln!(
        out,
        r#"<svg style="max-width:100%;height:auto" xmlns="http://www.w3.org/2000/svg" width="{PAGE_WIDTH}" height="{PAGE_HEIGHT}" viewBox="0 0 {PAGE_WIDTH} {PAGE_HEIGHT}">
<style>{STYLE}</style>
<rect width="100%" height="100%" fill="white"/>
<text class="title" x="{LEFT}" y="34">{}</text>
<text class="summary" x="{LEFT}" y="56">{} buffer{} in {} ({peak} bytes): {}</text>"#,
        Text(&brief(title, 80)),
        buffers.len(),
        if buffers.len() == 1 { "" } else { "s" },
        Bytes(peak),
        verdict(peak, bound),
    )?;

    let packing = Panel::new("offset", PACKING_TOP, PACKING_HEIGHT, &time, peak);
    packing.open(out)?;
    packing.draw_buffers(buffers, plan.offsets(), out)?;
    packing.close(bound, out)?;

    let live = Panel::new("live", LIVE_TOP, LIVE_HEIGHT, &time, bound);
    live.open(out)?;
    live.draw_live_bytes(buffers, out)?;
    live.close(bound, out)?;

    let mut under = |x: f64, down: f64, text: &str| {
        let (x, y) = (LEFT + x, LIVE_TOP + LIVE_HEIGHT + down);
        writeln!(out, r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{text}</text>"#)
    };
    time.time_ticks().iter().try_for_each(|(x, label)| under(*x, 18.0, label))?;
    under(WIDTH / 2.0, 40.0, "time")?;
    writeln!(out, "</svg>")
}

/// A chart of bytes against time. Between `open` and `close`, the origin is its top left corner.
struct Panel<'a> {
    name: &'a str,
    top: f64,
    height: f64,
    time: &'a Axis,
    bytes: Axis,
}

impl<'a> Panel<'a> {
    fn new(name: &'a str, top: f64, height: f64, time: &'a Axis, most_bytes: u64) -> Self {
        Self { name, top, height, time, bytes: Axis::new(0..most_bytes, height - HEADROOM) }
    }

    fn y(&self, bytes: u64) -> f64 {
        self.height - self.bytes.px(bytes)
    }

    fn open(&self, out: &mut dyn Write) -> io::Result<()> {
        let Self { name, top, height, .. } = self;
        writeln!(out, r#"<g transform="translate({LEFT} {top})">"#)?;
        for (x, _) in self.time.time_ticks() {
            writeln!(out, r#"<path class="grid" d="M{x:.1} 0v{height}"/>"#)?;
        }
        for (up, label) in self.bytes.byte_ticks() {
            let y = height - up;
            writeln!(out, r#"<path class="grid" d="M-4 {y:.1}H{WIDTH}"/>"#)?;
            writeln!(out, r#"<text x="-8" y="{y:.1}" dy="4" text-anchor="end">{label}</text>"#)?;
        }
        let place = format!("translate(-80 {}) rotate(-90)", height / 2.0);
        writeln!(out, r#"<text transform="{place}" text-anchor="middle">{name}</text>"#)
    }

    fn close(&self, bound_bytes: u64, out: &mut dyn Write) -> io::Result<()> {
        let (x, y) = (WIDTH + 8.0, self.y(bound_bytes));
        writeln!(
            out,
            r#"<rect class="frame" width="{WIDTH}" height="{}"/>
<path class="bound" d="M0 {y:.1}H{WIDTH}"/>
<text class="bound-name" x="{x}" y="{y:.1}" dy="4">lower bound</text>
<text class="bound-name" x="{x}" y="{y:.1}" dy="19">{}</text>
</g>"#,
            self.height,
            Bytes(bound_bytes),
        )
    }

    fn draw_buffers(
        &self,
        buffers: &[Buffer<'_>],
        offsets: &[u64],
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let mut shading = Shading::new(WIDTH as usize, self.height as usize);
        let mut num_shaded = 0;
        for ((buffer, &offset), fill) in buffers.iter().zip(offsets).zip(FILLS.iter().cycle()) {
            let x = self.time.px(buffer.live.start)..self.time.px(buffer.live.end);
            let y = self.y(offset + buffer.size_bytes)..self.y(offset);
            if buffers.len() <= MAX_OUTLINED || (x.end - x.start).min(y.end - y.start) >= MIN_SIDE {
                draw_buffer(buffer, offset, &x, &y, fill, out)?;
            } else {
                shading.add(&x, &y);
                num_shaded += 1;
            }
        }
        if num_shaded > 0 {
            shading.draw(SHADING, out)?;
            writeln!(
                out,
                r#"<rect x="{}" y="-38" width="11" height="11" fill="{SHADING}"/>
<text x="{}" y="-28" text-anchor="end">{num_shaded} too thin to outline</text>"#,
                WIDTH - 11.0,
                WIDTH - 17.0,
            )?;
        }
        Ok(())
    }

    /// Each column shows the most that is live within it, so no spike is lost.
    fn draw_live_bytes(&self, buffers: &[Buffer<'_>], out: &mut dyn Write) -> io::Result<()> {
        let mut changes = Vec::from_iter(buffers.iter().flat_map(|buffer| {
            let size = i128::from(buffer.size_bytes);
            [(buffer.live.start, size), (buffer.live.end, -size)]
        }));
        changes.sort_unstable();
        let (mut columns, mut live_bytes) = (vec![0; WIDTH as usize], 0);
        for &[(from, change), (to, _)] in changes.array_windows() {
            live_bytes += change;
            if from < to {
                for (column, _) in pixels(&(self.time.px(from)..self.time.px(to)), columns.len()) {
                    columns[column] = columns[column].max(live_bytes as u64);
                }
            }
        }
        write!(out, r#"<path fill="{}" d="M0 {}"#, FILLS[0], self.height)?;
        for run in columns.chunk_by(u64::eq) {
            write!(out, "V{:.1}h{}", self.y(run[0]), run.len())?;
        }
        writeln!(out, r#"V{}z"/>"#, self.height)
    }
}

/// A box with a tooltip, and with as much of its id as fits.
fn draw_buffer(
    buffer: &Buffer<'_>,
    offset: u64,
    x: &Range<f64>,
    y: &Range<f64>,
    fill: &str,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (width, height) = (x.end - x.start, y.end - y.start);
    writeln!(
        out,
        r#"<rect class="buffer" x="{:.2}" y="{:.2}" width="{width:.2}" height="{height:.2}" fill="{fill}"><title>{}
{} at offset {offset}, live from {} until {}</title></rect>"#,
        x.start,
        y.start,
        Text(&brief(&buffer.id, MAX_TOOLTIP_CHARS)),
        Bytes(buffer.size_bytes),
        buffer.live.start,
        buffer.live.end,
    )?;
    // Tall, narrow boxes are labelled upwards.
    let across = (height >= LABEL_HEIGHT).then(|| fit(&buffer.id, width)).flatten();
    let upwards = (width >= LABEL_HEIGHT && height > width).then(|| fit(&buffer.id, height));
    let (label, turn) = match (across, upwards.flatten()) {
        (Some(whole), _) if whole == buffer.id => (whole, ""),
        (_, Some(label)) => (label, " rotate(-90)"),
        (Some(label), None) => (label, ""),
        (None, None) => return Ok(()),
    };
    writeln!(
        out,
        r#"<text class="id" transform="translate({:.1} {:.1}){turn}" dy="4">{}</text>"#,
        x.start + width / 2.0,
        y.start + height / 2.0,
        Text(&label),
    )
}

/// `id`, cut to fit in `room_px`, unless too little of it would be left to mean anything.
fn fit(id: &str, room_px: f64) -> Option<String> {
    const MIN_CHARS: usize = 6;
    let room = ((room_px - 4.0) / CHAR_WIDTH) as usize;
    // From U+1100 on come the scripts whose characters are twice as wide.
    let ends = id.chars().scan(0, |used, c| {
        *used += if c < '\u{1100}' { 1 } else { 2 };
        Some(*used)
    });
    let num_fitting = ends.take_while(|&end| end <= room).count();
    if id.chars().nth(num_fitting).is_none() {
        return Some(id.to_owned());
    }
    (num_fitting > MIN_CHARS).then(|| brief(id, num_fitting - 1))
}

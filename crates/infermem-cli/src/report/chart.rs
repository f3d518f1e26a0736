//! The charts against capacity, as SVG with no background, in colours that suit a light or a dark one.
//!
//! `style.css` repeats the colours.

use anyhow::Result;
use plotters::{
    coord::{Shift, combinators::WithKeyPoints, types::RangedCoordf64},
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use super::{
    Findings, ladder,
    runner::POLICIES,
    words::{Count, gib, name, per_gpu, percent},
};
use crate::replay::{Capacity, Place, Policy, Report};

pub const INK: RGBColor = RGBColor(0x73, 0x7b, 0x86);
const BLUE: RGBColor = RGBColor(0x2f, 0x7d, 0xe1);
const PURPLE: RGBColor = RGBColor(0xb0, 0x5c, 0xc8);
const GREEN: RGBColor = RGBColor(0x2a, 0x9d, 0x78);
const ORANGE: RGBColor = RGBColor(0xe0, 0x6c, 0x1f);
const SAND: RGBColor = RGBColor(0xf0, 0xb8, 0x78);
const RED: RGBColor = RGBColor(0xc2, 0x3b, 0x5a);
/// Plotters makes this 13 pixels.
const FONT_SIZE: f64 = 16.12;
pub const LINE_PIXELS: i32 = 17;

type Area<'b> = DrawingArea<SVGBackend<'b>, Shift>;
type Chart<'a, 'b> =
    ChartContext<'a, SVGBackend<'b>, Cartesian2d<WithKeyPoints<LogCoord<f64>>, RangedCoordf64>>;

/// Text shrinks with a drawing, so a small space gets a drawing of its own.
#[derive(Clone, Copy, PartialEq)]
pub enum Width {
    Wide,
    Narrow,
}

/// Hit rate against capacity for each policy, under the ceiling.
pub fn hit_rates(findings: &Findings<'_>, width: Width) -> Result<String> {
    let sweep = &findings.sweep;
    let ceiling = 100.0 * sweep.ceiling.hit_rate;
    let point = |run: &Report| (run.capacity_tokens as f64, 100.0 * sweep.share_of_trace(run));
    let top = 1.12 * sweep.runs.iter().map(|run| point(run).1).fold(ceiling.max(1.0), f64::max);
    draw(if width == Width::Wide { (800, 380) } else { (380, 330) }, |area| {
        let mut chart = axes(area, findings, "Hit rate", top, width)?;
        let (left, right) = (chart.x_range().start, chart.x_range().end);
        let limit = [(left, ceiling), (right, ceiling)];
        chart.draw_series(DashedLineSeries::new(limit, 7, 5, INK.stroke_width(1)))?;
        let (x, y) = chart.backend_coord(&limit[0]);
        let label = format!("Infinite cache: {}", percent(sweep.ceiling.hit_rate));
        area.draw_text(&label, &text(INK, HPos::Left), (x + 8, y - 11))?;

        let mut legend_x = area.dim_in_pixel().0 as i32 - 190;
        for policy in POLICIES {
            let colour = colour(policy);
            let points = sweep.runs_of(policy).map(point);
            chart.draw_series(LineSeries::new(points.clone(), colour.stroke_width(2)))?;
            // Shapes as well as colours tell the two apart.
            let pixels = points.map(|point| chart.backend_coord(&point));
            for (x, y) in pixels.chain([(legend_x + 10, 11)]) {
                if policy == Policy::Adaptive {
                    area.draw(&Circle::new((x, y), 4, colour.filled()))?;
                } else {
                    area.draw(&Rectangle::new([(x - 3, y - 3), (x + 3, y + 3)], colour.filled()))?;
                }
            }
            let sample = [(legend_x, 11), (legend_x + 20, 11)];
            area.draw(&PathElement::new(sample, colour.stroke_width(2)))?;
            area.draw_text(name(policy), &text(INK, HPos::Left), (legend_x + 26, 11))?;
            legend_x += 104;
        }

        if let Some(run) = sweep.enough().filter(|_| ceiling > 0.0) {
            let (x, y) = chart.backend_coord(&point(run));
            let (_, floor) = chart.backend_coord(&(left, 0.0));
            area.draw(&Circle::new((x, y), 9, GREEN.stroke_width(2)))?;
            area.draw(&PathElement::new([(x, y + 9), (x, floor)], GREEN.stroke_width(1)))?;
            let has_room = x + 105 < area.dim_in_pixel().0 as i32;
            let (side, x) = if has_room { (HPos::Left, x + 7) } else { (HPos::Right, x - 7) };
            let label = format!("Enough: {}", Count(run.capacity_tokens));
            area.draw_text(&label, &text(GREEN, side), (x, floor - 14))?;
        }
        Ok(())
    })
}

/// What became of the prompt tokens at each capacity, stacked.
pub fn misses(findings: &Findings<'_>, policy: Policy) -> Result<String> {
    let ceiling = &findings.sweep.ceiling;
    let tokens_of = |run: &Report| {
        let misses = &run.miss_tokens;
        // An infinite cache forgets nothing, so its cold tokens are the ones that are truly new.
        let new = misses.cold.min(ceiling.miss_tokens.cold);
        // The ceiling served other requests than this run did.
        let new = if run.rejected > 0 { misses.cold } else { new };
        let forgotten = misses.cold - new;
        [run.hit_tokens, misses.outside_window, misses.evicted, forgotten, misses.unaligned, new]
    };
    let [green, red, orange, sand, ink] = [GREEN, RED, ORANGE, SAND, INK].map(|it| it.mix(1.0));
    let colours = [green, red, orange, sand, ink, INK.mix(0.25)];
    draw((400, 300), |area| {
        let mut chart = axes(area, findings, "Prompt tokens", 100.0, Width::Narrow)?;
        let (left, right) = (chart.x_range().start, chart.x_range().end);
        // The top of the first `num_bands`, carried level to both sides.
        let edge = |num_bands: usize| {
            let point = |run: &Report| {
                let tokens: u64 = tokens_of(run)[..num_bands].iter().sum();
                (run.capacity_tokens as f64, 100.0 * tokens as f64 / run.input_tokens.max(1) as f64)
            };
            let points = Vec::from_iter(findings.sweep.runs_of(policy).map(point));
            let first = points.first().map(|&(_, y)| (left, y));
            let last = points.last().map(|&(_, y)| (right, y));
            first.into_iter().chain(points).chain(last)
        };
        chart.draw_series(colours.iter().enumerate().map(|(band, colour)| {
            Polygon::new(Vec::from_iter(edge(band).chain(edge(band + 1).rev())), colour.filled())
        }))?;
        Ok(())
    })
}

pub fn colour(policy: Policy) -> RGBColor {
    if policy == Policy::Adaptive { BLUE } else { PURPLE }
}

pub fn draw(size: (u32, u32), content: impl FnOnce(&Area<'_>) -> Result<()>) -> Result<String> {
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        content(&area)?;
        area.present()?;
    }
    Ok(svg)
}

/// Capacity across, on a logarithmic scale, and percent up to `top`.
fn axes<'a, 'b>(
    area: &'a Area<'b>,
    findings: &Findings<'_>,
    title: &str,
    top: f64,
    width: Width,
) -> Result<Chart<'a, 'b>> {
    let capacities = findings.sweep.runs_of(POLICIES[0]).map(|run| run.capacity_tokens);
    let capacities = Vec::from_iter(capacities);
    let ticks = ticks(&capacities, if width == Width::Wide { 9 } else { 4 });
    let (low, high) = (capacities[0] as f64, capacities[capacities.len() - 1] as f64);
    let margin = (high / low).max(2.0).powf(0.02);
    let across = (low / margin..high * margin).log_scale();
    let across = across.with_key_points(ticks.iter().map(|&tick| tick as f64).collect());

    let has_bytes = findings.setup.model.is_some();
    let num_lines = 2 + i32::from(has_bytes);
    let mut chart = ChartBuilder::on(area)
        .margin_top(32)
        .margin_right(if has_bytes { 40 } else { 28 })
        .y_label_area_size(44)
        .x_label_area_size(num_lines * LINE_PIXELS + 12)
        .build_cartesian_2d(across, 0.0..top)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(INK.mix(0.2))
        .axis_style(INK.mix(0.6))
        .label_style(text(INK, HPos::Center))
        .set_all_tick_mark_size(3)
        .y_labels(8)
        .x_label_formatter(&|&tokens| Count(tokens as usize).to_string())
        .y_label_formatter(&|percent| format!("{}%", (10.0 * percent).round() / 10.0))
        .draw()?;

    let (width, height) = area.dim_in_pixel();
    area.draw_text(title, &text(INK, HPos::Left), (4, 11))?;
    for tick in ticks {
        if let Some(bytes) = findings.setup.size(Capacity::Tokens(tick), Place::Device).bytes {
            let (x, y) = chart.backend_coord(&(tick as f64, 0.0));
            area.draw_text(&gib(bytes), &text(INK, HPos::Center), (x, y + LINE_PIXELS + 12))?;
        }
    }
    let memory =
        if has_bytes { format!(" and GiB{}", per_gpu(findings.setup)) } else { String::new() };
    let caption = format!("Capacity in tokens{memory} (log scale)");
    area.draw_text(&caption, &text(INK, HPos::Center), (width as i32 / 2 + 8, height as i32 - 10))?;
    Ok(chart)
}

/// Up to `max` counts in the range of the sorted `capacities`, the roundest first, far enough apart
/// to be read.
fn ticks(capacities: &[usize], max: u32) -> Vec<usize> {
    let (low, high) = (capacities[0], capacities[capacities.len() - 1]);
    let span = high as f64 / low as f64;
    let least_ratio = span.max(2.0).powf(1.0 / f64::from(max));
    let round = ladder::round_tokens().filter(|tokens| (low..=high).contains(tokens));
    let mut candidates = Vec::from_iter(round.chain(capacities.iter().copied()));
    candidates.sort_by_key(|tokens| match tokens.to_string().trim_end_matches('0') {
        "1" => 0,
        "3" => 1,
        digits => 1 + digits.len(),
    });
    let mut ticks = Vec::new();
    for tokens in candidates {
        let ratio = |&tick: &usize| tokens.max(tick) as f64 / tokens.min(tick) as f64;
        if ticks.iter().all(|tick| ratio(tick) >= least_ratio) {
            ticks.push(tokens);
        }
    }
    ticks
}

pub fn text(colour: RGBColor, side: HPos) -> TextStyle<'static> {
    let mut style = TextStyle::from(("sans-serif", FONT_SIZE)).pos(Pos::new(side, VPos::Center));
    style.color = plotters::style::Color::to_backend_color(&colour);
    style
}

//! The chart of what host memory adds: a bar for each size and policy.

use anyhow::Result;
use plotters::{prelude::*, style::text_anchor::HPos};

use super::{
    Findings,
    chart::{INK, LINE_PIXELS, Width, colour, draw, text},
    runner::POLICIES,
    words::{host_memory, name, percent},
};

/// The faint part of a bar is the hit rate with no host memory, and the strong part is what it adds.
pub fn host_memory_bars(findings: &Findings<'_>, width: Width) -> Result<String> {
    let (tier, ceiling) = (&findings.host_tier, 100.0 * findings.sweep.ceiling.hit_rate);
    let highest = tier.runs.iter().map(|run| 100.0 * run.hit_rate).fold(ceiling.max(1.0), f64::max);
    let num_rows = tier.rows().count() as f64;
    draw(if width == Width::Wide { (800, 340) } else { (380, 320) }, |area| {
        let mut chart = ChartBuilder::on(area)
            .margin_top(32)
            .margin_right(8)
            .y_label_area_size(44)
            .x_label_area_size(3 * LINE_PIXELS + 10)
            .build_cartesian_2d(0.0..num_rows, 0.0..1.12 * highest)?;
        chart
            .configure_mesh()
            .disable_x_mesh()
            .x_labels(0)
            .max_light_lines(0)
            .bold_line_style(INK.mix(0.2))
            .axis_style(INK.mix(0.6))
            .label_style(text(INK, HPos::Center))
            .set_all_tick_mark_size(3)
            .y_labels(8)
            .y_label_formatter(&|percent| format!("{}%", (10.0 * percent).round() / 10.0))
            .draw()?;

        let pixels_a_row = f64::from(chart.plotting_area().dim_in_pixel().0) / num_rows;
        let bar_width = 0.38f64.min(60.0 / pixels_a_row);
        for (index, row) in tier.rows().enumerate() {
            let middle = index as f64 + 0.5;
            for ((run, added), side) in row.into_iter().zip([-1.0, 1.0]) {
                let (near, far) = (middle + side * 0.015, middle + side * bar_width);
                let (top, colour) = (100.0 * run.hit_rate, colour(run.policy));
                let alone = top - added.max(0.0);
                chart.draw_series([
                    Rectangle::new([(near, 0.0), (far, alone)], colour.mix(0.35).filled()),
                    Rectangle::new([(near, alone), (far, top)], colour.filled()),
                ])?;
            }
            // A size is a number and a unit, which may have room only on two lines, or not at all.
            let (label, (x, y)) = (host_memory(row[0].0), chart.backend_coord(&(middle, 0.0)));
            let lines = label.splitn(if pixels_a_row < 90.0 { 2 } else { 1 }, ' ');
            for (line, words) in (0..).zip(lines).filter(|_| pixels_a_row >= 30.0) {
                area.draw_text(words, &text(INK, HPos::Center), (x, y + 13 + line * 15))?;
            }
        }

        let limit = [(0.0, ceiling), (num_rows, ceiling)];
        chart.draw_series(DashedLineSeries::new(limit, 7, 5, INK.stroke_width(1)))?;
        let (x, y) = chart.backend_coord(&limit[0]);
        let label = format!("Infinite cache: {}", percent(ceiling / 100.0));
        area.draw_text(&label, &text(INK, HPos::Left), (x + 8, y - 11))?;

        let (right, bottom) = (area.dim_in_pixel().0 as i32, area.dim_in_pixel().1 as i32);
        area.draw_text("Hit rate", &text(INK, HPos::Left), (4, 11))?;
        area.draw_text("Host memory", &text(INK, HPos::Center), (right / 2 + 18, bottom - 10))?;
        for (policy, x) in POLICIES.into_iter().zip([right - 160, right - 66]) {
            area.draw(&Rectangle::new([(x, 5), (x + 12, 17)], colour(policy).filled()))?;
            area.draw_text(name(policy), &text(INK, HPos::Left), (x + 18, 11))?;
        }
        Ok(())
    })
}

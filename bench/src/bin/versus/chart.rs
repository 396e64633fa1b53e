//! Draws the ratios as an SVG bar chart, for `versus --chart`.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::comparison::Summary;
use crate::rows::Row;

const AHEAD: RGBColor = RGBColor(86, 160, 211);
const BEHIND: RGBColor = RGBColor(240, 178, 96);
const GRID: RGBColor = RGBColor(224, 224, 224);
const TARGET: RGBColor = RGBColor(200, 30, 30);
const TICKS: [f64; 9] = [0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0];

/// Draws a bar for each row on a logarithmic scale, with its range and its target.
pub fn draw(path: &Path, results: &[(&Row, Summary)]) -> Result<()> {
    let rows = results.len() as f64;
    let canvas = SVGBackend::new(path, (880, 90 + 26 * results.len() as u32)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let (least, most) = (TICKS[0], TICKS[TICKS.len() - 1]);
    let chart = ChartBuilder::on(&canvas)
        .caption(
            "Times as fast: the median, the range, and the target in red",
            ("sans-serif", 18),
        )
        .margin(10)
        .margin_left(230)
        .margin_right(90)
        .margin_bottom(30)
        .build_cartesian_2d((least..most).log_scale(), 0.0..rows)?;
    let plot = chart.plotting_area();
    let label = |text: String, at: (f64, f64), offset, side| {
        let style = TextStyle::from(("sans-serif", 16)).pos(Pos::new(side, VPos::Center));
        plot.draw(&(EmptyElement::at(at) + Text::new(text, offset, style)))
    };
    for tick in TICKS {
        let colour = if tick == 1.0 { BLACK } else { GRID };
        plot.draw(&PathElement::new([(tick, 0.0), (tick, rows)], colour))?;
        label(format!("{tick}×"), (tick, 0.0), (0, 14), HPos::Center)?;
    }
    for (index, (row, summary)) in results.iter().enumerate() {
        let y = rows - index as f64 - 0.5;
        let x = |ratio: f64| ratio.clamp(least, most);
        let colour = if summary.ratio < 1.0 { BEHIND } else { AHEAD };
        plot.draw(&Rectangle::new(
            [(1.0, y + 0.35), (x(summary.ratio), y - 0.35)],
            colour.filled(),
        ))?;
        plot.draw(&PathElement::new(
            [(x(summary.lowest_ratio), y), (x(summary.highest_ratio), y)],
            BLACK,
        ))?;
        if let Some(target) = row.target {
            plot.draw(&PathElement::new(
                [(target, y - 0.42), (target, y + 0.42)],
                TARGET.stroke_width(2),
            ))?;
        }
        let round_trip = format!("{:.0} ns", summary.round_trip_ns);
        label(round_trip, (most, y), (85, 0), HPos::Right)?;
        label(row.name.into(), (least, y), (-220, 0), HPos::Left)?;
        let ratio = format!("{:.2}", summary.ratio);
        label(ratio, (least, y), (-10, 0), HPos::Right)?;
    }
    label("core trip".into(), (most, 0.0), (85, 14), HPos::Right)?;
    Ok(canvas.present()?)
}

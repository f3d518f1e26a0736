//! `infermem plan`: offsets in one arena for the buffers in a table.

mod axis;
mod buffers;
mod shading;
mod svg;

use std::{fmt, path::PathBuf};

use anyhow::{Result, anyhow};
use infermem::graph::plan::{self, Plan};
use serde::Serialize;

use self::buffers::Buffer;
use crate::{
    input,
    output::{self, Destination},
    size::Bytes,
    table::Table,
};

const OFFSET_COLUMN: &str = "offset";

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Effort {
    /// A few greedy passes
    Fast,
    /// Search for a smaller arena, for a few seconds
    Best,
}

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// A CSV file with the columns id, lower, upper, size and optionally alignment,
    /// or - for standard input
    file: PathBuf,
    /// How hard to try
    #[arg(long, value_enum, default_value_t = Effort::Fast)]
    effort: Effort,
    /// Write the rows with an offset column; - is standard output
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Draw the packing
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let table = Table::read(&options.file, &buffers::COLUMNS)?;
    let buffers = buffers::read(&table)?;
    // Refused now, these do not waste a search.
    table.column(OFFSET_COLUMN)?;
    let mut csv = options.out.as_deref().map(Destination::open).transpose()?;
    let mut svg = options.svg.as_deref().map(Destination::open).transpose()?;
    svg.iter().try_for_each(|svg| svg.ensure_keeps("--svg", &options.file))?;
    output::ensure_apart("--out and --svg", csv.as_ref(), svg.as_ref())?;

    let effort = match options.effort {
        Effort::Fast => plan::Effort::Fast,
        Effort::Best => plan::Effort::BEST,
    };
    let lifetimes = Vec::from_iter(buffers.iter().map(Buffer::lifetime));
    let plan = Plan::new(&lifetimes, effort).map_err(|error| {
        let row = error.buffer().and_then(|index| table.rows().get(index));
        anyhow!(error).context(row.map_or(table.name().to_owned(), |row| table.place_of(row)))
    })?;

    if let Some(csv) = &mut csv {
        csv.write(|out| table.write_with(OFFSET_COLUMN, plan.offsets(), out))?;
    }
    if let Some(svg) = &mut svg {
        let title = input::file_name_of(&options.file);
        svg.write(|out| svg::draw(&title, &buffers, &plan, out))?;
    }
    let report = Report {
        buffers: buffers.len(),
        peak_bytes: plan.peak_bytes(),
        lower_bound_bytes: plan.lower_bound_bytes(),
    };
    let text = if options.json { serde_json::to_string(&report)? } else { report.to_string() };
    output::finish([csv, svg], text)
}

#[derive(Debug, Serialize)]
struct Report {
    buffers: usize,
    peak_bytes: u64,
    lower_bound_bytes: u64,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { buffers, peak_bytes: peak, lower_bound_bytes: bound } = *self;
        writeln!(f, "buffers            {buffers:>14}")?;
        writeln!(
            f,
            "peak_bytes         {peak:>14}  {:>10}  {}",
            Bytes(peak),
            verdict(peak, bound)
        )?;
        write!(f, "lower_bound_bytes  {bound:>14}  {:>10}  the most live at once", Bytes(bound))
    }
}

/// How a peak compares with its lower bound, in words.
fn verdict(peak_bytes: u64, lower_bound_bytes: u64) -> String {
    match 100.0 * (peak_bytes - lower_bound_bytes) as f64 / lower_bound_bytes.max(1) as f64 {
        0.0 => "optimal".to_owned(),
        ..0.01 => "within 0.01% of the lower bound".to_owned(),
        percent => format!("{percent:.2}% over the lower bound"),
    }
}

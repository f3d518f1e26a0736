//! Benchmarks of infermem-wire beside other projects. Run them with `cargo xtask bench`.

mod codec;
#[path = "../../../../../../crates/infermem-wire/tests/engine_outputs/mod.rs"]
mod engine_outputs;
mod gather;
mod messages;
mod rmp_array;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use peers::Report;

#[derive(Parser)]
struct Args {
    /// Run one part alone
    only: Option<Part>,
    /// Print a line of JSON for each comparison
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Plain,
    Tensors,
    Contiguous,
    Transpose,
    Views,
}

fn main() -> Result<()> {
    let Args { only, json } = Args::parse();
    let report = Report { json };
    let parts = only.map_or(Part::value_variants().to_vec(), |part| vec![part]);
    parts.into_iter().try_for_each(|part| match part {
        Part::Plain => codec::plain(report),
        Part::Tensors => codec::tensors(report),
        Part::Contiguous => codec::contiguous(report),
        Part::Transpose => gather::transposes(report),
        Part::Views => gather::views(report),
    })
}

//! `infermem report`: how much cache a trace needs.

mod chart;
mod ladder;
mod page;
mod summary;
mod sweep;
pub(crate) mod words;

use std::path::PathBuf;

use anyhow::Result;

use self::{chart::Width, summary::Summary, sweep::Sweep};
use crate::{
    input,
    model::{Capacity, Model},
    output::{self, Destination},
    replay::{Policy, Traffic},
    trace::Request,
};

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// Write the page, as HTML; - is standard output
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Also draw the hit rates alone
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// A size to try, as in replay; repeat it for more [default: a range that suits the trace]
    #[arg(long, value_parser = Capacity::parse, value_name = "SIZE")]
    capacity_tokens: Vec<Capacity>,
    #[command(flatten)]
    traffic: Traffic,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// All that the page, the charts and the summary are made from.
struct Findings<'a> {
    /// What to call the trace.
    name: String,
    traffic: &'a Traffic,
    requests: Vec<Request>,
    model: Option<Model>,
    sweep: Sweep,
}

pub fn run(options: &Options) -> Result<()> {
    // Whatever can be refused is refused before the long part.
    let traffic = &options.traffic;
    let model = traffic.model()?;
    let check = |capacity: &Capacity| {
        let tokens = capacity.fit("--capacity-tokens", model.as_ref())?;
        traffic.options(Policy::Lru, tokens).check().map(|()| tokens)
    };
    let capacities = options.capacity_tokens.iter().map(check).collect::<Result<_>>()?;
    traffic.options(Policy::Lru, traffic.block_size).check()?;
    let mut page = Destination::open(&options.out)?;
    let mut svg = options.svg.as_deref().map(Destination::open).transpose()?;
    for input in traffic.inputs() {
        page.ensure_keeps("--out", input)?;
        svg.iter().try_for_each(|svg| svg.ensure_keeps("--svg", input))?;
    }
    output::ensure_apart("--out and --svg", Some(&page), svg.as_ref())?;

    let requests = traffic.read(options.json)?.requests;
    let sweep = Sweep::run(traffic, &requests, capacities)?;
    let name =
        traffic.trace.path.as_deref().map_or("the built-in workload".into(), input::file_name_of);
    let findings = Findings { name, traffic, requests, model, sweep };

    let html = page::render(&findings)?;
    page.write(|out| out.write_all(html.as_bytes()))?;
    if let Some(svg) = &mut svg {
        let chart = chart::hit_rates(&findings, Width::Wide)?;
        svg.write(|out| out.write_all(chart.as_bytes()))?;
    }
    let summary = Summary(&findings);
    let text = if options.json { summary.json()?.to_string() } else { summary.to_string() };
    output::finish([Some(page), svg], text)
}

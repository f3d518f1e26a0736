//! `infermem report`: how much cache a trace needs, and what host memory adds to a device's.

mod bars;
mod chart;
mod host_tier;
mod ladder;
mod page;
mod runner;
mod summary;
mod sweep;
pub(crate) mod words;

use std::path::PathBuf;

use anyhow::Result;

use self::{
    chart::Width,
    host_tier::{Budget, HostTier},
    runner::Runner,
    summary::Summary,
    sweep::Sweep,
};
use crate::{
    input,
    output::{self, Destination},
    replay::{Assumptions, Capacity, Place, Replayer, Setup, Size, Traffic},
};

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// Write a page of charts, as HTML; - is standard output
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Draw the hit rates alone
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// A size to try, as in replay; repeat it for more [default: a range that suits the trace]
    #[arg(long, value_parser = Capacity::parse, value_name = "SIZE")]
    capacity_tokens: Vec<Capacity>,
    /// The pool that host memory is added to: tokens, or with a model bytes on each GPU, such as
    /// 40GiB [default: twice what the requests in flight need]
    #[arg(long, value_parser = Capacity::parse, value_name = "SIZE")]
    device_budget: Option<Capacity>,
    /// A size of host memory to try: tokens, or bytes for all the GPUs; repeat it for more
    /// [default: a range that suits the trace]
    #[arg(long, value_parser = Capacity::parse, value_name = "SIZE")]
    host_capacity_tokens: Vec<Capacity>,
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
    setup: &'a Setup,
    assumptions: Assumptions<'a>,
    sweep: Sweep,
    host_tier: HostTier,
}

pub fn run(options: &Options) -> Result<()> {
    // Whatever can be refused is refused before the long part.
    let traffic = &options.traffic;
    let setup = traffic.setup(None)?;
    let sizes = |flag, capacities: &[Capacity], place| -> Result<Vec<Size>> {
        capacities.iter().map(|&capacity| setup.checked_size(flag, capacity, place)).collect()
    };
    let pools = sizes("--capacity-tokens", &options.capacity_tokens, Place::Device)?;
    let budget = sizes("--device-budget", options.device_budget.as_slice(), Place::Device)?.pop();
    let hosts = sizes("--host-capacity-tokens", &options.host_capacity_tokens, Place::Host)?;
    let mut page = options.out.as_deref().map(Destination::open).transpose()?;
    let mut svg = options.svg.as_deref().map(Destination::open).transpose()?;
    for input in traffic.inputs() {
        page.iter().try_for_each(|page| page.ensure_keeps("--out", input))?;
        svg.iter().try_for_each(|svg| svg.ensure_keeps("--svg", input))?;
    }
    output::ensure_apart("--out and --svg", page.as_ref(), svg.as_ref())?;

    let trace = traffic.read(&setup, options.json)?;
    let replayer = Replayer::new(&setup, &trace.requests);
    let least = setup.size_of_blocks(replayer.largest_request_blocks(), Place::Device);
    for &pool in pools.iter().chain(&budget).chain([&least]) {
        replayer.check(pool, Size::default())?;
    }
    hosts.iter().try_for_each(|&host| replayer.check(budget.unwrap_or(least), host))?;

    let runner = Runner::new(replayer)?;
    let sweep = Sweep::run(&runner, pools.clone())?;
    let budget = match budget {
        Some(size) => Budget { size, rule: None },
        None => Budget::choose(&runner.replayer, sweep.in_flight, &pools),
    };
    let host_tier = HostTier::run(&runner, &sweep, budget, hosts)?;
    drop(runner);

    let name =
        traffic.trace.path.as_deref().map_or("the built-in workload".into(), input::file_name_of);
    let mut assumptions = Assumptions::new(&setup, &trace);
    assumptions.sentences.extend(summary::choices(&setup, &sweep, &host_tier));
    let findings = Findings { name, setup: &setup, assumptions, sweep, host_tier };
    if let Some(page) = &mut page {
        let html = page::render(&findings)?;
        page.write(|out| out.write_all(html.as_bytes()))?;
    }
    if let Some(svg) = &mut svg {
        let chart = chart::hit_rates(&findings, Width::Wide)?;
        svg.write(|out| out.write_all(chart.as_bytes()))?;
    }
    let summary = Summary(&findings);
    // If a result takes standard output, the JSON has standard error to itself.
    if options.json && !page.iter().chain(&svg).any(Destination::is_stdout) {
        findings.assumptions.print_beside_json()?;
    }
    let text = if options.json { summary.json()?.to_string() } else { summary.to_string() };
    output::finish([page, svg], text)
}

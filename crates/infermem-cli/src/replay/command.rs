//! `infermem replay`: one trace in one cache.

use std::io;

use anyhow::Result;

use super::{Assumptions, Cache, Capacity, Place, Policy, Replayer, Traffic, groups::Groups};
use crate::output;

#[derive(Clone, Debug, clap::Args)]
pub struct Command {
    /// Size of the KV pool: tokens, such as 3M, or with a model bytes on each GPU, such as 80GiB
    #[arg(long, default_value = "3M", value_parser = Capacity::parse, value_name = "SIZE")]
    capacity_tokens: Capacity,
    /// Size of a tier in host memory below the pool: tokens, or bytes for all the GPUs; 0 is none
    #[arg(long, default_value = "0", value_parser = Capacity::parse, value_name = "SIZE")]
    host_capacity_tokens: Capacity,
    /// How many steps a copy to host memory takes. A step is a prefill, or a token for each request
    #[arg(long, default_value = "0", value_name = "N")]
    copy_steps: u8,
    /// The layer groups that share the pool's blocks, such as full,5xwindow:1024. The other kinds
    /// are chunked:TOKENS and recurrent:CHECKPOINT_TOKENS
    #[arg(long, value_parser = Groups::parse, value_name = "LIST")]
    #[arg(conflicts_with_all = ["model_config", "bytes_per_token"])]
    groups: Option<Groups>,
    /// What to evict
    #[arg(long, value_enum, default_value_t = Policy::Adaptive)]
    policy: Policy,
    #[command(flatten)]
    traffic: Traffic,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(command: &Command) -> Result<()> {
    let mut setup = command.traffic.setup(command.groups.as_ref().map(|groups| &groups.0[..]))?;
    setup.schedule.copy_steps = command.copy_steps.into();
    let pool = setup.checked_size("--capacity-tokens", command.capacity_tokens, Place::Device)?;
    let host =
        setup.checked_size("--host-capacity-tokens", command.host_capacity_tokens, Place::Host)?;
    let trace = command.traffic.read(&setup, command.json)?;
    let cache = Cache { policy: command.policy, pool, host };
    let report = Replayer::new(&setup, &trace.requests).run(cache)?;

    let assumptions = Assumptions::new(&setup, &trace);
    if command.json {
        assumptions.print_beside_json()?;
        output::print(io::stdout(), assumptions.join(serde_json::to_value(report)?))
    } else {
        output::print(io::stdout(), format!("{report}\n\n{assumptions}"))
    }
}

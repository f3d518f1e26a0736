//! The flags of `infermem replay`, most of which `infermem report` shares.

use std::{
    io,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use infermem::kv::Group;

use super::{Options, Policy, groups::Groups, replay_delayed};
use crate::{
    model::{Capacity, Model},
    output,
    size::parse_count,
    trace::{Source, Trace},
};

/// The requests, and how they are served.
#[derive(Clone, Debug, clap::Args)]
pub struct Traffic {
    #[command(flatten)]
    pub trace: Source,
    /// A Hugging Face config.json, to convert between tokens and bytes
    #[arg(long, value_name = "FILE")]
    model_config: Option<PathBuf>,
    /// Tokens in a block
    #[arg(long, default_value = "16", value_parser = parse_count::<usize>, value_name = "TOKENS")]
    pub block_size: usize,
    /// Requests in flight
    #[arg(long, default_value = "1", value_parser = parse_count::<usize>, value_name = "N")]
    pub concurrency: usize,
    /// Run the prompts and skip decoding
    #[arg(long)]
    pub prompts_only: bool,
}

impl Traffic {
    pub fn inputs(&self) -> impl Iterator<Item = &Path> {
        self.trace.path.iter().chain(&self.model_config).map(PathBuf::as_path)
    }

    /// Says so if they are not the user's, unless `is_json`, when standard error may carry the JSON.
    pub fn read(&self, is_json: bool) -> Result<Trace> {
        if self.trace.path.is_none() && !is_json {
            let notice =
                "No trace given, so this is a built-in workload (`-` reads standard input).";
            output::print(io::stderr(), notice)?;
        }
        self.trace.read(self.block_size)
    }

    pub fn model(&self) -> Result<Option<Model>> {
        ensure!(
            self.inputs().filter(|path| *path == "-").count() < 2,
            "the trace and --model-config cannot both be standard input"
        );
        self.model_config.as_deref().map(Model::read).transpose()
    }

    pub fn options(&self, policy: Policy, capacity_tokens: usize) -> Options {
        let Self { block_size, concurrency, prompts_only, .. } = *self;
        Options { capacity_tokens, block_size, policy, concurrency, prompts_only }
    }
}

#[derive(Clone, Debug, clap::Args)]
pub struct Command {
    /// Size of the KV pool: tokens, such as 3M, or with --model-config bytes, such as 80GiB
    #[arg(long, default_value = "3M", value_parser = Capacity::parse, value_name = "SIZE")]
    capacity_tokens: Capacity,
    /// Size of a tier in host memory below the pool, in the same way; 0 is none
    #[arg(long, default_value = "0", value_parser = Capacity::parse, value_name = "SIZE")]
    host_capacity_tokens: Capacity,
    /// How many steps a copy to host memory takes. A step is a prefill, or a token for each request
    #[arg(long, default_value = "0", value_name = "N")]
    copy_steps: u8,
    /// The layer groups that share the pool's blocks, such as full,5xwindow:1024. The other kinds
    /// are chunked:TOKENS and recurrent:CHECKPOINT_TOKENS
    #[arg(long, value_parser = Groups::parse, value_name = "LIST", conflicts_with = "model_config")]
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
    let model = command.traffic.model()?;
    let pool = command.capacity_tokens.tokens("--capacity-tokens", model.as_ref())?;
    let host = command.host_capacity_tokens.tokens("--host-capacity-tokens", model.as_ref())?;
    let options = command.traffic.options(command.policy, pool);
    let groups = command.groups.as_ref().map_or(&[Group::Full][..], |Groups(groups)| groups);
    let mut kv = options.manager_for(groups, host)?;
    let report = replay_delayed(
        &mut kv,
        command.copy_steps.into(),
        &command.traffic.read(command.json)?.requests,
        &options,
    )?;
    let text = if command.json { serde_json::to_string(&report)? } else { report.to_string() };
    output::print(io::stdout(), text)
}

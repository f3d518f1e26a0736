//! `infermem model`: what a model caches, and what a sequence costs.

mod json;
mod text;

use std::{io, path::PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use infermem::{
    KvLayout,
    model::{Footprint, config::Model},
};

use crate::{model::Serving, output, size::parse_count};

/// The context, unless the user gives one or the model's longest is shorter.
const USUAL_CONTEXT_TOKENS: usize = 32_768;

#[derive(Args, Debug)]
pub struct Options {
    /// A Hugging Face config.json, the folder that has it, or `-` for standard input
    config: PathBuf,
    #[command(flatten)]
    serving: Serving,
    /// Length of the sequence [default: 32768, or the model's longest if that is less]
    #[arg(long, value_name = "N", value_parser = parse_count::<usize>)]
    context_tokens: Option<usize>,
    /// Length of the encoder's output, for a model with cross attention [default: the config's]
    #[arg(long, value_name = "N", value_parser = parse_count::<usize>)]
    encoder_tokens: Option<usize>,
    /// Print one JSON object in place of the text
    #[arg(long)]
    json: bool,
}

/// All that the command says. Sizes are one device's.
struct Explanation {
    model: Model,
    shard: KvLayout,
    tensor_parallel: usize,
    context_tokens: usize,
    encoder_tokens: usize,
    bytes_per_block: usize,
    cost: Footprint,
}

pub fn run(options: &Options) -> Result<()> {
    let mut model = options.serving.read_config(&options.config)?;
    let tensor_parallel = options.serving.tensor_parallel;
    let shard = model.layout.shard(tensor_parallel).context("--tensor-parallel")?;
    let longest = model.max_context_tokens.filter(|tokens| *tokens > 0).unwrap_or(usize::MAX);
    let context_tokens = options.context_tokens.unwrap_or(longest.min(USUAL_CONTEXT_TOKENS));
    let encoder_tokens = options.encoder_tokens.or(model.encoder_tokens);
    let cost = shard.footprint(context_tokens, encoder_tokens.unwrap_or(0))?;
    if context_tokens > longest {
        model.notes.push(format!("the config's longest sequence is {longest} tokens"));
    }
    if encoder_tokens.is_none() && cost.cross_bytes_per_encoder_token > 0 {
        let note = "the sequence is counted with no encoder output; give --encoder-tokens";
        model.notes.push(note.into());
    }
    let explanation = Explanation {
        bytes_per_block: shard.bytes_per_block()?,
        encoder_tokens: encoder_tokens.unwrap_or(0),
        model,
        shard,
        tensor_parallel,
        context_tokens,
        cost,
    };
    if options.json {
        output::print(io::stdout(), explanation.json())
    } else {
        output::print(io::stdout(), explanation)
    }
}

//! A `candle-transformers` model on `KvCache`, over tensors that candle owns. Run it with
//! `cargo xtask candle`.
//!
//! Two processes in turn must give the reference tokens. They share only a disk tier, from which the
//! second must get every whole block of every prompt.

mod engine;
mod model;
mod pool;
mod seeded;

use std::{env, fs, path::Path, process::Command};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::engine::{BLOCK_SIZE, Completion, Engine};
use crate::model::Model;

#[derive(Serialize, Deserialize)]
struct Reference {
    cases: Vec<Case>,
}

#[derive(Serialize, Deserialize)]
struct Case {
    name: String,
    prompt_ids: Vec<u32>,
    output_ids: Vec<u32>,
}

fn main() -> Result<()> {
    let args = Vec::from_iter(env::args_os().skip(1));
    match &args[..] {
        [] => {
            let folder = tempfile::tempdir()?;
            let reference = folder.path().join("reference.json");
            fs::write(&reference, serde_json::to_vec(&seeded::create(folder.path())?)?)?;
            run_twice(folder.path(), &reference)
        }
        [model, reference] => run_twice(model.as_ref(), reference.as_ref()),
        [model, reference, disk, turn] => {
            run(model.as_ref(), reference.as_ref(), disk.as_ref(), turn == "second")
        }
        _ => bail!("usage: paged-llama [MODEL_DIR REFERENCE_JSON]"),
    }
}

fn run_twice(model: &Path, reference: &Path) -> Result<()> {
    let disk = tempfile::tempdir()?;
    for turn in ["first", "second"] {
        println!("the {turn} process:");
        let mut process = Command::new(env::current_exe()?);
        let status = process.args([model, reference, disk.path()]).arg(turn).status()?;
        ensure!(status.success(), "the {turn} process ended with {status}");
    }
    println!("both gave the reference tokens, and the second hit from disk");
    Ok(())
}

fn run(model: &Path, reference: &Path, disk: &Path, is_second: bool) -> Result<()> {
    let Reference { cases } = serde_json::from_slice(&fs::read(reference)?)?;
    let mut engine = Engine::new(Model::load(model)?, disk)?;
    for Case { name, prompt_ids: prompt, output_ids: expected } in &cases {
        let Completion { num_hit_tokens, output } = engine.complete(prompt, expected.len())?;
        ensure!(output == *expected, "{name} gave {output:?}, not {expected:?}");
        let (num_prompt, num_output) = (prompt.len(), output.len());
        println!("  {name:<10} {num_hit_tokens:>3} of {num_prompt:>3} hit, {num_output} exact");
        // A hit never includes the last token.
        let most = (num_prompt - 1) / BLOCK_SIZE * BLOCK_SIZE;
        ensure!(!is_second || num_hit_tokens == most, "{name} should have hit {most} tokens");
    }
    let (num_loaded, num_copies) = (engine.cache.tier_stats()[0].loaded_blocks, engine.num_copies);
    let num_evicted = engine.cache.stats().evicted_blocks;
    println!("  blocks: {num_loaded} from disk, {num_copies} copied, {num_evicted} evicted");
    ensure!(num_copies > 0 && num_evicted > 0, "the cases must make the cache copy and evict");
    ensure!(!is_second || num_loaded > 0, "nothing came from disk");
    Ok(())
}

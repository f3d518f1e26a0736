//! `cargo xtask conformance`: checks against other people's data and results.
//!
//! What a suite lacks is a failure that says what to provide, never a skip. The suites that need
//! vLLM are so heavy that they run only when named.

mod configs;
mod dynamo;
mod model;
mod nvidia;
mod plan;
mod pytorch;
mod redis;
mod replay;
mod vllm;
mod vllm_engine;
mod vllm_scheduler;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::{cargo::Run, test};

/// Points the wire crate's fixture test at the full set.
pub const DATA_VARIABLE: &str = "INFERMEM_DATA";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Suite {
    /// Messages that vLLM wrote, and the msgpack test suite
    Wire,
    /// Hit rates on Mooncake's public traces
    Mooncake,
    /// Hit rates on traces of coding agents and of tool calls
    Agents,
    /// Real request logs in other forms
    Logs,
    /// The caching allocator's peak memory on traces of PyTorch
    Pytorch,
    /// The planner's arenas on hard packings and on the buffers of real models
    Plan,
    /// The caches of published models, as read from their configs
    Configs,
    /// The remote tier on real servers, which it starts on loopback
    Redis,
    /// The reference engine's tokens against those of transformers
    Model,
    /// The CUDA crates against NVIDIA's header and driver library, which it fetches
    Nvidia,
    /// The CUDA back end beside candle's cudarc features, and for each toolkit
    Cudarc,
    /// Our KV events, scored by Dynamo's real indexer, which it installs
    Dynamo,
    /// Messages and KV events exchanged with the real vLLM, which it installs; only when named
    Vllm,
    /// Real vLLM engines on our manager, and the Python package's tests; only when named
    VllmEngine,
    /// vLLM's own tests of its scheduler, on our manager; only when named
    VllmScheduler,
}

pub fn run(data: Option<&Path>, only: Option<Suite>, quick: bool) -> Result<()> {
    let data = || {
        let data = data.context("this suite needs --data DIR")?;
        data.canonicalize().with_context(|| format!("--data {}", data.display()))
    };
    let mut checks = Checks::default();
    for &suite in
        Suite::value_variants().iter().filter(|&&suite| only.is_none_or(|only| only == suite))
    {
        match suite {
            Suite::Wire => {
                checks.record("wire: vLLM's messages and the msgpack test suite", wire(&data()?))
            }
            Suite::Mooncake => {
                replay::run(&data()?, &[replay::CONVERSATION, replay::SYNTHETIC], &mut checks)
            }
            Suite::Agents => {
                replay::run(&data()?, &[replay::AGENTS], &mut checks);
                replay::short_trace(&data()?, &mut checks)
            }
            Suite::Logs => replay::samples(&data()?, &mut checks),
            Suite::Pytorch => pytorch::run(&data()?, &mut checks),
            Suite::Plan => plan::run(&data()?, &mut checks),
            Suite::Configs => configs::run(&data()?, &mut checks)?,
            Suite::Redis => redis::run(&mut checks),
            Suite::Model => model::run(&data()?, &mut checks),
            Suite::Nvidia => nvidia::run(&mut checks),
            Suite::Cudarc => nvidia::cudarc(&mut checks),
            Suite::Dynamo => dynamo::run(&mut checks),
            Suite::Vllm | Suite::VllmEngine | Suite::VllmScheduler if only.is_none() => {
                let name = suite.to_possible_value().context("a suite with no name")?;
                println!(
                    "skipped {}: it installs 2 GB, so it runs only when named",
                    name.get_name()
                )
            }
            Suite::Vllm => vllm::run(&mut checks),
            Suite::VllmEngine => vllm_engine::run(&data()?, quick, &mut checks),
            Suite::VllmScheduler => vllm_scheduler::run(&mut checks),
        }
    }
    println!("conformance: {} passed, {} failed", checks.num_passed, checks.num_failed);
    ensure!(checks.num_failed == 0, "some conformance checks failed");
    Ok(())
}

#[derive(Default)]
struct Checks {
    num_passed: usize,
    num_failed: usize,
}

impl Checks {
    /// `outcome` says what was found.
    fn record(&mut self, name: &str, outcome: Result<String>) {
        match outcome {
            Ok(found) => {
                self.num_passed += 1;
                println!("ok      {name}: {found}");
            }
            Err(error) => {
                self.num_failed += 1;
                println!("FAILED  {name}: {error:#}");
            }
        }
    }
}

/// The outcome of a check, which says what was `found` whether or not it `holds`.
fn judged(holds: bool, found: String) -> Result<String> {
    ensure!(holds, "{found}");
    Ok(found)
}

/// A file or folder that the data folder must have.
pub fn require(data: &Path, name: &str) -> Result<PathBuf> {
    let path = data.join(name);
    ensure!(path.exists(), "{} is missing; docs/testing.md says where to get it", path.display());
    Ok(path)
}

fn wire(data: &Path) -> Result<String> {
    require(data, "wire/vllm")?;
    require(data, "wire/msgpack-test-suite.json")?;
    require(data, "wire/block_hashes.json")?;
    // Asked for these tests alone, cargo would build ZeroMQ a second time.
    let mut artifacts = test::build()?;
    artifacts.retain(|built| built["target"]["name"] == "vllm_fixtures");
    let programs = Vec::from_iter(artifacts.iter().filter_map(test::test_program));
    ensure!(!programs.is_empty(), "no test program is called vllm_fixtures");
    for (_, mut program) in programs {
        program.arg("--nocapture").env(DATA_VARIABLE, data).run()?;
    }
    Ok("every case matches".into())
}

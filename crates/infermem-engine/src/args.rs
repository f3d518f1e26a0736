//! The command line.

use std::path::PathBuf;

use clap::Parser;
use clap::builder::RangedU64ValueParser;

/// Generates text with a Llama-architecture model, with all memory managed by infermem.
///
/// With no prompts, it answers a few questions that share a system prompt.
#[derive(Parser)]
#[command(name = "infermem-engine", bin_name = "infermem-engine", version)]
pub struct Args {
    /// A folder with config.json, tokenizer.json and safetensors, or a name on the Hugging Face hub
    #[arg(long, value_name = "NAME|DIR", default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    pub model: String,
    /// Where the model runs: cpu, cuda, or cuda:N for the GPU of that number
    #[arg(long, value_name = "DEVICE", default_value = "cpu", value_parser = device)]
    pub device: DeviceName,
    /// How a step's kernels are launched
    #[arg(long, value_name = "MODE", value_enum, default_value_t = Graphs::Explicit)]
    pub graphs: Graphs,
    /// Text to continue, used as given: no chat format and no start token (repeatable)
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Vec<String>,
    /// JSON Lines, each with `prompt` or `prompt_ids`, and optionally `max_tokens`
    #[arg(long, value_name = "FILE")]
    pub requests: Option<PathBuf>,
    /// The most tokens to generate for a request
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = up_to(1 << 24))]
    pub max_tokens: usize,
    #[command(flatten)]
    pub sampling: Sampling,
    #[command(flatten)]
    pub limits: Limits,
    #[command(flatten)]
    pub events: Events,
    #[command(flatten)]
    pub tiers: Tiers,
    /// Only prefill: give each request its first token, and write its K and V here
    #[arg(long, value_name = "FILE", conflicts_with_all = ["import_kv", "profile"])]
    pub export_kv: Option<PathBuf>,
    /// Decode from what --export-kv wrote for the same requests
    #[arg(long, value_name = "FILE", conflicts_with = "profile")]
    pub import_kv: Option<PathBuf>,
    /// Measure batch-1 decode against the device's memory bandwidth, instead of answering
    #[arg(long, conflicts_with_all = ["prompt", "requests", "n", "weight_budget_mib"])]
    pub profile: bool,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    /// Log what infermem decides to standard error; RUST_LOG gives finer control
    #[arg(short, long)]
    pub verbose: bool,
}

impl Args {
    /// Whether K and V can come from, or go to, anywhere but the device.
    pub fn moves_kv(&self) -> bool {
        let Tiers { host_tier_mib, disk_tier, remote_tier, .. } = &self.tiers;
        let paths = [disk_tier, &self.export_kv, &self.import_kv];
        host_tier_mib.is_some() || remote_tier.is_some() || paths.iter().any(|path| path.is_some())
    }
}

#[derive(Clone, Copy, Debug)]
pub enum DeviceName {
    Cpu,
    Cuda(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Graphs {
    /// Record the launches once, and update the graphs to fit each step
    Explicit,
    /// Capture decode steps as they run on a caching allocator, one graph for each batch size
    Capture,
    /// Launch each kernel by itself
    Off,
}

/// How tokens are chosen.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Sampling {
    /// Samples of each prompt, which is computed once for them all
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = up_to(1024))]
    pub n: usize,
    /// What the logits are divided by before a token is drawn; 0 takes the likeliest
    #[arg(long, value_name = "T", default_value_t = 0.0, value_parser = temperature)]
    #[arg(allow_hyphen_values = true)]
    pub temperature: f64,
    /// The same seed gives the same samples, however they are batched or cached
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    pub seed: u64,
}

impl Sampling {
    pub fn is_greedy(self) -> bool {
        self.temperature == 0.0
    }
}

/// How the core batches and caches.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Limits {
    /// The most sequences in one step; each sample is a sequence
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = up_to(4096))]
    pub max_batch: usize,
    /// The most tokens in one step; a longer prompt is prefilled in chunks
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = up_to(1 << 16))]
    pub max_step_tokens: usize,
    /// Tokens in a KV block
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = up_to(1 << 16))]
    pub block_size: usize,
    /// Blocks in the KV cache [default: as many as fit in 1 GiB]
    #[arg(long, value_name = "N", value_parser = up_to(1 << 30))]
    pub kv_blocks: Option<usize>,
    /// Compute every prompt in full
    #[arg(long)]
    pub no_prefix_cache: bool,
    /// The most device memory for weights; layers are streamed through it [default: no limit]
    #[arg(long, value_name = "MIB", value_parser = up_to(1 << 30))]
    pub weight_budget_mib: Option<usize>,
}

/// Where routers hear of what is cached.
#[derive(Clone, Debug, clap::Args)]
pub struct Events {
    /// Publish the cache's changes as vLLM does, at an endpoint such as tcp://127.0.0.1:5557
    #[arg(long, value_name = "ENDPOINT")]
    pub kv_events: Option<String>,
    /// Send missed events again to whoever asks at this endpoint
    #[arg(long, value_name = "ENDPOINT", requires = "kv_events")]
    pub kv_events_replay: Option<String>,
    /// The longest wait for a subscriber before the first step
    #[arg(long, value_name = "MS", default_value_t = 1000, requires = "kv_events")]
    pub kv_events_wait_ms: u64,
}

/// Where blocks are kept below the device. It is not `Debug`, since the URL may have a password.
#[derive(clap::Args)]
#[group(conflicts_with_all = ["no_prefix_cache", "profile"])]
pub struct Tiers {
    /// Keep blocks in this much host memory too
    #[arg(long, value_name = "MIB", value_parser = up_to(1 << 30))]
    pub host_tier_mib: Option<usize>,
    /// Keep blocks in this folder too, for later runs as well
    #[arg(long, value_name = "DIR")]
    pub disk_tier: Option<PathBuf>,
    /// The most that the disk tier takes
    #[arg(long, value_name = "MIB", default_value_t = 4096, value_parser = up_to(1 << 30))]
    #[arg(requires = "disk_tier")]
    pub disk_tier_mib: usize,
    /// Share blocks through Valkey or Redis, at a URL such as redis://127.0.0.1:6379
    #[arg(long, value_name = "URL")]
    pub remote_tier: Option<String>,
}

fn device(text: &str) -> Result<DeviceName, &'static str> {
    let (kind, ordinal) = text.split_once(':').unwrap_or((text, "0"));
    match (kind, ordinal.parse()) {
        _ if text == "cpu" => Ok(DeviceName::Cpu),
        ("cuda", Ok(ordinal)) => Ok(DeviceName::Cuda(ordinal)),
        ("cudasim", _) => Err("run the simulated driver as `cargo xtask demo --device cudasim`"),
        _ => Err("expected cpu, cuda or cuda:N"),
    }
}

fn temperature(text: &str) -> Result<f64, &'static str> {
    let is_valid = |value: &f64| value.is_finite() && *value >= 0.0;
    text.parse().ok().filter(is_valid).ok_or("expected a finite number, 0 or more")
}

fn up_to(max: u64) -> RangedU64ValueParser<usize> {
    (1..=max).into()
}

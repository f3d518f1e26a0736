//! A model's cache as a replay sees it: layer groups, and what a block and a token cost.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use infermem::{DType, kv::Group, model::config};

use crate::{input, size::parse_count};

/// What a config leaves to whoever serves the model.
#[derive(Clone, Debug, clap::Args)]
pub struct Serving {
    /// Element type of K and V, such as bfloat16 or fp8; `auto` is the config's
    #[arg(long, value_name = "D", default_value = "auto", value_parser = KvDType::parse)]
    kv_dtype: KvDType,
    /// GPUs that the heads are divided among; GPU memory is then counted for each one
    #[arg(long, value_name = "N", default_value = "1", value_parser = parse_count::<usize>)]
    pub tensor_parallel: usize,
}

impl Serving {
    pub fn is_default(&self) -> bool {
        self.kv_dtype.0.is_none() && self.tensor_parallel == 1
    }

    /// Reads a Hugging Face `config.json`, or the one in a model's folder.
    pub fn read_config(&self, path: &Path) -> Result<config::Model> {
        let path = if path != "-" && path.is_dir() { &path.join("config.json") } else { path };
        let text = input::read_all(path)?;
        config::read(&String::from_utf8_lossy(&text), self.kv_dtype.0).context(input::name_of(path))
    }
}

#[derive(Clone, Copy, Debug)]
struct KvDType(Option<DType>);

impl KvDType {
    /// Takes the spellings of PyTorch, vLLM and llama.cpp.
    fn parse(text: &str) -> Result<Self, String> {
        let name = text.trim().to_ascii_lowercase().replace('-', "_");
        let dtype = match name.trim_start_matches("torch.") {
            "auto" => return Ok(Self(None)),
            "bfloat16" | "bf16" => DType::BF16,
            "float16" | "fp16" | "f16" | "half" => DType::F16,
            "float32" | "fp32" | "f32" | "float" => DType::F32,
            "fp8" | "f8" | "float8" | "e4m3" | "fp8_e4m3" | "fp8_e4m3fn" | "float8_e4m3"
            | "float8_e4m3fn" => DType::F8E4M3Fn,
            "fp8_e4m3fnuz" | "float8_e4m3fnuz" => DType::F8E4M3Fnuz,
            "e5m2" | "fp8_e5m2" | "float8_e5m2" => DType::F8E5M2,
            "fp8_e5m2fnuz" | "float8_e5m2fnuz" => DType::F8E5M2Fnuz,
            "int8" | "i8" => DType::I8,
            "uint8" | "u8" => DType::U8,
            _ => {
                return Err("expected auto, bfloat16, float16, float32, fp8, fp8_e5m2 or int8; \
                            formats with scales or under 8 bits are not sized"
                    .into());
            }
        };
        Ok(Self(Some(dtype)))
    }
}

/// Bytes are those of one GPU, and are never 0.
#[derive(Debug)]
pub struct Model {
    pub groups: Vec<Group>,
    pub block_size: usize,
    pub bytes_per_block: u64,
    /// What each further token of a long sequence costs. It converts between tokens and bytes.
    pub bytes_per_token: u64,
    pub num_gpus: usize,
    /// The GPUs whose blocks differ. Host memory keeps one copy for those that repeat each other.
    pub num_distinct_gpus: usize,
    /// There is none with `--bytes-per-token`.
    pub config: Option<Config>,
}

#[derive(Debug)]
pub struct Config {
    pub file_name: String,
    pub num_layers: usize,
    pub kv_dtype: DType,
    pub max_context_tokens: Option<usize>,
    /// What the reader of the config assumed or left out, as clauses.
    pub caveats: Vec<String>,
    /// The keys that the config lacks, with the values that its family gave them.
    pub defaults: Vec<(&'static str, usize)>,
}

impl Model {
    /// The groups and sizes of a `KvCache` for this config. The layout chooses a `block_size` if
    /// there is none.
    pub fn read(path: &Path, serving: &Serving, block_size: Option<usize>) -> Result<Self> {
        let config::Model {
            mut layout,
            family,
            assumptions,
            notes,
            defaults,
            max_context_tokens,
            ..
        } = serving.read_config(path)?;
        if let Some(block_size) = block_size {
            layout = layout.with_block_size(block_size);
            layout.placement().context("--block-size")?;
        }
        let num_gpus = serving.tensor_parallel;
        let sharding = layout.sharding(num_gpus).context("--tensor-parallel")?;
        let groups = sharding.placement().groups().to_vec();

        // With no full layer, a cached prefix still costs its tokens in the windows, or else a state
        // at each checkpoint.
        let cost = layout.shard(num_gpus)?.footprint(1, 0)?;
        let checkpoint_bytes = groups.iter().find_map(|group| match group {
            Group::Recurrent { checkpoint_tokens } => {
                Some(cost.state_bytes_per_sequence.div_ceil(*checkpoint_tokens))
            }
            _ => None,
        });
        let window_bytes = cost.window_bytes_per_token + cost.chunked_bytes_per_token;
        let bytes_per_token = [cost.full_bytes_per_token, window_bytes]
            .into_iter()
            .chain(checkpoint_bytes)
            .find(|&bytes| bytes > 0)
            .with_context(|| format!("{}: no layer caches a prompt", input::name_of(path)))?;

        // A config with no family was written by hand, so the first assumption, which says that the
        // family is not known, tells its author nothing.
        let assumptions = assumptions.into_iter().skip(usize::from(family.is_none()));
        let config = Config {
            file_name: input::file_name_of(path),
            num_layers: layout.layers().len(),
            kv_dtype: layout.dtype(),
            max_context_tokens: max_context_tokens.filter(|&tokens| tokens > 0),
            caveats: assumptions.chain(notes).collect(),
            defaults,
        };
        Ok(Self {
            groups,
            block_size: layout.block_size(),
            bytes_per_block: sharding.placement().bytes_per_block() as u64,
            bytes_per_token: bytes_per_token as u64,
            num_gpus,
            num_distinct_gpus: sharding.num_distinct_shards(),
            config: Some(config),
        })
    }

    /// A model of full attention, of which only a token's size is known.
    pub fn with_bytes_per_token(bytes_per_token: u64, block_size: usize) -> Result<Self> {
        ensure!(
            (1..=1 << 40).contains(&bytes_per_token),
            "--bytes-per-token must be from 1 to 1TiB"
        );
        Ok(Self {
            groups: vec![Group::Full],
            block_size,
            bytes_per_block: bytes_per_token * block_size as u64,
            bytes_per_token,
            num_gpus: 1,
            num_distinct_gpus: 1,
            config: None,
        })
    }
}

//! A model's `config.json`, reduced to what the engine uses.

use std::f64::consts::TAU;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// The largest dimension accepted, which keeps every product of sizes far from overflow.
const MAX_DIMENSION: usize = 1 << 24;

/// The shape of a Llama-architecture model.
#[derive(Clone, Debug)]
pub struct Config {
    pub num_layers: usize,
    pub hidden_size: usize,
    pub mlp_size: usize,
    pub vocab_size: usize,
    pub heads: Heads,
    pub max_positions: usize,
    pub norm_epsilon: f32,
    pub tied_embeddings: bool,
    /// Radians per position, for each rotated pair of a head.
    pub rope_frequencies: Vec<f32>,
    pub eos_ids: Vec<u32>,
}

/// The shape of attention. Each KV head serves `num_query / num_kv` query heads.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub num_query: usize,
    pub num_kv: usize,
    pub dim: usize,
}

impl Heads {
    /// Values in one token's queries.
    pub fn query_size(self) -> usize {
        self.num_query * self.dim
    }

    /// Values in one token's keys, and in its values.
    pub fn kv_size(self) -> usize {
        self.num_kv * self.dim
    }

    /// Values in one token's queries, keys and values together.
    pub fn qkv_size(self) -> usize {
        self.query_size() + 2 * self.kv_size()
    }
}

impl Config {
    /// Reads `config.json`, and the stop tokens of `generation_config.json` if there is one.
    pub fn load(dir: &Path) -> Result<Self> {
        let path = dir.join("config.json");
        let mut config = Self::parse(&read_json(&path)?).context(path.display().to_string())?;
        let path = dir.join("generation_config.json");
        if path.exists() {
            config.eos_ids.extend(eos_ids(&read_json(&path)?).context(path.display().to_string())?);
        }
        Ok(config)
    }

    fn parse(json: &Value) -> Result<Self> {
        let kind: String = field(json, "model_type", None)?;
        ensure!(kind == "llama", "model_type {kind:?} is not supported, only \"llama\"");
        // Any other value of these changes the arithmetic.
        for (name, supported) in [
            ("hidden_act", json!("silu")),
            ("attention_bias", json!(false)),
            ("mlp_bias", json!(false)),
            ("rope_interleaved", json!(false)),
            ("partial_rotary_factor", json!(1.0)),
            ("quantization_config", Value::Null),
        ] {
            let value = &json[name];
            let accepted = value.is_null() || *value == supported;
            ensure!(accepted, "{name} = {value} is not supported, only {supported}");
        }

        let size = |name, default| {
            let size = field(json, name, default)?;
            ensure!((1..=MAX_DIMENSION).contains(&size), "{name} = {size} is out of range");
            Ok(size)
        };
        let hidden_size = size("hidden_size", None)?;
        let num_query = size("num_attention_heads", None)?;
        let num_kv = size("num_key_value_heads", Some(num_query))?;
        let dim = size("head_dim", Some(hidden_size / num_query))?;
        ensure!(num_query % num_kv == 0, "{num_query} heads cannot share {num_kv} KV heads evenly");
        ensure!(dim % 2 == 0, "head_dim = {dim} is odd, and rotary embedding needs pairs");
        Ok(Self {
            num_layers: size("num_hidden_layers", None)?,
            hidden_size,
            mlp_size: size("intermediate_size", None)?,
            vocab_size: size("vocab_size", None)?,
            heads: Heads { num_query, num_kv, dim },
            max_positions: size("max_position_embeddings", Some(2048))?,
            norm_epsilon: field(json, "rms_norm_eps", Some(1e-6))?,
            tied_embeddings: field(json, "tie_word_embeddings", Some(false))?,
            rope_frequencies: rope_frequencies(json, dim)?,
            eos_ids: eos_ids(json)?,
        })
    }
}

fn rope_frequencies(json: &Value, head_dim: usize) -> Result<Vec<f32>> {
    // transformers 5 moved `rope_theta` and `rope_scaling` into one `rope_parameters` object.
    let rope = json.get("rope_scaling").filter(|rope| !rope.is_null());
    let rope = rope.unwrap_or(&json["rope_parameters"]);
    let theta: f64 = field(rope, "rope_theta", Some(field(json, "rope_theta", Some(1e4))?))?;
    let kind: String =
        field(rope, "rope_type", Some(field(rope, "type", Some("default".into()))?))?;
    let plain = (0..head_dim / 2).map(|pair| theta.powf(-2.0 * pair as f64 / head_dim as f64));
    let frequencies: Vec<f32> = match kind.as_str() {
        "default" => plain.map(|frequency| frequency as f32).collect(),
        "llama3" => {
            let number = |name| field::<f64>(rope, name, None);
            let (factor, context) =
                (number("factor")?, number("original_max_position_embeddings")?);
            let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
            // Pairs that turn often within the original context keep their speed, those that
            // turn rarely are slowed by `factor`, and the ones between are blended.
            let scale = |frequency: f64| {
                let kept = ((context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                (frequency * (kept + (1.0 - kept) / factor)) as f32
            };
            plain.map(scale).collect()
        }
        _ => bail!("rope scaling {kind:?} is not supported, only \"default\" and \"llama3\""),
    };
    ensure!(frequencies.iter().all(|f| f.is_finite()), "rope_theta or its scaling is out of range");
    Ok(frequencies)
}

fn eos_ids(json: &Value) -> Result<Vec<u32>> {
    if json["eos_token_id"].is_number() {
        return Ok(vec![field(json, "eos_token_id", None)?]);
    }
    field(json, "eos_token_id", Some(Vec::new()))
}

/// A field of a JSON object, or `default` where it is absent or null.
pub fn field<T: DeserializeOwned>(json: &Value, name: &str, default: Option<T>) -> Result<T> {
    match &json[name] {
        Value::Null => default.with_context(|| format!("{name} is missing")),
        value => Deserialize::deserialize(value).with_context(|| format!("{name} is invalid")),
    }
}

/// Parses a JSON file, with its path in any error.
pub fn read_json(path: &Path) -> Result<Value> {
    let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(path)?)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

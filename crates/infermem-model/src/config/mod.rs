//! What a model caches, read from its Hugging Face `config.json`.
//!
//! ```
//! use infermem_dtype::DType;
//!
//! // Gemma 3's configs leave out their heads, which are transformers' defaults.
//! let json = r#"{"model_type": "gemma3",
//!                "text_config": {"num_hidden_layers": 34, "sliding_window": 1024}}"#;
//! let model = infermem_model::config::read(json, Some(DType::BF16))?;
//! assert!(model.assumptions.is_empty());
//!
//! let cost = model.layout.footprint(32_768, 0)?;
//! assert_eq!((cost.full_bytes_per_token, cost.window_bytes_per_token), (20_480, 118_784));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The config's `model_type` names a family, which gives the defaults of absent keys, the order of
//! the layers and the form of their states. Whatever is guessed beyond that is stated in
//! [`Model::assumptions`].

mod attention;
mod error;
mod families;
mod json;
mod keys;
mod layers;
mod nesting;
mod order;
mod released;
mod state;
mod unread;

use std::cell::RefCell;

pub use self::error::HfConfigError;
use self::{
    error::{Result, shown},
    families::{Family, SIZE_KEYS, UNKNOWN},
    keys::{Keys, ReadLog},
    layers::DTypes,
    nesting::NestedConfig,
};
use crate::{DType, KvLayout};

/// What a config says of a model's cache.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Model {
    /// Its layers, without those for multi-token prediction, in blocks that waste little.
    pub layout: KvLayout,
    /// The `model_type` of its language model, if the config has one. Like all text here, it is
    /// shortened, and has no control characters.
    pub family: Option<String>,
    /// Each guess at the model's structure, as a sentence. If there is one, check the layout against
    /// the model's code before relying on it. If the family is not known, the first says so.
    pub assumptions: Vec<String>,
    /// What else to know, such as a dtype that the config does not name.
    pub notes: Vec<String>,
    /// The keys that are absent, with the family's defaults that stood in. A flag's is 0 or 1.
    pub defaults: Vec<(&'static str, usize)>,
    /// The longest sequence, if the config says.
    pub max_context_tokens: Option<usize>,
    /// The length of the encoder's output, if the config says.
    pub encoder_tokens: Option<usize>,
}

/// Reads a `config.json`, which may have the `Infinity` and `NaN` that Python writes.
///
/// K and V are of `kv_dtype`, or else of the model's dtype, or else of `bfloat16`. A recurrent state
/// is of `float32` unless the config says otherwise.
pub fn read(json: &str, kv_dtype: Option<DType>) -> Result<Model> {
    let root = json::parse(json)?;
    let nested = NestedConfig::of(&root);
    let name = nested.model_type()?;
    let family = name.map(Family::named).transpose()?.flatten().unwrap_or(UNKNOWN);
    let quoted =
        name.map_or("without a `model_type`".into(), |name| format!("\"{}\"", shown(name)));

    let (log, defaults) = (RefCell::default(), family.all_defaults());
    let keys = Keys::new(nested.language_model(), &defaults, &log);
    if !family.is_known() {
        keys.assume(format!(
            "the model family {quoted} is not known, so its keys are taken to mean what they \
             usually do"
        ));
    }
    if let Some(caveat) = family.caveat {
        keys.assume(caveat.into());
    }
    let mut notes = Vec::new();
    let dtypes = dtypes(&nested, keys, kv_dtype, &mut notes)?;
    let specs = match layers::read(keys, &family, nested.has_encoder(keys)?, dtypes, &mut notes) {
        // For an unknown family the config may well be valid, so the error blames the family.
        Err(error) if name.is_some() && !family.is_known() => {
            return Err(HfConfigError::Family { family: quoted, reason: error.to_string() });
        }
        specs => specs?,
    };
    let layout = KvLayout::from_specs(specs);
    layout.validate()?;
    let max_context_tokens =
        keys.count(&["max_position_embeddings", "n_positions", "max_target_positions"])?;
    let encoder_tokens = keys.count(&["max_source_positions"])?;

    let ReadLog { asked, defaults, mut assumptions } = log.into_inner();
    for unread in nested.unread(&asked) {
        let key = shown(unread.key);
        if !family.is_known() && unread.may_add_memory {
            let reason = format!("`{key}` suggests a cache or a state of a form that is not known");
            return Err(HfConfigError::Family { family: quoted, reason });
        }
        assumptions.push(format!("`{key}` may change the cache, and is taken not to"));
    }
    let is_doubted = |key: &&str| nested.has_own_defaults() || nested.has_outside(key);
    if SIZE_KEYS.iter().filter(|key| defaults.contains_key(*key)).any(is_doubted) {
        assumptions.push(format!(
            "sizes that the config leaves out are taken from the family {quoted}, though the model \
             around it has sizes or defaults of its own"
        ));
    }
    Ok(Model {
        layout,
        family: name.map(shown),
        assumptions,
        notes,
        defaults: defaults.into_iter().collect(),
        max_context_tokens,
        encoder_tokens,
    })
}

fn dtypes(
    nested: &NestedConfig,
    keys: Keys,
    kv_dtype: Option<DType>,
    notes: &mut Vec<String>,
) -> Result<DTypes> {
    let state = keys.dtype(&["mamba_ssm_cache_dtype", "mamba_ssm_dtype"])?.unwrap_or(DType::F32);
    // A cache of 16 bits or more is in the dtype that the model runs in.
    if let Some(kv) = kv_dtype.filter(|dtype| dtype.size_in_bytes() > 1) {
        return Ok(DTypes { kv, conv: kv, state });
    }
    let named = nested.dtype(keys)?;
    if kv_dtype.is_none() && named.is_none() {
        notes.push(
            "the config names no dtype, so the cache is counted in bfloat16, as most models are \
             served"
                .into(),
        );
    }
    if kv_dtype.is_none() && named == Some(DType::F32) {
        notes.push(
            "the config's dtype is float32; most models are served in 16 bits, which takes half"
                .into(),
        );
    }
    if kv_dtype.is_none() && nested.has_quantized_cache() {
        notes.push(
            "the weights come with scales for a quantized cache, which would take less".into(),
        );
    }
    let model = named.unwrap_or(DType::BF16);
    Ok(DTypes { kv: kv_dtype.unwrap_or(model), conv: model, state })
}

//! [`KvLayout::from_hf_config`], whose layouts the keys of stored blocks depend on.
//!
//! Its rules know few families, and give many models more than they need. They stay as they are,
//! since another layout would orphan those models' stored blocks. [`read`] checks each answer, and
//! replaces one that is too small. A new family belongs there, and not here.

use serde_json::Value;

use super::{
    error::{HfConfigError, Result, unsupported},
    json::{self, Object},
    keys::{Found, whole},
    read,
};
use crate::{Array, DType, KvLayout, Layer, LayerSpec, Span, layout::MAX_DIMENSION};

/// Keys that change what a model caches in ways that a [`KvLayout`] read from them would miss.
const UNSUPPORTED: [&str; 13] = [
    "attn_layer_indices",
    "block_types",
    "cross_attention_layers",
    "full_attn_idxs",
    "global_head_dim",
    "hybrid_override_pattern",
    "index_head_dim",
    "is_encoder_decoder",
    "layers_block_type",
    "linear_attn_config",
    "mamba_n_heads",
    "num_key_value_heads_per_layer",
    "num_kv_shared_layers",
];

impl KvLayout {
    /// The layout of the model that a Hugging Face `config.json` describes, in the model's dtype.
    ///
    /// It knows grouped and multi-query attention, MLA, sliding windows, and the recurrent layers
    /// of Mamba, Jamba and Qwen3-Next, whose recurrent part it sizes as `f32`. In a multimodal
    /// config it reads the language model. Some layouts are larger than the model needs, and one that
    /// would be too small is corrected or refused. [`config::read`](read) knows far more models, wastes
    /// less and says what it assumed. Its layout may differ, and then so do the keys of stored blocks.
    #[deprecated(note = "use `config::read`, unless you need blocks stored under this layout")]
    pub fn from_hf_config(json: &str) -> Result<Self> {
        let outer = json::parse(json)?;
        let inner =
            ["text_config", "llm_config"].iter().find_map(|&key| outer.get(key)?.as_object());
        let config = Config(inner.unwrap_or(&outer));
        let layout = Self::with_uniform_heads(&config, &Config(&outer))?;
        // These rules follow both keys in any family. Where `read` does not, it only guesses.
        let shrinks_heads =
            config.find(&["kv_lora_rank"]).is_some() || config.flag("multi_query") == Some(true);
        let holds_all = |needed: &Self| {
            let (ours, needed) = (layout.specs(), needed.specs());
            ours.len() >= needed.len() && ours.iter().zip(needed.iter()).all(holds)
        };
        match read(json, Some(layout.dtype())) {
            Ok(model) if shrinks_heads && !model.assumptions.is_empty() => Ok(layout),
            Ok(model) if !holds_all(&model.layout) => Ok(model.layout),
            Err(error @ HfConfigError::Family { .. }) => Err(error),
            _ => Ok(layout),
        }
    }

    fn with_uniform_heads(config: &Config, outer: &Config) -> Result<Self> {
        let is_set = |&(_, value): &(_, &Value)| *value != false && *value != 0;
        if let Some(found) = UNSUPPORTED.iter().find_map(|&key| config.find(&[key]).filter(is_set))
        {
            return Err(unsupported(found));
        }

        let dtype = config.dtype()?.or(outer.dtype()?).unwrap_or(DType::F32);
        let num_layers = config.required(&["num_hidden_layers", "n_layer", "num_layers"])?;
        let layers = config.layers(num_layers.min(MAX_DIMENSION), dtype)?;
        let layout = if layers.iter().all(|layer| matches!(layer, Layer::Recurrent { .. })) {
            Self::new(num_layers, 1, 1, dtype)
        } else if let Some(rank) = config.count(&["kv_lora_rank"])? {
            Self::mla(num_layers, rank + config.required(&["qk_rope_head_dim"])?, dtype)
        } else {
            let (num_kv_heads, head_dim) = config.heads()?;
            Self::new(num_layers, num_kv_heads, head_dim, dtype)
        };
        let layout = layout.with_layers(layers);
        layout.validate()?;
        Ok(layout)
    }
}

/// Whether a layer that keeps one thing has room for all that another keeps, and for as long.
fn holds((ours, needed): (&LayerSpec, &LayerSpec)) -> bool {
    let bytes = |arrays: &[Array]| arrays.iter().map(Array::entry_bytes).sum::<usize>();
    let outlasts = |ours, needed| match (ours, needed) {
        (Span::Full, Span::Window { .. } | Span::Chunked { .. }) => true,
        (Span::Window { window_tokens }, Span::Window { window_tokens: n }) => window_tokens >= n,
        _ => ours == needed,
    };
    needed.spans().all(|(span, arrays)| {
        ours.spans().any(|(kept, room)| outlasts(kept, span) && bytes(room) >= bytes(arrays))
    })
}

struct Config<'a>(&'a Object);

impl Config<'_> {
    /// The first of these spellings that is present and not null.
    fn find(&self, keys: &[&'static str]) -> Option<Found<'_>> {
        keys.iter().find_map(|&key| Some((key, self.0.get(key).filter(|value| !value.is_null())?)))
    }

    fn count(&self, keys: &[&'static str]) -> Result<Option<usize>> {
        let parse = |found: Found| whole(found.1).ok_or_else(|| unsupported(found));
        self.find(keys).map(parse).transpose()
    }

    fn required(&self, keys: &[&'static str]) -> Result<usize> {
        self.count(keys)?.ok_or(HfConfigError::Missing { key: keys[0] })
    }

    fn flag(&self, key: &str) -> Option<bool> {
        self.0.get(key)?.as_bool()
    }

    fn model_type(&self) -> &str {
        self.0.get("model_type").and_then(Value::as_str).unwrap_or_default()
    }

    fn dtype(&self) -> Result<Option<DType>> {
        let parse = |found: Found| {
            found.1.as_str().and_then(DType::from_name).ok_or_else(|| unsupported(found))
        };
        self.find(&["dtype", "torch_dtype"]).map(parse).transpose()
    }

    /// The number of KV heads, and their size.
    fn heads(&self) -> Result<(usize, usize)> {
        let num_heads = self.required(&["num_attention_heads", "n_head"])?;
        let is_multi_query = self.flag("multi_query") == Some(true)
            && self.flag("new_decoder_architecture") != Some(true);
        let num_kv_heads =
            self.count(&["num_key_value_heads", "num_kv_heads", "multi_query_group_num"])?;
        let head_dim = match self.count(&["head_dim", "kv_channels"])? {
            Some(head_dim) => head_dim,
            // Gemma's configs leave out what is its default.
            None if self.model_type().starts_with("gemma") => 256,
            None => self.required(&["hidden_size", "n_embd"])?.checked_div(num_heads).unwrap_or(0),
        };
        if let Some(found) = self.find(&["v_head_dim"]).filter(|(_, value)| **value != head_dim) {
            return Err(unsupported(found));
        }
        Ok((if is_multi_query { 1 } else { num_kv_heads.unwrap_or(num_heads) }, head_dim))
    }

    fn layers(&self, num_layers: usize, dtype: DType) -> Result<Vec<Layer>> {
        let (window, recurrent) = (self.window()?, self.recurrent(dtype)?);
        if let Some(found @ (key, types)) = self.find(&["layer_types"]) {
            let layer = |name: &Value| match name.as_str() {
                // Keeping every token is always right for chunked attention, if not frugal.
                Some("full_attention" | "attention" | "chunked_attention") => Some(Layer::Full),
                Some("sliding_attention") => window,
                Some("linear_attention" | "mamba") => recurrent,
                _ => None,
            };
            let types = types
                .as_array()
                .filter(|types| types.len() == num_layers)
                .ok_or_else(|| unsupported(found))?;
            return types
                .iter()
                .map(|name| layer(name).ok_or_else(|| unsupported((key, name))))
                .collect();
        }

        let Some(partial) = recurrent.or(window) else { return Ok(vec![Layer::Full]) };
        let usual_period = match self.model_type() {
            "gemma2" | "gpt_oss" => Some(2),
            "cohere2" | "qwen3_next" => Some(4),
            "gemma3_text" => Some(6),
            _ => None,
        };
        let period = self.count(&[
            "sliding_window_pattern",
            "full_attention_interval",
            "attn_layer_period",
        ])?;
        let (period, offset) = (period.or(usual_period), self.count(&["attn_layer_offset"])?);
        let first_partial = self.count(&["max_window_layers"])?.filter(|_| recurrent.is_none());
        // Some layers of an unknown model may look past the window, and keeping all is always right.
        let is_uniform = ["mistral", "mixtral", "phi3", "starcoder2"].contains(&self.model_type());
        if recurrent.is_none() && period.is_none() && first_partial.is_none() && !is_uniform {
            return Ok(vec![Layer::Full]);
        }
        let is_full = |index: usize| {
            index < first_partial.unwrap_or(0)
                || period.is_some_and(|n| n > 0 && index % n == offset.unwrap_or(n - 1))
        };
        Ok((0..num_layers)
            .map(|index| if is_full(index) { Layer::Full } else { partial })
            .collect())
    }

    /// What a sliding layer is, if the model has a window.
    fn window(&self) -> Result<Option<Layer>> {
        let is_used =
            self.flag("use_sliding_window").unwrap_or(!self.model_type().starts_with("qwen"));
        let longest = self.count(&["max_position_embeddings"])?.unwrap_or(usize::MAX);
        let window = self.count(&["sliding_window"])?.filter(|&window| is_used && window > 0);
        Ok(window.map(|window_tokens| {
            if window_tokens < longest { Layer::Window { window_tokens } } else { Layer::Full }
        }))
    }

    /// What a recurrent layer is, if the model has any: a convolution's last inputs and a state.
    fn recurrent(&self, dtype: DType) -> Result<Option<Layer>> {
        let get = |keys: &[_]| self.required(keys).map(|count| count as u128);
        let (channels, kernel, state) = if self.find(&["linear_num_value_heads"]).is_some() {
            let key_dim = get(&["linear_key_head_dim"])?;
            let values = get(&["linear_num_value_heads"])? * get(&["linear_value_head_dim"])?;
            let keys = get(&["linear_num_key_heads"])? * key_dim;
            (2 * keys + values, get(&["linear_conv_kernel_dim"])?, values * key_dim)
        } else if let Some(found) = self.find(&["mamba_d_state", "state_size"]) {
            if !["mamba", "falcon_mamba", "jamba"].contains(&self.model_type()) {
                return Err(unsupported(self.find(&["model_type"]).unwrap_or(found)));
            }
            let channels = match self.model_type() {
                "jamba" => get(&["mamba_expand"])? * get(&["hidden_size"])?,
                _ => get(&["intermediate_size"])?,
            };
            (channels, get(&["conv_kernel", "mamba_d_conv"])?, channels * get(&[found.0])?)
        } else {
            return Ok(None);
        };
        let bytes = channels * kernel.saturating_sub(1) * dtype.size_in_bytes() as u128 + 4 * state;
        Ok(Some(Layer::Recurrent { state_bytes: usize::try_from(bytes).unwrap_or(usize::MAX) }))
    }
}

//! Each layer's spec, from its role and the sizes of its attention and state.

use std::collections::BTreeMap;

use super::{
    attention::{self, Heads},
    error::{HfConfigError, Result, invalid, shown, unsupported},
    families::Family,
    json::Object,
    keys::{Found, HEAD_DIM, HEADS, KV_HEADS, Keys, LAYERS, WINDOW, len_of},
    order::{self, LAYER_TYPES, Role},
    state,
};
use crate::{Array, DType, LayerSpec, Span, error::check, layout::MAX_DIMENSION};

#[derive(Clone, Copy)]
pub(super) struct DTypes {
    pub(super) kv: DType,
    /// Of a convolution's last inputs, which are activations.
    pub(super) conv: DType,
    pub(super) state: DType,
}

pub(super) fn read(
    keys: Keys,
    family: &Family,
    has_encoder: bool,
    dtypes: DTypes,
    notes: &mut Vec<String>,
) -> Result<Vec<LayerSpec>> {
    let num_layers = num_layers(keys, family)?;
    check("the number of layers", num_layers, MAX_DIMENSION)?;
    // MLA and recurrent layers never read these keys, though their configs have them. Mark the keys
    // as known, so that they are not reported as unread.
    for heads in [HEADS, KV_HEADS, HEAD_DIM, &["v_head_dim"]] {
        keys.skip(heads);
    }
    let roles = roles(keys, family, num_layers)?;
    let sources = if family.reads("num_kv_shared_layers") {
        order::shared_with(keys, &roles)?
    } else {
        vec![None; num_layers]
    };
    let has_indexer =
        if family.reads("index_head_dim") && keys.count(&["index_head_dim"])?.is_some() {
            order::has_indexer(keys, num_layers)?
        } else {
            vec![false; num_layers]
        };
    let overrides = overrides(keys, &roles)?;

    let spec = |layer: usize| {
        if let Some(source) = sources[layer] {
            return Ok(LayerSpec::shared(source));
        }
        let (keys, role) = (keys.behind(overrides.get(&layer).copied()), roles[layer]);
        let kv = || attention::array(keys, family, role, (layer, num_layers), dtypes.kv);
        let indexer = || attention::latent("indexer", keys.size(&["index_head_dim"])?, dtypes.kv);
        let state = || match family.state {
            Some(state) => state.arrays(keys, dtypes),
            None => Err(unsupported((LAYER_TYPES[0], &"linear_attention".into()))),
        };
        let window = || {
            let window = order::window(keys)?;
            Result::Ok(window.map_or(Span::Full, |window_tokens| Span::Window { window_tokens }))
        };
        let spec = match role {
            Role::Full if has_indexer[layer] => LayerSpec::new(Span::Full, [kv()?, indexer()?]),
            Role::Full => LayerSpec::new(Span::Full, [kv()?]),
            Role::Window => LayerSpec::new(window()?, [kv()?]),
            Role::Chunked => {
                let chunk = keys.count(&["attention_chunk_size"])?.filter(|tokens| *tokens > 0);
                let span = chunk.map_or(Span::Full, |chunk_tokens| Span::Chunked { chunk_tokens });
                LayerSpec::new(span, [kv()?])
            }
            Role::Cross => LayerSpec::new(Span::Cross, [kv()?]),
            Role::State => LayerSpec::new(Span::Recurrent, state()?),
            Role::FullAndState => {
                LayerSpec::new(Span::Full, [kv()?]).with(Span::Recurrent, state()?)
            }
            Role::Compressed { tokens_per_entry, has_indexer } => {
                let entries = Array::latent("compressed", kv()?.num_elements(), dtypes.kv);
                let arrays = [entries].into_iter().chain(has_indexer.then(indexer).transpose()?);
                LayerSpec::new(window()?, [kv()?])
                    .with(Span::Full, arrays.map(|a| a.with_tokens_per_entry(tokens_per_entry)))
            }
            Role::Nothing => LayerSpec::none(),
        };
        Ok(if has_encoder { spec.with(Span::Cross, [kv()?]) } else { spec })
    };
    let specs = (0..num_layers).map(spec).collect::<Result<_>>()?;

    if family.is_known()
        && family.state.is_some()
        && !roles.iter().any(|r| matches!(r, Role::State | Role::FullAndState))
    {
        keys.skip(state::HYBRID_KEYS);
    }
    if roles.iter().any(|role| matches!(role, Role::Compressed { .. })) {
        notes.push("the tokens that wait to be compressed into an entry are not counted".into());
    }
    let is_on_or_all = |(_, value): Found| *value == true || *value == "all";
    if keys.flag("is_causal")? == Some(false)
        || keys.find(&["use_bidirectional_attention"]).is_some_and(is_on_or_all)
    {
        keys.assume("attention is not causal, yet the model is taken to keep a cache".into());
    }
    if let num_drafts @ 1.. = keys.num_draft_layers()? {
        let name = keys.find(&["architectures"]).and_then(|(_, names)| names[0].as_str());
        if num_layers > num_drafts
            && name.is_some_and(|name| name.contains("NextN") || name.contains("MTP"))
        {
            keys.assume("the architecture is a draft's, but the main layers are counted".into());
        }
        notes.push(format!(
            "draft layers for multi-token prediction ({num_drafts}) are not counted, and need a \
             cache only in speculative decoding"
        ));
    }
    Ok(specs)
}

fn num_layers(keys: Keys, family: &Family) -> Result<usize> {
    let decoder = ["decoder_layers", "num_decoder_layers", "decoder_num_hidden_layers"];
    if let Some(num_layers) = keys.count(&decoder)? {
        return Ok(num_layers);
    }
    if keys.find(&["encoder_layers"]).is_some() {
        // Beside that key, `num_hidden_layers` counts the encoder's.
        return Err(HfConfigError::Missing { key: decoder[0] });
    }
    if family.heads == Heads::TwoAttentions {
        let both = keys.count(&["num_layers"])?.map(|num_blocks| 2 * num_blocks);
        return both.map_or_else(|| keys.required(LAYERS), Ok);
    }
    let listed = keys.find(LAYER_TYPES).or(keys.find(&["hybrid_override_pattern"]));
    let num_layers = keys.count(LAYERS)?.or(listed.map(|(_, list)| len_of(list)));
    num_layers.ok_or(HfConfigError::Missing { key: LAYERS[0] })
}

/// Each layer's role. It states an assumption where the roles and the window disagree.
fn roles(keys: Keys, family: &Family, num_layers: usize) -> Result<Vec<Role>> {
    let mut roles = order::roles(keys, family.order, num_layers)?;
    if family.heads == Heads::WiderInFull {
        // Gemma 4 ends in a full layer, whatever its list says.
        roles[num_layers - 1] = Role::Full;
    }
    let slides = roles.iter().any(|role| matches!(role, Role::Window | Role::Compressed { .. }));
    let is_listed = keys.find(LAYER_TYPES).is_some();
    let is_explained = slides || is_listed || keys.find(&["max_window_layers"]).is_some();
    let attention = keys.behind(keys.section("attn_config")?);
    if attention.find(WINDOW).is_some() && !is_explained && order::window(attention)?.is_some() {
        keys.assume("the config has a window, but no layer is known to use it".into());
    }
    if slides
        && !family.reads("use_sliding_window")
        && keys.flag("use_sliding_window")? == Some(false)
        && order::given_window(keys)?.is_some()
    {
        keys.assume(
            "`use_sliding_window` is taken to turn the window off, though the family's code may \
             ignore that key"
                .into(),
        );
    }
    if slides && is_listed && keys.find(WINDOW).is_none() && keys.count(WINDOW)?.is_none() {
        keys.assume("the sliding layers have no window, and are taken to keep every token".into());
    }
    if roles.contains(&Role::Chunked)
        && is_listed
        && keys.count(&["attention_chunk_size"])?.is_none()
    {
        keys.assume(
            "the chunked layers have no chunk size, and are taken to keep every token".into(),
        );
    }
    Ok(roles)
}

/// The values that single layers have in place of the model's, by layer.
fn overrides<'a>(keys: Keys<'a>, roles: &[Role]) -> Result<BTreeMap<usize, &'a Object>> {
    let key = "per_layer_config";
    let mut overrides = BTreeMap::new();
    for (number, values) in keys.section(key)?.into_iter().flatten() {
        let layer = number.parse().ok().filter(|layer| *layer < roles.len());
        let (Some(layer), Some(values)) = (layer, values.as_object()) else {
            let expected = "an object for each of some layers, by their numbers".into();
            return Err(invalid((key, &serde_json::json!({ number: values })), expected));
        };
        let is_understood = |name: &str| match name {
            "head_dim" | "num_key_value_heads" | "num_attention_heads" => true,
            "sliding_window" => roles[layer] == Role::Window,
            _ => name.ends_with("intermediate_size"),
        };
        if let Some((name, _)) = values.iter().find(|(k, v)| v.is_null() || !is_understood(k)) {
            let name = shown(name);
            keys.assume(format!("`{name}` in `{key}` may change the cache, and is taken not to"));
        }
        overrides.insert(layer, values);
    }
    Ok(overrides)
}

//! Which layer of a model is of which kind.
//!
//! A recent config lists its layers in `layer_types`, and that list always wins. For older ones each
//! family has a [`LayerOrder`], the rule by which transformers would fill the list in.

use serde_json::Value;

use super::{
    error::{HfConfigError, Result, invalid, unsupported},
    keys::{Keys, WINDOW, whole},
};

pub(super) const LAYER_TYPES: &[&str] = &["layer_types", "layers_block_type"];

/// The keys that the rules read. They say nothing new beside a list of layers.
const ORDER_KEYS: &[&str] = &[
    "attention_types",
    "attn_layer_indices",
    "attn_layer_offset",
    "attn_layer_period",
    "attn_type_list",
    "compress_ratios",
    "full_attention_interval",
    "full_attn_idxs",
    "global_attention_every_n_layers",
    "global_attn_every_n_layers",
    "hybrid_layer_ids",
    "hybrid_layer_pattern",
    "hybrid_override_pattern",
    "layer_group_size",
    "max_window_layers",
    "order_of_interleaved_layers",
    "prefix_dense_sliding_window_pattern",
    "sliding_window_pattern",
    "_sliding_window_pattern",
    "use_sliding_window",
];

/// What a layer does with the sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Full,
    Window,
    Chunked,
    /// Attention to an encoder's output, and not to the sequence.
    Cross,
    State,
    FullAndState,
    /// A window, and one entry for so many tokens of the whole sequence.
    Compressed {
        tokens_per_entry: usize,
        has_indexer: bool,
    },
    Nothing,
}

use Role::{Chunked, Compressed, Cross, Full, FullAndState, Nothing, State, Window};

#[derive(Clone, Copy)]
pub(super) enum LayerOrder {
    /// These roles, repeated.
    Cycle(&'static [Role]),
    /// This key gives a period. The last layer of each period is full, and the others have the role.
    Every(&'static str, Role),
    /// This key lists the full layers, and the others are recurrent.
    FullAt(&'static str),
    Rule(fn(Keys, usize) -> Result<Vec<Role>>),
    /// The config must list its layers.
    Listed,
}

pub(super) fn roles(keys: Keys, order: LayerOrder, num_layers: usize) -> Result<Vec<Role>> {
    let rates = keys.section("compress_rates")?;
    let compressed = |name: &str, usual, has_indexer| {
        let rate = rates.and_then(|rates| rates.get(name)).map_or(Some(usual), whole);
        Some(Compressed { tokens_per_entry: rate.filter(|rate| *rate > 0)?, has_indexer })
    };
    let role = |name: &Value| match name.as_str()? {
        "full_attention" | "attention" => Some(Full),
        "indexed_attention" | "deepseek_sparse_attention" => Some(Full),
        "sliding_attention" => Some(Window),
        "chunked_attention" => Some(Chunked),
        "linear_attention" | "mamba" | "conv" => Some(State),
        "hybrid" => Some(FullAndState),
        name @ "compressed_sparse_attention" => compressed(name, 4, true),
        name @ "heavily_compressed_attention" => compressed(name, 128, false),
        "mlp" | "moe" => Some(Nothing),
        _ => None,
    };
    if let Some(listed) = keys.for_each_layer(LAYER_TYPES, num_layers, role)? {
        keys.skip(ORDER_KEYS);
        return Ok(listed);
    }
    match order {
        LayerOrder::Cycle(roles) => Ok(cycle(roles, num_layers)),
        LayerOrder::Every(key, other) => every(keys, key, other, num_layers),
        LayerOrder::FullAt(key) => {
            let is_full = keys.listed_layers(key, 0, num_layers)?.unwrap_or_default();
            Ok(full_where(num_layers, State, |layer| is_full.get(layer) == Some(&true)))
        }
        LayerOrder::Rule(rule) => rule(keys, num_layers),
        LayerOrder::Listed => Err(HfConfigError::Missing { key: LAYER_TYPES[0] }),
    }
}

/// The window of the model's sliding layers, unless it is off or no sequence can outgrow it.
pub(super) fn window(keys: Keys) -> Result<Option<usize>> {
    if keys.flag("use_sliding_window")? == Some(false) {
        keys.skip(WINDOW);
        keys.skip(&["max_window_layers"]);
        return Ok(None);
    }
    given_window(keys)
}

/// As [`window`], whatever `use_sliding_window` says.
pub(super) fn given_window(keys: Keys) -> Result<Option<usize>> {
    if keys.find(WINDOW).is_some_and(|(_, tokens)| *tokens == -1 || *tokens == "Infinity") {
        return Ok(None);
    }
    let (window, longest) = (keys.count(WINDOW)?, longest_sequence(keys)?);
    Ok(window.filter(|window| (1..longest).contains(window)))
}

/// Scaled rotary embeddings may stretch a sequence past `max_position_embeddings`.
fn longest_sequence(keys: Keys) -> Result<usize> {
    let Some(longest) = keys.count(&["max_position_embeddings"])? else { return Ok(usize::MAX) };
    let stretched = keys.find(&["rope_scaling", "rope_parameters"]).and_then(|(_, rope)| {
        let original = whole(&rope["original_max_position_embeddings"]).unwrap_or(longest);
        Some((original as f64 * rope["factor"].as_f64()?) as usize)
    });
    Ok(longest.max(stretched.unwrap_or(0)))
}

fn cycle(roles: &[Role], num_layers: usize) -> Vec<Role> {
    roles.iter().copied().cycle().take(num_layers).collect()
}

fn full_where(num_layers: usize, other: Role, is_full: impl Fn(usize) -> bool) -> Vec<Role> {
    (0..num_layers).map(|layer| if is_full(layer) { Full } else { other }).collect()
}

fn every(keys: Keys, key: &'static str, other: Role, num_layers: usize) -> Result<Vec<Role>> {
    let period = keys.size(&[key])?;
    keys.skip(&["order_of_interleaved_layers"]);
    Ok(full_where(num_layers, other, |layer| (layer + 1) % period == 0))
}

/// A list of two kinds, by number.
fn numbered(
    keys: Keys,
    key: &'static str,
    num_layers: usize,
    kinds: [Role; 2],
) -> Result<Option<Vec<Role>>> {
    keys.for_each_layer(&[key], num_layers, |number| kinds.get(whole(number)?).copied())
}

/// What the keys suggest, for a family that is not known.
pub(super) fn unknown(keys: Keys, num_layers: usize) -> Result<Vec<Role>> {
    let has = |key| keys.find(&[key]).is_some();
    if has("linear_num_value_heads") {
        every(keys, "full_attention_interval", State, num_layers)
    } else if window(keys)?.is_none() {
        Ok(vec![Full; num_layers])
    } else if has("sliding_window_pattern") {
        exaone(keys, num_layers)
    } else if has("max_window_layers") {
        qwen(keys, num_layers)
    } else {
        Ok(vec![Full; num_layers])
    }
}

pub(super) fn qwen(keys: Keys, num_layers: usize) -> Result<Vec<Role>> {
    let has_window = window(keys)?.is_some();
    keys.skip(&["max_window_layers"]);
    let first = if has_window { keys.required(&["max_window_layers"])? } else { num_layers };
    Ok(full_where(num_layers, Window, |layer| layer < first))
}

pub(super) fn qwen2_moe(keys: Keys, num_layers: usize) -> Result<Vec<Role>> {
    let end = keys.required(&["max_window_layers"])?;
    Ok(full_where(num_layers, Window, |layer| layer % 2 == 1 || layer >= end))
}

/// Every layer slides, whatever `max_window_layers` says.
pub(super) fn qwen3_moe(keys: Keys, num_layers: usize) -> Result<Vec<Role>> {
    keys.skip(&["max_window_layers"]);
    Ok(vec![Window; num_layers])
}

/// The period may be spelled out, as in `LLLG`.
pub(super) fn exaone(keys: Keys, num_layers: usize) -> Result<Vec<Role>> {
    let key = "sliding_window_pattern";
    match keys.find(&[key]) {
        _ if window(keys)?.is_none() => Ok(vec![Full; num_layers]),
        Some(found @ (_, Value::String(letters))) => {
            let role = |letter| [(b'L', Window), (b'G', Full)].into_iter().find(|r| r.0 == letter);
            let roles: Option<Vec<_>> = letters.bytes().map(|b| Some(role(b)?.1)).collect();
            let roles =
                roles.filter(|roles| !roles.is_empty()).ok_or_else(|| unsupported(found))?;
            Ok(cycle(&roles, num_layers))
        }
        _ => every(keys, key, Window, num_layers),
    }
}

pub(super) fn gemma4(_: Keys, num_layers: usize) -> Result<Vec<Role>> {
    Ok(full_where(num_layers, Window, |layer| layer % 6 == 5 || layer + 1 == num_layers))
}

/// Periods of four, counted from the last layer.
pub(super) fn muse(_: Keys, num_layers: usize) -> Result<Vec<Role>> {
    Ok(full_where(num_layers, Window, |layer| (num_layers - 1 - layer).is_multiple_of(4)))
}

/// For each layer, whether it has rotary embeddings. The key's name says the opposite.
fn has_rope(keys: Keys, num_layers: usize) -> Result<Vec<bool>> {
    let key = ["no_rope_layers"];
    if keys.find(&key).is_some_and(|(_, list)| list.as_array().is_none_or(|list| !list.is_empty()))
        && let Some(listed) = keys.for_each_layer(&key, num_layers, |n| Some(whole(n)? != 0))?
    {
        return Ok(listed);
    }
    let period = keys.size(&["no_rope_layer_interval"])?;
    Ok((1..=num_layers).map(|number| number % period != 0).collect())
}

pub(super) fn llama4(keys: Keys, num_layers: usize) -> Result<Vec<Role>> {
    let has_rope = has_rope(keys, num_layers)?;
    Ok(full_where(num_layers, Chunked, |layer| !has_rope[layer]))
}

pub(super) fn smollm3(keys: Keys, num_layers: usize) -> Result<Vec<Role>> {
    let has_rope = has_rope(keys, num_layers)?;
    Ok(full_where(num_layers, Window, |layer| has_rope[layer]))
}

pub(super) fn mllama(keys: Keys, num_layers: usize) -> Result<Vec<Role>> {
    let listed = keys.listed_layers("cross_attention_layers", 0, num_layers)?;
    let is_cross = |layer| listed.as_ref().map_or(layer % 5 == 3 && layer < 40, |l| l[layer]);
    Ok(full_where(num_layers, Cross, |layer| !is_cross(layer)))
}

pub(super) fn mimo(keys: Keys, num_layers: usize) -> Result<Vec<Role>> {
    // A copy of the window, which the model does not read.
    keys.skip(&["attention_chunk_size"]);
    let usual = || full_where(num_layers, Window, |layer| layer == 0 || layer % 6 == 5);
    Ok(numbered(keys, "hybrid_layer_pattern", num_layers, [Full, Window])?.unwrap_or_else(usual))
}

pub(super) fn minimax(keys: Keys, num_layers: usize) -> Result<Vec<Role>> {
    let listed = numbered(keys, "attn_type_list", num_layers, [State, Full])?;
    Ok(listed.unwrap_or_else(|| cycle(&[Full, State], num_layers)))
}

/// Its authors' config still lists the kinds of its predecessor, all of them full.
pub(super) fn minimax_m2(keys: Keys, num_layers: usize) -> Result<Vec<Role>> {
    let listed = numbered(keys, "attn_type_list", num_layers, [State, Full])?;
    Ok(listed.unwrap_or_else(|| vec![Full; num_layers]))
}

pub(super) fn gpt_neo(keys: Keys, num_layers: usize) -> Result<Vec<Role>> {
    let role =
        |name: &Value| [("global", Full), ("local", Window)].into_iter().find(|r| name == r.0);
    match keys.for_each_layer(&["attention_layers"], num_layers, |name| Some(role(name)?.1))? {
        Some(listed) => {
            keys.skip(&["attention_types"]);
            Ok(listed)
        }
        None => Ok(cycle(&[Full, Window], num_layers)),
    }
}

fn period_and_offset(keys: Keys) -> Result<impl Fn(usize) -> bool> {
    let (period, offset) =
        (keys.size(&["attn_layer_period"])?, keys.required(&["attn_layer_offset"])?);
    Ok(move |layer| layer % period == offset)
}

pub(super) fn jamba(keys: Keys, num_layers: usize) -> Result<Vec<Role>> {
    Ok(full_where(num_layers, State, period_and_offset(keys)?))
}

pub(super) fn zamba(keys: Keys, num_layers: usize) -> Result<Vec<Role>> {
    let has_attention = period_and_offset(keys)?;
    let is_hybrid = |layer: usize| layer.checked_sub(3).map_or(layer == 2, &has_attention);
    Ok((0..num_layers).map(|layer| if is_hybrid(layer) { FullAndState } else { State }).collect())
}

pub(super) fn recurrent_gemma(keys: Keys, num_layers: usize) -> Result<Vec<Role>> {
    let Some(found) = keys.find(&["block_types", "_block_types"]) else {
        return Ok(cycle(&[State, State, Window], num_layers));
    };
    let role = |name: &Value| {
        [("recurrent", State), ("attention", Window)].into_iter().find(|r| name == r.0)
    };
    let names = found.1.as_array().filter(|names| !names.is_empty());
    let roles: Option<Vec<_>> =
        names.and_then(|names| names.iter().map(|name| Some(role(name)?.1)).collect());
    Ok(cycle(&roles.ok_or_else(|| unsupported(found))?, num_layers))
}

pub(super) fn nemotron_h(keys: Keys, num_layers: usize) -> Result<Vec<Role>> {
    let key = "hybrid_override_pattern";
    let role = |letter: &Value| match letter.as_str()? {
        "M" => Some(State),
        "*" => Some(Full),
        "-" | "E" => Some(Nothing),
        _ => None,
    };
    keys.for_each_layer(&[key], num_layers, role)?.ok_or(HfConfigError::Missing { key })
}

/// Layers whose attention was removed by an architecture search keep nothing.
pub(super) fn nemotron_nas(keys: Keys, num_layers: usize) -> Result<Vec<Role>> {
    let role = |block: &Value| {
        let attention = block.get("attention")?;
        let is_on = |key| attention[key] == true;
        if is_on("no_op") || is_on("replace_with_linear") {
            return Some(Nothing);
        }
        attention["window_length"].is_null().then_some(Full)
    };
    let listed = keys.for_each_layer(&["block_configs"], num_layers, role)?;
    Ok(listed.unwrap_or_else(|| vec![Full; num_layers]))
}

pub(super) fn lfm2(keys: Keys, num_layers: usize) -> Result<Vec<Role>> {
    let listed = keys.listed_layers("full_attn_idxs", 0, num_layers)?;
    Ok(full_where(num_layers, State, |layer| listed.as_ref().is_none_or(|listed| listed[layer])))
}

pub(super) fn kimi_linear(keys: Keys, num_layers: usize) -> Result<Vec<Role>> {
    let keys = keys.behind(keys.section("linear_attn_config")?);
    let listed = keys.listed_layers("full_attn_layers", 1, num_layers)?;
    let is_full = |layer| listed.as_ref().map_or(layer > 0 && layer % 4 == 0, |l| l[layer]);
    Ok(full_where(num_layers, State, is_full))
}

pub(super) fn deepseek_v4(keys: Keys, num_layers: usize) -> Result<Vec<Role>> {
    let role = |ratio: &Value| match whole(ratio)? {
        0 => Some(Window),
        ratio @ (4 | 128) => Some(Compressed { tokens_per_entry: ratio, has_indexer: ratio == 4 }),
        _ => None,
    };
    let key = "compress_ratios";
    keys.for_each_layer(&[key], num_layers, role)?.ok_or(HfConfigError::Missing { key })
}

/// For each layer, whether it has an indexer of its own, in a model with sparse attention.
pub(super) fn has_indexer(keys: Keys, num_layers: usize) -> Result<Vec<bool>> {
    let has = |kind: &Value| match kind.as_str()? {
        "full" | "F" => Some(true),
        "shared" | "S" => Some(false),
        _ => None,
    };
    let (period, offset) = (["index_topk_freq"], ["index_skip_topk_offset"]);
    let period = keys.count(&period)?.unwrap_or(1).max(1);
    let offset = keys.count(&offset)?.unwrap_or(2);
    let usual = || (1..=num_layers).map(|n| n.saturating_sub(offset) % period == 0).collect();
    let listed = keys.for_each_layer(&["indexer_types", "index_topk_pattern"], num_layers, has)?;
    Ok(listed.unwrap_or_else(usual))
}

/// For each layer, the earlier one whose cache it reads. In Gemma the last layers read that of the
/// last layer before them that has the same role.
pub(super) fn shared_with(keys: Keys, roles: &[Role]) -> Result<Vec<Option<usize>>> {
    let key = ["num_kv_shared_layers"];
    let num_shared = keys.count(&key)?.unwrap_or(0);
    let first = roles.len().saturating_sub(num_shared);
    let source = |(layer, role)| match roles[..first].iter().rposition(|other| other == role) {
        _ if layer < first => Ok(None),
        None => Err(invalid(
            (key[0], &num_shared.into()),
            "small enough to leave a layer of each kind with a cache of its own".into(),
        )),
        source => Ok(source),
    };
    roles.iter().enumerate().map(source).collect()
}

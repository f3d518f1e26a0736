//! A small Llama with seeded weights, and its outputs from a model of candle's that caches nothing.

use std::{collections::HashMap, fs, path::Path};

use anyhow::Result;
use candle_core::{DType, Device::Cpu, Tensor, safetensors};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Llama, LlamaConfig};
use fastrand::Rng;
use serde_json::json;

use crate::{Case, Reference};

const VOCABULARY: usize = 256;
const HIDDEN: usize = 64;
const NUM_LAYERS: usize = 3;
const NUM_HEADS: usize = 4;
const NUM_KV_HEADS: usize = 2;
const OUTPUT_TOKENS: usize = 20;
/// How many tokens each prompt shares with the one before, and how many it then adds.
const PROMPTS: [(usize, usize); 5] = [(0, 230), (200, 37), (0, 320), (0, 9), (9, 120)];

/// Writes the model to `folder`, as Hugging Face would.
pub fn create(folder: &Path) -> Result<Reference> {
    let config = json!({
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": NUM_LAYERS,
        "num_attention_heads": NUM_HEADS,
        "num_key_value_heads": NUM_KV_HEADS,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1000.0,
    });
    let mut rng = Rng::with_seed(7);
    let weights = weights(&mut rng)?;
    fs::write(folder.join("config.json"), config.to_string())?;
    safetensors::save(&weights, folder.join("model.safetensors"))?;

    let config = serde_json::from_value::<LlamaConfig>(config)?.into_config(false);
    let llama = Llama::load(VarBuilder::from_tensors(weights, DType::F32, &Cpu), &config)?;
    let mut no_cache = Cache::new(false, DType::F32, &config, &Cpu)?;
    let (mut prompt, mut cases) = (Vec::new(), Vec::new());
    for (num_shared, num_added) in PROMPTS {
        prompt.truncate(num_shared);
        prompt.extend((0..num_added).map(|_| rng.u32(..VOCABULARY as u32)));
        let mut tokens = prompt.clone();
        for _ in 0..OUTPUT_TOKENS {
            let input = Tensor::new(&tokens[..], &Cpu)?.unsqueeze(0)?;
            tokens.push(llama.forward(&input, 0, &mut no_cache)?.get(0)?.argmax(0)?.to_scalar()?);
        }
        let (name, output_ids) =
            (format!("seeded_{}", cases.len()), tokens.split_off(prompt.len()));
        cases.push(Case { name, prompt_ids: tokens, output_ids });
    }
    Ok(Reference { cases })
}

/// They are so large that attention is sharp, and a few wrong slots change the output.
fn weights(rng: &mut Rng) -> Result<HashMap<String, Tensor>> {
    let kv = HIDDEN / NUM_HEADS * NUM_KV_HEADS;
    let mut shapes = vec![
        ("model.embed_tokens".into(), vec![VOCABULARY, HIDDEN]),
        ("model.norm".into(), vec![HIDDEN]),
        ("lm_head".into(), vec![VOCABULARY, HIDDEN]),
    ];
    for layer in 0..NUM_LAYERS {
        let mut add = |names: &[&str], shape: &[usize]| {
            let entry = |name| (format!("model.layers.{layer}.{name}"), shape.to_vec());
            shapes.extend(names.iter().map(entry));
        };
        add(&["input_layernorm", "post_attention_layernorm"], &[HIDDEN]);
        add(&["self_attn.q_proj", "self_attn.o_proj"], &[HIDDEN, HIDDEN]);
        add(&["self_attn.k_proj", "self_attn.v_proj"], &[kv, HIDDEN]);
        add(&["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"], &[HIDDEN, HIDDEN]);
    }
    let weight = |(name, shape): (String, Vec<usize>)| {
        let values = (0..shape.iter().product()).map(|_| 1.5 * (rng.f32() - 0.5)).collect();
        Ok((name + ".weight", Tensor::from_vec(values, shape, &Cpu)?))
    };
    shapes.into_iter().map(weight).collect()
}

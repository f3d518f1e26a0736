//! A Hugging Face Llama, run by `candle-transformers`. It knows nothing of blocks.
//!
//! The model is `llama2_c`, because that one lets its caller see and set the K and V that it caches.

use std::{fs, mem, path::Path};

use anyhow::{Result, ensure};
use candle_core::{DType, Device::Cpu, IndexOp, Tensor, safetensors};
use candle_nn::VarBuilder;
use candle_transformers::models::{llama::LlamaConfig, llama2_c};
use infermem::KvLayout;
use sha2::{Digest, Sha256};

/// A layer's K and V, each as `[1, token, head, dim]`.
pub type KeysAndValues = (Tensor, Tensor);

pub struct Model {
    llama: llama2_c::Llama,
    cache: llama2_c::Cache,
    /// Changes whenever K and V would.
    pub fingerprint: Vec<u8>,
}

impl Model {
    /// Reads `config.json` and `model.safetensors`.
    pub fn load(folder: &Path) -> Result<Self> {
        let json = fs::read(folder.join("config.json"))?;
        let bytes = fs::read(folder.join("model.safetensors"))?;
        // The order of K's dimensions is this model's own, so its name is part of the digest.
        let fingerprint = Sha256::new_with_prefix("llama2_c").chain_update(&json);
        let fingerprint = fingerprint.chain_update(&bytes).finalize().to_vec();

        let hf: LlamaConfig = serde_json::from_slice(&json)?;
        ensure!(hf.rope_scaling.is_none(), "llama2_c has no RoPE scaling");
        let config = llama2_c::Config {
            dim: hf.hidden_size,
            hidden_dim: hf.intermediate_size,
            n_layers: hf.num_hidden_layers,
            n_heads: hf.num_attention_heads,
            n_kv_heads: hf.num_key_value_heads(),
            vocab_size: hf.vocab_size,
            seq_len: hf.max_position_embeddings,
            norm_eps: hf.rms_norm_eps,
        };
        let head_dim = config.dim / config.n_heads;

        let mut weights = safetensors::load_buffer(&bytes, &Cpu)?;
        for (name, weight) in &mut weights {
            *weight = weight.to_dtype(DType::F32)?;
            if name.ends_with("q_proj.weight") || name.ends_with("k_proj.weight") {
                *weight = interleave_halves(weight, head_dim)?;
            }
        }
        if let Some(embedding) = weights.get("model.embed_tokens.weight").cloned()
            && hf.tie_word_embeddings == Some(true)
        {
            weights.insert("lm_head.weight".into(), embedding);
        }
        let angles = rope_angles(hf.rope_theta, config.seq_len, head_dim)?;
        weights.insert("freq_cis_real".into(), angles.cos()?);
        weights.insert("freq_cis_imag".into(), angles.sin()?);

        let weights = VarBuilder::from_tensors(weights, DType::F32, &Cpu);
        let cache = llama2_c::Cache::new(true, &config, weights.clone())?;
        Ok(Self { llama: llama2_c::Llama::load(weights, config)?, cache, fingerprint })
    }

    pub fn layout(&self) -> KvLayout {
        let llama2_c::Config { n_layers, n_kv_heads, dim, n_heads, .. } = self.llama.config;
        KvLayout::new(n_layers, n_kv_heads, dim / n_heads, infermem::DType::F32)
    }

    /// Computes `tokens`, which follow the `start` tokens of `past`. Returns the likeliest next token,
    /// and each layer's K and V for `tokens` alone.
    pub fn forward(
        &mut self,
        tokens: &[u32],
        start: usize,
        past: Vec<KeysAndValues>,
    ) -> Result<(u32, Vec<KeysAndValues>)> {
        self.cache.kvs = past.into_iter().map(|layer| (start > 0).then_some(layer)).collect();
        let input = Tensor::new(tokens, &Cpu)?.unsqueeze(0)?;
        let logits = self.llama.forward(&input, start, &mut self.cache)?;
        let next = logits.i((0, tokens.len() - 1))?.argmax(0)?.to_scalar()?;

        let new = |(k, v): KeysAndValues| Ok((k.i((.., start..))?, v.i((.., start..))?));
        let layers = mem::take(&mut self.cache.kvs).into_iter().flatten();
        Ok((next, layers.map(new).collect::<Result<_>>()?))
    }
}

/// Hugging Face rotates dimension `i` of a head with `i + head_dim / 2`, and `llama2_c` rotates
/// neighbours. So the rows of each head's two halves must alternate.
fn interleave_halves(weight: &Tensor, head_dim: usize) -> Result<Tensor> {
    let halves = weight.reshape(((), 2, head_dim / 2, weight.dim(1)?))?;
    Ok(halves.transpose(1, 2)?.reshape(weight.shape())?)
}

/// As `[position, pair of dimensions]`. By itself `llama2_c` would take a base of 10,000.
fn rope_angles(base: f32, num_positions: usize, head_dim: usize) -> Result<Tensor> {
    let frequencies = (0..head_dim).step_by(2).map(|i| 1.0 / base.powf(i as f32 / head_dim as f32));
    let positions = Tensor::arange(0f32, num_positions as f32, &Cpu)?.unsqueeze(1)?;
    Ok(positions.broadcast_mul(&Tensor::from_iter(frequencies, &Cpu)?)?)
}

//! The model's weights, each in a private block of the pool.

use anyhow::Result;
use infermem::device::{Buffer, Stream};
use infermem::dtype::{DType, bf16};
use infermem::pool::{BlockSpec, MemoryPool};

use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::kernels::pack;

/// Adds a block to the pool and takes it. It lives as long as any clone of its buffer.
pub fn private_block(pool: &mut MemoryPool, num_elements: usize, dtype: DType) -> Result<Buffer> {
    pool.allocate_private_blocks([BlockSpec::new(num_elements, dtype)])?;
    Ok(pool.get_private_block(num_elements, dtype)?.payload().clone())
}

/// A bf16 matrix, packed for the product kernel.
#[derive(Clone, Debug)]
pub struct Matrix {
    pub packed: Buffer,
    pub num_inputs: usize,
    pub num_outputs: usize,
}

#[derive(Debug)]
pub struct Layer {
    pub attention_norm: Buffer,
    pub qkv: Matrix,
    pub attention_out: Matrix,
    pub mlp_norm: Buffer,
    pub gate_up: Matrix,
    pub down: Matrix,
}

#[derive(Debug)]
pub struct Weights {
    pub embedding: Matrix,
    pub layers: Vec<Layer>,
    pub norm: Buffer,
    pub head: Matrix,
}

impl Weights {
    pub fn load(
        checkpoint: &Checkpoint,
        config: &Config,
        pool: &mut MemoryPool,
        stream: &Stream,
    ) -> Result<Self> {
        let Config { hidden_size, vocab_size, .. } = *config;
        let mut loader = Loader { checkpoint, config, pool, stream };
        let embedding = loader.matrix("model.", &[("embed_tokens", vocab_size)], hidden_size)?;
        let head = match config.tied_embeddings {
            true => embedding.clone(),
            false => loader.matrix("", &[("lm_head", vocab_size)], hidden_size)?,
        };
        let layers = (0..config.num_layers).map(|i| loader.layer(i)).collect::<Result<_>>()?;
        Ok(Self { embedding, layers, norm: loader.norm("model.norm")?, head })
    }

    /// The bytes of weights that a step reads in full, without padding.
    pub fn step_bytes(&self) -> usize {
        let matrices =
            self.layers.iter().flat_map(|l| [&l.qkv, &l.attention_out, &l.gate_up, &l.down]);
        let len: usize = matrices.chain([&self.head]).map(|m| m.num_inputs * m.num_outputs).sum();
        len * size_of::<bf16>() + (2 * self.layers.len() + 1) * self.norm.len_bytes()
    }
}

struct Loader<'a> {
    checkpoint: &'a Checkpoint,
    config: &'a Config,
    pool: &'a mut MemoryPool,
    stream: &'a Stream,
}

impl Loader<'_> {
    fn layer(&mut self, index: usize) -> Result<Layer> {
        let Config { hidden_size: hidden, mlp_size: mlp, heads, .. } = *self.config;
        let (query, kv) = (heads.query_size(), heads.kv_size());
        let layer = format!("model.layers.{index}");
        let (attention, dense) = (&format!("{layer}.self_attn."), &format!("{layer}.mlp."));
        Ok(Layer {
            attention_norm: self.norm(&format!("{layer}.input_layernorm"))?,
            qkv: self.matrix(
                attention,
                &[("q_proj", query), ("k_proj", kv), ("v_proj", kv)],
                hidden,
            )?,
            attention_out: self.matrix(attention, &[("o_proj", hidden)], query)?,
            mlp_norm: self.norm(&format!("{layer}.post_attention_layernorm"))?,
            gate_up: self.matrix(dense, &[("gate_proj", mlp), ("up_proj", mlp)], hidden)?,
            down: self.matrix(dense, &[("down_proj", hidden)], mlp)?,
        })
    }

    /// Stacks matrices that take the same input, each given by its name and number of outputs.
    fn matrix(
        &mut self,
        prefix: &str,
        parts: &[(&str, usize)],
        num_inputs: usize,
    ) -> Result<Matrix> {
        let mut rows = Vec::new();
        for &(name, outputs) in parts {
            let weight =
                self.checkpoint.weight(&format!("{prefix}{name}"), &[outputs, num_inputs])?;
            rows.extend(weight.chunks(num_inputs));
        }
        let packed = self.upload(bytemuck::cast_slice(&pack(&rows, num_inputs)))?;
        Ok(Matrix { packed, num_inputs, num_outputs: rows.len() })
    }

    fn norm(&mut self, name: &str) -> Result<Buffer> {
        let weight = self.checkpoint.weight(name, &[self.config.hidden_size])?;
        self.upload(&weight.iter().copied().map(bf16::from_le_bytes).collect::<Vec<_>>())
    }

    fn upload(&mut self, values: &[bf16]) -> Result<Buffer> {
        let buffer = private_block(self.pool, values.len(), DType::BF16)?;
        self.stream.upload(values, &buffer)?;
        Ok(buffer)
    }
}

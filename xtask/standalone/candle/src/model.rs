//! One attention layer with made-up weights. It knows nothing of blocks.

use candle_core::{D, DType, Device::Cpu, IndexOp, Result, Tensor};

pub const NUM_HEADS: usize = 2;
pub const HEAD_DIM: usize = 8;

/// Q, K and V for each token id and for each position, as `[row, Q or K or V, head, dim]`.
pub struct Model {
    by_token: Tensor,
    by_position: Tensor,
}

impl Model {
    pub fn new() -> Result<Self> {
        // Scrambled, so that a wrong slot shows, but the same on every run.
        let table = |seed: f64| {
            let ramp = Tensor::arange(0f32, (64 * 3 * NUM_HEADS * HEAD_DIM) as f32, &Cpu)?;
            (ramp.sqr()? * seed)?.sin()?.reshape((64, 3, NUM_HEADS, HEAD_DIM))
        };
        Ok(Self { by_token: table(0.37)?, by_position: table(0.59)? })
    }

    /// Q as `[token, head, dim]`, and K and V as `[token, K or V, head, dim]`.
    pub fn project(&self, tokens: &[u32], positions: &[i64]) -> Result<(Tensor, Tensor)> {
        let qkv = (self.by_token.index_select(&Tensor::new(tokens, &Cpu)?, 0)?
            + self.by_position.index_select(&Tensor::new(positions, &Cpu)?, 0)?)?;
        Ok((qkv.i((.., 0))?, qkv.i((.., 1..))?.force_contiguous()?))
    }

    /// The output for a whole sequence, computed from nothing but its tokens.
    pub fn unpaged(&self, tokens: &[u32]) -> Result<Tensor> {
        let positions: Vec<_> = (0..tokens.len() as i64).collect();
        let (q, kv) = self.project(tokens, &positions)?;
        attention(&q, &kv)
    }
}

/// Causal attention, where the queries are the last tokens of the context.
pub fn attention(q: &Tensor, kv: &Tensor) -> Result<Tensor> {
    let (num_queries, context_len) = (q.dim(0)?, kv.dim(0)?);
    let by_head = |tensor: &Tensor| tensor.transpose(0, 1)?.contiguous();
    let (q, k, v) = (by_head(q)?, by_head(&kv.i((.., 0))?)?, by_head(&kv.i((.., 1))?)?);

    let mask = Tensor::tril2(context_len, DType::F32, &Cpu)?.i(context_len - num_queries..)?;
    let scores = (q.matmul(&k.t()?)? / (HEAD_DIM as f64).sqrt())?;
    let weights = scores.exp()?.broadcast_mul(&mask)?;
    weights.broadcast_div(&weights.sum_keepdim(D::Minus1)?)?.matmul(&v)?.transpose(0, 1)
}

//! The messages: one step's outputs, as vLLM 0.35.0's engine core sends them.

use anyhow::Result;
use infermem_wire::{Bytes, Decoder, Tensor};

use crate::engine_outputs::{Logprobs, Outputs};

/// Written by vLLM 0.35.0: 256 outputs, each with a request id and one token.
pub const PLAIN: &[u8] = include_bytes!("engine_outputs_256.bin");

/// [`PLAIN`], with each output's `new_logprobs` set to three NumPy arrays and `None`: token ids
/// (`<i4`, [1, 6]), their logprobs (`<f4`, [1, 6]) and a rank (`<i8`, [1]). All are inline.
pub fn with_tensors() -> Result<Outputs<Tensor>> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut message: Outputs<Tensor> = Decoder::new().decode(&[Bytes::from_static(PLAIN)])?;
    for output in &mut message.outputs {
        let token_ids = (0..6).map(|_| rng.i32(0..150_000)).collect();
        let logprobs = (0..6).map(|_| -rng.f32()).collect();
        output.new_logprobs = Some(Box::new(Logprobs {
            logprob_token_ids: Tensor::from_vec(token_ids, &[1, 6])?.to_numpy()?,
            logprobs: Tensor::from_vec(logprobs, &[1, 6])?.to_numpy()?,
            sampled_token_ranks: Tensor::from_vec(vec![1i64], &[1])?.to_numpy()?,
            cu_num_generated_tokens: None,
        }));
    }
    Ok(message)
}

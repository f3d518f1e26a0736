//! The messages: one step's outputs, as vLLM 0.35.0's engine core sends them.
//!
//! The types are generic over the array, `A`. Fields that are never set have simpler types than vLLM's.

use anyhow::Result;
use infermem_wire::{Bytes, Decoder, Tensor};
use serde::{Deserialize, Serialize};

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

/// `EngineCoreOutputs`.
#[derive(Serialize, Deserialize)]
#[serde(rename = "array_like")]
pub struct Outputs<A> {
    engine_index: u32,
    outputs: Vec<Output<A>>,
    scheduler_stats: Option<u32>,
    timestamp: f64,
    utility_output: Option<u32>,
    finished_requests: Option<Vec<String>>,
    wave_complete: Option<u32>,
    start_wave: Option<u32>,
    weight_version: Option<String>,
}

/// `EngineCoreOutput`.
#[derive(Serialize, Deserialize)]
#[serde(rename = "array_like")]
struct Output<A> {
    request_id: String,
    new_token_ids: Vec<u32>,
    new_logprobs: Option<Box<Logprobs<A>>>,
    new_prompt_logprobs_tensors: Option<Box<Logprobs<A>>>,
    pooling_output: Option<Box<A>>,
    finish_reason: Option<u8>,
    stop_reason: Option<u32>,
    events: Option<Vec<(u8, f64)>>,
    kv_transfer_params: Option<u32>,
    ec_transfer_params: Option<u32>,
    trace_headers: Option<u32>,
    prefill_stats: Option<u32>,
    routed_experts: Option<Box<A>>,
    num_nans_in_logits: u32,
    mm_cache_miss_hashes: Option<Vec<String>>,
    new_sampling_mask: Option<u32>,
    spec_decode_metrics: Option<u32>,
    prompt_token_id_logprobs: Option<Box<A>>,
    error: Option<String>,
    watermarking: Option<bool>,
}

/// `LogprobsLists`.
#[derive(Serialize, Deserialize)]
#[serde(rename = "array_like")]
struct Logprobs<A> {
    logprob_token_ids: A,
    logprobs: A,
    sampled_token_ranks: A,
    cu_num_generated_tokens: Option<Vec<u32>>,
}

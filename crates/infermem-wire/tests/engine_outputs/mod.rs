//! One step's outputs, with every field that vLLM 0.35.0's engine core sends.
//!
//! The benchmark beside rmp-serde uses these types too, so they are generic over the array, `A`.
//! Fields that neither it nor a fixture sets have simpler types than vLLM's.

use serde::{Deserialize, Serialize};

/// `EngineCoreOutputs`.
#[derive(Serialize, Deserialize)]
#[serde(rename = "array_like")]
pub struct Outputs<A> {
    engine_index: u32,
    pub outputs: Vec<Output<A>>,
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
pub struct Output<A> {
    request_id: String,
    new_token_ids: Vec<u32>,
    pub new_logprobs: Option<Box<Logprobs<A>>>,
    new_prompt_logprobs_tensors: Option<Box<PromptLogprobs<A>>>,
    pooling_output: Option<Box<A>>,
    finish_reason: Option<u8>,
    stop_reason: Option<Box<StopReason>>,
    events: Option<Vec<Event>>,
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
pub struct Logprobs<A> {
    pub logprob_token_ids: A,
    pub logprobs: A,
    pub sampled_token_ranks: A,
    pub cu_num_generated_tokens: Option<Vec<u32>>,
}

/// `LogprobsTensors`.
type PromptLogprobs<A> = (A, A, A, Option<Vec<u32>>, Option<A>);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum StopReason {
    Token(u32),
    Text(String),
}

/// `EngineCoreEvent`.
#[derive(Serialize, Deserialize)]
struct Event {
    r#type: u8,
    timestamp: f64,
}

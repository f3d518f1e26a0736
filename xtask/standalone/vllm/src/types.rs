//! vLLM 0.35.0's engine types, as a Rust program would declare them: derived, and no longer than
//! it needs. vLLM defaults the fields that are left out, and the decoder skips them.
//!
//! That is what this suite tests, so it cannot use the wire crate's fixtures' types, which must
//! have every field to give vLLM's exact bytes.

use std::collections::{BTreeMap, BTreeSet};

use infermem_wire::{Tensor, Value};
use serde::{Deserialize, Serialize};

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename = "array_like")]
pub struct EngineCoreRequest {
    pub request_id: String,
    pub prompt_token_ids: Option<Tensor>,
    pub mm_features: Option<Vec<MultiModalFeatureSpec>>,
    pub sampling_params: Option<SamplingParams>,
    pub pooling_params: Option<PoolingParams>,
    pub arrival_time: f64,
    pub lora_request: Option<LoraRequest>,
    pub cache_salt: Option<String>,
    pub data_parallel_rank: Option<u32>,
    pub prompt_embeds: Option<Tensor>,
    pub prompt_is_token_ids: Option<Vec<bool>>,
    pub client_index: u32,
    pub current_wave: u32,
    pub priority: i32,
    pub trace_headers: Option<BTreeMap<String, String>>,
}

/// vLLM leaves out the fields that have their defaults.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SamplingParams {
    pub temperature: f64,
    pub top_p: f64,
    pub seed: Option<i64>,
    pub stop: Vec<String>,
    pub max_tokens: Option<u32>,
    pub logprobs: Option<i32>,
    pub logit_bias: Option<BTreeMap<u32, f64>>,
}

impl Default for SamplingParams {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_p: 1.0,
            seed: None,
            stop: Vec::new(),
            max_tokens: Some(16),
            logprobs: None,
            logit_bias: None,
        }
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename = "array_like")]
pub struct PoolingParams {
    pub use_activation: Option<bool>,
    pub dimensions: Option<u32>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename = "array_like")]
pub struct LoraRequest {
    pub lora_name: String,
    pub lora_int_id: u32,
    pub lora_path: String,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct MultiModalFeatureSpec {
    pub data: Option<BTreeMap<String, MultiModalFieldElem>>,
    pub modality: String,
    pub identifier: String,
    pub mm_position: PlaceholderRange,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct MultiModalFieldElem {
    pub data: NestedTensors,
    pub field: (String, FieldOptions),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum NestedTensors {
    Tensor(Tensor),
    List(Vec<NestedTensors>),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct FieldOptions {
    pub keep_on_cpu: bool,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct PlaceholderRange {
    pub offset: u32,
    pub length: u32,
    pub is_embed: Option<Tensor>,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename = "array_like")]
pub struct EngineCoreOutputs {
    pub engine_index: u32,
    pub outputs: Vec<EngineCoreOutput>,
    pub scheduler_stats: Option<SchedulerStats>,
    pub timestamp: f64,
    pub utility_output: Option<UtilityOutput>,
    pub finished_requests: Option<BTreeSet<String>>,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename = "array_like")]
pub struct EngineCoreOutput {
    pub request_id: String,
    pub new_token_ids: Vec<u32>,
    /// NumPy arrays.
    pub new_logprobs: Option<Logprobs>,
    /// PyTorch tensors.
    pub new_prompt_logprobs_tensors: Option<Logprobs>,
    pub pooling_output: Option<Tensor>,
    pub finish_reason: Option<u8>,
    pub stop_reason: Option<StopReason>,
    pub events: Option<Vec<EngineCoreEvent>>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename = "array_like")]
pub struct Logprobs {
    pub token_ids: Tensor,
    pub logprobs: Tensor,
    pub ranks: Tensor,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum StopReason {
    Token(u32),
    Text(String),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct EngineCoreEvent {
    pub r#type: u8,
    pub timestamp: f64,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct SchedulerStats {
    pub num_running_reqs: u32,
    pub kv_cache_usage: f64,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename = "array_like")]
pub struct UtilityOutput {
    pub call_id: u64,
    pub failure_message: Option<String>,
    /// The result's type, which is only sent along with pickles, and the result.
    pub result: Option<((), Value)>,
}

//! The messages between the front end and the core.

use infermem::wire::Tensor;
use serde::{Deserialize, Serialize};

/// The front end sends a list of these: requests that arrive together.
#[derive(Debug, Serialize, Deserialize)]
pub struct NewRequest {
    pub id: usize,
    pub prompt_ids: Tensor,
    pub max_tokens: usize,
}

/// What the core sends back.
#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// This request can never run.
    Refused {
        id: usize,
        reason: String,
    },
    Step(StepOutput),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct StepOutput {
    /// The samples that gained a token.
    pub progress: Vec<Progress>,
    /// That token, for each of them.
    pub token_ids: Tensor,
    pub computed_tokens: usize,
    pub preemptions: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Progress {
    pub id: usize,
    pub sample: usize,
    pub cached_tokens: usize,
    pub finish_reason: Option<FinishReason>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FinishReason {
    /// The model gave an end token.
    Stop,
    /// The request reached its `max_tokens`.
    Length,
}

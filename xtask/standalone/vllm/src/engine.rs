//! Requests and outputs. `engine.py` builds the same ones from vLLM's own classes.

use anyhow::{Result, bail};
use infermem_dtype::{bf16, f16};
use infermem_wire::{Element, Tensor, Value};

use crate::types::*;

/// Element `i` in C order is `f(i)`.
fn ramp<T: Element>(shape: &[usize], f: impl Fn(i32) -> T) -> Result<Tensor> {
    let len: usize = shape.iter().product();
    Ok(Tensor::from_vec((0..len as i32).map(f).collect(), shape)?)
}

pub fn request(name: &str) -> Result<EngineCoreRequest> {
    let token_ids = |len| anyhow::Ok(Some(ramp(&[len], |i| i * 31)?.to_numpy()?));
    let base = EngineCoreRequest {
        request_id: format!("req-{name}-é"),
        arrival_time: 1_700_000_000.25,
        ..Default::default()
    };
    Ok(match name {
        "sampling" => EngineCoreRequest {
            prompt_token_ids: token_ids(4096)?,
            sampling_params: Some(SamplingParams {
                temperature: 0.7,
                seed: Some(i64::MIN),
                stop: vec!["\n\n".into(), "終".into()],
                max_tokens: None,
                logprobs: Some(5),
                logit_bias: Some([(50_256, -100.0)].into()),
                ..Default::default()
            }),
            lora_request: Some(LoraRequest {
                lora_name: "sql".into(),
                lora_int_id: 3,
                lora_path: "adapters/sql".into(),
            }),
            cache_salt: Some("tenant".into()),
            data_parallel_rank: Some(1),
            priority: -2,
            trace_headers: Some([("traceparent".into(), "00-ab-cd-01".into())].into()),
            ..base
        },
        "embeds" => EngineCoreRequest {
            prompt_token_ids: token_ids(3)?,
            pooling_params: Some(PoolingParams {
                use_activation: Some(true),
                dimensions: Some(64),
            }),
            prompt_embeds: Some(ramp(&[64, 3], |i| bf16::from_f32(i as f32))?.permute(&[1, 0])?),
            prompt_is_token_ids: Some(vec![true, false, false]),
            client_index: 2,
            ..base
        },
        "image" => EngineCoreRequest {
            prompt_token_ids: token_ids(20)?,
            mm_features: Some(vec![image()?]),
            sampling_params: Some(SamplingParams::default()),
            ..base
        },
        _ => bail!("there is no request {name:?}"),
    })
}

fn image() -> Result<MultiModalFeatureSpec> {
    let batched = |data| MultiModalFieldElem {
        data,
        field: ("batched".into(), FieldOptions { keep_on_cpu: false }),
    };
    let pixels = ramp(&[28, 28, 3], |i| i as f32 / 4.0)?.permute(&[2, 0, 1])?;
    let patches = [ramp(&[2], i64::from)?, ramp(&[40], i64::from)?].map(NestedTensors::Tensor);
    Ok(MultiModalFeatureSpec {
        data: Some(
            [
                ("patches".into(), batched(NestedTensors::List(patches.into()))),
                ("pixel_values".into(), batched(NestedTensors::Tensor(pixels))),
            ]
            .into(),
        ),
        modality: "image".into(),
        identifier: "cat".into(),
        mm_position: PlaceholderRange {
            offset: 4,
            length: 3,
            is_embed: Some(Tensor::from_bools(&[true, false, true], &[3])?),
        },
    })
}

pub fn outputs(name: &str) -> Result<EngineCoreOutputs> {
    let base = EngineCoreOutputs { engine_index: 1, timestamp: 1234.5, ..Default::default() };
    let output = |i: u32| EngineCoreOutput {
        request_id: format!("req-{i}"),
        new_token_ids: vec![i * 587],
        ..Default::default()
    };
    Ok(match name {
        "logprobs" => {
            let batch = logprobs(256)?;
            let with_row = |i: usize| {
                let row = |tensor: &Tensor| tensor.narrow(0, i..i + 1)?.to_numpy();
                let new_logprobs = Some(Logprobs {
                    token_ids: row(&batch.token_ids)?,
                    logprobs: row(&batch.logprobs)?,
                    ranks: row(&batch.ranks)?,
                });
                Ok(EngineCoreOutput { new_logprobs, ..output(i as u32) })
            };
            EngineCoreOutputs {
                outputs: (0..256).map(with_row).collect::<Result<_>>()?,
                scheduler_stats: Some(SchedulerStats {
                    num_running_reqs: 256,
                    kv_cache_usage: 0.75,
                }),
                ..base
            }
        }
        "finished" => EngineCoreOutputs {
            outputs: vec![
                EngineCoreOutput {
                    new_prompt_logprobs_tensors: Some(logprobs(100)?),
                    finish_reason: Some(0),
                    stop_reason: Some(StopReason::Text("終".into())),
                    events: Some(vec![EngineCoreEvent { r#type: 2, timestamp: 0.125 }]),
                    ..output(0)
                },
                EngineCoreOutput {
                    pooling_output: Some(ramp(&[1024], |i| f16::from_f32(i as f32))?),
                    finish_reason: Some(1),
                    stop_reason: Some(StopReason::Token(2)),
                    ..output(1)
                },
            ],
            finished_requests: Some(["req-0".into(), "req-1".into()].into()),
            ..base
        },
        "utility" => EngineCoreOutputs {
            utility_output: Some(UtilityOutput {
                call_id: u64::MAX,
                failure_message: None,
                result: Some(((), Value::Array(vec![Value::Str("req-7".into()), Value::Int(-1)]))),
            }),
            ..base
        },
        _ => bail!("there are no outputs {name:?}"),
    })
}

fn logprobs(num_rows: usize) -> Result<Logprobs> {
    Ok(Logprobs {
        token_ids: ramp(&[num_rows, 6], |i| i)?,
        logprobs: ramp(&[num_rows, 6], |i| -(i + 1) as f32 / 8.0)?,
        ranks: ramp(&[num_rows], i64::from)?,
    })
}

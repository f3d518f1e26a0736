//! Encoding and decoding one engine step's outputs, and large tensors.

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use infermem_wire::{DType, Decoder, Encoder, Tensor};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Has the fields of vLLM 0.35.0's `EngineCoreOutput`, with simpler types for those that are unset.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename = "array_like")]
struct Output {
    request_id: String,
    new_token_ids: Vec<u32>,
    new_logprobs: Option<Box<Logprobs>>,
    new_prompt_logprobs_tensors: Option<Box<Logprobs>>,
    pooling_output: Option<Box<Tensor>>,
    finish_reason: Option<u8>,
    stop_reason: Option<u32>,
    events: Option<Vec<(u8, f64)>>,
    kv_transfer_params: Option<u32>,
    ec_transfer_params: Option<u32>,
    trace_headers: Option<u32>,
    prefill_stats: Option<u32>,
    routed_experts: Option<Box<Tensor>>,
    num_nans_in_logits: u32,
    mm_cache_miss_hashes: Option<Vec<String>>,
    new_sampling_mask: Option<u32>,
    spec_decode_metrics: Option<u32>,
    prompt_token_id_logprobs: Option<u32>,
    error: Option<String>,
    watermarking: Option<u32>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename = "array_like")]
struct Logprobs {
    token_ids: Tensor,
    logprobs: Tensor,
    ranks: Tensor,
}

fn outputs(with_logprobs: bool) -> Vec<Output> {
    let mut rng = fastrand::Rng::with_seed(1);
    let numpy = |tensor: Result<Tensor, _>| tensor.and_then(|tensor| tensor.to_numpy()).unwrap();
    let output = |_| Output {
        request_id: format!("cmpl-{:032x}-0", rng.u128(..)),
        new_token_ids: vec![rng.u32(..150_000)],
        new_logprobs: with_logprobs.then(|| {
            Box::new(Logprobs {
                token_ids: numpy(Tensor::from_vec(vec![rng.i32(..); 6], &[1, 6])),
                logprobs: numpy(Tensor::from_vec(vec![rng.f32(); 6], &[1, 6])),
                ranks: numpy(Tensor::from_vec(vec![1i64], &[1])),
            })
        }),
        ..Output::default()
    };
    (0..256).map(output).collect()
}

fn both_ways<T: Serialize + DeserializeOwned>(c: &mut Criterion, name: &str, value: &T) {
    let (mut encoder, decoder, mut buffer) = (Encoder::new(), Decoder::new(), Vec::new());
    c.bench_function(&format!("wire/encode-{name}"), |b| {
        b.iter(|| {
            let message = encoder.encode_into(black_box(value), &mut buffer).unwrap();
            buffer = black_box(message).into_buffer().unwrap();
        });
    });
    let message = encoder.encode(value).unwrap();
    c.bench_function(&format!("wire/decode-{name}"), |b| {
        b.iter(|| decoder.decode::<T>(black_box(&message)).unwrap());
    });
}

fn codec(c: &mut Criterion) {
    both_ways(c, "plain", &outputs(false));
    both_ways(c, "tensors", &outputs(true));
    for mib in [1, 64] {
        let tensor = Tensor::from_vec(vec![1u8; mib << 20], &[mib << 20]).unwrap();
        both_ways(c, &format!("contiguous-{mib}mib"), &tensor);
    }
}

fn gather(c: &mut Criterion) {
    const LEN_BYTES: usize = 64 << 20;
    let matrix = |dtype: DType, num_rows: usize| {
        let shape = [num_rows, LEN_BYTES / num_rows / dtype.size_in_bytes()];
        Tensor::from_bytes(dtype, &shape, vec![1; LEN_BYTES].into()).unwrap()
    };
    let views = [
        ("transpose-f32", matrix(DType::F32, 4096).permute(&[1, 0])),
        ("transpose-bf16", matrix(DType::BF16, 4096).permute(&[1, 0])),
        ("columns-f32", matrix(DType::F32, 4096).narrow(1, 1024..3072)),
    ];
    let mut group = c.benchmark_group("wire");
    for (name, view) in views {
        let (view, mut encoder) = (view.unwrap(), Encoder::new());
        group.sample_size(20).throughput(Throughput::Bytes(view.len_bytes() as u64));
        group.bench_function(name, |b| b.iter(|| encoder.encode(black_box(&view)).unwrap()));
    }
    group.finish();
}

criterion_group!(benches, codec, gather);
criterion_main!(benches);

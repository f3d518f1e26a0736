//! What has no peer in `xtask/standalone/peers`: dynamic values, and views through the encoder.

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use infermem_wire::{Bytes, DType, Decoder, Encoder, Tensor, Value};

fn value(c: &mut Criterion) {
    let header = include_bytes!("../tests/fixtures/0.35.0/engine_request_short/0.bin");
    let frames = [Bytes::copy_from_slice(header)];
    let (mut encoder, decoder) = (Encoder::new(), Decoder::new());
    let value: Value = decoder.decode(&frames).unwrap();
    c.bench_function("wire/encode-value", |b| {
        b.iter(|| encoder.encode(black_box(&value)).unwrap())
    });
    c.bench_function("wire/decode-value", |b| {
        b.iter(|| decoder.decode::<Value>(black_box(&frames)).unwrap());
    });
}

fn views(c: &mut Criterion) {
    let matrix = |side: usize| {
        Tensor::from_bytes(DType::F32, &[side, side], vec![1; side * side * 4].into()).unwrap()
    };
    let views = [
        ("encode-transposed-16kib", matrix(64).permute(&[1, 0])),
        ("encode-transposed-1mib", matrix(512).permute(&[1, 0])),
        ("encode-columns-32mib", matrix(4096).narrow(1, 1024..3072)),
    ];
    let mut group = c.benchmark_group("wire");
    for (name, view) in views {
        let (view, mut encoder) = (view.unwrap(), Encoder::new());
        group.sample_size(20).throughput(Throughput::Bytes(view.len_bytes() as u64));
        group.bench_function(name, |b| b.iter(|| encoder.encode(black_box(&view)).unwrap()));
    }
    group.finish();
}

criterion_group!(benches, value, views);
criterion_main!(benches);

//! The manager's hot paths, alone. `cargo xtask bench kv` also runs them beside a peer.

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use infermem_kv::{KvManager, Prompt, Sequence};

const PROMPT_TOKENS: usize = 8192;
const BATCH: u32 = 256;

fn manager() -> KvManager {
    KvManager::new(200_000, 16).unwrap()
}

fn prefill(kv: &mut KvManager, tokens: &[u32]) -> Sequence {
    let seq = kv.admit(Prompt::new(tokens)).unwrap();
    let new = &tokens[kv.num_committed(&seq).unwrap()..];
    kv.reserve(&seq, new.len()).unwrap();
    kv.commit(&seq, new).unwrap();
    seq
}

fn requests(c: &mut Criterion) {
    let mut group = c.benchmark_group("kv/request");
    group.throughput(Throughput::Elements(PROMPT_TOKENS as u64 / 16));
    for (name, step) in [("hit", 0), ("miss", 1)] {
        let (mut kv, mut tokens) = (manager(), [0; PROMPT_TOKENS]);
        group.bench_function(name, |b| {
            b.iter(|| {
                tokens[0] += step;
                let seq = prefill(&mut kv, &tokens);
                kv.release(seq).unwrap();
            });
        });
    }
}

fn decode(c: &mut Criterion) {
    let (mut kv, mut batch, mut num_steps) = (manager(), Vec::new(), 0u32);
    c.bench_function("kv/decode-256", |b| {
        b.iter(|| {
            if num_steps.is_multiple_of(2048) {
                batch.drain(..).for_each(|seq| kv.release(seq).unwrap());
                batch.extend((0..BATCH).map(|row| prefill(&mut kv, &[num_steps, row])));
            }
            num_steps += 1;
            batch.iter().for_each(|seq| kv.reserve(seq, 1).unwrap());
            batch.iter().for_each(|seq| kv.commit(seq, &[black_box(0)]).unwrap());
        });
    });
}

criterion_group!(benches, requests, decode);
criterion_main!(benches);

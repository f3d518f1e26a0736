//! The cost of borrowing public blocks and giving them back.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use infermem_device::{DType, Device};
use infermem_pool::{BlockSpec, MemoryPool};

const BATCH_LEN: usize = 64;

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("pool/pop_and_free_64");
    group.throughput(Throughput::Elements(BATCH_LEN as u64));
    for num_blocks in [64, 65_536] {
        let mut pool =
            MemoryPool::with_public_spec(&Device::host(), BlockSpec::new(64, DType::F32));
        pool.allocate_public_blocks(num_blocks).unwrap();
        let mut held = Vec::with_capacity(BATCH_LEN);
        group.bench_function(format!("of_{num_blocks}"), |bencher| {
            bencher.iter(|| {
                held.extend((0..BATCH_LEN).map(|_| pool.pop_public_block().unwrap()));
                for block in black_box(&mut held).drain(..) {
                    pool.free_public_block(block).unwrap();
                }
            });
        });
    }
    group.finish();
    criterion.final_summary();
}

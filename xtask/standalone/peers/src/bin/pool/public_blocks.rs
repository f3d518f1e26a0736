//! `pool/public_blocks`: popping and freeing a public block beside a `slab` insert and remove.

use std::hint::black_box;

use anyhow::Result;
use infermem_device::{DType, Device};
use infermem_pool::{BlockSpec, MemoryPool};
use peers::{Report, nanos_each};
use slab::Slab;

use crate::PAIRS_A_TURN;

const NUM_BLOCKS: usize = 1024;
const BATCH_LEN: usize = 64;

pub fn run(report: Report) -> Result<()> {
    let mut pool = MemoryPool::with_public_spec(&Device::host(), BlockSpec::new(64, DType::F32));
    pool.allocate_public_blocks(NUM_BLOCKS)?;
    let mut blocks = Vec::with_capacity(BATCH_LEN);
    let mut ours = || {
        for _ in 0..BATCH_LEN {
            blocks.push(pool.pop_public_block()?);
        }
        for block in black_box(&mut blocks).drain(..) {
            pool.free_public_block(block)?;
        }
        Ok(())
    };

    let mut slab = Slab::with_capacity(NUM_BLOCKS);
    let mut keys = Vec::with_capacity(BATCH_LEN);
    let mut theirs = || {
        for value in 0..BATCH_LEN {
            keys.push(slab.insert(value));
        }
        for key in black_box(&mut keys).drain(..) {
            slab.remove(key);
        }
        Ok(())
    };

    let [ours, theirs] = nanos_each(PAIRS_A_TURN, BATCH_LEN, [&mut ours, &mut theirs])?;
    let detail = format!("ours {ours:.2} ns a pair; theirs {theirs:.2} ns");
    report.ratio("pool/public_blocks", "slab", theirs / ours, &detail);
    Ok(())
}

//! One rank's process. It owns its tensors, and lends them to a [`Worker`] that runs the plans.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::Path;

use anyhow::{Result, ensure};
use infermem::device::{Stream, StreamMode};
use infermem::tier::{DiskStore, Worker};
use infermem::wire::{FrameReader, FrameWriter};
use infermem::{Device, StridedBuffer};

use crate::protocol::{self, BLOCK_SIZE, NUM_BLOCKS, Prefill, Step};

const DISK_BYTES: u64 = 4 << 20;

pub fn run(rank: usize, dir: &Path) -> Result<()> {
    let device = Device::host();
    let stream = device.stream(StreamMode::Queued)?;
    // K and V of each layer. Block ids start at 1, after the null block.
    let mut tensors = Vec::new();
    for &block_bytes in protocol::sharding()?.placement().buffer_block_bytes() {
        let buffer = device.alloc((1 + NUM_BLOCKS) * block_bytes, "K or V")?;
        tensors.push(StridedBuffer::new(buffer, block_bytes, block_bytes));
    }

    // Each rank has a folder of its own, and all share one Redis.
    let builder = Worker::builder(&protocol::config()?)
        .rank(rank, &stream, tensors.clone())
        .store(DiskStore::open(dir.join(format!("rank-{rank}")), DISK_BYTES)?);
    let mut worker = match protocol::flag("--redis") {
        None => builder.build()?,
        #[cfg(feature = "redis")]
        Some(url) => builder.store(infermem::tier::RemoteStore::new(&url)?).build()?,
        #[cfg(not(feature = "redis"))]
        Some(_) => anyhow::bail!("--redis needs the feature `redis`"),
    };

    let (mut steps, mut reports) = (FrameReader::new(io::stdin()), FrameWriter::new(io::stdout()));
    while let Some(Step { plan, batch }) = protocol::receive(&mut steps)? {
        worker.start(&plan)?; // the transfers go on beside the forward pass
        for prefill in &batch {
            forward(rank, &stream, &tensors, prefill)?;
        }
        protocol::send(&mut reports, &worker.poll())?;
    }
    Ok(())
}

/// Stands in for a model: it checks every cached byte of a prompt, and writes the others.
fn forward(
    rank: usize,
    stream: &Stream,
    tensors: &[StridedBuffer],
    prefill: &Prefill,
) -> Result<()> {
    let Prefill { tokens, num_cached, block_table } = prefill;
    for (number, tensor) in tensors.iter().enumerate() {
        for (start, &block) in (0..tokens.len()).step_by(BLOCK_SIZE).zip(block_table) {
            let end = tokens.len().min(start + BLOCK_SIZE);
            let mut right = vec![0; tensor.block_bytes() / BLOCK_SIZE * (end - start)];
            let mut hasher = DefaultHasher::new();
            (rank, number, &tokens[..end]).hash(&mut hasher);
            fastrand::Rng::with_seed(hasher.finish()).fill(&mut right);

            let memory = tensor.buffer().slice(block * tensor.stride_bytes()..)?;
            if end <= *num_cached {
                let mut cached = vec![0u8; right.len()];
                stream.download(&memory, &mut cached)?;
                ensure!(cached == right, "rank {rank} has wrong bytes in block {block}");
            } else {
                stream.upload(&right, &memory)?;
            }
        }
    }
    Ok(())
}

//! What the scheduler and the ranks agree on: the model, the tiers and the messages.

use std::env;
use std::io::{Read, Write};

use anyhow::Result;
use infermem::model::Sharding;
use infermem::tier::{Medium, Plan, TierConfig};
use infermem::wire::{Decoder, Encoder, FrameReader, FrameWriter};
use infermem::{DType, KvLayout};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub const NUM_RANKS: usize = 2;
pub const NUM_BLOCKS: usize = 64;
pub const BLOCK_SIZE: usize = 16;

/// The value that follows `name` on the command line. The ranks get the scheduler's flags too.
pub fn flag(name: &str) -> Option<String> {
    env::args().skip_while(|arg| arg != name).nth(1)
}

pub fn sharding() -> Result<Sharding> {
    let layout = KvLayout::new(2, 4, 64, DType::BF16); // layers, KV heads, head size
    Ok(layout.with_block_size(BLOCK_SIZE).sharding(NUM_RANKS)?)
}

/// Every process makes the same config. A rank with another would refuse the scheduler's plans.
pub fn config() -> Result<TierConfig> {
    let sharding = sharding()?;
    let host_bytes = NUM_BLOCKS * sharding.placement().bytes_per_block();
    let config = TierConfig::new(sharding)
        .fingerprint(b"a digest of the weights")
        .host_bytes(host_bytes)
        .store(Medium::Disk);
    Ok(if flag("--redis").is_some() { config.store(Medium::Remote) } else { config })
}

/// What every rank gets for each step. It answers with a [`Report`](infermem::tier::Report).
#[derive(Serialize, Deserialize)]
pub struct Step {
    pub plan: Plan,
    pub batch: Vec<Prefill>,
}

#[derive(Serialize, Deserialize)]
pub struct Prefill {
    pub tokens: Vec<u32>,
    /// How many of the tokens have their K and V in place.
    pub num_cached: usize,
    pub block_table: Vec<usize>,
}

pub fn send(pipe: &mut FrameWriter<impl Write>, value: &impl Serialize) -> Result<()> {
    Ok(pipe.write(&Encoder::new().encode(value)?)?)
}

/// Gives nothing once the other process has closed the pipe.
pub fn receive<T: DeserializeOwned>(pipe: &mut FrameReader<impl Read>) -> Result<Option<T>> {
    Ok(pipe.read()?.map(|frames| Decoder::new().decode(&frames)).transpose()?)
}

//! `infermem-kv` alone, under tensors that the engine owns. Run it with `cargo xtask candle`.
//!
//! The manager says where each token's K and V go, and candle does the rest. Every step's output is
//! checked against plain attention over the whole sequence, which has no cache.

mod model;

use anyhow::{Result, ensure};
use candle_core::{DType, Device::Cpu, Tensor};
use infermem_kv::{KvManager, Metadata, Prompt, Sequence};

use crate::model::{HEAD_DIM, Model, NUM_HEADS, attention};

const BLOCK_SIZE: usize = 4;
const MAX_BLOCKS_PER_SEQUENCE: usize = 8;

struct Engine {
    model: Model,
    kv: KvManager,
    /// `[block, offset, K or V, head, dim]`
    cache: Tensor,
}

struct Request {
    seq: Sequence,
    tokens: Vec<u32>,
}

impl Engine {
    fn new(num_blocks: usize) -> Result<Self> {
        let kv = KvManager::new(num_blocks, BLOCK_SIZE)?;
        let shape = (kv.num_storage_blocks(), BLOCK_SIZE, 2, NUM_HEADS, HEAD_DIM);
        Ok(Self { model: Model::new()?, kv, cache: Tensor::zeros(shape, DType::F32, &Cpu)? })
    }

    fn admit(&mut self, tokens: Vec<u32>) -> Result<Request> {
        Ok(Request { seq: self.kv.admit(Prompt::new(&tokens))?, tokens })
    }

    /// Computes up to `max_tokens` of the request that are not cached yet.
    fn step(&mut self, name: &str, request: &Request, max_tokens: usize) -> Result<()> {
        let start = self.kv.num_committed(&request.seq)?;
        let end = request.tokens.len().min(start + max_tokens);
        let new = &request.tokens[start..end];

        // The manager plans the step.
        let mut table = [0; MAX_BLOCKS_PER_SEQUENCE];
        let (mut slots, mut positions) = (vec![0; new.len()], vec![0; new.len()]);
        let mut metadata = Metadata::new()
            .block_tables(&mut table, MAX_BLOCKS_PER_SEQUENCE)
            .slot_mapping(&mut slots)
            .positions(&mut positions);
        self.kv.reserve(&request.seq, new.len())?;
        let copies = self.kv.prepare([&request.seq], &mut metadata)?.copies;

        // Copy the shared blocks that are about to be written to.
        for copy in copies {
            let block = self.cache.narrow(0, copy.source.index(), 1)?.force_contiguous()?;
            self.cache.slice_set(&block, 0, copy.destination.index())?;
        }

        // Write K and V through the slots, and attend through the table.
        let (q, new_kv) = self.model.project(new, &positions)?;
        let by_slot = self.cache.flatten_to(1)?;
        for (token, &slot) in slots.iter().enumerate() {
            by_slot.slice_set(&new_kv.narrow(0, token, 1)?, 0, slot as usize)?;
        }
        let blocks = self.cache.index_select(&Tensor::new(&table.map(i64::from), &Cpu)?, 0)?;
        let paged = attention(&q, &blocks.flatten_to(1)?.narrow(0, 0, end)?)?;

        let unpaged = self.model.unpaged(&request.tokens[..end])?.narrow(0, start, new.len())?;
        let error: f32 = (paged - unpaged)?.abs()?.sum_all()?.to_scalar()?;
        let (table, num_copies) = (&table[..end.div_ceil(BLOCK_SIZE)], copies.len());
        println!(
            "{name:<10} {start:>2}..{end:<2}  error {error:.0e}  copies {num_copies}  {table:?}"
        );
        ensure!(error < 1e-4, "paged attention differs from unpaged");

        // Only now can other requests reuse these tokens.
        Ok(self.kv.commit(&request.seq, new)?)
    }

    fn decode(&mut self, name: &str, request: &mut Request, token: u32) -> Result<()> {
        request.tokens.push(token);
        self.step(name, request, 1)
    }
}

fn main() -> Result<()> {
    let mut engine = Engine::new(16)?;
    let system_prompt = [3, 1, 4, 1, 5, 9, 2, 6];

    // A prompt is computed in chunks, which need not end where blocks do.
    let first = engine.admit([&system_prompt[..], &[10, 11, 12, 13, 14]].concat())?;
    while engine.kv.num_committed(&first.seq)? < first.tokens.len() {
        engine.step("prefill", &first, 5)?;
    }
    engine.kv.release(first.seq)?;

    // The next request finds the system prompt cached, and computes only the rest.
    let mut second = engine.admit([&system_prompt[..], &[20, 21, 22]].concat())?;
    ensure!(engine.kv.num_committed(&second.seq)? == system_prompt.len());
    engine.step("prefix hit", &second, 5)?;
    for token in [30, 31, 32] {
        engine.decode("decode", &mut second, token)?;
    }

    // A fork shares every block, until one side writes to the half-full last one.
    let mut fork = Request { seq: engine.kv.fork(&second.seq)?, tokens: second.tokens.clone() };
    for token in [40, 41, 42] {
        engine.decode("fork", &mut fork, token)?;
        engine.decode("original", &mut second, token + 10)?;
    }
    engine.kv.release(fork.seq)?;
    engine.kv.release(second.seq)?;

    println!("paged attention equals unpaged at every step");
    Ok(())
}

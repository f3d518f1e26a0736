//! The forward pass, recorded once as one launch for each operator, and replayed for every step.

use std::mem;

use anyhow::{Result, bail};
use infermem::KvCache;
use infermem::device::Stream;
use infermem::dtype::DType;
use infermem::graph::plan::Effort;
use infermem::graph::{ArenaPlan, Intermediate};
use infermem::pool::MemoryPool;
use infermem::pool::chunk::Fetcher;

use crate::args::Sampling;
use crate::batch::{Batch, Sizes};
use crate::blocks::allocate;
use crate::config::Config;
use crate::operators::Operators;
use crate::report::ActivationBytes;
use crate::stretch::Variable::{Sequences, TableWidth, Tokens};
use crate::stretch::{Operand, Recording, Stretch};
use crate::weights::Weights;

#[derive(Debug)]
pub struct Forward {
    /// One for the whole step or, if weights are streamed, one for each layer.
    stretches: Vec<Stretch>,
    pub activation_bytes: ActivationBytes,
}

impl Forward {
    /// Records a step that reads the buffers of `batch`, and leaves its results there.
    pub fn record(
        config: &Config,
        sampling: Sampling,
        weights: &Weights,
        cache: &KvCache,
        batch: &Batch,
        pool: &mut MemoryPool,
        stream: &Stream,
    ) -> Result<Self> {
        let Config { hidden_size, mlp_size, heads, .. } = *config;
        let Sizes { num_tokens, num_sequences, .. } = batch.capacity;
        // Each is declared where it is needed. The planner decides which of them share memory.
        let rows = |count: usize, len: usize| Intermediate::new(count * len * size_of::<f32>());
        let hidden = &rows(num_tokens, hidden_size);
        let (positions, cu_seqlens) = (&batch.positions.device, &batch.cu_seqlens.device);
        let logits = &batch.logits.device;

        let op = Operators::new(config, cache.block_size(), sampling.temperature);
        let (mut parts, mut step) = (Vec::new(), Recording::default());
        let embedding = &weights.embedding.packed;
        step.launch(&op.embed, &[Tokens], &[&batch.token_ids.device, embedding], &[hidden]);
        for (index, layer) in weights.layers.iter().enumerate() {
            if index > 0 && weights.fetcher.is_some() {
                parts.push(mem::take(&mut step));
            }
            let [keys, values] = cache.tensors(0, index) else { bail!("K and V must be apart") };
            let (keys, values) = (keys.buffer(), values.buffer());
            let (slots, tables) = (&batch.slots.device, &batch.block_tables.device);
            let [normed, qkv, attended] = &[hidden_size, heads.qkv_size(), heads.query_size()]
                .map(|len| rows(num_tokens, len));
            step.launch(&op.rms_norm, &[Tokens], &[hidden, &layer.attention_norm], &[normed]);
            step.matmul(&op.matmul, Tokens, normed, &layer.qkv, qkv, false);
            step.launch(&op.rope_and_store, &[Tokens], &[positions, slots], &[qkv, keys, values]);
            let inputs: [&dyn Operand; _] = [qkv, keys, values, tables, cu_seqlens, positions];
            step.launch(&op.attention, &[Tokens, Sequences, TableWidth], &inputs, &[attended]);
            step.matmul(&op.matmul, Tokens, attended, &layer.attention_out, hidden, true);

            let [normed, gate_up, gated] =
                &[hidden_size, 2 * mlp_size, mlp_size].map(|len| rows(num_tokens, len));
            step.launch(&op.rms_norm, &[Tokens], &[hidden, &layer.mlp_norm], &[normed]);
            step.matmul(&op.matmul, Tokens, normed, &layer.gate_up, gate_up, false);
            step.launch(&op.swiglu, &[Tokens], &[gate_up], &[gated]);
            step.matmul(&op.matmul, Tokens, gated, &layer.down, hidden, true);
        }
        let [last, normed] = &[hidden_size; 2].map(|len| rows(num_sequences, len));
        step.launch(&op.last_rows, &[Sequences], &[hidden, cu_seqlens], &[last]);
        step.launch(&op.rms_norm, &[Sequences], &[last, &weights.norm], &[normed]);
        step.matmul(&op.matmul, Sequences, normed, &weights.head, logits, false);
        if sampling.is_greedy() {
            step.launch(&op.argmax, &[Sequences], &[logits], &[&batch.next_ids.device]);
        } else {
            step.launch(&op.cumulate, &[Sequences], &[], &[logits]);
        }

        parts.push(step);

        let plan = ArenaPlan::new(parts.iter().flat_map(|part| &part.launches), Effort::Fast)?;
        let [arena] = allocate(pool, DType::U8, [plan.arena_bytes()])?;
        let finish = |mut part: Recording| {
            plan.bind(&mut part.launches, &arena)?;
            part.finish(&weights.homes, stream)
        };
        Ok(Self {
            stretches: parts.into_iter().map(finish).collect::<Result<_>>()?,
            activation_bytes: ActivationBytes {
                planned: plan.arena_bytes(),
                unplanned: plan.unshared_bytes(),
            },
        })
    }

    pub fn num_launches(&self) -> usize {
        self.stretches.iter().map(Stretch::num_launches).sum()
    }

    /// Replays the step, updating only the arguments that differ from the last.
    pub fn run(&mut self, sizes: Sizes, fetcher: Option<&mut Fetcher>) -> Result<()> {
        let values = [sizes.num_tokens, sizes.num_sequences, sizes.table_width];
        let Some(fetcher) = fetcher else { return self.stretches[0].run(values, Vec::new()) };
        for (layer, stretch) in self.stretches.iter_mut().enumerate() {
            fetcher.fetch(layer)?;
            stretch.run(values, stretch.fetched_weights(fetcher)?)?;
        }
        Ok(())
    }
}

//! The forward pass, recorded once as one launch for each operator, and replayed for every step.

use anyhow::{Result, bail};
use infermem::KvCache;
use infermem::device::{Buffer, Stream};
use infermem::dtype::DType;
use infermem::graph::{GraphBatchExecutor, HostGraphs, HostKernel, Launch, Update};
use infermem::pool::MemoryPool;

use crate::args::Sampling;
use crate::batch::{Batch, Sizes};
use crate::blocks::allocate;
use crate::config::Config;
use crate::operators::Operators;
use crate::weights::{Matrix, Weights};

/// An argument that changes from step to step.
#[derive(Clone, Copy, Debug)]
enum Variable {
    Tokens,
    Sequences,
    TableWidth,
}

use Variable::{Sequences, TableWidth, Tokens};

#[derive(Debug)]
pub struct Forward {
    graphs: GraphBatchExecutor,
    /// For each variable, its value in the graphs.
    values: [usize; 3],
    /// For each variable, the launches that take it, and at which position.
    uses: [Vec<(usize, usize)>; 3],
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
        let lens = [
            num_tokens * hidden_size,
            num_tokens * hidden_size,
            num_tokens * heads.qkv_size(),
            num_tokens * heads.query_size(),
            num_tokens * 2 * mlp_size,
            num_tokens * mlp_size,
            num_sequences * hidden_size,
        ];
        let [hidden, normed, qkv, attended, gate_up, gated, last] =
            &allocate(pool, DType::F32, lens)?;
        let (positions, cu_seqlens) = (&batch.positions.device, &batch.cu_seqlens.device);
        let logits = &batch.logits.device;

        let op = Operators::new(config, cache.block_size(), sampling.temperature);
        let mut step = Recording::default();
        let embedding = &weights.embedding.packed;
        step.launch(&op.embed, &[Tokens], &[&batch.token_ids.device, embedding], &[hidden]);
        for (index, layer) in weights.layers.iter().enumerate() {
            let [keys, values] = cache.tensors(0, index) else { bail!("K and V must be apart") };
            let (keys, values) = (keys.buffer(), values.buffer());
            let (slots, tables) = (&batch.slots.device, &batch.block_tables.device);
            step.launch(&op.rms_norm, &[Tokens], &[hidden, &layer.attention_norm], &[normed]);
            step.matmul(&op.matmul, Tokens, normed, &layer.qkv, qkv, false);
            step.launch(&op.rope_and_store, &[Tokens], &[positions, slots], &[qkv, keys, values]);
            let inputs = [qkv, keys, values, tables, cu_seqlens, positions];
            step.launch(&op.attention, &[Tokens, Sequences, TableWidth], &inputs, &[attended]);
            step.matmul(&op.matmul, Tokens, attended, &layer.attention_out, hidden, true);

            step.launch(&op.rms_norm, &[Tokens], &[hidden, &layer.mlp_norm], &[normed]);
            step.matmul(&op.matmul, Tokens, normed, &layer.gate_up, gate_up, false);
            step.launch(&op.swiglu, &[Tokens], &[gate_up], &[gated]);
            step.matmul(&op.matmul, Tokens, gated, &layer.down, hidden, true);
        }
        step.launch(&op.last_rows, &[Sequences], &[hidden, cu_seqlens], &[last]);
        step.launch(&op.rms_norm, &[Sequences], &[last, &weights.norm], &[normed]);
        step.matmul(&op.matmul, Sequences, normed, &weights.head, logits, false);
        if sampling.is_greedy() {
            step.launch(&op.argmax, &[Sequences], &[logits], &[&batch.next_ids.device]);
        } else {
            step.launch(&op.cumulate, &[Sequences], &[], &[logits]);
        }

        let graphs = GraphBatchExecutor::new(HostGraphs::new(stream), step.launches)?;
        Ok(Self { graphs, values: [0; 3], uses: step.uses })
    }

    pub fn num_launches(&self) -> usize {
        self.graphs.launches().len()
    }

    /// Replays the step, updating only the arguments that differ from the last.
    pub fn run(&mut self, sizes: Sizes) -> Result<()> {
        let values = [sizes.num_tokens, sizes.num_sequences, sizes.table_width];
        let changed = (0..values.len()).filter(|&i| values[i] != self.values[i]);
        self.graphs.execute(changed.flat_map(|i| {
            self.uses[i].iter().map(move |&(launch, arg)| Update::scalar(launch, arg, values[i]))
        }))?;
        self.values = values;
        Ok(())
    }
}

#[derive(Default)]
struct Recording {
    launches: Vec<Launch>,
    uses: [Vec<(usize, usize)>; 3],
}

impl Recording {
    fn launch(
        &mut self,
        kernel: &HostKernel,
        variables: &[Variable],
        reads: &[&Buffer],
        writes: &[&Buffer],
    ) {
        let launch = self.begin(kernel, variables);
        let launch = reads.iter().copied().fold(launch, Launch::read);
        self.launches.push(writes.iter().copied().fold(launch, Launch::write));
    }

    fn matmul(
        &mut self,
        kernel: &HostKernel,
        rows: Variable,
        x: &Buffer,
        matrix: &Matrix,
        out: &Buffer,
        add: bool,
    ) {
        let launch = self.begin(kernel, &[rows]).read(x).read(&matrix.packed).write(out);
        self.launches.push(launch.scalar(matrix.num_inputs).scalar(matrix.num_outputs).scalar(add));
    }

    /// The next launch, with `variables` as its first arguments.
    fn begin(&mut self, kernel: &HostKernel, variables: &[Variable]) -> Launch {
        variables.iter().fold(Launch::new(kernel), |launch, &variable| {
            self.uses[variable as usize].push((self.launches.len(), launch.args().len()));
            launch.scalar(0usize)
        })
    }
}

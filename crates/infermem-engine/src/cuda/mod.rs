//! The operators on an NVIDIA GPU. Their code is `operators.cu`, and `operators.ptx` is its build.

#![allow(unsafe_code)]

use anyhow::{Context, Result, ensure};
use infermem::device::cuda::{Kernel, Module};
use infermem::device::{Access, Buffer, Stream};
use infermem::graph::{Arg, CudaGraphs, Scalar};

use crate::batch::Variable::{self, Sequences, TableWidth};
use crate::config::{Config, Heads};
use crate::operator::{Call, Grid, Kernels, Operator, Scaling};

const PTX: &str = include_str!("operators.ptx");

// As in `operators.cu`.
const THREADS: usize = 256;
const GROUPS: usize = 16;
const TILE: usize = 4;
const MAX_HEAD_DIM: usize = 256;

#[derive(Debug)]
pub struct CudaKernels {
    stream: Stream,
    config: Config,
    block_size: usize,
    temperature: f64,
    rope_frequencies: Buffer,
    embed: Kernel,
    rms_norm: Kernel,
    matmul: Kernel,
    rope_and_store: Kernel,
    attention: Kernel,
    swiglu: Kernel,
    last_rows: Kernel,
    argmax: Kernel,
    cumulate: Kernel,
}

impl CudaKernels {
    pub fn new(
        stream: &Stream,
        config: &Config,
        block_size: usize,
        temperature: f64,
    ) -> Result<Self> {
        let (device, dim) = (stream.device(), config.heads.dim);
        ensure!(
            dim <= MAX_HEAD_DIM,
            "head_dim = {dim} is over the {MAX_HEAD_DIM} of --device cuda"
        );
        let module = Module::from_ptx(device, PTX)
            .context("cannot load the kernels, which need a driver for CUDA 11.7 or later")?;
        let rope_frequencies = device.alloc_typed(dim / 2, "rope frequencies")?;
        rope_frequencies.upload(stream, &config.rope_frequencies)?;
        Ok(Self {
            stream: stream.clone(),
            config: config.clone(),
            block_size,
            temperature,
            rope_frequencies: rope_frequencies.into(),
            embed: module.kernel("embed")?,
            rms_norm: module.kernel("rms_norm")?,
            matmul: module.kernel("matmul")?,
            rope_and_store: module.kernel("rope_and_store")?,
            attention: module.kernel("attention")?,
            swiglu: module.kernel("swiglu")?,
            last_rows: module.kernel("last_rows")?,
            argmax: module.kernel("argmax")?,
            cumulate: module.kernel("cumulate")?,
        })
    }
}

impl Kernels for CudaKernels {
    type Kernel = Kernel;
    type Graphs = CudaGraphs;

    fn graphs(&self) -> CudaGraphs {
        // SAFETY: `call` gives each kernel the parameters that `operators.cu` declares. The buffers
        // have the model's shapes for the step's rows, the engine has checked the token ids, and
        // the slots and block ids come from the cache.
        unsafe { CudaGraphs::new(&self.stream) }
    }

    fn call(&self, operator: Operator, rows: Variable, mut args: Vec<Arg>) -> Call<Kernel> {
        let Config { hidden_size, mlp_size, vocab_size, norm_epsilon, heads, .. } = self.config;
        let Heads { num_query, num_kv, dim } = heads;
        let size = |size: usize| Scalar::U32(size as u32);
        let mut variables = Vec::new();
        let mut grid = Grid { rows, rows_per_block: 1, num_columns: 1, threads_per_block: THREADS };
        let (kernel, constants) = match operator {
            Operator::Embed => (&self.embed, vec![size(hidden_size)]),
            Operator::RmsNorm => (&self.rms_norm, vec![size(hidden_size), norm_epsilon.into()]),
            Operator::Matmul { num_inputs, num_outputs, add } => {
                variables.push(rows);
                (grid.rows_per_block, grid.num_columns) = (TILE, num_outputs.div_ceil(GROUPS));
                (&self.matmul, vec![size(num_inputs), size(num_outputs), add.into()])
            }
            Operator::RopeAndStore => {
                args.push(Arg::Buffer(self.rope_frequencies.clone(), Access::Read));
                (&self.rope_and_store, [num_query, num_kv, dim].map(size).into())
            }
            Operator::Attention => {
                variables.extend([Sequences, TableWidth]);
                grid.num_columns = num_query;
                (&self.attention, [num_query, num_kv, dim, self.block_size].map(size).into())
            }
            Operator::SwiGlu => {
                grid.num_columns = mlp_size.div_ceil(THREADS);
                (&self.swiglu, vec![size(mlp_size)])
            }
            Operator::LastRows => (&self.last_rows, vec![size(hidden_size)]),
            Operator::Argmax => (&self.argmax, vec![size(vocab_size)]),
            Operator::Cumulate => (&self.cumulate, vec![size(vocab_size), self.temperature.into()]),
        };
        args.extend(constants.into_iter().map(Arg::Scalar));
        Call { kernel: kernel.clone(), scaling: Scaling { variables, grid: Some(grid) }, args }
    }
}

//! The device that `--device` names, and the kernels and graphs that run the model there.

use anyhow::Result;
use infermem::device::{Device, Stream, StreamMode};
use infermem::pool::MemoryPool;

use crate::args::{Args, DeviceName, Graphs};
use crate::capture::Capture;
use crate::cpu::CpuKernels;
use crate::explicit::Explicit;
use crate::forward::{Model, Runner};
use crate::operator::Kernels;

/// The stream for all of the engine's work, and the name of its GPU if it has one.
pub fn open(name: DeviceName) -> Result<(Stream, Option<String>)> {
    match name {
        #[cfg(feature = "cuda")]
        DeviceName::Cuda(ordinal) => {
            use anyhow::Context;
            let backend = infermem::device::cuda::CudaBackend::new(ordinal).context(
                "cannot use --device cuda (with no GPU, use --device cpu, or the simulated driver \
                 of `cargo xtask demo --device cudasim`)",
            )?;
            let gpu = backend.name()?;
            Ok((Device::new(backend).stream(StreamMode::Queued)?, Some(gpu)))
        }
        #[cfg(not(feature = "cuda"))]
        DeviceName::Cuda(ordinal) => {
            anyhow::bail!("--device cuda:{ordinal} needs a build with `--features cuda`")
        }
        DeviceName::Cpu => Ok((Device::host().stream(StreamMode::Inline)?, None)),
    }
}

pub fn runner(
    model: &Model,
    args: &Args,
    pool: &mut MemoryPool,
    stream: &Stream,
) -> Result<Box<dyn Runner>> {
    let (block_size, temperature) = (args.limits.block_size, args.sampling.temperature);
    #[cfg(feature = "cuda")]
    if let DeviceName::Cuda(_) = args.device {
        let kernels =
            crate::cuda::CudaKernels::new(stream, &model.config, block_size, temperature)?;
        return with_graphs(model, kernels, args.graphs, pool, stream);
    }
    let kernels = CpuKernels::new(stream, &model.config, block_size, temperature);
    with_graphs(model, kernels, args.graphs, pool, stream)
}

fn with_graphs(
    model: &Model,
    kernels: impl Kernels,
    graphs: Graphs,
    pool: &mut MemoryPool,
    stream: &Stream,
) -> Result<Box<dyn Runner>> {
    Ok(match graphs {
        Graphs::Capture => Box::new(Capture::new(model, kernels, pool, stream)?),
        Graphs::Explicit => Box::new(Explicit::record(model, &kernels, false, pool, stream)?),
        Graphs::Off => Box::new(Explicit::record(model, &kernels, true, pool, stream)?),
    })
}

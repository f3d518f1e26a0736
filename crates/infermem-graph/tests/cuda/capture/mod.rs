//! The cache of captured graphs.

mod cache;
mod candle;
mod endings;
mod known_faults;
mod like_candle;
mod memory;
mod metadata;
mod programs;

use infermem_device::StreamMode::Queued;
use infermem_device::cuda::{Kernel, KernelArg, KernelCall};
use infermem_device::{BoxError, Buffer, Device, Stream, TypedBuffer};
use infermem_graph::capture::{GraphCache, GraphCacheBuilder, Input, Pass};
use infermem_pool::caching::CachingAllocator;

use crate::kernels::Kernels;
use crate::{Outcome, on_gpu};

const MIB: usize = 1 << 20;
const PADDING: u32 = 1000;

type Tensor = TypedBuffer<u32>;
type Cache = GraphCache<u32, Tensor>;

/// A small engine.
struct Rig {
    device: Device,
    stream: Stream,
    allocator: CachingAllocator,
    kernels: Kernels,
    tokens: Input<u32>,
}

impl Rig {
    fn new() -> Result<Self, BoxError> {
        let device = Device::cuda(0)?;
        Ok(Self {
            stream: device.stream(Queued)?,
            allocator: CachingAllocator::builder(&device).limit_bytes(256 * MIB).build()?,
            kernels: Kernels::load(&device)?,
            tokens: Input::rows(&device.alloc_typed(128, "tokens")?, 1, PADDING),
            device,
        })
    }

    fn on_gpu(num_seeds: u64, test: impl Fn(Self) -> Outcome) {
        on_gpu(num_seeds, || test(Self::new()?));
    }

    fn builder(&self, buckets: &[usize]) -> GraphCacheBuilder<u32, Tensor> {
        Cache::builder(&self.stream, buckets.to_vec())
            .allocator(&self.allocator)
            .input(&self.tokens)
    }

    fn checking(&self, buckets: &[usize]) -> GraphCacheBuilder<u32, Tensor> {
        let stream = self.stream.clone();
        self.builder(buckets).checking(move |output, num_rows| {
            Ok(bytemuck::cast_slice(&output.slice(..num_rows)?.to_vec(&stream)?).to_vec())
        })
    }

    fn tensor(&self, len: usize) -> Result<Tensor, BoxError> {
        Ok(self.allocator.alloc(&self.stream, 4 * len, "tensor")?.typed()?)
    }

    /// Launches `scale` or `mix` as foreign code does: by address, holding no buffer.
    fn raw(&self, kernel: &Kernel, [x, y]: [&Buffer; 2], a: u32, n: usize) -> Outcome {
        let [x, y] = [x, y].map(|buffer| buffer.address() as u64);
        launch(&self.stream, kernel, [&x, &y].map(KernelArg::value), a, n)
    }

    /// `a * tokens + 1`.
    fn scale(&self, a: u32) -> impl Fn(&mut Pass) -> Result<Tensor, BoxError> + Copy {
        move |pass| {
            let y = self.tensor(pass.num_rows())?;
            self.raw(&self.kernels.scale, [self.tokens.buffer(), &y], a, pass.num_rows())?;
            Ok(y)
        }
    }

    /// Every row of a replay's output, padding included.
    fn replay(&self, graphs: &mut Cache, key: u32, tokens: &[u32]) -> Result<Vec<u32>, BoxError> {
        let output = graphs.run(key, tokens.len(), &[self.tokens.upload(tokens)], no_graph)?;
        Ok(output.to_vec(&self.stream)?)
    }
}

fn launch(stream: &Stream, kernel: &Kernel, [x, y]: [KernelArg; 2], a: u32, n: usize) -> Outcome {
    let n = n as u32;
    let args = [x, y, KernelArg::value(&a), KernelArg::value(&n)];
    // SAFETY: every test gives buffers of at least `n` elements, which outlast the launch.
    Ok(unsafe { stream.launch_kernel(KernelCall::new(kernel, [1; 3], [128, 1, 1], &args)) }?)
}

fn no_graph<T>(_: &mut Pass) -> Result<T, BoxError> {
    Err("there is no graph".into())
}

fn capture<T: Send + Sync + 'static>(
    graphs: &mut GraphCache<u32, T>,
    key: u32,
    forward: impl FnMut(&mut Pass) -> Result<T, BoxError>,
) -> infermem_graph::capture::Result<()> {
    // SAFETY: each test's pass uses memory that the graph keeps, or that outlives its launches.
    unsafe { graphs.capture(key, forward) }
}

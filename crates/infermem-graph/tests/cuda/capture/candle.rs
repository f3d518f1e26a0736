//! An engine that uses cudarc's safe API as candle does: its own context and stream, a
//! stream-ordered allocation for each tensor, and a copy from the host for a layout.

use std::ptr;
use std::sync::Arc;

use infermem_device::StreamMode::Queued;
use infermem_device::cuda::cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, DevicePtr, result,
};
use infermem_device::cuda::{CudaBackend, Kernel, KernelArg};
use infermem_device::{BoxError, Device, MemoryType, Stream};
use infermem_graph::capture::{GraphCache, GraphCacheBuilder, Input, Pass};
use rstest::rstest;

use super::{MIB, capture, launch, no_graph};
use crate::kernels::Kernels;
use crate::{Outcome, on_gpu};

struct Engine {
    stream: Arc<CudaStream>,
    /// The same stream, for kernels: cudarc loads none without its feature `nvrtc`.
    launcher: Stream,
    kernels: Kernels,
    tokens: Arc<CudaSlice<u32>>,
}

impl Engine {
    fn launch(
        &self,
        kernel: &Kernel,
        x: &CudaSlice<u32>,
        y: &mut CudaSlice<u32>,
        n: usize,
    ) -> Outcome {
        let [x, y] = [x, &*y].map(|slice| slice.device_ptr(&self.stream).0);
        launch(&self.launcher, kernel, [&x, &y].map(KernelArg::value), 2, n)
    }

    /// `31 * (4 * tokens + 3) + 2 * row`, through a tensor of 1 MiB a row.
    fn forward(&self, pass: &mut Pass) -> Result<CudaSlice<u32>, BoxError> {
        let n = pass.num_rows();
        // SAFETY: the kernel writes all that is read.
        let mut hidden = unsafe { self.stream.alloc(n * MIB / 4) }?;
        let mut logits = self.stream.alloc_zeros(n)?;
        self.launch(&self.kernels.scale, &self.tokens, &mut hidden, n)?;
        self.launch(&self.kernels.scale, &hidden, &mut logits, n)?;
        let rows = Vec::from_iter(0..n as u32);
        self.launch(&self.kernels.mix, &self.stream.clone_htod(&rows)?, &mut logits, n)?;
        pass.keep(rows);
        Ok(logits)
    }
}

type Settings = GraphCacheBuilder<u32, CudaSlice<u32>>;

fn with_engine(is_per_thread: bool, test: fn(&Engine, &Input<u32>, Settings) -> Outcome) {
    on_gpu(4, || run_engine(is_per_thread, test));
}

fn run_engine(
    is_per_thread: bool,
    test: impl FnOnce(&Engine, &Input<u32>, Settings) -> Outcome,
) -> Outcome {
    {
        let context = CudaContext::new(0)?;
        // SAFETY: there is one stream.
        unsafe { context.disable_event_tracking() };
        let stream =
            if is_per_thread { context.per_thread_stream() } else { context.new_stream()? };
        let device = Device::new(CudaBackend::from_cudarc(&context)?);
        let (launcher, kernels) =
            (device.adopt_cuda_stream(&stream, Queued)?, Kernels::load(&device)?);
        let engine =
            Engine { tokens: Arc::new(stream.alloc_zeros(16)?), stream, launcher, kernels };

        let stream = device.adopt_cuda_stream(&engine.stream, Queued)?;
        let (address, owner) =
            (engine.tokens.device_ptr(&engine.stream).0, Arc::clone(&engine.tokens));
        // SAFETY: the owner keeps the memory, and all work on it is on the one stream.
        let tokens =
            unsafe { device.adopt(address as usize, 64, MemoryType::Cuda, "tokens", owner) }?;
        let tokens = Input::rows(&tokens.typed()?, 1, 0);
        test(&engine, &tokens, GraphCache::builder(&stream, [2, 4, 8]).input(&tokens))?;
        stream.synchronize()?;
        // cudarc keeps the errors of its destructors for the next call.
        context.check_err()?;
        device.trim_cuda_graph_memory()?;
    }
    // SAFETY: null means no context. cudarc leaves its own current, even once it is gone.
    Ok(unsafe { result::ctx::set_current(ptr::null_mut()) }?)
}

#[rstest]
fn a_graph_with_memory_nodes_relaunches_and_matches_eager_execution(
    #[values(false, true)] is_per_thread: bool,
) {
    with_engine(is_per_thread, |engine, tokens, builder| {
        let stream = Arc::clone(&engine.stream);
        let read = move |logits: &CudaSlice<u32>, num_rows| {
            Ok(bytemuck::cast_slice(&stream.clone_dtoh(&logits.slice(..num_rows))?).to_vec())
        };
        let mut graphs = builder.max_graphs(3).checking(read).build()?;
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..20 {
            let ids = Vec::from_iter((0..rng.usize(1..10)).map(|_| rng.u32(..1000)));
            let (key, feeds) = (rng.u32(..2), [tokens.upload(&ids)]);
            // SAFETY: the engine outlives the graphs, and the pass hands over its host memory.
            let logits = unsafe {
                graphs.capture_and_run(key, ids.len(), &feeds, |pass| engine.forward(pass))
            }?;
            let expected = ids.iter().zip(0..).map(|(id, row)| 31 * (4 * id + 3) + 2 * row);
            assert_eq!(logits.is_replay(), ids.len() <= 8);
            assert_eq!(
                engine.stream.clone_dtoh(&logits.slice(..ids.len()))?,
                Vec::from_iter(expected)
            );
        }
        Ok(())
    });
}

#[test]
fn the_drivers_graph_memory_is_known_before_the_first_step() {
    with_engine(false, |engine, tokens, builder| {
        let mut graphs = builder.build()?;
        capture(&mut graphs, 0, |pass| engine.forward(pass))?;
        let memory = graphs.memory()?;
        assert!(memory.driver_bytes >= 8 * MIB, "{memory:?}");
        for num_rows in [1, 8, 3, 8, 2] {
            graphs.run(0, num_rows, &[tokens.upload(&[1; 8][..num_rows])], no_graph)?;
        }
        engine.stream.synchronize()?;
        assert_eq!(graphs.memory()?, memory);
        // The last launch is still queued when the cache goes.
        graphs.run(0, 1, &[tokens.upload(&[1])], no_graph)?;
        Ok(())
    });
}

#[test]
fn the_tensors_of_a_failed_capture_do_not_poison_the_context() {
    with_engine(false, |engine, tokens, builder| {
        let mut graphs = builder.num_warm_ups(0).build()?;
        let failing = |pass: &mut Pass| {
            let logits = engine.forward(pass)?;
            pass.keep(logits);
            Err("no such layer".into())
        };
        assert!(capture(&mut graphs, 0, failing).is_err());
        capture(&mut graphs, 0, |pass| engine.forward(pass))?;
        let logits = graphs.run(0, 2, &[tokens.upload(&[0, 0])], no_graph)?;
        assert_eq!(engine.stream.clone_dtoh(&*logits)?, [93, 95]);
        Ok(())
    });
}

mod simulated {

    use super::{capture, no_graph, run_engine};
    use crate::failing_each_call;

    #[test]
    fn whichever_call_fails_no_tensor_leaks_or_is_freed_before_it_exists() {
        let failed_calls = failing_each_call(|sim, failure| {
            run_engine(false, |engine, tokens, builder| {
                let mut graphs = builder.num_warm_ups(0).build()?;
                // cudarc does not try a free again.
                sim.fail(failure.sparing_releases());
                _ = capture(&mut graphs, 0, |pass| engine.forward(pass));
                _ = graphs.run(0, 2, &[tokens.upload(&[1, 1])], no_graph);
                sim.stop_failing();
                // The failed call may have been in one of its destructors.
                _ = engine.stream.context().check_err();

                capture(&mut graphs, 0, |pass| engine.forward(pass))?;
                let logits = graphs.run(0, 2, &[tokens.upload(&[0, 0])], no_graph)?;
                assert_eq!(engine.stream.clone_dtoh(&*logits)?, [93, 95]);
                Ok(())
            })
        });
        for name in ["cuMemAllocAsync", "cuGraphInstantiateWithFlags", "cuGraphLaunch"] {
            assert!(failed_calls.iter().any(|call| call.starts_with(name)), "{failed_calls:?}");
        }
    }
}

//! The executor on `CudaGraphs`.

mod in_flight;
mod model;
mod random;
mod refusals;
mod simulated;

use infermem_device::cuda::{CudaBackend, Kernel};
use infermem_device::{BoxError, Buffer, Device, Result, Stream, StreamMode, Tracked};
use infermem_graph::{CudaGraphs, Dims, Error, GraphBatchExecutor, Launch, Partition, Update};
use infermem_pool::caching::CachingAllocator;

use crate::kernels::Kernels;
use crate::{Outcome, on_gpu};

type Executor = GraphBatchExecutor<CudaGraphs>;

const WARP: Dims = Dims::new([1; 3], [32, 1, 1]);

struct Rig {
    stream: Stream,
    kernels: Kernels,
    tracked: Tracked,
}

impl Rig {
    fn new() -> Result<Self> {
        Self::with_mode(StreamMode::Queued)
    }

    fn with_mode(mode: StreamMode) -> Result<Self> {
        let tracked = Tracked::new(CudaBackend::new(0)?);
        let device = Device::new(tracked.clone());
        Ok(Self { stream: device.stream(mode)?, kernels: Kernels::load(&device)?, tracked })
    }

    fn on_gpu(num_seeds: u64, test: impl Fn(Self) -> Outcome) {
        on_gpu(num_seeds, || test(Self::new()?));
    }

    fn backend(&self) -> CudaGraphs {
        // SAFETY: no test gives a kernel an `n` above the length of its buffers.
        unsafe { CudaGraphs::new(&self.stream) }
    }

    fn executor(&self, launches: Vec<Launch<Kernel>>) -> Result<Executor, Error> {
        Executor::new(self.backend(), launches)
    }

    fn words(&self, len: usize) -> Result<Buffer> {
        self.stream.device().alloc(4 * len, "words")
    }

    fn read(&self, buffer: &Buffer) -> Result<Vec<u32>> {
        buffer.typed()?.to_vec(&self.stream)
    }

    /// `y[i] = a + i`. Argument 1 is `a`.
    fn fill(&self, y: &Buffer, a: u32) -> Launch<Kernel> {
        let n = y.len_bytes() as u32 / 4;
        Launch::new(&self.kernels.fill).write(y).scalar(a).scalar(n).with_dims(WARP)
    }

    /// `y[i] = 31 * y[i] + a * x[i]`. Argument 2 is `a`.
    fn mix(&self, x: &Buffer, y: &Buffer, a: u32) -> Launch<Kernel> {
        let n = y.len_bytes() as u32 / 4;
        Launch::new(&self.kernels.mix).read(x).write(y).scalar(a).scalar(n).with_dims(WARP)
    }
}

#[test]
fn empty_copies_and_memsets_do_nothing_even_when_given_longer_buffers() {
    Rig::on_gpu(4, |rig| {
        let (none, x, y) = (rig.words(0)?, rig.words(2)?, rig.words(2)?);
        let empties = [Launch::copy(&none, &y), Launch::memset(&none, 9)];
        let launches = [&[rig.fill(&x, 5)], &empties[..], &empties.clone().map(Launch::eager)];
        let builder = Executor::builder(rig.backend()).in_order(true);
        let mut step = builder.build(launches.concat())?;
        step.execute([])?;
        step.execute(
            [(1, &x), (2, &y), (3, &x), (4, &y)].map(|(at, to)| Update::buffer(at, 0, to)),
        )?;
        assert_eq!((rig.read(&x)?, rig.read(&y)?), (vec![5, 6], vec![0, 0]));
        Ok(())
    });
}

#[test]
fn copies_and_memsets_move_between_plain_and_virtual_memory() {
    Rig::on_gpu(4, |rig| {
        let allocator = CachingAllocator::new(rig.stream.device())?;
        let (plain, mapped) = (rig.words(1)?, allocator.alloc(&rig.stream, 4, "mapped")?);
        let (one, sum) = (rig.words(1)?, rig.words(1)?);
        let launches =
            vec![Launch::memset(&plain, 1), Launch::copy(&plain, &one), rig.mix(&one, &sum, 0)];
        let mut step = rig.executor(launches)?;
        for (buffer, a) in [(&plain, 1u32), (&mapped, 2), (&plain, 3)] {
            let rebinds = [0, 1].map(|launch| Update::buffer(launch, 0, buffer));
            step.execute(rebinds.into_iter().chain([Update::scalar(2, 2, a)]))?;
        }
        assert_eq!(rig.read(&mapped)?, [0x0101_0101]);
        assert_eq!(rig.read(&sum)?, [0x0101_0101u32.wrapping_mul(31 * (31 + 2) + 3)]);
        Ok(())
    });
}

#[test]
fn replay_with_updates_allocates_nothing() {
    Rig::on_gpu(2, |rig| {
        let pinned = rig.stream.device().alloc_pinned(4, "pinned")?;
        let (x, ys) = (rig.words(1)?, [rig.words(1)?, rig.words(1)?]);
        // With no element to work on, the simulator's twins allocate nothing either.
        let idle = Launch::new(&rig.kernels.mix).read(&x).write(&ys[0]).scalar(1u32).scalar(0u32);
        let mut launches = vec![Launch::copy(&pinned, &x), Launch::memset(&ys[0], 0)];
        launches.extend([idle.clone(), idle.clone().eager(), Launch::copy(&x, &ys[0]).eager()]);
        launches.extend(vec![idle; 30]);
        let mut step = Executor::builder(rig.backend()).in_order(true).build(launches)?;
        let mut run = |rounds: std::ops::Range<u32>| {
            for round in rounds {
                let (y, dims) = (&ys[round as usize % 2], Dims::new([round + 1, 1, 1], [1; 3]));
                let rebinds = [(1, 0), (2, 1), (3, 1), (20, 1)];
                let rebinds = rebinds.map(|(launch, at)| Update::buffer(launch, at, y));
                let others = [Update::scalar(9, 2, round), Update::dims(30, dims)];
                step.execute(rebinds.into_iter().chain(others))?;
                if round % 4 == 3 {
                    rig.stream.synchronize()?;
                }
            }
            Ok::<_, BoxError>(())
        };
        // The stream's queues grow to what is in flight at once, so this is the most they will see.
        let hold = rig.stream.hold()?;
        (0..8).try_for_each(|round| run(4 * round..4 * round + 3))?;
        drop(hold);
        run(32..36)?;
        let counted = allocation_counter::measure(|| run(36..100).unwrap());
        assert_eq!(counted.count_total, 0);
        Ok(())
    });
}

#[test]
fn the_checking_mode_passes_and_leaves_the_bytes_of_one_run() {
    Rig::on_gpu(4, |rig| {
        let (x, y) = (rig.words(2)?, rig.words(2)?);
        let builder = Executor::builder(rig.backend()).partition(Partition::Single).checking(true);
        let mut step = builder.build(vec![rig.fill(&x, 1), rig.mix(&x, &y, 1)])?;
        step.execute([])?;
        step.execute([Update::scalar(1, 2, 2u32)])?;
        assert_eq!(rig.read(&y)?, [31 + 2, 62 + 4]);
        Ok(())
    });
}

#[test]
fn an_inline_stream_has_finished_when_execute_returns() {
    on_gpu(8, || {
        let rig = Rig::with_mode(StreamMode::Inline)?;
        let x = rig.words(2)?;
        rig.executor(vec![rig.fill(&x, 7)])?.execute([])?;
        assert!(x.is_unique());
        let other = rig.stream.device().stream(StreamMode::Queued)?;
        assert_eq!(x.typed::<u32>()?.to_vec(&other)?, [7, 8]);
        Ok(())
    });
}

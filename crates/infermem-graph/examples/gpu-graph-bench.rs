//! A step of small dependent kernels on a GPU: launched eagerly, as one graph, and as the doubling
//! partition's graphs.
//!
//! ```text
//! gpu-graph-bench [--device N] [--smoke-test]
//! ```

#![allow(unsafe_code, clippy::print_stdout, clippy::print_stderr)]

#[allow(dead_code, reason = "one kernel is enough here")]
#[path = "../tests/cuda/kernels.rs"]
mod kernels;

use std::process::ExitCode;
use std::time::Instant;

use infermem_cudasim::Sim;
use infermem_device::cuda::{CudaBackend, Kernel};
use infermem_device::{BoxError, Buffer, Device, Stream, StreamMode};
use infermem_graph::{CudaGraphs, Dims, GraphBatchExecutor, Launch, Partition, Update};

type Result<T = ()> = std::result::Result<T, BoxError>;

const USAGE: &str = "usage: gpu-graph-bench [--device N] [--smoke-test]";
const NUM_WORDS: u32 = 256;
const WAYS: [(&str, Option<Partition>); 3] = [
    ("eager", None),
    ("one graph", Some(Partition::Single)),
    ("doubling", Some(Partition::Doubling)),
];

struct Way {
    step: GraphBatchExecutor<CudaGraphs>,
    output: Buffer,
    /// For each sample, the seconds until `execute` returned, and until the GPU was done.
    samples: [Vec<f64>; 2],
}

struct Bench {
    stream: Stream,
    mix: Kernel,
    num_samples: u32,
    note: &'static str,
}

impl Bench {
    fn way(&self, num_launches: usize, partition: Option<Partition>) -> Result<Way> {
        let words = |label| self.stream.device().alloc(4 * NUM_WORDS as usize, label);
        let (input, output) = (words("input")?, words("output")?);
        self.stream.memset(&input, 1)?;
        let launch = Launch::new(&self.mix).read(&input).write(&output).scalar(1u32);
        let launch = launch.scalar(NUM_WORDS).with_dims(Dims::new([1; 3], [NUM_WORDS, 1, 1]));
        let launch = if partition.is_some() { launch } else { launch.eager() };
        // SAFETY: `mix` reaches `NUM_WORDS` words of each buffer, and only its factor is updated.
        let builder = GraphBatchExecutor::builder(unsafe { CudaGraphs::new(&self.stream) });
        let builder = builder.partition(partition.unwrap_or_default());
        let step = builder.build(vec![launch; num_launches])?;
        self.stream.synchronize()?;
        Ok(Way { step, output, samples: Default::default() })
    }

    fn compare(&self, num_launches: usize, num_changed: usize) -> Result {
        let ways = WAYS.iter().map(|&(_, partition)| self.way(num_launches, partition));
        let mut ways = ways.collect::<Result<Vec<_>>>()?;
        // In turns, so that drift falls on all. The first of each warms up.
        for sample in 0..=self.num_samples {
            for Way { step, samples, .. } in &mut ways {
                let update = |nth| Update::scalar(nth * num_launches / num_changed, 2, sample + 2);
                let start = Instant::now();
                step.execute((0..num_changed).map(update))?;
                samples[0].push(start.elapsed().as_secs_f64());
                self.stream.synchronize()?;
                samples[1].push(start.elapsed().as_secs_f64());
            }
        }
        let mut eager = None;
        for ((name, _), Way { step, output, samples }) in WAYS.iter().zip(ways) {
            let [host_us, total_us] = samples.map(|mut seconds| {
                seconds[1..].sort_by(f64::total_cmp);
                seconds[1 + self.num_samples as usize / 2] * 1e6
            });
            let words = output.typed::<u32>()?.to_vec(&self.stream)?;
            let (eager_us, eager_words) = eager.get_or_insert_with(|| (total_us, words.clone()));
            if words != *eager_words {
                return Err(format!("{name} gave other bytes than eager launches").into());
            }
            let (num_graphs, speed, note) =
                (step.graphs().count(), *eager_us / total_us, self.note);
            println!(
                "{num_launches:>8}{num_changed:>9}  {name:<10}{num_graphs:>7}\
                 {host_us:>11.1}{total_us:>11.1}{speed:>8.2}×{note}"
            );
        }
        Ok(())
    }
}

fn run() -> Result {
    let (mut ordinal, mut is_smoke_test, mut args) = (0, false, std::env::args().skip(1));
    while let Some(arg) = args.next() {
        match arg.as_str() {
            "--smoke-test" => is_smoke_test = true,
            "--device" => ordinal = args.next().and_then(|n| n.parse().ok()).ok_or(USAGE)?,
            _ => return Err(USAGE.into()),
        }
    }
    let name = CudaBackend::new(ordinal)?.name()?;
    println!("device {ordinal}: {name}");
    let is_simulated = name.starts_with("Simulated");
    if is_simulated && !is_smoke_test {
        return Err("this is a simulator, whose timings mean nothing: pass --smoke-test".into());
    }
    let _sim = is_simulated.then(|| Sim::start(0)).inspect(kernels::register);
    let device = Device::cuda(ordinal)?;
    let (stream, mix) = (device.stream(StreamMode::Queued)?, kernels::Kernels::load(&device)?.mix);
    let (sizes, num_samples, note) = match is_smoke_test {
        true => (&[20][..], 1, "  SMOKE TEST, not a GPU's timing"),
        false => (&[100, 1000, 10_000][..], 31, ""),
    };
    println!("launches  changed  way        graphs    host µs   total µs    speed");
    let bench = Bench { stream, mix, num_samples, note };
    sizes.iter().try_for_each(|&size| {
        [0, 10, size].into_iter().try_for_each(|num_changed| bench.compare(size, num_changed))
    })
}

fn main() -> ExitCode {
    run()
        .inspect_err(|error| eprintln!("gpu-graph-bench: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

//! Copy rates and allocation times on a GPU, each beside the bare driver call in the same run.
//!
//! ```text
//! gpu-bench [--device N] [--smoke-test]
//! ```

#![allow(unsafe_code, clippy::print_stdout, clippy::print_stderr)]

use std::process::ExitCode;
use std::time::Instant;

use infermem_device::cuda::CudaBackend;
use infermem_device::cuda::cudarc::driver::sys;
use infermem_device::{BoxError, CopyRange, Device, Stream, StreamMode};

type Result<T = ()> = std::result::Result<T, BoxError>;

const USAGE: &str = "usage: gpu-bench [--device N] [--smoke-test]";
const BLOCK_BYTES: usize = 32 << 10;

/// Calls the driver directly.
macro_rules! bare {
    ($name:ident($($arg:expr),*)) => {
        // SAFETY: the context is current, and the memory outlives the wait that ends each sample.
        match unsafe { sys::$name($($arg),*) } {
            sys::CUresult::CUDA_SUCCESS => Ok(()),
            code => Err(BoxError::from(format!("{} failed: {code:?}", stringify!($name)))),
        }
    };
}

struct Bench {
    stream: Stream,
    raw: sys::CUstream,
    num_samples: usize,
    copy_bytes: usize,
    note: &'static str,
}

impl Bench {
    /// Prints the median time of a call of each, waiting for the stream after every `num_calls`.
    fn compare(
        &self,
        name: &str,
        (len_bytes, num_calls): (usize, usize),
        mut ours: impl FnMut() -> Result,
        mut bare: impl FnMut() -> Result,
    ) -> Result {
        let time = |call: &mut dyn FnMut() -> Result| -> Result<f64> {
            let start = Instant::now();
            (0..num_calls).try_for_each(|_| call())?;
            self.stream.synchronize()?;
            Ok(start.elapsed().as_secs_f64() / num_calls as f64)
        };
        // In turns, so that drift falls on both. The first of each warms up.
        let mut samples = [Vec::new(), Vec::new()];
        for _ in 0..=self.num_samples {
            samples[0].push(time(&mut ours)?);
            samples[1].push(time(&mut bare)?);
        }
        let [ours, bare] = samples.map(|mut seconds| {
            seconds[1..].sort_by(f64::total_cmp);
            seconds[1 + self.num_samples / 2]
        });
        let show = |seconds: f64| match len_bytes {
            0 => format!("{:.1} µs", seconds * 1e6),
            _ => format!("{:.2} GB/s", len_bytes as f64 / seconds / 1e9),
        };
        let (speed, ours, bare) = (bare / ours, show(ours), show(bare));
        println!("{name:<46}{ours:>14}{bare:>14}{speed:>8.2}×{}", self.note);
        Ok(())
    }

    fn copies(&self) -> Result {
        let (stream, raw, len) = (&self.stream, self.raw, self.copy_bytes);
        let device = stream.device();
        let (gpu, pinned) = (device.alloc(len, "gpu")?, device.alloc_pinned(len, "pinned")?);
        let (on_gpu, on_pinned) = (gpu.address() as u64, pinned.address() as u64);
        let (mut pageable, mut other) = (vec![1u8; len], vec![1u8; len]);
        let on_host = other.as_mut_ptr().expose_provenance() as u64;
        let copy = |to, from, len| bare!(cuMemcpyAsync(to, from, len, raw));

        let ours = || Ok(stream.copy(&pinned, &gpu)?);
        self.compare("pinned to device", (len, 2), ours, || copy(on_gpu, on_pinned, len))?;
        let ours = || Ok(stream.copy(&gpu, &pinned)?);
        self.compare("device to pinned", (len, 2), ours, || copy(on_pinned, on_gpu, len))?;
        let ours = || Ok(stream.upload(&pageable, &gpu)?);
        self.compare("pageable to device", (len, 2), ours, || copy(on_gpu, on_host, len))?;
        let ours = || Ok(stream.upload(&pageable[..4096], &gpu)?);
        self.compare("pageable to device, 4 KiB", (0, 256), ours, || copy(on_gpu, on_host, 4096))?;
        let ours = || Ok(stream.download(&gpu, &mut pageable)?);
        self.compare("device to pageable", (len, 1), ours, || copy(on_host, on_gpu, len))?;

        // Every other block, so that none can be merged.
        let ranges = |shift| {
            let block = |start| CopyRange::new(start, start + shift, BLOCK_BYTES);
            Vec::from_iter((0..len).step_by(2 * BLOCK_BYTES).take(1024).map(block))
        };
        for (name, dst, ranges) in
            [("device", &gpu, ranges(BLOCK_BYTES)), ("pinned", &pinned, ranges(0))]
        {
            let one_each = |range: &CopyRange| {
                let to = (dst.address() + range.dst_offset_bytes) as u64;
                copy(to, on_gpu + range.src_offset_bytes as u64, range.len_bytes)
            };
            self.compare(
                &format!("{} blocks to {name}: batch, one call each", ranges.len()),
                (ranges.len() * BLOCK_BYTES, 2),
                || Ok(stream.copy_ranges(&gpu, dst, &ranges)?),
                || ranges.iter().try_for_each(one_each),
            )?;
        }
        Ok(())
    }

    /// Ours are zeroed, and the driver's are not.
    fn allocations(&self) -> Result {
        let device = self.stream.device();
        for len in [4096, self.copy_bytes] {
            let ours = || Ok(device.alloc(len, "x").map(drop)?);
            self.compare(
                &format!("allocate, zero, free {} KiB; no zeroing", len >> 10),
                (0, 4),
                ours,
                || {
                    let mut address = 0;
                    bare!(cuMemAlloc_v2(&mut address, len))?;
                    bare!(cuMemFree_v2(address))
                },
            )?;
            let ours = || Ok(device.alloc_pinned(len, "x").map(drop)?);
            self.compare("  the same, pinned", (0, 1), ours, || {
                let mut start = std::ptr::null_mut();
                bare!(cuMemHostAlloc(&mut start, len, sys::CU_MEMHOSTALLOC_PORTABLE))?;
                bare!(cuMemFreeHost(start))
            })?;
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
    let backend = CudaBackend::new(ordinal)?;
    let name = backend.name()?;
    println!("device {ordinal}: {name}");
    if name.starts_with("Simulated") && !is_smoke_test {
        return Err("this is a simulator, whose timings mean nothing: pass --smoke-test".into());
    }
    let device = Device::new(backend);
    let stream = device.stream(StreamMode::Queued)?;
    let (context, raw) = device.cuda_context().zip(stream.cuda_stream()).ok_or("not a GPU")?;
    bare!(cuCtxSetCurrent(context.cast()))?;
    let (num_samples, copy_bytes, note) = match is_smoke_test {
        true => (1, 1 << 20, "  SMOKE TEST, not a GPU's timing"),
        false => (9, 256 << 20, ""),
    };
    println!("{:<46}{:>14}{:>14}{:>9}", "", "infermem", "driver", "speed");
    let bench = Bench { stream, raw: raw.cast(), num_samples, copy_bytes, note };
    bench.copies()?;
    bench.allocations()
}

fn main() -> ExitCode {
    run()
        .inspect_err(|error| eprintln!("gpu-bench: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

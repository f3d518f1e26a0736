//! The host tier's saves and loads on a GPU, each beside one pinned copy of as many bytes.
//!
//! ```text
//! gpu-tier-bench [--device N] [--smoke-test]
//! ```

#![allow(clippy::print_stdout)]

mod rig;

use anyhow::{Context, Result, bail, ensure};
use infermem::Device;
use infermem::device::{Buffer, StreamMode, cuda::CudaBackend};
use infermem::tier::HostStore;

use self::rig::{BLOCK_BYTES, Rig, seconds};

const USAGE: &str = "usage: gpu-tier-bench [--device N] [--smoke-test]";

fn main() -> Result<()> {
    let (mut ordinal, mut is_smoke_test, mut args) = (0, false, std::env::args().skip(1));
    while let Some(arg) = args.next() {
        match arg.as_str() {
            "--smoke-test" => is_smoke_test = true,
            "--device" => ordinal = args.next().and_then(|n| n.parse().ok()).context(USAGE)?,
            _ => bail!(USAGE),
        }
    }
    let backend = CudaBackend::new(ordinal)?;
    let name = backend.name()?;
    println!("device {ordinal}: {name}");
    ensure!(
        is_smoke_test || !name.starts_with("Simulated"),
        "this is a simulator, whose timings mean nothing: pass --smoke-test"
    );
    let (num_samples, num_blocks, note) = match is_smoke_test {
        true => (1, 2, "  SMOKE TEST, not a GPU's timing"),
        false => (7, 256, ""),
    };

    let (device, len_bytes) = (Device::new(backend), num_blocks * BLOCK_BYTES);
    let mut rig = Rig::new(&device, HostStore::new(len_bytes), num_blocks)?;
    let stream = device.stream(StreamMode::Inline)?;
    let (gpu, pinned) = (device.alloc(len_bytes, "gpu")?, device.alloc_pinned(len_bytes, "host")?);
    let copy = |src: &Buffer, dst: &Buffer| seconds(|| Ok(stream.copy(src, dst)?));

    // In turns, so that drift falls on all. The first warms up.
    let turn = |_| Ok([rig.save()?, copy(&gpu, &pinned)?, rig.load()?, copy(&pinned, &gpu)?]);
    let mut turns = (0..=num_samples).map(turn).collect::<Result<Vec<_>>>()?.split_off(1);
    let [save, to_host, load, to_device] = std::array::from_fn(|column| {
        turns.sort_by(|a, b| a[column].total_cmp(&b[column]));
        len_bytes as f64 / turns[num_samples / 2][column] / 1e9
    });
    println!(
        "{:<32}{:>14}{:>14}{:>9}",
        "blocks of 64 pieces of 32 KiB", "infermem", "one copy", "speed"
    );
    for (name, ours, bare) in [("save", save, to_host), ("load", load, to_device)] {
        println!("{name:<32}{ours:>9.2} GB/s{bare:>9.2} GB/s{:>8.2}×{note}", ours / bare);
    }
    Ok(())
}

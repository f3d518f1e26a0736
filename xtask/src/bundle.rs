//! `cargo xtask gpu-bundle`: the GPU tests and benchmarks, for a machine with no Rust or network.

use std::{fs, process::Command};

use anyhow::{Context, Result, ensure};

use crate::{
    cargo::{FEATURES, Run, cargo, target},
    test::{GPU_FILTER, GPU_TESTS, GPU_VARIABLE},
};

const NAME: &str = "infermem-gpu-bundle";
const BENCHMARKS: &str = "--example gpu-bench --example gpu-graph-bench --example gpu-tier-bench";
const MAX_BYTES: u64 = 40 << 20;

pub fn run() -> Result<()> {
    let folder = target().join(NAME);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;

    let script = include_str!("bundle.sh").replace("@GPU_VARIABLE@", GPU_VARIABLE);
    let (mut total_bytes, mut runs) = (0, Vec::new());
    for artifact in
        cargo(&format!("build --locked --profile bundle {GPU_TESTS} {BENCHMARKS} {FEATURES}"))
            .artifacts()?
    {
        let Some(executable) = artifact["executable"].as_str() else { continue };
        let manifest =
            std::path::Path::new(artifact["manifest_path"].as_str().context("no manifest")?);
        let package =
            manifest.parent().and_then(|folder| folder.file_name()).context("no package")?;
        let (name, args) = match artifact["profile"]["test"].as_bool() {
            Some(true) => (format!("test-{}", package.display()), GPU_FILTER.join(" ")),
            _ => {
                (artifact["target"]["name"].as_str().context("no name")?.to_owned(), String::new())
            }
        };
        total_bytes += fs::copy(executable, folder.join(&name))?;
        runs.push(format!("run {name} {args}").trim_end().to_owned());
    }
    // Tests before benchmarks.
    runs.sort_by_key(|run| !run.starts_with("run test-"));
    let script = format!("{script}{}\nfinish\n", runs.join("\n"));
    ensure!(
        total_bytes < MAX_BYTES,
        "the binaries take {total_bytes} bytes, over the limit of {MAX_BYTES}"
    );
    fs::write(folder.join("run.sh"), script)?;

    let archive = folder.with_extension("tar.gz");
    Command::new("tar").arg("-czf").arg(&archive).arg("-C").arg(target()).arg(NAME).run()?;
    eprintln!(
        "{:.1} MiB of binaries. Unpack it and run `sh {NAME}/run.sh`.",
        total_bytes as f64 / f64::from(1 << 20)
    );
    println!("{}", archive.display());
    Ok(())
}
